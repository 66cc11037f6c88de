"""Writes the schedule's dataclasses as JSON, and checks each part as it reads them back."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import MISSING, fields, is_dataclass
from typing import Any, TypeVar

from lrshim.errors import CheckpointError
from lrshim.schedule.clock import UNITS, Clock
from lrshim.schedule.curve import KERNELS, Curve, Phase
from lrshim.schedule.values import FrozenMap, is_number, plain
from lrshim.schedule.versions import FORMAT_VERSION, check_version

_T = TypeVar("_T")
Reader = Callable[[Any], Any]


def dumps(value: object, form: str) -> str:
    return json.dumps({"format": form, "version": FORMAT_VERSION, **_encode(value)}, allow_nan=False)


def _encode(value: Any) -> Any:
    if isinstance(value, Curve):
        return [_encode(phase) for phase in value.phases]
    if is_dataclass(value):
        stored = ((item, getattr(value, item.name)) for item in fields(value) if item.compare)
        return {item.name: _encode(v) for item, v in stored if item.default is MISSING or v != item.default}
    return [_encode(item) for item in value] if isinstance(value, tuple) else plain(value)


def loads(stored: Any, name: str, read: Callable[[Any], _T]) -> _T:
    try:
        data = dict(json.loads(stored) if isinstance(stored, str) else stored)
        if data.pop("format", None) != name:
            raise ValueError(f"its format is not {name}")
        return read(check_version(data, name, "The stored curve"))
    except (ArithmeticError, AttributeError, RecursionError, TypeError, ValueError) as error:
        raise CheckpointError(f"The stored curve is damaged ({error}). Use an intact copy.") from None


def build(kind: Callable[..., _T], data: Any, readers: Mapping[str, Reader]) -> _T:
    unknown = data.keys() - readers.keys()
    if unknown:
        raise ValueError(f"unknown field {min(unknown)!r}")
    return kind(**{name: readers[name](value) for name, value in data.items()})


def _where(valid: Callable[[Any], object], what: str) -> Reader:
    def read(value: Any) -> Any:
        if not valid(value):
            raise ValueError(f"{value!r:.40} is not {what}")
        return value

    return read


def optional(read: Reader) -> Reader:
    return lambda value: None if value is None else read(value)


def several(read: Reader, length: int | None = None) -> Reader:
    sized = _where(lambda v: isinstance(v, list) and len(v) == (length or len(v) or 1), "a list of its size")
    return lambda values: tuple(read(value) for value in sized(values))


number = _where(is_number, "a number")
amount = _where(lambda v: is_number(v) and v >= 0, "a number of 0 or more")
positive = _where(lambda v: is_number(v) and v > 1e-15, "a positive number")
count = _where(lambda v: type(v) is int and amount(v) is v, "a whole number")
text = _where(lambda v: isinstance(v, str), "text")


def curve(data: Any) -> Curve:
    readers = {
        **dict.fromkeys(("offset", "scale", "param", "origin", "until"), number),
        "span": _where(lambda v: is_number(v) and v != 0, "a span"),
        "clamp": amount,
        "kernel": _where(lambda v: v in KERNELS, "a kernel"),
        "gain": optional(several(number, 3)),
        "inclusive": bool,
    }
    found = Curve(several(lambda phase: build(Phase, phase, readers))(data))
    if any(p.kernel in ("exp", "stairs") and p.param < 0 for p in found.phases) or not math.isfinite(found.peak):
        raise ValueError("a phase has no finite value")
    return found


def clock(data: Any) -> Clock:
    readers = {
        "unit": _where(lambda v: v in UNITS, "a unit"),
        "per_update": optional(positive),
        "ramp": several(lambda pair: (amount(several(number, 2)(pair)[0]), positive(pair[1]))),
        "ramp_flags": FrozenMap,
    }
    return build(Clock, data, readers)
