"""Finds abbreviated flags, and keys that look like learning-rate settings but that a launch kind does not read."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from lrshim.formats.configs import leaves
from lrshim.formats.scalars import canonical_key
from lrshim.launch.kinds import LaunchKind

_RATE = re.compile(r"(?<![a-z])(lrs?|learning_?rates?)(?![a-z])")
_SHAPE = re.compile(
    r"warm_?up|cool_?down|scheduler?|decay|anneal(ing)?|wsd|cos(ine)?|stable|restarts?|cycles|relora|jagged"
)
_LENGTH = re.compile(
    r"((max|num|total)_)?(train(ing)?|total)_(num_)?(steps?|iters?|iterations|tokens)|max_(iters|epochs)"
)
#: With only these beside it, a word such as "warmup" is about the learning rate and not about a cache or a profiler.
_GENERAL = re.compile(
    r"steps?|iters?|iterations|ratio|fraction|frac|samples|tokens|epochs?|type|style|name|min|max|num|rate|proportion"
    r"|percent(age)?|init|begin|start|end|power|factor|gamma|kwargs|args|params|_"
)
#: The peak learning rate of some parameters, such as `vision_lr` or `embedding_lr_scale`.
_GROUP_PEAK = re.compile(
    r"(\w+)_(lr|learning_rate)(_(scale|ratio|mult|multiplier|embedding))?|lr_groups|learning_rate_mapping"
)
_BOUND = re.compile(r"(?<![a-z])(min|minimum|max|end|final|last|floor|low|init|initial|start|target|use)(?![a-z])")
_SHORTEST_ABBREVIATION, _MOST_COMPARED = 4, 2000


def canonical(path: object) -> str:
    return ".".join(map(canonical_key, str(path).split(".")))


def abbreviations(flags: Sequence[str], kind: LaunchKind) -> dict[str, list[str]]:
    """Return, for each abbreviated flag, the program's flags that begin with it."""
    found = {}
    for flag in flags:
        name = canonical_key(flag)
        if len(name) >= _SHORTEST_ABBREVIATION and name not in kind.keys:
            found[flag] = [key for key in kind.keys if key.startswith(name) and "." not in key]
    return {flag: keys for flag, keys in found.items() if keys}


def expand_abbreviations(values: Mapping[Any, Any], flags: Sequence[str], kind: LaunchKind) -> dict[Any, Any]:
    short = abbreviations(flags, kind) if kind.abbreviates else {}
    full = {flag: keys[0] for flag, keys in short.items() if len(keys) == 1}
    spelled = {canonical_key(key) for key in full.values()}
    return {
        full.get(key) or (canonical_key(key) if canonical_key(key) in spelled else key): value
        for key, value in values.items()
    }


def unknown_keys(values: Mapping[Any, Any], flags: Sequence[str], kind: LaunchKind) -> Iterator[tuple[str, str]]:
    """Yield each key that may set the learning rate and that this kind of launch does not read, with a hint."""
    known, short = set(kind.keys), abbreviations([flag for flag in flags if flag in values], kind)
    sections = tuple(key[:-1] for key in known if key.endswith(".*"))
    similar = [key for key in known if looks_like_an_lr(key) or key == "max_steps"]
    for count, (path, value) in enumerate(leaves(values)):
        key = canonical(path)
        if value is None and _lacks_a_space(key, sections):
            yield path, "In YAML, a colon needs a space after it. "
        elif key in known or (key + ".").startswith(sections) or _is_switched_off(value):
            continue
        elif path in short:
            meant = " or ".join(f"--{name}" for name in short[path])
            yield f"--{path}", f"If it stands for {meant}, write that out: {kind.name} does not take it so. "
        elif count < _MOST_COMPARED and (close := difflib.get_close_matches(key.lower(), similar, 1, 0.9)):
            yield path, f"If it is meant to be {close[0]}, correct it. "
        elif looks_like_an_lr(key):
            yield path, ""


def _lacks_a_space(key: str, sections: tuple[str, ...]) -> bool:
    """True for a learning-rate setting such as `lr:1e-3`, which YAML reads as a key with no value."""
    return ":" in key and (key.startswith(sections) or looks_like_an_lr(key.partition(":")[0]))


def _is_switched_off(value: object) -> bool:
    return value is None or value is False or value == {}


def schedule_keys(values: Mapping[Any, Any]) -> dict[str, Any]:
    """Return the top-level settings that are switched on and that look as if they bore on the learning rate."""
    return {
        canonical_key(key): value
        for key, value in values.items()
        if looks_like_an_lr(canonical_key(key)) and value not in (None, False, "", {}, [], ())
    }


def is_a_group_peak(key: str) -> bool:
    """True if the key only sets the peak of some parameter groups, which a scheduler's state records."""
    return bool(_GROUP_PEAK.fullmatch(key)) and not (_SHAPE.search(key) or _BOUND.search(key))


def looks_like_an_lr(path: str) -> bool:
    above, _, name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", path[-200:]).lower().rpartition(".")
    if _RATE.search(name) or _RATE.search(above) or above == "scheduler":
        return True
    is_shape = bool(_SHAPE.search(name)) and not _GENERAL.sub("", _SHAPE.sub("", name))
    return (is_shape and not (above and name.startswith("schedule_"))) or (not above and bool(_LENGTH.fullmatch(name)))
