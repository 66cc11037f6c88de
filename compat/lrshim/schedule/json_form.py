"""The stored forms of a State and of a carried curve; docs/formats.md specifies them."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import MISSING, fields, is_dataclass
from typing import Any, TypeVar

from lrshim.errors import CheckpointError
from lrshim.schedule.carried import Carried
from lrshim.schedule.clock import UNITS, Clock
from lrshim.schedule.curve import KERNELS, Curve, Phase
from lrshim.schedule.state import Group, State
from lrshim.schedule.values import FORMAT_VERSION, FrozenMap, check_version, is_number, plain

STATE_FORMAT = "lrshim.state"
_CARRIED_FORMAT = "lrshim.carried"

_T = TypeVar("_T")
_Reader = Callable[[Any], Any]


def dumps(value: State | Carried) -> str:
    name = STATE_FORMAT if isinstance(value, State) else _CARRIED_FORMAT
    return json.dumps({"format": name, "version": FORMAT_VERSION, **_encode(value)}, allow_nan=False)


def load_state(stored: str | Mapping[str, Any]) -> State:
    return _load(stored, STATE_FORMAT, _state)


def load_carried(stored: Any) -> Carried:
    readers = {"state": _state, "carrier": _text, "clock": _clock, "origin": _number}
    return _load(stored, _CARRIED_FORMAT, lambda data: _build(Carried, data, readers))


def _encode(value: Any) -> Any:
    if isinstance(value, Curve):
        return [_encode(phase) for phase in value.phases]
    if is_dataclass(value):
        stored = ((item, getattr(value, item.name)) for item in fields(value) if item.compare)
        return {item.name: _encode(v) for item, v in stored if item.default is MISSING or v != item.default}
    return [_encode(item) for item in value] if isinstance(value, tuple) else plain(value)


def _load(stored: Any, name: str, read: Callable[[Any], _T]) -> _T:
    try:
        data = dict(json.loads(stored) if isinstance(stored, str) else stored)
        if data.pop("format", None) != name:
            raise ValueError(f"its format is not {name}")
        check_version(data.pop("version", None), "The stored curve")
        return read(data)
    except (ArithmeticError, AttributeError, RecursionError, TypeError, ValueError) as error:
        raise CheckpointError(f"The stored curve is damaged ({error}). Use an intact copy.") from None


def _build(kind: Callable[..., _T], data: Any, readers: Mapping[str, _Reader]) -> _T:
    unknown = data.keys() - readers.keys()
    if unknown:
        raise ValueError(f"unknown field {min(unknown)!r}")
    return kind(**{name: readers[name](value) for name, value in data.items()})


def _where(valid: Callable[[Any], object], what: str) -> _Reader:
    def read(value: Any) -> Any:
        if not valid(value):
            raise ValueError(f"{value!r:.40} is not {what}")
        return value

    return read


def _optional(read: _Reader) -> _Reader:
    return lambda value: None if value is None else read(value)


def _several(read: _Reader, count: int | None = None) -> _Reader:
    sized = _where(lambda v: isinstance(v, list) and len(v) == (count or len(v) or 1), "a list of its size")
    return lambda values: tuple(read(value) for value in sized(values))


_number = _where(is_number, "a number")
_amount = _where(lambda v: is_number(v) and v >= 0, "a number of 0 or more")
_positive = _where(lambda v: is_number(v) and v > 1e-15, "a positive number")
_count = _where(lambda v: type(v) is int and _amount(v) is v, "a whole number")
_text = _where(lambda v: isinstance(v, str), "text")


def _curve(data: Any) -> Curve:
    readers = {
        **dict.fromkeys(("offset", "scale", "param", "origin", "until"), _number),
        "span": _where(lambda v: is_number(v) and v != 0, "a span"),
        "clamp": _amount,
        "kernel": _where(lambda v: v in KERNELS, "a kernel"),
        "gain": _optional(_several(_number, 3)),
        "inclusive": bool,
    }
    curve = Curve(_several(lambda phase: _build(Phase, phase, readers))(data))
    if any(p.kernel in ("exp", "stairs") and p.param < 0 for p in curve.phases) or not math.isfinite(curve.peak):
        raise ValueError("a phase has no finite value")
    return curve


def _clock(data: Any) -> Clock:
    readers = {
        "unit": _where(lambda v: v in UNITS, "a unit"),
        "per_update": _optional(_positive),
        "ramp": _several(lambda pair: (_amount(_several(_number, 2)(pair)[0]), _positive(pair[1]))),
        "ramp_flags": FrozenMap,
    }
    return _build(Clock, data, readers)


def _group(data: Any) -> Group:
    readers: dict[str, _Reader] = {
        "rate": _curve,
        "weight_decay": _optional(_curve),
        "options": lambda options: FrozenMap({name: _number(value) for name, value in options.items()}),
    }
    return _build(Group, data, readers)


def _state(data: Any) -> State:
    size = _optional(lambda value: _positive(_count(value)))
    readers = {
        "groups": _several(_group),
        "clock": _clock,
        "position": _amount,
        "step": _count,
        "end": _optional(_number),
        "until": _optional(_count),
        "known_from": _amount,
        **dict.fromkeys(("batch_size", "processes", "steps_per_epoch"), size),
        "scheduler": _optional(_text),
        "settings": FrozenMap,
    }
    state = _build(State, data, readers)
    if not all(math.isfinite(rate) for rate in state.next_rates):
        raise ValueError("the next rate is not finite")
    return state
