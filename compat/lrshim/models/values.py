"""Checks the settings that a framework's files give for a model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from lrshim.errors import CheckpointError
from lrshim.models.config import ModelConfig
from lrshim.schedule.values import is_number

USE_INTO = (
    "Convert the weights with another tool, and give those to --into: lrshim then infers the map from their values."
)
_MOST_LAYERS = 10_000
_SIZES = ("layers", "hidden_size", "heads", "key_value_heads", "head_size", "ffn_size", "vocabulary", "max_positions")
_OPTIONAL_SIZES = ("sliding_window", "experts", "top_k")
_AMOUNTS = ("norm_epsilon", "rope_base", "pooled_router_loss", "per_layer_router_loss")


def checked(fields: Mapping[str, Any], names: Mapping[str, str]) -> ModelConfig:
    """Return the config with the sizes that follow from others filled in. `names` has the file's key for a field."""
    values = dict(fields)
    for field, value in fields.items():
        if not _is_valid(field, value):
            raise CheckpointError(f"The model's {names.get(field, field)} is {value!r:.40}.", "Correct that setting.")
        if field.startswith(("is_", "has_", "normalizes_")):
            values[field] = bool(value)
    hidden, heads = values["hidden_size"], values["heads"]
    derived = {"key_value_heads": heads, "head_size": hidden // heads, "ffn_size": 4 * hidden}
    model = ModelConfig(**values | {field: values.get(field) or size for field, size in derived.items()})
    if model.heads % model.key_value_heads or model.layers > _MOST_LAYERS:
        cause = f"The model has {model.layers} layers, {model.heads} heads and {model.key_value_heads} key-value heads."
        raise CheckpointError(cause, "Correct those settings.")
    return model


def _is_valid(field: str, value: Any) -> bool:
    if value is None and field in ("key_value_heads", "head_size", "ffn_size", "sliding_window", "rope_base"):
        return True
    if field in (*_SIZES, *_OPTIONAL_SIZES):
        return type(value) is int and value > 0
    return (is_number(value) and value >= 0) if field in _AMOUNTS or field.endswith("dropout") else True


def unsupported(setting: str, value: object, why: str = "") -> CheckpointError:
    """Return the refusal of a setting that changes the model's function, and that the other side cannot be given."""
    cause = f"The model has {setting} = {value!r:.80}, which lrshim cannot carry to the target. {why}"
    return CheckpointError(cause.rstrip(), USE_INTO)
