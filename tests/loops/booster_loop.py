"""ColossalAI's Booster with its ZeRO, Gemini and hybrid plugins, on the job of shared_job.py.

The devices and HybridAdam's kernel are replaced. The plugins, their optimizers and their checkpoint code are
ColossalAI's. Its own policies are for transformers 4, so the hybrid plugin gets a policy that is written here.
"""

import os
from pathlib import Path
from types import SimpleNamespace

import torch
import torch._dynamo
import torch.distributed as dist
import transformers
from colossalai.accelerator import get_accelerator
from colossalai.booster import Booster
from colossalai.booster.plugin import GeminiPlugin, HybridParallelPlugin, LowLevelZeroPlugin
from colossalai.nn.optimizer import HybridAdam, cpu_adam
from colossalai.shardformer import layer
from colossalai.shardformer.policies.base_policy import ModulePolicyDescription, Policy, SubModuleReplacementDescription
from colossalai.zero.gemini.chunk import Chunk
from transformers import GPT2LMHeadModel, LlamaForCausalLM

import lrshim.colossalai
from loops import no_gpu
from loops.shared_job import ADAM, PEAK, UPDATES, batch, groups_of, loss_of, model_for, record


class _AdamKernel:
    def __init__(self, *settings):
        assert settings[-1], "only AdamW"

    def step(self, step, lr, beta1, beta2, eps, decay, corrects, weight, gradient, mean, square, scale):
        assert corrects
        gradient = gradient.float() / (scale if scale > 0 else 1)
        mean.lerp_(gradient, 1 - beta1)
        square.lerp_(gradient**2, 1 - beta2)
        spread = (square / (1 - beta2 ** int(step))).sqrt() + eps
        weight.mul_(1 - lr * decay).addcdiv_(mean, spread, value=-lr / (1 - beta1 ** int(step)))


def _replace_cuda():
    no_gpu.install()
    cpu_adam.CPUAdamLoader = lambda: SimpleNamespace(load=lambda: SimpleNamespace(CPUAdamOptimizer=_AdamKernel))
    device = get_accelerator()
    device._name, dist.is_hccl_available = "cuda", lambda: False
    close = Chunk.close_chunk

    def close_on_the_device(chunk):  # Gemini would take every shard for an offloaded one
        chunk.shard_device, chunk.pin_memory = SimpleNamespace(type="cuda"), False
        close(chunk)

    Chunk.close_chunk, Chunk.shard_move = close_on_the_device, no_gpu.nothing
    device.Stream = device.Event = device.current_stream = no_gpu.Inert
    device.stream, device.synchronize, device.empty_cache = torch.cuda.stream, no_gpu.nothing, no_gpu.nothing
    device.get_rng_state, device.set_rng_state = torch.cuda.get_rng_state, torch.cuda.set_rng_state
    device.manual_seed, device.current_device = torch.manual_seed, lambda: "cpu"


def _replaced(**targets):
    return [
        SubModuleReplacementDescription(name.replace("__", "."), kind, kwargs)
        for name, (kind, kwargs) in targets.items()
    ]


