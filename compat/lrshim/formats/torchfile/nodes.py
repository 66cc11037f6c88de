"""Inert stand-ins for whatever a pickle would import or call."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple


class Global(NamedTuple):
    """A class or function that a pickle names, and that lrshim does not import."""

    module: str
    name: str


class Opaque:
    """A call in a pickle that lrshim did not make, with the state and items that its result would have been given."""

    __slots__ = ("args", "callee", "items", "state")

    def __init__(self, callee: Any, args: Any) -> None:
        self.callee, self.args = callee, args
        self.state: Any = None
        self.items: dict[Any, Any] | None = None

    @property
    def name(self) -> str:
        return self.callee.name if isinstance(self.callee, Global) else ""

    def __repr__(self) -> str:
        return f"<{self.name or 'object'}>"


class Instance:
    """An object to write to a pickle. Loading creates it without calling its constructor, and then sets `state`."""

    def __init__(self, kind: Global, state: Any) -> None:
        self.kind, self.state = kind, state


#: The callee of a persistent id, by which torch refers to a tensor's storage.
STORAGE = Global("", "storage")


def view(node: Any) -> Mapping[Any, Any]:
    """Return the entries of a dict or the attributes of an object; an empty mapping for anything else."""
    if isinstance(node, Mapping):
        return node
    if isinstance(node, Opaque):
        return node.items or (node.state if isinstance(node.state, dict) else {})
    return getattr(node, "__dict__", {}) if "Namespace" in type(node).__name__ else {}


def at(root: Any, keys: Iterable[Any]) -> Any:
    """Return the value at a path of keys and list indexes, or None if there is no such value."""
    for key in keys:
        is_listed = type(root) in (list, tuple) and isinstance(key, int) and key < len(root)
        root = root[key] if is_listed else view(root).get(key)
    return root
