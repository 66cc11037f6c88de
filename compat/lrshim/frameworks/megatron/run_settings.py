"""Megatron's settings outside the schedule: as its saved arguments have them, and how a launch differs from them."""

from __future__ import annotations

from functools import partial
from typing import Any

from lrshim.frameworks.megatron.lengths import Launch
from lrshim.run import saving, training
from lrshim.run.arguments import Recipes
from lrshim.run.training import CHANGE, SAVED
from lrshim.scheduler.launcher import Finding

DEFAULT_SEED = 1234
_SAVES = saving.Saves(r"iter_(\d{7,18})", (".metadata", "mp_rank_*/*.pt"))
_PRECISIONS = {"bf16": "--bf16", "fp16": "--fp16"}
_RANDOM_STATE = "random-state-skipped"


def recipes(launch: Launch) -> Recipes:
    return _changes(launch) if launch.args.saved else _saved(launch)


def _saved(launch: Launch) -> Recipes:
    found: Recipes = {
        "micro_batch_size": partial(launch.count, "micro_batch_size"),
        "clipping": partial(launch.number, "clip_grad"),
        "precision": lambda: _precision(launch) if launch.has(*_PRECISIONS) else None,
        "data.seed": partial(launch.count, "seed"),
        "data.seq_length": partial(launch.count, "seq_length"),
        "was_launched_without_rng": lambda: launch.flag("no_load_rng") and not launch.flag("no_save_rng"),
        **{f"{kind}_interval": partial(launch.count, f"{kind}_interval") for kind in training.INTERVALS},
    }
    return {SAVED + name: recipe for name, recipe in found.items()}


def _precision(launch: Launch) -> str:
    return next((name for name in _PRECISIONS if launch.flag(name)), "fp32")


def _changes(launch: Launch) -> Recipes:
    """Bridge's recipes have defaults of their own, so only what such a config states is compared."""
    args, has_defaults = launch.args, not launch.sectioned

    def clipping() -> Finding | None:
        return training.clipping_change(args, "--clip-grad", launch.number("clip_grad"), 1.0 if has_defaults else None)

    def precision() -> Finding | None:
        is_known = has_defaults or launch.flag(*_PRECISIONS)
        return training.precision_change(args, _precision(launch) if is_known else None, _PRECISIONS)

    def data(name: str, flag: str, default: int | None) -> Finding | None:
        is_compared = training.saved(args, f"data.{name}") is not None
        return training.data_change(args, name, flag, launch.count(name, default)) if is_compared else None

    found: Recipes = {
        "batch": lambda: (
            None if launch.ramp() else training.batch_change(args, launch.batch_size(), "--global-batch-size")
        ),
        "clipping": clipping,
        "precision": precision,
        "seed": partial(data, "seed", "--seed", DEFAULT_SEED if has_defaults else None),
        "seq_length": partial(data, "seq_length", "--seq-length", None),
        "saves": partial(saving.losses, args, launch.path("save"), _SAVES),
        "loading": partial(_loading, launch),
        "random_state": partial(_random_state, launch),
    }
    return {CHANGE + name: recipe for name, recipe in found.items()}


def _skips_rng(launch: Launch) -> bool:
    return launch.flag("no_load_rng") or (launch.has("load_rng") and not launch.flag("load_rng"))


def _loading(launch: Launch) -> Finding | None:
    """What a moved optimizer needs. `requirements` has written it into the record."""
    needed: dict[str, Any] = {
        name: training.saved(launch.args, name) for name in ("moved", "vocabulary", "expert_parallel")
    }
    if not needed["moved"]:
        return None
    lacking = []
    if not launch.flag("use_distributed_optimizer") and not launch.sectioned:
        lacking.append("--use-distributed-optimizer")
    if needed["expert_parallel"] and launch.count("expert_model_parallel_size", 1) != needed["expert_parallel"]:
        lacking.append(f"--expert-model-parallel-size {needed['expert_parallel']}")
    if launch.args.is_on("use_precision_aware_optimizer"):
        cause = "The moved optimizer has float32 state, which the precision-aware optimizer does not load."
        return Finding("load-fails", cause, "Take --use-precision-aware-optimizer out.")
    if lacking:
        cause = f"The moved optimizer does not load without {' '.join(lacking)}."
        return Finding("load-fails", cause, f"Launch with {' '.join(lacking)}.")
    rows = launch.count("padded_vocab_size") if needed["vocabulary"] and not launch.sectioned else needed["vocabulary"]
    if rows != needed["vocabulary"]:
        cause = f"The embedding has {needed['vocabulary']} rows. Megatron pads it anew, and added rows change the loss."
        return Finding("model-changed", cause, f"Launch with --padded-vocab-size {needed['vocabulary']}.")
    return None


def _random_state(launch: Launch) -> Finding | None:
    is_left_over = training.saved(launch.args, "was_launched_without_rng") and not training.saved(launch.args, "moved")
    if not (is_left_over and _skips_rng(launch)):
        return None
    cause = "The launch still has --no-load-rng, though the run has saved its random state since. Dropout would repeat."
    return Finding(_RANDOM_STATE, cause, f"Take --no-load-rng out. If it is meant, give --ignore {_RANDOM_STATE}.")
