"""Looks for settings with which a stock scheduler follows what remains of a curve.

Each scheduler makes offers for the curve's outline. No offer is trusted: every one is built and compared.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from lrshim.errors import SettingsError
from lrshim.export.simplex import minimise
from lrshim.export.target_counter import counter_for, release_for
from lrshim.schedule import compare
from lrshim.schedule.clock import NO_LEAD, Clock
from lrshim.schedule.compare import Gap
from lrshim.schedule.curve import Floats
from lrshim.schedule.outline import Outline, outline
from lrshim.schedule.state import Group, State
from lrshim.schedule.values import EXACT, is_number, is_whole, plain, snap, tidy
from lrshim.scheduler import Scheduler, Setup

_TUNED = 3
#: With more curves than this, the search is among a few of them.
_MOST_CURVES = 6


@dataclass(frozen=True)
class _Frame:
    """The source, laid on a target's counter that reads `counter` at the next update."""

    source: State
    clock: Clock
    counter: float
    shifted: bool


@dataclass(frozen=True)
class _Candidate:
    setup: Setup
    #: The schedule that the stock scheduler would follow.
    state: State
    frame: _Frame
    #: What it was offered for, and its place among the offers; no outlines for the source's own settings.
    outlines: tuple[Outline, ...] = ()
    offer: int = 0
    #: How its outlines have been tuned.
    nudges: tuple[tuple[float, ...], ...] = ()


class _Rank(NamedTuple):
    """What counts against a candidate, the worst first."""

    cannot_launch: bool
    changes_length: bool
    moves_the_data: bool
    between_ticks: bool
    not_its_own_settings: bool
    negative_length: bool
    other_peak: bool
    moved_counter: bool


