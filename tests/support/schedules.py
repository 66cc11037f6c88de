"""Scheduler names, settings and comparisons of learning rates. This module imports no framework."""

import json
import warnings
from pathlib import Path

DATA = Path(__file__).parents[1] / "data"
BATCH = 8
STEPS_PER_EPOCH = 4
#: The facts that say how `Run` steps a scheduler.
CLOCKS = {"batch_size": BATCH, "steps_per_epoch": STEPS_PER_EPOCH}


def largest_error(actual, expected, peak=None):
    assert len(actual) == len(expected) > 0
    assert {len(rates) for rates in actual} == {len(rates) for rates in expected}, "the numbers of groups differ"
    peak = peak or max(max(rates) for rates in expected) or 1e-3
    rows = zip(actual, expected, strict=True)
    return max(abs(a - b) for ours, theirs in rows for a, b in zip(ours, theirs, strict=True)) / peak


def in_groups(rates, count):
    """The rates of a run whose groups all have the same, for an optimizer with another number of them."""
    assert all(len(set(row)) == 1 for row in rates)
    return [row[:1] * count for row in rates]


def assert_same_rates(actual, expected, peak=None):
    assert largest_error(actual, expected, peak) <= 1e-12


def rates_of(state, count, groups=None):
    """`groups` is the optimizer's number of them, for a source that has saved one rate for all."""
    return [[state.lr(state.step + i, g) for g in range(groups or len(state.groups))] for i in range(count)]


def quietly(function, *args, **kwargs):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return function(*args, **kwargs)


def public_runs():
    return {run["name"]: run for run in json.loads((DATA / "public-runs.json").read_text())["runs"]}


def megatron_settings(**changes):
    """A cosine over 1,000 updates of BATCH samples."""
    return {
        "init_lr": 0.0,
        "max_lr": 1e-3,
        "min_lr": 0.0,
        "lr_warmup_steps": 100 * BATCH,
        "lr_decay_steps": 1000 * BATCH,
        "lr_decay_style": "cosine",
        "start_wd": 0.1,
        "end_wd": 0.1,
        "wd_incr_steps": 1000 * BATCH,
        "wd_incr_style": "constant",
        **changes,
    }


def lengths(warmup, total, **others):
    return {"num_warmup_steps": warmup, "num_training_steps": total, **others}


MEGATRON = "megatron.OptimizerParamScheduler"
HF_LINEAR = "transformers.get_linear_schedule_with_warmup"
HF_COSINE = "transformers.get_cosine_schedule_with_warmup"
