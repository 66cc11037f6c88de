"""Reads any live scheduler by stepping a copy of it."""

from __future__ import annotations

import copy
import inspect
import random
import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from types import CellType, FunctionType, SimpleNamespace
from typing import Any

import numpy as np

from lrshim.checkpoint import stepping
from lrshim.errors import LrshimError, missing
from lrshim.reading import live, tables
from lrshim.reading.tables import Columns
from lrshim.run.overrides import Overrides
from lrshim.schedule.curve import Floats
from lrshim.schedule.epochs import by_updates
from lrshim.schedule.state import State
from lrshim.schedule.values import is_number, is_whole, plain

_REPEATED = 256
_COPIED = (list, dict, set, deque, random.Random)


def can_be_sampled(source: Any) -> bool:
    scheduler = live.unwrapped(source)[0]
    return callable(getattr(scheduler, "step", None)) and hasattr(getattr(scheduler, "optimizer", None), "param_groups")


def state_of(source: Any, overrides: Overrides) -> State:
    scheduler, wrapped = live.unwrapped(source)
    _require_no_metric(scheduler)
    assert overrides.until is not None
    saved = live.surroundings(source)
    shown = stepping.scheduler_steps_per_step(saved)
    each = overrides.processes or wrapped or shown.value or 1
    count = _counter(scheduler, overrides, each) // each
    epochs = stepping.by_epochs(saved, count, overrides.steps_per_epoch, overrides.step)
    last = -(-overrides.until // epochs.steps_per_epoch) if epochs else overrides.until
    tables.require_a_length(count, last)
    with _keeping_random_state():
        first, columns = _sample_lambdas(scheduler, count, last, each) or (
            count,
            _sample_by_stepping(scheduler, last - count, each),
        )
    state = tables.state_of(
        columns, first, count, saved.scheduler.groups, "a copy of the live scheduler", overrides.until
    )
    return by_updates(state, *epochs) if epochs else state


def _require_no_metric(scheduler: Any) -> None:
    parameters = inspect.signature(scheduler.step).parameters.values()
    needed = (p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
    if name := next(needed, None) or next((p.name for p in parameters if "metric" in p.name or "loss" in p.name), None):
        raise LrshimError(
            f"The scheduler's step takes `{name}`. A learning rate that depends on a metric has no fixed curve, so "
            "keep running it as it is."
        )


def _counter(scheduler: Any, overrides: Overrides, each: int) -> int:
    counter = plain(getattr(getattr(scheduler, "_schedulers", [None])[0], "last_epoch", None))
    counter = plain(getattr(scheduler, "last_epoch", counter))
    if is_number(counter) and is_whole(counter) and counter >= 0:
        return int(counter)
    if overrides.step is None:
        raise missing(
            "step", "The scheduler has no `last_epoch` to say where it stands", "the number of optimizer steps done"
        )
    return overrides.step * each


def _random_curve_error() -> LrshimError:
    return LrshimError(
        "The scheduler's learning rate depends on chance, or on how often it is asked, so it has no fixed curve.",
        "Keep running it as it is.",
    )


def _generators() -> list[tuple[Callable[[], Any], Callable[[Any], Any]]]:
    torch = sys.modules.get("torch")
    own = [(torch.get_rng_state, torch.set_rng_state)] if torch else []
    return [(random.getstate, random.setstate), (np.random.get_state, np.random.set_state), *own]


@contextmanager
def _keeping_random_state() -> Iterator[None]:
    """Restore the program's random generators afterwards, and refuse a scheduler that draws from them."""
    before = [(read, write, read()) for read, write in _generators()]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
        if any(plain(read()) != plain(state) for read, _, state in before):
            raise _random_curve_error()
    except LrshimError:
        raise
    except Exception as error:
        raise LrshimError(
            f"A copy of the scheduler stops with {error!r:.200}.", "Give an `until` that it can reach."
        ) from error
    finally:
        for _, write, state in before:
            write(state)


def _isolated_copy(function: Any) -> Any:
    """Return a copy of a function with its own closure, so that calling the copy changes nothing of the user's."""
    if isinstance(function, partial) or not (isinstance(function, FunctionType) and function.__closure__):
        return function if inspect.ismethod(function) else copy.copy(function)
    held = (cell.cell_contents for cell in function.__closure__)
    cells = tuple(CellType(copy.copy(value) if isinstance(value, _COPIED) else value) for value in held)
    made = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__, cells)
    made.__kwdefaults__ = function.__kwdefaults__
    return made


def _sample_lambdas(scheduler: Any, count: int, last: int, each: int) -> tuple[int, list[Columns]] | None:
    """Return a LambdaLR's values by calling its functions, which is quicker than stepping and gives the past too."""
    if type(scheduler).__name__ != "LambdaLR" or not type(scheduler).__module__.startswith("torch."):
        return None
    factors: dict[int, Floats] = {}
    for original in scheduler.lr_lambdas:
        if id(original) not in factors:
            function = _isolated_copy(original)
            factors[id(original)] = values = _take_values(map(function, range(0, (last + 1) * each, each)), last)
            again = np.unique(np.linspace(0, len(values) - 1, _REPEATED).astype(int)).tolist()
            if any(float(function(index * each)) != values[index] for index in reversed(again)):
                raise _random_curve_error()
    pairs = zip(scheduler.lr_lambdas, plain(scheduler.base_lrs), strict=True)
    rates = [factors[id(function)] * base for function, base in pairs]
    for own, now in zip(rates, plain(scheduler.get_last_lr()), strict=True):
        if abs(own[count] - now) > 1e-6 * own.max():
            raise LrshimError(
                f"The scheduler's function now gives {own[count]:g} where it gave {now:g}, so it depends on a metric, "
                "on chance or on something else that changes. It has no fixed curve, so keep running it as it is."
            )
    return 0, [Columns(own) for own in rates]


def _take_values(values: Iterator[Any], needed: int) -> Floats:
    """Return the needed values, and one more if there is one: a loop steps its scheduler after the last step too."""
    found = np.fromiter(map(float, values), float, needed)
    try:
        extra = float(next(values))
    except Exception:
        return found
    return np.append(found, extra) if 0 <= extra < np.inf else found


def _copy_of(scheduler: Any) -> tuple[Any, list[dict[str, Any]]]:
    """Return a copy of the scheduler, and the copies of the groups that it drives. The parameters are shared."""
    optimizer = scheduler.optimizer
    memo: dict[int, Any] = {id(p): p for group in optimizer.param_groups for p in group.get("params", ())}
    groups = copy.deepcopy(optimizer.param_groups, memo)
    defaults = getattr(optimizer, "defaults", {})
    memo[id(optimizer)] = SimpleNamespace(param_groups=groups, defaults=defaults, state={}, step=lambda: None)
    for member in (scheduler, *getattr(scheduler, "_schedulers", ())):
        for value in vars(member).values():
            memo |= {
                id(f): _isolated_copy(f)
                for f in (value if isinstance(value, list) else [value])
                if inspect.isfunction(f)
            }
    return copy.deepcopy(scheduler, memo), groups


def _momentum(group: Mapping[str, Any]) -> Any:
    return group["betas"][0] if "betas" in group else group.get("momentum", 0)


def _rows(scheduler: Any, each: int) -> Iterator[list[Any]]:
    made, groups = _copy_of(scheduler)
    while True:
        yield [float(value) for g in groups for value in (g["lr"], g.get("weight_decay", 0), _momentum(g))]
        for _ in range(each):
            made.step()


def _sample_by_stepping(scheduler: Any, count: int, each: int) -> list[Columns]:
    rows = _rows(scheduler, each)
    found = [row for _, row in zip(range(count), rows, strict=False)]
    if any(row != again for row, again in zip(found[:_REPEATED], _rows(scheduler, each), strict=False)):
        raise _random_curve_error()
    with suppress(Exception):  # a loop steps its scheduler after the last optimizer step too
        found.append(next(rows))
    columns = np.asarray(found).T
    moving = [column if (column != column[0]).any() or not index % 3 else None for index, column in enumerate(columns)]
    return [Columns(*moving[index : index + 3]) for index in range(0, len(moving), 3)]  # type: ignore[arg-type]
