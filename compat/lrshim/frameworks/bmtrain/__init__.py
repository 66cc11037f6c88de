"""bmtrain's schedulers, and its optimizers' files."""

from __future__ import annotations

from typing import TYPE_CHECKING

from lrshim.frameworks.bmtrain.schedulers import SCHEDULERS
from lrshim.run.framework import Framework

if TYPE_CHECKING:
    from lrshim.run.receiver import Maker
    from lrshim.run.store import Store


def _stores() -> tuple[type[Store], ...]:
    from lrshim.frameworks.bmtrain.optimizer import Pieces

    return (Pieces,)


def _makers() -> dict[str, Maker]:
    from lrshim.frameworks.bmtrain.optimizer import Gathered

    return {"": Gathered.beside}


FRAMEWORK = Framework(SCHEDULERS, aliases=("bmt",), stores=_stores, makers=_makers)
