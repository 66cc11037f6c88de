"""Megatron's GPT model: its parameters in a torch_dist checkpoint, and its settings as saved arguments."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from lrshim.errors import CheckpointError, Problem
from lrshim.formats.weights import Weights
from lrshim.frameworks.megatron.history import APPLIES_EVERY_FLAG, USUAL_ROPE_FACTOR
from lrshim.models.config import DOCUMENT_MASKING, DROPOUT_CHANGED, FLAG_IGNORED, ModelConfig, RopeScaling, difference
from lrshim.models.layout import DeclaredModel, Layout, module
from lrshim.models.values import USE_INTO, checked, unsupported

Arguments = Mapping[str, Any]
EMBEDDING = "embedding.word_embeddings.weight"
_NAME, _LAYER = "Megatron's GPTModel", "decoder.layers.{layer}."
_LAYOUT = Layout(
    [module("embedding.word_embeddings", "embedding"), module("embedding.position_embeddings", "positions")],
    [
        module(_LAYER + "self_attention.linear_qkv.layer_norm_{kind}", "attention_norm"),
        module(_LAYER + "self_attention.linear_qkv", "q", "k", "v", is_interleaved=True),
        module(_LAYER + "self_attention.q_layernorm", "q_norm"),
        module(_LAYER + "self_attention.k_layernorm", "k_norm"),
        module(_LAYER + "self_attention.linear_proj", "projection"),
        module(_LAYER + "mlp.linear_fc1.layer_norm_{kind}", "mlp_norm"),
        module(_LAYER + "mlp.linear_fc1", "gate", "up"),
        module(_LAYER + "mlp.linear_fc2", "down"),
        module(_LAYER + "mlp.router", "router"),
        module(_LAYER + "mlp.experts.experts.linear_fc1", "experts_gate_up"),
        module(_LAYER + "mlp.experts.experts.linear_fc2", "experts_down"),
    ],
    [module("decoder.final_layernorm", "final_norm"), module("output_layer", "head")],
)
#: The fields of ModelConfig that are one argument as they are.
_SAME = {
    "layers": "num_layers",
    "hidden_size": "hidden_size",
    "heads": "num_attention_heads",
    "head_size": "kv_channels",
    "ffn_size": "ffn_hidden_size",
    "max_positions": "max_position_embeddings",
    "norm": "normalization",
    "norm_epsilon": "norm_epsilon",
    "has_qk_norm": "qk_layernorm",
    "attention_dropout": "attention_dropout",
    "residual_dropout": "hidden_dropout",
}
#: Arguments that change the model's function, each with the value at which it does nothing. Unset does nothing too.
NEUTRAL: dict[str, Any] = {
    **dict.fromkeys(("rotary_interleaved", "rotary_seq_len_interpolation_factor", "no_rope_freq", "mrope_section")),
    **dict.fromkeys(("squared_relu", "quick_geglu", "glu_linear_offset", "activation_func_clamp_value")),
    **dict.fromkeys(("activation_func_tanh_clamp_scale", "activation_func_tanh_clamp_scale_linear")),
    **dict.fromkeys(
        ("layernorm_zero_centered_gamma", "apply_layernorm_1p", "apply_residual_connection_post_layernorm")
    ),
    **dict.fromkeys(("qk_l2_norm", "qk_clip", "attention_output_gate", "attn_logit_softcapping")),
    **dict.fromkeys(("final_logit_softcapping", "window_attn_skip_freq", "embedding_min_norm")),
    **dict.fromkeys(("multi_latent_attention", "experimental_attention_variant", "linear_attention_type")),
    **dict.fromkeys(
        ("mtp_num_layers", "use_mup", "is_hybrid_model", "hybrid_layer_pattern", "hybrid_override_pattern")
    ),
    **dict.fromkeys(("spec", "yaml_cfg", "use_legacy_models", "heterogeneous_layers_config_path")),
    **dict.fromkeys(
        ("wide_residual_num_streams", "enable_hyper_connections", "logits_load_directory", "logits_load_dir")
    ),
    "rotary_percent": 1.0,
    "softmax_type": "vanilla",
    "rope_type": "rope",
}
NEUTRAL_WITH_EXPERTS: dict[str, Any] = {
    **dict.fromkeys(("moe_shared_expert_intermediate_size", "moe_shortcut_connection", "moe_latent_size")),
    **dict.fromkeys(("moe_router_num_groups", "moe_router_group_topk", "moe_router_enable_expert_bias")),
    **dict.fromkeys(("moe_router_force_load_balancing", "moe_router_force_biased", "moe_num_hash_layers")),
    **dict.fromkeys(("moe_z_loss_coeff", "moe_input_jitter_eps", "moe_apply_probs_on_input")),
    **dict.fromkeys(("moe_expert_capacity_factor", "moe_expert_rank_capacity_factor", "moe_mlp_glu_interleave_size")),
    "moe_router_topk_scaling_factor": 1.0,
    "moe_router_score_function": "softmax",
    "moe_layer_freq": 1,
}
_BALANCED_BY_A_LOSS = ("aux_loss", "seq_aux_loss", "global_aux_loss")
_BY_DOCUMENT = (
    "reset_position_ids",
    "reset_attention_mask",
    "eod_mask_loss",
    "dataloader_inter_document_masking",
    "sft",
)


def read(arguments: Arguments, weights: Weights, may_be_old: bool) -> DeclaredModel:
    """Return the model that the saved arguments describe, or refuse a setting that ModelConfig cannot express.

    `may_be_old` is True unless the release that saved the arguments is known to be `APPLIES_EVERY_FLAG` or later.
    """
    # Later releases save the epsilon under the name of the config's field.
    args = {"norm_epsilon": arguments.get("layernorm_epsilon"), **arguments}
    if lacking := next((name for name in (*_SAME.values(), "swiglu", "add_bias_linear") if name not in args), None):
        raise CheckpointError(f"The checkpoint's arguments lack {lacking}, so the model is unknown.", USE_INTO)
    if EMBEDDING not in weights.tensors or args["normalization"] not in ("RMSNorm", "LayerNorm"):
        raise CheckpointError(f"The model is not {_NAME} with LayerNorm or RMSNorm.", USE_INTO)
    for name, neutral in (NEUTRAL | (NEUTRAL_WITH_EXPERTS if args.get("num_experts") else {})).items():
        if args.get(name) and args[name] != neutral:
            raise unsupported(name, args[name])
    has_bias = bool(args["add_bias_linear"])
    # The fused kernel computes GELU's tanh form, and is used only with a bias.
    gelu = "gelu_tanh" if args.get("bias_gelu_fusion") and has_bias else "gelu"
    fields = {
        **{field: args[name] for field, name in _SAME.items()},
        "key_value_heads": args.get("num_query_groups") if args.get("group_query_attention") else None,
        "vocabulary": weights.tensors[EMBEDDING].shape[0],
        "activation": "swiglu" if args["swiglu"] else gelu,
        "is_tied": not args.get("untie_embeddings_and_output_weights"),
        "has_qkv_bias": has_bias or args.get("add_qkv_bias"),
        "has_projection_bias": has_bias,
        "has_mlp_bias": has_bias,
        "embedding_dropout": args["hidden_dropout"],
        "sliding_window": _read_window(args.get("window_size")),
    }
    model = checked(fields | _read_positions(args) | _read_experts(args), _SAME)
    return DeclaredModel(
        _NAME, model, _LAYOUT, arguments, (*_masking(args), *(_perhaps_ignored(args, model) if may_be_old else ()))
    )


def _read_window(window: Any) -> int | None:
    match window:
        case None:
            return None
        case [int(earlier), 0] if earlier >= 0:
            return earlier + 1
    raise unsupported("window_size", window)


def _read_positions(args: Arguments) -> dict[str, Any]:
    kind = args.get("position_embedding_type")
    if kind == "learned_absolute" and args.get("add_position_embedding") is not False:
        return {}
    if kind != "rope":
        raise unsupported("position_embedding_type", kind)
    scaling = RopeScaling(args.get("rope_scaling_factor", USUAL_ROPE_FACTOR)) if args.get("use_rope_scaling") else None
    return {"rope_base": args.get("rotary_base", 10000), "rope_scaling": scaling}


def _read_experts(args: Arguments) -> dict[str, Any]:
    if not args.get("num_experts"):
        return {}
    kind = args.get("moe_router_load_balancing_type")
    if kind not in (*_BALANCED_BY_A_LOSS, "none"):
        raise unsupported("moe_router_load_balancing_type", kind)
    return {
        "experts": args["num_experts"],
        "ffn_size": args.get("moe_ffn_hidden_size") or args["ffn_hidden_size"],
        "top_k": args.get("moe_router_topk"),
        "normalizes_top_k": not args.get("moe_router_pre_softmax"),
        "per_layer_router_loss": args.get("moe_aux_loss_coeff") or 0.0 if kind != "none" else 0.0,
    }


def _perhaps_ignored(args: Arguments, model: ModelConfig) -> Iterator[Problem]:
    release = APPLIES_EVERY_FLAG
    if model.rope_scaling and model.rope_scaling.factor != USUAL_ROPE_FACTOR:
        cause = (
            f"The run has --rope-scaling-factor {model.rope_scaling.factor:g}. Before {release}, Megatron's own script "
            f"uses {USUAL_ROPE_FACTOR:g} whatever that flag says, so the factor is right only if your script passed it "
            "on."
        )
        yield difference(FLAG_IGNORED, cause)
    is_fused = args.get("transformer_impl") == "local" and args.get("masked_softmax_fusion")
    if model.sliding_window and is_fused and (args.get("bf16") or args.get("fp16")):
        cause = f"The run has --window-size. Before {release}, the local layers' fused softmax ignores that window."
        yield difference(FLAG_IGNORED, cause)


def _masking(args: Arguments) -> Iterator[Problem]:
    if used := [f"--{name.replace('_', '-')}" for name in _BY_DOCUMENT if args.get(name)]:
        cause = (
            f"The source masks tokens, or treats the ends of documents specially ({', '.join(used)}). The target's "
            "loss is the same only if its data loader passes the same masks and positions."
        )
        yield difference(DOCUMENT_MASKING, cause)


def declare(model: ModelConfig) -> DeclaredModel:
    """Return another framework's model as Megatron's, with an argument for every setting."""
    _require_expressible(model)
    model, differences = model.with_router_loss(is_pooled=False)
    if model.embedding_dropout != model.residual_dropout:
        cause = (
            f"The source's dropout is {model.embedding_dropout:g} on the embeddings and {model.residual_dropout:g} on "
            "the residuals. Megatron has one value for both, and gets the residuals'."
        )
        differences += (difference(DROPOUT_CHANGED, cause),)
    is_grouped = model.key_value_heads != model.heads
    arguments = {
        **{name: getattr(model, field) for field, name in _SAME.items()},
        "group_query_attention": is_grouped,
        **({"num_query_groups": model.key_value_heads} if is_grouped else {}),
        "swiglu": model.activation == "swiglu",
        **({} if model.activation == "swiglu" else {"bias_gelu_fusion": model.activation == "gelu_tanh"}),
        "untie_embeddings_and_output_weights": not model.is_tied,
        "add_bias_linear": model.has_mlp_bias,
        **({} if model.has_mlp_bias else {"add_qkv_bias": model.has_qkv_bias}),
        "window_size": model.sliding_window and (model.sliding_window - 1, 0),
        # In earlier releases the fused softmax has no window.
        **({"masked_softmax_fusion": False} if model.sliding_window else {}),
        "position_embedding_type": "rope" if model.rope_base else "learned_absolute",
        **({"rotary_base": int(model.rope_base)} if model.rope_base else {}),
        "use_rope_scaling": bool(model.rope_scaling),
        **({"rope_scaling_factor": model.rope_scaling.factor} if model.rope_scaling else {}),
        **(_expert_arguments(model) if model.experts else {}),
    }
    return DeclaredModel(_NAME, model, _LAYOUT, arguments, differences)


def _expert_arguments(model: ModelConfig) -> dict[str, Any]:
    return {
        "num_experts": model.experts,
        "moe_ffn_hidden_size": model.ffn_size,
        "moe_router_topk": model.top_k,
        "moe_router_pre_softmax": not model.normalizes_top_k,
        "moe_router_load_balancing_type": "aux_loss" if model.per_layer_router_loss else "none",
        "moe_aux_loss_coeff": model.per_layer_router_loss,
    }


def _require_expressible(model: ModelConfig) -> None:
    if model.has_projection_bias != model.has_mlp_bias or (model.has_mlp_bias and not model.has_qkv_bias):
        setting = "attention_bias" if model.has_projection_bias else "mlp_bias"
        raise unsupported(
            setting, True, "Megatron has a bias on all linear layers, or only on queries, keys and values."
        )
    if model.rope_base and model.rope_base != int(model.rope_base):
        raise unsupported("rope_theta", model.rope_base, "Megatron's --rotary-base is an integer.")
    for name, fixed in RopeScaling._field_defaults.items() if model.rope_scaling else ():
        if (value := getattr(model.rope_scaling, name)) != fixed:
            raise unsupported(name, value, f"Megatron's rope scaling always has {fixed:g}.")
    if model.top_k == 1 and model.normalizes_top_k:
        raise unsupported("num_experts_per_tok", 1, "Megatron does not normalize the weight of a single expert.")
