"""The cost of one `step()`, for each family of adapters and for its original."""

import sys
import time
import warnings
from pathlib import Path

from measure import header, row

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

LENGTH = 10**7


def _cases():
    from support.schedules import MEGATRON, lengths, megatron_settings

    bmtrain = {"start_lr": 1e-3, "warmup_iter": 10, "end_iter": LENGTH}
    annealing = {"max_lr": 1e-3, "min_lr": 0.0, "warmup_steps": 10, "decay_steps": LENGTH, "decay_style": "cosine"}
    return {
        "bmtrain.Cosine": bmtrain,
        MEGATRON: megatron_settings(lr_warmup_steps=10, lr_decay_steps=LENGTH, wd_incr_steps=LENGTH),
        "transformers.get_cosine_schedule_with_warmup": lengths(10, LENGTH),
        "diffusers.get_cosine_schedule_with_warmup": lengths(10, LENGTH),
        "deepspeed.WarmupDecayLR": {"total_num_steps": LENGTH, "warmup_num_steps": 10},
        "deepspeed.WarmupCosineLR": {"total_num_steps": LENGTH, "warmup_num_steps": 10},
        "colossalai.CosineAnnealingWarmupLR": {"total_steps": LENGTH, "warmup_steps": 10},
        "colossalai.LinearWarmupLR": {"total_steps": LENGTH, "warmup_steps": 10},
        "colossalai.AnnealingLR": annealing,
        "megatron.AnnealingLR": annealing,
        "cpm.Cosine": bmtrain,
        "neox.AnnealingLR": {
            "start_lr": 1e-3,
            "warmup_iter": 10,
            "total_iters": LENGTH,
            "decay_style": "cosine",
            "last_iter": 0,
        },
        "llm_studio.get_cosine_schedule_with_warmup": lengths(10, LENGTH),
        "pixart.get_cosine_decay_to_constant_with_warmup": lengths(10, LENGTH),
        "epoch.LinearScheduler": {"warmup_epochs": 1, "epochs": 100, "lr": 1e-3, "min_lr": 0.0},
    }


def _timer(run, count):
    if run.name.startswith("epoch."):
        step, arguments = run.scheduler.lr_schedule, (run.optimizer, 7.5)
    else:
        step, arguments = run.scheduler.step, (1,) * run.name.startswith("megatron.")

    def microseconds():
        start = time.perf_counter()
        for _ in range(count):
            step(*arguments)
        return (time.perf_counter() - start) / count * 1e6

    return microseconds


def main():
    warnings.simplefilter("ignore")
    from support.runs import Run, adapter, stock

    rows = []
    for name, settings in _cases().items():
        if stock(name) is adapter(name):
            continue  # its original is not at hand; see tests/tools/record_originals.py
        cells = []
        for groups, count in ((2, 2000), (200, 100)):
            bounds = [{"max_lr": 1e-3, "min_lr": 0.0, "wd_mult": float(i % 2)} for i in range(groups)]
            runs = [Run(name, settings, make, [1e-3] * groups, bounds).after(20) for make in (stock, adapter)]
            timers = [_timer(run, count) for run in runs]
            theirs, ours = map(min, zip(*([timer() for timer in timers] for _ in range(25)), strict=True))
            cells += [
                f"{theirs:.2f}",
                f"{ours:.2f}",
                f"{ours - theirs:+.2f}" if groups == 2 else f"{ours / theirs:.2f}",
            ]
        rows.append([f"`{name}`", *cells])
    header(
        "Scheduler", "Original, 2 groups (µs)", "lrshim", "Difference", "Original, 200 groups (µs)", "lrshim", "Ratio"
    )
    for cells in rows:
        row(*cells)