class Search:
    def __init__(self, source: State, targets: Sequence[Scheduler], fresh: bool, launchable: bool) -> None:
        self.whole, source = source, _few_of(source) if targets else source
        self.source, self.fresh, self.launchable = source, fresh, launchable
        self.releases = {scheduler: release_for(source, scheduler) for scheduler in targets}
        #: The groups' indexes, with the embeddings' last: settings are chosen for a main group.
        self.order = sorted(range(len(source.groups)), key=lambda index: source.groups[index].decoupled)
        self.data = (source.samples, source.batch_size) if launchable and not fresh else None
        self.count = compare.remaining(self.whole)
        self.to_go = None if source.horizon is None else source.horizon - source.step
        self.rates_only = replace(source, groups=tuple(Group(g.rate) for g in source.groups))
        self.probes = compare.probes([source], 0, self.count)
        frames: dict[tuple[Clock, float], list[tuple[_Frame, list[tuple[Outline, ...]]]]] = {}
        self.candidates: list[_Candidate] = []
        for scheduler in targets:
            counter = counter_for(source, scheduler)
            if counter not in frames:
                frames[counter] = [(frame, self._outlines(frame)) for frame in self._frames(*counter)]
            self.candidates += self._offers(scheduler, frames[counter])
        self.candidates.sort(key=self._rank)

    def exact(self) -> tuple[Setup, Gap] | None:
        """The preferred among the exact settings."""
        wanted = self.source.next_rates
        slack = EXACT * self.source.peak
        for candidate in self.candidates:
            starts_right = all(abs(a - b) <= slack for a, b in zip(wanted, candidate.state.next_rates, strict=True))
            exact = starts_right and compare.gap_at(self.source, candidate.state, [self.probes]).exact
            if exact and (widened := self._for_every_group(candidate)) and (gap := self._gap(widened)).exact:
                return widened.setup, gap
        return None

    def nearest(self, tolerance: float) -> tuple[Setup, Gap] | None:
        """The best fit; one that the launcher can express, if that is within the tolerance."""
        errors = [max(EXACT, self._rate_error(candidate)) for candidate in self.candidates]
        nearest: dict[tuple[Scheduler, int], _Candidate] = {}
        for _, candidate in sorted(zip(errors, self.candidates, strict=True), key=lambda pair: pair[0]):
            nearest.setdefault((candidate.setup.scheduler, candidate.offer), candidate)
        rough = sorted(
            (self._tuned(candidate, 0.1) for candidate in islice(nearest.values(), _TUNED)), key=self._rate_error
        )
        # A simplex stalls on the corners of a largest error, and a restart gets it going again.
        tuned = [reduce(self._tuned, (0.2, 0.05, 0.02), rough[0]), *rough[1:]] if rough else []
        gaps = [(candidate, self._gap(candidate)) for candidate in filter(None, map(self._for_every_group, tuned))]
        if not gaps:
            return None
        candidate, gap = min(
            gaps, key=lambda pair: (pair[1].error > tolerance or self._rank(pair[0]).cannot_launch, pair[1].error)
        )
        return candidate.setup, gap

    def _gap(self, candidate: _Candidate) -> Gap:
        return compare.gap(self.whole, candidate.state, self.count)

    def _for_every_group(self, candidate: _Candidate) -> _Candidate | None:
        """The same offer, made for the whole source."""
        if self.whole is self.source:
            return candidate
        scheduler, laid = candidate.setup.scheduler, candidate.frame
        whole = Search(self.whole, (), self.fresh, self.launchable)
        whole.releases = self.releases
        frame = whole._frame(laid.clock, laid.counter, laid.shifted)
        if not candidate.outlines:
            return whole._own_settings(scheduler, frame)
        nudged = (reduce(_all_nudged, candidate.nudges, outlines) for outlines in self._described(laid))
        place = next(index for index, outlines in enumerate(nudged) if outlines == candidate.outlines)
        outlines = reduce(_all_nudged, candidate.nudges, next(islice(whole._described(frame), place, None)))
        offer = next(islice(whole._offered(scheduler, outlines), candidate.offer, None), None)
        return offer and whole._built(scheduler, frame, *offer, outlines, candidate.offer)

    def _rate_error(self, candidate: _Candidate) -> float:
        rates_only = tuple(Group(group.rate) for group in candidate.state.groups)
        return compare.gap_at(self.rates_only, replace(candidate.state, groups=rates_only), [self.probes]).error

    # Where the target's counter may stand

    def _frames(self, clock: Clock, natural: float) -> Iterator[_Frame]:
        if self.fresh:
            yield self._frame(Clock(clock.unit, clock.size), 0, shifted=False)
            return
        frame = self._frame(clock, natural, shifted=False)
        yield frame
        if clock.ramps_after(natural):
            return
        # Most warm-ups and inverse square roots are tied to tick 0, so the counter has to suit them.
        shape = next(self._described(frame))[self.order[0]]
        zeros = [natural - self.source.position * clock.size / self.source.clock.size]
        if shape.rise == "linear" and shape.rise_from < shape.peak:
            zero = shape.rise_end * shape.rise_from / (shape.rise_from - shape.peak)
            zeros += [zero, zero + 1, zero - 1]
            if self.data and shape.floor > shape.rise_from:  # WSD's warm-up starts from its floor
                zeros.append(shape.rise_end * (shape.floor - shape.rise_from) / (shape.peak - shape.rise_from))
        if shape.fall == "inverse-sqrt":
            zeros.append(shape.pole)
        if shape.fall:
            zeros += [shape.fall_start - max(least, math.ceil(shape.fall_start)) for least in (0, 3)]
        for counter in dict.fromkeys(snap(natural - zero) for zero in zeros):
            if counter >= 0 and abs(counter - natural) > 1e-6 * clock.size:
                yield self._frame(Clock(clock.unit, clock.size), counter, shifted=True)

    def _frame(self, clock: Clock, counter: float, shifted: bool) -> _Frame:
        source = self.source
        where = (source.position, counter, clock.size / source.clock.size)
        moved = {
            curve: curve.moved(*where) for group in source.groups for curve in (group.rate, group.weight_decay) if curve
        }
        groups = (
            replace(g, rate=moved[g.rate], weight_decay=g.weight_decay and moved[g.weight_decay]) for g in source.groups
        )
        return _Frame(replace(source, groups=tuple(groups)), clock, counter, shifted)

    # What the schedulers offer

    def _outlines(self, frame: _Frame) -> list[tuple[Outline, ...]]:
        return list(dict.fromkeys(self._described(frame)))

    def _described(self, frame: _Frame) -> Iterator[tuple[Outline, ...]]:
        """Several descriptions of the same curves, one outline a group in each."""
        now, size = frame.counter, frame.clock.size
        last = snap(frame.clock.advance(now, self.to_go or self.count))
        curves = [group.rate for group in frame.source.groups]
        first: tuple[Outline, ...] = ()
        for seen_until in (math.inf, last):
            each = {curve: outline(curve, now, size, last, seen_until) for curve in set(curves)}
            shapes = tuple(each[curve] for curve in curves)
            first = first or shapes
            yield shapes
            for start in (max(0, math.ceil(shapes[self.order[0]].fall_start)), math.floor(now)):
                restarted = {shape: shape.started_at(start) or shape for shape in each.values()}
                yield tuple(restarted[shape] for shape in shapes)
        if self.data and self.to_go and frame.shifted and frame.clock.unit == "step":
            # For a launcher that ends the schedule at its own last iteration.
            loops_last = self.source.step + self.source.lead.updates + self.to_go
            yield tuple(replace(shape, last=loops_last) for shape in first)

    def _offers(self, scheduler: Scheduler, frames: list[tuple[_Frame, list[tuple[Outline, ...]]]]) -> list[_Candidate]:
        found = [self._own_settings(scheduler, frames[0][0])]
        for frame, descriptions in frames:
            for outlines in descriptions:
                offers = enumerate(self._offered(scheduler, outlines))
                found += [self._built(scheduler, frame, *offer, outlines, index) for index, offer in offers]
        return [candidate for candidate in found if candidate]

    def _lead(self, outlines: Sequence[Outline]) -> Outline | None:
        """The group that the settings are chosen for: the first that is not frozen."""
        shapes = [outlines[index] for index in self.order] if outlines else []
        return next((shape for shape in shapes if shape.peak), shapes[0] if shapes else None)

    def _offered(self, scheduler: Scheduler, outlines: Sequence[Outline]) -> Iterator[tuple[Any, list[dict[str, Any]]]]:
        lead = self._lead(outlines)
        try:
            for offer in scheduler.target.propose(lead) if scheduler.target and lead else ():
                yield scheduler.require_target().extend_to_groups(offer, outlines)
        except ArithmeticError:
            return

    def _own_settings(self, scheduler: Scheduler, frame: _Frame) -> _Candidate | None:
        source = self.source
        if scheduler.name != source.scheduler or not source.settings or frame.counter != source.position:
            return None
        keys = {*scheduler.formula.group_keys, *(() if scheduler.formula.peak_setting else ("initial_lr",))}
        own = [{key: value for key, value in group.options.items() if key in keys} for group in source.groups]
        _, usual = scheduler.require_target().extend_to_groups(source.settings, next(self._described(frame)))
        inherited = [{key: source.settings[key] for key in group if key in source.settings} for group in usual]
        return self._built(
            scheduler,
            frame,
            plain(source.settings),
            [{**a, **b} for a, b in zip(inherited, own, strict=True)],
        )

    def _built(
        self,
        scheduler: Scheduler,
        frame: _Frame,
        settings: Any,
        groups: list[dict[str, Any]],
        outlines: tuple[Outline, ...] = (),
        offer: int = 0,
    ) -> _Candidate | None:
        if not (scheduler.require_target().allows_fractional_counter or is_whole(frame.counter)):
            return None
        step, lead = (0, NO_LEAD) if self.fresh else (self.source.step, self.source.lead)
        complete = {**scheduler.formula.defaults, **settings}
        setup = Setup(scheduler, complete, groups, frame.clock, frame.counter, step, self.to_go, self.fresh, lead)
        setup = replace(setup, release=self.releases[scheduler], data=self.data)
        try:
            setup = scheduler.require_target().adopt_from_source(setup, frame.source)
            scheduler.formula.check_values(
                {k: v for k, v in setup.settings.items() if k in scheduler.formula.setting_names}
            )
            scheduler.formula.check_constraints(setup.settings)
            state = scheduler.require_target().stock_state(setup)
            usable = scheduler.require_target().divisor(setup.settings) > 0 and all(
                map(math.isfinite, state.next_rates)
            )
        except (ArithmeticError, SettingsError):
            return None
        # What a named release cannot launch, its scheduler may lack too.
        must_launch = self.launchable or (setup.release and self.source.to_version)
        if not usable or (must_launch and scheduler.launcher.launch(setup) is None):
            return None
        return _Candidate(setup, state, frame, outlines, offer)

    def _rank(self, candidate: _Candidate) -> _Rank:
        """Lower is better. The sort is stable, so that the plainest scheduler wins a tie."""
        setup = candidate.setup
        scheduler = setup.scheduler
        changes_length = setup.last is not None and scheduler.launcher.length(setup) != setup.last
        negative = any(
            is_number(value) and value < 0
            for name, value in setup.settings.items()
            if name in scheduler.formula.signed_settings
        )
        lead = self._lead(candidate.outlines)
        groups = (self.source if len(candidate.outlines) == len(self.source.groups) else self.whole).groups
        peak = groups[candidate.outlines.index(lead)].rate.peak if lead else 0.0
        cannot_launch = scheduler.launcher.launch(setup) is None
        return _Rank(
            cannot_launch=cannot_launch,
            changes_length=changes_length and not cannot_launch,
            moves_the_data=scheduler.launcher.moves_the_data(setup),
            between_ticks=setup.clock.unit != "epoch" and not is_whole(setup.counter),
            not_its_own_settings=lead is not None,
            negative_length=negative and not self.fresh,
            other_peak=lead is not None and not math.isclose(lead.peak, peak),
            moved_counter=candidate.frame.shifted,
        )

    # When nothing is exact

    def _tuned(self, candidate: _Candidate, step: float) -> _Candidate:
        """Nudge the outline's peak, floor and ends until the scheduler's offer is as near as it gets."""
        if not candidate.outlines or self._rate_error(candidate) <= EXACT:
            return candidate
        scheduler = candidate.setup.scheduler

        def nudged(by: Floats) -> _Candidate | None:
            outlines = _all_nudged(candidate.outlines, nudge := tuple(by.tolist()))
            offer = next(islice(self._offered(scheduler, outlines), candidate.offer, None), None)
            built = offer and self._built(scheduler, candidate.frame, *offer, outlines, candidate.offer)
            return built and replace(built, nudges=(*candidate.nudges, nudge))

        def cost(by: Floats) -> float:
            tried = nudged(by)
            return self._rate_error(tried) if tried else math.inf

        by = minimise(cost, np.zeros(4), step, 60)
        return (nudged(by) or candidate) if cost(by) < self._rate_error(candidate) else candidate


