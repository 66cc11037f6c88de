"""Seeded random settings for every scheduler, and what its original does with them."""

import copy
import inspect
import json
import random
from collections import Counter
from dataclasses import dataclass
from functools import cache

from support.runs import Run, is_packaged, stock
from support.schedules import BATCH, DATA, MEGATRON, STEPS_PER_EPOCH, lengths

RECORDED_SEEDS = 8
RECORDINGS = DATA / "originals.json"


def _megatron(r, w, n, p):
    rising = r.choice(["constant", "constant", "linear", "cosine"])
    return {
        "init_lr": r.choice([0.0, p / 7]),
        "max_lr": p,
        "min_lr": r.choice([0.0, p / 10, p / 3]),
        "lr_warmup_steps": r.choice([w * BATCH, w * BATCH, w * BATCH + 3, w * BATCH + 0.37]),
        "lr_decay_steps": n * BATCH + r.choice([0, 0, 5]),
        "lr_decay_style": r.choice(["constant", "linear", "cosine", "inverse-square-root", "WSD", "WSD", "WSD"]),
        "start_wd": 0.1 if rising == "constant" else 0.01,
        "end_wd": 0.1,
        "wd_incr_steps": n * BATCH,
        "wd_incr_style": rising,
        "wsd_decay_steps": r.randint(1, n) * BATCH,
        "lr_wsd_decay_style": r.choice(["linear", "cosine", "exponential", "minus_sqrt"]),
    }


def _annealing(size):
    return lambda r, w, n, p: {
        "max_lr": p,
        "min_lr": r.choice([0.0, p / 10]),
        "warmup_steps": w * size,
        "decay_steps": n * size,
        "decay_style": r.choice(["constant", "linear", "cosine", "cosine"]),
    }


def _by_iterations(r, w, n, p):
    return {
        "start_lr": p,
        "warmup_iter": r.choice([w, w + 0.5]),
        "total_iters": n,
        "decay_style": r.choice(["linear", "cosine", "exponential", "constant"]),
        "last_iter": 0,
        "min_lr": r.choice([0.0, p / 10]),
    }


def _bmtrain(r, w, n, p):
    return {"start_lr": p, "warmup_iter": max(1, w), "end_iter": n}


def _window(r):
    return {"resume_no_optimze": r.choice([0, 0, 3])}


def _cycles(r):
    return r.choice([0.5, 0.5, 0.3, 1, 2.5])


def _floor(r, p):
    return r.choice([{"min_lr": p / 10}, {"min_lr_rate": 0.25}])


def _wsd(r, w, n, p):
    decay = r.randint(0, n - w)
    shapes = ["linear", "cosine", "1-sqrt"]
    return {
        "num_warmup_steps": w,
        "num_decay_steps": decay,
        **r.choice([{"num_training_steps": n}, {"num_stable_steps": n - w - decay}]),
        "warmup_type": r.choice(shapes),
        "decay_type": r.choice(shapes),
        "min_lr_ratio": r.choice([0, 0.1]),
        "num_cycles": r.choice([0.5, 0.5, 1.5]),
    }


def _deepspeed(r, w):
    return {"warmup_num_steps": max(1, w), "warmup_type": r.choice(["log", "linear"])}


def _bounds(r, p):
    return {"warmup_min_lr": r.choice([0.0, p / 10]), "warmup_max_lr": r.choice([p, [p, p / 2]])}


def _milestones(r, n):
    return {"total_steps": n, "milestones": sorted(r.choices(range(n), k=3)), "gamma": r.choice([0.1, 0.5])}


def _polynomial(r, n, p):
    return {"total_steps": n, "end_lr": p / 20, "power": r.choice([1.0, 2.0, 0.5])}


