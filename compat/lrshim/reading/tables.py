"""Makes a State from a table with one value for each optimizer step, sampled from a scheduler or read from CSV."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lrshim.errors import CheckpointError, SettingsError, missing
from lrshim.formats import files
from lrshim.logs import table
from lrshim.run.overrides import Overrides
from lrshim.schedule import recognise
from lrshim.schedule.clock import Clock
from lrshim.schedule.curve import Curve, Floats
from lrshim.schedule.state import Group, State
from lrshim.schedule.table import MOST_VALUES
from lrshim.schedule.values import FrozenMap

_KEPT = ("weight_decay", "beta1", "beta2", "eps")


class Columns(NamedTuple):
    """One group's value at each optimizer step. The weight decay and the momentum are None if they never change."""

    rate: Floats
    weight_decay: Floats | None = None
    momentum: Floats | None = None


def require_a_length(step: int, until: int) -> None:
    if not step < until <= MOST_VALUES:
        raise SettingsError(
            f"until is {until:,}. It must be past step {step:,}, where the run stands, and at most {MOST_VALUES:,}."
        )


def state_of(
    columns: Sequence[Columns], first: int, step: int, options: Sequence[Mapping[str, Any]], origin: str, until: int
) -> State:
    """Return the State for these columns, which begin at optimizer step `first`. The run stands at `step`."""
    known: list[tuple[Floats, Curve]] = []

    def curve(values: Floats) -> Curve:
        if not (is_valid := np.isfinite(values) & (values >= 0)).all():
            raise SettingsError(
                f"At step {first + is_valid.argmin()} the schedule gives {values[is_valid.argmin()]}.",
                "Make that 0 or more.",
            )
        copies = (recognise.scaled_copy(done, its, values) for its, done in known)
        if not (found := next(filter(None, copies), None)):
            known.append((values, found := recognise.curve_of(np.ascontiguousarray(values), first)))
        return found

    groups = []
    for (rate, decay, momentum), own in zip(columns, options or [{}] * len(columns), strict=True):
        kept = FrozenMap({key: own[key] for key in _KEPT if key in own})
        groups.append(
            Group(
                curve(rate),
                None if decay is None else curve(decay),
                kept,
                None if momentum is None else curve(momentum),
            )
        )
    last = first + min(len(values) for values, _ in known) - 1
    is_table = any(recognise.is_table(found) for _, found in known)
    note = (
        f"The curve has no shape that lrshim knows, so it is kept as a table that ends at step {last}."
        if is_table
        else f"The values follow a known shape up to step {last}, and that shape is followed."
    )
    sources = FrozenMap({"curve": origin})
    end = min(until, last + 1)
    return State(
        tuple(groups),
        Clock(),
        step,
        step,
        end,
        end,
        first,
        sources=sources,
        notes=(note,),
        known_until=last if is_table else None,
    )


def of_file(path: Path, overrides: Overrides) -> State:
    rates: dict[int, float] = {}
    for update, text in table.rows(files.read_text(path, most_mib=256)):
        if rates.setdefault(update, float(text)) != float(text):
            raise CheckpointError(f"The table has two learning rates for step {update}.", "Keep one row for each.")
    if not rates:
        raise CheckpointError(
            "The table has no learning rates.", "Give it a header such as `update,rate`, and a row for each step."
        )
    first, last = min(rates), max(rates)
    require_a_length(first, last + 1)
    if (gap := next((update for update in range(first, last) if update not in rates), None)) is not None:
        raise CheckpointError(
            f"The table has no row for step {gap}, and lrshim does not guess between rows.",
            "Give a row for each optimizer step, or describe the run with --scheduler and --set and compare that with "
            "`check --log`.",
        )
    if overrides.step is None:
        raise missing(
            "step", "A table does not say where the run stands", "the row whose learning rate the next step uses"
        )
    if not first <= overrides.step <= last:
        raise SettingsError(
            f"step is {overrides.step}, and its rows are for steps {first} to {last}.", "Give one of those."
        )
    values = np.fromiter(map(rates.__getitem__, range(first, last + 1)), float)
    return state_of([Columns(values)], first, overrides.step, (), path.name, last + 1)
