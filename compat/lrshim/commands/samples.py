"""Gives a training loop the samples that a run has still to draw."""

from __future__ import annotations

from typing import Any

from lrshim.errors import MissingFactError, about
from lrshim.reading import sample_order, sources
from lrshim.run.overrides import Overrides
from lrshim.run.sample_order import UnknownOrder
from lrshim.samples.remaining import RemainingSamples


def remaining_samples(source: Any, dataset_length: int, overrides: Overrides) -> RemainingSamples:
    opened = sources.open_source(source, overrides)
    schedule = sources.resolve_schedule(opened, overrides)
    with about(opened.label):
        order = sample_order.resolve(opened.checkpoint, schedule, overrides)
        if isinstance(order, UnknownOrder):
            fix = 'If you know the order, give --data-order (in Python, data_order=...), such as "distributed,seed=0".'
            raise MissingFactError(order.cause, "data_order", fix=fix)
        return RemainingSamples(order, dataset_length)
