"""Spells a model's arguments as Megatron's flags, and compares a launch with them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from lrshim.errors import Problem
from lrshim.frameworks.megatron import history
from lrshim.frameworks.megatron.lengths import Launch

MODEL_CHANGED = "model-changed"
#: The arguments that are true unless a flag turns them off.
_OFF_SWITCHES = {
    "add_bias_linear": "disable_bias_linear",
    "bias_gelu_fusion": "no_bias_gelu_fusion",
    "masked_softmax_fusion": "no_masked_softmax_fusion",
    "muon_split_qkv": "muon_no_split_qkv",
}
#: What Megatron uses without the flag.
_DEFAULTS: dict[str, Any] = {
    "normalization": "LayerNorm",
    "norm_epsilon": 1e-5,
    "attention_dropout": 0.1,
    "hidden_dropout": 0.1,
    "position_embedding_type": "learned_absolute",
    "rotary_base": 10000,
    "rotary_percent": 1.0,
    "rope_scaling_factor": history.USUAL_ROPE_FACTOR,
    "moe_router_topk": 2,
    "moe_router_load_balancing_type": "aux_loss",
    "moe_aux_loss_coeff": 0.0,
}


def settings_of(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return each flag's value by the flag's name with underscores. False stands for a flag that must be left out."""
    settings: dict[str, Any] = {}
    for name, value in arguments.items():
        if name in _OFF_SWITCHES:
            settings[_OFF_SWITCHES[name]] = not value
        elif isinstance(value, tuple):
            settings[name] = ",".join(map(str, value))
        else:
            settings[name] = False if value is None else value
    return settings


def flags_of(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {_flag(name): value for name, value in settings.items() if value is not False}


def find_change(launch: Launch, settings: Mapping[str, Any]) -> Problem | None:
    """Return a finding if the launch builds another model than the conversion recorded."""
    if not settings:
        return None
    from lrshim.frameworks.megatron.gpt_model import NEUTRAL, NEUTRAL_WITH_EXPERTS

    is_declared = "num_layers" in settings
    neutral = NEUTRAL | (NEUTRAL_WITH_EXPERTS if "num_experts" in settings else {}) if is_declared else {}
    stated = {name: value or False for name, value in neutral.items() if launch.has(name)}
    wrong = {name: value for name, value in {**stated, **settings}.items() if not _has(launch, name, value)}
    if not wrong:
        release = launch.args.overrides.to_version
        return ignored_rope_factor(settings, release) if release else None
    fixes = (
        f"take {_flag(name)} out" if value is False else f"give {_flag(name)}{'' if value is True else f' {value}'}"
        for name, value in wrong.items()
    )
    cause = f"The launch builds another model than the run's: {', '.join(map(_flag, wrong))} would differ."
    return Problem(MODEL_CHANGED, cause, f"To build the same, {'; '.join(fixes)}.")


def ignored_rope_factor(settings: Mapping[str, Any], release: object) -> Problem | None:
    factor = settings.get("rope_scaling_factor", history.USUAL_ROPE_FACTOR)
    if factor == history.USUAL_ROPE_FACTOR or not history.is_before(release, history.APPLIES_EVERY_FLAG):
        return None
    cause = (
        f"The model's rope scaling factor is {factor:g}. Before Megatron 0.20, the stock script uses "
        f"{history.USUAL_ROPE_FACTOR:g} whatever --rope-scaling-factor says."
    )
    return Problem(MODEL_CHANGED, cause, "Resume on 0.20 or later, and give that release as --to-version.")


def _has(launch: Launch, name: str, wanted: Any) -> bool:
    if not launch.has(name):
        if name == "kv_channels" and launch.has("hidden_size", "num_attention_heads"):
            return bool(launch.count("hidden_size", 0) == wanted * launch.count("num_attention_heads", 1))
        return wanted is False or (wanted is not True and _DEFAULTS.get(name) == wanted)
    if isinstance(wanted, bool):
        return wanted == (str(launch.get(name)).lower() not in ("false", "none", "0", "0.0"))
    if isinstance(wanted, str):
        return str(launch.get(name)).replace(" ", "").strip("()[]") == wanted
    return bool(launch.number(name) == wanted)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
