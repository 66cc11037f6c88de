"""A checked export: everything that a stock scheduler needs to take over."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from lrshim.dialects import registry
from lrshim.dialects.scheduler import Scheduler, Setup, require
from lrshim.errors import InexactError, LrshimError, SettingsError
from lrshim.schedule.carried import Carried
from lrshim.schedule.state import State
from lrshim.schedule.values import is_number, plain
from lrshim.translate.stamp import stamped
from lrshim.translate.target import carry, on_one_rate


@dataclass(frozen=True)
class Conversion:
    """What `lrshim.convert` returns. The first four fields after `scheduler` are used in their order."""

    scheduler: str
    #: Build the optimizer's groups with these rates.
    base_lrs: list[float]
    #: Build the stock scheduler with these keyword arguments.
    settings: dict[str, Any]
    #: Update each of the optimizer's groups with its dict.
    param_groups: list[dict[str, Any]]
    #: Load this. None for a fresh start, and for a scheduler that has no state.
    state_dict: dict[str, Any] | None
    #: The same settings for the framework's launcher; empty if it has none or cannot express them.
    launch: dict[str, Any]
    exact: bool
    #: The largest error up to the horizon, as a fraction of the peak.
    max_error: float
    notes: tuple[str, ...]
    _setup: Setup = field(repr=False, compare=False)


def targets(name: str, superseded: bool = False) -> list[Scheduler]:
    require(isinstance(name, str), f"The target is {name!r:.60}. Give a framework, such as megatron")
    named = registry.named(name)
    found = [scheduler for scheduler in named if scheduler.offers]
    if not found:
        frameworks = sorted({scheduler.framework for scheduler in registry.schedulers() if scheduler.offers})
        raise SettingsError(f"{name} is only a source. Choose a target from {', '.join(frameworks)}.")
    return [scheduler for scheduler in found if superseded or not scheduler.superseded] or found


def export(
    state: State,
    to: Sequence[Scheduler],
    tolerance: float | None = None,
    fresh: bool = False,
    launchable: bool = False,
) -> Conversion:
    from lrshim.translate.search import Search

    valid = tolerance is None or (is_number(tolerance) and tolerance >= 0) or tolerance == math.inf
    require(valid, f"tolerance is {tolerance!r:.40}. Give a fraction of the peak, such as 0.01")
    wanted = to[0].name if len(to) == 1 else to[0].framework
    if state.decouples and to[0].launches_one_rate and "groups" not in state.sources:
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
        miss = (
            f"{scheduler.name}, misses the {gap.quantity} by up to {gap.error:.3g} of its peak, "
            f"at update {gap.update}" + f" in group {gap.group}" * (len(state.groups) > 1)
        )
        if gap.error > (tolerance or 0):
            ramp = " Or end the batch ramp with --to-batch-size." * state.clock.ramps_after(state.position)
            raise InexactError(
                f"Stock {wanted} cannot follow this curve exactly. The nearest, {miss}. {_carry_advice(scheduler)} "
                f"To accept the error, give --tolerance {_rounded_up(gap.error)}.{ramp}",
                gap.error,
                gap.update,
            )
        notes.append(f"The fit, {miss}.")
    for fault in scheduler.faults(setup):
        raise LrshimError(f"{fault.cause} {fault.fix}")
    notes += _horizon_notes(state, setup, search.count)
    return _conversion(state, setup, gap.exact, gap.error, notes)


def _without_decoupling(
    state: State, to: Sequence[Scheduler], tolerance: float | None, fresh: bool, launchable: bool
) -> Conversion:
    """A fit between the two curves would suit neither, so the main one is kept."""
    from lrshim.schedule import compare

    conversion = export(on_one_rate(state), to, math.inf, fresh, launchable)
    gap = compare.gap(state, conversion._setup.state(stock=True), compare.remaining(state))
    miss = (
        f"The source has its embeddings on a rate of their own, and {to[0].framework} launches every group on one. "
        f"The main curve misses theirs by up to {gap.error:.3g} of the peak, at update {gap.update}."
    )
    if gap.error > (tolerance or 0) and not gap.exact:
        each = ",".join(map(str, range(len(state.groups))))
        raise InexactError(
            f"{miss} If your script builds the same groups, say so with --groups {each}. "
            f"To accept the error, give --tolerance {_rounded_up(gap.error)}.",
            gap.error,
            gap.update,
        )
    return replace(conversion, exact=gap.exact, max_error=gap.error, notes=(*conversion.notes, miss))


def carrying(state: State, to: Sequence[Scheduler], groups: Sequence[Mapping[str, Any]] | None = None) -> Conversion:
    """A state for the target's adapter. Its native keys hold the nearest stock settings."""
    setup = export(state, to, math.inf, launchable=True)._setup
    carried = replace(carry(state, setup.scheduler, groups), clock=setup.clock, origin=setup.counter)
    note = f"Only lrshim.{setup.scheduler.framework} follows this state; the stock scheduler would ignore its curve."
    return _conversion(state, setup, True, 0.0, [note], carried)


