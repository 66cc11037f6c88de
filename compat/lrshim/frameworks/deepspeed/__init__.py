"""DeepSpeed's schedulers, its config and its checkpoints."""

from __future__ import annotations

from typing import TYPE_CHECKING

from lrshim.frameworks.deepspeed.config import LAUNCHES
from lrshim.frameworks.deepspeed.schedulers import WARMUP, WARMUP_COSINE, WARMUP_DECAY
from lrshim.run.framework import Framework

if TYPE_CHECKING:
    from lrshim.run.checkpoint import Checkpoint


def _layouts() -> tuple[type[Checkpoint], ...]:
    from lrshim.frameworks.deepspeed.checkpoint import DeepSpeed

    return (DeepSpeed,)


FRAMEWORK = Framework(
    (WARMUP, WARMUP_DECAY, WARMUP_COSINE),
    LAUNCHES,
    aliases=("ds",),
    refused_names={"onecycle": "OneCycle, a one-cycle policy", "lrrangetest": "LRRangeTest, a range test"},
    layouts=_layouts,
)
