"""ColossalAI's schedulers, and the optimizer that its Booster saves in shards or as safetensors."""

from __future__ import annotations

from typing import TYPE_CHECKING

from lrshim.frameworks.colossalai.schedulers import SCHEDULERS
from lrshim.run.framework import Framework

if TYPE_CHECKING:
    from lrshim.run.store import Store


def _stores() -> tuple[type[Store], ...]:
    from lrshim.frameworks.colossalai.optimizer import InSafetensors, Sharded

    return (Sharded, InSafetensors)


FRAMEWORK = Framework(SCHEDULERS, aliases=("colossal",), stores=_stores)
