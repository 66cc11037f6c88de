"""Notes on launching Megatron, for what the printed flags do not say."""

from __future__ import annotations

from collections.abc import Iterator

from lrshim.frameworks.megatron import flags, groups, history, ramps
from lrshim.schedule.values import DECOUPLED, Aside
from lrshim.scheduler import (
    Setup,
    releases,
)


def launch_notes(setup: Setup) -> Iterator[str]:
    """Yield what the user must know, besides the flags, to launch Megatron with this setup."""
    if len({groups.bounds(group, setup.settings) for group in setup.groups if not group.get(DECOUPLED)}) > 1:
        yield "The groups have their own max_lr and min_lr, which --lr and --min-lr do not set. Keep those overrides."
    if spelled := flags.spelling(setup):
        yield from _release_notes(setup, spelled)
        yield from _batch_notes(setup, spelled.flags)
    if setup.fresh:
        yield (
            "With --finetune the data starts over, and so does Adam. --no-load-optim is no substitute: it keeps the "
            "iteration, so the run stops early. Drop --finetune when you resume from this launch's own checkpoints."
        )
        return
    yield Aside(
        "With --no-load-optim or --finetune, Megatron skips this state. For weights alone, convert with --fresh."
    )
    if setup.settings["init_lr"] < 0:
        yield "The negative --lr-warmup-init starts the warm-up at this checkpoint. Never use it without --load."
    if flags.iteration(setup) != setup.step + setup.skipped.steps:
        note = f"The train length is for a checkpoint at iteration {flags.iteration(setup)}, which --into writes."
        yield Aside(note) if setup.data else note


def _release_notes(setup: Setup, spelled: flags.Spelling) -> Iterator[str]:
    """Yield notes on the releases that the flags suit, and on a --decoupled-lr that is only just above --lr."""
    usable = [release for release in spelled.releases if setup.fresh or not groups.confusion(setup.groups, release)]
    if usable and len(usable) < len(history.RELEASES):
        span = releases.described(usable, history.RELEASES)
        yield f"These flags are for Megatron {span}. For another release, convert with --to-version."
    decoupled, own = groups.decoupled_bounds(setup), groups.bounds({}, setup.settings)
    if decoupled and 0 < decoupled[0] - own[0] < 1e-15 * own[0]:
        yield "Keep every digit of --decoupled-lr: if it equals --lr, Megatron confuses the two groups."


def _batch_notes(setup: Setup, launch: flags.Flags) -> Iterator[str]:
    """Yield notes on launching with a batch size that grows by --step-batch-size-schedule."""
    if "--global-batch-size" in launch:
        return
    if "--step-batch-size-schedule" not in launch:
        steps = ramps.step_schedule_text(flags.loop_clock(setup), ramps.IN_SAMPLES)
        yield f'Add --step-batch-size-schedule "{steps:.300}", with each threshold multiplied by your --seq-length.'
    yield "Leave out --global-batch-size. From 0.20, Megatron saves and exits when the batch changes: launch again."
