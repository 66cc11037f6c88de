"""Trainer's settings outside the schedule: as a checkpoint has them, as a launch needs them, and how one differs."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from lrshim.errors import Problem, SettingsError
from lrshim.formats.scalars import as_count
from lrshim.frameworks.deepspeed import config as engine
from lrshim.frameworks.transformers.facts import TrainerFacts
from lrshim.launch import changes, saving
from lrshim.launch.arguments import Arguments
from lrshim.run.config import TrainingConfig
from lrshim.run.facts import ABSENT, Fact, fact_if
from lrshim.run.run import RunSettings
from lrshim.schedule.values import is_number

#: Each interval's name in TrainingArguments and in trainer_state.json, and the argument that turns it on.
INTERVALS = {"save": "save_steps", "log": "logging_steps", "eval": "eval_steps"}
_STRATEGIES = {"save": "save_strategy", "log": "logging_strategy", "eval": "eval_strategy"}
DEFAULT_INTERVAL, _DEFAULT_MICRO_BATCH = 500, 8
#: What decides the order of the samples, with its default. "None" stands for a data_seed that follows the seed.
_DATA_ORDER = {
    "seed": 42,
    "data_seed": "None",
    "dataloader_drop_last": False,
    "group_by_length": False,
    "train_sampling_strategy": "random",
}
_SAVES = saving.Saves(r"checkpoint-(\d{1,18})", ("trainer_state.json",))
_PRECISIONS = {"bf16": "bf16", "fp16": "fp16"}
#: Each setting of a LoRA adapter, by its name in adapter_config.json, with its names in the launchers.
_ADAPTER = {
    "r": ("lora_r", "lora_rank"),
    "lora_alpha": ("lora_alpha",),
    "target_modules": ("lora_target_modules", "lora_target", "target_modules"),
}


def read_saved(
    arguments: Mapping[str, Any], state: Mapping[str, Any], adapter: Mapping[str, Any], origin: str
) -> TrainingConfig:
    """Return the settings in training_args.bin, trainer_state.json and adapter_config.json."""
    clipping = precision = None
    if "max_grad_norm" in arguments:
        clipping = arguments["max_grad_norm"] if is_number(arguments["max_grad_norm"]) else 0.0
    if "bf16" in arguments:
        precision = next((name for name in _PRECISIONS if arguments.get(name) is True), "fp32")
    intervals = {kind: as_count(state.get(name, DEFAULT_INTERVAL)) for kind, name in INTERVALS.items() if state}
    order = {
        name: arguments[name] if isinstance(arguments[name], (int, str)) else "None"
        for name in _DATA_ORDER
        if name in arguments
    }
    order["data_seed"] = _data_seed(order.get("data_seed"), order.get("seed"))
    has_finished_an_epoch = is_number(state.get("epoch")) and state["epoch"] >= 1
    lora = {name: fact_if(adapter.get(name), origin) for name in _ADAPTER if adapter.get("peft_type") == "LORA"}
    return TrainingConfig(
        micro_batch_size=fact_if(as_count(arguments.get("per_device_train_batch_size")), origin),
        checkpoints_kept=fact_if(as_count(arguments.get("save_total_limit")) or None, origin),
        clipping=fact_if(clipping, origin),
        precision=fact_if(precision, origin),
        intervals={kind: fact_if(steps, origin) for kind, steps in intervals.items()},
        data_order={name: fact_if(value, origin) for name, value in order.items()},
        may_have_short_batches=fact_if(
            (has_finished_an_epoch and not arguments.get("dataloader_drop_last")) or None, origin
        ),
    ).with_own(TrainerFacts(devices=fact_if(as_count(arguments.get("_n_gpu")), origin), adapter=lora))


def _data_seed(data_seed: Any, seed: Any) -> Any:
    """A data_seed that equals the seed gives the same order as none."""
    return "None" if data_seed is not None and data_seed == seed else data_seed


def data_order_arguments(wanted: RunSettings, own: Mapping[str, Any]) -> dict[str, Any]:
    """Return the data-order arguments in which the run differs from `own`, the arguments of the target's checkpoint."""
    differing = {
        name: value
        for name, value in wanted.data_order.items()
        if name in _DATA_ORDER and value != (_DATA_ORDER[name] if own.get(name) is None else own[name])
    }
    return {name: None if value == "None" else value for name, value in differing.items()}


