"""Plans the conversion of a source's schedule into a copy of a target's checkpoint."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from lrshim.errors import CheckpointError, InexactError, MissingFactError, SettingsError, about, missing
from lrshim.export.conversion import carrying, export, targets
from lrshim.export.request import Target
from lrshim.formats.plan import Plan
from lrshim.optimizer.adam import Adam
from lrshim.run import facts, registry, ticks
from lrshim.run.checkpoint import Checkpoint, Groups, SkipsSchedulerError
from lrshim.run.exported import Export
from lrshim.run.given import Given
from lrshim.run.store import store_of
from lrshim.run.training import Training
from lrshim.schedule.clock import Clock
from lrshim.schedule.regroup import fitted
from lrshim.schedule.state import State
from lrshim.schedule.values import FrozenMap
from lrshim.scheduler import Scheduler

Receive = Callable[[State], tuple[State, Groups]]


class Planned(NamedTuple):
    #: The source, in the target's groups.
    source: State
    exported: Export
    plan: Plan
    checkpoint: Checkpoint
    #: The optimizer that the plan writes, and the weights outside it. None if the target keeps its own.
    adam: Adam | None = None
    frozen: Sequence[str] = ()
    requirements: Mapping[str, Any] = FrozenMap()
    has_new_groups: bool = False


def plan_into(state: State, checkpoint: Checkpoint, target: Target, given: Given, training: Training) -> Planned:
    """Only the schedule changes, and the optimizer's state stays as it is."""
    exported = fitted_to(state, checkpoint, target, given, checkpoint.receive)
    exported = with_training(exported, checkpoint, target, training, _optimizer_step(checkpoint))
    with about(target.path):
        return Planned(state, exported, checkpoint.rewrite(exported), checkpoint)


def _optimizer_step(checkpoint: Checkpoint) -> int | None:
    store = store_of(checkpoint)
    if not (store and store.has_moments):
        return 0
    return checkpoint.progress.optimizer_steps


def with_training(
    exported: Export, checkpoint: Checkpoint, target: Target, training: Training, optimizer_step: int | None
) -> Export:
    """With the settings that the run goes on with, and those of them that belong in the launch."""
    if target.intervals and not checkpoint.keeps_intervals:
        raise SettingsError(
            "This target takes its intervals from its launch. Leave out --interval, and set them there."
        )
    training = replace(training, intervals={**training.intervals, **target.intervals})
    if training.loader != checkpoint.loader:  # one loader's seed means nothing to another
        training = replace(training, data_order={}, loop_state={})
    exported = replace(exported, training=training, optimizer_step=optimizer_step, output=target.output)
    with about(target.path):
        launch = merged(exported.conversion.launch, checkpoint.launch_for(exported))
    return replace(exported, conversion=replace(exported.conversion, launch=launch))


def merged(base: Mapping[str, Any], added: Mapping[str, Any]) -> dict[str, Any]:
    both = {key: merged(base[key], added[key]) for key in base.keys() & added.keys() if isinstance(base[key], dict)}
    return {**base, **added, **both}


def suited(
    state: State, checkpoint: Checkpoint, to: str, given: Given, receive: Receive
) -> tuple[State, Groups, list[list[Scheduler]]]:
    """The source on the target's ticks and groups, those groups, and the schedulers that can stand there."""
    with about(checkpoint.root):
        choices = choices_for(checkpoint, targets(to, superseded=True))
        return *_received(checkpoint, receive, _on_its_ticks(state, checkpoint, given), choices[0]), choices


def fitted_to(state: State, checkpoint: Checkpoint, target: Target, given: Given, receive: Receive) -> Export:
    state, groups, choices = suited(state, checkpoint, target.to, given, receive)

    def converted(schedulers: Sequence[Scheduler]) -> Export:
        if target.carry:
            exported = carrying(state, schedulers, groups)
        else:
            exported = export(state, schedulers, target.tolerance, launchable=checkpoint.launched)
        return replace(exported, is_for_a_script=not checkpoint.launched)

    try:
        return converted(choices[0])
    except InexactError:
        if len(choices) == 1:
            raise
        return converted(choices[1])


def takes(checkpoint: Checkpoint, wanted: Sequence[Scheduler]) -> bool:
    """Whether one of these can stand where the checkpoint's scheduler does."""
    try:
        return bool(choices_for(checkpoint, list(wanted)))
    except CheckpointError:
        return False


