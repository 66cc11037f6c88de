"""The classes of `colossalai.nn.lr_scheduler`, which `lrshim.colossalai` exports."""

from __future__ import annotations

from collections import Counter
from typing import Any

from lrshim._adapter.colossal import OneStage, TwoStage  # isort: skip - first, as it explains a missing torch

from torch.optim import lr_scheduler as torch_schedulers

from lrshim.frameworks.colossalai import schedulers as formulas


class CosineAnnealingLR(OneStage, torch_schedulers.CosineAnnealingLR):
    """A cosine from each group's learning rate to `eta_min` over `total_steps`."""

    _scheduler = formulas.COSINE
    _is_recursive = True

    def __init__(
        self, optimizer: Any, total_steps: int, eta_min: float = 0, last_epoch: int = -1, **kwargs: Any
    ) -> None:
        self._start(optimizer, last_epoch, T_max=total_steps, eta_min=eta_min)


class LinearWarmupLR(OneStage):
    """A linear warm-up, then a line that reaches 0 at `total_steps`."""

    _scheduler = formulas.LINEAR_WARMUP

    def __init__(
        self, optimizer: Any, total_steps: int, warmup_steps: int = 0, last_epoch: int = -1, **kwargs: Any
    ) -> None:
        self._start(optimizer, last_epoch, warmup_steps=warmup_steps, total_steps=total_steps)


class PolynomialLR(OneStage):
    """A polynomial decay to `end_lr` over `total_steps`."""

    _scheduler = formulas.POLYNOMIAL

    def __init__(
        self,
        optimizer: Any,
        total_steps: int,
        end_lr: float = 0.0001,
        power: float = 1.0,
        last_epoch: int = -1,
        **kwargs: Any,
    ) -> None:
        self._scheduler.formula.check_values({"end_lr": end_lr})
        self._start(optimizer, last_epoch, total_steps=total_steps, end_lr=end_lr, power=power)


class MultiStepLR(OneStage, torch_schedulers.MultiStepLR):
    """Multiplies the learning rate by `gamma` at each of the `milestones`."""

    _scheduler = formulas.MULTI_STEP
    _is_recursive = True

    def __init__(
        self,
        optimizer: Any,
        total_steps: int,
        milestones: list[int] | None = None,
        gamma: float = 0.1,
        last_epoch: int = -1,
        **kwargs: Any,
    ) -> None:
        self._start(optimizer, last_epoch, milestones=Counter(milestones), gamma=gamma)


class CosineAnnealingWarmupLR(TwoStage):
    """A linear warm-up, then `CosineAnnealingLR`."""

    _scheduler = formulas.COSINE_WARMUP

    def __init__(
        self,
        optimizer: Any,
        total_steps: int,
        warmup_steps: int = 0,
        eta_min: float = 0.0,
        last_epoch: int = -1,
    ) -> None:
        self._start_two_stages(
            CosineAnnealingLR,
            optimizer,
            last_epoch,
            total_steps=total_steps,
            warmup_steps=warmup_steps,
            eta_min=eta_min,
        )


class FlatAnnealingLR(TwoStage):
    """A constant learning rate for `pct_start` of the run, then a cosine to 0."""

    _scheduler = formulas.FLAT

    def __init__(
        self, optimizer: Any, total_steps: int, pct_start: float = 0.72, last_epoch: int = -1, **kwargs: Any
    ) -> None:
        self._start_two_stages(CosineAnnealingLR, optimizer, last_epoch, total_steps=total_steps, pct_start=pct_start)


class FlatAnnealingWarmupLR(TwoStage):
    """A linear warm-up, a constant learning rate for `pct_start` of the rest, then a cosine to `eta_min`."""

    _scheduler = formulas.FLAT_WARMUP

    def __init__(
        self,
        optimizer: Any,
        total_steps: int,
        warmup_steps: int = 0,
        pct_start: float = 0.72,
        eta_min: float = 0,
        last_epoch: int = -1,
        **kwargs: Any,
    ) -> None:
        lengths = {"total_steps": total_steps, "warmup_steps": warmup_steps, "pct_start": pct_start}
        self._start_two_stages(CosineAnnealingLR, optimizer, last_epoch, eta_min=eta_min, **lengths)


class PolynomialWarmupLR(TwoStage):
    """A linear warm-up, then `PolynomialLR`."""

    _scheduler = formulas.POLYNOMIAL_WARMUP

    def __init__(
        self,
        optimizer: Any,
        total_steps: int,
        warmup_steps: int = 0,
        end_lr: float = 0.0001,
        power: float = 1.0,
        last_epoch: int = -1,
        **kwargs: Any,
    ) -> None:
        lengths = {"total_steps": total_steps, "warmup_steps": warmup_steps}
        self._start_two_stages(PolynomialLR, optimizer, last_epoch, end_lr=end_lr, power=power, **lengths)


class MultiStepWarmupLR(TwoStage):
    """A linear warm-up, then `MultiStepLR`. The milestones count from the start of the run."""

    _scheduler = formulas.MULTI_STEP_WARMUP

    def __init__(
        self,
        optimizer: Any,
        total_steps: int,
        warmup_steps: int = 0,
        milestones: list[int] | None = None,
        gamma: float = 0.1,
        last_epoch: int = -1,
        **kwargs: Any,
    ) -> None:
        lengths = {"total_steps": total_steps, "warmup_steps": warmup_steps}
        self._start_two_stages(MultiStepLR, optimizer, last_epoch, milestones=milestones, gamma=gamma, **lengths)


# Make pickles of these classes name the public module, and not this private one.
for _kind in (*OneStage.__subclasses__(), *TwoStage.__subclasses__()):
    if _kind.__module__ == __name__:
        _kind.__module__ = "lrshim.colossalai"
