"""Megatron's three generations of scheduler, its two token-counting forks, its launcher and its checkpoints."""

from __future__ import annotations

from typing import TYPE_CHECKING

from lrshim.frameworks.megatron.launch_reader import LAUNCH
from lrshim.frameworks.megatron.log import read_lines
from lrshim.frameworks.megatron.schedulers import SCHEDULERS
from lrshim.run.framework import Framework

if TYPE_CHECKING:
    from lrshim.run.checkpoint import Checkpoint
    from lrshim.run.receiver import Maker, Receiver
    from lrshim.run.store import Store


def _layouts() -> tuple[type[Checkpoint], ...]:
    from lrshim.frameworks.megatron.checkpoint import Megatron

    return (Megatron,)


def _stores() -> tuple[type[Store], ...]:
    from lrshim.frameworks.megatron.optimizer import Saved

    return (Saved,)


def _receiver(checkpoint: Checkpoint, store: Store | None, to: str) -> Receiver | None:
    from lrshim.frameworks.megatron import receiver
    from lrshim.frameworks.megatron.checkpoint import Megatron

    return receiver.of(checkpoint) if isinstance(checkpoint, Megatron) and to == "megatron" else None


def _makers() -> dict[str, Maker]:
    from lrshim.frameworks.megatron.receiver import beside
    from lrshim.run.receiver import only_its_own_layout

    return {"": beside, **dict.fromkeys(("fsdp", "accelerate"), only_its_own_layout)}


FRAMEWORK = Framework(
    SCHEDULERS,
    (LAUNCH,),
    aliases=("mcore", "megatron_core"),
    layouts=_layouts,
    stores=_stores,
    receiver=_receiver,
    makers=_makers,
    read_lines=read_lines,
)
