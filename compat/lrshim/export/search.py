"""Looks for settings with which a stock scheduler follows what remains of a curve.

Each scheduler proposes settings for the curve's outline. No proposal is trusted: every one is built and compared with
the source.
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
from lrshim.schedule.clock import NONE_SKIPPED, Clock
from lrshim.schedule.compare import Gap
from lrshim.schedule.curve import Floats
from lrshim.schedule.outline import Outline
from lrshim.schedule.outline import outline as outline_of
from lrshim.schedule.state import Group, State
from lrshim.schedule.values import EXACT, is_number, is_whole, plain, snap, tidy
from lrshim.scheduler import Scheduler, Setup

#: If no candidate is exact, this many of the nearest are tuned.
_CANDIDATES_TO_TUNE = 3
#: If the source's groups have more curves than this, the search looks at only a few representative groups.
_MOST_CURVES = 6


@dataclass(frozen=True)
class _Frame:
    """The source's curves, moved onto a target's counter that will read `counter` at the next optimizer step."""

    source: State
    clock: Clock
    counter: float
    #: True if `counter` is not the value that the target would have reached by running from the start.
    shifted: bool


@dataclass(frozen=True)
class _Candidate:
    """A target scheduler with settings that might follow the source."""

    setup: Setup
    #: The schedule that the stock scheduler would follow.
    state: State
    frame: _Frame
    #: The outlines, one a group, that the settings were proposed for. Empty if these are the source's own settings.
    outlines: tuple[Outline, ...] = ()
    #: The index of these settings among the scheduler's proposals for the outlines.
    proposal: int = 0
    #: The adjustments that tuning has made to the outlines, in order. Each holds the four arguments of `_nudge`.
    nudges: tuple[tuple[float, ...], ...] = ()


class _Rank(NamedTuple):
    """The drawbacks of a candidate, most serious first, so that a better candidate sorts earlier."""

    cannot_launch: bool
    changes_length: bool
    moves_the_data: bool
    fractional_counter: bool
    not_its_own_settings: bool
    negative_length: bool
    other_peak: bool
    moved_counter: bool


class Search:
    """Collects candidate settings from each of `targets`, and picks the candidate that follows `source` best.

    If `fresh` is True, the target starts with its counter at 0 and loads no state. If `launchable` is True, only
    settings that the framework's launcher can express are candidates.
    """

    def __init__(self, source: State, targets: Sequence[Scheduler], fresh: bool, launchable: bool) -> None:
        #: The source with all its groups. `self.source` may have only a few of them.
        self.whole = source
        if targets:
            source = _keep_representative_groups(source)
        self.source, self.fresh, self.launchable = source, fresh, launchable
        self.releases = {scheduler: release_for(source, scheduler) for scheduler in targets}
        #: The groups' indexes, with the embeddings' groups last, because settings are chosen for a main group.
        self.order = sorted(range(len(source.groups)), key=lambda index: source.groups[index].decoupled)
        self.data = (source.samples, source.batch_size) if launchable and not fresh else None
        #: The number of optimizer steps over which candidates are compared with the source.
        self.count = compare.remaining(self.whole)
        self.to_go = None if source.horizon is None else source.horizon - source.step
        self.lrs_only = replace(source, groups=tuple(Group(group.rate) for group in source.groups))
        self.probes = compare.probes([source], 0, self.count)
        frames: dict[tuple[Clock, float], list[tuple[_Frame, list[tuple[Outline, ...]]]]] = {}
        self.candidates: list[_Candidate] = []
        for scheduler in targets:
            counter = counter_for(source, scheduler)
            if counter not in frames:
                frames[counter] = [(frame, self._distinct_outlines(frame)) for frame in self._frames(*counter)]
            self.candidates += self._find_candidates(scheduler, frames[counter])
        self.candidates.sort(key=self._rank)

    def exact(self) -> tuple[Setup, Gap] | None:
        """Return the best-ranked setup that follows the source exactly, with its error, or None if there is none."""
        wanted = self.source.next_rates
        slack = EXACT * self.source.peak
        for candidate in self.candidates:
            starts_right = all(
                abs(lr - got) <= slack for lr, got in zip(wanted, candidate.state.next_rates, strict=True)
            )
            if not (starts_right and compare.gap_at(self.source, candidate.state, [self.probes]).exact):
                continue
            extended = self._extend_to_all_groups(candidate)
            if extended and (gap := self._gap(extended)).exact:
                return extended.setup, gap
        return None

    def nearest(self, tolerance: float) -> tuple[Setup, Gap] | None:
        """Return the setup with the smallest error, and that error, or None if there is no candidate.

        A setup that the launcher can express is preferred, as long as its error is within `tolerance`.
        """
        errors = [max(EXACT, self._lr_error(candidate)) for candidate in self.candidates]
        nearest: dict[tuple[Scheduler, int], _Candidate] = {}
        for _, candidate in sorted(zip(errors, self.candidates, strict=True), key=lambda pair: pair[0]):
            nearest.setdefault((candidate.setup.scheduler, candidate.proposal), candidate)
        rough = sorted(
            (self._tune(candidate, 0.1) for candidate in islice(nearest.values(), _CANDIDATES_TO_TUNE)),
            key=self._lr_error,
        )
        # Nelder-Mead stalls on the corners of a maximum error, so the best candidate is restarted with smaller steps.
        tuned = [reduce(self._tune, (0.2, 0.05, 0.02), rough[0]), *rough[1:]] if rough else []
        gaps = [(candidate, self._gap(candidate)) for candidate in filter(None, map(self._extend_to_all_groups, tuned))]
        if not gaps:
            return None
        candidate, gap = min(
            gaps, key=lambda pair: (pair[1].error > tolerance or self._rank(pair[0]).cannot_launch, pair[1].error)
        )
        return candidate.setup, gap

    def _gap(self, candidate: _Candidate) -> Gap:
        return compare.gap(self.whole, candidate.state, self.count)

    def _extend_to_all_groups(self, candidate: _Candidate) -> _Candidate | None:
        """Return the candidate made again for all the source's groups, if the search looked at only a few of them."""
        if self.whole is self.source:
            return candidate
        scheduler, old_frame = candidate.setup.scheduler, candidate.frame
        whole = Search(self.whole, (), self.fresh, self.launchable)
        whole.releases = self.releases
        frame = whole._make_frame(old_frame.clock, old_frame.counter, old_frame.shifted)
        if not candidate.outlines:
            return whole._reuse_source_settings(scheduler, frame)
        nudged = (reduce(_nudge_all, candidate.nudges, outlines) for outlines in self._describe(old_frame))
        place = next(index for index, outlines in enumerate(nudged) if outlines == candidate.outlines)
        outlines = reduce(_nudge_all, candidate.nudges, next(islice(whole._describe(frame), place, None)))
        proposed = next(islice(whole._proposals(scheduler, outlines), candidate.proposal, None), None)
        return proposed and whole._build_candidate(scheduler, frame, *proposed, outlines, candidate.proposal)

    def _lr_error(self, candidate: _Candidate) -> float:
        """Return a candidate's largest error in the learning rate alone, at the sampled steps."""
        lrs_only = tuple(Group(group.rate) for group in candidate.state.groups)
        return compare.gap_at(self.lrs_only, replace(candidate.state, groups=lrs_only), [self.probes]).error

    # Where the target's counter may stand

    def _frames(self, clock: Clock, natural: float) -> Iterator[_Frame]:
        """Yield a frame for each counter value worth trying.

        The first is at `natural`, the value that the target would have reached by running from the start.
        """
        if self.fresh:
            yield self._make_frame(Clock(clock.unit, clock.size), 0, shifted=False)
            return
        frame = self._make_frame(clock, natural, shifted=False)
        yield frame
        if clock.ramps_after(natural):
            return
        # Most warm-ups and inverse square roots start at counter 0, so try each counter that puts a start there.
        shape = next(self._describe(frame))[self.order[0]]
        zeros = [natural - self.source.position * clock.size / self.source.clock.size]
        if shape.rise == "linear" and shape.rise_from < shape.peak:
            zero = shape.rise_end * shape.rise_from / (shape.rise_from - shape.peak)
            zeros += [zero, zero + 1, zero - 1]
            if self.data and shape.floor > shape.rise_from:  # WSD's warm-up starts from its minimum
                zeros.append(shape.rise_end * (shape.floor - shape.rise_from) / (shape.peak - shape.rise_from))
        if shape.fall == "inverse-sqrt":
            zeros.append(shape.pole)
        if shape.fall:
            zeros += [shape.fall_start - max(least, math.ceil(shape.fall_start)) for least in (0, 3)]
        for counter in dict.fromkeys(snap(natural - zero) for zero in zeros):
            if counter >= 0 and abs(counter - natural) > 1e-6 * clock.size:
                yield self._make_frame(Clock(clock.unit, clock.size), counter, shifted=True)

    def _make_frame(self, clock: Clock, counter: float, shifted: bool) -> _Frame:
        source = self.source
        where = (source.position, counter, clock.size / source.clock.size)
        moved = {
            curve: curve.moved(*where) for group in source.groups for curve in (group.rate, group.weight_decay) if curve
        }
        groups = (
            replace(group, rate=moved[group.rate], weight_decay=group.weight_decay and moved[group.weight_decay])
            for group in source.groups
        )
        return _Frame(replace(source, groups=tuple(groups)), clock, counter, shifted)

    # What the schedulers propose

    def _distinct_outlines(self, frame: _Frame) -> list[tuple[Outline, ...]]:
        return list(dict.fromkeys(self._describe(frame)))

    def _describe(self, frame: _Frame) -> Iterator[tuple[Outline, ...]]:
        """Yield several descriptions of the frame's curves. Each description has one outline for each group."""
        now, size = frame.counter, frame.clock.size
        last = snap(frame.clock.advance(now, self.to_go or self.count))
        curves = [group.rate for group in frame.source.groups]
        first: tuple[Outline, ...] = ()
        for seen_until in (math.inf, last):
            each = {curve: outline_of(curve, now, size, last, seen_until) for curve in set(curves)}
            shapes = tuple(each[curve] for curve in curves)
            first = first or shapes
            yield shapes
            for start in (max(0, math.ceil(shapes[self.order[0]].fall_start)), math.floor(now)):
                restarted = {shape: shape.started_at(start) or shape for shape in each.values()}
                yield tuple(restarted[shape] for shape in shapes)
        if self.data and self.to_go and frame.shifted and frame.clock.unit == "step":
            # For a launcher that ends the schedule at its own last iteration.
            loops_last = self.source.step + self.source.skipped.steps + self.to_go
            yield tuple(replace(shape, last=loops_last) for shape in first)

    def _find_candidates(
        self, scheduler: Scheduler, frames: list[tuple[_Frame, list[tuple[Outline, ...]]]]
    ) -> list[_Candidate]:
        found = [self._reuse_source_settings(scheduler, frames[0][0])]
        for frame, descriptions in frames:
            for outlines in descriptions:
                proposals = enumerate(self._proposals(scheduler, outlines))
                found += [
                    self._build_candidate(scheduler, frame, *proposed, outlines, index) for index, proposed in proposals
                ]
        return [candidate for candidate in found if candidate]

    def _lead_outline(self, outlines: Sequence[Outline]) -> Outline | None:
        """Return the outline that the settings are chosen for: that of the first group whose peak is not 0."""
        shapes = [outlines[index] for index in self.order] if outlines else []
        return next((shape for shape in shapes if shape.peak), shapes[0] if shapes else None)

    def _proposals(
        self, scheduler: Scheduler, outlines: Sequence[Outline]
    ) -> Iterator[tuple[Any, list[dict[str, Any]]]]:
        """Yield each of the scheduler's proposals for the outlines, as its settings and each group's own values."""
        lead, target = self._lead_outline(outlines), scheduler.target
        if not (lead and target):
            return
        try:
            for proposed in target.propose(lead):
                yield target.extend_to_groups(proposed, outlines)
        except ArithmeticError:
            return

    def _reuse_source_settings(self, scheduler: Scheduler, frame: _Frame) -> _Candidate | None:
        """Return a candidate with the source's own settings, if the source already uses this scheduler."""
        source = self.source
        if scheduler.name != source.scheduler or not source.settings or frame.counter != source.position:
            return None
        keys = {*scheduler.formula.group_keys, *(() if scheduler.formula.peak_setting else ("initial_lr",))}
        own = [{key: value for key, value in group.options.items() if key in keys} for group in source.groups]
        _, usual = scheduler.require_target().extend_to_groups(source.settings, next(self._describe(frame)))
        inherited = [{key: source.settings[key] for key in group if key in source.settings} for group in usual]
        return self._build_candidate(
            scheduler,
            frame,
            plain(source.settings),
            [{**shared, **group} for shared, group in zip(inherited, own, strict=True)],
        )

    def _build_candidate(
        self,
        scheduler: Scheduler,
        frame: _Frame,
        settings: Any,
        groups: list[dict[str, Any]],
        outlines: tuple[Outline, ...] = (),
        proposal: int = 0,
    ) -> _Candidate | None:
        """Return a candidate with these settings, or None if the stock scheduler or its launcher cannot use them."""
        target = scheduler.require_target()
        if not (target.allows_fractional_counter or is_whole(frame.counter)):
            return None
        step, lead = (0, NONE_SKIPPED) if self.fresh else (self.source.step, self.source.skipped)
        complete = {**scheduler.formula.defaults, **settings}
        setup = Setup(scheduler, complete, groups, frame.clock, frame.counter, step, self.to_go, self.fresh, lead)
        setup = replace(setup, release=self.releases[scheduler], data=self.data)
        try:
            setup = target.adopt_from_source(setup, frame.source)
            scheduler.formula.check_values(
                {name: value for name, value in setup.settings.items() if name in scheduler.formula.setting_names}
            )
            scheduler.formula.check_constraints(setup.settings)
            state = target.stock_state(setup)
            usable = target.divisor(setup.settings) > 0 and all(map(math.isfinite, state.next_rates))
        except (ArithmeticError, SettingsError):
            return None
        # If the named release has no flags for a setting, that release's scheduler may lack the setting too.
        must_launch = self.launchable or (setup.release and self.source.to_version)
        if not usable or (must_launch and scheduler.launcher.launch(setup) is None):
            return None
        return _Candidate(setup, state, frame, outlines, proposal)

    def _rank(self, candidate: _Candidate) -> _Rank:
        """Return a candidate's sort key. The sort is stable, so the plainest scheduler wins a tie."""
        setup = candidate.setup
        scheduler = setup.scheduler
        changes_length = setup.last is not None and scheduler.launcher.length(setup) != setup.last
        negative = any(
            is_number(value) and value < 0
            for name, value in setup.settings.items()
            if name in scheduler.formula.signed_settings
        )
        lead = self._lead_outline(candidate.outlines)
        groups = (self.source if len(candidate.outlines) == len(self.source.groups) else self.whole).groups
        peak = groups[candidate.outlines.index(lead)].rate.peak if lead else 0.0
        cannot_launch = scheduler.launcher.launch(setup) is None
        return _Rank(
            cannot_launch=cannot_launch,
            changes_length=changes_length and not cannot_launch,
            moves_the_data=scheduler.launcher.moves_the_data(setup),
            fractional_counter=setup.clock.unit != "epoch" and not is_whole(setup.counter),
            not_its_own_settings=lead is not None,
            negative_length=negative and not self.fresh,
            other_peak=lead is not None and not math.isclose(lead.peak, peak),
            moved_counter=candidate.frame.shifted,
        )

    # When nothing is exact

    def _tune(self, candidate: _Candidate, step: float) -> _Candidate:
        """Adjust the peak, minimum, start and end of the outlines' decay to make the candidate's error smaller."""
        if not candidate.outlines or self._lr_error(candidate) <= EXACT:
            return candidate
        scheduler = candidate.setup.scheduler

        def nudged(by: Floats) -> _Candidate | None:
            outlines = _nudge_all(candidate.outlines, nudge := tuple(by.tolist()))
            proposed = next(islice(self._proposals(scheduler, outlines), candidate.proposal, None), None)
            built = proposed and self._build_candidate(
                scheduler, candidate.frame, *proposed, outlines, candidate.proposal
            )
            return built and replace(built, nudges=(*candidate.nudges, nudge))

        def cost(by: Floats) -> float:
            tried = nudged(by)
            return self._lr_error(tried) if tried else math.inf

        by = minimise(cost, np.zeros(4), step, 60)
        return (nudged(by) or candidate) if cost(by) < self._lr_error(candidate) else candidate


