"""A State from a value for each update: of a sampled scheduler, or of a CSV file."""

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
    """One group's values. The last two are None unless they move."""

    rate: Floats
    weight_decay: Floats | None = None
    momentum: Floats | None = None


def require_a_length(step: int, until: int) -> None:
    if not step < until <= MOST_VALUES:
        raise SettingsError(
            f"until is {until:,}. It must be past update {step:,}, where the run stands, and at most {MOST_VALUES:,}."
        )


def state_of(
    columns: Sequence[Columns], first: int, step: int, options: Sequence[Mapping[str, Any]], origin: str, until: int
) -> State:
    """Each column begins at update `first`."""
    known: list[tuple[Floats, Curve]] = []

    def curve(values: Floats) -> Curve:
        if not (is_valid := np.isfinite(values) & (values >= 0)).all():
            raise SettingsError(
                f"At update {first + is_valid.argmin()} it gives {values[is_valid.argmin()]}. Make that 0 or more."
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
        f"It is no shape that lrshim knows, so it is kept as a table that ends at update {last}."
        if is_table
        else f"Its values are a known shape up to update {last}, and that shape is followed."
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
            raise CheckpointError(f"It has two rates for update {update}. Keep one row for each.")
    if not rates:
        raise CheckpointError("It has no rates. Give it a header such as `update,rate`, and a row for each update.")
    first, last = min(rates), max(rates)
    require_a_length(first, last + 1)
    if (gap := next((update for update in range(first, last) if update not in rates), None)) is not None:
        raise CheckpointError(
            f"It has no row for update {gap}, and lrshim does not guess between rows. Give a row for each update, or "
            "describe the run with --scheduler and --set and compare that with `check --log`."
        )
    if overrides.step is None:
        raise missing("step", "A table does not say where the run stands", "the row whose rate the next update uses")
    if not first <= overrides.step <= last:
        raise SettingsError(
            f"step is {overrides.step}, and its rows are for updates {first} to {last}. Give one of those."
        )
    values = np.fromiter(map(rates.__getitem__, range(first, last + 1)), float)
    return state_of([Columns(values)], first, overrides.step, (), path.name, last + 1)
