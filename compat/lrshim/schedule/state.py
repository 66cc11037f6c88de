"""Where a run stands on its schedule."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any

from lrshim.errors import LrshimError, MissingFactError, missing
from lrshim.schedule import json_form
from lrshim.schedule.clock import NO_LEAD, Clock, Lead
from lrshim.schedule.curve import Curve
from lrshim.schedule.peaks import highest
from lrshim.schedule.values import DECOUPLED, FrozenMap, rounding_of, snap

STATE_FORMAT = "lrshim.state"


@dataclass(frozen=True)
class Group:
    """One optimizer group's schedule."""

    rate: Curve
    #: Before the group's `wd_mult`. None where the scheduler leaves weight decay alone.
    weight_decay: Curve | None = None
    #: What is known of the optimizer's group: `initial_lr`, `max_lr`, `wd_mult` and the like.
    options: FrozenMap = field(default_factory=FrozenMap)
    #: SGD's momentum or Adam's beta1, where the scheduler sets it.
    momentum: Curve | None = None

    @property
    def curves(self) -> tuple[Curve | None, ...]:
        return self.rate, self.weight_decay, self.momentum

    def with_each(self, change: Callable[[Curve], Curve]) -> Group:
        weight_decay, momentum = (curve and change(curve) for curve in self.curves[1:])
        return Group(change(self.rate), weight_decay, self.options, momentum)

    @property
    def decoupled(self) -> bool:
        return bool(self.options.get(DECOUPLED))


