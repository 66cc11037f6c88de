"""The settings outside the schedule that decide what a run computes, and how a launch is held to them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from lrshim.scheduler.launcher import Finding

if TYPE_CHECKING:
    from lrshim.run.arguments import Arguments

#: What the name of a checkpoint's fact begins with if it is one of these settings.
SAVED = "run."
#: What the name of a launch's fact begins with if its value is a finding: the launch changes the run.
CHANGE = "change."
#: The value of a setting that a conversion's source did not record.
NOT_RECORDED = "not recorded"
#: The fact that a run has finished an epoch whose last batch may have been short.
SHORT_BATCHES = f"{SAVED}may_have_short_batches"
INTERVALS = ("save", "log", "eval")
BATCH_CHANGED, CLIPPING_CHANGED, PRECISION_CHANGED = "batch-changed", "clipping-changed", "precision-changed"
DATA_CHANGED = "data-changed"


@dataclass(frozen=True)
class Training:
    """None stands for a setting that is not recorded."""

    #: Samples in one optimizer step, over all processes.
    batch_size: int | None = None
    #: Samples in one forward pass of one process.
    micro_batch_size: int | None = None
    #: The norm that gradients are clipped to, which is 0 for none.
    clipping: float | None = None
    #: "fp32", "bf16" or "fp16".
    precision: str | None = None
    #: The optimizer steps between two saves, log lines or evaluations, by the names in INTERVALS.
    intervals: Mapping[str, int] = field(default_factory=dict)
    #: The loop whose data loader the run uses, and the settings that decide that loader's order.
    loader: str = ""
    data_order: Mapping[str, Any] = field(default_factory=dict)
    #: What that loop keeps besides its counters, such as its best metric so far.
    loop_state: Mapping[str, Any] = field(default_factory=dict)
    #: Whether these are the settings of the source's own run, whose earlier checkpoints a launch must not destroy.
    is_the_sources: bool = False
    #: The processes of the next launch, if the user has said.
    processes: int | None = None

    @classmethod
    def among(cls, facts: Mapping[str, Any]) -> Training:
        """From a checkpoint's known facts."""
        own = {name.removeprefix(SAVED): value for name, value in facts.items() if name.startswith(SAVED)}
        own = {name: value for name, value in own.items() if value != NOT_RECORDED}
        return cls(
            facts.get("batch_size"),
            own.get("micro_batch_size"),
            own.get("clipping"),
            own.get("precision"),
            {kind: own[f"{kind}_interval"] for kind in INTERVALS if own.get(f"{kind}_interval")},
            data_order={name.removeprefix("data."): value for name, value in own.items() if name.startswith("data.")},
        )


def saved(args: Arguments, name: str) -> Any:
    """The run's value of a setting; None if nothing shows it."""
    value = args.saved.get(SAVED + name)
    return None if value == NOT_RECORDED else value


def changed(code: str, what: str, launched: object, wanted: object, fix: str) -> Finding | None:
    """None if the launch has the run's value, or if either is not known."""
    if launched is None or wanted is None or launched == wanted:
        return None
    cause = f"The launch changes {what}: the run has {wanted}, and the launch gives {launched}."
    return Finding(code, cause, f"{fix} If the change is meant, give --ignore {code}.")


def batch_change(args: Arguments, launched: int | None, how: str) -> Finding | None:
    """`how` says which of the launch's settings make the global batch."""
    wanted = args.told.get("batch_size") or args.saved.get("batch_size")
    if not (launched and wanted) or launched == wanted:
        return None
    cause = f"The launch changes the global batch size: the run has {wanted}, and the launch gives {launched}."
    fix = (
        f"Set {how} to {wanted}. To change the batch size and keep the place in the data, run "
        f"`lrshim replan CHECKPOINT --to-batch-size {launched} -o OUT`."
    )
    return Finding(BATCH_CHANGED, cause, fix)


def clipping_change(args: Arguments, flag: str, stated: float | None, default: float | None) -> Finding | None:
    """`default` is None if it is not known what the launcher does without the flag."""
    wanted = saved(args, "clipping")
    if stated is None and args.saved.get(SAVED + "clipping") == NOT_RECORDED:
        args.unknown(
            f"The source does not record its gradient clipping, and the launch leaves {flag} to its default. Set it "
            "to the source's value, which is 0 for a run that does not clip"
        )
    launched = default if stated is None else stated
    return changed(CLIPPING_CHANGED, "the gradient clipping", launched, wanted, f"Set {flag} to {wanted}.")


def precision_change(args: Arguments, launched: str | None, flags: Mapping[str, str]) -> Finding | None:
    """`flags` has the launch's switch for bf16 and for fp16."""
    wanted = saved(args, "precision")
    fix = " ".join(
        f"{'Set' if name == wanted else 'Unset'} {flag}." for name, flag in flags.items() if name in (wanted, launched)
    )
    return changed(PRECISION_CHANGED, "the precision", launched, wanted, fix)


def data_change(args: Arguments, name: str, flag: str, launched: object) -> Finding | None:
    wanted = saved(args, f"data.{name}")
    what = f"{flag}, so the data comes in another order and samples are repeated or skipped"
    return changed(DATA_CHANGED, what, launched, wanted, f"Set {flag} to {wanted}.")
