"""Writes the schedule's dataclasses as JSON, and checks each part as it reads them back."""

from __future__ import annotations

import json
import math
from base64 import b64decode, b64encode
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import MISSING, fields, is_dataclass
from typing import Any, TypeVar

from lrshim.errors import CheckpointError
from lrshim.schedule.clock import UNITS, Clock
from lrshim.schedule.curve import KERNELS, LATER_KERNELS, Curve, Phase
from lrshim.schedule.table import Table
from lrshim.schedule.values import FrozenMap, is_number, plain
from lrshim.schedule.versions import FIRST_VERSION, FORMAT_VERSION, check_version

_T = TypeVar("_T")
Reader = Callable[[Any], Any]


#: Fields that version 1 of the stored format does not have.
_LATER_FIELDS = {"momentum", "known_until", "factors", "table"}
#: The tables of the document being read. Groups share a table, so it is stored once and a phase holds its index.
_TABLES: ContextVar[tuple[Table, ...]] = ContextVar("tables")


def dumps(value: object, form: str) -> str:
    """Return a dataclass as JSON of the format named `form`, in the oldest version that can hold it."""
    tables: dict[Table, int] = {}
    version = FIRST_VERSION

    def encode(value: Any) -> Any:
        nonlocal version
        if isinstance(value, Table):
            return tables.setdefault(value, len(tables))
        if isinstance(value, Curve):
            return [encode(phase) for phase in value.phases]
        if not is_dataclass(value):
            return [encode(item) for item in value] if isinstance(value, tuple) else plain(value)
        stored = ((item, getattr(value, item.name)) for item in fields(value) if item.compare)
        encoded = {item.name: encode(v) for item, v in stored if item.default is MISSING or v != item.default}
        if encoded.keys() & _LATER_FIELDS or encoded.get("kernel") in LATER_KERNELS:
            version = FORMAT_VERSION
        return encoded

    content = encode(value)
    if tables:
        content["tables"] = [b64encode(table.values.tobytes()).decode() for table in tables]
    return json.dumps({"format": form, "version": version, **content}, allow_nan=False)


def loads(stored: Any, name: str, read: Callable[[Any], _T]) -> _T:
    """Check the format and version of stored JSON (text or a mapping), and return `read` of its fields."""
    try:
        data = dict(json.loads(stored) if isinstance(stored, str) else stored)
        if data.pop("format", None) != name:
            raise ValueError(f"its format is not {name}")
        data = check_version(data, name, "The stored curve")
        token = _TABLES.set(tuple(map(_read_table, data.pop("tables", ()))))
        try:
            return read(data)
        finally:
            _TABLES.reset(token)
    except (ArithmeticError, AttributeError, IndexError, RecursionError, TypeError, ValueError) as error:
        raise CheckpointError(f"The stored curve is damaged ({error}).", "Use an intact copy.") from None


def _read_table(text: str) -> Table:
    table = Table(b64decode(text, validate=True))
    if not (math.isfinite(sum(table.values)) and min(table.values) >= 0):
        raise ValueError("a table has a value that is negative or not finite")
    return table


def build(kind: Callable[..., _T], data: Any, readers: Mapping[str, Reader]) -> _T:
    """Construct `kind` from stored fields, passing each through its reader. An unknown field is an error."""
    unknown = data.keys() - readers.keys()
    if unknown:
        raise ValueError(f"unknown field {min(unknown)!r}")
    return kind(**{name: readers[name](value) for name, value in data.items()})


def _validator(valid: Callable[[Any], object], what: str) -> Reader:
    """Return a reader that passes valid values through, and otherwise says that the value is not `what`."""

    def read(value: Any) -> Any:
        if not valid(value):
            raise ValueError(f"{value!r:.40} is not {what}")
        return value

    return read


def optional(read: Reader) -> Reader:
    return lambda value: None if value is None else read(value)


def several(read: Reader, length: int | None = None) -> Reader:
    """Return a reader of a list that has `length` items or, by default, at least one."""
    sized = _validator(lambda v: isinstance(v, list) and len(v) == (length or len(v) or 1), "a list of its size")
    return lambda values: tuple(read(value) for value in sized(values))


number = _validator(is_number, "a number")
amount = _validator(lambda v: is_number(v) and v >= 0, "a number of 0 or more")
positive = _validator(lambda v: is_number(v) and v > 1e-15, "a positive number")
count = _validator(lambda v: type(v) is int and amount(v) is v, "a whole number")
text = _validator(lambda v: isinstance(v, str), "text")


def _read_phase(data: Any) -> Phase:
    readers = {
        **dict.fromkeys(("offset", "scale", "param", "origin", "until"), number),
        "span": _validator(lambda v: is_number(v) and v != 0, "a span"),
        "clamp": amount,
        "kernel": _validator(lambda v: v in (*KERNELS, *LATER_KERNELS), "a kernel"),
        "gain": optional(several(number, 3)),
        "inclusive": bool,
        "factors": several(_read_phase),
        "table": lambda index: _TABLES.get()[count(index)],
    }
    phase: Phase = build(Phase, data, readers)
    table_mismatch = (phase.kernel == "table") != bool(phase.table)
    factors_mismatch = (phase.kernel == "product") != bool(phase.factors)
    if (
        table_mismatch
        or factors_mismatch
        or (phase.kernel in ("exp", "stairs") and phase.param < 0)
        or (phase.kernel in LATER_KERNELS and min(phase.param, phase.span) <= 0)
    ):
        raise ValueError("a phase has no finite value")
    return phase


def curve(data: Any) -> Curve:
    found = Curve(several(_read_phase)(data))
    if not math.isfinite(found.peak):
        raise ValueError("a phase has no finite value")
    return found


def clock(data: Any) -> Clock:
    readers = {
        "unit": _validator(lambda v: v in UNITS, "a unit"),
        "per_update": optional(positive),
        "ramp": several(lambda pair: (amount(several(number, 2)(pair)[0]), positive(pair[1]))),
        "ramp_flags": FrozenMap,
    }
    return build(Clock, data, readers)
