"""The lines that Megatron prints while it trains."""

from __future__ import annotations

import re
from collections.abc import Iterator

from lrshim.logs.rows import LogColumns

_NUMBER = r"(\d{1,30}(?:\.\d{0,30})?(?:[eE][-+]?\d{1,3})?)"
_ITERATION = r"iteration +(\d{1,15}) */"
_RATE = rf"(?<![a-z] )learning[ _]rate:? +{_NUMBER} *(?:\||$)"
_SAMPLES = r"consumed samples: +(\d{1,15})"
_SKIPPED = r"skipped iterations: +(\d{1,9})"
#: The usual line, in parts. Releases and forks differ in whether they print the samples and the skipped iterations.
_START, _THEN_SAMPLES = rf"{_ITERATION} *\d+ ", rf"\| {_SAMPLES}"
_THEN_RATE, _THEN_SKIPPED = rf".{{0,300}}\| learning rate: {_NUMBER} \|", rf".{{0,1000}}{_SKIPPED}"


def read_lines(text: str) -> LogColumns:
    whole, _, last = text.rpartition("\n") if not text.endswith("\n") else ("", "", "")
    # While the run writes, its last line can end inside a number.
    text = whole if whole and not last.rstrip().endswith("|") else text
    has_samples, has_skipped = "consumed samples" in text, "skipped iterations" in text
    usual = _START + (_THEN_SAMPLES if has_samples else "") + _THEN_RATE + (_THEN_SKIPPED if has_skipped else "")
    rows, mentions = re.findall(usual, text), text.count("learning")
    if len(rows) != mentions and len(rows) != mentions - text.count("decoupled learning"):
        rows, has_samples, has_skipped = list(_any_lines(text)), True, True
    if not rows:
        return LogColumns((), ())
    steps, *columns = zip(*rows, strict=True)
    samples = columns.pop(0) if has_samples else ()
    return LogColumns(steps, columns[0], samples, columns[1] if has_skipped else ())


def _any_lines(text: str) -> Iterator[tuple[str, str, str, str]]:
    """Other releases and forks leave out fields, or spell them otherwise."""
    iteration, rate, *counters = (re.compile(pattern).search for pattern in (_ITERATION, _RATE, _SAMPLES, _SKIPPED))
    for line in text.splitlines():
        if (step := iteration(line)) and (printed := rate(line)):
            samples, skipped = (found[1] if (found := search(line)) else "nan" for search in counters)
            yield step[1], samples, printed[1], skipped
