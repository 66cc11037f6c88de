"""The lines that Megatron prints while it trains."""

from __future__ import annotations

import re
from collections.abc import Iterator

from lrshim.run.framework import LogColumns

_NUMBER = r"(\d{1,30}(?:\.\d{0,30})?(?:[eE][-+]?\d{1,3})?)"
_ITERATION = r"iteration +(\d{1,15}) */"
_RATE = rf"(?<![a-z] )learning[ _]rate:? +{_NUMBER} *(?:\||$)"
_SAMPLES = r"consumed samples: +(\d{1,15})"
_SKIPPED = r"skipped iterations: +(\d{1,9})"
_USUAL_LINE = rf"{_ITERATION} *\d+ \| {_SAMPLES}.{{0,300}}\| learning rate: {_NUMBER} \|.{{0,1000}}{_SKIPPED}"


def read_lines(text: str) -> LogColumns:
    whole, _, last = text.rpartition("\n") if not text.endswith("\n") else ("", "", "")
    # While the run writes, its last line can end inside a number.
    text = whole if whole and not last.rstrip().endswith("|") else text
    rows, mentions = re.findall(_USUAL_LINE, text), text.count("learning")
    if len(rows) != mentions and len(rows) != mentions - text.count("decoupled learning"):
        rows = list(_any_lines(text))
    steps, samples, rates, skipped = zip(*rows, strict=True) if rows else [()] * 4
    return LogColumns(steps, rates, samples, skipped)


def _any_lines(text: str) -> Iterator[tuple[str, str, str, str]]:
    """Other releases and forks leave out fields, or spell them otherwise."""
    iteration, rate, *counters = (re.compile(pattern).search for pattern in (_ITERATION, _RATE, _SAMPLES, _SKIPPED))
    for line in text.splitlines():
        if (step := iteration(line)) and (printed := rate(line)):
            samples, skipped = (found[1] if (found := search(line)) else "nan" for search in counters)
            yield step[1], samples, printed[1], skipped
