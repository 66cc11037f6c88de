"""DeepSpeed's schedulers, its config and its checkpoints."""

from __future__ import annotations

from typing import TYPE_CHECKING

from lrshim.frameworks.deepspeed.config import LAUNCHES
from lrshim.frameworks.deepspeed.schedulers import SCHEDULERS
from lrshim.run.framework import Framework

if TYPE_CHECKING:
    from lrshim.run.checkpoint import Checkpoint
    from lrshim.run.receiver import Maker, Receiver
    from lrshim.run.store import Store


def _layouts() -> tuple[type[Checkpoint], ...]:
    from lrshim.frameworks.deepspeed.checkpoint import DeepSpeed

    return (DeepSpeed,)


def _stores() -> tuple[type[Store], ...]:
    from lrshim.frameworks.deepspeed.zero import Engine

    return (Engine,)


def _receiver(checkpoint: Checkpoint, store: Store | None, to: str) -> Receiver | None:
    from lrshim.frameworks.deepspeed import universal, zero

    if not isinstance(store, zero.Engine) or checkpoint.launched:
        return None
    return universal.Universal(checkpoint, universal.weights_of(store), store)


def _makers() -> dict[str, Maker]:
    from lrshim.frameworks.deepspeed.universal import Universal
    from lrshim.run.receiver import only_its_own_layout

    return {"": Universal.beside, **dict.fromkeys(("fsdp", "accelerate"), only_its_own_layout)}


FRAMEWORK = Framework(
    SCHEDULERS,
    LAUNCHES,
    aliases=("ds",),
    refused_names={"lrrangetest": "LRRangeTest, a range test"},
    layouts=_layouts,
    stores=_stores,
    receiver=_receiver,
    makers=_makers,
)
