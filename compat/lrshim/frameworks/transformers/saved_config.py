"""Reads training_args.bin and trainer_state.json into a TrainingConfig, and decides when not to believe them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lrshim.formats.scalars import as_count
from lrshim.formats.torchfile.nodes import view
from lrshim.frameworks.transformers.config import KEYS, optimizer_family
from lrshim.frameworks.transformers.epochs import Batching, Epoch, steps_in_an_epoch
from lrshim.frameworks.transformers.facts import TrainerFacts
from lrshim.frameworks.transformers.file_names import ARGUMENTS, STATE
from lrshim.launch import kinds, lr_keys
from lrshim.run.config import TrainingConfig
from lrshim.run.facts import ABSENT, Fact, fact_if
from lrshim.run.saved_run import SavedRun

_BATCH = ("per_device_train_batch_size", "gradient_accumulation_steps")
#: Launchers with defaults of their own add arguments such as these.
_OF_OTHER_LAUNCHERS = {"cosine_min_lr_ratio", "vit_lr"}
_HANDED = (
    "Trainer was handed an optimizer or a scheduler that its arguments do not build, and the saved learning rate does "
    "not confirm the schedule in those arguments"
)


def read(
    saved: SavedRun, arguments: Mapping[str, Any], state: Mapping[str, Any], engine: Mapping[str, Any]
) -> TrainingConfig:
    """`saved` is what the scheduler's and the optimizer's files hold, and `engine` is DeepSpeed's config."""
    total = as_count(state.get("max_steps")) or None
    own = kinds.read_saved_arguments({**arguments, "max_steps": total} if total else arguments, ARGUMENTS)
    if saved.config.scheduler.is_set:
        own = replace(own, scheduler_args={})
    if unknown := _unknown_keys(saved, arguments):
        # The user's own description of the schedule then outranks the arguments.
        own = replace(_with_assumed_schedule(own), unknown_keys=Fact(unknown, ARGUMENTS))
    length = fact_if(total, STATE)
    from_the_state = TrainingConfig(until=length, scheduler_args={"num_training_steps": length})
    one_step = TrainingConfig(processes=Fact(1, "Trainer, which steps the scheduler as if it had one process"))
    # The batch size comes first, since the one that Trainer tells DeepSpeed allows for no split or shared batches.
    batch = _batch(saved, arguments, state, engine)
    return from_the_state.completed_by(batch, saved.config, own, one_step, _environment(arguments, bool(engine)))


def _batch(
    saved: SavedRun, arguments: Mapping[str, Any], state: Mapping[str, Any], engine: Mapping[str, Any]
) -> TrainingConfig:
    devices = _devices_in_a_batch(arguments, state, engine)
    each, accumulated = (as_count(arguments.get(name)) or 0 for name in _BATCH)
    batching = Batching(each * devices, accumulated, arguments.get("dataloader_drop_last") is True)
    if not batching.batch_size:
        return TrainingConfig()
    # A conversion has set the counters, and they no longer agree with `epoch`.
    steps = None if saved.scheduler.metadata.exported else steps_in_an_epoch(arguments, state)
    epoch = Epoch(batching, steps, may_drop_remainder="warmup_ratio" in arguments) if steps else None
    own = TrainerFacts(
        devices_in_a_batch=Fact(devices, ARGUMENTS), batching=Fact(batching, ARGUMENTS), epoch=fact_if(epoch, ARGUMENTS)
    )
    return TrainingConfig(batch_size=Fact(batching.batch_size, f"{STATE} and {ARGUMENTS}")).with_own(own)


