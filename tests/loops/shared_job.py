"""The model and the data that every loop of a move has in common."""

import torch
import torch.distributed as dist
import transformers

from loops import converter

BATCH, LENGTH, VOCABULARY, UPDATES = 12, 6, 37, 14
ADAM = {"betas": (0.8, 0.95), "eps": 1e-6}
PEAK, DECAY = 2e-2, 0.1
_COMMON = {"vocab_size": VOCABULARY, "hidden_size": 12, "num_hidden_layers": 2, "num_attention_heads": 3}
_COMMON |= {"intermediate_size": 23, "max_position_embeddings": 8, "bos_token_id": 0, "eos_token_id": 0}
#: The sizes are odd, so that ZeRO pads.
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**_COMMON, num_key_value_heads=1, tie_word_embeddings=False),
    "tied": lambda: transformers.LlamaConfig(**_COMMON, num_key_value_heads=1, tie_word_embeddings=True),
    "as megatron's llama": lambda: transformers.LlamaConfig(**converter.LLAMA),
    "as megatron's gpt2": lambda: transformers.GPT2Config(**converter.GPT2),
    "neox": lambda: transformers.GPTNeoXConfig(**_COMMON, rotary_pct=0.5),
    "experts": lambda: transformers.MixtralConfig(
        **{**_COMMON, "intermediate_size": 8}, num_key_value_heads=1, num_local_experts=3
    ),
}


def model_for(request):
    """A resumed run starts from other weights, so that it has to load them. A frozen base stays the same."""
    kind = request.get("model", "llama")
    torch.manual_seed(1 if request.get("load") and kind not in ("lora", "frozen") else 0)
    config = CONFIGS.get(kind, CONFIGS["llama"])()
    if "sizes" in request:
        config = transformers.LlamaConfig(**{**_COMMON, **request["sizes"]})
    if "config" in request:
        config = transformers.AutoConfig.for_model(**request["config"])
    model = transformers.AutoModelForCausalLM.from_config(config)
    if request.get("pretrained"):
        model, found = transformers.AutoModelForCausalLM.from_pretrained(
            request["pretrained"], output_loading_info=True
        )
        assert not (found["missing_keys"] or found["unexpected_keys"] or found["mismatched_keys"]), found
        model.train()
    if request.get("weights"):
        # Only the state: under bmtrain's patches, a loaded model's rotary buffer is never set.
        model.load_state_dict(type(model).from_pretrained(request["weights"], dtype=torch.float32).state_dict())
    if kind == "frozen":
        model.model.layers[0].requires_grad_(False)
    if kind == "lora":
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=3, target_modules=["q_proj", "v_proj", "o_proj"]))
    if request.get("adapter"):
        model.load_adapter(request["adapter"], "default", is_trainable=True)
    return model


def _is_a_vector(parameter):
    return len(getattr(parameter, "_original_shape", parameter.shape)) == 1  # bmtrain's are flat


def groups_of(model, request):
    named = [(name, p) for name, p in model.named_parameters() if p.requires_grad or request.get("with_frozen")]
    decay = request.get("decay", DECAY)
    if "groups" in request:  # as a conversion has recorded them
        by_name = dict(named)
        return [
            {
                "params": [by_name[name] for name in group["parameters"]],
                "lr": group["initial_lr"],
                "weight_decay": group["weight_decay"],
            }
            for group in request["groups"]
        ]
    if "embedding_lr" in request:
        apart = [(name, p) for name, p in named if "embed" in name or "lm_head" in name]
        rest = [p for name, p in named if name not in dict(apart)]
        return [
            {"params": [p for p in rest if not _is_a_vector(p)], "weight_decay": decay},
            {"params": [p for p in rest if _is_a_vector(p)], "weight_decay": 0.0},
            {"params": [p for _, p in apart], "weight_decay": decay, "lr": request["embedding_lr"]},
        ]
    if request.get("one_group"):
        return [{"params": [p for _, p in named], "weight_decay": decay}]
    exempt = [p for _, p in named if _is_a_vector(p)]
    decayed = [p for _, p in named if not _is_a_vector(p)]
    return [{"params": decayed, "weight_decay": decay}, {"params": exempt, "weight_decay": 0.0}]


def sample(index):
    return (7 * index + (1 + index % 5) * torch.arange(LENGTH)) % VOCABULARY


def batch(update, request):
    indexes = range(update * BATCH + request["rank"], (update + 1) * BATCH, request["ranks"])
    return torch.stack([sample(index) for index in indexes])


def loss_of(logits, tokens):
    return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1).float(), tokens[:, 1:].flatten())


def record(updates, loss, optimizer):
    total = loss.detach().clone()
    dist.all_reduce(total)
    used = {key: [float(group[key]) for group in optimizer.param_groups] for key in ("lr", "weight_decay")}
    updates.append({**used, "loss": total.item() / dist.get_world_size(), "samples": BATCH})
