"""torchtitan 0.4's Trainer, on the data that the loops of `moves_loop` train on."""

import itertools
import sys
from dataclasses import dataclass
from functools import partial

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy

from loops import shared_job, titan_patch

# isort: split
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.data.loader import BaseDataLoader
from torchtitan.components.data.types import TokenizedTrainingMicrobatch
from torchtitan.components.loss import ChunkedLossWrapper, CrossEntropyLoss
from torchtitan.components.optim import AdamW, LRSchedulersContainer, Optim, OptimizersContainer
from torchtitan.components.tokenizer import HuggingFaceTokenizer
from torchtitan.config.configs import DebugConfig, TrainingConfig
from torchtitan.config.loader import ConfigLoader
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.distributed import fsdp
from torchtitan.models.common import ComplexRoPE
from torchtitan.models.common.attention import VarlenInnerAttention
from torchtitan.models.llama3 import flavors
from torchtitan.trainer import Trainer

LENGTH = shared_job.LENGTH - 1


def _attend(self, q_THK, k_THK, v_THV, *, scale=None, **others):
    by_sample = (tensor.unflatten(0, (-1, LENGTH)) for tensor in (q_THK, k_THK, v_THV))
    return titan_patch.causal_attention(*by_sample, scale).flatten(0, 1)


VarlenInnerAttention.forward = _attend
# torchtitan 0.4 is written for torch 2.15. An earlier FSDP2 cannot keep single weights in float32, in which
# these runs compute anyway. It also takes only the data-parallel mesh, so these runs have no other parallelism.
fsdp.resolve_fsdp_mesh = lambda context: (init_device_mesh("cpu", (context.dp_shard,)), None)
fsdp.MixedPrecisionPolicy = lambda param_dtype_override_fn, **others: MixedPrecisionPolicy(**others)
HuggingFaceTokenizer.Config.build = lambda self, **others: None


class Loader(BaseDataLoader):
    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        first_step: int = 0

    def __init__(self, config, *, dp_world_size, dp_rank, num_tokens_per_microbatch, **others):
        self.ranks, self.rank, self.size = dp_world_size, dp_rank, num_tokens_per_microbatch // LENGTH
        self.done = config.first_step * shared_job.BATCH

    def __iter__(self):
        while True:
            indexes = itertools.count(self.done + self.rank, self.ranks)
            tokens = torch.stack([shared_job.sample(next(indexes)) for _ in range(self.size)])
            self.done += self.size * self.ranks
            count = self.size * LENGTH
            yield TokenizedTrainingMicrobatch(
                input=tokens[:, :-1].flatten(),
                labels=tokens[:, 1:].flatten(),
                positions=torch.arange(count) % LENGTH,
                padding_mask=torch.zeros(count, dtype=torch.bool),
                loss_token_counts=torch.tensor(count),
                routing_token_counts=torch.tensor([count]),
            )

    def state_dict(self):
        return {"done": self.done, "dp_world_size": self.ranks}

    def load_state_dict(self, state):
        self.done = state["done"]


def small_llama(parallelism):
    model = flavors.build_model_config("debugmodel", parallelism=parallelism, seq_len=LENGTH)
    model.dim = model.tok_embeddings.embedding_dim = model.lm_head.in_features = model.norm.normalized_shape = 32
    model.vocab_size = model.tok_embeddings.num_embeddings = model.lm_head.out_features = 40
    model.layers = flavors._build_llama3_layers(
        n_layers=2,
        dim=32,
        n_heads=4,
        n_kv_heads=2,
        hidden_dim=24,
        rope=ComplexRoPE.Config(dim=8, max_context_length=LENGTH, theta=500, scaling="llama"),
        attn_backend="varlen",
        enable_sp=parallelism.enable_sequence_parallel,
    )
    return model


def own_config(request):
    """A user's config. A run that resumes a conversion has the debug model and defaults, which its recipe replaces."""
    parallelism = ParallelismConfig()
    micro_batch = request.get("micro_batch", shared_job.BATCH // request["ranks"])
    config = Trainer.Config(
        model=flavors.build_model_config("debugmodel", parallelism=parallelism, seq_len=LENGTH),
        parallelism=parallelism,
        loss=CrossEntropyLoss.Config(global_vocab_size=2048),
        dataloader=Loader.Config(first_step=request.get("start", 0)),
        training=TrainingConfig(
            num_tokens_per_microbatch_per_dp_rank=micro_batch * LENGTH,
            max_context_length=LENGTH,
            disable_cuda_graphs=True,
        ),
        activation_remat=None,
        debug=DebugConfig(seed=0, enable_structured_logging=False),
        dump_folder=request.get("save", request["store"] + ".out"),
    )
    if "save_at" in request:
        config.checkpointer = CheckpointManager.Config(interval=request["save_at"])
    if request.get("chunked_loss"):
        config.loss = ChunkedLossWrapper.Config(loss_fn=config.loss, num_chunks=2)
    if "recipe" in request:
        sys.path.insert(0, request["recipe"])
        from lrshim_recipe import resume

        return resume(config)
    config.model, config.loss.global_vocab_size = small_llama(parallelism), 40
    adamw = AdamW.Config(
        pattern=".*", lr=request.get("lr", shared_job.PEAK), weight_decay=shared_job.DECAY, **shared_job.ADAM
    )
    schedule = request.get("schedule", {"warmup_steps": 3, "decay_type": "cosine", "min_lr_factor": 0.1})
    config.optim = Optim.Config(
        optimizer=OptimizersContainer.Config(optimizers=[adamw]), lr_scheduler=LRSchedulersContainer.Config(**schedule)
    )
    config.training.steps = request.get("steps", shared_job.UPDATES)
    config.training.mixed_precision_param = "float32"
    config.debug.save_config_file = "job.json"
    return config


def run(request, updates):
    titan_patch.join_the_job(request)
    sys.modules[__name__].requested = partial(own_config, request)
    trainer = ConfigLoader().load(["--module", __name__, "--config", "requested"]).build()
    titan_patch.recording(trainer, trainer.engine.optim.optimizers, updates)
    if request.get("seed_checkpoint"):
        trainer.engine.save_checkpoint(last_step=True)
    else:
        trainer.train()
    trainer.close()
