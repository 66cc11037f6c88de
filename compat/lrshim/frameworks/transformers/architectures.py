"""The architectures that move between frameworks: each one's parameters, and its keys in config.json."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from lrshim.models.layout import Layout, Module, module
from lrshim.schedule.values import FrozenMap


class Architecture(NamedTuple):
    name: str
    model_type: str
    layout: Layout
    #: For each field of ModelConfig that config.json sets: the key, and what transformers assumes without that key.
    keys: Mapping[str, tuple[str, Any]]
    #: The fields that the architecture has no key for, where they are not ModelConfig's defaults.
    fixed: Mapping[str, Any]
    #: The keys that must have their default, because ModelConfig cannot express another value.
    defaults_only: Mapping[str, Any] = FrozenMap()
    #: The key that turns `sliding_window` on, and the key for the first layer that has the window.
    window_switch: str = ""
    first_window_layer: str = ""
    #: True if the config refuses a hidden size that is no multiple of the heads.
    needs_whole_heads: bool = False
    #: In a file with a tensor for each expert: the name of a layer's MLP, and of an expert's gate, up and down.
    expert_names: tuple[str, ...] = ()


def _decoder(*mlp: Module) -> Layout:
    attention = [module(f"self_attn.{name}_proj", name) for name in "qkv"]
    attention += [
        module("self_attn.o_proj", "projection"),
        *(module(f"self_attn.{n}", n) for n in ("q_norm", "k_norm")),
    ]
    norms = [module("input_layernorm", "attention_norm"), module("post_attention_layernorm", "mlp_norm")]
    layer = [own._replace(name=f"model.layers.{{layer}}.{own.name}") for own in (*attention, *mlp, *norms)]
    after = [module("model.norm", "final_norm"), module(HEAD, "head")]
    return Layout([module("model.embed_tokens", "embedding")], layer, after)


HEAD = "lm_head"
_DENSE = _decoder(*(module(f"mlp.{name}_proj", name) for name in ("gate", "up", "down")))
_ROUTER = module("mlp.gate", "router")
_EXPERTS = [Module(f"mlp.experts.{name}_proj", (f"experts_{name}",)) for name in ("gate_up", "down")]
_GPT2 = Layout(
    [module("transformer.wte", "embedding"), module("transformer.wpe", "positions")],
    [
        module("transformer.h.{layer}.ln_1", "attention_norm"),
        module("transformer.h.{layer}.attn.c_attn", "q", "k", "v", is_transposed=True),
        module("transformer.h.{layer}.attn.c_proj", "projection", is_transposed=True),
        module("transformer.h.{layer}.ln_2", "mlp_norm"),
        module("transformer.h.{layer}.mlp.c_fc", "up", is_transposed=True),
        module("transformer.h.{layer}.mlp.c_proj", "down", is_transposed=True),
    ],
    [module("transformer.ln_f", "final_norm"), module(HEAD, "head")],
)

#: None for the key-value heads or the head size means that they follow from the other sizes.
_LLAMA: dict[str, tuple[str, Any]] = {
    "layers": ("num_hidden_layers", 32),
    "hidden_size": ("hidden_size", 4096),
    "heads": ("num_attention_heads", 32),
    "key_value_heads": ("num_key_value_heads", None),
    "head_size": ("head_dim", None),
    "ffn_size": ("intermediate_size", 11008),
    "vocabulary": ("vocab_size", 32000),
    "max_positions": ("max_position_embeddings", 2048),
    "activation": ("hidden_act", "silu"),
    "norm_epsilon": ("rms_norm_eps", 1e-6),
    "is_tied": ("tie_word_embeddings", False),
    "rope_base": ("rope_theta", 10000.0),
    "attention_dropout": ("attention_dropout", 0.0),
}
_MISTRAL = _LLAMA | {
    "key_value_heads": ("num_key_value_heads", 8),
    "ffn_size": ("intermediate_size", 14336),
    "max_positions": ("max_position_embeddings", 131072),
    "sliding_window": ("sliding_window", 4096),
}
_QWEN = _LLAMA | {
    "key_value_heads": ("num_key_value_heads", 32),
    "ffn_size": ("intermediate_size", 22016),
    "vocabulary": ("vocab_size", 151936),
    "max_positions": ("max_position_embeddings", 32768),
    "sliding_window": ("sliding_window", 4096),
}
_ATTENTION_BIAS = dict.fromkeys(("has_qkv_bias", "has_projection_bias"), ("attention_bias", False))
_ROUTER_LOSS = {"pooled_router_loss": ("router_aux_loss_coef", 0.001)}
_RMS = {"norm": "RMSNorm"}

#: A model from another framework becomes the first of these that can express all of its settings.
ARCHITECTURES = (
    Architecture(
        "LlamaForCausalLM",
        "llama",
        _DENSE,
        _LLAMA | _ATTENTION_BIAS | {"has_mlp_bias": ("mlp_bias", False)},
        _RMS,
        needs_whole_heads=True,
    ),
    Architecture("MistralForCausalLM", "mistral", _DENSE, _MISTRAL, _RMS),
    Architecture(
        "Qwen2ForCausalLM",
        "qwen2",
        _DENSE,
        _QWEN,
        _RMS | {"has_qkv_bias": True},
        window_switch="use_sliding_window",
        first_window_layer="max_window_layers",
    ),
    Architecture(
        "Qwen3ForCausalLM",
        "qwen3",
        _DENSE,
        _QWEN | _ATTENTION_BIAS | {"head_size": ("head_dim", 128)},
        _RMS | {"has_qk_norm": True},
        window_switch="use_sliding_window",
        first_window_layer="max_window_layers",
    ),
    Architecture(
        "MixtralForCausalLM",
        "mixtral",
        _decoder(_ROUTER, *_EXPERTS),
        _MISTRAL
        | _ROUTER_LOSS
        | {
            "norm_epsilon": ("rms_norm_eps", 1e-5),
            "rope_base": ("rope_theta", 1e6),
            "sliding_window": ("sliding_window", None),
            "experts": ("num_local_experts", 8),
            "top_k": ("num_experts_per_tok", 2),
        },
        _RMS | {"normalizes_top_k": True},
        {"router_jitter_noise": 0.0},
        expert_names=("block_sparse_moe", "w1", "w3", "w2"),
    ),
    Architecture(
        "Qwen3MoeForCausalLM",
        "qwen3_moe",
        _decoder(*_EXPERTS, _ROUTER),
        _QWEN
        | _ATTENTION_BIAS
        | _ROUTER_LOSS
        | {
            "layers": ("num_hidden_layers", 24),
            "hidden_size": ("hidden_size", 2048),
            "key_value_heads": ("num_key_value_heads", 4),
            "ffn_size": ("moe_intermediate_size", 768),
            "experts": ("num_experts", 128),
            "top_k": ("num_experts_per_tok", 8),
            "normalizes_top_k": ("norm_topk_prob", False),
        },
        _RMS | {"has_qk_norm": True},
        {"decoder_sparse_step": 1, "mlp_only_layers": []},
        window_switch="use_sliding_window",
        expert_names=("mlp", "gate_proj", "up_proj", "down_proj"),
    ),
    Architecture(
        "GPT2LMHeadModel",
        "gpt2",
        _GPT2,
        {
            "layers": ("n_layer", 12),
            "hidden_size": ("n_embd", 768),
            "heads": ("n_head", 12),
            "ffn_size": ("n_inner", None),
            "vocabulary": ("vocab_size", 50257),
            "max_positions": ("n_positions", 1024),
            "activation": ("activation_function", "gelu_new"),
            "norm_epsilon": ("layer_norm_epsilon", 1e-5),
            "is_tied": ("tie_word_embeddings", True),
            "attention_dropout": ("attn_pdrop", 0.1),
            "residual_dropout": ("resid_pdrop", 0.1),
            "embedding_dropout": ("embd_pdrop", 0.1),
        },
        {"norm": "LayerNorm", "has_qkv_bias": True, "has_projection_bias": True, "has_mlp_bias": True},
        {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False},
    ),
)
