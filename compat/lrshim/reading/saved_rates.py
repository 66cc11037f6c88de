"""Compares the rates that were saved with the curve that they should be on."""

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
    """A State, and how the rates that were saved with it compare."""

    state: State
    #: How the scheduler's own saved rate, and the optimizer's, differ from the curve; "" if they do not.
    scheduler_mismatch: str = ""
    optimizer_mismatch: str = ""
    #: Whether the curve rests on something that only the saved rates can confirm.
    unconfirmed: bool = False
    setup: Setup | None = None
    #: Whether the setup's ticks are epochs, where the State's are updates.
    by_epochs: bool = False

    @property
    def mismatch(self) -> str:
        return self.scheduler_mismatch or self.optimizer_mismatch


def optimizer_rates(saved: SavedRun) -> list[float]:
    return [group["lr"] for group in saved.scheduler.groups if "lr" in group]


def compared(reading: Reading, own_rates: Sequence[float], saved: SavedRun) -> Reading:
    state, held = reading.state, optimizer_rates(saved)
    optimizer = mismatch(state, held, "The optimizer")
    if optimizer and saved.lr_trails:
        # Under gradient accumulation, the rate was last set several steps ago.
        earlier = (state.position - back * state.clock.size for back in range(1, 257))
        if any(not mismatch(replace(state, position=tick), held, "-") for tick in earlier if tick > -1e-9):
            optimizer = ""
    return replace(
        reading, scheduler_mismatch=mismatch(state, own_rates, "The scheduler"), optimizer_mismatch=optimizer
    )


def mismatch(state: State, saved_rates: Sequence[float], holder: str) -> str:
    """Describe the first saved rate that is not the curve's, if there is one."""
    rates = state.next_rates
    if len(rates) != len(saved_rates):
        rates = rates[:1] * len(saved_rates) if state.shares_one_curve else []
    for index, (rate, saved) in enumerate(zip(rates, saved_rates, strict=False)):
        # Recursive schedulers drift a little, and a rate that lived in a tensor has a float32's precision.
        single = is_number(saved) and struct.unpack("f", struct.pack("f", saved))[0] == saved
        if not abs(rate - saved) <= 1e-9 * state.peak + single * 3e-7 * rate:
            return f"{holder} saved the rate {saved!r} for group {index}, where the curve has {rate!r}"
    return ""
