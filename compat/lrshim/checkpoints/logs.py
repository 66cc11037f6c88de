"""The rates that a run logged: trainer_state.json, a Megatron text log, or a CSV export."""

from __future__ import annotations

import csv
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from lrshim.checkpoints import files
from lrshim.checkpoints.contents import as_count
from lrshim.dialects.arguments import as_number
from lrshim.errors import CheckpointError, about
from lrshim.schedule.values import is_number
from lrshim.translate.logged import Log, Point

_ITERATION = re.compile(r"iteration +(\d{1,15}) */")
_RATE = re.compile(r"(?<![a-z] )learning[ _]rate:? +(\d[\d.]{0,30}(?:[eE][-+]?\d{1,3})?) *(?:\||$)")
_SAMPLES = re.compile(r"consumed samples: +(\d{1,15})")
_SKIPPED = re.compile(r"skipped iterations: +(\d{1,9})")
#: The names of the column of steps, best first. Weights & Biases' own Step counts calls of `log`.
_STEP_COLUMNS = ("globalstep", "iteration", "trainstep", "step", "steps")
_GROUPED = re.compile(r"\d{1,3}([.,' \u202f\u2019]\d{3}){1,5}")


def read(path: Path) -> Log:
    text = files.read_text(path / "trainer_state.json" if path.is_dir() else path, most_mib=1024)
    with about(path):
        return parse(text)


def parse(text: str) -> Log:
    if text.lstrip().startswith("{"):
        log = of_trainer(files.parse_json(text))
    else:
        log = _log(_megatron_rows(text)) if _ITERATION.search(text) else _log(_table_rows(text))
    if not log.points:
        raise CheckpointError(
            "It has no learning rates. Give a trainer_state.json, a Megatron log, or a CSV with a step "
            "and a rate column."
        )
    return log


def of_trainer(state: Mapping[str, Any]) -> Log:
    history = state.get("log_history")
    rows = (row for row in history if isinstance(row, dict)) if isinstance(history, list) else ()
    pairs = ((as_count(row.get("step")), row.get("learning_rate")) for row in rows)
    return _log(
        (step, str(rate), None, None) for step, rate in pairs if step is not None and is_number(as_number(rate))
    )


_Row = tuple[int, str, "int | None", "int | None"]


def _log(rows: Iterable[_Row]) -> Log:
    points: dict[int, Point] = {}
    digits, decimals = 1, 0
    for step, text, samples, skipped in rows:
        rate = as_number(text)
        if is_number(rate):
            # A restarted run logs some steps again, and the later entry is the one that counted.
            points[step] = Point(step, float(rate), samples, skipped)
            mantissa, _, exponent = text.strip().lower().partition("e")
            digits = max(digits, len(re.sub(r"\D", "", mantissa).lstrip("0")))
            decimals = max(decimals, len(mantissa.partition(".")[2]) - int(exponent or 0))
    return Log(tuple(points[step] for step in sorted(points)), digits, min(decimals, 300))


def _megatron_rows(text: str) -> Iterator[_Row]:
    for line in text.splitlines():
        if (iteration := _ITERATION.search(line)) and (rate := _RATE.search(line)):
            samples, skipped = (
                int(found[1]) if (found := pattern.search(line)) else None for pattern in (_SAMPLES, _SKIPPED)
            )
            yield int(iteration[1]), rate[1], samples, skipped


def _table_rows(text: str) -> Iterator[_Row]:
    lines = text.splitlines()
    try:
        for start, line in enumerate(lines[:50]):
            for delimiter in ",;\t|":
                if columns := _columns(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])):
                    rows = csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True)
                    yield from _cells(list(rows), *columns, first_line=start + 2)
                    return
    except csv.Error as error:
        raise CheckpointError(f"It is not a readable CSV ({error}). Export it again.") from None


def _columns(header: list[str]) -> tuple[int, list[int]] | None:
    """The column of steps, and those of rates: a resumed run is exported as several runs."""
    cleaned = [name.strip().lower() for name in header]
    words = [re.sub("[^a-z]", "", name.rpartition("/")[2]) for name in cleaned]
    step = next((words.index(name) for name in _STEP_COLUMNS if name in words), None)
    named = [
        i
        for i, name in enumerate(cleaned)
        if re.search(r"learning[ _-]?rate|(?<![a-z])lr$", name) and "__" not in name[-7:]
    ]
    rates = named or [index for index, word in enumerate(words) if word == "value"]
    return (step, rates) if step is not None and rates else None


def _cells(rows: list[list[str]], step_column: int, rate_columns: list[int], first_line: int) -> Iterator[_Row]:
    def cell(row: list[str], column: int) -> str:
        return row[column].strip().lstrip("'=").strip('"').replace("\u2212", "-") if column < len(row) else ""

    decimal_comma = any("," in cell(row, column) for row in rows for column in rate_columns)
    for line, row in enumerate(rows, first_line):
        step = cell(row, step_column)
        rates = {text.replace(",", ".") for column in rate_columns if (text := cell(row, column))}
        rates = {text for text in rates if text.lower() not in ("nan", "null", "none", "n/a", "na", "-", "#n/a")}
        numbered = re.match(r"\+?\d", step) or (
            re.search(r"\d", step) and any(is_number(as_number(text)) for text in rates)
        )
        if not (rates and numbered):
            continue  # an evaluation row, a repeated header or a footer
        if _GROUPED.fullmatch(step) and (("," not in step) if decimal_comma else ("." not in step)):
            step = re.sub(r"\D", "", step)
        count, values = as_count(step.replace(",", ".")), [as_number(text) for text in rates]
        if count is None or not all(is_number(value) for value in values):
            raise CheckpointError(
                f"Line {line} has the step {step!r:.30} and the rate {min(rates)!r:.30}. The step must be a whole "
                "number, and the rate a number."
            )
        if not math.isclose(min(values), max(values), rel_tol=1e-6):
            raise CheckpointError(f"Line {line} has several different rates. Export one run's rate.")
        yield count, min(rates), None, None
