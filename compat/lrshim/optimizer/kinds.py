"""Tells Adam from the optimizers whose state looks like its."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from lrshim.errors import CheckpointError

FIRST, SECOND = "exp_avg", "exp_avg_sq"
ADAM, ADAMW, EITHER = "Adam", "AdamW", "Adam or AdamW"
ADAMS = (ADAM, ADAMW, EITHER)
#: A key that only another optimizer has, in a parameter's state or in a group.
_BY_STATE = {
    "max_exp_avg_sq": "AMSGrad",
    "mu_product": "NAdam",
    "exp_inf": "Adamax",
    **dict.fromkeys(("exp_avg_sq_row", "row_var", "RMS"), "Adafactor"),
    **dict.fromkeys(("state1", "qmap1"), "an 8-bit or paged Adam"),
    "projector": "GaLore",
    "exp_avg_slow": "AdEMAMix",
    "z": "a schedule-free optimizer",
}
_BY_GROUP = {
    **dict.fromkeys(("ns_steps", "use_muon", "num_ns_steps"), "Muon"),
    **dict.fromkeys(("max_coeff", "trust_clip", "use_nvlamb"), "LAMB"),
    **dict.fromkeys(("relative_step", "beta2_decay"), "Adafactor"),
    "momentum_decay": "NAdam",
    "centered": "RMSprop",
    "rho": "Adadelta",
    "lr_decay": "Adagrad",
    "dampening": "SGD",
}


class Holding(NamedTuple):
    """What a saved optimizer shows at a glance."""

    kind: str
    #: Its own keys, and those of a parameter's state.
    keys: frozenset[Any]
    state_keys: frozenset[Any]


class IncompleteError(CheckpointError):
    """A part of the state is missing, damaged or of another run. `check` reports this as a finding."""


@contextmanager
def as_incomplete() -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        raise IncompleteError(str(error)) from None


def kind_of(state_keys: Collection[Any], group: Mapping[str, Any]) -> str:
    """By a parameter's state, which may be empty, and its group."""
    marks = [
        *(_BY_STATE[key] for key in _BY_STATE if key in state_keys),
        *(_BY_GROUP[k] for k in _BY_GROUP if k in group),
    ]
    if marks:
        return marks[0]
    if group.get("amsgrad") is True:
        return "AMSGrad"
    if "betas" not in group:
        return "an optimizer with no betas"
    if "eps" not in group and SECOND not in state_keys:
        return "Lion"
    if "foreach" in group and "amsgrad" not in group:
        return "RAdam or Adamax"
    if group.get("maximize") is True or False in (group.get("bias_correction"), group.get("correct_bias")):
        return "an Adam that maximises, or has no bias correction"
    return {True: ADAMW, False: ADAM}.get(group.get("decoupled_weight_decay"), EITHER)  # type: ignore[arg-type]


def require_adam(state_keys: Collection[Any], group: Mapping[str, Any], label: str) -> None:
    if (kind := kind_of(state_keys, group)) not in ADAMS:
        raise not_adam(kind, label)


def not_adam(kind: str, label: object) -> CheckpointError:
    return CheckpointError(
        f"{label}: Its optimizer is {kind}, and lrshim moves only the state of Adam and AdamW. Without --optimizer, "
        "it moves the schedule alone."
    )
