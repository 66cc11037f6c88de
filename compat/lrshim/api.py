"""The public functions."""

from __future__ import annotations

import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lrshim.commands.new_plan import NewPlan
from lrshim.errors import LrshimError, about, warn
from lrshim.export.stock import export, targets
from lrshim.formats.files import as_path
from lrshim.reading import sources
from lrshim.reading.live import unwrapped
from lrshim.run.exported import Conversion
from lrshim.run.overrides import Overrides
from lrshim.schedule.state import State

if TYPE_CHECKING:
    from lrshim.checking.report import Report
    from lrshim.commands.diff import Difference
    from lrshim.samples.remaining import RemainingSamples

__all__ = [
    "Conversion",
    "State",
    "check",
    "convert",
    "diff",
    "read",
    "release",
    "remaining_samples",
    "replan",
    "replan_checkpoint",
    "resume",
]
PathLike = str | os.PathLike[str]


def read(source: Any, **facts: Any) -> State:
    """Say what a run's schedule is and where it stands.

    `source` is a file or a checkpoint folder, a state dict, a live scheduler, a State, or None for a run
    that saved nothing. `facts` supply what it does not record; those that are missing are asked for by name.
    """
    return sources.read(source, Overrides.from_keywords(facts))


def resume(adapter: Any, source: Any, **facts: Any) -> State:
    """Make an lrshim scheduler carry the source's curve, from the source's next optimizer step on.

    One that has already carried this curve further keeps its position. The optimizer's groups get their learning rates
    at once. If anything is refused, nothing has changed.
    """
    scheduler, processes = _adapter(adapter)
    overrides = Overrides.from_keywords(facts)
    state = sources.read_to_carry(source, overrides)
    with about(sources.label_of(source)):
        return scheduler._resume(state, processes, bool(overrides.to_processes))  # type: ignore[no-any-return]


def release(adapter: Any) -> None:
    """Let go of a carried curve: from its present position, the scheduler follows its own settings."""
    _adapter(adapter)[0]._release()


def convert(
    source: Any,
    to: str = "",
    tolerance: float | None = None,
    fresh: bool = False,
    *,
    output: PathLike | None = None,
    into: PathLike | None = None,
    layout: str | None = None,
    optimizer: bool | None = None,
    model_order: bool = False,
    names: PathLike | None = None,
    to_names: PathLike | None = None,
    from_optimizer: str | None = None,
    intervals: Mapping[str, int] | None = None,
    carry: bool = False,
    force: bool = False,
    link: bool = False,
    model: PathLike | None = None,
    attribute: str | None = None,
    expert_parallel: int | None = None,
    **facts: Any,
) -> Conversion:
    """Find settings with which a stock scheduler follows the source's curve up to the horizon.

    `to` is a framework or one of its schedulers. An inexact result raises InexactError, unless its largest
    error, as a fraction of the peak, is within `tolerance`. With `fresh`, the target starts at its own
    step 0 and loads no state.

    With `output` it also writes the whole run as the target's checkpoint. An output that ends in .pt, .pth, .bin or
    .json gets only the scheduler's state. The other keywords are the options of `lrshim convert`.
    """
    from lrshim.commands import convert as converting

    request = converting.Request(
        source,
        to,
        _path(output),
        _path(into),
        optimizer,
        layout,
        _path(names),
        _path(to_names),
        model_order,
        intervals or {},
        from_optimizer,
        carry,
        fresh,
        tolerance,
        force,
        link,
        model=_path(model),
        attribute=attribute,
        expert_parallel=expert_parallel,
    )
    overrides = Overrides.from_keywords(facts)
    about_a_move = (layout, optimizer, model_order, names, to_names, from_optimizer, model, attribute, expert_parallel)
    if any((not to, output, into, intervals, carry, *about_a_move)):
        return converting.convert(request, overrides).conversion
    state = converting.resolve_for(to, sources.open_source(source, overrides), overrides)
    with about(sources.label_of(source)):
        exported = export(state, targets(to), tolerance, fresh)
    for caution in exported.setup.scheduler.require_target().cautions(exported.setup):
        warn(caution)
    return exported.conversion


