"""A table of steps and rates, as dashboards export it and spreadsheets save it."""

from __future__ import annotations

import csv
import math
import re
from collections.abc import Iterator

from lrshim.errors import CheckpointError
from lrshim.formats.scalars import as_count, as_number
from lrshim.run.framework import LogRow
from lrshim.schedule.values import is_number

#: The names of the column of steps, best first. Weights & Biases' own Step counts calls of `log`.
_STEP_COLUMNS = ("globalstep", "iteration", "trainstep", "step", "steps", "update", "updates", "iter", "k")
_TOTALS = re.compile(r"\s*(grand |sub)?(totals?|sum|average|mean|count|max|min)\b[^=/_-]*$", re.IGNORECASE)
_PLAIN = re.compile(r"\d\.\d+(e-\d+)?", re.ASCII)
_GROUPED = re.compile(r"\d{1,3}([.,' \u202f\u2019]\d{3}){1,5}")


def rows(text: str) -> Iterator[LogRow]:
    lines = text.splitlines()
    try:
        for start, line in enumerate(lines[:50]):
            for delimiter in ",;\t|":
                if columns := _columns(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])):
                    below = csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True)
                    yield from _cells(
                        _without_a_torn_end(list(below), text, columns[1]), *columns, first_line=start + 2
                    )
                    return
    except csv.Error as error:
        raise CheckpointError(f"It is not a readable CSV ({error}). Export it again.") from None


def _without_a_torn_end(rows: list[list[str]], text: str, rate_columns: list[int]) -> list[list[str]]:
    """A last line with no end can stop inside its rate, and lack the exponent or the cells of the row before."""
    if len(rows) < 2 or text.endswith("\n"):
        return rows
    before, last = rows[-2:]
    in_a_rate = len(last) - 1 in rate_columns and len(last) == len(before)
    exponents = [re.search(r"[eE][-+]\d\d$", row[-1]) for row in (before, last)] if in_a_rate else [None, None]
    return rows[:-1] if len(last) < len(before) or (exponents[0] and not exponents[1]) else rows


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
    rates = named or [index for index, word in enumerate(words) if word in ("value", "rate", "rates")]
    return (step, rates) if step is not None and rates else None


def _cells(rows: list[list[str]], step_column: int, rate_columns: list[int], first_line: int) -> Iterator[LogRow]:
    def cell(row: list[str], column: int) -> str:
        return row[column].strip().lstrip("'=").strip('"').replace("\u2212", "-") if column < len(row) else ""

    decimal_comma = any("," in cell(row, column) for row in rows for column in rate_columns)
    for line, row in enumerate(rows, first_line):
        if len(row) == 2 and rate_columns == [1] and row[0].isdecimal() and _PLAIN.fullmatch(row[1]):
            yield int(row[0][:19]), row[1]  # most rows, and a table may have millions
            continue
        step = cell(row, step_column)
        rates = {text.replace(",", ".") for column in rate_columns if (text := cell(row, column))}
        rates = {text for text in rates if text.lower() not in ("nan", "null", "none", "n/a", "na", "-", "#n/a")}
        numbered = re.match(r"\+?\d", step) or (
            re.search(r"\d", step) and any(is_number(as_number(text)) for text in rates)
        )
        if not (rates and numbered) or any(_TOTALS.match(text) for text in row[:3]):
            continue  # an evaluation row, a repeated header, a footer or a row of totals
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
        yield count, min(rates)
