"""What a user asks of a conversion that writes a whole checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from lrshim.schedule.values import FrozenMap


class TargetRequest(NamedTuple):
    #: The template: the checkpoint or the weights that are copied with the run put in. Or NOWHERE.
    path: Path
    #: A framework, or one of its schedulers.
    to: str
    layout: str = ""
    output: Path | None = None
    carry: bool = False
    tolerance: float | None = None
    #: True insists on moving the optimizer's state, and False leaves it behind. None moves it if there is any.
    optimizer: bool | None = None
    #: Files that list an optimizer's parameters: for whichever side needs such a list, and for the target.
    names: Path | None = None
    to_names: Path | None = None
    model_order: bool = False
    #: True if the user says that the source used AdamW, and False for Adam.
    is_decoupled: bool | None = None
    #: Whether the user asks for another plan or batch size than the source has.
    changes_the_run: bool = False
    intervals: Mapping[str, int] = FrozenMap()
    #: The folder with the model's config and tokenizer, if the source does not have them.
    model: Path | None = None
    attribute: str | None = None
    expert_parallel: int | None = None
