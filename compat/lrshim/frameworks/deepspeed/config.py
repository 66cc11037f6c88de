"""DeepSpeed's config: by itself, or as the file that a command names."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

from lrshim.formats.scalars import as_number
from lrshim.frameworks.torch import processes
from lrshim.run import training
from lrshim.run.arguments import Arguments, Recipes
from lrshim.run.launch_kind import LaunchKind
from lrshim.run.training import CHANGE, SAVED
from lrshim.scheduler.launcher import Finding

_FLAGS = ("deepspeed_config", "ds_config", "deepspeed", "deepspeed_config_file")
_VARIABLE = "PL_DEEPSPEED_CONFIG_PATH"
_SIZES = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
#: The fact that a checkpoint's own config left the clipping to the engine.
_DEFAULT_CLIPPING = "has_default_clipping"
OPTIMIZER_KEYS = tuple(f"optimizer.params.{name}" for name in ("lr", "betas", "eps", "weight_decay"))
KEYS = ("scheduler.type", "scheduler.params.*", *OPTIMIZER_KEYS, *_SIZES, "flops_profiler.*", "compression_training.*")


def named_by(args: Arguments) -> tuple[Arguments, str] | None:
    """The arguments and the key that give a config's path, if the launch has one."""
    places = [*((args, flag) for flag in _FLAGS), (args.runner(), _FLAGS[-1]), (args.runner(), _VARIABLE)]
    if found := next(((holder, key) for holder, key in places if holder.names_a_file(key)), None):
        return found
    section = args.runner_config().section("deepspeed_config")
    return (section, _FLAGS[-1]) if section.names_a_file(_FLAGS[-1]) else None


def is_used_by(args: Arguments) -> bool:
    return bool(named_by(args)) or args.runner_config().get("distributed_type") == "DEEPSPEED"


def opened(args: Arguments) -> Arguments:
    """The config that a launch names; an empty one if it names none."""
    found = named_by(args)
    return found[0].opened(found[1]) if found else args.section("no such section")


def scheduler_of(config: Arguments) -> str | None:
    kind = config.text("scheduler.type")
    # DeepSpeed looks in torch for any name that is not its own.
    return kind and ("deepspeed." if kind.startswith(("Warmup", "OneCycle", "LRRange")) else "torch.") + kind  # type: ignore[no-any-return]


def scheduler_recipes(config: Arguments, automatic: Recipes | None = None) -> Recipes:
    """`automatic` has what a loop around the engine puts for "auto"."""
    params = config.section("scheduler.params")

    def parameter(name: str) -> Any:
        if params.is_automatic(name) and name in (automatic or {}):
            return (automatic or {})[name]()
        value = params.get(name)
        return [as_number(item) for item in value] if isinstance(value, list) else value

    return {
        "scheduler": partial(scheduler_of, config),
        "passes_on": params.keys,
        **{f"settings.{name}": partial(parameter, name) for name in params.keys()},  # noqa: SIM118
    }


def optimizer_recipes(config: Arguments) -> Recipes:
    """What the saved groups overwrite."""

    def stated(name: str) -> Any:
        return None if config.is_automatic(f"optimizer.params.{name}") else config.get(f"optimizer.params.{name}")

    def beta(index: int) -> Any:
        betas = stated("betas")
        return as_number(betas[index]) if isinstance(betas, list) and len(betas) > index else None

    return {
        **{f"asks.{name}": partial(stated, name) for name in ("eps", "weight_decay")},
        **{f"asks.beta{index + 1}": partial(beta, index) for index in (0, 1)},
    }


def _sizes(config: Arguments) -> list[Any]:
    return [config.count(name) if config.is_literal(name) else None for name in _SIZES]


def _ranks(args: Arguments, config: Arguments) -> int | None:
    if config.is_on("checkpoint.load_universal"):
        return None
    whole, micro, accumulated = _sizes(config)
    implied = whole // (micro * accumulated) if whole and micro and accumulated else None
    return processes.started(args) or (implied and implied * args.saved.get("model_parallel", 1))


def unloadable(args: Arguments, config: Arguments) -> str | None:
    """Why an engine with this config does not load the optimizer's state."""
    forms, stage = args.saved.get("engine_forms"), "zero_optimization.stage"
    if not forms or not (config.is_literal(stage) or config.is_on("checkpoint.load_universal") or config.has(*_SIZES)):
        return None
    number = config.count(stage) if config.is_literal(stage) else None if config.has("zero_optimization") else 0
    if config.is_on("checkpoint.load_universal"):
        if "universal" not in forms:
            return "it has checkpoint.load_universal, and the checkpoint is not universal"
        return "a universal checkpoint needs ZeRO stage 1, 2 or 3" if number == 0 else None
    if set(forms) == {"universal"}:
        return "the checkpoint is universal, and the config lacks checkpoint.load_universal"
    wanted = {0: "stage 0", 1: "stage 1 or 2", 2: "stage 1 or 2", 3: "stage 3"}.get(number)  # type: ignore[arg-type]
    if wanted and wanted not in forms and config.is_literal(stage):
        return f"it is at ZeRO stage {number}, and the state loads only at {forms[0]} until it is made universal"
    return None