class TinyPolicy(Policy):
    """Splits the MLPs and the vocabulary over the tensor-parallel ranks, and a Llama's layers over the stages."""

    def config_sanity_check(self):
        pass

    def preprocess(self):
        return self.model

    postprocess = preprocess

    def module_policy(self):
        model, policy = self.model, {}
        if self.shard_config.tensor_parallel_size > 1 and isinstance(model, GPT2LMHeadModel):
            attention, width = model.transformer.h[0].attn, model.config.n_embd
            modules = _replaced(
                c_attn=(layer.GPT2FusedLinearConv1D_Col, {"split_sizes": [width] * 3}),
                c_proj=(layer.GPT2FusedLinearConv1D_Row, {}),
            )
            sizes = {"split_size": width // self.shard_config.tensor_parallel_size}
            policy[type(attention)] = ModulePolicyDescription(sizes, sub_module_replacement=modules)
        elif self.shard_config.tensor_parallel_size > 1:
            columns, padded = (layer.Linear1D_Col, {}), {"make_vocab_size_divisible_by": 4}
            mlp = _replaced(gate_proj=columns, up_proj=columns, down_proj=(layer.Linear1D_Row, {}))
            ends = _replaced(
                model__embed_tokens=(layer.VocabParallelEmbedding1D, padded),
                lm_head=(layer.VocabParallelLMHead1D, {**padded, "gather_output": True}),
            )
            policy[type(model.model.layers[0].mlp)] = ModulePolicyDescription(sub_module_replacement=mlp)
            policy[LlamaForCausalLM] = ModulePolicyDescription(sub_module_replacement=ends)
        elif not self.pipeline_stage_manager:
            padded = {"make_vocab_size_divisible_by": 8}
            ends = _replaced(
                model__embed_tokens=(layer.PaddingEmbedding, padded), lm_head=(layer.PaddingLMHead, padded)
            )
            policy[LlamaForCausalLM] = ModulePolicyDescription(sub_module_replacement=ends)
        if stages := self.pipeline_stage_manager:
            method = {
                "forward": lambda own, input_ids=None, hidden_states=None: _stage(own, stages, input_ids, hidden_states)
            }
            self.append_or_create_method_replacement(method, policy, LlamaForCausalLM)
        return policy

    def get_held_layers(self):
        inner = self.model.model
        if self.pipeline_stage_manager.is_first_stage():
            return [inner.embed_tokens, inner.layers[0], inner.rotary_emb]
        return [inner.layers[1], inner.norm, self.model.lm_head, inner.rotary_emb]

    def get_shared_params(self):
        return []


def _stage(model, stages, tokens, hidden):
    inner = model.model
    hidden = inner.embed_tokens(tokens) if stages.is_first_stage() else hidden
    positions = inner.rotary_emb(hidden, torch.arange(hidden.shape[1])[None])
    hidden = inner.layers[stages.stage](hidden, position_embeddings=positions)
    return {"hidden_states": hidden} if stages.is_first_stage() else {"logits": model.lm_head(inner.norm(hidden))}


def plugin_for(request):
    options = request.get("options", {})
    if request["plugin"] == "zero":
        return LowLevelZeroPlugin(**{"precision": "fp32", "overlap_communication": False, **options})
    if request["plugin"] == "gemini":
        return GeminiPlugin(**{"precision": "bf16", "min_chunk_size_m": 1e-3, "search_range_m": 1e-3, **options})
    own = {"tp_size": 1, "pp_size": 1, "precision": "fp32", "microbatch_size": 3, "overlap_communication": False}
    return HybridParallelPlugin(**{**own, "overlap_p2p": False, **options}, custom_policy=TinyPolicy())


def scheduler_for(optimizer, request):
    if "scheduler" not in request:
        return transformers.get_cosine_schedule_with_warmup(optimizer, 3, UPDATES)
    framework, _, name = request["scheduler"].partition(".")
    # The adapter plays AnnealingLR, which only ColossalAI's tutorial has.
    return getattr(lrshim.colossalai if framework == "colossalai" else transformers, name)(
        optimizer, **request["settings"]
    )


def load(booster, folder, model, optimizer, scheduler, strict):
    def first(*names):
        return str(next(path for path in (Path(folder, name) for name in names) if path.exists()))

    booster.load_model(model, first("model", "model.safetensors", "model.bin"), strict=strict)
    booster.load_optimizer(optimizer, first("optimizer", "optimizer.pt"))
    booster.load_lr_scheduler(scheduler, first("lr_scheduler", "scheduler.pt"))


def save(booster, folder, model, optimizer, scheduler, is_sharded):
    folder.mkdir(exist_ok=True)
    names = ("model", "optimizer") if is_sharded else ("model.bin", "optimizer.pt")
    booster.save_model(model, str(folder / names[0]), shard=is_sharded, size_per_shard=0.004)
    booster.save_optimizer(optimizer, str(folder / names[1]), shard=is_sharded, size_per_shard=0.008)
    booster.save_lr_scheduler(scheduler, str(folder / "lr_scheduler"))
    dist.barrier()


def run(request, updates):
    _replace_cuda()
    rank, ranks = request["rank"], request["ranks"]
    os.environ.update(LOCAL_RANK=str(rank))
    dist.init_process_group("gloo", store=dist.FileStore(request["store"], ranks), rank=rank, world_size=ranks)
    plugin, bare = plugin_for(request), model_for(request)
    booster = Booster(plugin=plugin)
    optimizer = HybridAdam(groups_of(bare, request), lr=PEAK, **({} if "load" in request else ADAM))
    model, optimizer, _, _, scheduler = booster.boost(bare, optimizer, lr_scheduler=scheduler_for(optimizer, request))
    if "load" in request:
        load(booster, request["load"], model, optimizer, scheduler, request.get("strict", True))
    group = getattr(plugin, "dp_group", None)
    data = {"rank": dist.get_rank(group), "ranks": dist.get_world_size(group)}
    for update in range(request.get("start", 0), request.get("until", UPDATES)):
        if update == request.get("save_at"):
            save(booster, Path(request["save"]), model, optimizer, scheduler, request.get("shard", True))
            if not rank:
                bare.config.save_pretrained(f"{request['save']}.weights")
        tokens = batch(update, data)
        if (stages := getattr(plugin, "pp_size", 1)) > 1:
            made = booster.execute_pipeline(
                iter([{"input_ids": tokens}]),
                model,
                lambda out, own: loss_of(out["logits"], own["input_ids"]),
                optimizer,
            )
            loss = torch.zeros(()) if made["loss"] is None else stages * made["loss"].reshape(())
        else:
            booster.backward(loss := loss_of(model(tokens).logits, tokens), optimizer)
        record(updates, loss, optimizer)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
