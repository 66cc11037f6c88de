"""ColossalAI's schedulers, and the optimizer that its Booster saves in shards or as safetensors."""

from __future__ import annotations

from typing import TYPE_CHECKING

from lrshim.frameworks.colossalai.schedulers import SCHEDULERS
from lrshim.frameworks.torch import cycles
from lrshim.run.framework import Framework

if TYPE_CHECKING:
    from lrshim.run.store import Store


class _OneCycle(cycles.OneCycle):
    """torch's, with each group's rate for its max_lr."""

    modules = ("colossalai.",)


_TORCHS = cycles.ONE_CYCLE
ONE_CYCLE = _OneCycle(
    "colossalai.OneCycleLR",
    _TORCHS.shape,
    required=_TORCHS.required,
    defaults=_TORCHS.defaults,
    ends_at=_TORCHS.ends_at,
    told_by_keys=False,
)


def _stores() -> tuple[type[Store], ...]:
    from lrshim.frameworks.colossalai.optimizer import InSafetensors, Sharded

    return (Sharded, InSafetensors)


FRAMEWORK = Framework((*SCHEDULERS, ONE_CYCLE), aliases=("colossal",), stores=_stores)
