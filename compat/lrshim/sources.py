"""Turns whatever a user passes as a source into evidence, and that into a State."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lrshim.errors import about
from lrshim.schedule import json_form
from lrshim.schedule.state import State
from lrshim.translate import live, ongoing, reading
from lrshim.translate.evidence import Evidence, Found
from lrshim.translate.facts import Facts


def label(source: Any) -> str:
    """How refusals name a source."""
    if isinstance(source, (str, os.PathLike)):
        return os.fsdecode(source)
    if source is None:
        return "The run as described"
    return "The state dict" if isinstance(source, Mapping) else type(source).__name__


def evidence_of(source: Any, facts: Facts) -> Evidence | State:
    """What a source shows; a State if it needs no weighing."""
    if isinstance(source, State):
        return source
    if source is None:
        return Evidence(label(source))
    if not isinstance(source, (str, os.PathLike, Mapping)):
        return live.evidence_of(source)
    from lrshim.checkpoints import layouts

    if not isinstance(source, Mapping):
        evidence = layouts.evidence_at(Path(source), facts)
    else:
        evidence = layouts.evidence_in_memory(source, label(source), facts)
    if evidence.state and evidence.state.get("format") == json_form.STATE_FORMAT:
        return json_form.load_state(evidence.state)
    return evidence


def config_facts(facts: Facts, implied: Mapping[str, Any] | None = None) -> dict[str, Found]:
    """`implied` has arguments that the launcher works out for itself."""
    if facts.config is None:
        return {}
    from lrshim.checkpoints import configs

    return configs.facts_in(Path(facts.config), facts.steps_per_epoch, implied)


def state_of(source: Any, facts: Facts) -> State:
    config = config_facts(facts)
    with about(label(facts.config if source is None else source)):
        evidence = evidence_of(source, facts)
        if isinstance(evidence, State):
            return ongoing.with_facts(ongoing.stated(evidence, facts), facts)
        return reading.read(evidence, facts, config)


def state_in_updates(source: Any, facts: Facts) -> State:
    """A State that can be counted in updates. Carry alone can do without, from samples to samples."""
    state = state_of(source, facts)
    with about(label(source)):
        state.clock.size  # noqa: B018 - asks for the batch size if that is missing
    return state
