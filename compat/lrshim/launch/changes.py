"""The findings for a launch that changes a setting outside the schedule. Each framework's launch reader calls these."""

from __future__ import annotations

from collections.abc import Mapping

from lrshim.errors import Problem
from lrshim.launch.arguments import Arguments
from lrshim.run.facts import ABSENT
from lrshim.run.launch_record import NO_REQUIREMENTS, NOT_RECORDED, Requirements

BATCH_CHANGED, CLIPPING_CHANGED, PRECISION_CHANGED = "batch-changed", "clipping-changed", "precision-changed"
DATA_CHANGED = "data-changed"


def required(args: Arguments) -> Requirements:
    """Return what the conversion that wrote the checkpoint requires of this launch."""
    return args.context.checkpoint.requires if args.context.checkpoint else NO_REQUIREMENTS


def saved_data_order(args: Arguments, name: str) -> object:
    """Return the run's value of a setting that decides the order of its samples, or None if that is not recorded."""
    return args.saved.data_order.get(name, ABSENT).value


def changed(code: str, what: str, launched: object, wanted: object, fix: str) -> Problem | None:
    """Return a finding, or None if the launch has the run's value or if either value is not known."""
    if launched is None or wanted is None or launched == wanted:
        return None
    cause = f"The launch changes {what}: the run has {wanted}, and the launch gives {launched}."
    return Problem(code, cause, f"{fix} If the change is meant, give --ignore {code}.")


def batch_change(args: Arguments, launched: int | None, settings: str) -> Problem | None:
    """`settings` says which of the launch's settings make the global batch size."""
    wanted = args.overrides.batch_size or args.saved.batch_size.value
    if not (launched and wanted) or launched == wanted:
        return None
    cause = f"The launch changes the global batch size: the run has {wanted}, and the launch gives {launched}."
    fix = (
        f"Set {settings} to {wanted}. To change the batch size and keep the place in the data, run "
        f"`lrshim replan CHECKPOINT --to-batch-size {launched} -o OUT`."
    )
    return Problem(BATCH_CHANGED, cause, fix)


def clipping_change(args: Arguments, flag: str, stated: float | None, default: float | None) -> Problem | None:
    """`default` is what the launcher does without the flag, or None if that is not known."""
    if stated is None and required(args).clipping == NOT_RECORDED:
        args.unknown(
            f"The source does not record its gradient clipping, and the launch leaves {flag} to its default. Set it "
            "to the source's value, which is 0 for a run that does not clip"
        )
    launched, wanted = default if stated is None else stated, args.saved.clipping.value
    return changed(CLIPPING_CHANGED, "the gradient clipping", launched, wanted, f"Set {flag} to {wanted}.")


def precision_change(args: Arguments, launched: str | None, flags: Mapping[str, str]) -> Problem | None:
    """`flags` has the launch's switches for "bf16" and for "fp16"."""
    wanted = args.saved.precision.value
    fix = " ".join(
        f"{'Set' if name == wanted else 'Unset'} {flag}." for name, flag in flags.items() if name in (wanted, launched)
    )
    return changed(PRECISION_CHANGED, "the precision", launched, wanted, fix)


def data_change(args: Arguments, name: str, flag: str, launched: object) -> Problem | None:
    wanted = saved_data_order(args, name)
    what = f"{flag}, so the data comes in another order and samples are repeated or skipped"
    return changed(DATA_CHANGED, what, launched, wanted, f"Set {flag} to {wanted}.")


def skipped_state(setting: str, part: str) -> Problem:
    """Return the finding for a setting with which the launch does not load one part of the checkpoint."""
    return Problem("state-skipped", f"The launch has {setting}, so {part} starts over.", "Take that setting out.")


def leftover_warmup(cause: str | None) -> Problem | None:
    """Return the finding for a launch that sets its warm-up both as a fraction and in steps."""
    fix = "Keep only one of the two. If the other came from `lrshim convert`, take the fraction out."
    return Problem("warmup-leftover", f"{cause}.", fix) if cause else None
