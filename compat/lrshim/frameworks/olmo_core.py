"""OLMo-core saves no scheduler. Its config has the curve, in steps or in tokens, and its trainer's state the place."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from lrshim.errors import CheckpointError, MissingFactError, OwnCodeError, require
from lrshim.formats import dcp, files
from lrshim.formats.scalars import as_count
from lrshim.formats.torchfile.file import TorchFile
from lrshim.formats.torchfile.nodes import view
from lrshim.frameworks.torch import processes, resuming
from lrshim.run import assembly, contents, facts
from lrshim.run.arguments import UNSET, Arguments, Load, Recipes
from lrshim.run.checkpoint import Checkpoint
from lrshim.run.framework import Framework
from lrshim.run.given import Given
from lrshim.run.launch_kind import LaunchKind
from lrshim.run.scheduler import Scheduler, Settings
from lrshim.run.snapshot import Snapshot
from lrshim.schedule import phases
from lrshim.schedule.curve import Curve, Phase

_STATE, _CONFIG, _WEIGHTS = "train/rank0.pt", "config.json", "model_and_optim"


def _part(s: Settings, name: str) -> Any:
    """The length of the warm-up or of the decay."""
    require(s[name] is not None or s[f"{name}_fraction"] is not None, f"Give {name} or {name}_fraction")
    return round(s["t_max"] * s[f"{name}_fraction"]) if s[name] is None else s[name]


def _after_warmup(s: Settings, *later: Phase, top: float | None = None) -> Curve:
    end = _part(s, "warmup")
    return Curve.of(
        phases.line(0, s["warmup_min_lr"], end, s["initial_lr"] if top is None else top).before(end), *later
    )


def _to_alpha(fall: Callable[..., Phase], s: Settings) -> Curve:
    floor = s["initial_lr"] * s["alpha_f"]
    return _after_warmup(
        s, fall(_part(s, "warmup"), s["initial_lr"], s["t_max"], floor).before(s["t_max"]), phases.constant(floor)
    )


def _half_cosine(s: Settings) -> Curve:
    start, end, floor = _part(s, "warmup"), s["t_max"], s["initial_lr"] * s["alpha_f"]
    fall = phases.cosine(2 * start - end, s["initial_lr"], end, floor).before(end)
    return _after_warmup(s, fall, phases.constant(floor), top=(s["initial_lr"] + floor) / 2)


def _inverse_root(s: Settings) -> Curve:
    floor = s["initial_lr"] * s["alpha_f"]
    return _after_warmup(s, replace(phases.inverse_sqrt(_part(s, "warmup"), s["initial_lr"] - floor), offset=floor))


def _cooled(curve: Curve, s: Settings, top: float | None = None) -> Curve:
    start = s["t_max"] - _part(s, "decay")
    fall = phases.line(start, curve.at(start) if top is None else top, s["t_max"], s["decay_min_lr"])
    return curve.then(start if top is None else max(start, _part(s, "warmup") + 0.5), Curve.of(fall))


def _level(s: Settings) -> Curve:
    return _after_warmup(s, phases.constant(s["initial_lr"]))


def _power(s: Settings) -> Curve:
    return _cooled(_after_warmup(s, Phase(0.0, s["initial_lr"], "power", s["b"], 0, _part(s, "warmup"))), s)


class _Olmo(Scheduler):
    """Update k is evaluated at step k + 1, or at the tokens that have been seen with its batch."""

    group_keys = ("initial_lr",)
    signed = ("b", "tokens_ahead")
    modules = ("olmo_core.",)
    launcher = resuming.PartialLoader()

    def rate(self, settings: Settings, group: Settings) -> Curve:
        size = settings["tokens_per_batch"] or 1
        return super().rate(settings, group).moved(settings["tokens_ahead"] + size, 0, 1 / size)

    def end(self, settings: Settings) -> float | None:
        return (settings["t_max"] - settings["tokens_ahead"]) / (settings["tokens_per_batch"] or 1)  # type: ignore[no-any-return]

    def matches(self, state: Settings) -> bool:
        return False


def _scheduler(name: str, alias: str, shape: Callable[[Settings], Curve], **defaults: Any) -> _Olmo:
    counting = {"tokens_per_batch": None, "tokens_ahead": 0}
    return _Olmo(f"olmo_core.{name}", shape, required=("t_max",), defaults={**defaults, **counting}, aliases=(alias,))


_WARMUP: dict[str, Any] = {"warmup": None, "warmup_fraction": None, "warmup_min_lr": 0.0}
_DECAY: dict[str, Any] = {"decay": None, "decay_fraction": 0.1, "decay_min_lr": 0.0}
SCHEDULERS = (
    _scheduler("ConstantScheduler", "constant", lambda s: Curve.of(phases.constant(s["initial_lr"]))),
    _scheduler("ConstantWithWarmup", "constant_with_warmup", _level, **_WARMUP),
    _scheduler("CosWithWarmup", "cos_with_warmup", partial(_to_alpha, phases.cosine), alpha_f=0.1, **_WARMUP),
    _scheduler("LinearWithWarmup", "linear_with_warmup", partial(_to_alpha, phases.line), alpha_f=0.1, **_WARMUP),
    _scheduler("HalfCosWithWarmup", "half_cos_with_warmup", _half_cosine, alpha_f=0.1, **_WARMUP),
    _scheduler("InvSqrtWithWarmup", "inv_sqrt_with_warmup", _inverse_root, alpha_f=0.1, **_WARMUP),
    _scheduler("WSD", "wsd", lambda s: _cooled(_level(s), s, s["initial_lr"]), **_WARMUP, **_DECAY),
    _scheduler("PowerLR", "power_lr", _power, b=-0.51, **_WARMUP, **_DECAY),
    _scheduler(
        "CosWithWarmupAndLinearDecay",
        "cos_with_warmup_and_linear_decay",
        lambda s: _cooled(_to_alpha(phases.cosine, s), s),
        alpha_f=0.1,
        **_WARMUP,
        **_DECAY,
    ),
)


def _named(args: Arguments) -> _Olmo:
    own = args.section("train_module.scheduler")
    kind = own.text("_CLASS_") or own.text("type", "olmo_core.ConstantScheduler")
    found = next(
        (
            s
            for s in SCHEDULERS
            if kind in s.aliases or (kind.startswith("olmo_core.") and kind.endswith(f".{s.class_name}"))
        ),
        None,
    )
    callbacks = args.section("trainer.callbacks")
    if any("BatchSizeScheduler" in callbacks.text(f"{name}._CLASS_", "") for name in callbacks.written_keys()):
        found, kind = None, "a callback that changes the batch size and the rate"
    if found is None or own.text("lr_field", "lr") != "lr" or (own.has("t_max") and "decay" in found.defaults):
        raise OwnCodeError(
            f"Its schedule comes from {kind:.200}, which lrshim does not read. Give a CSV table of its rates."
        )
    return found


def _recipes(args: Arguments) -> Recipes:
    """`args.saved` has the trainer's counters, where the config is a checkpoint's."""
    own, scheduler, state = args.section("train_module.scheduler"), _named(args), args.saved
    in_tokens, size = own.text("units", "steps") == "tokens", partial(args.need, "data_loader.global_batch_size")

    def ahead() -> Any:
        return (
            state["global_train_tokens_seen"] - state["global_step"] * size()
            if "global_train_tokens_seen" in state
            else 0
        )

    def steps() -> Any:
        if state.get("max_steps"):
            return state["max_steps"]
        unit, value = args.text("trainer.max_duration.unit"), args.need("trainer.max_duration.value")
        if unit == "steps":
            return value
        if unit != "tokens":
            raise MissingFactError("the run's length is in epochs, and only its checkpoint has it in steps")
        return -(-(value - ahead()) // size())

    def length() -> Any:
        if not in_tokens:
            return steps()
        is_stated = args.text("trainer.max_duration.unit") == "tokens"
        return args.need("trainer.max_duration.value") if is_stated else steps() * size() + ahead()

    def setting(name: str) -> Any:
        value = own.number(
            name if own.has(name) or name not in ("warmup", "decay") else f"{name}_steps", scheduler.defaults[name]
        )
        return UNSET if value is None else value

    def rate() -> Any:
        if "'lr'" in repr(args.get("train_module.optim.group_overrides")):
            raise MissingFactError("some groups have a rate of their own")
        return args.number("train_module.optim.lr")

    def batch_size() -> Any:
        tokens = args.count("dataset.sequence_length") or args.count("train_module.max_sequence_length")
        return size() // tokens if tokens and args.has("data_loader.global_batch_size") else None

    return {
        "scheduler": lambda: scheduler.name,
        **{f"settings.{name}": partial(setting, name) for name in scheduler.defaults},
        **({"settings.tokens_per_batch": size, "settings.tokens_ahead": ahead} if in_tokens else {}),
        "settings.t_max": lambda: own.count("t_max") or length(),
        "until": steps,
        "lr": rate,
        "batch_size": batch_size,
        "optim": lambda: "adamw" if "AdamW" in args.text("train_module.optim._CLASS_", "") else None,
        **(_loading(args) if resuming.is_checked(args) else {}),
    }


def _loading(args: Arguments) -> Recipes:
    """A run resumes from its save_folder. Only while that is empty does it take load_path, with its two switches."""

    def load() -> Load | None:
        own, fallback = args.load("trainer.save_folder"), args.load("trainer.load_path")
        if own and own.is_set and not resuming.takes_fallback(own, "step*", fallback):
            return own
        return fallback

    def switched_off(name: str) -> str | None:
        is_fallback = (found := load()) and found.setting.endswith("load_path")
        return f"{name}=false" if is_fallback and args.has(name) and not args.is_on(name) else None

    def skips_scheduler() -> str | None:
        if args.text("trainer.load_strategy") == "never":
            return "trainer.load_strategy=never"
        if args.is_on("trainer.no_checkpoints"):
            return "trainer.no_checkpoints"
        return switched_off("trainer.load_trainer_state")

    def skips_state() -> list[resuming.Skipped]:
        return [(setting, resuming.OPTIMIZER)] if (setting := switched_off("trainer.load_optim_state")) else []

    return {
        "load": load,
        "ranks": partial(processes.started, args),
        "skips_scheduler": skips_scheduler,
        resuming.SKIPS_STATE: skips_state,
    }


LAUNCH = LaunchKind("OLMo-core", lambda args: args.has("train_module.optim"), _recipes, ("train_module.*", "trainer.*"))


class _Saved(Checkpoint):
    precedence = 45
    has_independent_counters = True

    @classmethod
    def at(cls, folder: Path, given: Given) -> Checkpoint | None:
        if not files.is_there(folder / _STATE):
            return None
        file = TorchFile(folder / _STATE)
        counters = {
            key: as_count(view(file.root).get(key)) for key in ("global_step", "global_train_tokens_seen", "max_steps")
        }
        if counters["global_step"] is None:
            return None
        held = Snapshot(label=str(folder))
        if dcp.is_distributed(folder / _WEIGHTS):
            held = replace(assembly.of_one(contents.of_file(folder / _WEIGHTS)), label=str(folder))
        config: Mapping[str, Any] = files.read_json(folder / _CONFIG) if files.is_there(folder / _CONFIG) else {}
        arguments = Arguments(config, saved={key: count for key, count in counters.items() if count is not None})
        launch = facts.worked_out(LAUNCH, arguments, _CONFIG) if LAUNCH.recognises(arguments) else {}
        progress = held.progress.counting(_STATE, iteration=counters["global_step"])
        held = replace(held, slot=replace(held.slot, origin=_STATE), launch=launch, progress=progress)
        return cls(**vars(replace(held, counter=counters["global_step"], own_loop=True, rates_trail=True)), root=folder)

    def receive(self, state: Any) -> Any:
        raise CheckpointError(
            "OLMo-core takes its schedule from its config, so lrshim only reads it. Choose another --into."
        )


FRAMEWORK = Framework(SCHEDULERS, (LAUNCH,), aliases=("olmo",), layouts=lambda: (_Saved,))
