"""A run's launch arguments, whichever kind of file they came from."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from lrshim.errors import MissingFactError, SettingsError
from lrshim.formats.scalars import UNSEEN, Unresolved, as_number, canonical_key
from lrshim.schedule.values import is_number, snap

#: For each fact, how to work it out. A constructor argument is named "settings.NAME".
Recipes = dict[str, Callable[[], Any]]

#: A recipe's None means "not known". This means "known to be None".
UNSET = object()


class Arguments:
    """Looks values up by dotted path, and remembers when it had to fall back on a default."""

    def __init__(self, values: Mapping[Any, Any], steps_per_epoch: int | None = None) -> None:
        self._values = values
        self.steps_per_epoch = steps_per_epoch
        self.used_default = False
        self._spellings: dict[int, dict[str, Any]] = {}

    def _respelled(self, node: Mapping[Any, Any]) -> dict[str, Any]:
        if id(node) not in self._spellings:
            self._spellings[id(node)] = {canonical_key(key): value for key, value in reversed(list(node.items()))}
        return self._spellings[id(node)]

    def _find(self, path: str) -> Any:
        node: Any = self._values
        for name in path.split("."):
            if not isinstance(node, Mapping):
                return None
            found = node.get(name)
            node = self._respelled(node).get(name) if found is None else found
        return node

    def has(self, *paths: str) -> bool:
        return any(self._find(path) is not None for path in paths)

    def is_literal(self, path: str) -> bool:
        """Whether it is set, and to something that can be read."""
        return self.has(path) and not isinstance(self._find(path), Unresolved)

    def is_on(self, path: str) -> bool:
        return str(self.get(path)).strip().lower() not in ("none", "false", "no", "0", "")

    def get(self, path: str, default: Any = None) -> Any:
        value = self._find(path)
        if isinstance(value, Unresolved) or (isinstance(value, str) and value == "auto"):
            text = value if isinstance(value, str) else value.text
            raise MissingFactError(f"{path} is left as {text}, and lrshim runs nothing to find its value")
        if value is None and default is not None and UNSEEN in self._values:
            raise MissingFactError(f"{path} may be in {self._values[UNSEEN]}, which the script does not set")
        if value is None:
            self.used_default |= default is not None
            return default
        return as_number(value)

    def number(self, path: str, default: float | None = None) -> Any:
        value = self.get(path, default)
        if value is not None and not is_number(value):
            raise SettingsError(f"{path} is {value!r:.60}, which is not a number. Write it like 3e-4 or 1000.")
        return value

    def count(self, path: str, default: float | None = None) -> Any:
        value = self.number(path, default)
        return None if value is None else snap(value)

    def need(self, path: str) -> Any:
        value = self.count(path)
        if value is None:
            raise MissingFactError(f"{path} is not set")
        return value

    def text(self, path: str, default: str | None = None) -> Any:
        value = self.get(path, default)
        return None if value is None else str(value).strip()

    def section(self, path: str) -> Arguments:
        found = self._find(path)
        return Arguments(found if isinstance(found, Mapping) else {}, self.steps_per_epoch)

    def keys(self) -> list[str]:
        return [*reversed(self._respelled(self._values))]
