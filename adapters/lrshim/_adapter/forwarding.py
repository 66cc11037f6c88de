"""Forwards the names that an adapter module does not replace to the original module, importing it on first use."""

from __future__ import annotations

from collections.abc import Collection
from importlib import import_module
from typing import Any


def from_original(name: str, among: Collection[str], original: str, module: str) -> Any:
    """Return the attribute `name` of the module `original`, for the `__getattr__` of the adapter module `module`.

    Raise AttributeError unless `name` is in `among`.
    """
    if name not in among:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    try:
        return getattr(import_module(original), name)
    except ImportError as error:
        package = original.partition(".")[0]
        raise ImportError(f"{module}.{name} is {package}'s own, which did not import ({error}). Install it.") from error
