"""Weighs a source's snapshot and the user's facts into a State."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from lrshim.errors import ContradictionError, FormatError, LrshimError, MissingFactError, missing, warn
from lrshim.reading import identify
from lrshim.reading.adjust import OF_THE_CURVE, from_here_on, with_counts
from lrshim.reading.interpreter import Interpreter
from lrshim.reading.ledger import same
from lrshim.reading.saved_rates import Reading, compared
from lrshim.run import rate_keys, registry
from lrshim.run.facts import Fact, without_settings
from lrshim.run.given import Given
from lrshim.run.snapshot import Snapshot
from lrshim.run.stamp import carried_in
from lrshim.schedule.state import State
from lrshim.schedule.values import FrozenMap


def read(snapshot: Snapshot, given: Given, config: Mapping[str, Fact]) -> State:
    """The State, unless the saved rates refute it."""
    reading = weigh(snapshot, given, config)
    if reading.setup and (reading.scheduler_mismatch or (reading.mismatch and reading.unconfirmed)):
        raise ContradictionError(
            f"{reading.mismatch}, so {reading.state.scheduler} with these settings is not what the run used. "
            "Check --scheduler, --set and --processes against the run's own script."
        )
    if not reading.mismatch:
        return from_here_on(reading.state, given)
    cause = "a stock scheduler may have driven the run" if reading.setup is None else "`lrshim check` says more"
    note = f"{reading.mismatch}. lrshim follows the curve; {cause}."
    warn(f"{snapshot.label}: {note}")
    return from_here_on(reading.state.noting(note), given)


def weigh(snapshot: Snapshot, given: Given, config: Mapping[str, Fact]) -> Reading:
    if carried := carried_in(snapshot.slot.state):
        carrier, native = registry.named(carried.carrier)[0], snapshot.slot.state or {}
        if not carrier.saved.matches(native):
            raise FormatError(
                f"The state lacks the keys of {carrier.name}, which carries its curve. Use an intact copy."
            )
        saved = carrier.saved.parse(native)
        state = replace(carried.at(saved.counter), sources=FrozenMap({"curve": f"carried by {carried.carrier}"}))
        if carrier.formula.stepped_per_process and carried.clock.size > 1:
            state = replace(state, processes=int(carried.clock.size))
        unused = ", ".join(name for name in OF_THE_CURVE if getattr(given, name))
        notes = [f"The curve is carried, so these facts were not used: {unused}."] if unused else []
        state = with_counts(state, given).noting(*snapshot.notes, *notes)
        return compared(Reading(state), saved.rates, snapshot)
    _require_known_keys(snapshot, given, config)
    try:
        return _identified(snapshot, given, config)
    except ContradictionError:
        # A loop can be handed a scheduler that its saved arguments know nothing of.
        if "scheduler" not in snapshot.launch or _arguments_fit(snapshot):
            raise
        unnamed = {name: fact for name, fact in without_settings(snapshot.launch).items() if name != "scheduler"}
        return _identified(replace(snapshot, launch=unnamed), given, config)


def _require_known_keys(snapshot: Snapshot, given: Given, config: Mapping[str, Fact]) -> None:
    """Ask about saved arguments that may shape the schedule, unless the user has described or explained them."""
    saved = snapshot.launch.get("unknown_keys")
    if saved is None or given.scheduler:
        return
    ignored, stated = set(map(rate_keys.canonical, given.ignore)), config.get("schedule_keys")
    explained = stated.value if stated and stated.is_known else {}
    keys = {k: v for k, v in saved.value.items() if k not in ignored and not same(explained.get(k), v)}
    if keys:
        shown = list(keys.items())[:8]
        raise MissingFactError(
            f"{saved.origin} has {', '.join(f'{key:.80}={value!r:.40}' for key, value in shown)}, which may change "
            "the learning rate and which lrshim does not know. If the schedule does not depend on that, give "
            f"{' '.join(f'--ignore {key:.80}' for key, _ in shown)} (in Python, ignore=[...]). Otherwise give the "
            "launcher's own config with --config, or describe the schedule with --scheduler and --set.",
            "ignore",
        )


def _arguments_fit(snapshot: Snapshot) -> bool:
    try:
        return not _identified(snapshot, Given(), {}).mismatch
    except LrshimError:
        return True


def _identified(snapshot: Snapshot, given: Given, config: Mapping[str, Fact]) -> Reading:
    left, origin = identify.candidates(snapshot, config, given.scheduler)
    if len(left) == 1:
        return Interpreter(left[0], origin, snapshot, given, config).reading()
    has_rates = any("lr" in group for group in snapshot.slot.groups)
    suggestion = config.get("suggested") or snapshot.launch.get("suggested")
    suggested = [s for s in registry.named(suggestion.value) if s in left] if suggestion and suggestion.is_known else []
    doubt = snapshot.launch.get("scheduler_doubt")
    has_rates |= bool(doubt)  # the scheduler's own saved rate must then confirm the suggestion
    if suggestion and suggested and not has_rates:
        reading = Interpreter(suggested[0], suggestion.origin, snapshot, given, config).reading()
        if "may_be_old" in {**config, **snapshot.launch}:
            from lrshim.schedule import compare

            others = [Interpreter(old, "", snapshot, given, config).reading().state for old in suggested[1:]]
            if all(compare.gap(reading.state, other, compare.remaining(other)).exact for other in others):
                return reading
            raise identify.ask(suggested, snapshot, [])
        note = f"{suggestion.origin} is taken to be for today's {suggested[0].name}; --scheduler names another."
        return replace(reading, state=reading.state.noting(note))
    agreeing = {}
    for scheduler in (suggested or left) if has_rates and (suggested or snapshot.slot.state) else ():
        try:
            reading = Interpreter(scheduler, "the saved rate", snapshot, given, config).reading()
        except LrshimError:
            if suggested:
                raise
            continue
        if not reading.mismatch:
            agreeing[scheduler] = reading
    if suggested and len(agreeing) == 1:
        (reading,) = agreeing.values()
        # In the warm-up, every variant agrees with the saved rate.
        if reading.state.groups[0].rate.phase_at(reading.state.position).falls:
            return reading
    if doubt and suggested:
        name = suggested[0].short_name
        options = f"{name} if the run followed its arguments, or else the scheduler that it used, with --set"
        raise missing("scheduler", doubt.value, options, [name])
    raise identify.ask(left, snapshot, list(agreeing))
