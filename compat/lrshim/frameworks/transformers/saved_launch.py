"""What training_args.bin and trainer_state.json say of the launch, and when not to believe them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from lrshim.formats.scalars import as_count
from lrshim.formats.torchfile.nodes import view
from lrshim.frameworks.transformers.epochs import Batching, Epoch, updates_in_one
from lrshim.frameworks.transformers.launch_reader import KEYS, optimizer_family
from lrshim.run import facts, rate_keys
from lrshim.run.facts import SETTING, Fact, Facts
from lrshim.run.snapshot import Snapshot

STATE, ARGUMENTS = "trainer_state.json", "training_args.bin"
_BATCH = ("per_device_train_batch_size", "gradient_accumulation_steps")
#: Launchers with defaults of their own add arguments such as these.
_OF_OTHER_LAUNCHERS = {"cosine_min_lr_ratio", "vit_lr"}
_HANDED = (
    "Trainer was handed an optimizer or a scheduler that its arguments do not build, and the saved learning rate does "
    "not confirm the schedule in those arguments"
)


def launch_of(
    held: Snapshot, arguments: Mapping[str, Any], state: Mapping[str, Any], engine: Mapping[str, Any]
) -> Facts:
    """`held` is what the scheduler's and the optimizer's files hold, and `engine` is DeepSpeed's config."""
    total = as_count(state.get("max_steps"))
    own = facts.of_launch({**arguments, **({"max_steps": total} if total else {})}, ARGUMENTS)
    own = facts.without_settings(own) if "scheduler" in held.launch else own
    length = dict.fromkeys(("until", "settings.num_training_steps"), Fact(total, STATE)) if total else {}
    share = _batch_share(arguments, state, engine)
    each, accumulated = (as_count(arguments.get(name)) or 0 for name in _BATCH)
    batch_size = each * share * accumulated
    batch = {"batch_size": Fact(batch_size, f"{STATE} and {ARGUMENTS}")} if batch_size else {}
    # Trainer tells DeepSpeed a batch size that allows for neither split batches nor shared ones.
    ticks = {"processes": Fact(1, "Trainer, which ticks once an update")}
    setting = _setting(arguments, bool(engine)) if arguments else {}
    if batch_size:
        batching = Batching(each * share, accumulated, arguments.get("dataloader_drop_last") is True)
        # An export has set the counters, and they no longer agree with `epoch`.
        updates = None if "exported" in held.slot.stamp.get("facts", {}) else updates_in_one(arguments, state)
        epoch = updates and Epoch(batching, updates, may_drop_remainder="warmup_ratio" in arguments)
        setting |= {"batch_share": share, "batching": batching, "epoch": epoch}
    if unknown := _unknown_keys(held, arguments):
        # The user's own description of the schedule then outranks the arguments.
        own, setting = _weakened(own), {**setting, "unknown_keys": unknown}
    return facts.joined(length, batch, held.launch, own, ticks, {k: Fact(v, ARGUMENTS) for k, v in setting.items()})


def _unknown_keys(held: Snapshot, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields that a subclass of TrainingArguments has added and that may shape the schedule."""
    state = held.slot.state
    if "scheduler" in held.launch or held.slot.stamp or (state is not None and "lr_lambdas" not in state):
        return {}  # the schedule does not come from the arguments
    return {
        key: value
        for key, value in rate_keys.schedule_keys(arguments).items()
        if key not in KEYS and not (state and rate_keys.is_a_group_peak(key))
    }


def _weakened(launch: Facts) -> dict[str, Fact]:
    return {
        name: fact._replace(assumed=True) if name == "scheduler" or name.startswith(SETTING) else fact
        for name, fact in launch.items()
    }


def _setting(arguments: Mapping[str, Any], on_engine: bool) -> dict[str, Any]:
    """What the next launch is compared with."""
    optim = arguments.get("optim")
    return {
        "ranks": _ranks(arguments) or 1,
        "splits_batches": _splits_batches(arguments),
        "epochs": arguments.get("num_train_epochs"),
        "lacks_warmup_ratio": "warmup_ratio" not in arguments and "warmup_steps" in arguments,
        "by_plain_trainer": not arguments.keys() & _OF_OTHER_LAUNCHERS,
        "engine": on_engine,
        "bf16": arguments.get("bf16"),
        "clipping": None if on_engine or "max_grad_norm" not in arguments else arguments["max_grad_norm"] or 0.0,
        "engine_in_arguments": on_engine and bool(arguments.get("deepspeed")),
        **({"optim": optimizer_family(optim)} if isinstance(optim, str) else {}),
    }


def _ranks(arguments: Mapping[str, Any]) -> int:
    return as_count(view(arguments.get("distributed_state")).get("num_processes")) or 0


def _splits_batches(arguments: Mapping[str, Any]) -> bool:
    return True in (arguments.get("split_batches"), view(arguments.get("accelerator_config")).get("split_batches"))


def _batch_share(arguments: Mapping[str, Any], state: Mapping[str, Any], engine: Mapping[str, Any]) -> int:
    """How many devices' batches make one.

    0 if the two files disagree: the state keeps the first launch's size, and versions differ in which they use.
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


def doubted(launch: Facts, held: Snapshot, arguments: Mapping[str, Any]) -> tuple[Facts, tuple[str, ...]]:
    """Trainer(optimizers=...) can be handed a scheduler that the arguments know nothing of."""
    state = held.slot.state or {}
    bases = state.get("base_lrs")
    if not isinstance(bases, list) or "scheduler" not in launch or held.slot.stamp:
        return launch, ()
    kind = str(launch["scheduler"].value).rpartition(".")[2]
    other_peak = arguments.get("learning_rate") not in bases
    # LambdaLR saves {} for a partial and None for a plain function. Of transformers' own, only the constant is plain.
    other_function = state.get("lr_lambdas") == [{} if kind == "constant" else None] * len(bases)
    if not (other_peak or other_function) and len(bases) == 2:
        return launch, ()
    weak = _weakened(launch)
    has_own_groups = any(map(rate_keys.is_a_group_peak, rate_keys.schedule_keys(arguments)))
    is_level = kind.startswith("constant") and state.get("_last_lr") == bases
    if other_peak or other_function or not (has_own_groups or is_level):
        # Schedules agree until they decay, so only a saved learning rate from the decay can confirm this one.
        weak["suggested"] = weak.pop("scheduler")
        weak["scheduler_doubt"] = Fact(_HANDED, ARGUMENTS)
    return facts.joined(weak), ()