def _few_of(source: State) -> State:
    """Groups that stand for all: the one that settings are chosen for, those at the extremes, and the embeddings'."""
    if len({group.rate for group in source.groups}) <= _MOST_CURVES and len(source.groups) <= _MOST_CURVES**2:
        return source
    places = range(len(source.groups))
    main = [index for index in places if not source.groups[index].decoupled] or [0]
    lead = next((index for index in main if source.groups[index].rate.at(source.position)), main[0])
    extremes = (pick(places, key=source.next_rates.__getitem__) for pick in (min, max))
    kept = {main[0], lead, *extremes, *islice((index for index in places if source.groups[index].decoupled), 1)}
    return replace(source, groups=tuple(source.groups[index] for index in sorted(kept)))


def _all_nudged(outlines: tuple[Outline, ...], by: tuple[float, ...]) -> tuple[Outline, ...]:
    each = {shape: _nudged(shape, *by) for shape in set(outlines)}
    return tuple(each[shape] for shape in outlines)


def _nudged(o: Outline, peak: float, floor: float, start: float, end: float) -> Outline:
    length = max(o.size, min(o.fall_end, o.last) - max(o.fall_start, o.now))

    def moved(tick: float, by: float) -> float:
        return snap(tick + round(by * length / o.size) * o.size)

    def rate(value: float) -> float:
        return tidy(float(f"{max(0.0, value):.6g}"))

    fall_start = moved(o.fall_start, start)
    return replace(
        o,
        peak=rate(o.peak * (1 + peak)),
        bottom=rate(o.bottom + floor * o.peak),
        floor=rate(o.floor + floor * o.peak),
        fall_start=fall_start,
        fall_end=max(fall_start + o.size, moved(o.fall_end, end)),
        half_life=o.half_life * math.exp(min(end, 9)),
    )
