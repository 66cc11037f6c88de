"""Muon, as Megatron's arguments spell it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from lrshim.checkpoint.writer import MuonRule
from lrshim.errors import CheckpointError
from lrshim.frameworks.megatron import stacks
from lrshim.optimizer import kinds
from lrshim.optimizer.kinds import MuonSettings
from lrshim.optimizer.state import OptimizerState

#: Megatron's name for the coefficients that torch and DeepSpeed use.
_USUAL = "simple"
#: The arguments that hold one of Muon's settings as it is.
_MUON_ARGUMENTS = {
    "nesterov": "muon_nesterov",
    "ns_coefficients": "muon_coefficient_type",
    "ns_steps": "muon_num_ns_steps",
    "scale": "muon_scale_mode",
    "scale_factor": "muon_extra_scale_factor",
}


def read_settings(group: Mapping[str, Any], arguments: Mapping[str, Any], label: object) -> MuonSettings:
    """The saved group has only the momentum and the weight decay."""
    if lacking := next((name for name in (*_MUON_ARGUMENTS.values(), "muon_split_qkv") if name not in arguments), None):
        cause = f"The saved arguments have no {lacking}, so Muon's update rule is not known."
        raise CheckpointError(cause, "Resume the run on Megatron 0.19 or later, and save it again.", path=label)
    values = {name: arguments[argument] for name, argument in _MUON_ARGUMENTS.items()}
    if values["ns_coefficients"] == _USUAL:
        values["ns_coefficients"] = kinds.USUAL_COEFFICIENTS
    is_sliced = arguments.get("muon_tp_mode") == "blockwise" and arguments.get("tensor_model_parallel_size") != 1
    pieces = {
        kinds.QKV: arguments["muon_split_qkv"],
        "each attention head": arguments.get("muon_split_qkv_per_head"),
        "the latent attention's parts": arguments.get("muon_split_mla_qkv"),
        "each tensor-parallel rank's slice": is_sliced,
        "each expert": arguments.get("num_experts"),
    }
    split = "; ".join(words for words, applies in pieces.items() if applies)
    return MuonSettings(group["momentum"], group.get("weight_decay", 0.0), split=split, **values)


def rule(wanted: MuonSettings, lr_ratio: float) -> MuonRule:
    """Megatron has one learning rate for Muon and Adam, so its extra scale factor takes up their ratio."""
    has_a_name = isinstance(wanted.ns_coefficients, str)
    closest = wanted._replace(
        ns_coefficients=wanted.ns_coefficients if has_a_name else kinds.USUAL_COEFFICIENTS,
        scale_factor=wanted.scale_factor * lr_ratio,
        split=kinds.QKV if kinds.QKV in wanted.split else "",
        clips_the_update=False,
    )
    return MuonRule(
        closest, lambda name, shape: len(shape) == 2 and not stacks.is_embedding(name), has_one_weight_decay=True
    )


def arguments_for(optimizer: OptimizerState) -> dict[str, Any]:
    """Return the arguments that build Muon. Adam needs none."""
    settings = next((group.hyperparameters for group in optimizer.groups if group.kind is kinds.MUON), None)
    if not isinstance(settings, MuonSettings):
        return {}
    arguments = {argument: getattr(settings, name) for name, argument in _MUON_ARGUMENTS.items()}
    if not isinstance(settings.ns_coefficients, str):
        arguments["muon_coefficient_type"] = _USUAL
    own = {"muon_momentum": settings.momentum, "muon_split_qkv": bool(settings.split), "muon_tp_mode": "duplicated"}
    return {"optimizer": "muon", **arguments, **own}


def require_a_run_for_it(optimizer: OptimizerState) -> None:
    """Raise if the optimizer is Muon, and the run is one that lrshim cannot write for Megatron's Muon."""
    fix = "Choose another target, such as --to torch."
    if optimizer.kind is kinds.MUON and optimizer.precision == "fp16":
        raise CheckpointError("Megatron's Muon does not run in fp16.", fix, path=optimizer.label)
    if optimizer.kind is kinds.MUON and any(".experts." in parameter.key for parameter in optimizer.parameters):
        cause = "lrshim writes a Megatron mixture of experts only with Adam, and the run has Muon."
        raise CheckpointError(cause, fix, path=optimizer.label)
