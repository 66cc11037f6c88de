"""What a user asks of a conversion that writes a whole checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Target:
    #: The checkpoint or the weights that are copied with the run put in.
    path: Path
    #: A framework, or one of its schedulers.
    to: str
    layout: str = ""
    output: Path | None = None
    carry: bool = False
    tolerance: float | None = None
    #: True insists on moving the optimizer's state, and False leaves it behind. None moves it if there is any.
    optimizer: bool | None = None
    #: Lists of an optimizer's parameters: for whichever side needs one, and for the target.
    names: Path | None = None
    to_names: Path | None = None
    model_order: bool = False
    #: What the user says of the source's weight decay.
    is_decoupled: bool | None = None
    #: Whether the user asks for another plan or batch size than the source has.
    changes_the_run: bool = False
    intervals: Mapping[str, int] = field(default_factory=dict)
