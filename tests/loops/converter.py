"""A weight converter between Megatron and transformers, for one Llama and one GPT-2. It is not lrshim's."""

import re
from pathlib import Path

import torch
from safetensors.torch import load_file

HIDDEN, HEADS, GROUPS, HEAD = 16, 4, 2, 4
_TOKENS = {"vocab_size": 40, "bos_token_id": 0, "eos_token_id": 0}
LLAMA = {"hidden_size": HIDDEN, "num_hidden_layers": 2, "num_attention_heads": HEADS, "num_key_value_heads": GROUPS}
LLAMA |= {"intermediate_size": 24, "rms_norm_eps": 1e-5, "tie_word_embeddings": False, **_TOKENS}
GPT2 = {"n_embd": HIDDEN, "n_layer": 2, "n_head": HEADS, "n_inner": 24, "n_positions": 8, "activation_function": "gelu"}
GPT2 |= {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, **_TOKENS}
_LLAMA_NAMES = {
    "embedding.word_embeddings": "model.embed_tokens",
    "output_layer": "lm_head",
    "decoder.final_layernorm": "model.norm",
    "decoder.layers": "model.layers",
    "pre_mlp_layernorm": "post_attention_layernorm",
    "self_attention.linear_proj": "self_attn.o_proj",
    "self_attention.linear_qkv": "self_attn.QKV",
    "linear_fc1": "FC1",
    "linear_fc2": "down_proj",
}
_GPT2_NAMES = {
    "embedding.word_embeddings": "transformer.wte",
    "embedding.position_embeddings": "transformer.wpe",
    "decoder.final_layernorm": "transformer.ln_f",
    "decoder.layers": "transformer.h",
    "input_layernorm": "ln_1",
    "pre_mlp_layernorm": "ln_2",
    "self_attention.linear_proj": "attn.c_proj",
    "self_attention.linear_qkv": "attn.c_attn",
    "linear_fc1": "c_fc",
    "linear_fc2": "c_proj",
}


def _renamed(name, is_llama):
    for old, new in (_LLAMA_NAMES if is_llama else _GPT2_NAMES).items():
        name = name.replace(old, new)
    return name


def _pieces(name, tensor, is_llama):
    """transformers' tensors for one whole tensor of Megatron's."""
    name = _renamed(name, is_llama)
    if "QKV" in name:
        parts = tensor.view(GROUPS, -1, HIDDEN).split([HEADS // GROUPS * HEAD, HEAD, HEAD], 1)
        return {
            name.replace("QKV", f"{kind}_proj"): part.flatten(0, 1) for kind, part in zip("qkv", parts, strict=True)
        }
    if "FC1" in name:
        return {
            name.replace("FC1", kind): part
            for kind, part in zip(("gate_proj", "up_proj"), tensor.chunk(2), strict=True)
        }
    if "c_attn" in name:
        tensor = tensor.unflatten(0, (HEADS, 3, HEAD)).transpose(0, 1).flatten(0, 2)
    if re.search("embed_tokens|lm_head|wte", name):
        tensor = tensor[: _TOKENS["vocab_size"]]
    return {name: tensor.t() if ".c_" in name else tensor}


def out_of_megatron(prefix, is_llama):
    """From what each rank of a run has written of its parameters."""
    stages, state = {}, {}
    for path in sorted(Path(prefix).parent.glob(Path(prefix).name + ".?-?")):
        stages.setdefault(int(path.name[-3]), []).append(torch.load(path, weights_only=False))
    for stage, ranks in stages.items():
        for name in ranks[0].keys() - (set() if is_llama else {"output_layer.weight"}):
            parts = [rank[name].data for rank in ranks]
            if re.search(r"norm|position|(proj|fc2)\.bias", name):
                whole = parts[0]
            elif is_llama and "fc1" in name:
                whole = torch.cat([part.chunk(2)[half] for half in (0, 1) for part in parts])
            else:
                whole = torch.cat(parts, 1 if re.search("proj|fc2", name) else 0)
            state |= _pieces(name.replace("layers.0", f"layers.{stage}"), whole, is_llama)
    return {name: tensor.contiguous().clone() for name, tensor in state.items()}


def into_megatron(model, folder):
    """For a model on one rank. Rows of padding are 0."""
    state = load_file(f"{folder}/model.safetensors")
    for name, parameter in model.named_parameters():
        places = torch.arange(parameter.numel()).view(parameter.shape)
        parameter.data.zero_()
        for theirs, where in _pieces(name, places, "lm_head.weight" in state).items():
            parameter.data.view(-1)[where.flatten()] = state[theirs].flatten().to(parameter.dtype)
