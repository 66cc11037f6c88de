"""Drop-in replacements for `colossalai.nn.lr_scheduler` and for the BERT tutorial's `AnnealingLR`."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lrshim._adapter.annealing import SecondAnnealing
from lrshim._adapter.forwarding import from_original
from lrshim.frameworks.colossalai import schedulers as formulas

__all__ = [
    "AnnealingLR",
    "CosineAnnealingLR",
    "CosineAnnealingWarmupLR",
    "FlatAnnealingLR",
    "FlatAnnealingWarmupLR",
    "LinearWarmupLR",
    "MultiStepLR",
    "MultiStepWarmupLR",
    "PolynomialLR",
    "PolynomialWarmupLR",
]
_FORWARDED = ("ExponentialLR", "LambdaLR", "MultiplicativeLR", "OneCycleLR", "StepLR")


class AnnealingLR(SecondAnnealing):
    """Megatron-LM 2's scheduler as ColossalAI's BERT tutorial uses it, counting optimizer steps."""

    _scheduler = formulas.ANNEALING

    def step(self, increment: float = 1) -> None:
        """Move on by `increment` optimizer steps."""
        self._advance(increment)


if TYPE_CHECKING:
    from lrshim._adapter.colossal_schedulers import (
        CosineAnnealingLR,
        CosineAnnealingWarmupLR,
        FlatAnnealingLR,
        FlatAnnealingWarmupLR,
        LinearWarmupLR,
        MultiStepLR,
        MultiStepWarmupLR,
        PolynomialLR,
        PolynomialWarmupLR,
    )
else:

    def __getattr__(name: str) -> Any:
        # The other classes are imported on first use, because they need torch and AnnealingLR does not.
        if name in __all__:
            return getattr(import_module("lrshim._adapter.colossal_schedulers"), name)
        return from_original(name, _FORWARDED, "colossalai.nn.lr_scheduler", __name__)
