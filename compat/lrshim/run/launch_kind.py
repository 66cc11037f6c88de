"""One program's way to take its settings."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lrshim.run.arguments import Arguments, Recipes


@dataclass(frozen=True)
class LaunchKind:
    #: Whose arguments these are, as users call it.
    name: str
    recognises: Callable[[Arguments], bool]
    recipes: Callable[[Arguments], Recipes]
    #: Each key that it reads, and each that only looks as if it bore on the rate. `section.*` is a whole section.
    keys: tuple[str, ...]
    _: KW_ONLY
    #: A pattern for the commands that are its own, whatever their flags.
    program: str = ""
    #: Whether its parser takes the beginning of a flag for the flag, as argparse does by default.
    abbreviates: bool = True
    #: Flags that its parser takes only as digits.
    whole_numbers: tuple[str, ...] = ()
    #: Whether its marks are so common that it is tried after all the others.
    last_resort: bool = False
