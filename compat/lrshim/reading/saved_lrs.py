"""Compares the learning rates that were saved with the curve that they should be on."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace

from lrshim.run.saved_run import SavedRun
from lrshim.schedule.state import State
from lrshim.schedule.values import is_number
from lrshim.scheduler import Setup


@dataclass(frozen=True)
class Reading:
    """A resolved State, and how the learning rates that were saved with it differ from its curve."""

    state: State
    #: How the scheduler's own saved learning rate, and the optimizer's, differ from the curve; "" if they do not.
    scheduler_mismatch: str = ""
    optimizer_mismatch: str = ""
    #: Whether the curve rests on something that only the saved learning rates can confirm.
    unconfirmed: bool = False
    setup: Setup | None = None
    #: True if the setup's scheduler counts epochs, while the State counts optimizer steps.
    by_epochs: bool = False

    @property
    def mismatch(self) -> str:
        return self.scheduler_mismatch or self.optimizer_mismatch


def optimizer_lrs(saved: SavedRun) -> list[float]:
    return [group["lr"] for group in saved.scheduler.groups if "lr" in group]


def compared(reading: Reading, own_lrs: Sequence[float], saved: SavedRun) -> Reading:
    state, held = reading.state, optimizer_lrs(saved)
    optimizer = mismatch(state, held, "The optimizer")
    if optimizer and saved.lr_trails:
        # Under gradient accumulation, the learning rate was last set several steps ago.
        earlier = (state.position - back * state.clock.size for back in range(1, 257))
        if any(not mismatch(replace(state, position=tick), held, "-") for tick in earlier if tick > -1e-9):
            optimizer = ""
    return replace(reading, scheduler_mismatch=mismatch(state, own_lrs, "The scheduler"), optimizer_mismatch=optimizer)


def mismatch(state: State, saved_lrs: Sequence[float], holder: str) -> str:
    """Describe the first saved learning rate that is not the curve's, if there is one."""
    rates = state.next_rates
    if len(rates) != len(saved_lrs):
        rates = rates[:1] * len(saved_lrs) if state.shares_one_curve else []
    for index, (rate, saved) in enumerate(zip(rates, saved_lrs, strict=False)):
        # Recursive schedulers drift a little, and a learning rate that lived in a tensor has a float32's precision.
        single = is_number(saved) and struct.unpack("f", struct.pack("f", saved))[0] == saved
        if not abs(rate - saved) <= 1e-9 * state.peak + single * 3e-7 * rate:
            return f"{holder} saved the learning rate {saved!r} for group {index}, where the curve has {rate!r}"
    return ""
