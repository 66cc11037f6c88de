"""DeepSpeed's pipeline engine on a small tensor-parallel GPT, under the names of Megatron-DeepSpeed or GPT-NeoX.

`fork` is "megatron" (gated MLP, with universal_checkpoint_info), "bloom" (no record), "neox", or "script" (no `args`).
"""

import json
import os
from argparse import Namespace
from functools import partial
from pathlib import Path

import deepspeed
import torch
import torch._dynamo
import torch.distributed as dist
from deepspeed.checkpoint import ds_to_universal
from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec
from deepspeed.runtime.pipe.topology import PipelineParallelGrid, PipeModelDataParallelTopology
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from torch import nn
from torch.nn import functional

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or it compiles for minutes
deepspeed.get_accelerator().is_fp16_supported = lambda: True
BATCH, LENGTH, VOCABULARY, HIDDEN, HEADS, INNER, LAYERS, UPDATES = 12, 6, 40, 16, 4, 12, 2, 14
TP = Namespace(group=None, rank=0, size=1)


class _Enter(torch.autograd.Function):
    forward = staticmethod(lambda context, values: values.view_as(values))
    backward = staticmethod(lambda context, gradient: _summed(gradient))


class _Leave(torch.autograd.Function):
    forward = staticmethod(lambda context, values: _summed(values))
    backward = staticmethod(lambda context, gradient: gradient)


def _summed(values):
    total = values.float().clone()
    dist.all_reduce(total, group=TP.group)
    return total.to(values.dtype)


def sliced(shape, axis, parts=1):
    """A module with this rank's slice of a random weight."""
    module = nn.Module()
    whole = 0.3 * torch.randn(shape)
    module.weight = nn.Parameter(torch.cat([p.chunk(TP.size, axis)[TP.rank] for p in whole.chunk(parts, axis)], axis))
    return module


def linear(inputs, outputs, axis, parts=1):
    module = sliced((outputs, inputs), axis, parts)
    module.bias = nn.Parameter(torch.zeros(module.weight.shape[0]))
    return module


def by_rows(module, values):
    return functional.linear(_Enter.apply(values), module.weight, module.bias)


def logits_of(weight, values):
    own, rows = functional.linear(_Enter.apply(values), weight), len(weight)
    return _Leave.apply(functional.pad(own, (TP.rank * rows, VOCABULARY - (TP.rank + 1) * rows)))


class Embedding(nn.Module):
    def __init__(self, has_positions):
        super().__init__()
        self.word_embeddings = sliced((VOCABULARY, HIDDEN), 0)
        self.position_embeddings = nn.Embedding(LENGTH, HIDDEN) if has_positions else None

    @property
    def word_embeddings_weight(self):
        return self.word_embeddings.weight

    def forward(self, tokens):
        weight = self.word_embeddings.weight
        chosen = functional.one_hot(tokens, VOCABULARY).chunk(TP.size, -1)[TP.rank].to(weight.dtype)
        values = _Leave.apply(chosen @ weight)
        return values + self.position_embeddings.weight if self.position_embeddings else values


