"""What training_args.bin and trainer_state.json say of the launch, and when not to believe them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from lrshim.formats.scalars import as_count
from lrshim.formats.torchfile.nodes import view
from lrshim.run import facts
from lrshim.run.facts import SETTING, Fact, Facts
from lrshim.run.snapshot import Snapshot

STATE, ARGUMENTS = "trainer_state.json", "training_args.bin"
_NOT_DESCRIBED = (
    "The optimizer is not the one that these arguments build. If Trainer was handed a scheduler too, describe it with "
    "--scheduler and --set."
)


def launch_of(
    held: Snapshot, arguments: Mapping[str, Any], state: Mapping[str, Any], engine: Mapping[str, Any]
) -> Facts:
    """`held` is what the scheduler's and the optimizer's files hold, and `engine` is DeepSpeed's config."""
    total = as_count(state.get("max_steps"))
    own = facts.of_launch({**arguments, **({"max_steps": total} if total else {})}, ARGUMENTS)
    own = facts.without_settings(own) if "scheduler" in held.launch else own
    length = dict.fromkeys(("until", "settings.num_training_steps"), Fact(total, STATE)) if total else {}
    batch_size = _batch_size(arguments, state, engine)
    batch = {"batch_size": Fact(batch_size, f"{STATE} and {ARGUMENTS}")} if batch_size else {}
    # Trainer tells DeepSpeed a batch size that allows for neither split batches nor shared ones.
    return facts.joined(length, batch, held.launch, own, {"processes": Fact(1, "Trainer, which ticks once an update")})


def _batch_size(arguments: Mapping[str, Any], state: Mapping[str, Any], engine: Mapping[str, Any]) -> int | None:
    """None if the two files disagree: the state keeps the first launch's, and versions differ in which they use."""
    names = ("per_device_train_batch_size", "gradient_accumulation_steps", "_n_gpu")
    each, accumulated, gpus = (as_count(arguments.get(name)) or 0 for name in names)
    each *= max(1, gpus)
    if each != state.get("train_batch_size"):
        return None
    if True in (arguments.get("split_batches"), view(arguments.get("accelerator_config")).get("split_batches")):
        return each * accumulated
    # The ranks of a tensor, context or sequence parallel group all take the same samples.
    shared = view(arguments.get("parallelism_config"))
    tensor = view(engine.get("tensor_parallel")).get("autotp_size") or shared.get("tp_size") or arguments.get("tp_size")
    ranks = as_count(view(arguments.get("distributed_state")).get("num_processes")) or 0
    for size in (tensor, shared.get("cp_size"), shared.get("sp_size")):
        ranks //= as_count(size) or 1
    return each * accumulated * ranks


def doubted(launch: Facts, held: Snapshot, arguments: Mapping[str, Any]) -> tuple[Facts, tuple[str, ...]]:
    """Trainer(optimizers=...) can be handed a scheduler that the arguments know nothing of."""
    bases = (held.slot.state or {}).get("base_lrs")
    if not isinstance(bases, list) or "scheduler" not in launch or held.slot.stamp:
        return launch, ()
    other_peak = arguments.get("learning_rate") not in bases
    if not other_peak and len(bases) == 2:
        return launch, ()
    weak = {name: f._replace(assumed=name == "scheduler" or name.startswith(SETTING)) for name, f in launch.items()}
    if other_peak:
        weak["suggested"] = weak.pop("scheduler")
    return facts.joined(weak), (_NOT_DESCRIBED,)
