"""The sizes of a run, from its checkpoint, its config and the user, once they are known to agree."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from lrshim.checkpoint import stepping
from lrshim.errors import require
from lrshim.reading.identify import METADATA
from lrshim.reading.ledger import GIVEN, Ledger
from lrshim.run.config import TrainingConfig
from lrshim.run.facts import ABSENT, Fact, fact_if
from lrshim.run.overrides import Overrides
from lrshim.run.saved_run import SavedRun
from lrshim.schedule.values import is_number, is_whole


class RunFacts(NamedTuple):
    batch_size: Fact[int]
    #: A clock from a launch, or the user's own spelling of a ramp.
    batch_ramp: Fact[Any]
    processes: Fact[int]
    accumulated_steps: Fact[int]
    steps_per_epoch: Fact[int]
    step: Fact[int]
    until: Fact[int]
    weight_decay: Fact[float]
    lr: Fact[Any]
    #: True if the user or a config, and not the checkpoint, states `lr`.
    is_lr_claimed: bool

    def origins(self) -> dict[str, str]:
        facts = self._asdict().items()
        return {name: fact.origin for name, fact in facts if isinstance(fact, Fact) and fact.is_known}


def collect(saved: SavedRun, config: TrainingConfig, overrides: Overrides, counts_samples: bool) -> RunFacts:
    own, added, ledger = saved.config, saved.scheduler.metadata, Ledger()

    def settle(name: str, recorded: Sequence[Fact[Any]], launched: Fact[Any], given: Any) -> Fact[Any]:
        for fact in recorded:
            ledger.record(name, fact)
        # A ramp has several spellings, so the user's is not compared with the recorded clock.
        ledger.claim(
            name,
            launched if given is None else Fact(given, GIVEN),
            lambda _: name == "batch_ramp" and given is not None,
        )
        return ledger[name]

    # Only a count of samples is tied to the batch size.
    batch_sizes = [fact_if(added.batch_size, METADATA), own.batch_size]
    batch_sizes = batch_sizes if counts_samples else [fact.assumed() for fact in batch_sizes]
    processes = [fact_if(added.processes, METADATA), own.processes, _counted_processes(saved)]
    return RunFacts(
        batch_size=settle("batch_size", batch_sizes, config.batch_size, overrides.batch_size),
        batch_ramp=settle("batch_ramp", [own.batch_ramp], config.batch_ramp, overrides.batch_ramp),
        processes=settle("processes", processes, config.processes, overrides.processes),
        accumulated_steps=settle("accumulated_steps", [own.accumulated_steps], config.accumulated_steps, None),
        steps_per_epoch=settle(
            "steps_per_epoch", [own.steps_per_epoch], config.steps_per_epoch, overrides.steps_per_epoch
        ),
        step=fact_if(overrides.step, GIVEN),
        # The user may ask for any horizon, and a script may build its groups with other values than its launch has.
        until=settle("until", [own.until.assumed()], config.until, overrides.until),
        weight_decay=settle("weight_decay", [own.weight_decay.assumed()], config.weight_decay, overrides.weight_decay),
        lr=settle("lr", [own.lr.assumed()], config.lr, overrides.lr),
        is_lr_claimed="lr" in ledger.claimed,
    )


def _counted_processes(saved: SavedRun) -> Fact[int]:
    """A scheduler that has counted a multiple of the optimizer's steps is stepped that often in each of them."""
    if saved.has_stock_loop or saved.config.processes.is_set:
        return ABSENT
    shown = stepping.scheduler_steps_per_step(saved)
    return shown if (shown.value or 0) > 1 else ABSENT


def count(name: str, fact: Fact[Any]) -> int | None:
    """Return a fact's value, which must be a positive whole number, or None if the value is not known."""
    value = fact.value
    is_valid = value is None or (is_number(value) and is_whole(value) and value > 0)
    require(is_valid, f"{name} in {fact.origin} is {value!r:.40}; it must be a positive whole number")
    return None if value is None else int(value)