@dataclass(frozen=True)
class State:
    """A schedule and a place on it. `lrshim.read` makes one."""

    groups: tuple[Group, ...]
    clock: Clock
    #: The tick whose rate the next update uses.
    position: float
    #: The next update's index, from 0.
    step: int
    #: The tick at which the schedule was planned to end.
    end: float | None = None
    #: How many updates the whole run has.
    until: int | None = None
    #: Before this tick the curve depends on facts that nobody had to give.
    known_from: float = 0
    #: How the run goes on, for targets that count samples, processes or epochs.
    batch_size: int | None = None
    processes: int | None = None
    steps_per_epoch: int | None = None
    #: The scheduler that made the curve. Its settings are empty once they no longer describe it.
    scheduler: str | None = None
    settings: FrozenMap = field(default_factory=FrozenMap)
    #: Where each fact came from.
    sources: FrozenMap = field(default_factory=FrozenMap, compare=False)
    notes: tuple[str, ...] = field(default=(), compare=False)
    #: These only shape the launch of an export, and are not stored.
    lead: Lead = field(default=NO_LEAD, compare=False)
    from_version: str | None = field(default=None, compare=False)
    to_version: str | None = field(default=None, compare=False)
    #: Before this update the run may have been on another curve.
    history_from: int = field(default=0, compare=False)
    #: The last tick whose rate is known, for a table.
    known_until: float | None = None

    @property
    def framework(self) -> str | None:
        return self.scheduler and self.scheduler.partition(".")[0]

    def lr(self, k: int, group: int = 0) -> float:
        """The rate that update k uses."""
        try:
            return self._group(group).rate.at(self._known_tick(k))
        except OverflowError:
            raise LrshimError(f"The rate at update {k} overflows. Check the schedule's settings.") from None

    def weight_decay(self, k: int, group: int = 0) -> float | None:
        """The weight decay that update k uses, or None if the schedule does not set it."""
        chosen = self._group(group)
        if chosen.weight_decay is None:
            return None
        return chosen.weight_decay.at(self._known_tick(k)) * float(chosen.options.get("wd_mult", 1))

    def momentum(self, k: int, group: int = 0) -> float | None:
        """The momentum or beta1 that update k uses, or None if the schedule does not set it."""
        curve = self._group(group).momentum
        return curve.at(self._known_tick(k)) if curve else None

    def _known_tick(self, k: int) -> float:
        tick = self.tick_at(k)
        if self.known_until is not None and tick > self.known_until + rounding_of(tick):
            raise self.past_its_end(k)
        return tick

    def past_its_end(self, k: int) -> LrshimError:
        assert self.known_until is not None
        return LrshimError(
            f"Update {k} is past the end of the table of rates, whose last is for update "
            f"{math.floor(self.update_at(self.known_until))}. Read the source again with a later `until`, or re-plan."
        )

    def to_json(self) -> str:
        """The versioned JSON form, which `from_json` and `lrshim.read` open."""
        return json_form.dumps(self, STATE_FORMAT)

    @staticmethod
    def from_json(text: str | Mapping[str, Any]) -> State:
        return json_form.loads(text, STATE_FORMAT, read_state)

    def _group(self, index: int) -> Group:
        if 0 <= index < len(self.groups):
            return self.groups[index]
        if index >= 0 and self.shares_one_curve:
            return self.groups[0]
        raise LrshimError(f"There is no group {index}: choose one from 0 to {len(self.groups) - 1}.")

    def tick_at(self, k: int) -> float:
        if k >= self.step:
            return self.clock.advance(self.position, k - self.step)
        if k < self.first_known:
            raise MissingFactError(
                f"Update {k} is in the past, and the source fixes the rate only from update "
                f"{self.first_known} on. Give the warm-up's settings and the batch ramp to see earlier ones.",
                "settings",
            )
        return self.clock.advance(0, k)

    @cached_property
    def first_known(self) -> int:
        """The earliest update whose rate is certain."""
        if not math.isclose(self.clock.advance(0, self.step), self.position, rel_tol=1e-12):
            return self.step
        return min(self.step, math.ceil(self.clock.updates_between(0, self.known_from)))

    @cached_property
    def peak(self) -> float:
        """The highest rate that an update uses."""
        return max(map(self.peak_of, {group.rate for group in self.groups}))

    def peak_of(self, curve: Curve) -> float:
        if self.clock.per_update is None:
            return curve.peak
        # Where the past updates' ticks are not known, they are taken to be as far apart as the next ones.
        steady = math.isclose(self.clock.advance(0, self.step), self.position, rel_tol=1e-12)
        start = 0 if steady else self.position % self.clock.legs(0)[0].size
        last = self.tick_at(max(self.step, self.until - 1)) if self.until else max(self.position, self.end or math.inf)
        return max(highest(curve, self.clock, start, self.position), highest(curve, self.clock, self.position, last))

    @property
    def samples(self) -> int | None:
        """How much data the run has read, if that is known."""
        if self.clock.unit == "sample":
            return round(self.position + (self.lead.samples or self.lead.updates * (self.batch_size or 0)))
        return self.batch_size and (self.step + self.lead.updates) * self.batch_size

    @property
    def next_rates(self) -> list[float]:
        return list(self._next_rates)

    @cached_property
    def _next_rates(self) -> tuple[float, ...]:
        return tuple(group.rate.at(self.position) for group in self.groups)

    @cached_property
    def shares_one_curve(self) -> bool:
        first = self.groups[0]
        return all(g.curves == first.curves for g in self.groups)

    @cached_property
    def main(self) -> Group:
        """The first group that is not the embeddings' own."""
        return next((group for group in self.groups if not group.decoupled), self.groups[0])

    @property
    def decouples(self) -> bool:
        """Whether the embeddings follow a curve of their own."""
        return any(group.decoupled and group.rate != self.main.rate for group in self.groups)

    @cached_property
    def moves_weight_decay(self) -> bool:
        return any(g.weight_decay and g.weight_decay.moves_after(self.position) for g in self.groups)

    @cached_property
    def moves_momentum(self) -> bool:
        return any(group.momentum for group in self.groups)

    def update_at(self, tick: float) -> float:
        """The index, perhaps fractional, of the update that uses a tick."""
        return self.step + self.clock.updates_between(self.position, tick)

    @property
    def horizon(self) -> int | None:
        """How many updates the run has, or else its curve; None if that is unknown or already past."""
        if self.until is not None and self.until > self.step:
            return self.until
        if self.end is not None and self.end > self.position:
            return math.ceil(self.update_at(self.end))
        return None

    def at(self, k: int) -> State:
        """The same schedule, just before update k."""
        return replace(self, step=k, position=self.tick_at(k))

    def noting(self, *notes: str) -> State:
        return replace(self, notes=tuple(dict.fromkeys((*self.notes, *notes))))

    def known_batch_size(self) -> int:
        if self.batch_size is None:
            raise missing(
                "batch_size",
                "The source counts updates, and turning them into samples takes its batch size",
                "the samples in one update over all ranks, a whole number such as 2048",
            )
        return self.batch_size

    def rebatched(self, batch_size: int) -> State:
        """The same rate for the same amount of data, with updates of another size from now on."""
        old = self.in_samples()
        clock = Clock("sample", batch_size)
        if old.clock.per_update is None:
            return replace(old, clock=clock, batch_size=batch_size, step=old.step or int(old.position // batch_size))
        past = [(min(stop, old.position), size) for stop, size in (*old.clock.ramp, (math.inf, old.clock.size))]
        new = replace(old, clock=replace(clock, ramp=tuple(past)), batch_size=batch_size)
        if old.until is None or old.until <= old.step:
            return new
        return replace(new, until=math.ceil(new.update_at(old.tick_at(old.until))))

    def in_samples(self) -> State:
        return self if self.clock.unit == "sample" else self.on_clock(Clock("sample", self.known_batch_size()))

    def on_clock(self, clock: Clock) -> State:
        """The same rate at each update, counted in other ticks. Neither clock may have a ramp ahead."""
        stretch = clock.size / self.clock.size
        move = cache(lambda curve: curve.moved(0, 0, stretch))
        return replace(
            self,
            groups=tuple(group.with_each(move) for group in self.groups),
            clock=clock,
            position=snap(self.position * stretch),
            end=None if self.end is None else snap(self.end * stretch),
            known_from=self.known_from * stretch,
            known_until=None if self.known_until is None else snap(self.known_until * stretch),
            settings=FrozenMap(),
        )


def _read_group(data: Any) -> Group:
    readers: dict[str, json_form.Reader] = {
        "rate": json_form.curve,
        **dict.fromkeys(("weight_decay", "momentum"), json_form.optional(json_form.curve)),
        "options": lambda options: FrozenMap({name: json_form.number(value) for name, value in options.items()}),
    }
    return json_form.build(Group, data, readers)


def read_state(data: Any) -> State:
    size = json_form.optional(lambda value: json_form.positive(json_form.count(value)))
    readers = {
        "groups": json_form.several(_read_group),
        "clock": json_form.clock,
        "position": json_form.amount,
        "step": json_form.count,
        **dict.fromkeys(("end", "known_until"), json_form.optional(json_form.number)),
        "until": json_form.optional(json_form.count),
        "known_from": json_form.amount,
        **dict.fromkeys(("batch_size", "processes", "steps_per_epoch"), size),
        "scheduler": json_form.optional(json_form.text),
        "settings": FrozenMap,
    }
    state = json_form.build(State, data, readers)
    if not all(math.isfinite(rate) for rate in state.next_rates):
        raise ValueError("the next rate is not finite")
    return state
