"""Restates a schedule that is stepped once an epoch, so that each learning rate holds for a whole epoch."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from lrshim.schedule import phases
from lrshim.schedule.clock import Clock
from lrshim.schedule.curve import Curve, Phase
from lrshim.schedule.state import State
from lrshim.schedule.values import FrozenMap, is_whole


def by_updates(state: State, steps_per_epoch: int, step: int) -> State:
    """Return a State in real optimizer steps, positioned at `step`, from one that counts each epoch as one step."""
    size = state.clock.size
    end = state.end and state.end / size
    # A curve that never becomes constant is written out one epoch at a time, so the epochs need a limit.
    reach = math.ceil(max(2 * (end or 0), (state.until or 0) / steps_per_epoch, step / steps_per_epoch + 100))
    cut_short = False

    def hold_each_epoch(curve: Curve) -> Curve:
        nonlocal cut_short
        in_epochs = curve.moved(0, 0, 1 / size)
        cut_short |= not _has_closed_form(in_epochs.phases[-1], reach)
        return Curve.of(*_hold_each_epoch(in_epochs, steps_per_epoch, reach))

    each = cache(hold_each_epoch)
    stepped = replace(
        state,
        groups=tuple(group.with_each(each) for group in state.groups),
        known_until=None if state.known_until is None else (state.known_until / size + 1) * steps_per_epoch - 1,
        clock=Clock(),
        position=step,
        step=step,
        end=end and end * steps_per_epoch,
        known_from=state.known_from / size * steps_per_epoch,
        settings=FrozenMap(),
    )
    note = f"The scheduler is stepped once an epoch, so each learning rate holds for {steps_per_epoch} steps."
    if cut_short and not state.until:
        note += f" Its curve is followed for {reach} epochs; for a longer run, give --until."
    return stepped.with_notes(note)


def _has_closed_form(phase: Phase, first: float) -> bool:
    """Return True if one phase can express this phase held for whole epochs, from epoch `first` on."""
    on_whole_epochs = phase.kernel == "stairs" and is_whole(phase.origin) and is_whole(phase.span)
    return not phase.gain and (
        phase.rests_from(first)
        or (phase.table is not None and phase.span == 1)
        or phase.kernel == "exp"
        or on_whole_epochs
    )


def _hold_each_epoch(curve: Curve, length: int, reach: int) -> Iterator[Phase]:
    """Yield phases that hold each epoch's value for `length` steps. Those with no closed form stop at epoch `reach`."""
    for start, stop, phase in curve.stretches():
        first, last = math.ceil(start), math.ceil(stop) if stop < math.inf else math.inf
        if first >= last:
            continue
        if not _has_closed_form(phase, first):
            for epoch in range(first, int(min(last, max(reach, first) + 1))):
                yield phases.constant(curve.at(epoch)).before((epoch + 1) * length)
        elif phase.rests_from(first):
            yield phases.constant(curve.at(first)).before(last * length)
        elif phase.kernel == "exp":
            height, factor = phase.formula()(first) - phase.offset, phase.param ** (1 / phase.span)
            stairs = replace(phase, kernel="stairs", scale=height, param=factor, origin=first * length, span=length)
            yield stairs.before(last * length)
        else:
            yield replace(phase, origin=phase.origin * length, span=phase.span * length).before(last * length)
