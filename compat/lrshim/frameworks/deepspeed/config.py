"""Reads DeepSpeed's config, given by itself or as the file that a command names."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from lrshim.errors import Problem
from lrshim.formats.scalars import as_number
from lrshim.frameworks.torch import processes
from lrshim.launch import changes
from lrshim.launch.arguments import Arguments
from lrshim.launch.kinds import LaunchKind
from lrshim.run.config import ResumeFacts, TrainingConfig
from lrshim.run.facts import ABSENT, Fact, Facts

_FLAGS = ("deepspeed_config", "ds_config", "deepspeed", "deepspeed_config_file")
_VARIABLE = "PL_DEEPSPEED_CONFIG_PATH"
_SIZES = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
OPTIMIZER_KEYS = tuple(f"optimizer.params.{name}" for name in ("lr", "betas", "eps", "weight_decay"))
KEYS = ("scheduler.type", "scheduler.params.*", *OPTIMIZER_KEYS, *_SIZES, "flops_profiler.*", "compression_training.*")


@dataclass(frozen=True, eq=False, repr=False)
class EngineFacts(Facts):
    """What a DeepSpeed checkpoint shows of the engine that saved it."""

    #: The kinds of engine that load the checkpoint: "universal", "stage 0", "stage 1 or 2" or "stage 3".
    forms: Fact[Sequence[str]] = ABSENT
    model_parallel: Fact[int] = ABSENT
    #: True if the saved config left the gradient clipping to the engine's default.
    has_default_clipping: Fact[bool] = ABSENT


def named_by(args: Arguments) -> tuple[Arguments, str] | None:
    """Return the arguments and the key that give the path of a DeepSpeed config, if the launch has one."""
    places = [*((args, flag) for flag in _FLAGS), (args.runner(), _FLAGS[-1]), (args.runner(), _VARIABLE)]
    if found := next(((holder, key) for holder, key in places if holder.names_a_file(key)), None):
        return found
    section = args.runner_config().section("deepspeed_config")
    return (section, _FLAGS[-1]) if section.names_a_file(_FLAGS[-1]) else None


def is_used_by(args: Arguments) -> bool:
    return bool(named_by(args)) or args.runner_config().get("distributed_type") == "DEEPSPEED"


def config_of(args: Arguments) -> Arguments:
    """Return the DeepSpeed config that a launch names, or an empty config if it names none."""
    found = named_by(args)
    return found[0].open_config(found[1]) if found else args.section("no such section")


def scheduler_of(config: Arguments) -> str | None:
    kind = config.text("scheduler.type")
    # DeepSpeed looks in torch for any name that is not its own.
    return kind and ("deepspeed." if kind.startswith(("Warmup", "OneCycle", "LRRange")) else "torch.") + kind  # type: ignore[no-any-return]


def read_scheduler(
    args: Arguments, config: Arguments, automatic: Mapping[str, Callable[[], Any]] | None = None
) -> TrainingConfig:
    """Return the facts in the config's `scheduler` section. `automatic` has what the loop puts in place of "auto"."""
    params = config.section("scheduler.params")

    def parameter(name: str) -> Any:
        if automatic and name in automatic and params.is_automatic(name):
            return automatic[name]()
        value = params.get(name)
        return [as_number(item) for item in value] if isinstance(value, list) else value

    return TrainingConfig(
        scheduler=args.fact(scheduler_of, config),
        forwarded_args=args.stated(params.names()),
        scheduler_args={name: args.fact(parameter, name) for name in params.names()},
    )


def _overwritten(args: Arguments, config: Arguments) -> dict[str, Fact[float]]:
    """Return the settings of the config's `optimizer` section that the saved groups replace on a load."""

    def stated(name: str) -> Any:
        return None if config.is_automatic(f"optimizer.params.{name}") else config.get(f"optimizer.params.{name}")

    def beta(index: int) -> Any:
        betas = stated("betas")
        return as_number(betas[index]) if isinstance(betas, list) and len(betas) > index else None

    def lr() -> Any:
        """Without a scheduler of the engine's, the saved scheduler brings its own peak."""
        is_stated = config.is_literal("optimizer.params.lr") and not config.has("scheduler.type")
        return config.number("optimizer.params.lr") if is_stated else None

    return {
        "eps": args.fact(stated, "eps"),
        "weight_decay": args.fact(stated, "weight_decay"),
        "beta1": args.fact(beta, 0),
        "beta2": args.fact(beta, 1),
        "lr": args.fact(lr),
    }


def _sizes(config: Arguments) -> list[Any]:
    return [config.count(name) if config.is_literal(name) else None for name in _SIZES]


def _ranks(args: Arguments, config: Arguments) -> int | None:
    if config.is_on("checkpoint.load_universal"):
        return None
    whole, micro, accumulated = _sizes(config)
    implied = whole // (micro * accumulated) if whole and micro and accumulated else None
    return processes.started(args) or (implied and implied * _model_parallel(args))


def _model_parallel(args: Arguments) -> int:
    return args.saved.own(EngineFacts).model_parallel.value or 1


