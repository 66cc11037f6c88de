"""Reads a CSV of steps and learning rates, as dashboards export it and spreadsheets save it."""

from __future__ import annotations

import csv
import math
import re
from collections.abc import Iterator

from lrshim.errors import CheckpointError
from lrshim.formats.scalars import as_count, as_number
from lrshim.logs.rows import LogRow
from lrshim.schedule.values import is_number

#: Names for the step column, best first. "step" is not first because Weights & Biases' own Step counts calls of `log`.
_STEP_COLUMNS = ("globalstep", "iteration", "trainstep", "step", "steps", "update", "updates", "iter", "k")
_TOTALS = re.compile(r"\s*(grand |sub)?(totals?|sum|average|mean|count|max|min)\b[^=/_-]*$", re.IGNORECASE)
_PLAIN = re.compile(r"\d\.\d+(e-\d+)?", re.ASCII)
_EXPONENT = re.compile(r"[eE][-+]\d\d$")
_GROUPED = re.compile(r"\d{1,3}([.,' \u202f\u2019]\d{3}){1,5}")
_NO_VALUE = ("", "nan", "null", "none", "n/a", "na", "-", "#n/a")


def rows(text: str) -> Iterator[LogRow]:
    """Yield (step, learning rate as text) for each row below the header, which is sought in the first 50 lines."""
    lines = text.splitlines()
    try:
        for start, line in enumerate(lines[:50]):
            for delimiter in ",;\t|":
                if columns := _find_columns(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])):
                    step_column, lr_columns = columns
                    below = list(csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True))
                    complete = _drop_truncated_row(below, text, lr_columns)
                    yield from _parse_rows(complete, step_column, lr_columns, first_line=start + 2)
                    return
    except csv.Error as error:
        raise CheckpointError(f"The file is not a readable CSV ({error}).", "Export it again.") from None


def _drop_truncated_row(rows: list[list[str]], text: str, lr_columns: list[int]) -> list[list[str]]:
    """Drop a last row that has no newline, if it lacks cells or an exponent that the row before it has."""
    if len(rows) < 2 or text.endswith("\n"):
        return rows
    before, last = rows[-2:]
    if len(last) < len(before):
        return rows[:-1]
    ends_in_lr = len(last) == len(before) and len(last) - 1 in lr_columns
    if ends_in_lr and _EXPONENT.search(before[-1]) and not _EXPONENT.search(last[-1]):
        return rows[:-1]
    return rows


def _find_columns(header: list[str]) -> tuple[int, list[int]] | None:
    """Return the indexes of the step column and of the learning-rate columns, or None if this is no header.

    There can be several learning-rate columns, because a resumed run is exported as several runs.
    """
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


def _parse_rows(rows: list[list[str]], step_column: int, lr_columns: list[int], first_line: int) -> Iterator[LogRow]:
    decimal_comma = any("," in _cell(row, column) for row in rows for column in lr_columns)
    for line, row in enumerate(rows, first_line):
        if len(row) == 2 and lr_columns == [1] and row[0].isdecimal() and _PLAIN.fullmatch(row[1]):
            yield int(row[0][:19]), row[1]  # the fast path: most rows are like this, and there may be millions
            continue
        step = _cell(row, step_column)
        rates = {
            text.replace(",", ".") for column in lr_columns if (text := _cell(row, column)).lower() not in _NO_VALUE
        }
        if rates and _is_data_row(row, step, rates):
            yield _parse_row(line, step, rates, decimal_comma)


def _cell(row: list[str], column: int) -> str:
    """Return a cell's text without a spreadsheet's quoting, or "" if the row is too short."""
    return row[column].strip().lstrip("'=").strip('"').replace("\u2212", "-") if column < len(row) else ""


def _is_data_row(row: list[str], step: str, rates: set[str]) -> bool:
    """Return False for a repeated header, a footer or a row of totals."""
    if any(map(_TOTALS.match, row[:3])):
        return False
    if re.match(r"\+?\d", step):
        return True
    return bool(re.search(r"\d", step)) and any(is_number(as_number(text)) for text in rates)


def _parse_row(line: int, step: str, rates: set[str], decimal_comma: bool) -> LogRow:
    decimal_mark = "," if decimal_comma else "."
    if _GROUPED.fullmatch(step) and decimal_mark not in step:
        step = re.sub(r"\D", "", step)  # drop the thousands separators
    count, values = as_count(step.replace(",", ".")), [as_number(text) for text in rates]
    if count is None or not all(map(is_number, values)):
        raise CheckpointError(
            f"Line {line} has the step {step!r:.30} and the learning rate {min(rates)!r:.30}. The step must be a "
            "whole number, and the learning rate a number."
        )
    if not math.isclose(min(values), max(values), rel_tol=1e-6):
        raise CheckpointError(f"Line {line} has several different learning rates.", "Export only one run.")
    return count, min(rates)
