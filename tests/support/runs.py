"""Builds any scheduler, stock or lrshim's, and records the rates that its updates use."""

import importlib
import json
import os
import re
import warnings
from pathlib import Path
from types import SimpleNamespace

import torch

DATA = Path(__file__).parents[1] / "data"
BATCH = 8
STEPS_PER_EPOCH = 4
#: The facts that say how `Run` steps a scheduler.
CLOCKS = {"batch_size": BATCH, "steps_per_epoch": STEPS_PER_EPOCH}

PACKAGES = {
    "bmtrain": "bmtrain.lr_scheduler",
    "megatron": "megatron.core.optimizer_param_scheduler",
    "transformers": "transformers.optimization",
    "diffusers": "diffusers.optimization",
    "colossalai": "colossalai.nn.lr_scheduler",
    "deepspeed": "deepspeed.runtime.lr_schedules",
    "torch": "torch.optim.lr_scheduler",
}
#: A folder with the originals that no package ships; see tools/record_originals.py.
ORIGINALS = os.environ.get("LRSHIM_ORIGINALS")


def is_packaged(name):
    return name.partition(".")[0] in PACKAGES and not name.endswith(".AnnealingLR")


def adapter(name):
    framework, _, attribute = name.partition(".")
    return getattr(importlib.import_module(f"lrshim.{framework}"), attribute)


def stock(name):
    """The original. One that no package ships is played by its adapter, which the recordings hold to it."""
    framework, _, attribute = name.partition(".")
    if is_packaged(name):
        return getattr(importlib.import_module(PACKAGES[framework]), attribute)
    if ORIGINALS:
        from tools.record_originals import original

        return original(name)
    return adapter(name)


def optimizer_with(rates, **defaults):
    groups = [{"params": [torch.nn.Parameter(torch.zeros(1))], "lr": rate} for rate in rates]
    return torch.optim.SGD(groups, lr=rates[0], **defaults)


def combined(name, settings, optimizer):
    """One of torch's, with any members that its settings describe."""
    if "schedulers" in settings:
        members = [{**member} for member in settings["schedulers"]]
        settings = {**settings, "schedulers": [combined(own.pop("scheduler"), own, optimizer) for own in members]}
    return stock(name)(optimizer=optimizer, **settings)


class Run:
    """A scheduler on an optimizer, stepped as its framework steps it."""

    def __init__(self, name, settings, make=adapter, bases=(1e-3, 1e-3), groups=(), batch=BATCH, ticks=1):
        self.name, self.batch, self.ticks, self.done = name, batch, ticks, 0
        self.optimizer = optimizer_with(bases)
        for group, options in zip(self.optimizer.param_groups, groups, strict=False):
            group.update(options)
        if name.startswith("epoch."):
            self.scheduler = make(name)(settings.get("args") or SimpleNamespace(**settings))
            self.go_to_epoch(0)
        elif "schedulers" in settings:
            self.scheduler = combined(name, settings, self.optimizer)
        else:
            self.scheduler = make(name)(self.optimizer, **settings)

    def go_to_epoch(self, epoch):
        self.done = epoch * STEPS_PER_EPOCH
        self.scheduler.lr_schedule(self.optimizer, epoch)

    def values(self, key="lr"):
        return [float(group[key]) for group in self.optimizer.param_groups]

    def step(self):
        self.optimizer._opt_called = True  # torch warns if a scheduler steps before its optimizer
        self.done += 1
        if self.name.startswith("epoch."):
            self.scheduler.lr_schedule(self.optimizer, self.done / STEPS_PER_EPOCH)
        elif self.name.startswith("megatron."):
            self.scheduler.step(self.batch)
        else:
            for _ in range(self.ticks):
                self.scheduler.step()

    def take(self, count, key="lr"):
        """What each of the next updates finds in the groups."""
        used = []
        for _ in range(count):
            used.append(self.values(key))
            self.step()
        return used

    def after(self, count):
        self.take(count)
        return self


def exported(out, make=stock, **options):
    """The stock target, set up in the four steps that `lrshim.convert` documents."""
    run = Run(out.scheduler, out.settings, make, out.base_lrs, **options)
    for group, update in zip(run.optimizer.param_groups, out.param_groups, strict=True):
        group.update(update)
    if out.scheduler.startswith("epoch."):
        run.go_to_epoch(float(re.search(r"at epoch (\S+)\.", " ".join(out.notes))[1]))
    elif out.state_dict is not None:
        run.scheduler.load_state_dict(saved_and_loaded(out.state_dict))
    return run


def saved_and_loaded(state):
    import io

    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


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
