"""The facts in Megatron's launch flags, its saved arguments or a Megatron-Bridge config."""

from __future__ import annotations

from functools import partial
from typing import Any

from lrshim.errors import MissingFactError, SettingsError
from lrshim.frameworks.megatron import curves, history, run_settings, startup
from lrshim.frameworks.megatron.lengths import Launch, is_sectioned, section
from lrshim.run.arguments import UNSET, Arguments, Recipes
from lrshim.run.launch_kind import LaunchKind
from lrshim.scheduler.releases import ByRelease, Release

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


def policy(override: object, use_checkpoint: object) -> str:
    """Whose settings count when a checkpoint is loaded."""
    return "launch" if override else "checkpoint" if use_checkpoint else "equal"


def _as_megatron_lm(args: Arguments) -> Recipes:
    """Its own flags have hyphens. With underscores they are some other launcher's, whose defaults may differ."""
    found = recipes(args)
    if any(map(args.has_flag, _MARKS)) and not args.has("lr_decay_style"):
        cause = (
            "lr_decay_style is not set, and flags with underscores are not Megatron-LM's, so its default may not apply"
        )
        for name in ("settings.decay_style", "settings.lr_decay_style"):
            found[name] = partial(args.unknown, cause)
    return found


def recipes(args: Arguments) -> Recipes:
    shown = history.shown_by(args)
    launch = Launch(args, (shown or history.RELEASES)[-1])
    found = _recipes(launch)
    if not shown and launch.has("rampup_batch_size", "step_batch_size_schedule"):
        each = {release: _recipes(Launch(args, release)) for release in history.RELEASES}
        found = {name: partial(_by_release, each, name) for name in found}
    found["release"] = lambda: shown
    found["possible_releases"] = lambda: None if shown else history.able_to_take(args)
    # Arguments that a run has saved or printed are filled in, and have passed these checks already.
    if not history.is_saved(args):
        found["refusal"] = partial(ByRelease.of, history.RELEASES, lambda one: startup.refusal(Launch(args, one)))
    return found


def _by_release(each: dict[Release, Recipes], name: str) -> Any:
    def on(release: Release) -> Any:
        try:
            return each[release][name]()
        except SettingsError as error:
            if release >= history.STEPS_THE_BATCH:
                raise
            raise MissingFactError(str(error).rstrip(".")) from None  # later releases ignore a faulty ramp

    return ByRelease.of(history.RELEASES, on)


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


def _decoupled(launch: Launch) -> dict[str, float] | None:
    """The bounds of the embeddings' group, if they have one."""
    peak, floor = launch.number("decoupled_lr"), launch.number("decoupled_min_lr")
    return (
        None if peak is None else {"max_lr": peak, "min_lr": launch.number("min_lr", 0.0) if floor is None else floor}
    )


def _skips_scheduler(launch: Launch) -> str | None:
    if launch.flag("finetune"):
        return "finetune"
    if launch.sectioned and launch.has("load_optim") and not launch.flag("load_optim"):
        return "load_optim: false"
    return "no_load_optim" if launch.flag("no_load_optim") else None


def _cool_down_style(launch: Launch) -> Any:
    style = launch.get("lr_wsd_decay_style", "exponential")
    return "minus_sqrt" if style == "1-sqrt" else style  # as the Swiss AI fork spells it


def _leftover(launch: Launch) -> str | None:
    stated = next((name for name in ("lr_warmup_iters", "lr_warmup_samples") if launch.has(name)), None)
    if stated and launch.has("lr_warmup_fraction") and not history.is_saved(launch.args):
        return f"--lr-warmup-fraction is set beside --{stated.replace('_', '-')}"
    return None


def _recipes(launch: Launch) -> Recipes:
    def may_be_wsd() -> bool:
        return launch.get("lr_decay_style") == "WSD" or launch.flag(*USE_CHECKPOINT)

    renamed: Recipes = {
        "warmup_steps": launch.warmup,
        "decay_steps": launch.decay,
        "decay_style": lambda: launch.get("lr_decay_style", "linear"),
    }
    settings: Recipes = {
        "max_lr": lambda: launch.number("lr"),
        "min_lr": lambda: launch.number("min_lr", 0.0),
        **renamed,
        **{f"lr_{name}": recipe for name, recipe in renamed.items()},
        "init_lr": lambda: launch.number("lr_warmup_init", 0.0),
        "wsd_decay_steps": lambda: launch.wsd_decay() if may_be_wsd() else None,
        "lr_wsd_decay_style": lambda: _cool_down_style(launch) if may_be_wsd() else None,
        "start_wd": partial(_weight_decay, launch, "start"),
        "end_wd": partial(_weight_decay, launch, "end"),
        "wd_incr_steps": partial(_weight_decay_length, launch),
        "wd_incr_style": lambda: launch.get("weight_decay_incr_style", "constant"),
        "step_lr_rescale_schedule": lambda: curves.rescale_entries(launch.get("step_lr_rescale_schedule")) or None,
        "step_lr_rescale_warmup_samples": lambda: launch.count("step_lr_rescale_warmup_samples") or None,
        "lr_decay_tokens": lambda: launch.count("lr_decay_tokens") or UNSET,
        "lr_warmup_tokens": lambda: launch.count("lr_warmup_tokens"),
        "seq_length": lambda: launch.count("seq_length"),
    }
    return {
        "scheduler": lambda: "megatron",
        "suggested": partial(_generation, launch),
        "batch_size": launch.batch_size,
        "batch_ramp": launch.ramp,
        "until": launch.until,
        "decoupled": partial(_decoupled, launch),
        "policy": lambda: policy(launch.flag(*OVERRIDE), launch.flag(*USE_CHECKPOINT)),
        "skips_scheduler": partial(_skips_scheduler, launch),
        "load": partial(launch.args.load, launch.path("load")),
        "bridge": lambda: launch.bridge or None,
        "distributed_optimizer": lambda: launch.args.is_on("use_distributed_optimizer") or None,
        "megatron_fsdp": lambda: launch.args.is_on("use_megatron_fsdp") or None,
        "data_parallel": lambda: launch.count("data_parallel_size"),
        "assumes_ranks": lambda: launch.assumed_ranks(),
        "optim": lambda: None if launch.sectioned else launch.args.text("optimizer", "adam").removeprefix("dist_"),
        "leftover": partial(_leftover, launch),
        **run_settings.recipes(launch),
        **{f"asks.{name}": partial(launch.number, f"adam_{name}") for name in ("beta1", "beta2", "eps")},
        **{f"settings.{name}": recipe for name, recipe in settings.items()},
    }


LAUNCH = LaunchKind(
    "Megatron",
    lambda args: is_sectioned(args) or args.has(*_MARKS),
    _as_megatron_lm,
    (*FLAGS, *(f"{section(name)}.{name}" for name in FLAGS), *_BESIDE_THE_POINT),
    abbreviates=False,
    whole_numbers=(*_LENGTHS, "global_batch_size", "micro_batch_size", "seq_length"),
)
