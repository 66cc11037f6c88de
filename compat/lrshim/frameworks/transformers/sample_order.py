"""The order in which Trainer's own loader draws samples, and the arguments that make that loader draw a run's."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from lrshim import registry
from lrshim.formats.torchfile.nodes import view
from lrshim.frameworks.transformers.epochs import Batching
from lrshim.run.sample_order import SEEDED, SEQUENTIAL, SampleOrder, UnknownOrder

DEFAULT_SEED = 42
#: Arguments of Trainer's, and of launchers around it, that put another sampler in the place of its own.
_OTHER_SAMPLERS = ("group_by_length", "sample_packing", "curriculum_sampling", "disable_shuffling", "sortish_sampler")
_SHUFFLES = {"random": SEEDED, "sequential": SEQUENTIAL}


def of_arguments(arguments: Mapping[str, Any], ranks: int, batching: Batching) -> dict[str, Any] | UnknownOrder:
    """Return the fields of a SampleOrder that TrainingArguments decide. `ranks` each take batches of their own."""
    loader, strategy = view(arguments.get("accelerator_config")), arguments.get("train_sampling_strategy") or "random"
    odd = [name for name in _OTHER_SAMPLERS if arguments.get(name)]
    odd += [name for name in ("use_seedable_sampler", "even_batches") if loader.get(name) is False]
    odd += ["dispatch_batches"] if loader.get("dispatch_batches") else []
    odd += [name for name in ("train_dataloader_shuffle", "dataloader_in_order") if arguments.get(name) is False]
    if odd or strategy not in _SHUFFLES:
        return UnknownOrder(f"Trainer's order depends on its {odd[0] if odd else 'train_sampling_strategy'}.")
    seeds = (arguments.get("data_seed"), arguments.get("seed"), DEFAULT_SEED)
    return {
        **registry.DATA_ORDERS["trainer"],
        "shuffle": _SHUFFLES[strategy],
        "seed": next(seed for seed in seeds if type(seed) is int),
        "ranks": ranks,
        "micro_batch_size": max(1, batching.samples // ranks),
        "drop_last": batching.drops_last,
    }


def is_streamed(state: Mapping[str, Any]) -> bool:
    """For data with no length, Trainer sets its number of epochs to the largest integer."""
    return state.get("num_train_epochs") == sys.maxsize


def stock_arguments(order: SampleOrder, ranks: int, batching: Batching) -> dict[str, Any] | None:
    """Return the arguments with which Trainer's own loader goes on in this order, or None if there are none."""
    arguments: dict[str, Any] = {"data_seed": order.seed}
    if order.shuffle == SEQUENTIAL:
        arguments = {"train_sampling_strategy": "sequential"}
    for drops_last in (False, True):
        facts = of_arguments(arguments, ranks, batching._replace(drops_last=drops_last))
        if isinstance(facts, dict) and order.draws_like(resumed(facts, order.first_step, batching.batch_size)):
            return {**arguments, **({"dataloader_drop_last": True} if drops_last else {})}
    return None


def resumed(facts: Mapping[str, Any], global_step: int, batch_size: int) -> SampleOrder:
    """Return the order of a resumed Trainer, which skips data as if all earlier steps had had its own batch size."""
    return SampleOrder(**facts, batch_size=batch_size).after(global_step)
