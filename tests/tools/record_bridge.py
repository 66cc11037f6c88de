"""Records tiny checkpoints of Megatron-Bridge's own `pretrain()`, with the losses of the unbroken runs.

    pip install --no-deps --ignore-requires-python --target SITE megatron-bridge==0.6.2
    pip install --no-deps --target SITE omegaconf==2.3.0 antlr4-python3-runtime==4.9.3 hydra-core
    PYTHONPATH=tests:SITE:.venv/megatron/0.19.2 python tests/tools/record_bridge.py SITE NAME

NAME is a key of MODELS. The layers are Megatron's local ones, and the CPU stands in for the GPU as in tests/loops.
"""

import json
import os
import sys
import tarfile
import tempfile
from dataclasses import dataclass, fields
from pathlib import Path

os.environ.update(TORCHDYNAMO_DISABLE="1", RANK="0", WORLD_SIZE="1", LOCAL_RANK="0", GLOO_SOCKET_IFNAME="lo")

import absent_packages
import torch
import transformers.modeling_utils  # noqa: F401 - before the stand-ins, which it would take for the real packages

from loops import megatron_patch

megatron_patch.install()
SITE, NAME = Path(sys.argv[1]), sys.argv[2]
absent_packages.stand_in_for(
    "nvidia_resiliency_ext",
    "modelopt",
    "transformer_engine",
    "wandb",
    "datasets",
    "megatron.energon",
    "megatron.core.post_training",
)
for package in ("bridge", "bridge.models", "bridge.models.conversion"):
    made = absent_packages.without_its_init(f"megatron.{package}", SITE / "megatron" / package.replace(".", "/"))
    made.__getattr__ = lambda name: absent_packages._made(name) if name[0].isupper() else object().missing

from megatron.bridge.models.gpt_provider import GPTModelProvider, local_layer_spec  # noqa: E402
from megatron.bridge.models.transformer_config import TransformerConfig  # noqa: E402
from megatron.bridge.training import config, pretrain, setup, train  # noqa: E402
from megatron.training.models.gpt import GPTModelConfig  # noqa: E402

DATA = Path(__file__).parents[1] / "data/nvidia-trainers"
SIZES = {"num_layers": 2, "hidden_size": 8, "num_attention_heads": 2, "ffn_hidden_size": 12, "vocab_size": 40}
PLAIN = {"seq_length": 5, "hidden_dropout": 0.0, "attention_dropout": 0.0, "init_method_std": 0.2}
PLAIN |= dict.fromkeys(("masked_softmax_fusion", "cross_entropy_loss_fusion", "gradient_accumulation_fusion"), False)
LLAMA = {"normalization": "RMSNorm", "activation_func": torch.nn.functional.silu, "gated_linear_unit": True}
LLAMA |= {"position_embedding_type": "rope", "rotary_base": 500, "add_bias_linear": False, "num_query_groups": 1}
LLAMA |= {"share_embeddings_and_output_weights": False, "layernorm_epsilon": 3e-4}
MODELS = {
    "llama": {**LLAMA, "rope_scaling": True, "rope_scaling_factor": 4.0},
    "experts": {**LLAMA, "num_moe_experts": 2, "moe_router_topk": 2, "moe_token_dispatcher_type": "allgather"},
}
updates, losses = [], []


class Tokens(torch.utils.data.Dataset):
    """The samples of tests/loops/shared_job.py."""

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        return (7 * index + (1 + index % 5) * torch.arange(6)) % 37


@dataclass
class Samples(config.DatasetProvider):
    seq_length: int = 5

    def build_datasets(self, context):
        return Tokens(), None, None


def loss_of(per_token):
    total, count = per_token.float().sum(), torch.tensor(per_token.numel(), dtype=torch.int)
    losses.append(total.item() / count.item())
    return total, count, {"lm loss": torch.stack([total.detach(), count])}


def forward_step(batches, model):
    text = next(batches)
    tokens, mask = text[:, :-1].contiguous(), torch.ones(1, 1, 5, 5, dtype=torch.bool).triu(1)
    return model(tokens, torch.arange(5).expand_as(tokens), mask, labels=text[:, 1:].contiguous()), loss_of


def recorded_step(forward, batches, model, optimizer, *others, step=train.train_step, **named):
    used = {key: [float(group[key]) for group in optimizer.param_groups] for key in ("lr", "weight_decay")}
    losses.clear()
    result = step(forward, batches, model, optimizer, *others, **named)
    updates.append({**used, "loss": sum(losses) / len(losses), "samples": 12})
    return result


def model_config():
    """Bridge takes either a provider, or a config with a TransformerConfig inside."""
    settings = {**SIZES, **PLAIN, **MODELS[NAME]}
    if NAME != "experts":
        return GPTModelProvider(**settings, transformer_layer_spec=local_layer_spec)
    inner = {own.name: settings.pop(own.name) for own in fields(TransformerConfig) if own.name in settings}
    return GPTModelConfig(transformer=TransformerConfig(**inner, transformer_impl="local"), **settings)


def main(folder):
    train.train_step = recorded_step
    setup.set_jit_fusion_options = lambda *arguments: None  # it only warms up a GPU's kernels
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    adam = {"lr": 2e-2, "min_lr": 0.0, "weight_decay": 0.1, "adam_beta1": 0.8, "adam_beta2": 0.95, "adam_eps": 1e-6}
    decay = {"start_weight_decay": 0.1, "end_weight_decay": 0.1}
    whole = config.ConfigContainer(
        model=model_config(),
        train=config.TrainingConfig(train_iters=14, global_batch_size=12, micro_batch_size=6),
        validation=config.ValidationConfig(eval_iters=0, eval_interval=1000),
        optimizer=config.OptimizerConfig(**adam, clip_grad=0.0, use_distributed_optimizer=True),
        scheduler=config.SchedulerConfig(lr_decay_style="cosine", lr_warmup_iters=3, **decay),
        ddp=config.DistributedDataParallelConfig(use_distributed_optimizer=True),
        dataset=Samples(dataloader_type="single", num_workers=0, persistent_workers=False),
        tokenizer=config.TokenizerConfig(tokenizer_type="NullTokenizer", vocab_size=39),
        logger=config.LoggerConfig(log_interval=100),
        checkpoint=config.CheckpointConfig(save="run", save_interval=6, async_save=False),
        dist=config.DistributedInitConfig(distributed_backend="gloo"),
    )
    os.chdir(folder)
    pretrain.pretrain(whole, forward_step)
    Path("unbroken.json").write_text(json.dumps(updates))
    DATA.mkdir(exist_ok=True)
    with tarfile.open(DATA / f"bridge-{NAME}.tar.xz", "w:xz") as archive:
        archive.add("run/iter_0000006", "checkpoint")
        archive.add("unbroken.json")


with tempfile.TemporaryDirectory() as scratch:
    main(scratch)
