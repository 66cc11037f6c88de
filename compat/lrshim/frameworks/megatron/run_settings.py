"""Megatron's settings outside the schedule: as its saved arguments have them, and how a launch differs from them."""

from __future__ import annotations

from lrshim.errors import Problem
from lrshim.frameworks.megatron import model_flags
from lrshim.frameworks.megatron.facts import MegatronFacts
from lrshim.frameworks.megatron.lengths import Launch
from lrshim.launch import changes, saving
from lrshim.run.config import INTERVALS, TrainingConfig
from lrshim.run.facts import ABSENT, Fact
from lrshim.run.launch_record import Requirements

DEFAULT_SEED = 1234
_SAVES = saving.Saves(r"iter_(\d{7,18})", (".metadata", "mp_rank_*/*.pt"))
_PRECISIONS = {"bf16": "--bf16", "fp16": "--fp16"}
_RANDOM_STATE = "random-state-skipped"


def read_saved(launch: Launch) -> TrainingConfig:
    fact = launch.args.fact
    without_rng = fact(lambda: launch.flag("no_load_rng") and not launch.flag("no_save_rng"))
    return TrainingConfig(
        micro_batch_size=fact(launch.count, "micro_batch_size"),
        clipping=fact(launch.number, "clip_grad"),
        precision=fact(_precision, launch) if launch.has(*_PRECISIONS) else ABSENT,
        data_order={name: fact(launch.count, name) for name in ("seed", "seq_length")},
        intervals={kind: fact(launch.count, f"{kind}_interval") for kind in INTERVALS},
    ).with_own(MegatronFacts(was_launched_without_rng=without_rng))


def _precision(launch: Launch) -> str:
    return next((name for name in _PRECISIONS if launch.flag(name)), "fp32")


def find_changes(launch: Launch) -> dict[str, Fact[Problem]]:
    """Compare a launch with its checkpoint. Bridge's recipes have their own defaults, so only stated values count."""
    args, has_defaults = launch.args, not launch.sectioned

    def clipping() -> Problem | None:
        return changes.clipping_change(args, "--clip-grad", launch.number("clip_grad"), 1.0 if has_defaults else None)

    def precision() -> Problem | None:
        is_known = has_defaults or launch.flag(*_PRECISIONS)
        return changes.precision_change(args, _precision(launch) if is_known else None, _PRECISIONS)

    def data(name: str, flag: str, default: int | None) -> Problem | None:
        is_compared = changes.saved_data_order(args, name) is not None
        return changes.data_change(args, name, flag, launch.count(name, default)) if is_compared else None

    def batch() -> Problem | None:
        return None if launch.ramp() else changes.batch_change(args, launch.batch_size(), "--global-batch-size")

    return {
        "batch": args.fact(batch),
        "clipping": args.fact(clipping),
        "precision": args.fact(precision),
        "seed": args.fact(data, "seed", "--seed", DEFAULT_SEED if has_defaults else None),
        "seq_length": args.fact(data, "seq_length", "--seq-length", None),
        "saves": args.fact(saving.lost_checkpoints, args, launch.path("save"), _SAVES),
        "loading": args.fact(_loading, launch),
        "random_state": args.fact(_random_state, launch),
    }


def _skips_rng(launch: Launch) -> bool:
    return launch.flag("no_load_rng") or (launch.has("load_rng") and not launch.flag("load_rng"))


def _loading(launch: Launch) -> Problem | None:
    """Return a finding if the launch lacks a flag that the moved optimizer state needs in order to load."""
    needed = changes.required(launch.args)
    if not needed.moved:
        return None
    lacking = []
    if needed.optimizer and launch.flag("use_distributed_optimizer"):
        cause = f"The moved state of {needed.optimizer} does not load into the distributed optimizer."
        return Problem("load-fails", cause, "Take --use-distributed-optimizer out.")
    if not (needed.optimizer or launch.flag("use_distributed_optimizer") or launch.sectioned):
        lacking.append("--use-distributed-optimizer")
    ranks = launch.count("tensor_model_parallel_size", 1)
    if needed.expert_parallel and (launch.count("expert_model_parallel_size", 1) > 1) != (needed.expert_parallel > 1):
        lacking.append(f"--expert-model-parallel-size {needed.expert_parallel}")
    if needed.expert_parallel == 1 and launch.count("expert_tensor_parallel_size", ranks) != ranks:
        lacking.append(f"--expert-tensor-parallel-size {ranks}")
    if launch.args.is_on("use_precision_aware_optimizer"):
        cause = "The moved optimizer has float32 state, which the precision-aware optimizer does not load."
        return Problem("load-fails", cause, "Take --use-precision-aware-optimizer out.")
    if lacking:
        cause = f"The moved optimizer does not load without {' '.join(lacking)}."
        return Problem("load-fails", cause, f"Launch with {' '.join(lacking)}.")
    return _model_change(launch, needed, ranks)


def _model_change(launch: Launch, needed: Requirements, ranks: int) -> Problem | None:
    """`ranks` is the launch's tensor parallelism."""
    rows = launch.count("padded_vocab_size") if needed.vocabulary and not launch.sectioned else needed.vocabulary
    if rows != needed.vocabulary:
        cause = f"The embedding has {needed.vocabulary} rows. Megatron pads it anew, and added rows change the loss."
        return Problem("model-changed", cause, f"Launch with --padded-vocab-size {needed.vocabulary}.")
    if rows and rows % ranks:
        cause = (
            f"The embedding has {rows} rows, which {ranks} tensor-parallel ranks cannot share. Megatron would need "
            "rows of padding, and those take part in the softmax and change the loss."
        )
        return Problem("model-changed", cause, f"Launch with a --tensor-model-parallel-size that divides {rows}.")
    return None if launch.sectioned else model_flags.find_change(launch, needed.model)


def _random_state(launch: Launch) -> Problem | None:
    had_the_flag = launch.args.saved.own(MegatronFacts).was_launched_without_rng.value
    is_left_over = had_the_flag and not changes.required(launch.args).moved
    if not (is_left_over and _skips_rng(launch)):
        return None
    cause = "The launch still has --no-load-rng, though the run has saved its random state since. Dropout would repeat."
    return Problem(_RANDOM_STATE, cause, f"Take --no-load-rng out. If it is meant, give --ignore {_RANDOM_STATE}.")
