"""The order of the parameters of the commonest decoders, so that a move does not have to import torch to learn it."""

from __future__ import annotations

import re
from pathlib import Path

from lrshim.checkpoint import weight_files
from lrshim.formats import files
from lrshim.optimizer.naming import Model

_ARCHITECTURES = tuple([f"{family}ForCausalLM"] for family in ("Llama", "Mistral", "Qwen2", "Qwen3"))
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
#: A layer's modules, as transformers registers them. An architecture has only some.
_LAYER = (
    *(f"self_attn.{name}" for name in ("q_proj", "k_proj", "v_proj", "o_proj", "q_norm", "k_norm")),
    *("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj", "input_layernorm", "post_attention_layernorm"),
)
_OPTIONAL = ("self_attn.q_norm", "self_attn.k_norm")
_NOT_DECAYED = re.compile(r".*(\.bias|norm\.weight)")


def at(config_path: Path) -> Model | None:
    """Return the model if the config names a listed architecture and the weights beside it have exactly its keys."""
    config = files.read_json(config_path)
    layers = config.get("num_hidden_layers")
    if config.get("architectures") not in _ARCHITECTURES or "auto_map" in config or type(layers) is not int:
        return None
    held = weight_files.find(config_path.parent).tensors
    if layers > len(held):
        return None
    modules = [f"model.layers.{layer}.{module}" for layer in range(layers) for module in _LAYER]
    is_tied = config.get("tie_word_embeddings") is True
    names = [_EMBEDDING]
    for module in modules:
        if not module.endswith(_OPTIONAL) or f"{module}.weight" in held:
            names.append(f"{module}.weight")
        if f"{module}.bias" in held:
            names.append(f"{module}.bias")
    names += ["model.norm.weight"] if is_tied else ["model.norm.weight", _HEAD]
    if held.keys() - ({_HEAD} if is_tied else set()) != set(names):
        return None
    groups = [[name for name in names if bool(_NOT_DECAYED.fullmatch(name)) == exempt] for exempt in (False, True)]
    return Model({name: held[name].shape for name in names}, groups, {_HEAD: _EMBEDDING} if is_tied else {})
