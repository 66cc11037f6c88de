"""Compares the curves on which two runs go on, and their tensors."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from lrshim.errors import MissingFactError, SettingsError, missing, require
from lrshim.reading import sources
from lrshim.run.overrides import Overrides
from lrshim.schedule.state import State

if TYPE_CHECKING:
    from lrshim.conversion.comparing import TensorComparison
    from lrshim.schedule.comparison import Comparison


class TensorOptions(NamedTuple):
    """--tensors, and the flags that help to read them."""

    tensors: bool = False
    model_order: bool = False
    names: Path | None = None
    b_names: Path | None = None
    model: Path | None = None


@dataclass(frozen=True)
class Difference:
    """What `lrshim.diff` returns. docs/reference.md explains each member."""

    a: State
    b: State
    comparison: Comparison
    tensors: TensorComparison | None = None

    @property
    def same(self) -> bool:
        return self.comparison.gap.exact and self.first_tensor is None

    @property
    def first_tensor(self) -> str | None:
        return self.tensors.first if self.tensors else None

    @property
    def first_update(self) -> int | None:
        return self.comparison.gap.parts_at

    @property
    def max_gap(self) -> float:
        return self.comparison.gap.error

    @property
    def max_gap_update(self) -> int | None:
        return None if self.comparison.gap.exact else self.comparison.gap.update


def diff(a: Any, b: Any, facts: Overrides, b_facts: Overrides, options: TensorOptions) -> Difference:
    from lrshim.schedule import comparison

    require(options.tensors or not any(options), "--model-order, --names and --model are for tensors. Give --tensors")
    first, second = one_of_several(a, facts), one_of_several(b, b_facts)
    tensors = _compare_tensors(a, b, facts, b_facts, options) if options.tensors else None
    if len(first.groups) != len(second.groups) and not (first.shares_one_curve or second.shares_one_curve):
        cause = f"{sources.label_of(a)} has {len(first.groups)} groups and {sources.label_of(b)} {len(second.groups)}"
        raise missing("groups", cause, "those to compare, as in 0,1")
    return Difference(first, second, comparison.of(first, second), tensors)


def _compare_tensors(a: Any, b: Any, facts: Overrides, b_facts: Overrides, options: TensorOptions) -> TensorComparison:
    from lrshim.conversion import comparing

    sides = []
    for given, overrides, names in ((a, facts, options.names), (b, b_facts, options.b_names)):
        source = sources.open_source(given, overrides)
        if not (source.checkpoint and source.checkpoint.has_weights):
            fix = "Give a whole checkpoint, or leave out --tensors."
            raise SettingsError("There are no weights to compare.", fix, path=source.label)
        sides.append(comparing.Side(source.checkpoint, names, options.model_order, options.model))
    return comparing.compare(*sides)


def one_of_several(source: Any, overrides: Overrides) -> State:
    """Read one of several sources. A fact that describes a scheduler is used only if this source lacks it."""
    shared = ("until", "to_batch_size", "to_version", "groups", "env", "ignore")
    with suppress(MissingFactError):
        state = sources.read(source, Overrides(**{name: getattr(overrides, name) for name in shared}))
        return replace(state, batch_size=state.batch_size or overrides.batch_size)
    with suppress(MissingFactError):
        return sources.read(source, overrides._replace(scheduler=None, settings={}, config=None))
    return sources.read(source, overrides)
