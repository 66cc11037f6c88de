"""Reads Megatron's launch flags, its saved arguments and Megatron-Bridge's configs."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from lrshim.errors import MissingFactError, SettingsError
from lrshim.frameworks.megatron import curves, history, run_settings, startup
from lrshim.frameworks.megatron.facts import MegatronFacts
from lrshim.frameworks.megatron.lengths import Launch, is_sectioned, section
from lrshim.launch import changes
from lrshim.launch.arguments import NONE, Arguments
from lrshim.launch.kinds import LaunchKind
from lrshim.run.config import LoadPolicy, ResumeFacts, SchedulerSkip, TrainingConfig
from lrshim.run.facts import ABSENT, Fact, combine, on_each_release
from lrshim.schedule.clock import Clock

_MARKS = ("lr_decay_style", "train_iters", "train_samples", "global_batch_size", "lr_decay_iters", "lr_warmup_iters")
OVERRIDE = ("override_opt_param_scheduler", "override_lr_scheduler")
USE_CHECKPOINT = ("use_checkpoint_opt_param_scheduler", "use_checkpoint_lr_scheduler")

_LENGTHS = tuple(
    f"{name}_{unit}" for name in ("train", "lr_decay", "lr_warmup", "lr_wsd_decay") for unit in ("iters", "samples")
)
FLAGS = (
    *("lr", "min_lr", "lr_decay_style", "lr_wsd_decay_style", "lr_warmup_init", "lr_warmup_fraction", "max_steps"),
    *("decoupled_lr", "decoupled_min_lr", "lr_decay_tokens", "lr_warmup_tokens", "train_tokens", "warmup"),
    *("step_lr_rescale_schedule", "step_lr_rescale_warmup_samples", "global_batch_size", "micro_batch_size"),
    *("rampup_batch_size", "step_batch_size_schedule", "seq_length", "finetune", "no_load_optim"),
    *("weight_decay", "start_weight_decay", "end_weight_decay", "weight_decay_incr_style"),
    *("adam_beta1", "adam_beta2", "adam_eps", *_LENGTHS, *OVERRIDE, *USE_CHECKPOINT),
)
#: Saved and printed arguments have these too. The first is for vision models only.
_BESIDE_THE_POINT = (
    "head_lr_mult",
    *(f"scheduler.{name}_steps" for name in ("lr_warmup", "lr_decay", "wsd_decay", "wd_incr")),
    "scheduler._target_",
    "scheduler.no_weight_decay_cond_type",
    "skipped_train_samples",
    "consumed_train_samples",
)


def policy(override: object, use_checkpoint: object) -> LoadPolicy:
    if override:
        return "launch"
    return "checkpoint" if use_checkpoint else "equal"


def _read_megatron_lm(args: Arguments) -> TrainingConfig:
    """Megatron-LM's flags have hyphens. With underscores they are another launcher's, whose defaults may differ."""
    config = read(args)
    if not any(map(args.has_flag, _MARKS)) or args.has("lr_decay_style"):
        return config
    cause = "lr_decay_style is not set, and flags with underscores are not Megatron-LM's, so its default may not apply"
    style: Fact[Any] = args.fact(args.unknown, cause)
    return replace(config, scheduler_args={**config.scheduler_args, "decay_style": style, "lr_decay_style": style})


def read(args: Arguments) -> TrainingConfig:
    shown = history.shown_by(args)
    launch = Launch(args, (shown or history.RELEASES)[-1])
    if not shown and launch.has("rampup_batch_size", "step_batch_size_schedule"):
        config = _read_on_each_release(args)
    else:
        config = _read_on(launch)
    possible = ABSENT if shown else args.stated(history.able_to_take(args))
    config = replace(config, releases=args.stated(shown), possible_releases=possible)
    if history.is_saved(args):
        return config  # saved arguments have passed the checks at start-up already
    refusals = {release: args.fact(startup.refusal, Launch(args, release)) for release in history.RELEASES}
    return replace(config, resume=replace(config.resume, refusal=on_each_release(refusals)))


def _read_on_each_release(args: Arguments) -> TrainingConfig:
    """Releases differ in how they grow the batch, and so in every length."""
    configs = [_read_on(_LaunchWithARamp(args, release)) for release in history.RELEASES]
    return combine(configs, lambda name, facts: on_each_release(dict(zip(history.RELEASES, facts, strict=True))))


class _LaunchWithARamp(Launch):
    def planned_clock(self) -> Clock:
        try:
            return super().planned_clock()
        except SettingsError as error:
            if self.release >= history.STEPS_THE_BATCH:
                raise
            # Later releases ignore a faulty --rampup-batch-size, so the launch may still be good on those.
            raise MissingFactError(str(error).rstrip(".")) from None


def _weight_decay(launch: Launch, edge: str) -> Any:
    # Bridge's scheduler never looks at the optimizer's weight_decay.
    if launch.bridge or launch.get("weight_decay_incr_style", "constant") != "constant":
        launch.need(f"{edge}_weight_decay")
        return launch.number(f"{edge}_weight_decay")
    return launch.number("weight_decay", 0.01)


def _weight_decay_length(launch: Launch) -> Any:
    launch.args.used_default = True  # it only follows from the train length, which people do change
    return launch.total()


def _generation(launch: Launch) -> str:
    if launch.args.has("lr_decay_tokens", "lr_warmup_tokens"):
        return "megatron.DeepSpeedOptimizerParamScheduler"
    return "megatron.AnnealingLR_v1" if launch.args.has("warmup") else "megatron.OptimizerParamScheduler"


def _embedding_lr(launch: Launch) -> dict[str, float] | None:
    """Return the bounds of the embeddings' learning rate, if the embeddings have their own."""
    peak, floor = launch.number("decoupled_lr"), launch.number("decoupled_min_lr")
    return (
        None if peak is None else {"max_lr": peak, "min_lr": launch.number("min_lr", 0.0) if floor is None else floor}
    )