def _unknown_keys(saved: SavedRun, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields that a subclass of TrainingArguments has added and that may shape the schedule."""
    state = saved.scheduler.state
    if saved.config.scheduler.is_set or saved.scheduler.metadata or (state is not None and "lr_lambdas" not in state):
        return {}  # the schedule does not come from the arguments
    return {
        key: value
        for key, value in lr_keys.schedule_keys(arguments).items()
        if key not in KEYS and not (state and lr_keys.is_a_group_peak(key))
    }


def _with_assumed_schedule(config: TrainingConfig) -> TrainingConfig:
    scheduler_args = {name: fact.assumed() for name, fact in config.scheduler_args.items()}
    return replace(config, scheduler=config.scheduler.assumed(), scheduler_args=scheduler_args)


def _environment(arguments: Mapping[str, Any], uses_engine: bool) -> TrainingConfig:
    """Return the processes, the optimizer and the other facts that the next launch is compared with."""
    if not arguments:
        return TrainingConfig()
    optim = arguments.get("optim")
    own = TrainerFacts(
        splits_batches=Fact(_splits_batches(arguments), ARGUMENTS),
        epochs=fact_if(arguments.get("num_train_epochs"), ARGUMENTS),
        lacks_warmup_ratio=Fact("warmup_ratio" not in arguments and "warmup_steps" in arguments, ARGUMENTS),
        is_plain_trainer=Fact(not arguments.keys() & _OF_OTHER_LAUNCHERS, ARGUMENTS),
        uses_engine=Fact(uses_engine, ARGUMENTS),
        engine_is_in_arguments=Fact(uses_engine and bool(arguments.get("deepspeed")), ARGUMENTS),
    )
    optimizer = fact_if(optimizer_family(optim) if isinstance(optim, str) else None, ARGUMENTS)
    return TrainingConfig(ranks=Fact(_ranks(arguments) or 1, ARGUMENTS), optimizer=optimizer).with_own(own)


def _ranks(arguments: Mapping[str, Any]) -> int:
    return as_count(view(arguments.get("distributed_state")).get("num_processes")) or 0


def _splits_batches(arguments: Mapping[str, Any]) -> bool:
    return True in (arguments.get("split_batches"), view(arguments.get("accelerator_config")).get("split_batches"))


def _devices_in_a_batch(arguments: Mapping[str, Any], state: Mapping[str, Any], engine: Mapping[str, Any]) -> int:
    """Return how many per-device batches make one batch.

    Return 0 if the two files disagree. The state keeps the first launch's size, and releases differ in which they use.
    """
    gpus = as_count(arguments.get("_n_gpu")) or 1
    if (as_count(arguments.get(_BATCH[0])) or 0) * gpus != state.get("train_batch_size"):
        return 0
    if _splits_batches(arguments):
        return gpus
    # The ranks of a tensor, context or sequence parallel group all take the same samples.
    shared = view(arguments.get("parallelism_config"))
    tensor = view(engine.get("tensor_parallel")).get("autotp_size") or shared.get("tp_size") or arguments.get("tp_size")
    ranks = _ranks(arguments)
    for size in (tensor, shared.get("cp_size"), shared.get("sp_size")):
        ranks //= as_count(size) or 1
    return gpus * ranks


def doubt_a_handed_scheduler(config: TrainingConfig, saved: SavedRun, arguments: Mapping[str, Any]) -> TrainingConfig:
    """Weaken the schedule in the arguments if Trainer(optimizers=...) may have been handed another scheduler."""
    state = saved.scheduler.state or {}
    bases = state.get("base_lrs")
    if not isinstance(bases, list) or not config.scheduler.is_set or saved.scheduler.metadata:
        return config
    kind = str(config.scheduler.value).rpartition(".")[2]
    has_other_peak = arguments.get("learning_rate") not in bases
    # LambdaLR saves {} for a partial and None for a plain function. Of transformers' own, only the constant is plain.
    has_other_function = state.get("lr_lambdas") == [{} if kind == "constant" else None] * len(bases)
    if not (has_other_peak or has_other_function) and len(bases) == 2:
        return config
    weak = _with_assumed_schedule(config)
    has_own_groups = any(map(lr_keys.is_a_group_peak, lr_keys.schedule_keys(arguments)))
    is_level = kind.startswith("constant") and state.get("_last_lr") == bases
    if has_other_peak or has_other_function or not (has_own_groups or is_level):
        # Schedules agree until they decay, so only a saved learning rate from the decay can confirm this one.
        return replace(
            weak, scheduler=ABSENT, likely_scheduler=weak.scheduler, scheduler_doubt=Fact(_HANDED, ARGUMENTS)
        )
    return weak
