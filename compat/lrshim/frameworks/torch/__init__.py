"""torch's own schedulers, the state that all their subclasses save, and the files of a script's own."""

from __future__ import annotations

from typing import TYPE_CHECKING

from lrshim.frameworks.torch.schedulers import SCHEDULERS
from lrshim.run.framework import Framework

if TYPE_CHECKING:
    from lrshim.run.checkpoint import Checkpoint
    from lrshim.run.receiver import Maker
    from lrshim.run.store import Store

_BY_A_METRIC = "ReduceLROnPlateau, driven by a metric"


def _layouts() -> tuple[type[Checkpoint], ...]:
    from lrshim.frameworks.torch.own_files import OwnFile, OwnFolder

    return OwnFile, OwnFolder


def _stores() -> tuple[type[Store], ...]:
    from lrshim.frameworks.torch.stores import Distributed, InFile

    return Distributed, InFile


def _makers() -> dict[str, Maker]:
    from lrshim.frameworks.torch.receivers import Fsdp, OwnFiles

    return {"": OwnFiles.beside, "fsdp": Fsdp.beside}


FRAMEWORK = Framework(
    SCHEDULERS,
    aliases=("pytorch",),
    refused_names={
        "reducelronplateau": _BY_A_METRIC,
        **dict.fromkeys(("lambdalr", "multiplicativelr"), "an arbitrary function"),
    },
    refused_keys={"num_bad_epochs": _BY_A_METRIC},
    layouts=_layouts,
    stores=_stores,
    makers=_makers,
)