def _refusal(config: Arguments) -> str | None:
    whole, micro, accumulated = _sizes(config)
    if whole and whole % ((micro or 1) * (accumulated or 1)):
        return f"train_batch_size, {whole}, is no multiple of the micro-batch times the accumulation"
    return None


def clipping_change(args: Arguments, config: Arguments) -> Finding | None:
    """`args` has the checkpoint's facts. Without the key, older releases do not clip and newer ones clip to 1."""
    stated, wanted = config.number("gradient_clipping"), training.saved(args, "clipping")
    if stated is None and wanted is not None and not args.saved.get(_DEFAULT_CLIPPING):
        args.unknown(
            f"The config leaves out gradient_clipping, whose default depends on the release. Set it to {wanted}"
        )
    return training.clipping_change(args, "gradient_clipping", stated, None)


def stage_change(args: Arguments, config: Arguments) -> Finding | None:
    most = training.saved(args, "max_zero_stage")
    if not most or (config.count("zero_optimization.stage") or 0) <= most:
        return None
    cause = "ZeRO stage 3 loads only the settings that all groups share, and this run's groups have their own."
    return Finding("setting-ignored", cause, "Launch at stage 1 or 2 until the run has saved a checkpoint of its own.")


def _precision(config: Arguments) -> str:
    sections = {"bf16": "bf16", "bfloat16": "bf16", "fp16": "fp16"}
    return next((name for section, name in sections.items() if config.is_on(f"{section}.enabled")), "fp32")


def _batch_change(args: Arguments, config: Arguments) -> Finding | None:
    whole, micro, accumulated = _sizes(config)
    ranks = None if whole else processes.started(args)
    by_ranks = micro and ranks and micro * (accumulated or 1) * ranks // args.saved.get("model_parallel", 1)
    return training.batch_change(args, whole or by_ranks, "train_batch_size")


def _assumed_ranks(args: Arguments, config: Arguments) -> int | None:
    """Not None if the launch does not give its processes, and its global batch depends on them."""
    is_silent = args.saved.get("batch_size") and not _sizes(config)[0] and not processes.started(args)
    return args.saved.get("needs_ranks", 1) if is_silent else None


def _run_settings(args: Arguments, config: Arguments) -> Recipes:
    """A config with no batch size is only a part of one, so what it leaves out is not known to be absent."""
    if not config.has(*_SIZES[:2]):
        return {}
    if not args.saved:
        return {
            f"{SAVED}clipping": lambda: config.number("gradient_clipping"),
            _DEFAULT_CLIPPING: lambda: not config.has("gradient_clipping") or None,
            f"{SAVED}precision": partial(_precision, config),
        }
    switches = {name: f"{name}.enabled" for name in ("bf16", "fp16")}
    is_filled_in = any(map(config.is_automatic, (*switches.values(), "gradient_clipping")))
    own: Recipes = {
        f"{CHANGE}clipping": partial(clipping_change, args, config),
        f"{CHANGE}precision": lambda: training.precision_change(args, _precision(config), switches),
    }
    return {
        **({} if is_filled_in else own),
        f"{CHANGE}batch": partial(_batch_change, args, config),
        f"{CHANGE}zero_stage": partial(stage_change, args, config),
        "assumes_ranks": partial(_assumed_ranks, args, config),
    }


def _recipes(args: Arguments) -> Recipes:
    config = opened(args) if named_by(args) else args

    def asked_rate() -> Any:
        """Without a scheduler of the engine's, the saved one brings its own peak."""
        stated = config.is_literal("optimizer.params.lr") and not config.has("scheduler.type")
        return config.number("optimizer.params.lr") if stated else None

    return {
        **scheduler_recipes(config),
        **optimizer_recipes(config),
        **_run_settings(args, config),
        "asks.lr": asked_rate,
        "lr": lambda: config.number("optimizer.params.lr"),
        "batch_size": lambda: config.count("train_batch_size"),
        "ranks": partial(_ranks, args, config),
        "refusal": lambda: _refusal(config) or unloadable(args, config),
    }


def saved_ranks(config: Mapping[str, Any], data_parallel: int, model_parallel: int) -> dict[str, int]:
    """ZeRO's shards load only on as many ranks as saved them."""
    is_sharded = Arguments(config).is_literal("zero_optimization.stage") and Arguments(config).is_on(
        "zero_optimization.stage"
    )
    return {"model_parallel": model_parallel, **({"needs_ranks": data_parallel * model_parallel} if is_sharded else {})}


LAUNCHES = (
    LaunchKind(
        "DeepSpeed", lambda args: args.has("scheduler.type") and not args.has("lr_scheduler_type"), _recipes, KEYS
    ),
    LaunchKind(
        "DeepSpeed",
        lambda args: args.has("zero_optimization", *_SIZES[:2]) or bool(named_by(args)),
        _recipes,
        KEYS,
        abbreviates=False,
        last_resort=True,
    ),
)