class Block(nn.Module):
    def __init__(self, request):
        super().__init__()
        self.is_gated, self.is_parallel = request["fork"] == "megatron", request.get("gpt_j_residual", False)
        self.input_layernorm, self.post_attention_layernorm = nn.LayerNorm(HIDDEN), nn.LayerNorm(HIDDEN)
        self.name = "attention" if request["fork"] == "neox" else "self_attention"
        attention = {"query_key_value": linear(HIDDEN, 3 * HIDDEN, 0), "dense": linear(HIDDEN, HIDDEN, 1)}
        self.add_module(self.name, nn.ModuleDict(attention))
        parts = 2 if self.is_gated else 1
        self.mlp = nn.ModuleDict(
            {"dense_h_to_4h": linear(HIDDEN, parts * INNER, 0, parts), "dense_4h_to_h": linear(INNER, HIDDEN, 1)}
        )

    def attend(self, values):
        attention = getattr(self, self.name)
        heads = by_rows(attention.query_key_value, self.input_layernorm(values)).unflatten(-1, (HEADS // TP.size, -1))
        mixed = functional.scaled_dot_product_attention(*heads.transpose(1, 2).chunk(3, -1), is_causal=True)
        return self.leave(attention.dense, mixed.transpose(1, 2).flatten(2))

    def feed(self, values):
        inner = by_rows(self.mlp.dense_h_to_4h, self.post_attention_layernorm(values))
        gate, up = inner.chunk(2, -1)
        return self.leave(
            self.mlp.dense_4h_to_h, functional.silu(gate) * up if self.is_gated else functional.gelu(inner)
        )

    def leave(self, module, values):
        if self.is_parallel:  # GPT-NeoX adds the bias before the sum over the ranks
            return _Leave.apply(functional.linear(values, module.weight, module.bias))
        return _Leave.apply(functional.linear(values, module.weight)) + module.bias

    def forward(self, values):
        attended = values + self.attend(values)
        return attended + self.feed(values if self.is_parallel else attended)


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.final_linear = sliced((VOCABULARY, HIDDEN), 0)

    def forward(self, values):
        return logits_of(self.final_linear.weight, values)


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(HIDDEN)

    def forward(self, values):
        return self.norm(values)


def layers(request):
    blocks = [LayerSpec(Block, request) for _ in range(LAYERS)]
    if request["fork"] == "neox":
        return [LayerSpec(Embedding, False), lambda x: x, *blocks, lambda x: x, LayerSpec(Norm), LayerSpec(Head)]
    tied = {"key": "embed", "typename": Embedding, "has_positions": True, "tied_weight_attr": "word_embeddings_weight"}
    head = TiedLayerSpec(**tied, forward_fn=lambda module, values: logits_of(module.word_embeddings.weight, values))
    return [lambda x: x, TiedLayerSpec(**tied), *blocks, LayerSpec(nn.LayerNorm, HIDDEN), head]


class WithoutAPipeline(nn.Module):
    """As Megatron-DeepSpeed builds and saves its model with --no-pipeline-parallel."""

    def __init__(self, request):
        super().__init__()
        blocks = nn.Sequential(*(Block(request) for _ in range(LAYERS)))
        encoder = nn.ModuleDict({"layers": blocks, "final_layernorm": nn.LayerNorm(HIDDEN)})
        self.language_model = nn.ModuleDict({"embedding": Embedding(True), "encoder": encoder})

    def forward(self, tokens):
        embedding, encoder = self.language_model.values()
        values = encoder.final_layernorm(encoder.layers(embedding(tokens)))
        return loss_of(logits_of(embedding.word_embeddings.weight, values), tokens)

    def state_dict(self, **options):
        return {"language_model": {name: module.state_dict() for name, module in self.language_model.items()}}


#: As Megatron-DeepSpeed records it for a gated model with tied embeddings.
INFO = {
    "universal_checkpoint_version": 0.2,
    "original_vocab_size": VOCABULARY,
    "vocabulary_parameter_patterns": [r"tied_modules.embed.word_embeddings.weight"],
    "pipeline_replicated_parameter_patterns": [r"tied_modules.embed.\w+_embeddings.weight"],
    "tp_replicated_parameter_patterns": [
        *(
            rf"\d+.{norm}{key}"
            for norm in ("input_layernorm.", "post_attention_layernorm.", "")
            for key in ("weight", "bias")
        ),
        *(
            r"tied_modules.embed.position_embeddings.weight",
            r"\d+.self_attention.dense.bias",
            r"\d+.mlp.dense_4h_to_h.bias",
        ),
    ],
    "parameter_with_row_parallelism_patterns": [r"\d+.mlp.dense_4h_to_h.weight", r"\d+.self_attention.dense.weight"],
    "parameter_with_2_sub_params_cat_dim_0": [r"\d+.mlp.dense_h_to_4h.weight", r"\d+.mlp.dense_h_to_4h.bias"],
}


def client_state(request, step):
    sizes = {"hidden_size": HIDDEN, "padded_vocab_size": VOCABULARY}
    state = {"iteration": step, "torch_rng_state": torch.get_rng_state()}
    if request["fork"] == "neox":
        return {**state, "args": {**sizes, "model_parallel_size": TP.size}}
    if request["fork"] == "script":
        return {"universal_checkpoint_info": {**INFO, "parameter_with_2_sub_params_cat_dim_0": []}}
    counts = {"consumed_train_samples": step * BATCH, "global_batch_size": BATCH, "train_iters": UPDATES}
    arguments = Namespace(**sizes, **counts, tensor_model_parallel_size=TP.size, params_dtype=torch.float32)
    return {
        **state,
        "args": arguments,
        **({"universal_checkpoint_info": INFO} if request["fork"] == "megatron" else {}),
    }


def loss_of(logits, tokens):
    return functional.cross_entropy(logits[:, :-1].flatten(0, 1).float(), tokens[:, 1:].flatten())


def tokens_of(index):
    """The samples of shared_job.py, which is slow to import."""
    return (7 * index + (1 + index % 5) * torch.arange(LENGTH)) % 37


def build(request):
    tp, pp = request.get("tp", 1), request.get("pp", 1)
    topology = PipeModelDataParallelTopology(pp, tp, request["ranks"] // (tp * pp))
    for ranks in topology.get_axis_comm_lists("model"):
        group = dist.new_group(ranks)
        if request["rank"] in ranks:
            TP.group, TP.rank, TP.size = group, ranks.index(request["rank"]), tp
    seeds = {"seed_layers": True, "seed_fn": torch.manual_seed, "base_seed": 100 * ("load" in request)}
    if request.get("has_a_pipeline", True):
        own = {"topology": topology, "loss_fn": loss_of, "partition_method": "type:Block"}
        model, grid = PipelineModule(layers(request), **own, **seeds), None
    else:
        torch.manual_seed(seeds["base_seed"])
        model, grid = WithoutAPipeline(request), PipelineParallelGrid(topology)
    groups = [
        {"params": [p for p in model.parameters() if (p.dim() > 1) == is_decayed], "wd_mult": float(is_decayed)}
        for is_decayed in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, **({} if "load" in request else {"betas": (0.8, 0.95), "eps": 1e-4}))
    steps = (3 * BATCH, UPDATES * BATCH, "cosine", 0.1, 0.1, UPDATES * BATCH, "constant")
    scheduler = OptimizerParamScheduler(optimizer, 0.0, 2e-2, 1e-3, *steps)
    config = {
        "train_batch_size": BATCH,
        "train_micro_batch_size_per_gpu": 6,
        "zero_optimization": {"stage": 1},
        "gradient_clipping": 0.0,
        "pipeline": {"pipe_partitioned": False, "grad_partitioned": False},
        **({"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}} if request.get("bf16") else {}),
        **({"fp16": {"enabled": True, "initial_scale_power": 8}} if request.get("fp16") else {}),
        **request.get("launch", {}),
    }
    return deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config, mpu=grid)[0]


def train_on(engine, batches):
    if isinstance(engine.module, PipelineModule):
        return engine.train_batch(iter([(tokens, tokens) for tokens in batches]))
    total = 0
    for tokens in batches:
        engine.backward(loss := engine(tokens))
        engine.step()
        total += loss.detach() / len(batches)
    return total


def train(request, updates):
    engine = build(request)
    engine.lr_scheduler.step = partial(engine.lr_scheduler.step, increment=BATCH)  # the engine gives no count
    if "load" in request:
        _, loaded = engine.load_checkpoint(request["load"])
        assert request["fork"] == "script" or (loaded["args"] and loaded["iteration"] == engine.global_steps)
        if request["fork"] == "neox":  # as its check_checkpoint_args does
            assert loaded["args"].items() <= client_state(request, 0)["args"].items()
    for step in range(engine.global_steps, request.get("until", UPDATES)):
        if step == request.get("save_at"):
            engine.save_checkpoint(request["save"], client_state=client_state(request, step))
            if request["fork"] == "neox" and not request["rank"]:
                configs = Path(request["save"], f"global_step{step}", "configs")
                configs.mkdir()
                (configs / "model.yml").write_text(json.dumps({"gpt-j-residual": request.get("gpt_j_residual", False)}))
        own = range(step * BATCH + engine.mpu.data_parallel_id, (step + 1) * BATCH, engine.mpu.data_parallel_size)
        batches = torch.stack(list(map(tokens_of, own))).split(6)
        used = {key: [float(group[key]) for group in engine.optimizer.param_groups] for key in ("lr", "weight_decay")}
        loss = train_on(engine, batches)
        updates.append({**used, "loss": loss.item(), "samples": BATCH})


def run(request, updates):
    if "to_universal" in request:
        options = {"num_extract_workers": 1, "num_merge_workers": 1, "keep_temp_folder": False, "strict": True}
        paths = {"input_folder": request["to_universal"], "output_folder": request["out"]}
        return ds_to_universal.main(Namespace(**paths, **options, inject_missing_state=False))
    rank, ranks = request["rank"], request["ranks"]
    os.environ.update(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(ranks))
    dist.init_process_group("gloo", store=dist.FileStore(request["store"], ranks), rank=rank, world_size=ranks)
    deepspeed.init_distributed("gloo")
    return train(request, updates)
