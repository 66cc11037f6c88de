"""What lrshim keeps among the callbacks in trainer_state.json, which Trainer saves again as it found them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from lrshim.formats.torchfile.nodes import view
from lrshim.run import metadata
from lrshim.run.sample_order import SampleOrder
from lrshim.schedule.versions import FIRST_VERSION, check_version

#: Not a callback's class name: on finding that, Trainer can replace the callback with one built from the record.
CARRIED, CONVERTED = metadata.KEY, "lrshim.converted"
SAMPLES = "lrshim.samples"


def carried(callbacks: Any) -> Mapping[str, Any]:
    return _attributes(callbacks, CARRIED)


def converted(callbacks: Any) -> Mapping[str, Any]:
    stored = _attributes(callbacks, CONVERTED)
    return stored and check_version(stored, CONVERTED, "The record of the conversion in trainer_state.json")


def sample_order(callbacks: Any) -> SampleOrder | None:
    """Return the order that `use_samples` has given the run, as of the last step that it followed."""
    stored, label = _attributes(callbacks, SAMPLES), "The record of the samples in trainer_state.json"
    return SampleOrder.from_stored(view(check_version(stored, SAMPLES, label).get("order")), label) if stored else None


def of_samples(order: SampleOrder) -> dict[str, Any]:
    return _record(SAMPLES, {"version": FIRST_VERSION, "order": order._asdict()})


def of_carrying(curve: str, global_step: int, counter: float) -> dict[str, Any]:
    return _record(CARRIED, {metadata.KEY: curve, "lead": global_step - counter, "followed_to": global_step})


def of_converting(global_step: int, offset: int, optimizer_step: int | None) -> dict[str, Any]:
    ahead = {} if optimizer_step is None else {"optimizer_offset": optimizer_step - global_step}
    return _record(CONVERTED, {"version": FIRST_VERSION, "at": global_step, "offset": offset, **ahead})


def _attributes(callbacks: Any, name: str) -> Mapping[str, Any]:
    return view(view(view(callbacks).get(name)).get("attributes"))


def _record(name: str, attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: {"args": {}, "attributes": attributes}}
