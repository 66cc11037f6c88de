"""The State: a run's schedule, and how far along it the run is."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any

from lrshim.errors import LrshimError, MissingFactError, missing
from lrshim.schedule import json_form
from lrshim.schedule.clock import NONE_SKIPPED, Clock, Skipped
from lrshim.schedule.curve import Curve
from lrshim.schedule.peaks import highest
from lrshim.schedule.values import DECOUPLED, FrozenMap, rounding_of, snap

STATE_FORMAT = "lrshim.state"


@dataclass(frozen=True)
class Group:
    """The schedule of one of the optimizer's parameter groups."""

    rate: Curve
    #: Weight decay before it is multiplied by the group's `wd_mult`. None if the scheduler does not set it.
    weight_decay: Curve | None = None
    #: The known entries of the optimizer's parameter group: `initial_lr`, `max_lr`, `wd_mult` and the like.
    options: FrozenMap = field(default_factory=FrozenMap)
    #: SGD's momentum or Adam's beta1, where the scheduler sets it.
    momentum: Curve | None = None

    @property
    def curves(self) -> tuple[Curve | None, ...]:
        return self.rate, self.weight_decay, self.momentum

    def with_each(self, change: Callable[[Curve], Curve]) -> Group:
        """Return the group with `change` applied to each of its curves."""
        weight_decay, momentum = (curve and change(curve) for curve in self.curves[1:])
        return Group(change(self.rate), weight_decay, self.options, momentum)

    @property
    def decoupled(self) -> bool:
        """True if this is the embeddings' group, which may have a learning rate of its own."""
        return bool(self.options.get(DECOUPLED))


