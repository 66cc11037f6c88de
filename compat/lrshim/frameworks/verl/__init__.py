"""verl's FSDP backend. Its Megatron backend steps Megatron's class by 1, which needs no scheduler here."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from lrshim.frameworks.verl.config import LAUNCH
from lrshim.frameworks.verl.schedulers import SCHEDULERS
from lrshim.run.framework import Framework

if TYPE_CHECKING:
    from lrshim.run.checkpoint import Checkpoint


def _layouts() -> Iterable[type[Checkpoint]]:
    from lrshim.frameworks.verl.checkpoint import Sharded

    return (Sharded,)


FRAMEWORK = Framework(SCHEDULERS, (LAUNCH,), layouts=_layouts)
