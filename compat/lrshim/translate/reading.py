"""Weighs a source's evidence and the user's facts into a State."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from lrshim.dialects import registry
from lrshim.errors import ContradictionError, FormatError, LrshimError, warn
from lrshim.schedule.state import State
from lrshim.schedule.values import FrozenMap
from lrshim.translate import identify
from lrshim.translate.evidence import SETTING, Evidence, Found
from lrshim.translate.facts import Facts
from lrshim.translate.ongoing import stated, with_facts
from lrshim.translate.reader import Reader
from lrshim.translate.saved_rates import Reading, compared
from lrshim.translate.stamp import carried_in


def read(evidence: Evidence, facts: Facts, config: Mapping[str, Found]) -> State:
    """The State, unless the saved rates refute it."""
    reading = weigh(evidence, facts, config)
    if reading.setup and (reading.scheduler_mismatch or (reading.mismatch and reading.unconfirmed)):
        raise ContradictionError(
            f"{reading.mismatch}, so {reading.state.scheduler} with these settings is not what the run used. "
            "Check --scheduler, --set and --processes against the run's own script."
        )
    if not reading.mismatch:
        return with_facts(reading.state, facts)
    cause = "a stock scheduler may have driven the run" if reading.setup is None else "`lrshim check` says more"
    note = f"{reading.mismatch}. lrshim follows the curve; {cause}."
    warn(f"{evidence.label}: {note}")
    return with_facts(reading.state.noting(note), facts)


def weigh(evidence: Evidence, facts: Facts, config: Mapping[str, Found]) -> Reading:
    if carried := carried_in(evidence.state):
        carrier, native = registry.named(carried.carrier)[0], evidence.state or {}
        if not carrier.matches(native):
            raise FormatError(
                f"The state lacks the keys of {carrier.name}, which carries its curve. Use an intact copy."
            )
        saved = carrier.parse(native)
        state = replace(carried.at(saved.counter), sources=FrozenMap({"curve": f"carried by {carried.carrier}"}))
        state = stated(state, facts).noting(*evidence.notes)
        return compared(Reading(state), saved.rates, evidence)
    try:
        return _identified(evidence, facts, config)
    except ContradictionError:
        # A loop can be handed a scheduler that its saved arguments know nothing of.
        if "scheduler" not in evidence.found or _stands(evidence):
            raise
        unnamed = {k: v for k, v in evidence.found.items() if k != "scheduler" and not k.startswith(SETTING)}
        return _identified(replace(evidence, found=unnamed), facts, config)


def _stands(evidence: Evidence) -> bool:
    try:
        return not _identified(evidence, Facts(), {}).mismatch
    except LrshimError:
        return True


def _identified(evidence: Evidence, facts: Facts, config: Mapping[str, Found]) -> Reading:
    left, origin = identify.candidates(evidence, config, facts.scheduler)
    if len(left) == 1:
        return Reader(left[0], origin, evidence, facts, config).reading()
    has_rates = any("lr" in group for group in evidence.groups)
    suggestion = config.get("suggested") or evidence.found.get("suggested")
    suggested = [s for s in registry.named(suggestion.value) if s in left] if suggestion else []
    if suggestion and suggested and not has_rates:
        reading = Reader(suggested[0], suggestion.origin, evidence, facts, config).reading()
        note = f"{suggestion.origin} is taken to be for today's {suggested[0].name}; --scheduler names another."
        return replace(reading, state=reading.state.noting(note))
    agreeing = {}
    for scheduler in (suggested or left) if has_rates and (suggested or evidence.state) else ():
        try:
            reading = Reader(scheduler, "the saved rate", evidence, facts, config).reading()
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
    raise identify.ask(left, evidence, list(agreeing))