def batch_arguments(wanted: RunSettings, own: TrainingConfig) -> dict[str, int]:
    """Return the arguments that make the run's global batch size. `own` is the config of the target's checkpoint.

    They are empty if the number of processes is not known, or if the checkpoint's own launch makes that batch size.
    """
    has_changed = own.batch_size.value not in (None, wanted.batch_size)
    if not wanted.batch_size or not (wanted.processes or has_changed):
        return {}
    share = devices_in_a_batch(own, wanted.processes or own.ranks.value or 1)
    if wanted.batch_size % share:
        if wanted.processes:
            raise SettingsError(
                f"A global batch of {wanted.batch_size} samples cannot be split evenly over {wanted.processes} "
                "processes.",
                "Give another --to-processes, or --to-batch-size.",
            )
        return {}
    each = wanted.batch_size // share
    most = own.micro_batch_size.value or wanted.micro_batch_size or _DEFAULT_MICRO_BATCH
    micro = next(size for size in range(min(each, most), 0, -1) if each % size == 0)
    return {"per_device_train_batch_size": micro, "gradient_accumulation_steps": each // micro}


def devices_in_a_batch(saved: TrainingConfig, ranks: int) -> int:
    """Return how many per-device batches make one batch, if the saved run goes on with this many processes."""
    own = saved.own(TrainerFacts)
    if not own.devices_in_a_batch.value:
        return ranks
    share: float = own.devices_in_a_batch.value
    if ranks > 1:
        # One process spreads its batch over all of its GPUs. Each of several processes has one GPU.
        share /= own.devices.value or 1
    if not own.splits_batches.value:
        share *= ranks / (saved.ranks.value or 1)
    return max(1, round(share))


def find_changes(args: Arguments, has_trainers_defaults: bool, total: Callable[[], Any]) -> dict[str, Fact[Problem]]:
    """Compare a launch with its checkpoint. `total` gives the launch's length, of which an interval can be a share."""
    return {
        "clipping": args.fact(_clipping, args, has_trainers_defaults),
        "precision": args.fact(_precision, args, has_trainers_defaults),
        "model_dtype": args.fact(_model_dtype, args),
        "data_skip": args.fact(_data_skip, args),
        "saves": args.fact(_saves, args),
        "zero_stage": args.fact(lambda: engine.stage_change(args, engine.config_of(args))),
        **{name: args.fact(_data_order, args, name, has_trainers_defaults) for name in _DATA_ORDER},
        **{name: args.fact(_interval, args, kind, total) for kind, name in INTERVALS.items()},
        **{f"adapter.{name}": args.fact(_adapter, args, name) for name in _ADAPTER},
    }


def _clipping(args: Arguments, has_defaults: bool) -> Problem | None:
    config = engine.config_of(args)
    # Under DeepSpeed the engine clips, and max_grad_norm only fills in its "auto".
    if engine.named_by(args) and not config.is_automatic("gradient_clipping"):
        return engine.clipping_change(args, config)
    return changes.clipping_change(args, "max_grad_norm", args.number("max_grad_norm"), 1.0 if has_defaults else None)


def _precision(args: Arguments, has_defaults: bool) -> Problem | None:
    if args.saved.precision.value is None:
        return None
    # The runner can turn mixed precision on where the arguments do not.
    mixed = args.runner().text("mixed_precision") or args.runner_config().text("mixed_precision")
    switched = [name for name in _PRECISIONS if args.is_literal(name) and args.is_on(name)]
    if mixed in _PRECISIONS:
        switched.append(mixed)
    launched = next(iter(switched), "fp32" if has_defaults else None)
    for name in _PRECISIONS:
        if args.has(name) and not args.is_automatic(name):
            args.get(name)  # raises if a variable that is not known decides it
    return changes.precision_change(args, launched, _PRECISIONS)


def _model_dtype(args: Arguments) -> Problem | None:
    """After a move, the weights in the file can be float32 masters."""
    flag = next(filter(args.has, ("torch_dtype", "dtype")), None) if changes.required(args).model_dtype else None
    if flag is None or args.is_automatic(flag):
        return None
    what = "the model's dtype, which rounds the master weights"
    return changes.changed(changes.PRECISION_CHANGED, what, args.text(flag), "float32", f"Set {flag} to float32.")


def _data_skip(args: Arguments) -> Problem | None:
    if not args.is_on("ignore_data_skip"):
        return None
    cause = "The launch sets ignore_data_skip, so Trainer starts the epoch's data over and repeats samples."
    fix = f"Unset ignore_data_skip. If the run goes on with other data, give --ignore {changes.DATA_CHANGED}."
    return Problem(changes.DATA_CHANGED, cause, fix)


def _data_order(args: Arguments, name: str, has_defaults: bool) -> Problem | None:
    default = _DATA_ORDER[name]
    if changes.saved_data_order(args, name) is None or not (has_defaults or args.has(name)):
        return None
    launched = args.is_on(name) if isinstance(default, bool) else args.get(name, default)
    if name == "data_seed":
        launched = _data_seed(launched, args.get("seed", _DATA_ORDER["seed"]))
    return changes.data_change(args, name, name, launched)


def _interval(args: Arguments, kind: str, total: Callable[[], Any]) -> Problem | None:
    name, kept = INTERVALS[kind], args.saved.intervals.get(kind, ABSENT).value
    strategy = args.text(_STRATEGIES[kind], "no" if kind == "eval" else "steps").lower()
    steps = args.number(name) if kept and strategy.endswith("steps") else None
    if steps and steps < 1:
        steps = math.ceil(steps * total())
    if not steps or steps == kept:
        return None
    cause = f"The launch sets {name} to {steps:g}, which is ignored: the {kept} in trainer_state.json wins."
    fix = f"Launch with {kept}, or run `lrshim replan CHECKPOINT --interval {kind}={steps:g} -o OUT`."
    return Problem("setting-ignored", cause, fix)


def _saves(args: Arguments) -> Problem | None:
    if args.text("save_strategy", "steps").lower() in ("no", "false"):
        return None
    kept = (
        args.count("save_total_limit") if args.is_literal("save_total_limit") and args.is_on("save_total_limit") else 0
    )
    return saving.lost_checkpoints(args, "output_dir", _SAVES, kept if kept > 0 else None)


def _adapter(args: Arguments, name: str) -> Problem | None:
    wanted = args.saved.own(TrainerFacts).adapter.get(name, ABSENT).value
    flag = next(filter(args.has, _ADAPTER[name]), None)
    if wanted is None or flag is None:
        return None
    launched = args.get(flag)
    if name == "target_modules":
        launched, wanted = _modules(launched), _modules(wanted)
    if launched is None or wanted is None or launched == wanted:
        return None
    cause = f"The launch sets {flag} to {launched}, and adapter_config.json has {wanted}"
    if name == "lora_alpha":
        return Problem("model-changed", f"{cause}, so the adapter is scaled otherwise.", f"Set {flag} to {wanted}.")
    return Problem("load-fails", f"{cause}, so the adapter or its optimizer does not load.", f"Set {flag} to {wanted}.")


def _modules(value: Any) -> str | None:
    """Return the last part of each module's name, sorted.

    None for "all-linear" or a pattern, which only the model resolves.
    """
    words = value if isinstance(value, list) else str(value).replace(",", " ").split()
    names = sorted({str(word).rpartition(".")[2] for word in words})
    is_plain = all(name.isidentifier() and name != "all" for name in names)
    return " ".join(names) if names and is_plain else None


def new_output_dir(output: Path) -> str:
    """Return a folder beside the output that does not exist yet, and so has no checkpoints to overwrite."""
    paths = (
        output.with_name(f"{output.name}-continued{f'-{number}' if number > 1 else ''}") for number in range(1, 1000)
    )
    return str(next(path for path in paths if not path.exists()))
