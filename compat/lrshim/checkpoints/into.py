"""Plans the conversion of a source's schedule into a copy of a target's checkpoint."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from lrshim.checkpoints.layouts import open_checkpoint
from lrshim.checkpoints.output import Plan
from lrshim.dialects import registry
from lrshim.dialects.scheduler import Scheduler
from lrshim.errors import CheckpointError, InexactError, MissingFactError, about, missing
from lrshim.schedule.state import State
from lrshim.schedule.values import is_number
from lrshim.translate.evidence import Evidence
from lrshim.translate.export import Conversion, carrying, export, targets
from lrshim.translate.facts import Facts
from lrshim.translate.target import fitted


def plan_into(
    state: State, to: str, into: Path, facts: Facts, tolerance: float | None, carry: bool
) -> tuple[Conversion, Plan]:
    with about(into):
        checkpoint = open_checkpoint(into)
        saved = checkpoint.saved(Facts())
        choices = _choices(saved, targets(to, superseded=True))
        state = checkpoint.prepare(_on_its_processes(state, saved, facts), saved, facts)
        if state.decouples and not checkpoint.knows_its_embeddings and "groups" not in state.sources:
            cause = "The source has its embeddings on a rate of their own, and nothing says which group has them here"
            values = (
                f"the source group that each of its groups follows; the main one is {state.groups.index(state.main)}"
            )
            raise missing("groups", cause, values)
        state = fitted(state, saved.groups) if saved.groups else state

    def converted(schedulers: Sequence[Scheduler]) -> Conversion:
        if carry:
            return carrying(state, schedulers, saved.groups)
        return export(state, schedulers, tolerance, launchable=checkpoint.launched)

    try:
        conversion = converted(choices[0])
    except InexactError:
        if len(choices) == 1:
            raise
        conversion = converted(choices[1])
    plan = Plan(checkpoint.path, groups=saved.groups)
    own_batch = saved.found.get("batch_size")
    if own_batch and is_number(own_batch.value) and state.batch_size not in (None, own_batch.value):
        plan.notes.append(
            f"The schedule is for batches of {state.batch_size}, and the checkpoint was saved with {own_batch.value}. "
            "Launch with the first, or convert again with --to-batch-size."
        )
    with about(into):
        checkpoint.rewrite(plan, conversion, saved)
    return conversion, plan


def _choices(saved: Evidence, wanted: list[Scheduler]) -> list[list[Scheduler]]:
    """The schedulers that save what the checkpoint holds, and then others that its script could switch to."""
    if saved.state is None:
        return [[scheduler for scheduler in wanted if not scheduler.superseded] or wanted]
    makers = registry.matching(saved.state)
    same = [scheduler for scheduler in wanted if scheduler in makers]
    alike = [s for s in wanted if s in same or (s.per_process and any(maker.per_process for maker in makers))]
    if not alike:
        held = max(makers, key=lambda maker: len(registry.dialect(maker.framework).schedulers), default=None)
        if held and any(maker.framework == wanted[0].framework for maker in makers):
            own = [maker for maker in makers if maker.framework == wanted[0].framework]
            able = [maker.name for maker in own if maker.offers]
            way = (
                f"Give --to {able[0]}" if able else "lrshim only reads that one: convert with --fresh instead of --into"
            )
            raise CheckpointError(f"It holds the state of {own[0].name}, not of {wanted[0].name}. {way}.")
        whose = f"the format of {held.framework}" if held else "a format that lrshim does not know"
        raise CheckpointError(
            f"It holds a scheduler's state in {whose}, which {wanted[0].framework} does not write. "
            "Change --to or --into."
        )
    return [same, alike] if same and same != alike else [alike]


def _on_its_processes(state: State, saved: Evidence, facts: Facts) -> State:
    ticks = saved.found.get("processes")
    if ticks is None or facts.to_processes:
        return state
    if isinstance(ticks.value, MissingFactError):
        raise MissingFactError(
            str(ticks.value).replace("--processes", "--to-processes").replace("processes=", "to_processes="),
            "to_processes",
        )
    return replace(state, processes=ticks.value)
