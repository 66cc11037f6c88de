"""Exports a schedule: finds a stock scheduler that follows it, and gives all that the scheduler needs to take over."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from lrshim.errors import InexactError, LrshimError, SettingsError, require
from lrshim.export.target_counter import carry
from lrshim.run import metadata
from lrshim.run.exported import Conversion, Export, optimizer_settings
from lrshim.run.metadata import Metadata
from lrshim.schedule.carried import Carried
from lrshim.schedule.regroup import on_one_lr
from lrshim.schedule.state import State
from lrshim.schedule.values import Aside, PastTheEnd, is_number, plain
from lrshim.scheduler import Scheduler, Setup, lookup

if TYPE_CHECKING:
    from lrshim.schedule.compare import Gap


def targets(name: str, superseded: bool = False) -> list[Scheduler]:
    """Return the schedulers that --to can mean. With `superseded`, older generations of a class count too."""
    require(isinstance(name, str), f"The target is {name!r:.60}. Give a framework, or one of its schedulers")
    named = lookup.named(name)
    found = [scheduler for scheduler in named if scheduler.target]
    if not found:
        frameworks = sorted({scheduler.framework for scheduler in lookup.schedulers() if scheduler.target})
        raise SettingsError(f"{name} is only a source.", f"Choose a target from {', '.join(frameworks)}.")
    return [scheduler for scheduler in found if superseded or not scheduler.require_target().superseded] or found


def export(
    state: State,
    to: Sequence[Scheduler],
    tolerance: float | None = None,
    fresh: bool = False,
    launchable: bool = False,
    by_one: bool = False,
) -> Export:
    """Return the first of the schedulers in `to` that follows the rest of a curve.

    With `launchable`, the framework's launcher must be able to express the settings. `by_one` means that the target's
    loop steps a scheduler that is made for samples by 1 for each optimizer step.
    """
    from lrshim.export.search import Search

    valid = tolerance is None or (is_number(tolerance) and tolerance >= 0) or tolerance == math.inf
    require(valid, f"tolerance is {tolerance!r:.40}. Give a fraction of the peak, such as 0.01")
    wanted = to[0].name if len(to) == 1 else to[0].framework
    if state.decouples and to[0].launcher.has_one_lr and "groups" not in state.sources:
        return _without_decoupling(state, to, tolerance, fresh, launchable)
    search = Search(state, to, fresh, launchable)
    if release := search.releases[to[0]] if state.to_version else None:
        wanted += f" {release}"
    found = search.exact() or search.nearest(tolerance or 0)
    if found is None:
        raise InexactError(f"No settings of {wanted} come near the rest of this curve. {_carry_advice(to[0])}")
    setup, gap = found
    scheduler, notes = setup.scheduler, []
    if not gap.exact:
        where = f"step {gap.update} in group {gap.group}" if len(state.groups) > 1 else f"step {gap.update}"
        miss = f"{scheduler.name}, misses the {gap.quantity} by up to {gap.error:.3g} of its peak, at {where}"
        if gap.error > (tolerance or 0):
            ramp = " Or end the batch ramp with --to-batch-size." if state.clock.ramps_after(state.position) else ""
            raise InexactError(
                f"Stock {wanted} cannot follow this curve exactly. The nearest, {miss}. {_carry_advice(scheduler)} "
                f"To accept the error, give --tolerance {_rounded_up(gap.error)}.{ramp}",
                gap.error,
                gap.update,
            )
        notes.append(f"The fit, {miss}.")
    for fault in scheduler.launcher.faults(setup):
        raise LrshimError(f"{fault.cause} {fault.fix}")
    notes += _horizon_notes(state, setup, search.count)
    return _checked_export(state, setup, gap, notes, by_one)


def _without_decoupling(
    state: State, to: Sequence[Scheduler], tolerance: float | None, fresh: bool, launchable: bool
) -> Export:
    """A fit between the two curves would suit neither, so the main one is kept."""
    from lrshim.schedule import compare

    main = export(on_one_lr(state), to, math.inf, fresh, launchable)
    gap = compare.gap(state, main.setup.scheduler.require_target().stock_state(main.setup), compare.remaining(state))
    miss = (
        f"The source has its embeddings on a learning rate of their own, and {to[0].framework} launches every group on "
        f"one. The main curve misses theirs by up to {gap.error:.3g} of the peak, at step {gap.update}."
    )
    if gap.error > (tolerance or 0) and not gap.exact:
        each = ",".join(map(str, range(len(state.groups))))
        raise InexactError(
            f"{miss} If your script builds the same groups, say so with --groups {each}. "
            f"To accept the error, give --tolerance {_rounded_up(gap.error)}.",
            gap.error,
            gap.update,
        )
    notes = (*main.conversion.notes, miss)
    return main._replace(conversion=replace(main.conversion, exact=gap.exact, max_error=gap.error, notes=notes))


def carrying(
    state: State, to: Sequence[Scheduler], groups: Sequence[Mapping[str, Any]] | None = None, by_one: bool = False
) -> Export:
    """Return a state that makes the target's adapter carry the curve.

    Its native keys hold the nearest stock settings.
    """
    setup = export(state, _carriers(to), math.inf, launchable=True, by_one=by_one).setup
    carried = replace(carry(state, setup.scheduler, groups), clock=setup.clock, origin=setup.counter)
    note = f"Only lrshim.{setup.scheduler.framework} follows this state; the stock scheduler would ignore its curve."
    return _checked_export(state, setup, None, [note], by_one, carried)


def _checked_export(
    state: State, setup: Setup, gap: Gap | None, notes: list[str], by_one: bool, carried: Carried | None = None
) -> Export:
    """`gap` is how far the stock scheduler is from the source. It is None for a carried curve."""
    scheduler, target = setup.scheduler, setup.scheduler.require_target()
    groups, saved = target.param_groups(setup), None if setup.fresh else target.state_dict(setup)
    if carried:
        for index, group in enumerate(groups):
            group["lr"] = carried.state.lr(state.step, index)
            if carried.state.moves_weight_decay:
                group["weight_decay"] = carried.state.weight_decay(state.step, index)
        saved = target.adapter_state_dict(setup, [group["lr"] for group in groups])
    if saved is not None:
        saved = metadata.with_metadata(saved, _metadata(setup, by_one), carried)
    launch, launch_notes = ({}, []) if by_one else _launch(setup, is_carried=bool(carried))
    notes += launch_notes
    if setup.clock.unit == "step" and not setup.fresh and setup.counter != state.step * setup.clock.size:
        notes.append(Aside(f"To fit the curve, the target's counter stands at {setup.counter} for step {state.step}."))
    if gap and _has_an_odd_number({**(launch or setup.settings), "lr": setup.base_lrs[0]}):
        notes.append(fitted_note(state.step))
    notes += (*target.advice(setup), *(() if by_one else scheduler.launcher.advice(setup)))
    conversion = Conversion(
        scheduler.name,
        setup.base_lrs,
        plain(target.constructor_arguments(setup)),
        groups,
        saved,
        plain(launch),
        gap.exact if gap else True,
        gap.error if gap else 0.0,
        (*state.notes, *map(str, notes)),
        scheduler.launcher.optimizer(optimizer_settings(state)),
    )
    asides = frozenset(note for note in (*state.notes, *notes) if isinstance(note, (Aside, PastTheEnd)))
    return Export(conversion, setup, state, asides)


def fitted_note(step: int) -> str:
    return f"The settings are fitted to the learning rates from step {step} on, so some may look odd. Copy every digit."


def _has_an_odd_number(printed: Any) -> bool:
    """True if a setting is one that nobody would have typed."""
    if isinstance(printed, Mapping):
        return any(map(_has_an_odd_number, printed.values()))
    return isinstance(printed, float) and math.isfinite(printed) and printed != float(f"{printed:.10g}")


def _metadata(setup: Setup, by_one: bool) -> Metadata:
    clock = setup.clock
    has_one_batch_size = clock.unit == "sample" and not by_one and not clock.ramps_after(setup.counter)
    return Metadata(
        setup.scheduler.name,
        settings=setup.settings,
        groups=setup.groups,
        processes=clock.size if setup.scheduler.formula.stepped_per_process else None,
        batch_size=clock.size if has_one_batch_size else None,
        exported=True,
        by_updates=by_one,
        skipped=setup.skipped.steps,
    )


def _launch(setup: Setup, is_carried: bool) -> tuple[dict[str, Any], list[str]]:
    """Return the settings for the framework's launcher, and notes on what they cannot express."""
    launcher, notes = setup.scheduler.launcher, []
    launch = launcher.launch(setup)
    if launch is None:
        return {}, ["The framework's launcher cannot express these settings, so build the scheduler yourself."]
    if not launch:
        return {}, []
    if is_carried and (with_own_length := launcher.carrying(launch, setup)):
        launch = with_own_length
    elif setup.last is not None and launcher.length(setup) != setup.last:
        notes.append(f"Launched this way, the run ends at {launcher.length(setup)}, not at {setup.last}.")
    if launcher.has_one_lr and len(set(setup.base_lrs)) > 1:
        notes.append("The launch names one learning rate. Build the optimizer's groups with those in base_lrs.")
    return launch, notes


