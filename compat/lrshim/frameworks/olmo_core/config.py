"""Reads OLMo-core's config, which has the whole curve."""

from __future__ import annotations

from functools import partial
from typing import Any

from lrshim.errors import MissingFactError, OwnCodeError
from lrshim.frameworks.olmo_core.schedulers import SCHEDULERS
from lrshim.frameworks.torch import processes, resuming
from lrshim.run.arguments import UNSET, Arguments, Load, Recipes
from lrshim.run.launch_kind import LaunchKind
from lrshim.scheduler import Scheduler


def _named(args: Arguments) -> Scheduler:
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
    if found is None or own.text("lr_field", "lr") != "lr" or (own.has("t_max") and "decay" in found.formula.defaults):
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
            name if own.has(name) or name not in ("warmup", "decay") else f"{name}_steps",
            scheduler.formula.defaults[name],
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
        **{f"settings.{name}": partial(setting, name) for name in scheduler.formula.defaults},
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
