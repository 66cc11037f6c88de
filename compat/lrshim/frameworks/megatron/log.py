"""The lines that Megatron prints while it trains."""

from __future__ import annotations

import re
from collections.abc import Iterator

from lrshim.run.framework import LogRow

_ITERATION = r"iteration +(\d{1,15}) */"
_RATE = r"(?<![a-z] )learning[ _]rate:? +(\d[\d.]{0,30}(?:[eE][-+]?\d{1,3})?) *(?:\||$)"
_SAMPLES = r"consumed samples: +(\d{1,15})"
_SKIPPED = r"skipped iterations: +(\d{1,9})"


def read_log(text: str) -> Iterator[LogRow] | None:
    return _rows(text) if re.search(_ITERATION, text) and '"log_history"' not in text else None


def _rows(text: str) -> Iterator[LogRow]:
    iteration, rate, *counters = (re.compile(pattern).search for pattern in (_ITERATION, _RATE, _SAMPLES, _SKIPPED))
    whole, _, last = text.rpartition("\n")
    # While the run writes, its last line can end inside a number.
    for line in (text if last.rstrip().endswith("|") or not whole else whole).splitlines():
        if (step := iteration(line)) and (printed := rate(line)):
            samples, skipped = (int(found[1]) if (found := search(line)) else None for search in counters)
            yield int(step[1]), printed[1], samples, skipped