def choices_for(checkpoint: Checkpoint, wanted: list[Scheduler]) -> list[list[Scheduler]]:
    """The schedulers that save what the checkpoint holds, and then others that its script could switch to."""
    if checkpoint.slot.state is None:
        return [[scheduler for scheduler in wanted if not (scheduler.target and scheduler.target.superseded)] or wanted]
    makers = registry.matching(checkpoint.slot.state)
    same = [scheduler for scheduler in wanted if scheduler in makers]
    alike = [
        s
        for s in wanted
        if s in same or (s.formula.stepped_per_process and any(maker.formula.stepped_per_process for maker in makers))
    ]
    if alike:
        return [same, alike] if same and same != alike else [alike]
    if relatives := [maker for maker in makers if maker.framework == wanted[0].framework]:
        able = [maker.name for maker in relatives if maker.target]
        way = f"Give --to {able[0]}" if able else "lrshim only reads that one: convert with --fresh instead of --into"
        raise CheckpointError(f"It holds the state of {relatives[0].name}, not of {wanted[0].name}. {way}.")
    held = max(makers, key=lambda maker: len(registry.framework(maker.framework).schedulers), default=None)
    whose = f"the format of {held.framework}" if held else "a format that lrshim does not know"
    raise CheckpointError(
        f"It holds a scheduler's state in {whose}, which {wanted[0].framework} does not write. Change --to or --into."
    )


def _on_its_ticks(state: State, checkpoint: Checkpoint, given: Given) -> State:
    """The target's counters show how its loop steps a scheduler."""
    processes = checkpoint.launch.get("processes") or (None if checkpoint.own_loop else ticks.per_update(checkpoint))
    if processes and not given.to_processes:
        if not processes.is_known:
            asked = str(processes.value).replace("--processes", "--to-processes").replace("processes=", "to_processes=")
            raise MissingFactError(asked, "to_processes")
        state = replace(state, processes=processes.value)
    saved = checkpoint.slot.state
    if not saved or not (makers := registry.matching(saved)):
        return state
    counter, units = makers[0].saved.parse(saved).counter, {maker.formula.unit for maker in makers}
    if units == {"sample"} and ticks.is_stepped_by_one(checkpoint, counter, None):
        return _in_updates(state)
    count = counter / ((state.processes or 1) if makers[0].formula.stepped_per_process else 1)
    length = facts.known(checkpoint.launch).get("steps_per_epoch") if checkpoint.counts_its_epochs else None
    if length:
        from lrshim.export import by_epochs

        return by_epochs.state_for(state, length)
    if units == {"step"} and ticks.by_epochs(checkpoint, count, given.steps_per_epoch, None):
        raise CheckpointError(
            "Its loop steps the scheduler once an epoch, which cannot follow a rate for each update. Make the script "
            "step it once an update, and then say so with --steps-per-epoch 1."
        )
    return state


def _in_updates(state: State) -> State:
    if state.clock.ramps_after(state.position):
        raise CheckpointError(
            "Its loop steps the scheduler by 1, so it cannot follow a batch ramp. Give --to-batch-size."
        )
    sources = FrozenMap({**state.sources, "target_ticks": "updates"})
    state = replace(state.on_clock(Clock()), batch_size=1, sources=sources, lead=state.lead._replace(samples=None))
    return state.noting("The target's loop steps its scheduler by 1 an update, so the lengths are in updates.")


def _received(
    checkpoint: Checkpoint, receive: Receive, state: State, schedulers: Sequence[Scheduler]
) -> tuple[State, Groups]:
    try:
        state, groups = receive(state)
    except SkipsSchedulerError as error:
        raise CheckpointError(f"{error} {_fresh_advice(error.source, schedulers)} call {error.carry}.") from None
    if state.decouples and not checkpoint.knows_its_embeddings and "groups" not in state.sources:
        cause = "The source has its embeddings on a rate of their own, and nothing says which group has them here"
        main = state.groups.index(state.main)
        raise missing("groups", cause, f"the source group that each of its groups follows; the main one is {main}")
    return (fitted(state, groups) if groups else state), groups


def _fresh_advice(state: State, schedulers: Sequence[Scheduler]) -> str:
    try:
        launch = export(state, schedulers, fresh=True, launchable=True).conversion.launch
    except InexactError:
        return "No flags give the rest of this curve from iteration 0, so"
    words = shlex.join(str(word) for flag, value in launch.items() for word in (flag, value) if word is not True)
    return f"Either launch it with these flags, which --fresh prints and with which the data starts over: {words}; or"
