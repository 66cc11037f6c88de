"""What a Trainer checkpoint shows of its launch, beyond the facts that every framework has."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lrshim.frameworks.transformers.epochs import Batching, Epoch
from lrshim.run.facts import ABSENT, Fact, Facts


@dataclass(frozen=True, eq=False, repr=False)
class TrainerFacts(Facts):
    #: The GPUs over which one process spread its batch, and the number of per-device batches in one batch.
    devices: Fact[int] = ABSENT
    devices_in_a_batch: Fact[int] = ABSENT
    splits_batches: Fact[bool] = ABSENT
    batching: Fact[Batching] = ABSENT
    #: The length of an epoch, if the counters show it, and num_train_epochs.
    epoch: Fact[Epoch] = ABSENT
    epochs: Fact[float] = ABSENT
    #: True if the release that saved the checkpoint has no warmup_ratio.
    lacks_warmup_ratio: Fact[bool] = ABSENT
    #: False if a launcher with defaults of its own built the arguments.
    is_plain_trainer: Fact[bool] = ABSENT
    #: Whether the run used DeepSpeed, and whether Trainer's own `deepspeed` argument turned that on.
    uses_engine: Fact[bool] = ABSENT
    engine_is_in_arguments: Fact[bool] = ABSENT
    #: The settings of a LoRA adapter, by their names in adapter_config.json.
    adapter: Mapping[str, Fact[Any]] = field(default_factory=dict)
