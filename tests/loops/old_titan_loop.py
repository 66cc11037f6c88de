"""The Trainer of torchtitan 0.2 or 0.3, which trains a small Llama of its own and saves it."""

import dataclasses
import importlib

from loops import shared_job, titan_patch

# isort: split
import torchtitan
from torchtitan.components.dataloader import BaseDataLoader
from torchtitan.config import ConfigManager
from torchtitan.models import llama3

IS_CONFIGURED_IN_PYTHON = torchtitan.__version__ >= "0.3"
Trainer = importlib.import_module("torchtitan.trainer" if IS_CONFIGURED_IN_PYTHON else "torchtitan.train").Trainer


class Loader(BaseDataLoader):
    def __init__(self, request):
        self.request = request

    def __iter__(self):
        for step in range(shared_job.UPDATES):
            tokens = shared_job.batch(step, self.request)
            yield {"input": tokens[:, :-1]}, tokens[:, 1:]

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


def _attend(self, q_BLNH, k_BLNH, v_BLNH, *, scale=None, **others):
    return titan_patch.causal_attention(q_BLNH, k_BLNH, v_BLNH, scale)


def _flags(request):
    flags = f"""
        --training.steps {request.get("steps", shared_job.UPDATES)}
        --training.seq_len 6 --training.mixed_precision_param float32
        --training.local_batch_size {shared_job.BATCH // request["ranks"]} --debug.seed 0
        --lr_scheduler.warmup_steps 3 --lr_scheduler.decay_type cosine --lr_scheduler.decay_ratio 0.7
        --checkpoint.enable --checkpoint.interval {request["save_at"]}
    """
    return flags.split()


def _from_flags(request):
    from torchtitan.protocols import train_spec

    sizes = {"dim": 32, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "vocab_size": 40, "multiple_of": 8}
    spec = dataclasses.replace(
        llama3.get_train_spec(),
        model_args={**llama3.llama3_args, "small": llama3.TransformerModelArgs(**sizes, rope_theta=500)},
        build_tokenizer_fn=None,
        build_dataloader_fn=lambda **others: Loader(request),
    )
    train_spec._extra_train_specs["llama3"] = spec
    own = f"""
        --model.name llama3 --model.flavor {request.get("flavor", "small")} --job.dump_folder {request["save"]}
        --job.save_config_file job.json --optimizer.lr {request.get("lr", shared_job.PEAK)} --optimizer.eps 1e-6
    """
    return ConfigManager().parse_args([*_flags(request), *own.split()])


def _from_python(request):
    from torchtitan.components.loss import CrossEntropyLoss
    from torchtitan.components.optimizer import default_adamw
    from torchtitan.models.common.attention import VarlenAttention

    own = f"--dump_folder {request['save']} --debug.save_config_file job.json --training.disable_cuda_graphs"
    named = ["--module", "llama3", "--config", "llama3_debugmodel"]
    config = ConfigManager().parse_args([*named, *_flags(request), *own.split()])
    VarlenAttention.forward = _attend
    type(config.tokenizer).build = lambda self, **others: None
    type(config.dataloader).build = lambda self, **others: Loader(request)
    config.optimizer = default_adamw(shared_job.PEAK, eps=1e-6)
    config.loss = CrossEntropyLoss.Config(global_vocab_size=40)
    model = config.model_spec.model
    model.dim = model.tok_embeddings.embedding_dim = model.lm_head.in_features = model.norm.normalized_shape = 32
    model.vocab_size = model.tok_embeddings.num_embeddings = model.lm_head.out_features = 40
    model.layers = llama3._build_llama3_layers(
        n_layers=2,
        dim=32,
        n_heads=4,
        n_kv_heads=2,
        hidden_dim=24,
        rope=llama3.ComplexRoPE.Config(dim=8, max_seq_len=8, theta=500, scaling="llama"),
        attn_backend="varlen",
    )
    return config


def run(request, updates):
    titan_patch.join_the_job(request)
    trainer = Trainer((_from_python if IS_CONFIGURED_IN_PYTHON else _from_flags)(request))
    titan_patch.recording(trainer, trainer.optimizers, updates)
    trainer.train()
    trainer.close()
