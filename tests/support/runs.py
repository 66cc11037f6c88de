"""Builds any scheduler, stock or lrshim's, and records the rates that its updates use."""

import importlib
import os
import re
from types import SimpleNamespace

import torch

from support.schedules import BATCH, STEPS_PER_EPOCH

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
