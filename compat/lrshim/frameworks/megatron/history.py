"""What changed in which release of megatron-core."""

from __future__ import annotations

import re
import sys

from lrshim.launch.arguments import Arguments
from lrshim.scheduler.releases import Release

RELEASES = tuple(Release(0, minor) for minor in (15, 17, 18, 19, 20, 21))

#: The last that flags the embeddings' group with `is_decoupled_lr`.
FLAGS_DECOUPLED = Release(0, 15)
#: The last that multiplies a group's learning rate by its `lr_mult`.
APPLIES_LR_MULT = Release(0, 15)
#: The first with --step-batch-size-schedule, which ignores --rampup-batch-size.
STEPS_THE_BATCH = Release(0, 18)
#: The first that finds each saved group by its bounds.
MATCHES_BOUNDS = Release(0, 19)
#: The first whose override flag also resets the groups' bounds and the counter.
OVERRIDE_RESETS = Release(0, 20)
#: The first that turns iterations into samples along the step schedule.
WALKS_THE_SCHEDULE = Release(0, 21)

#: For each release, an argument that it was the first to have.
_BROUGHT = {
    Release(0, 18): "step_batch_size_schedule",
    Release(0, 19): "override_ckpt_iteration",
    Release(0, 20): "otel_enabled",
    Release(0, 21): "step_lr_rescale_warmup_samples",
}
#: Flags that an earlier release refuses.
FIRST_WITH = {
    "step_batch_size_schedule": STEPS_THE_BATCH,
    **dict.fromkeys(("max_steps", "step_lr_rescale_schedule", "step_lr_rescale_warmup_samples"), Release(0, 21)),
}
#: Flags that no release with the step schedule has.
_OF_OLD_FORKS = ("deepspeed", "deepspeed_config", "override_lr_scheduler", "use_checkpoint_lr_scheduler")
#: The first release that passes --rope-scaling-factor on to the model, and that keeps the fused softmax from windows.
APPLIES_EVERY_FLAG = Release(0, 20)
USUAL_ROPE_FACTOR = 8.0


def running_release_applies_lr_mult() -> bool:
    """True if this program has imported a megatron.core that multiplies a group's learning rate by `lr_mult`."""
    package = sys.modules.get("megatron.core.package_info")
    return bool(package and Release(package.MAJOR, package.MINOR) <= APPLIES_LR_MULT)


def is_saved(args: Arguments) -> bool:
    """True if a run saved or printed these arguments, so that they name every argument that its release has."""
    return "consumed_train_samples" in set(args.names()) or _is_whole(args)


def _is_whole(args: Arguments) -> bool:
    return {"world_size", "params_dtype"} <= set(args.names())  # Megatron works these out, so no script has both


def able_to_take(args: Arguments) -> tuple[Release, ...] | None:
    """Return the releases that have the launch's way to grow the batch, or None if the batch does not grow."""
    if args.has("step_batch_size_schedule", "train.step_batch_size_schedule"):
        return tuple(release for release in RELEASES if release >= STEPS_THE_BATCH)
    is_older = args.has(*_OF_OLD_FORKS) or (is_saved(args) and "step_batch_size_schedule" not in set(args.names()))
    if args.has("rampup_batch_size") and is_older:
        return tuple(release for release in RELEASES if release < STEPS_THE_BATCH)
    return None


def shown_by(args: Arguments) -> tuple[Release, ...] | None:
    """Return the releases that can have saved or printed these arguments, or None for a user's own launch."""
    names = set(args.names())
    if not _is_whole(args):
        return None
    latest = None
    for release, name in _BROUGHT.items():
        if name not in names:
            break  # a fork can have a later name of its own
        latest = release
    return (latest,) if latest else tuple(release for release in RELEASES if release < min(_BROUGHT))


def is_before(release: object, first: tuple[int, ...]) -> bool:
    return tuple(map(int, re.findall(r"\d+", str(release))[:2])) < first
