"""Works out how a run draws its samples, from its checkpoint and from what the user states."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from lrshim import registry
from lrshim.checkpoint.reader import CheckpointReader
from lrshim.errors import ContradictionError, MissingFactError, SettingsError, missing
from lrshim.formats.files import as_path
from lrshim.run.launch_record import LaunchRecord
from lrshim.run.overrides import Overrides
from lrshim.run.sample_order import SEEDED, SampleOrder, UnknownOrder
from lrshim.schedule.state import State

_SWITCHES, _COUNTS = ("drop_last", "reshuffles", "steps_span_epochs"), ("seed", "ranks", "micro_batch_size")
_NOT_SHOWN = "The checkpoint does not show how the script draws its samples."
_UNKNOWN = "unknown"


def resolve(checkpoint: CheckpointReader | None, schedule: State, overrides: Overrides) -> SampleOrder | UnknownOrder:
    """Return the order from the run's next step on.

    `schedule` has the batch size and the end of the rest of the run.
    """
    order = _as_saved(checkpoint, schedule, overrides)
    if isinstance(order, UnknownOrder):
        return order
    if schedule.clock.ramps_after(schedule.position):
        return UnknownOrder("The batch size still grows.")
    order = order._replace(
        batch_size=overrides.to_batch_size or order.batch_size,
        until=None if schedule.horizon is None else order.first_step + schedule.horizon - schedule.step,
    )
    if overrides.dataset_length:
        order.require_length(overrides.dataset_length)
    return order._replace(dataset_length=overrides.dataset_length or order.dataset_length)


def _as_saved(checkpoint: CheckpointReader | None, schedule: State, overrides: Overrides) -> SampleOrder | UnknownOrder:
    iteration = checkpoint.saved.progress.iteration if checkpoint else None
    steps = schedule.step + schedule.skipped.steps if iteration is None else iteration
    shown = checkpoint.sample_order() if checkpoint else {}
    if overrides.data_order is None:
        if checkpoint and checkpoint.record and checkpoint.record.sample_order:
            return checkpoint.record.sample_order
        if isinstance(shown, (SampleOrder, UnknownOrder)):
            return shown
        if "shuffle" not in shown:
            return UnknownOrder(_NOT_SHOWN)
        facts = dict(shown)
    else:
        stated = _parse(overrides.data_order)
        if isinstance(stated, SampleOrder):
            return _continued(stated, steps)
        if isinstance(stated, UnknownOrder):
            return stated
        # A script can give its loop another sampler, so what the user states outranks the checkpoint.
        facts = {**(shown if isinstance(shown, dict) else {}), **stated}
    return _from_facts(facts, steps, _batch_size(checkpoint, schedule, overrides))


def _batch_size(checkpoint: CheckpointReader | None, schedule: State, overrides: Overrides) -> int | None:
    """Return the batch size of the steps that are done."""
    saved = checkpoint.config.batch_size.value if checkpoint else None
    return overrides.batch_size or saved or (None if overrides.to_batch_size else schedule.batch_size)


def _from_facts(facts: dict[str, Any], steps: int, batch_size: int | None) -> SampleOrder:
    if batch_size is None:
        raise missing("batch_size", "The samples of each step depend on the batch size", "the run's global batch size")
    needed = ["ranks", "micro_batch_size", *(["seed"] if facts["shuffle"] == SEEDED else [])]
    if lacking := [name for name in needed if facts.get(name) is None]:
        raise MissingFactError(
            f"The order of the samples depends on the loader's {' and '.join(lacking)}, which the checkpoint lacks.",
            "data_order",
            fix=f"Add {','.join(f'{name}=N' for name in lacking)} to --data-order.",
        )
    done = facts.pop("done", ((steps, batch_size),))
    order = SampleOrder(**facts, batch_size=batch_size, done=tuple(leg for leg in done if all(leg)), first_step=steps)
    if batch_size % order.samples_at_once:
        raise ContradictionError(
            f"The global batch of {batch_size} samples is no multiple of {order.ranks} ranks times "
            f"{order.micro_batch_size} samples.",
            "Correct --batch-size or --data-order.",
        )
    return order


def _continued(recorded: SampleOrder, steps: int) -> SampleOrder:
    if steps < recorded.first_step:
        cause = f"The run is at step {steps}, and the order that --data-order names starts at {recorded.first_step}."
        raise ContradictionError(cause, "Give the output that this run was resumed from.")
    return recorded.after(steps - recorded.first_step)


def _parse(text: str) -> Mapping[str, Any] | SampleOrder | UnknownOrder:
    """Parse --data-order: a loader's name with its settings, or the folder of an earlier output."""
    kind, *pairs = text.lower().replace(",", " ").replace(";", " ").split() or [""]
    if kind == _UNKNOWN:
        return UnknownOrder("--data-order says that the order is unknown.")
    if kind not in registry.DATA_ORDERS:
        if (record := LaunchRecord.in_folder(as_path(text))) and record.sample_order:
            return record.sample_order
        kinds = ", ".join([*registry.DATA_ORDERS, _UNKNOWN])
        raise SettingsError(
            f"The data order is {text!r:.60}.", f"Start it with one of {kinds}, or give an output's folder."
        )
    facts = dict(registry.DATA_ORDERS[kind])
    for name, _, value in (pair.replace("-", "_").partition("=") for pair in pairs):
        if name in _SWITCHES and value in ("", "true", "false"):
            facts[name] = value != "false"
        elif name in _COUNTS and value.isdecimal() and len(value) < 19 and (int(value) or name == "seed"):
            facts[name] = int(value)
        else:
            keys = ", ".join([*(f"{name}=N" for name in _COUNTS), *(f"{name}=true" for name in _SWITCHES)])
            raise SettingsError(f"The data order has {name}={value}.", f"Its settings are {keys}.")
    return facts