def _keep_representative_groups(source: State) -> State:
    """Return a source that has many groups with only a few of them, and any other source as it is.

    The groups kept are the one that settings are chosen for, those with the lowest and highest learning rates, and the
    embeddings'.
    """
    if len({group.rate for group in source.groups}) <= _MOST_CURVES and len(source.groups) <= _MOST_CURVES**2:
        return source
    places = range(len(source.groups))
    main = [index for index in places if not source.groups[index].decoupled] or [0]
    lead = next((index for index in main if source.groups[index].rate.at(source.position)), main[0])
    extremes = (pick(places, key=source.next_rates.__getitem__) for pick in (min, max))
    kept = {main[0], lead, *extremes, *islice((index for index in places if source.groups[index].decoupled), 1)}
    return replace(source, groups=tuple(source.groups[index] for index in sorted(kept)))


def _nudge_all(outlines: tuple[Outline, ...], by: tuple[float, ...]) -> tuple[Outline, ...]:
    each = {shape: _nudge(shape, *by) for shape in set(outlines)}
    return tuple(each[shape] for shape in outlines)


def _nudge(outline: Outline, peak: float, floor: float, start: float, end: float) -> Outline:
    """Return the outline with its decay adjusted.

    `peak` and `floor` move the peak and the minimum learning rate by fractions of the peak. `start` and `end` move the
    decay's two ends by fractions of its remaining length.
    """
    length = max(outline.size, min(outline.fall_end, outline.last) - max(outline.fall_start, outline.now))

    def moved(position: float, by: float) -> float:
        return snap(position + round(by * length / outline.size) * outline.size)

    def round_lr(value: float) -> float:
        return tidy(float(f"{max(0.0, value):.6g}"))

    fall_start = moved(outline.fall_start, start)
    return replace(
        outline,
        peak=round_lr(outline.peak * (1 + peak)),
        bottom=round_lr(outline.bottom + floor * outline.peak),
        floor=round_lr(outline.floor + floor * outline.peak),
        fall_start=fall_start,
        fall_end=max(fall_start + outline.size, moved(outline.fall_end, end)),
        half_life=outline.half_life * math.exp(min(end, 9)),
    )
