"""The facts in Megatron's launch flags, its saved arguments or a Megatron-Bridge config."""

from __future__ import annotations

from functools import partial
from typing import Any

from lrshim.errors import MissingFactError, SettingsError
from lrshim.frameworks.megatron import curves, history, startup
from lrshim.frameworks.megatron.lengths import Launch, is_sectioned
from lrshim.run.arguments import UNSET, Arguments, Recipes
from lrshim.run.releases import ByRelease, Release

_MARKS = ("lr_decay_style", "train_iters", "train_samples", "global_batch_size", "lr_decay_iters", "lr_warmup_iters")
OVERRIDE = ("override_opt_param_scheduler", "override_lr_scheduler")
USE_CHECKPOINT = ("use_checkpoint_opt_param_scheduler", "use_checkpoint_lr_scheduler")


def policy(override: object, use_checkpoint: object) -> str:
    """Whose settings count when a checkpoint is loaded."""
    return "launch" if override else "checkpoint" if use_checkpoint else "equal"


def read_launch(args: Arguments) -> Recipes | None:
    if not is_sectioned(args) and not args.has(*_MARKS):
        return None
    shown = history.shown_by(args)
    launch = Launch(args, (shown or history.RELEASES)[-1])
    recipes = _recipes(launch)
    if not shown and launch.has("rampup_batch_size", "step_batch_size_schedule"):
        each = {release: _recipes(Launch(args, release)) for release in history.RELEASES}
        recipes = {name: partial(_by_release, each, name) for name in recipes}
    recipes["release"] = lambda: shown
    recipes["possible_releases"] = lambda: None if shown else history.able_to_take(args)
    # Arguments that a run has saved or printed are filled in, and have passed these checks already.
    if not history.is_saved(args):
        recipes["refusal"] = partial(ByRelease.of, history.RELEASES, lambda one: startup.refusal(Launch(args, one)))
    return recipes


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
        "lr_wsd_decay_style": lambda: launch.get("lr_wsd_decay_style", "exponential") if may_be_wsd() else None,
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
        "bridge": lambda: launch.bridge or None,
        "distributed_optimizer": lambda: launch.args.is_on("use_distributed_optimizer") or None,
        "megatron_fsdp": lambda: launch.args.is_on("use_megatron_fsdp") or None,
        "cluster": lambda: {"data_parallel_size": n} if (n := launch.count("data_parallel_size")) else None,
        **{f"settings.{name}": recipe for name, recipe in settings.items()},
    }
