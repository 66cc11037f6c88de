"""Each declared architecture with settings that are not the defaults, as a config and as Megatron's flags."""

import shlex

from support import loops, moves
from support.commands import as_json
from support.megatron_moves import RUN
from support.moves import AT, Saved

_SIZES = {"vocab_size": 40, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
_SIZES |= {"num_key_value_heads": 2, "intermediate_size": 24, "max_position_embeddings": 8, "rms_norm_eps": 3e-4}
_SIZES |= {"bos_token_id": 0, "eos_token_id": 0, "rope_theta": 500.0, "initializer_range": 0.2}
_LLAMA3 = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LLAMA3 |= {"original_max_position_embeddings": 8192}
_EXPERTS = {"num_experts_per_tok": 2}
CONFIGS = {
    "llama2": {"model_type": "llama", **_SIZES, "num_key_value_heads": 4, "attention_bias": True, "mlp_bias": True},
    "llama3": {
        "model_type": "llama",
        **_SIZES,
        "head_dim": 8,
        "rope_theta": 50000.0,
        "rope_scaling": _LLAMA3,
        "tie_word_embeddings": True,
    },
    "mistral": {"model_type": "mistral", **_SIZES, "sliding_window": 3},
    "qwen2": {"model_type": "qwen2", **_SIZES, "use_sliding_window": True, "sliding_window": 4, "max_window_layers": 0},
    "qwen3": {"model_type": "qwen3", **_SIZES, "head_dim": 6, "tie_word_embeddings": True},
    "mixtral": {"model_type": "mixtral", **_SIZES, **_EXPERTS, "num_local_experts": 4},
    "qwen3_moe": {
        "model_type": "qwen3_moe",
        **_SIZES,
        **_EXPERTS,
        "num_experts": 4,
        "moe_intermediate_size": 12,
        "head_dim": 6,
    },
    "gpt2": {
        "model_type": "gpt2",
        "vocab_size": 40,
        "n_embd": 16,
        "n_layer": 2,
        "n_head": 4,
        "n_inner": 24,
        "n_positions": 8,
        "layer_norm_epsilon": 3e-4,
        "bos_token_id": 0,
        "eos_token_id": 0,
        "initializer_range": 0.2,
        **dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0),
    },
}
#: What every launch has besides the model, the schedule and the optimizer.
LOOP = "--seq-length 5 --micro-batch-size 6 --no-bias-swiglu-fusion --moe-token-dispatcher-type allgather"
COMMON = """
    --num-layers 2 --hidden-size 16 --num-attention-heads 4 --ffn-hidden-size 24 --vocab-size 40 --norm-epsilon 3e-4
    --make-vocab-size-divisible-by 1 --clip-grad 0 --init-method-std 0.2
"""
_ROPE = "--swiglu --normalization RMSNorm --position-embedding-type rope --rotary-base 500"
_GROUPED, _UNTIED = (
    f"{_ROPE} --group-query-attention --num-query-groups 2 --disable-bias-linear",
    "--untie-embeddings-and-output-weights",
)
_ROUTED = f"{_GROUPED} {_UNTIED} --num-experts 4 --moe-router-topk 2"
FLAGS = {
    "llama2": f"{_ROPE} {_UNTIED}",
    "llama3": f"{_GROUPED} --kv-channels 8 --rotary-base 50000 --use-rope-scaling --rope-scaling-factor 4",
    "mistral": f"{_GROUPED} {_UNTIED} --window-size 2,0",
    "qwen2": f"{_GROUPED} {_UNTIED} --add-qkv-bias --window-size 3,0",
    "qwen3": f"{_GROUPED} --qk-layernorm --kv-channels 6",
    "mixtral": _ROUTED,
    "qwen3_moe": f"{_ROUTED} --qk-layernorm --kv-channels 6 --moe-ffn-hidden-size 12 --moe-router-pre-softmax",
    "gpt2": "",
}


def in_trainer(name, **changes):
    return moves.saved("trainer", config={**CONFIGS[name], **changes})


def in_megatron(name, flags="", ranks=1, release=loops.LATEST, at=AT, **options):
    def train(folder):
        words = (LOOP, COMMON, RUN, FLAGS[name], flags, "--save", folder, f"--save-interval {at}")
        return loops.megatron(*words, ranks=ranks, release=release, save_at=at, tokens=37, **options)

    folder, unbroken = loops.once(train, "architectures", name, flags, ranks, release, at, options)
    return Saved(folder, folder, unbroken)


def convert(source, to, out, *flags):
    return as_json("convert", source, *(["--to", to] if to else []), "-o", out, *flags)


def megatron_flags(folder):
    return shlex.split((folder / "lrshim-megatron-flags.txt").read_text())


def resume_in_megatron(folder, flags="", **options):
    """With nothing of the model but the flags in the output."""
    return loops.megatron(LOOP, *megatron_flags(folder), flags, "--load", folder, tokens=37, **options)


def resume_in_trainer(folder, **options):
    """With nothing but the config, the weights and the arguments in the output."""
    arguments = folder / "lrshim-trainer-args.json"
    return loops.whole_run("trainer", load=folder, pretrained=folder, arguments_file=arguments, **options)
