"""Declares the optimizers whose state can be moved, and recognises an optimizer by the keys of its saved state."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from lrshim.errors import CheckpointError
from lrshim.formats.torchfile.nodes import Global, Opaque, view

EXP_AVG, EXP_AVG_SQ, STEP = "exp_avg", "exp_avg_sq", "step"


class OptimizerKind(NamedTuple):
    """Declares an optimizer whose state can be moved. Code that only rearranges state needs to know nothing else."""

    name: str
    #: The tensors that the optimizer keeps for each parameter, by its own names. Each has the parameter's shape.
    slots: tuple[str, ...]
    #: The slots that average squared gradients. They are never negative, and are zero until the first step.
    second_moments: tuple[str, ...] = ()


#: Adam and AdamW, which keep the same state.
ADAM_KIND = OptimizerKind("Adam", (EXP_AVG, EXP_AVG_SQ), second_moments=(EXP_AVG_SQ,))

#: Where Transformer Engine's FusedAdam keeps a parameter's master weights.
MASTER = "master_param"
#: What `kind_of` calls the optimizers that keep Adam's state.
ADAM, ADAMW, EITHER = "Adam", "AdamW", "Adam or AdamW"
ADAMS = (ADAM, ADAMW, EITHER)
QUANTISED = "an Adam with quantised moments"
#: bitsandbytes nests its slots under this key.
_NESTED = "__bnb_optimizer_quant_state__"
#: The tensor subclasses in which torchao keeps its moments.
_QUANTISED_CLASSES = ("OptimState8bit", "OptimState4bit", "OptimStateFp8")
#: Optimizers other than Adam, by a slot that only they keep.
_BY_STATE = {
    "max_exp_avg_sq": "AMSGrad",
    "mu_product": "NAdam",
    "exp_inf": "Adamax",
    **dict.fromkeys(("exp_avg_sq_row", "row_var", "RMS"), "Adafactor"),
    "state2": "an 8-bit or paged Adam of bitsandbytes",
    "state1": "an 8-bit or paged optimizer of bitsandbytes",
    **dict.fromkeys(_QUANTISED_CLASSES, f"{QUANTISED}, of torchao"),
    "hessian": "Sophia",
    "exp_avg_var": "AdaBelief",
    "exp_avg_diff": "Adan",
    "trust_ratio": "LAMB",
    "projector": "GaLore",
    "exp_avg_slow": "AdEMAMix",
    "z": "a schedule-free optimizer",
}
#: Optimizers other than Adam, by a key that only their groups have.
_BY_GROUP = {
    **dict.fromkeys(("ns_steps", "use_muon", "num_ns_steps"), "Muon"),
    **dict.fromkeys(("max_coeff", "trust_clip", "use_nvlamb"), "LAMB"),
    **dict.fromkeys(("relative_step", "beta2_decay"), "Adafactor"),
    "momentum_decay": "NAdam",
    "precondition_frequency": "SOAP or Shampoo",
    "d_coef": "Prodigy",
    "centered": "RMSprop",
    "rho": "Adadelta",
    "lr_decay": "Adagrad",
    "dampening": "SGD",
}


class OptimizerSummary(NamedTuple):
    """A summary of a saved optimizer, which is made without reading any tensor."""

    #: The optimizer's name, as `kind_of` gives it.
    kind: str
    #: The keys at the top of the optimizer's state dict.
    keys: frozenset[Any]
    #: The keys in its parameters' state, such as "exp_avg".
    state_keys: frozenset[Any]
    #: True if the state dict has `param_groups` before `state`, which torch's own never has.
    has_groups_first: bool = False


class IncompleteError(CheckpointError):
    """A part of the state is missing, damaged or of another run. `check` reports this as a finding."""


@contextmanager
def as_incomplete() -> Iterator[None]:
    """Turn each CheckpointError that is raised inside into an IncompleteError."""
    try:
        yield
    except CheckpointError as error:
        incomplete = IncompleteError(error.cause, error.fix)
        incomplete.inputs = error.inputs
        raise incomplete from None


def slots_of(entries: Iterable[Any]) -> frozenset[Any]:
    """Return the keys in all entries of a saved `state`, and the class of any quantised moment.

    One entry is not enough: low-bit optimizers keep small parameters in plain tensors, and Muon shares its state with
    an Adam.
    """
    slots: set[Any] = set()
    for entry in map(view, entries):
        slots.update(entry, view(entry.get(_NESTED)))
        if (name := class_name_of(entry.get(EXP_AVG))) in _QUANTISED_CLASSES:
            slots.add(name)
    return frozenset(slots)


def class_name_of(node: Any) -> str:
    """Return the name of the class that a pickled value would have."""
    match node:
        case Opaque(name="_rebuild_from_type_v2", args=(_, Global(name=name), *_)):
            return name
    return node.name if isinstance(node, Opaque) else type(node).__name__


def kind_of(state_keys: Collection[Any], group: Mapping[str, Any]) -> str:
    """Return an optimizer's name, from the slots in its state (there may be none) and one of its groups."""
    if name := _recognise_by_key(state_keys, group):
        return name
    if group.get("amsgrad") is True:
        return "AMSGrad"
    if "betas" not in group:
        return "an optimizer with no betas"
    if "eps" not in group and EXP_AVG_SQ not in state_keys:
        return "Lion"
    if "foreach" in group and "amsgrad" not in group:
        return "RAdam or Adamax"
    # A damaged Adam can lack a moment too. But such an Adam has no other slot, and its groups have Adam's options.
    slots = set(map(str, state_keys)) - {STEP}
    is_like_adam = slots <= {EXP_AVG, EXP_AVG_SQ, MASTER} and group.keys() & {"amsgrad", "bias_correction"}
    if slots and not slots >= {EXP_AVG, EXP_AVG_SQ} and not is_like_adam:
        return f"an optimizer that keeps {', '.join(sorted(slots)):.80}"
    if group.get("maximize") is True or False in (group.get("bias_correction"), group.get("correct_bias")):
        return "an Adam that maximises, or has no bias correction"
    return {True: ADAMW, False: ADAM}.get(group.get("decoupled_weight_decay"), EITHER)  # type: ignore[arg-type]


def _recognise_by_key(state_keys: Collection[Any], group: Mapping[str, Any]) -> str | None:
    """Return the name of an optimizer that has a slot or a group's key of its own, or None."""
    for key, name in _BY_STATE.items():
        if key in state_keys:
            return name
    return next((name for key, name in _BY_GROUP.items() if key in group), None)


def require_adam(state_keys: Collection[Any], group: Mapping[str, Any], label: str) -> None:
    if (kind := kind_of(state_keys, group)) not in ADAMS:
        raise not_adam(kind, label)


def not_adam(kind: str, label: object) -> CheckpointError:
    """Return the error for an optimizer whose state lrshim does not move."""
    return CheckpointError(f"The optimizer is {kind}. lrshim moves only the state of Adam and AdamW.", path=label)


def only_remainders(label: object) -> CheckpointError:
    """Return the error for a checkpoint that has only the low bits of its master weights."""
    return CheckpointError(
        "The precision-aware optimizer saved only the low 16 bits of each master weight (store_param_remainders). "
        "lrshim moves only whole master weights.",
        path=label,
    )
