"""The rest of a replaced module: what has no fixed curve comes from the original, on first use."""

from __future__ import annotations

from collections.abc import Collection
from importlib import import_module
from typing import Any


def from_original(name: str, among: Collection[str], original: str, module: str) -> Any:
    if name not in among:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    try:
        return getattr(import_module(original), name)
    except ImportError as error:
        package = original.partition(".")[0]
        raise ImportError(f"{module}.{name} is {package}'s own, which did not import ({error}). Install it.") from error