def _horizon_notes(state: State, setup: Setup, count: int) -> list[str]:
    from lrshim.schedule import compare

    notes, target = [], setup.scheduler.require_target().stock_state(setup)
    # A run of a known length never gets past it.
    past_the_end = Aside if state.until and state.until == state.horizon else PastTheEnd
    if state.horizon is None:
        notes.append(
            f"The run has no known end, so lrshim compared its next {count:,} steps. For more, give the last as "
            "--until N."
        )
    beyond = compare.gap_at(state, target, [compare.probes([state, target], count, 2 * count + state.step + 1)])
    if not beyond.exact and state.horizon is not None:
        note = (
            f"The two schedules agree up to step {state.horizon}, and then differ by {beyond.error:.3g} of the peak at "
            f"step {beyond.update}. If you train past step {state.horizon}, convert again with your last step as "
            "--until N."
        )
        notes.append(past_the_end(note))
    if (update := compare.climb(state)) is not None:
        note = f"Past its end the source's curve climbs again, as at step {update}."
        notes.append(Aside(note) if update >= (state.until or 0) else note)
    return notes


def _carriers(to: Sequence[Scheduler]) -> list[Scheduler]:
    if not (able := [scheduler for scheduler in to if scheduler.require_target().has_adapter]):
        raise SettingsError(f"lrshim has no drop-ins for {to[0].framework}'s own schedulers. {_carry_advice(to[0])}")
    return able


def _carry_advice(scheduler: Scheduler) -> str:
    if scheduler.launcher.inexact_advice:
        return scheduler.launcher.inexact_advice
    if not scheduler.require_target().has_adapter:
        drop_ins = (other for other in lookup.schedulers() if other.target and other.target.has_adapter)
        other = next(
            other for other in drop_ins if other.formula.stepped_per_process and not other.formula.setting_names
        )
        return f"To carry the curve exactly, build lrshim.{other.name} and call lrshim.resume(scheduler, source)."
    return (
        f"To carry the curve exactly, build lrshim.{scheduler.name} and call lrshim.resume(scheduler, source), "
        "or give --carry."
    )


def _rounded_up(error: float) -> str:
    if error == math.inf:
        return "inf"
    unit = 10.0 ** (math.floor(math.log10(error)) - 1)
    return f"{(math.floor(error / unit) + 1) * unit:.2g}"
