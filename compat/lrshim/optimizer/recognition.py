"""Names a saved optimizer, whether or not lrshim can move its state, by the keys in that state and in its groups."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from lrshim.errors import CheckpointError
from lrshim.formats.torchfile.nodes import Global, Opaque, view
from lrshim.optimizer import kinds
from lrshim.optimizer.kinds import EXP_AVG, EXP_AVG_SQ, MASTER, STEP, OptimizerKind

#: What `kind_of` calls the optimizers that keep Adam's state.
ADAM, ADAMW, EITHER = "Adam", "AdamW", "Adam or AdamW"
ADAMS = (ADAM, ADAMW, EITHER)
QUANTISED = "an Adam with quantised moments"
_OF_BITSANDBYTES = "bitsandbytes' {}"
#: The declaration of each optimizer whose state can be moved, by the name that `kind_of` gives it.
DECLARED = {
    **dict.fromkeys(ADAMS, kinds.ADAM_KIND),
    **{kind.name: kind for kind in kinds.KINDS},
    **{_OF_BITSANDBYTES.format(f"{bits}-bit AdamW"): kinds.ADAM_KIND for bits in (8, 32)},
    **{_OF_BITSANDBYTES.format(f"{bits}-bit Lion"): kinds.LION for bits in (8, 32)},
}
#: bitsandbytes nests its slots under this key.
NESTED = "__bnb_optimizer_quant_state__"
#: The tensor subclasses in which torchao keeps its moments.
_QUANTISED_CLASSES = ("OptimState8bit", "OptimState4bit", "OptimStateFp8")
#: Optimizers other than Adam, by a slot that only they keep.
_BY_STATE = {
    "max_exp_avg_sq": "AMSGrad",
    "mu_product": "NAdam",
    "exp_inf": "Adamax",
    "second_momentum_buffer": "NorMuon",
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
    **dict.fromkeys(("adjust_lr_fn", "use_muon"), "Muon"),
    # Such a Muon's scale, or its split of a matrix, is in its code and not in its groups.
    **dict.fromkeys(("ns_steps", "num_ns_steps"), "another library's Muon"),
    **dict.fromkeys(("max_coeff", "trust_clip", "use_nvlamb"), "LAMB"),
    "relative_step": kinds.ADAFACTOR.name,
    "beta2_decay": kinds.TORCH_ADAFACTOR.name,
    **dict.fromkeys(("trust_coefficient", "eta"), "LARS"),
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


def slots_of(entries: Iterable[Any]) -> frozenset[Any]:
    """Return the keys in all entries of a saved `state`, and the class of any quantised moment.

    One entry is not enough: low-bit optimizers keep small parameters in plain tensors, and Muon shares its state with
    an Adam.
    """
    slots: set[Any] = set()
    for entry in map(view, entries):
        slots.update(entry, view(entry.get(NESTED)))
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
    if group.get("maximize") is True:
        return "an optimizer that maximises"
    if "state1" in state_keys:
        return _of_bitsandbytes(state_keys, group)
    if name := _recognise_by_key(state_keys, group):
        return name
    slots = set(map(str, state_keys)) - {STEP}
    if "betas" not in group:
        return _unknown(slots)
    if "eps" not in group:
        return "Lion" if slots <= {EXP_AVG, EXP_AVG_SQ, MASTER} else _unknown(slots)
    if "foreach" in group and "amsgrad" not in group:
        return "RAdam or Adamax"
    # A damaged Adam can lack a moment too. But such an Adam has no other slot, and its groups have Adam's options.
    is_like_adam = slots <= {EXP_AVG, EXP_AVG_SQ, MASTER} and group.keys() & {"amsgrad", "bias_correction"}
    if slots and not slots >= {EXP_AVG, EXP_AVG_SQ} and not is_like_adam:
        return _unknown(slots)
    if False in (group.get("bias_correction"), group.get("correct_bias")):
        return "an Adam with no bias correction"
    if group.get("amsgrad") is True:
        return "AMSGrad"
    return {True: ADAMW, False: ADAM}.get(group.get("decoupled_weight_decay"), EITHER)  # type: ignore[arg-type]


def _unknown(slots: Collection[str]) -> str:
    return f"an unknown optimizer that keeps {', '.join(sorted(slots)):.80}" if slots else "an unknown optimizer"


def _of_bitsandbytes(state_keys: Collection[Any], group: Mapping[str, Any]) -> str:
    """All of its optimizers have the same keys, so their values tell them apart."""
    betas, bits = group.get("betas"), 8 if "qmap1" in state_keys else 32
    if "unorm_vec" in state_keys:
        return _OF_BITSANDBYTES.format("LAMB or LARS")
    if not isinstance(betas, (list, tuple)) or len(betas) != 2:
        return _OF_BITSANDBYTES.format("AdEMAMix")
    if "state2" in state_keys:
        return _OF_BITSANDBYTES.format(f"{bits}-bit AdamW")
    is_lion = group.get("eps") == 0 and betas[1] != 0
    return _OF_BITSANDBYTES.format(f"{bits}-bit Lion" if is_lion else "SGD, RMSprop or Adagrad")


def is_of_bitsandbytes(summary: OptimizerSummary) -> bool:
    return "state1" in summary.state_keys


def _recognise_by_key(state_keys: Collection[Any], group: Mapping[str, Any]) -> str | None:
    """Return the name of an optimizer that has a slot or a group's key of its own, or None."""
    for key, name in _BY_STATE.items():
        if key in state_keys:
            return name
    return next((name for key, name in _BY_GROUP.items() if key in group), None)


def declared(state_keys: Collection[Any], group: Mapping[str, Any], label: object) -> OptimizerKind:
    """Return the declaration of one group's optimizer, or raise if lrshim has none. `state_keys` are that group's."""
    if group.get("use_muon") is False:  # the Adam that shares an optimizer object with Muon
        group = {key: value for key, value in group.items() if key != "use_muon"}
    if (name := kind_of(state_keys, group)) not in DECLARED:
        raise not_movable(name, label)
    return DECLARED[name]


def not_movable(name: str, label: object) -> CheckpointError:
    """Return the error for an optimizer whose state lrshim does not move."""
    cause = f"The optimizer is {name}. lrshim moves the state of Adam, AdamW, AMSGrad, SGD, Lion, Muon and Adafactor."
    return CheckpointError(cause, path=label)
