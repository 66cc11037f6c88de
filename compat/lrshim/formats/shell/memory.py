"""The variables, functions and files that a script has set so far.

They are kept in layers, so that both branches of an unknown condition can be tried and then merged.
"""

from __future__ import annotations

import shlex
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from lrshim.errors import CheckpointError, SettingsError
from lrshim.formats.shell.unknowns import ARGUMENTS, MARK, Unknowns, UnknownWords, common_ends

#: Prefixes of the keys that are not variables. No variable's name has a space.
FILE, FUNCTION, EXPORTED, OUTPUT = "file ", "function ", "export ", "output "
#: Limits on the work done and on one value's length: enough for a few MiB of script, or 100,000 statements in loops.
_MOST_WORK, _MOST_LENGTH = 12_000_000, 4 << 20
_SET_BY_BASH = {"IFS": " \t\n"}


class Indexed(dict[int, str]):
    """A bash array with integer indexes."""

    @classmethod
    def of(cls, items: Iterable[str]) -> Indexed:
        return cls(enumerate(items))


class Associative(dict[str, str]):
    """A bash array with string keys, from `declare -A`."""


#: A variable's value. None means that the variable is known not to be set.
Value = str | Indexed | Associative | None


class Memory:
    def __init__(self, environment: Mapping[str, str]) -> None:
        self.unknowns = Unknowns()
        self.environment = {name: MARK.sub("\ufffd", value) for name, value in environment.items()}
        self.layers: ChainMap[str, Any] = ChainMap({ARGUMENTS: self._arguments()})
        #: If the script may have jumped past this point: the unknown condition that decides it. Otherwise empty.
        self.pending_jump = ""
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
        return Indexed.of([*given, UnknownWords(self.unknowns.variable(ARGUMENTS))])

    def charge_work(self, work: int) -> None:
        """Count work against the limit that stops runaway scripts.

        One unit is about the cost of reading a character.
        """
        self._work += work
        if self._work > _MOST_WORK:
            raise CheckpointError("The script loops or grows past what lrshim follows.", "Cut it down to the launch.")

    def __getitem__(self, key: str) -> Any:
        for layer in self.layers.maps:
            if key in layer:
                return layer[key]
        return None if " " in key else self.inherited(key)

    def inherited(self, name: str) -> str:
        """Return a variable's value at the script's start: bash's own, the environment's, or an unknown."""
        if name in _SET_BY_BASH:
            return _SET_BY_BASH[name]
        return self.environment[name] if name in self.environment else self.unknowns.variable(name)

    def __setitem__(self, key: str, value: Any) -> None:
        if isinstance(value, str) and len(value) > _MOST_LENGTH:
            self.charge_work(_MOST_WORK)
        self.layers[key] = self._merge_values(self.pending_jump, key, self[key], value) if self.pending_jump else value

    def text(self, name: str) -> str | None:
        """Return the value of `$name`, which for an array is its item 0. None if it is not set."""
        value: Value = self[name]
        if isinstance(value, Indexed):
            return value.get(0)
        return value.get("0") if isinstance(value, Associative) else value

    @contextmanager
    def array(self, name: str) -> Iterator[Any]:
        """Yield a variable as an array to change in place, and store it afterwards. It is copied once per layer."""
        value = self[name] if name in self.layers else None
        if not isinstance(value, dict):
            value = Indexed.of([] if value is None else [value])
        elif self.pending_jump or name not in self.layers.maps[0]:
            self.charge_work(len(value) // 10)
            value = type(value)(value)
        yield value
        self[name] = value

    @contextmanager
    def scratch_layer(self) -> Iterator[dict[str, Any]]:
        """Yield a dict that collects everything set inside the block. Those changes are undone when the block ends."""
        self.layers = self.layers.new_child()
        try:
            yield self.layers.maps[0]  # type: ignore[misc]
        finally:
            self.layers = self.layers.parents

    def update(self, changes: Mapping[str, Any]) -> None:
        for key, value in changes.items():
            self[key] = value

    def merge(self, condition: str, one: Mapping[str, Any], other: Mapping[str, Any]) -> None:
        """Apply the changes of two branches, of which an unknown condition picks one."""
        for key in {**one, **other}:
            a, b = (side[key] if key in side else self[key] for side in (one, other))
            self[key] = self._merge_values(condition, key, a, b)

    def variables(self) -> list[str]:
        self.charge_work(sum(map(len, self.layers.maps)))
        return [key for key in self.layers if key.isidentifier()]

    def _merge_values(self, condition: str, key: str, a: Any, b: Any) -> Any:
        """Return a value for `key` that stands for either `a` or `b`, depending on an unknown condition."""
        if a == b:
            return a
        if key.startswith(EXPORTED):
            return None
        if key.startswith(FUNCTION):
            return tuple(dict.fromkeys((*(a or ()), *(b or ()))))
        return self._merge_contents(condition, a, b, is_file=key.startswith(FILE))

    def _merge_contents(self, condition: str, a: Any, b: Any, is_file: bool) -> Value:
        """Merge two different values of a variable, or two different texts of a file."""
        unknowns = self.unknowns
        self.charge_work((len(a or "") + len(b or "")) // 20)
        if is_file or a is None or b is None:
            if not isinstance(a or b, dict):
                return unknowns.one_of(condition, a or "", b or "")
            a, b = a or Indexed(), b or Indexed()
        if isinstance(a, str) and isinstance(b, str):
            return unknowns.either(condition, a, b)
        if isinstance(a, Associative) and isinstance(b, Associative):
            return self._merge_associative(condition, a, b)
        one, other = ([side] if isinstance(side, str) else list(side.values()) for side in (a, b))
        return self._merge_indexed(condition, one, other)

    def _merge_associative(self, condition: str, a: Associative, b: Associative) -> Associative:
        merged = Associative({name: self.unknowns.either(condition, a[name], b[name]) for name in a if name in b})
        if a.keys() != b.keys():
            unknown = self.unknowns.derive(condition)
            merged[unknown] = unknown
        return merged

    def _merge_indexed(self, condition: str, one: list[str], other: list[str]) -> Indexed:
        """Merge two arrays item by item if their flags line up. Otherwise keep only their common start and end."""
        one_of = self.unknowns.one_of
        if len(one) == len(other):
            pairs = list(zip(one, other, strict=True))
            if not any(x != y and "-" in (x[:1], y[:1]) for x, y in pairs):
                return Indexed.of(x if x == y else UnknownWords(one_of(condition, x, y)) for x, y in pairs)
        start, end = common_ends(one, other)
        middle = one_of(condition, *(" ".join(side[start : len(side) - end]) for side in (one, other)))
        return Indexed.of([*one[:start], UnknownWords(middle), *one[len(one) - end :]])
