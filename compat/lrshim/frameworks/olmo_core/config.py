"""Reads OLMo-core's config, which has the whole curve."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from lrshim.errors import MissingFactError, Problem
from lrshim.frameworks.olmo_core.schedulers import key_of, own_code, scheduler_for
from lrshim.frameworks.torch import processes, resuming
from lrshim.launch import changes
from lrshim.launch.arguments import NONE, Arguments
from lrshim.launch.kinds import LaunchKind
from lrshim.run.config import Load, ResumeFacts, TrainingConfig
from lrshim.scheduler import Scheduler


def _named(args: Arguments) -> Scheduler:
    own, callbacks = args.section("train_module.scheduler"), args.section("trainer.callbacks")
    if any("BatchSizeScheduler" in callbacks.text(f"{name}._CLASS_", "") for name in callbacks.written_keys()):
        raise own_code("a callback that changes the batch size and the learning rate")
    return scheduler_for({key: own.get(key) for key in ("_CLASS_", "type", "t_max", "lr_field")})


def _clipping(args: Arguments) -> Any:
    """A saved config leaves out each setting that is None, and None here means no clipping."""
    return args.number("train_module.max_grad_norm", 0.0 if args.has("train_module._CLASS_") else None)


def _precision(args: Arguments) -> str | None:
    dtype = args.text("train_module.autocast_precision") or args.text("train_module.dp_config.param_dtype")
    return {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}.get(dtype)


class Counters(NamedTuple):
    """The trainer's saved counters, for the config inside a checkpoint."""

    step: int = 0
    tokens_seen: int | None = None
    max_steps: int | None = None


_NO_COUNTERS = Counters()


def read(args: Arguments, counters: Counters = _NO_COUNTERS) -> TrainingConfig:
    own, scheduler = args.section("train_module.scheduler"), _named(args)
    in_tokens, size = own.text("units", "steps") == "tokens", partial(args.need, "data_loader.global_batch_size")

    def ahead() -> Any:
        """Return by how many tokens the run is ahead of its steps, as after a change of the batch size."""
        return 0 if counters.tokens_seen is None else counters.tokens_seen - counters.step * size()

    def steps() -> Any:
        if counters.max_steps:
            return counters.max_steps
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
        formula, key = scheduler.formula, key_of(name, {key: own.has(key) or None for key in own.written_keys()})
        value = own.get(key) if name in formula.free_form else own.number(key, formula.defaults[name])
        return NONE if value is None and name in formula.defaults else value

    def rate() -> Any:
        main, listed = args.number("train_module.optim.lr"), args.get("train_module.optim.group_overrides") or []
        if "'lr'" not in repr(listed):
            return main
        if not (args.is_resuming and main and isinstance(listed, list) and all(isinstance(o, dict) for o in listed)):
            raise MissingFactError("some groups have a learning rate of their own")
        return [main, *(Arguments(override).number("opts.lr", main) for override in listed)]

    def batch_size() -> Any:
        tokens = args.count("dataset.sequence_length") or args.count("train_module.max_sequence_length")
        return size() // tokens if tokens and args.has("data_loader.global_batch_size") else None

    scheduler_args = {name: args.fact(setting, name) for name in scheduler.formula.setting_names if name != "t_max"}
    if in_tokens:
        scheduler_args |= {"tokens_per_batch": args.fact(size), "tokens_ahead": args.fact(ahead)}
    config = TrainingConfig(
        scheduler=args.stated(scheduler.name),
        scheduler_args={**scheduler_args, "t_max": args.fact(lambda: own.count("t_max") or length())},
        until=args.fact(steps),
        lr=args.fact(rate),
        batch_size=args.fact(batch_size),
        clipping=args.fact(_clipping, args),
        precision=args.fact(_precision, args),
        optimizer=args.fact(lambda: "adamw" if "AdamW" in args.text("train_module.optim._CLASS_", "") else None),
    )
    if not args.is_resuming:
        return config
    return replace(config, ranks=args.fact(processes.started, args), resume=_resume_facts(args))


def _resume_facts(args: Arguments) -> ResumeFacts:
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

    def skipped_state() -> list[Problem]:
        setting = switched_off("trainer.load_optim_state")
        return [changes.skipped_state(setting, resuming.OPTIMIZER)] if setting else []

    return ResumeFacts(
        load=args.fact(load),
        skips_scheduler=args.fact(lambda: resuming.skip_if(skips_scheduler())),
        skipped_state=args.fact(skipped_state),
    )


LAUNCH = LaunchKind("OLMo-core", lambda args: args.has("train_module.optim"), read, ("train_module.*", "trainer.*"))