def _skips_scheduler(launch: Launch) -> SchedulerSkip | None:
    if launch.flag("finetune"):
        return SchedulerSkip("finetune", restarts_the_run=True)
    if launch.sectioned and launch.has("load_optim") and not launch.flag("load_optim"):
        return SchedulerSkip("load_optim: false")
    return SchedulerSkip("no_load_optim") if launch.flag("no_load_optim") else None


def _cool_down_style(launch: Launch) -> Any:
    style = launch.get("lr_wsd_decay_style", "exponential")
    return "minus_sqrt" if style == "1-sqrt" else style  # as the Swiss AI fork spells it


def _leftover_warmup(launch: Launch) -> str | None:
    stated = next((name for name in ("lr_warmup_iters", "lr_warmup_samples") if launch.has(name)), None)
    if stated and launch.has("lr_warmup_fraction") and not history.is_saved(launch.args):
        return f"--lr-warmup-fraction is set beside --{stated.replace('_', '-')}"
    return None


def _scheduler_args(launch: Launch) -> dict[str, Fact[Any]]:
    """Return the arguments of every generation of the scheduler. Each generation takes those that it knows."""
    fact = launch.args.fact

    def may_be_wsd() -> bool:
        return launch.get("lr_decay_style") == "WSD" or launch.flag(*USE_CHECKPOINT)

    renamed = {
        "warmup_steps": fact(launch.warmup),
        "decay_steps": fact(launch.decay),
        "decay_style": fact(launch.get, "lr_decay_style", "linear"),
    }
    return {
        "max_lr": fact(launch.number, "lr"),
        "min_lr": fact(launch.number, "min_lr", 0.0),
        **renamed,
        **{f"lr_{name}": value for name, value in renamed.items()},
        "init_lr": fact(launch.number, "lr_warmup_init", 0.0),
        "wsd_decay_steps": fact(lambda: launch.wsd_decay() if may_be_wsd() else None),
        "lr_wsd_decay_style": fact(lambda: _cool_down_style(launch) if may_be_wsd() else None),
        "start_wd": fact(_weight_decay, launch, "start"),
        "end_wd": fact(_weight_decay, launch, "end"),
        "wd_incr_steps": fact(_weight_decay_length, launch),
        "wd_incr_style": fact(launch.get, "weight_decay_incr_style", "constant"),
        "step_lr_rescale_schedule": fact(
            lambda: curves.rescale_entries(launch.get("step_lr_rescale_schedule")) or None
        ),
        "step_lr_rescale_warmup_samples": fact(lambda: launch.count("step_lr_rescale_warmup_samples") or None),
        "lr_decay_tokens": fact(lambda: launch.count("lr_decay_tokens") or NONE),
        "lr_warmup_tokens": fact(launch.count, "lr_warmup_tokens"),
        "seq_length": fact(launch.count, "seq_length"),
    }


def _read_on(launch: Launch) -> TrainingConfig:
    args, fact = launch.args, launch.args.fact
    resume = ResumeFacts(
        load=fact(args.load, launch.path("load")),
        policy=fact(lambda: policy(launch.flag(*OVERRIDE), launch.flag(*USE_CHECKPOINT))),
        skips_scheduler=fact(_skips_scheduler, launch),
        likely_cause=fact(lambda: changes.leftover_warmup(_leftover_warmup(launch))),
        overwritten={name: fact(launch.number, f"adam_{name}") for name in ("beta1", "beta2", "eps")},
        assumed_ranks=fact(launch.assumed_ranks),
        changes=run_settings.find_changes(launch) if args.is_resuming else {},
    )
    own = MegatronFacts(
        is_bridge=args.stated(launch.bridge or None),
        uses_distributed_optimizer=fact(lambda: args.is_on("use_distributed_optimizer") or None),
        uses_fsdp=fact(lambda: args.is_on("use_megatron_fsdp") or None),
        data_parallel=fact(launch.count, "data_parallel_size"),
    )
    config = TrainingConfig(
        scheduler=args.stated("megatron"),
        likely_scheduler=fact(_generation, launch),
        scheduler_args=_scheduler_args(launch),
        optimizer=fact(lambda: None if launch.sectioned else args.text("optimizer", "adam").removeprefix("dist_")),
        embedding_lr=fact(_embedding_lr, launch),
        until=fact(launch.until),
        batch_size=fact(launch.batch_size),
        batch_ramp=fact(launch.ramp),
        resume=resume,
    ).with_own(own)
    return config if args.is_resuming else config.completed_by(run_settings.read_saved(launch))


LAUNCH = LaunchKind(
    "Megatron",
    lambda args: is_sectioned(args) or args.has(*_MARKS),
    _read_megatron_lm,
    (*FLAGS, *(f"{section(name)}.{name}" for name in FLAGS), *_BESIDE_THE_POINT),
    abbreviates=False,
    whole_numbers=(*_LENGTHS, "global_batch_size", "micro_batch_size", "seq_length"),
)
