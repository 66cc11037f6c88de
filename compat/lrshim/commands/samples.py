"""Gives a training loop the samples that a run has still to draw."""

from __future__ import annotations

import os
from typing import Any

from lrshim.errors import MissingFactError, about
from lrshim.formats.files import as_path
from lrshim.reading import sample_order, sources
from lrshim.run.launch_record import LaunchRecord
from lrshim.run.overrides import Overrides
from lrshim.run.sample_order import SampleOrder, UnknownOrder
from lrshim.samples.remaining import RemainingSamples


def _recorded(source: Any, overrides: Overrides) -> SampleOrder | None:
    """Return the order that a conversion has recorded. That holds even after the resumed run saves into its folder."""
    if not isinstance(source, (str, os.PathLike)) or overrides.data_order or overrides.to_batch_size:
        return None
    record = LaunchRecord.in_folder(as_path(source))
    return record.sample_order if record else None


def remaining_samples(source: Any, dataset_length: int, overrides: Overrides) -> RemainingSamples:
    if recorded := _recorded(source, overrides):
        with about(source):
            return RemainingSamples(recorded._replace(until=overrides.until or recorded.until), dataset_length)
    opened = sources.open_source(source, overrides)
    schedule = sources.resolve_schedule(opened, overrides)
    with about(opened.label):
        order = sample_order.resolve(opened.checkpoint, schedule, overrides)
        if isinstance(order, UnknownOrder):
            fix = 'If you know the order, give --data-order (in Python, data_order=...), such as "distributed,seed=0".'
            raise MissingFactError(order.cause, "data_order", fix=fix)
        return RemainingSamples(order, dataset_length)
