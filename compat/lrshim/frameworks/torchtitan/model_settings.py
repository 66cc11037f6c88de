"""The settings of torchtitan's Llama in a job's config, as one flat mapping under torchtitan's own names."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from lrshim.launch.arguments import Arguments

POSITIONS = "max_context_length"
#: What a layer's config has under each name.
_OF_A_LAYER = {
    "n_heads": "attention.n_heads",
    "n_kv_heads": "attention.n_kv_heads",
    "head_dim": "attention.head_dim",
    "norm_eps": "attention_norm.eps",
    "ffn_norm_eps": "ffn_norm.eps",
    "rope_theta": "attention.rope.theta",
    "rope_scaling": "attention.rope.scaling",
    "rope_dim": "attention.rope.dim",
    "window_size": "attention.inner_attention.window_size",
    "activation_fn": "feed_forward.activation_fn",
}
#: The numbers of Llama 3's rope scaling, in the order of `RopeScaling`.
ROPE_SCALING = ("scaling_factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")


def of_job(args: Arguments) -> Mapping[str, Any] | None:
    """Return what a config says of its model, or None. Before 0.3 that is only the name of a flavor."""
    model = args.section("model_spec.model" if args.has("model_spec") else "model")
    if model.has("n_layers"):
        return {name: model.get(name) for name in model.written_keys()}
    layers = model.get("layers")
    if isinstance(layers, list) and layers and all(isinstance(layer, Mapping) for layer in layers):
        length = args.count(f"training.{POSITIONS}") or args.count("training.seq_len")
        return {**_of_layers(model, [Arguments(layer) for layer in layers]), POSITIONS: length}
    if model.has("flavor") and model.text("name", "llama3") == "llama3":
        return {"flavor": model.text("flavor"), POSITIONS: args.count("training.seq_len", 2048)}
    return None


def _of_layers(model: Arguments, layers: list[Arguments]) -> dict[str, Any]:
    """A setting in which the layers differ is a list of their values."""
    paths = dict(_OF_A_LAYER)
    if layers[0].get("attention.rope.scaling") == "llama":
        paths |= {name: f"attention.rope.{name}" for name in ROPE_SCALING}
    settings = {name: model.get(name) for name in ("dim", "vocab_size", "enable_weight_tying")}
    settings |= {"n_layers": len(layers), "final_norm_eps": model.get("norm.eps")}
    settings["padding_idx"] = model.get("tok_embeddings.padding_idx")
    for name, path in paths.items():
        values = [layer.get(path) for layer in layers]
        settings[name] = values[0] if all(value == values[0] for value in values) else values
    return settings
