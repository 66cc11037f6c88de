"""All that a script has set so far, in layers, so that both sides of an unknown condition can be tried."""

from __future__ import annotations

import shlex
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from lrshim.errors import CheckpointError, SettingsError
from lrshim.formats.shell.unknowns import ARGUMENTS, MARK, Loose, Unknowns, differences

#: Prefixes of the keys that are not variables. No variable's name has a space.
FILE, FUNCTION, EXPORTED, OUTPUT = "file ", "function ", "export ", "output "
#: Enough for a few MiB of script, or for some 100,000 statements in loops.
_MOST_WORK, _MOST_LENGTH = 12_000_000, 4 << 20
_SET_BY_BASH = {"IFS": " \t\n"}


class Indexed(dict[int, str]):
    @classmethod
    def of(cls, items: Iterable[str]) -> Indexed:
        return cls(enumerate(items))


class Associative(dict[str, str]):
    pass


#: None is a variable that is known not to be set.
Value = str | Indexed | Associative | None


class Memory:
    def __init__(self, environment: Mapping[str, str]) -> None:
        self.unknowns = Unknowns()
        self.environment = {name: MARK.sub("\ufffd", value) for name, value in environment.items()}
        self.layers: ChainMap[str, Any] = ChainMap({ARGUMENTS: self._arguments()})
        #: While the script may have jumped past this point: the unknown text that decides it.
        self.doubt = ""
        self._work = 0

    def _arguments(self) -> Indexed:
        if ARGUMENTS in self.environment:
            try:
                return Indexed.of(shlex.split(self.environment[ARGUMENTS]))
            except ValueError:
                raise SettingsError("The script's arguments in --env @=... have an open quote. Close it.") from None
        given: list[str] = []
        while str(len(given) + 1) in self.environment:
            given.append(self.environment[str(len(given) + 1)])
        return Indexed.of([*given, Loose(self.unknowns.variable(ARGUMENTS))])

    def spend(self, work: int) -> None:
        """A unit is about what it takes to read one character."""
        self._work += work
        if self._work > _MOST_WORK:
            raise CheckpointError("It loops or grows past what lrshim follows. Cut it down to the launch.")

    def __getitem__(self, key: str) -> Any:
        for layer in self.layers.maps:
            if key in layer:
                return layer[key]
        return None if " " in key else self.inherited(key)

    def inherited(self, name: str) -> str:
        return _SET_BY_BASH.get(name, self.environment.get(name, "")) or (
            "" if name in self.environment else self.unknowns.variable(name)
        )

    def __setitem__(self, key: str, value: Any) -> None:
        if isinstance(value, str) and len(value) > _MOST_LENGTH:
            self.spend(_MOST_WORK)
        self.layers[key] = self.either(self.doubt, key, self[key], value) if self.doubt else value

    def text(self, name: str) -> str | None:
        """`$name`."""
        value: Value = self[name]
        if isinstance(value, Indexed):
            return value.get(0)
        return value.get("0") if isinstance(value, Associative) else value

    @contextmanager
    def array(self, name: str) -> Iterator[Any]:
        """An array to change. It is copied only once in each layer."""
        value = self[name] if name in self.layers else None
        if not isinstance(value, dict):
            value = Indexed.of([] if value is None else [value])
        elif self.doubt or name not in self.layers.maps[0]:
            self.spend(len(value) // 10)
            value = type(value)(value)
        yield value
        self[name] = value

    @contextmanager
    def apart(self) -> Iterator[dict[str, Any]]:
        """Collect what is set inside, and leave it unset outside."""
        self.layers = self.layers.new_child()
        try:
            yield self.layers.maps[0]  # type: ignore[misc]
        finally:
            self.layers = self.layers.parents

    def keep(self, changes: Mapping[str, Any]) -> None:
        for key, value in changes.items():
            self[key] = value

    def merge(self, condition: str, one: Mapping[str, Any], other: Mapping[str, Any]) -> None:
        """Keep one of two sets of changes, without knowing which."""
        for key in {**one, **other}:
            a, b = (side[key] if key in side else self[key] for side in (one, other))
            self[key] = self.either(condition, key, a, b)

    def variables(self) -> list[str]:
        self.spend(sum(map(len, self.layers.maps)))
        return [key for key in self.layers if key.isidentifier()]

    def either(self, condition: str, key: str, a: Any, b: Any) -> Any:
        unknowns = self.unknowns
        if a == b:
            return a
        if key.startswith(EXPORTED):
            return None
        if key.startswith(FUNCTION):
            return tuple(dict.fromkeys((*(a or ()), *(b or ()))))
        self.spend((len(a or "") + len(b or "")) // 20)
        if key.startswith(FILE) or a is None or b is None:
            if not isinstance(a or b, dict):
                return unknowns.one_of(condition, a or "", b or "")
            a, b = a or Indexed(), b or Indexed()
        if isinstance(a, str) and isinstance(b, str):
            return unknowns.either(condition, a, b)
        if isinstance(a, Associative) and isinstance(b, Associative):
            shared = {name: unknowns.either(condition, a[name], b[name]) for name in a if name in b}
            others = {unknowns.derived(condition): unknowns.derived(condition)} if a.keys() != b.keys() else {}
            return Associative({**shared, **others})
        one, other = ([side] if isinstance(side, str) else list(side.values()) for side in (a, b))
        if len(one) == len(other) and not any(
            x != y and "-" in (x[:1], y[:1]) for x, y in zip(one, other, strict=True)
        ):
            return Indexed.of(
                x if x == y else Loose(unknowns.one_of(condition, x, y)) for x, y in zip(one, other, strict=True)
            )
        start, end = differences(one, other)
        middle = unknowns.one_of(condition, *(" ".join(side[start : len(side) - end]) for side in (one, other)))
        return Indexed.of([*one[:start], Loose(middle), *one[len(one) - end :]])
