"""ColossalAI's schedulers, and the optimizer that its Booster saves in shards."""

from __future__ import annotations

from typing import TYPE_CHECKING

from lrshim.frameworks.colossalai.schedulers import SCHEDULERS
from lrshim.run.framework import Framework

if TYPE_CHECKING:
    from lrshim.run.store import Store


def _stores() -> tuple[type[Store], ...]:
    from lrshim.frameworks.colossalai.optimizer import Sharded

    return (Sharded,)


FRAMEWORK = Framework(
    SCHEDULERS, refused_names={"onecyclelr": "OneCycleLR, a one-cycle policy"}, aliases=("colossal",), stores=_stores
)