def _conversion(
    state: State, setup: Setup, exact: bool, error: float, notes: list[str], carried: Carried | None = None
) -> Conversion:
    scheduler, clock = setup.scheduler, setup.clock
    groups, saved = scheduler.param_groups(setup), None if setup.fresh else scheduler.state_dict(setup)
    if carried:
        for index, group in enumerate(groups):
            group["lr"] = carried.state.lr(state.step, index)
            if carried.state.moves_weight_decay:
                group["weight_decay"] = carried.state.weight_decay(state.step, index)
        saved = scheduler.carrier_state(setup, [group["lr"] for group in groups])
    if saved is not None:
        facts = {"processes": clock.size} if scheduler.per_process else {}
        if clock.unit == "sample" and not clock.ramps_after(setup.counter):
            facts = {"batch_size": clock.size}
        if setup.lead.updates:
            facts["skipped"] = setup.lead.updates
        saved = stamped(
            saved,
            carried,
            scheduler=scheduler.name,
            settings=setup.settings,
            groups=setup.groups,
            facts=facts,
        )
    launch = scheduler.launch(setup)
    if launch is None:
        notes.append("The framework's launcher cannot express these settings, so build the scheduler yourself.")
    elif launch and setup.last is not None and scheduler.launched_length(setup) != setup.last:
        notes.append(f"Launched this way, the run ends at {scheduler.launched_length(setup)}, not at {setup.last}.")
    if launch and scheduler.launches_one_rate and len(set(scheduler.base_lrs(setup))) > 1:
        notes.append("The launch names one rate. Build the optimizer's groups with those in base_lrs.")
    if clock.unit == "step" and not setup.fresh and setup.counter != state.step * clock.size:
        notes.append(f"To fit the curve, the target's counter stands at {setup.counter} for update {state.step}.")
    return Conversion(
        scheduler.name,
        scheduler.base_lrs(setup),
        plain(scheduler.arguments(setup)),
        groups,
        saved,
        plain(launch or {}),
        exact,
        error,
        (*state.notes, *notes, *scheduler.advice(setup)),
        setup,
    )


def _horizon_notes(state: State, setup: Setup, count: int) -> list[str]:
    from lrshim.schedule import compare

    notes, target = [], setup.state(stock=True)
    if state.horizon is None:
        notes.append(f"The run has no known end, so {count:,} updates were checked. --until sets the horizon.")
    beyond = compare.gap_at(state, target, [compare.probes([state, target], count, 2 * count + state.step + 1)])
    if not beyond.exact and state.horizon is not None:
        notes.append(
            f"Beyond the horizon of {state.horizon} updates, the target leaves the source's curve, by "
            f"{beyond.error:.3g} of the peak at update {beyond.update}. If the run is longer, give --until."
        )
    if (update := compare.climb(state)) is not None:
        notes.append(f"Past its end the source's curve climbs again, as at update {update}.")
    return notes


def _carry_advice(scheduler: Scheduler) -> str:
    return (
        f"To carry the curve exactly, build lrshim.{scheduler.name} and call lrshim.resume(scheduler, source), "
        "or give --carry."
    )


def _rounded_up(error: float) -> str:
    if error == math.inf:
        return "inf"
    unit = 10.0 ** (math.floor(math.log10(error)) - 1)
    return f"{(math.floor(error / unit) + 1) * unit:.2g}"