def unloadable(args: Arguments, config: Arguments) -> str | None:
    """Return why an engine with this config does not load the saved optimizer state, or None if it does."""
    forms, stage = args.saved.own(EngineFacts).forms.value, "zero_optimization.stage"
    if not forms or not (config.is_literal(stage) or config.is_on("checkpoint.load_universal") or config.has(*_SIZES)):
        return None
    number = None if config.has("zero_optimization") else 0
    if config.is_literal(stage):
        number = config.count(stage)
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


def clipping_change(args: Arguments, config: Arguments) -> Problem | None:
    """Without `gradient_clipping`, older releases do not clip and newer ones clip to 1."""
    stated, wanted = config.number("gradient_clipping"), args.saved.clipping.value
    if stated is None and wanted is not None and not args.saved.own(EngineFacts).has_default_clipping.value:
        args.unknown(
            f"The config leaves out gradient_clipping, whose default depends on the release. Set it to {wanted}"
        )
    return changes.clipping_change(args, "gradient_clipping", stated, None)


def stage_change(args: Arguments, config: Arguments) -> Problem | None:
    most = changes.required(args).max_zero_stage
    if not most or (config.count("zero_optimization.stage") or 0) <= most:
        return None
    cause = "ZeRO stage 3 loads only the settings that all groups share, and this run's groups have their own."
    return Problem("setting-ignored", cause, "Launch at stage 1 or 2 until the run has saved a checkpoint of its own.")


def _precision(config: Arguments) -> str:
    sections = {"bf16": "bf16", "bfloat16": "bf16", "fp16": "fp16"}
    return next((name for section, name in sections.items() if config.is_on(f"{section}.enabled")), "fp32")


def _batch_change(args: Arguments, config: Arguments) -> Problem | None:
    whole, micro, accumulated = _sizes(config)
    ranks = None if whole else processes.started(args)
    by_ranks = micro and ranks and micro * (accumulated or 1) * ranks // _model_parallel(args)
    return changes.batch_change(args, whole or by_ranks, "train_batch_size")


def _assumed_ranks(args: Arguments, config: Arguments) -> int | None:
    """Return the checkpoint's processes, if the launch gives none and its global batch size depends on them."""
    is_silent = args.saved.batch_size.value and not _sizes(config)[0] and not processes.started(args)
    return (args.saved.ranks_for_the_shards.value or 1) if is_silent else None


def _saved_settings(args: Arguments, config: Arguments) -> TrainingConfig:
    has_default_clipping = args.stated(not config.has("gradient_clipping") or None)
    saved = TrainingConfig(
        clipping=args.fact(config.number, "gradient_clipping"), precision=args.fact(_precision, config)
    )
    return saved.with_own(EngineFacts(has_default_clipping=has_default_clipping))


def _changed_settings(args: Arguments, config: Arguments) -> TrainingConfig:
    switches = {name: f"{name}.enabled" for name in ("bf16", "fp16")}
    found = {}
    # With "auto", the loop around the engine fills these in, and that loop's own reader compares them.
    if not any(map(config.is_automatic, (*switches.values(), "gradient_clipping"))):
        found["clipping"] = args.fact(clipping_change, args, config)
        found["precision"] = args.fact(lambda: changes.precision_change(args, _precision(config), switches))
    found["batch"] = args.fact(_batch_change, args, config)
    found["zero_stage"] = args.fact(stage_change, args, config)
    return TrainingConfig(resume=ResumeFacts(changes=found, assumed_ranks=args.fact(_assumed_ranks, args, config)))


def _read(args: Arguments) -> TrainingConfig:
    config = config_of(args) if named_by(args) else args
    found = replace(
        read_scheduler(args, config),
        lr=args.fact(config.number, "optimizer.params.lr"),
        batch_size=args.fact(config.count, "train_batch_size"),
        ranks=args.fact(_ranks, args, config),
        resume=ResumeFacts(
            refusal=args.fact(lambda: _refusal(config) or unloadable(args, config)),
            overwritten=_overwritten(args, config),
        ),
    )
    # A config with no batch size is only a part of a config, so what it leaves out is not known to be absent.
    if not config.has(*_SIZES[:2]):
        return found
    return found.completed_by(_changed_settings(args, config) if args.is_resuming else _saved_settings(args, config))


def is_sharded(config: Mapping[str, Any]) -> bool:
    """True if a saved config has a ZeRO stage, whose shards load only on as many ranks as saved them."""
    args = Arguments(config)
    return args.is_literal("zero_optimization.stage") and args.is_on("zero_optimization.stage")


WITH_A_SCHEDULER = LaunchKind(
    "DeepSpeed", lambda args: args.has("scheduler.type") and not args.has("lr_scheduler_type"), _read, KEYS
)
ANY_CONFIG = LaunchKind(
    "DeepSpeed",
    lambda args: args.has("zero_optimization", *_SIZES[:2]) or bool(named_by(args)),
    _read,
    KEYS,
    abbreviates=False,
)