@dataclass(frozen=True)
class State:
    """A run's learning-rate schedule and its current position on that schedule. `lrshim.read` makes one."""

    groups: tuple[Group, ...]
    clock: Clock
    #: The value of the scheduler's counter whose learning rate the next optimizer step uses.
    position: float
    #: The index of the next optimizer step, from 0.
    step: int
    #: The position at which the schedule was planned to end.
    end: float | None = None
    #: The number of optimizer steps in the whole run.
    until: int | None = None
    #: Before this position the curve is uncertain: it depends on settings that the rest of the run does not need.
    known_from: float = 0
    #: The run's sizes from now on, for targets whose scheduler counts samples, processes or epochs.
    batch_size: int | None = None
    processes: int | None = None
    steps_per_epoch: int | None = None
    #: The scheduler that made the curve. `settings` is emptied once it no longer describes the curve.
    scheduler: str | None = None
    settings: FrozenMap = field(default_factory=FrozenMap)
    #: Where each fact came from.
    sources: FrozenMap = field(default_factory=FrozenMap, compare=False)
    notes: tuple[str, ...] = field(default=(), compare=False)
    #: The next three fields only affect the launch that an export writes, and are not stored.
    skipped: Skipped = field(default=NONE_SKIPPED, compare=False)
    from_version: str | None = field(default=None, compare=False)
    to_version: str | None = field(default=None, compare=False)
    #: Before this optimizer step the run may have been on another curve.
    history_from: int = field(default=0, compare=False)
    #: For a curve stored as a table: the last position whose learning rate is known.
    known_until: float | None = None

    @property
    def framework(self) -> str | None:
        return self.scheduler and self.scheduler.partition(".")[0]

    def lr(self, k: int, group: int = 0) -> float:
        """Return the learning rate that optimizer step k uses."""
        try:
            return self._group(group).rate.at(self._known_position(k))
        except OverflowError:
            raise LrshimError(f"The learning rate at step {k} overflows.", "Check the schedule's settings.") from None

    def weight_decay(self, k: int, group: int = 0) -> float | None:
        """Return the weight decay that optimizer step k uses, or None if the schedule does not set it."""
        chosen = self._group(group)
        if chosen.weight_decay is None:
            return None
        return chosen.weight_decay.at(self._known_position(k)) * float(chosen.options.get("wd_mult", 1))

    def momentum(self, k: int, group: int = 0) -> float | None:
        """Return the momentum or beta1 that optimizer step k uses, or None if the schedule does not set it."""
        curve = self._group(group).momentum
        return curve.at(self._known_position(k)) if curve else None

    def _known_position(self, k: int) -> float:
        position = self.position_at(k)
        if self.known_until is not None and position > self.known_until + rounding_of(position):
            raise self.past_its_end(k)
        return position

    def past_its_end(self, k: int) -> LrshimError:
        """Return the error for an optimizer step k that lies past the end of the table of learning rates."""
        assert self.known_until is not None
        return LrshimError(
            f"Step {k} is past the end of the table of learning rates, which stops at step "
            f"{math.floor(self.step_at(self.known_until))}.",
            "Read the source again with a later `until`, or re-plan.",
        )

    def to_json(self) -> str:
        """Return the State as versioned JSON, which `from_json` and `lrshim.read` open."""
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

    def position_at(self, k: int) -> float:
        """Return the scheduler's position at optimizer step k."""
        if k >= self.step:
            return self.clock.advance(self.position, k - self.step)
        if k < self.first_known:
            raise MissingFactError(
                f"Step {k} is in the past, and the source determines the learning rate only from step "
                f"{self.first_known} on. Give the warm-up's settings and the batch ramp to see earlier ones.",
                "settings",
            )
        return self.clock.advance(0, k)

    @cached_property
    def first_known(self) -> int:
        """The earliest optimizer step whose learning rate is certain."""
        if not math.isclose(self.clock.advance(0, self.step), self.position, rel_tol=1e-12):
            return self.step
        return min(self.step, math.ceil(self.clock.steps_between(0, self.known_from)))

    @cached_property
    def peak(self) -> float:
        """The highest learning rate that any optimizer step uses, in any group."""
        return max(map(self.peak_of, {group.rate for group in self.groups}))

    def peak_of(self, curve: Curve) -> float:
        """Return the highest value of a curve at any of this run's optimizer steps."""
        if self.clock.per_update is None:
            return curve.peak
        # If the positions of past steps are not known, take them to be evenly spaced.
        steady = math.isclose(self.clock.advance(0, self.step), self.position, rel_tol=1e-12)
        start = 0 if steady else self.position % self.clock.legs(0)[0].size
        last = (
            self.position_at(max(self.step, self.until - 1)) if self.until else max(self.position, self.end or math.inf)
        )
        return max(highest(curve, self.clock, start, self.position), highest(curve, self.clock, self.position, last))

    @property
    def samples(self) -> int | None:
        """The number of samples that the run has consumed, or None if that is not known."""
        if self.clock.unit == "sample":
            return round(self.position + (self.skipped.samples or self.skipped.steps * (self.batch_size or 0)))
        return self.batch_size and (self.step + self.skipped.steps) * self.batch_size

    @property
    def next_rates(self) -> list[float]:
        """Each group's learning rate at the next optimizer step."""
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
        """The first parameter group that is not the embeddings' own."""
        return next((group for group in self.groups if not group.decoupled), self.groups[0])

    @property
    def decouples(self) -> bool:
        """True if the embeddings follow a learning-rate curve of their own."""
        return any(group.decoupled and group.rate != self.main.rate for group in self.groups)

    @cached_property
    def moves_weight_decay(self) -> bool:
        """True if some group's weight decay still changes after the current position."""
        return any(g.weight_decay and g.weight_decay.moves_after(self.position) for g in self.groups)

    @cached_property
    def moves_momentum(self) -> bool:
        """True if the scheduler sets some group's momentum."""
        return any(group.momentum for group in self.groups)

    def step_at(self, position: float) -> float:
        """Return the index of the optimizer step at a scheduler position; a fraction if no step lands there."""
        return self.step + self.clock.steps_between(self.position, position)

    @property
    def horizon(self) -> int | None:
        """The optimizer step at which the run ends or, failing that, its curve. None if unknown or already past."""
        if self.until is not None and self.until > self.step:
            return self.until
        if self.end is not None and self.end > self.position:
            return math.ceil(self.step_at(self.end))
        return None

    def at(self, k: int) -> State:
        """Return the same schedule, positioned just before optimizer step k."""
        return replace(self, step=k, position=self.position_at(k))

    def with_notes(self, *notes: str) -> State:
        """Return the State with these notes added, without repeats."""
        return replace(self, notes=tuple(dict.fromkeys((*self.notes, *notes))))

    def known_batch_size(self) -> int:
        if self.batch_size is None:
            raise missing(
                "batch_size",
                "The source counts optimizer steps, and turning them into samples takes its batch size",
                "the samples in one optimizer step over all ranks, a whole number such as 2048",
            )
        return self.batch_size

    def with_batch_size(self, batch_size: int) -> State:
        """Return the State for a new batch size from now on, with the same learning rate after the same samples."""
        old = self.in_samples()
        clock = Clock("sample", batch_size)
        if old.clock.per_update is None:
            return replace(old, clock=clock, batch_size=batch_size, step=old.step or int(old.position // batch_size))
        past = [(min(stop, old.position), size) for stop, size in (*old.clock.ramp, (math.inf, old.clock.size))]
        new = replace(old, clock=replace(clock, ramp=tuple(past)), batch_size=batch_size)
        if old.until is None or old.until <= old.step:
            return new
        return replace(new, until=math.ceil(new.step_at(old.position_at(old.until))))

    def in_samples(self) -> State:
        """Return the State with its scheduler counting samples."""
        return self if self.clock.unit == "sample" else self.on_clock(Clock("sample", self.known_batch_size()))

    def on_clock(self, clock: Clock) -> State:
        """Return the State on another clock, with the same learning rate at each optimizer step.

        Neither clock may have a batch-size ramp still ahead.
        """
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
        raise ValueError("the next learning rate is not finite")
    return state
