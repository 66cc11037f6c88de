"""The combinations of flags with which Megatron stops before it has built a scheduler."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from lrshim.errors import MissingFactError, SettingsError
from lrshim.frameworks.megatron import history
from lrshim.frameworks.megatron.lengths import Launch

_EXCLUSIVE = (
    ("train_iters", "train_samples"),
    ("train_iters", "lr_decay_samples"),
    ("train_iters", "lr_warmup_samples"),
    ("train_samples", "lr_decay_iters"),
    ("train_samples", "lr_warmup_iters"),
    ("train_samples", "max_steps"),
    ("lr_warmup_fraction", "lr_warmup_iters"),
    ("lr_warmup_fraction", "lr_warmup_samples"),
    ("override_opt_param_scheduler", "use_checkpoint_opt_param_scheduler"),
    ("step_batch_size_schedule", "global_batch_size"),
    ("step_batch_size_schedule", "decrease_batch_size_if_needed"),
)


def refusal(launch: Launch) -> str | None:
    """Return why Megatron refuses this launch, or None if it starts or if that is not certain."""
    if launch.sectioned:
        return None
    for check in (_unknown_flags, _exclusive_flags, _schedule, _weight_decay, _batch):
        with suppress(MissingFactError):
            if cause := next(check(launch), None):
                return cause
    return None


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _is_set(launch: Launch, name: str) -> bool:
    return launch.args.is_literal(name) and launch.flag(name)


def _unknown_flags(launch: Launch) -> Iterator[str]:
    for name, first in history.FIRST_WITH.items():
        if launch.release < first and launch.args.is_literal(name):
            yield f"{_flag(name)} came with {first}"


def _exclusive_flags(launch: Launch) -> Iterator[str]:
    pairs = list(_EXCLUSIVE)
    if launch.release < history.STEPS_THE_BATCH:
        pairs.append(("train_iters", "rampup_batch_size"))
    if launch.release >= history.WALKS_THE_SCHEDULE:
        pairs.append(("step_batch_size_schedule", "train_samples"))
    for one, other in pairs:
        if _is_set(launch, one) and _is_set(launch, other):
            yield f"{_flag(one)} cannot be given with {_flag(other)}"


def _schedule(launch: Launch) -> Iterator[str]:
    if 0 < (launch.count("max_steps") or 0) < (launch.count("train_iters") or 0):
        yield "--max-steps is less than --train-iters"
    if launch.get("lr_decay_style") == "WSD" and launch.total() and launch.wsd_decay() is None:
        yield f"WSD needs --lr-wsd-decay-{'samples' if launch.by_samples else 'iters'}"


def _weight_decay(launch: Launch) -> Iterator[str]:
    edges = [launch.number(f"{edge}_weight_decay") for edge in ("start", "end")]
    if launch.get("weight_decay_incr_style", "constant") != "constant":
        if None in edges:
            yield "A moving weight decay needs --start-weight-decay and --end-weight-decay"
        return
    allowed = [None, launch.number("weight_decay", 0.01)] if launch.release >= history.WALKS_THE_SCHEDULE else [None]
    if any(edge not in allowed for edge in edges):
        yield "--start-weight-decay and --end-weight-decay need a --weight-decay-incr-style that moves"


def _batch(launch: Launch) -> Iterator[str]:
    try:
        clock = launch.ramp()
    except SettingsError as error:
        yield str(error).rstrip(".")
        return
    if clock and (rampup := clock.ramp_flags.get("--rampup-batch-size")) and rampup[0] == launch.stated_batch():
        yield "--rampup-batch-size starts at the full batch"
    if launch.batch_size() is not None and launch.batch_size() % launch.need("micro_batch_size"):
        yield f"The batch of {launch.batch_size()} is no multiple of --micro-batch-size"
