"""Whether a checkpoint will resume on the right rate."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from lrshim import sources
from lrshim.checkpoints import layouts, logs
from lrshim.checkpoints.checkpoint import RanksDisagreeError
from lrshim.dialects.releases import ByRelease
from lrshim.dialects.scheduler import Finding, Setup
from lrshim.errors import LrshimError, MissingFactError, about
from lrshim.schedule import compare
from lrshim.schedule.curve import Curve
from lrshim.schedule.state import State
from lrshim.translate import next_release, ongoing, reading, relaunch
from lrshim.translate.evidence import SETTING, Evidence, Found, Progress
from lrshim.translate.facts import Facts
from lrshim.translate.logged import Log, Point, match
from lrshim.translate.position import explained_by_skips, likely_skips
from lrshim.translate.saved_rates import Reading
from lrshim.translate.target import release_for

_REWRITE = "`lrshim convert CHECKPOINT --to FRAMEWORK --into CHECKPOINT -o OUT`"


@dataclass
class Report:
    state: State | None = None
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    #: Whether the launch given as a config gets as far as its first update; None without one.
    loads: bool | None = None

    def add(self, outcome: relaunch.Outcome) -> None:
        self.findings += [finding for finding in outcome.findings if finding not in self.findings]
        self.notes += outcome.notes
        self.loads = outcome.loads


def check(path: Path, facts: Facts, log_path: Path | None) -> Report:
    """A config is taken as the next launch, unless the curve cannot be read without it."""
    config, log = sources.config_facts(facts), log_path and logs.read(log_path)
    with about(path):
        try:
            evidence = sources.evidence_of(path, replace(facts, config=None))
            read, launch = _read(evidence, facts, config)
        except RanksDisagreeError as error:
            cause, _, fix = str(error).rpartition(". ")
            return Report(findings=[Finding("ranks-disagree", cause + ".", fix)])
        except LrshimError:
            # That the scheduler will be skipped is worth knowing even if its curve is not.
            saved = layouts.open_checkpoint(path).saved(facts)
            skipped = [finding for finding in saved.findings if finding.code == "scheduler-skipped"]
            if not skipped:
                raise
            if not config:
                return Report(findings=skipped)
            report = Report()
            report.add(next_release.on_each(partial(_from_weights, skipped), None, config, saved, facts))
            return report
        evidence = evidence if isinstance(evidence, Evidence) else Evidence(str(path))
        state = ongoing.with_facts(read.state, facts)
        report = Report(state, [*evidence.findings, *_saved_rates(read, state)])
        report.notes = [note for note in state.notes if all(note != finding.cause for finding in report.findings)]
        if read.setup:
            _position(state, evidence.progress, report)
        elif evidence.state:
            report.notes.append(
                "The curve is carried: resume with lrshim's scheduler or callback, since a stock one ignores it."
            )
        # From a wrong position, the curve's end is misplaced too, and that is no second fault.
        if not any(finding.code.startswith("position") for finding in report.findings):
            report.findings += _shape(state, read)
        if launch and read.setup:
            _try_launch(read.setup, state, evidence, facts, launch, report)
        if log:
            _against_log(read, evidence.progress, log, report)
    return report


def _try_launch(
    setup: Setup, state: State, evidence: Evidence, facts: Facts, config: Mapping[str, Found], report: Report
) -> None:
    cluster = evidence.found.get("cluster")
    # A script does not say how many ranks it gets, and its batch can depend on that.
    if cluster and (placed := sources.config_facts(facts, cluster.value)) and _unread(placed) < _unread(config):
        config, (name, size) = placed, next(iter(cluster.value.items()))
        report.notes.append(f"This is for a launch with the checkpoint's {name}, {size}.")
    outcome = next_release.on_each(partial(relaunch.outcome, setup, state), setup.scheduler, config, evidence, facts)
    if "skips_scheduler" in config and not outcome.findings:
        # Nothing that the checkpoint has, or lacks, is then loaded.
        report.findings = [
            f for f in report.findings if f.code not in ("scheduler-skipped", "group-bounds", "group-rate")
        ]
    report.add(outcome)


def _unread(config: Mapping[str, Found]) -> int:
    values = (fact.value for fact in config.values())
    each = (one for value in values for one in (value.values() if isinstance(value, ByRelease) else [value]))
    return sum(isinstance(value, MissingFactError) for value in each)


def _from_weights(skipped: list[Finding], launch: relaunch.NextLaunch) -> relaunch.Outcome:
    """With no schedule to load, a launch is sound if it means to start one, and not from a warm-up left at 0."""
    scheduler = relaunch.launched_scheduler(launch)
    if scheduler and (refused := launch.refusal(scheduler)):
        return refused
    new = relaunch.started_afresh(launch, [{}]) if launch.known.get("skips_scheduler") == "finetune" else None
    start = launch.found.get(SETTING + "init_lr")
    if new is None or (not new.next_rates[0] and (start is None or start.assumed)):
        return relaunch.Outcome(skipped)
    note = (
        f"The checkpoint has no schedule, and the launch starts its own at the rate {new.next_rates[0]:.6g}, with the "
        "data from its beginning. To compare that with a run, give the run's checkpoint with this config."
    )
    return relaunch.Outcome(notes=[note])


def _read(evidence: Evidence | State, facts: Facts, config: Mapping[str, Found]) -> tuple[Reading, Mapping[str, Found]]:
    """The reading, and the config if it is left over to stand for the next launch."""
    if isinstance(evidence, State):
        return Reading(ongoing.stated(evidence, facts)), {}
    try:
        read = reading.weigh(evidence, facts, {})
        read.state.clock.size  # noqa: B018 - asks for the batch size if that is missing
    except MissingFactError:
        if not config:
            raise
        # Only what the checkpoint lacks is taken from the config, so that the rest can still be compared.
        read = reading.weigh(
            evidence, facts, {name: found._replace(assumed=True) for name, found in config.items() if name != "release"}
        )
    return read, config


def _saved_rates(read: Reading, state: State) -> Iterator[Finding]:
    if read.scheduler_mismatch:
        fix = (
            "The settings are not those that the run used. Restore them, or name the real ones with "
            "--scheduler and --set."
        )
        yield Finding("saved-rate", read.scheduler_mismatch + ".", fix)
    elif read.optimizer_mismatch:
        cause = f"{read.optimizer_mismatch}. The first update after a resume can use the optimizer's."
        yield Finding("group-rate", cause, f"If the curve is right, {_REWRITE} rewrites the groups.")
    if read.setup:
        yield from read.setup.scheduler.faults(replace(read.setup, release=release_for(state, read.setup.scheduler)))


def _position(state: State, progress: Progress, report: Report) -> None:
    iteration = progress.iteration
    if iteration is None:
        return
    own, loops, unit = state.step, iteration, "updates"
    if state.clock.unit == "sample":
        own, unit = round(state.position), "samples"
        loops = round(state.clock.advance(0, iteration)) if progress.samples is None else progress.samples
    if own > loops:
        twice = " That is twice as many: a load has added the saved position to the current one." * (own == 2 * loops)
        cause = f"The scheduler has counted {own} {unit}, and the run only {loops}.{twice}"
        fix = "Step it once an update and load it once. Convert an earlier checkpoint, or set its counter back."
        report.findings.append(Finding("position-ahead", cause, fix))
    elif lag := iteration - state.step:
        cause = f"The scheduler is {lag} updates behind the run's {iteration}"
        if explained_by_skips(progress, state.step):
            report.notes.append(
                f"{cause}, as after updates skipped for overflow. The scheduler's position is the right one."
            )
        else:
            fix = (
                "It was probably restarted by an earlier resume. Convert the checkpoint from before that, with --into."
            )
            report.findings.append(Finding("position-behind", f"{cause}, more than skipped updates explain.", fix))


def _shape(state: State, read: Reading) -> Iterator[Finding]:
    if state.end is None:
        return
    end, until, ticks = state.update_at(state.end), state.until, state.clock.size
    replan = "Re-plan the rest with `lrshim convert --end`."
    resting = not any(group.rate.moves_after(state.end + ticks) for group in state.groups)
    at_zero = not any(group.rate.at(state.end + ticks) for group in state.groups)
    several = state.clock.unit == "step" and ticks > 1
    early = end <= (0.9 if at_zero else 0.6) * until if until else several and state.step >= end
    if early and resting and any(group.rate.at(state.end + ticks) < group.rate.peak for group in state.groups):
        of_run = f", at {end / until:.0%} of the run's {until}" if until else ""
        why = f" The scheduler ticks {ticks} times an update, so its lengths needed multiplying by {ticks}." * several
        cause = (
            f"The curve ends at update {math.ceil(end)}{of_run}, and the rate stays at "
            f"{state.lr(max(state.step, math.ceil(end) + 1)):g}.{why}"
        )
        yield Finding("ends-early", cause, replan)
    stop = max(until or 0, state.step + (until is None or until < state.step))
    climb = compare.climb(state)
    if stop > end + 1 and not resting and climb is not None and (climb < stop or state.step > end):
        yield Finding(
            "climbs",
            f"The curve ends at update {math.ceil(end)} and climbs again, as at update {climb}.",
            replan,
        )
    if read.setup and stop > state.step:
        try:
            lowest = min(read.setup.state(stock=True).at(stop - 1).next_rates)
        except LrshimError:
            return
        if lowest < 0:
            cause = f"The stock scheduler goes negative past its end, to {lowest:g} at update {stop - 1}."
            yield Finding(
                "negative",
                cause,
                f"Import it from lrshim.{state.framework}, which holds the last level. {replan}",
            )


def _against_log(read: Reading, progress: Progress, log: Log, report: Report) -> None:
    state, iteration = read.state, progress.iteration
    # A carried curve numbers updates as its source did, which the new loop may not.
    shift = state.step - iteration if iteration is not None and not read.setup else 0
    behind = None if iteration is None else max(0, iteration + shift - state.step)
    reported, total = {}, 0
    for point in log.points:
        total = reported[point.step] = total + (point.skipped or 0)
    counts_skips = any(point.skipped is not None for point in log.points)

    def most_lag(point: Point) -> int:
        may_skip = behind is None or (point.step > (iteration or 0) and (behind or progress.loss_scaling))
        unseen = likely_skips(point.step) if may_skip and not counts_skips else 0
        # Recent Trainers, and others, log the rate that a step used instead of the next one's.
        return max(behind or 0, reported[point.step], unseen) + (point.samples is None)

    def tick(point: Point, lag: int) -> float | None:
        if point.samples is not None and state.clock.unit == "sample":
            at = max(0, point.samples - lag * state.clock.legs(point.samples)[0].size)
            return at if at >= state.known_from else None
        update = max(0, point.step + shift - lag)
        return state.tick_at(update) if update >= state.first_known else None

    def rate(curve: Curve, point: Point, lag: int) -> float | None:
        at = tick(point, lag)
        return None if at is None else curve.at(at)

    # A log has one group's rate, and does not say which.
    tries = (match(log, partial(rate, curve), most_lag) for curve in dict.fromkeys(g.rate for g in state.groups))
    best = max(tries, key=lambda found: (found.miss is None, found.compared))
    if best.miss:
        cause = (
            f"At step {best.miss.step} the log has the rate {best.miss.rate!r}, where the curve has "
            f"{best.expected:.6g}."
        )
        fix = (
            "If a restart changed the schedule on purpose, check only the log since then. Otherwise compare each "
            "restart's settings, and see that the log is this run's and counts updates."
        )
        report.findings.append(Finding("log-mismatch", cause, fix))
    elif not best.compared:
        raise MissingFactError(
            "Every logged step lies where the curve is not known. Give --config or --set for the warm-up.",
            "settings",
        )
    else:
        left_out = f" The other {len(log.points) - best.compared} lie where it is not known." * (
            best.compared < len(log.points)
        )
        lag = f", with the scheduler up to {best.lag} behind the log's step" * bool(best.lag)
        report.notes.append(f"{best.compared} logged rates are on the curve{lag}.{left_out}")