_SHARED_LAMBDAS = {
    "get_constant_schedule": lambda r, w, n, p: {},
    "get_constant_schedule_with_warmup": lambda r, w, n, p: {"num_warmup_steps": w},
    "get_linear_schedule_with_warmup": lambda r, w, n, p: lengths(w, n),
    "get_cosine_schedule_with_warmup": lambda r, w, n, p: lengths(w, n, num_cycles=_cycles(r)),
    "get_cosine_with_hard_restarts_schedule_with_warmup": lambda r, w, n, p: lengths(w, n, num_cycles=r.randint(1, 7)),
    "get_polynomial_decay_schedule_with_warmup": lambda r, w, n, p: lengths(
        w, n, lr_end=p / 10, power=r.choice([1.0, 2.0, 0.5])
    ),
}

#: name -> draw(rng, warm-up, length, peak)
ADAPTED = {
    **{f"bmtrain.{name}": _bmtrain for name in ("NoDecay", "Noam", "Linear", "Cosine")},
    "bmtrain.Exponential": lambda r, w, n, p: {**_bmtrain(r, w, n, p), "num_iter": 0, "gamma": r.choice([0.95, 0.8])},
    MEGATRON: _megatron,
    "megatron.AnnealingLR": _annealing(BATCH),
    "colossalai.AnnealingLR": _annealing(1),
    **{
        f"{package}.{name}": draw for package in ("transformers", "diffusers") for name, draw in _SHARED_LAMBDAS.items()
    },
    "transformers.get_inverse_sqrt_schedule": lambda r, w, n, p: {
        "num_warmup_steps": w,
        "timescale": r.choice([None, n]),
    },
    "transformers.get_cosine_with_min_lr_schedule_with_warmup": lambda r, w, n, p: lengths(
        w, n, num_cycles=_cycles(r), **_floor(r, p)
    ),
    "transformers.get_cosine_with_min_lr_schedule_with_warmup_lr_rate": lambda r, w, n, p: lengths(
        w, n, num_cycles=_cycles(r), warmup_lr_rate=r.choice([None, 0.2]), **_floor(r, p)
    ),
    "transformers.get_wsd_schedule": _wsd,
    "diffusers.get_linear_schedule_with_warmup": lambda r, w, n, p: lengths(
        w, n, **r.choice([{}, {"f_min": 0.1, "f_max": 0.9}])
    ),
    "diffusers.get_piecewise_constant_schedule": lambda r, w, n, p: {"step_rules": f"0.1:{n},1:{w + 1},0.01"},
    "cpm.Cosine": lambda r, w, n, p: {**_bmtrain(r, w, n, p), "lr_end_restart": r.randint(0, 2), **_window(r)},
    "cpm.WarmupStableDrop": lambda r, w, n, p: {**_bmtrain(r, w, n, p), "drop_iter": r.randint(1, n), **_window(r)},
    "cpm.WarmupStableExp": lambda r, w, n, p: {
        "start_lr": p,
        "warmup_iter": w,
        "drop_begin": r.choice([-1, n // 2, n // 2]),
        "drop_rate": r.choice([0.5, 0.3]),
        "drop_iter": r.choice([-1, 4, 7]),
        **_window(r),
    },
    "llm_studio.constant_schedule_with_warmup": _SHARED_LAMBDAS["get_constant_schedule_with_warmup"],
    "llm_studio.get_cosine_schedule_with_warmup": lambda r, w, n, p: lengths(
        w + 0.5, n, min_learning_rate_ratio=r.choice([0.0, 0.2]), num_cycles=_cycles(r)
    ),
    "llm_studio.get_linear_schedule_with_warmup": lambda r, w, n, p: lengths(
        w, n, min_learning_rate_ratio=r.choice([0.0, 0.2])
    ),
    "pixart.get_cosine_decay_to_constant_with_warmup": lambda r, w, n, p: lengths(
        w, n, final_lr=r.choice([0.0, 0.25]), num_decay=r.choice([0.667, 0.9]), num_cycles=_cycles(r)
    ),
    "epoch.LinearScheduler": lambda r, w, n, p: {
        "warmup_epochs": w / STEPS_PER_EPOCH,
        "epochs": n / STEPS_PER_EPOCH,
        "lr": p,
        "min_lr": r.choice([0.0, p / 10]),
    },
    "neox.AnnealingLR": lambda r, w, n, p: {**_by_iterations(r, w, n, p), "use_mup": r.random() < 0.5},
    "deepspeed.WarmupLR": lambda r, w, n, p: {**_deepspeed(r, w), **r.choice([_bounds(r, p), {}])},
    "deepspeed.WarmupDecayLR": lambda r, w, n, p: {"total_num_steps": n, **_deepspeed(r, w), **_bounds(r, p)},
    "deepspeed.WarmupCosineLR": lambda r, w, n, p: {
        "total_num_steps": n,
        "warmup_min_ratio": r.choice([0.0, 0.1]),
        "cos_min_ratio": r.choice([0.0001, 0.2]),
        **_deepspeed(r, w),
    },
    "colossalai.CosineAnnealingLR": lambda r, w, n, p: {"total_steps": n, "eta_min": r.choice([0, p / 10])},
    "colossalai.CosineAnnealingWarmupLR": lambda r, w, n, p: {"total_steps": n, "warmup_steps": w, "eta_min": p / 10},
    "colossalai.FlatAnnealingLR": lambda r, w, n, p: {"total_steps": n, "pct_start": r.choice([0.72, 0.3])},
    "colossalai.FlatAnnealingWarmupLR": lambda r, w, n, p: {
        "total_steps": n,
        "warmup_steps": w,
        "pct_start": r.choice([0.72, 0.3]),
        "eta_min": r.choice([0, p / 10]),
    },
    "colossalai.LinearWarmupLR": lambda r, w, n, p: {"total_steps": n, "warmup_steps": w},
    "colossalai.PolynomialLR": lambda r, w, n, p: _polynomial(r, n, p),
    "colossalai.PolynomialWarmupLR": lambda r, w, n, p: {**_polynomial(r, n, p), "warmup_steps": w},
    "colossalai.MultiStepLR": lambda r, w, n, p: _milestones(r, n),
    "colossalai.MultiStepWarmupLR": lambda r, w, n, p: {**_milestones(r, n), "warmup_steps": w},
}

TORCH = {
    "torch.CosineAnnealingLR": lambda r, w, n, p: {"T_max": n, "eta_min": p / 10},
    "torch.LinearLR": lambda r, w, n, p: {"start_factor": r.choice([0.1, 1.0]), "end_factor": 0.5, "total_iters": n},
    "torch.ConstantLR": lambda r, w, n, p: {"factor": 0.25, "total_iters": w + 1},
    "torch.ExponentialLR": lambda r, w, n, p: {"gamma": 0.9},
    "torch.PolynomialLR": lambda r, w, n, p: {"total_iters": n, "power": r.choice([1.0, 2.0, 0.5])},
    "torch.StepLR": lambda r, w, n, p: {"step_size": w + 2, "gamma": 0.5},
    "torch.MultiStepLR": lambda r, w, n, p: {"milestones": _milestones(r, n)["milestones"], "gamma": 0.5},
}


def _rescaled(r, w, n, p):
    schedule = r.choice([f"0:0.5,{n * 2}:1.0,{n * 5 + 3}:0.25", f"0:2 {n * 4}:0.5"])
    return {
        **_megatron(r, w, n, p),
        "step_lr_rescale_schedule": schedule,
        "step_lr_rescale_warmup_samples": r.choice([0, 19, n * 2]),
    }


def _megatron_deepspeed(r, w, n, p):
    settings = {k: v for k, v in _megatron(r, w, n, p).items() if "wsd" not in k and k != "init_lr"}
    style = r.choice(["constant", "linear", "cosine", "inverse-square-root"])
    return {**settings, "lr_decay_style": style, "lr_warmup_steps": max(1, w) * BATCH}


#: Generations that only the recordings have. After a "+" comes a label for the recording.
RECORDED_ONLY = {
    MEGATRON + "+0.21": _rescaled,
    "megatron.AnnealingLR_v1": _by_iterations,
    "neox.AnnealingLR_v1": _by_iterations,
    "megatron.BigScienceAnnealingLR": _annealing(BATCH),
    "megatron.DeepSpeedOptimizerParamScheduler": _megatron_deepspeed,
}

#: Past the end these go negative, and their adapters hold the last level.
GO_NEGATIVE = ("epoch.LinearScheduler", "colossalai.LinearWarmupLR")
#: On recent torch these overshoot the cosine, and their adapters do not.
OVERSHOOT = ("colossalai.CosineAnnealingWarmupLR", "colossalai.FlatAnnealingLR", "colossalai.FlatAnnealingWarmupLR")


@dataclass
class Case:
    name: str
    settings: dict
    bases: list
    groups: list
    warmup: int
    length: int

    def run(self, make=None, **options):
        extra = {"make": make} if make else {}
        return Run(self.name, copy.deepcopy(self.settings), bases=self.bases, groups=self.groups, **extra, **options)

    @property
    def span(self):
        """How many updates the adapter and the original agree for."""
        return self.length + 1 if self.name in GO_NEGATIVE else 2 * self.length

    @property
    def peak(self):
        return max(self.bases)


def draw(label, seed, uniform=False):
    rng, name = random.Random(f"{label} {seed}"), label.partition("+")[0]
    length, peak = rng.randint(12, 30), rng.choice([1e-3, 3e-4, 6e-5])
    warmup = rng.choice([0, 1, rng.randint(2, length // 2), rng.randint(2, length // 2)])
    settings = {**ADAPTED, **TORCH, **RECORDED_ONLY}[label](rng, warmup, length, peak)
    own = {
        MEGATRON: {"max_lr": peak * 2, "min_lr": peak / 5, "wd_mult": 0.0},
        "epoch.LinearScheduler": {"lr_scale": 0.5},
        "neox.AnnealingLR": {"width_mult": 4},
    }
    if uniform and isinstance(settings.get("warmup_max_lr"), list):
        settings["warmup_max_lr"] = peak
    groups = [] if uniform else [{}, own.get(name, {})]
    return Case(name, settings, [peak, peak if uniform else peak / 2], groups, warmup, length)


def without_overshoot(run):
    """Make the real class follow the plain cosine, by undoing the one step that it applies too early."""
    step = run.step

    def correct():
        if run.scheduler.finished and run.scheduler.after_scheduler.last_epoch == 0:
            for group in run.optimizer.param_groups:
                group["lr"] = group["initial_lr"]
            run.scheduler._last_lr = run.values()

    correct()
    run.step = lambda: (step(), correct())
    return run


def stock_run(case):
    run = case.run(stock)
    return without_overshoot(run) if case.name in OVERSHOOT else run


def observe(case, run):
    """The rates of a whole run, and its state halfway."""
    half = case.length // 2
    seen = {"rates": [], "weight_decays": []}
    for update in range(case.span):
        if update == half and hasattr(run.scheduler, "state_dict"):
            seen["state"] = copy.deepcopy(dict(run.scheduler.state_dict()))
        seen["weight_decays"] += [run.values("weight_decay")] * ("start_wd" in case.settings)
        seen["rates"] += run.take(1)
    return seen


@cache
def recordings():
    return json.loads(RECORDINGS.read_text())


def seeds(name):
    return range(40 if is_packaged(name) and name not in RECORDED_ONLY else RECORDED_SEEDS)


def original(label, seed):
    """A case and what its original did: run now if a package ships it, and otherwise as recorded."""
    case = draw(label, seed)
    if is_packaged(label) and label not in RECORDED_ONLY:
        return case, observe(case, stock_run(case))
    recorded = recordings()[label]["cases"][seed]
    assert recorded["settings"] == case.settings, "the draws have changed: run tools/record_originals.py again"
    return case, copy.deepcopy(recorded)


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in parameters]


def key_tree(state):
    """A state's keys at every level."""
    return {k: key_tree(v) if isinstance(v, dict) and not isinstance(v, Counter) else None for k, v in state.items()}