def check(
    checkpoint: PathLike, command: str | Sequence[Any] | None = None, log: PathLike | None = None, **facts: Any
) -> Report:
    """Say whether a checkpoint is whole, and whether a launch goes on with the same run.

    `command` is the launch's words, or one line of them. `config=` gives a script or a config file in its place.
    """
    from lrshim.checking import health

    words = shlex.split(command) if isinstance(command, str) else [str(word) for word in command or ()]
    return health.check(as_path(checkpoint), Overrides.from_keywords(facts), _path(log), words)


def diff(
    a: Any,
    b: Any,
    *,
    tensors: bool = False,
    model_order: bool = False,
    names: PathLike | None = None,
    b_names: PathLike | None = None,
    model: PathLike | None = None,
    **facts: Any,
) -> Difference:
    """Say whether two runs go on along the same curve. Each fact goes to whichever of them lacks it.

    With `tensors`, their weights and their optimizers' state must be equal too.
    """
    from lrshim.commands import diff as comparing

    overrides = Overrides.from_keywords(facts)
    options = comparing.TensorOptions(tensors, model_order, _path(names), _path(b_names), _path(model))
    return comparing.diff(a, b, overrides, overrides, options)


def remaining_samples(source: Any, dataset_length: int, **facts: Any) -> RemainingSamples:
    """Return the indexes that the unbroken run would draw from its next step to its end, in global-batch order.

    The sequence is lazy. Its `batch_sampler` gives a DataLoader the same samples for each step on any number of ranks.
    """
    from lrshim.commands import samples

    overrides = Overrides.from_keywords({**facts, "dataset_length": dataset_length})
    return samples.remaining_samples(source, int(dataset_length), overrides)


def replan_checkpoint(
    checkpoint: PathLike,
    output: PathLike,
    *,
    end: int | None = None,
    decay: str | None = None,
    floor: float | None = None,
    rewarm: int | None = None,
    peak: float | None = None,
    intervals: Mapping[str, int] | None = None,
    tolerance: float | None = None,
    carry: bool = False,
    force: bool = False,
    link: bool = False,
    **facts: Any,
) -> Conversion:
    """Write a copy of a checkpoint that goes on with a new plan, in its own framework. `replan` explains the plan."""
    from lrshim.commands import convert as converting

    request = converting.Request(
        checkpoint,
        output=as_path(output),
        intervals=intervals or {},
        carry=carry,
        tolerance=tolerance,
        force=force,
        link=link,
        new_plan=NewPlan(end, decay, floor, rewarm, peak),
    )
    return converting.replan(request, Overrides.from_keywords(facts)).conversion


def replan(
    state: Any,
    end: int | None = None,
    decay: str | None = None,
    floor: float | None = None,
    rewarm: int | None = None,
    peak: float | None = None,
) -> State:
    """Give a schedule a new ending that starts from its current learning rate and reaches `floor` at optimizer step
    `end`.

    `decay` is linear, cosine or 1-sqrt; or wsd, which keeps a plateau and moves its cool-down. With `rewarm`, the
    learning rate first climbs for that many optimizer steps, to the old peak or to `peak`; otherwise an unfinished
    warm-up is completed. What is left out stays as it was.
    """
    from lrshim.schedule.replan import apply_new_plan

    return apply_new_plan(read(state), end, decay, floor, rewarm, peak)


def _path(path: PathLike | None) -> Path | None:
    return None if path is None else as_path(path)


def _adapter(outer: Any) -> tuple[Any, int | None]:
    scheduler, processes = unwrapped(outer)
    if not hasattr(scheduler, "_resume"):
        raise LrshimError(
            f"{type(scheduler).__module__}.{type(scheduler).__name__} is not an lrshim scheduler, so it cannot carry a "
            "curve.",
            "Import it from lrshim's module for its framework, or use lrshim.convert.",
        )
    return scheduler, processes
