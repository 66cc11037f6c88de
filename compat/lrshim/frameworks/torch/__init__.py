"""torch's own schedulers, the state that all their subclasses save, and the files of a script's own."""

from __future__ import annotations

from typing import TYPE_CHECKING

from lrshim.frameworks.torch.schedulers import SCHEDULERS
from lrshim.run.framework import Framework

if TYPE_CHECKING:
    from lrshim.run.checkpoint import Checkpoint
    from lrshim.run.receiver import Maker
    from lrshim.run.store import Store

#: For each scheduler with no fixed curve: a key that only its state has, and what it is.
_REFUSED = {
    "reducelronplateau": ("num_bad_epochs", "ReduceLROnPlateau, driven by a metric"),
    "onecyclelr": ("_schedule_phases", "OneCycleLR, a one-cycle policy"),
    "cycliclr": ("step_ratio", "CyclicLR, a cyclic policy"),
    "cosineannealingwarmrestarts": ("T_0", "CosineAnnealingWarmRestarts, a cyclic policy"),
}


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
        **{name: what for name, (_, what) in _REFUSED.items()},
        **dict.fromkeys(("lambdalr", "multiplicativelr"), "an arbitrary function"),
        "chainedscheduler": "ChainedScheduler, a product of schedulers",
    },
    refused_keys=dict(_REFUSED.values()),
    layouts=_layouts,
    stores=_stores,
    makers=_makers,
)
