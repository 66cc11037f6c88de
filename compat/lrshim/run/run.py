"""A run whose settings are all resolved. This is what a writer is given."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from lrshim.formats.tensors import Tensor
from lrshim.formats.weights import NO_WEIGHTS, Weights
from lrshim.models.layout import DeclaredModel
from lrshim.optimizer.naming import Model
from lrshim.optimizer.state import OptimizerState
from lrshim.run.config import TrainingConfig
from lrshim.run.facts import known_values
from lrshim.run.sample_order import SampleOrder, UnknownOrder
from lrshim.schedule.state import State
from lrshim.schedule.values import FrozenMap

_NO_ORDER = UnknownOrder("")


class RunSettings(NamedTuple):
    """The settings outside the schedule that decide what a run computes. None means that one is not recorded."""

    #: The samples in one optimizer step, over all processes.
    batch_size: int | None = None
    #: The samples in one forward pass of one process.
    micro_batch_size: int | None = None
    #: The norm that gradients are clipped to, which is 0 for no clipping.
    clipping: float | None = None
    #: "fp32", "bf16" or "fp16".
    precision: str | None = None
    #: The optimizer steps between two saves, log lines or evaluations, by the names in INTERVALS.
    intervals: Mapping[str, int] = FrozenMap()
    #: The training loop whose data loader the run uses, and the settings that decide that loader's order.
    loop: str = ""
    data_order: Mapping[str, Any] = FrozenMap()
    #: What that loop saves besides its counters, such as the best metric so far.
    loop_state: Mapping[str, Any] = FrozenMap()
    #: True for the source's own run, whose earlier checkpoints the next launch must not overwrite.
    is_the_source_run: bool = False
    #: The number of processes of the next launch, if the user has given it.
    processes: int | None = None
    #: True if a step's loss is the mean over all of its tokens, and not the mean of its micro-batches' means.
    averages_over_tokens: bool = False
    #: The expert parallelism of the next launch, and the attribute in which a wrapper has the model, likewise.
    expert_parallel: int | None = None
    attribute: str | None = None

    @classmethod
    def from_config(cls, config: TrainingConfig) -> RunSettings:
        return cls(
            config.batch_size.value,
            config.micro_batch_size.value,
            config.clipping.value,
            config.precision.value,
            {kind: steps for kind, steps in known_values(config.intervals).items() if steps},
            data_order=known_values(config.data_order),
        )


@dataclass(frozen=True)
class Run:
    """Each stage of a conversion returns a new Run. The tensors are references to bytes that stay on the disk."""

    schedule: State
    settings: RunSettings
    #: The optimizer's own step count. None if that is not known.
    optimizer_step: int | None = None
    #: The first optimizer is the one that the schedule drives. There are none if only the schedule moves.
    optimizers: tuple[OptimizerState, ...] = ()
    weights: Weights = NO_WEIGHTS
    #: The master weights of each weight that is only a rounding of them, by the weight's name.
    master_weights: Mapping[str, Tensor] = FrozenMap()
    #: The source's values of buffers, such as a running mean, that have other values in `weights`.
    buffers: Mapping[str, Tensor] = FrozenMap()
    #: What shows the model's parameters and their order, the best evidence first. It can be iterated repeatedly.
    models: Iterable[Model] = ()
    #: How the run draws its samples from here on.
    sample_order: SampleOrder | UnknownOrder = _NO_ORDER
    #: The target's model, if the source's was translated to it.
    model: DeclaredModel | None = None
    #: For a new checkpoint: the files that go beside the weights, by name. Each is a file to copy or a new text.
    model_files: Mapping[str, Path | str] = FrozenMap()
    #: For a new checkpoint: the codes of the differences that the user accepts with --ignore.
    accepted: Collection[str] = ()

    @property
    def optimizer(self) -> OptimizerState:
        """The optimizer that the schedule drives."""
        return self.optimizers[0]

    def with_optimizer(self, optimizer: OptimizerState) -> Run:
        return replace(self, optimizers=(optimizer, *self.optimizers[1:]), optimizer_step=optimizer.step)
