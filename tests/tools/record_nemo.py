"""Records tiny checkpoints of NeMo 2's own trainer, with the losses of the unbroken runs.

    pip install --no-deps --target SITE nemo_toolkit==2.5.3 nemo-run==0.5.0 lightning==2.4.0 megatron-core==0.14.0 \
        fiddle libcst graphviz cloudpickle wrapt catalogue omegaconf==2.3.0 antlr4-python3-runtime==4.9.3 hydra-core
    PYTHONPATH=tests:SITE python tests/tools/record_nemo.py SITE NAME

NAME is a key of MODELS. The layers are Megatron's local ones, and the CPU stands in for the GPU as in tests/loops.
"""

import json
import multiprocessing
import os
import sys
import tarfile
import tempfile
from pathlib import Path

os.environ.update(TORCHDYNAMO_DISABLE="1", GLOO_SOCKET_IFNAME="lo")

import absent_packages
import numpy as np
import torch
import transformers.modeling_utils  # noqa: F401 - before the stand-ins, which it would take for the real packages

from loops import megatron_patch

SITE, NAME = Path(sys.argv[1]), sys.argv[2]
np.product = np.prod  # NumPy 2 dropped the name that this Megatron calls
megatron_patch._replace_cuda()
absent_packages.stand_in_for(
    *("nemo.export", "nemo.collections.nlp", "nemo.collections.llm.modelopt", "nemo.collections.llm.peft"),
    *("nemo.lightning.one_logger_callback", "nemo.collections.llm.gpt.model.llama4_utils"),
    *("webdataset", "lhotse", "wget", "onnx", "onnxruntime", "sentencepiece", "pandas", "tiktoken"),
    "nemo.collections.llm.utils",
)
for package in ("nemo.collections.llm", "nemo.collections.llm.gpt.model", "nemo_run"):
    absent_packages.without_its_init(package, SITE / package.replace(".", "/"))

import lightning.pytorch as pl  # noqa: E402
from megatron.core import distributed, optimizer  # noqa: E402
from megatron.core.dist_checkpointing.strategies import filesystem_async  # noqa: E402
from nemo import lightning as nl  # noqa: E402
from nemo.collections.llm.gpt.model import base, llama  # noqa: E402
from nemo.lightning import io  # noqa: E402
from nemo.lightning.pytorch.optim import CosineAnnealingScheduler  # noqa: E402
from nemo.utils import AppState  # noqa: E402

DATA = Path(__file__).parents[1] / "data/nvidia-trainers"
SIZES = {"num_layers": 2, "hidden_size": 8, "num_attention_heads": 2, "ffn_hidden_size": 12, "vocab_size": 40}
PLAIN = {"seq_length": 5, "hidden_dropout": 0.0, "attention_dropout": 0.0, "init_method_std": 0.2}
_FUSIONS = ("masked_softmax", "cross_entropy_loss", "bias_activation", "bias_dropout", "apply_rope")
PLAIN |= {f"{name}_fusion": False for name in _FUSIONS} | {"persist_layer_norm": False}
MODELS = {
    "llama": (llama.LlamaModel, llama.Llama31Config, {"num_query_groups": 1, "rotary_base": 500, "scale_factor": 4.0}),
    "bf16": (base.GPTModel, base.GPTConfig, {"bf16": True, "params_dtype": torch.bfloat16}),
}
updates = []


class Tokens(torch.utils.data.Dataset):
    """The samples of tests/loops/shared_job.py."""

    def __len__(self):
        return 1200

    def __getitem__(self, index):
        text = (7 * index + (1 + index % 5) * torch.arange(6)) % 37
        mask = torch.ones(1, 5, 5, dtype=torch.bool).triu(1)
        inputs = {"tokens": text[:-1], "position_ids": torch.arange(5), "attention_mask": mask}
        return {**inputs, "labels": text[1:], "loss_mask": torch.ones(5)}


class Samples(pl.LightningDataModule, io.IOMixin):
    def __init__(self, seq_length, micro_batch_size, global_batch_size):
        super().__init__()
        self.data_sampler = nl.MegatronDataSampler(seq_length, micro_batch_size, global_batch_size)

    def train_dataloader(self):
        return torch.utils.data.DataLoader(Tokens())


class Recorder(pl.Callback):
    def on_train_batch_start(self, trainer, *others):
        groups = trainer.optimizers[0].param_groups
        updates.append({key: [float(group[key]) for group in groups] for key in ("lr", "weight_decay")})

    def on_train_batch_end(self, trainer, module, outputs, *others):
        updates[-1] |= {"loss": float(outputs["loss"]), "samples": 12}


def without_pickled_objects(member):
    """The context has a pickle, named by a UUID, for each object that Fiddle cannot describe."""
    return None if "/context/" in member.name and "." not in member.name else member


def main(folder):
    optimizer.Adam = optimizer.distrib_optimizer.Adam = megatron_patch.FusedAdam
    optimizer.USING_PYTORCH_OPTIMIZER = False
    optimizer.distrib_optimizer.HAVE_APEX_OR_TE = optimizer.distrib_optimizer.USING_APEX_OPTIMIZER = True
    os.chdir(folder)
    torch.cuda.device_count = lambda: 1  # NeMo seeds Megatron's generators only if there is a GPU
    filesystem_async._results_queue = multiprocessing.get_context("fork").Manager().Queue()  # spawning reruns this
    AppState().log_dir = Path(folder)
    adam = {"lr": 2e-2, "weight_decay": 0.1, "adam_beta1": 0.8, "adam_beta2": 0.95, "adam_eps": 1e-6, "clip_grad": 0.0}
    optim = nl.MegatronOptimizerModule(
        optimizer.OptimizerConfig(**adam, use_distributed_optimizer=True),
        CosineAnnealingScheduler(max_steps=14, warmup_steps=3, constant_steps=0, min_lr=0.0),
    )
    kind, config, own = MODELS[NAME]
    model = kind(config(**SIZES, **PLAIN, **own, transformer_layer_spec=base.local_layer_spec), optim)
    strategy = nl.MegatronStrategy(
        ddp=distributed.DistributedDataParallelConfig(use_distributed_optimizer=True), ckpt_async_save=False
    )
    strategy.store = torch.distributed.HashStore()
    saver = nl.ModelCheckpoint(
        monitor="step",
        mode="max",
        save_top_k=-1,
        save_last=False,
        every_n_train_steps=6,
        dirpath="run",
        filename="{step}",
        save_optim_on_train_end=True,
    )
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "limit_val_batches": 0}
    trainer = nl.Trainer(
        accelerator="cpu",
        devices=1,
        max_steps=14,
        strategy=strategy,
        callbacks=[Recorder(), saver],
        use_distributed_sampler=False,
        plugins=[nl.MegatronMixedPrecision("bf16-mixed")] if NAME == "bf16" else [],
        **quiet,
    )
    trainer.fit(model, Samples(5, 6, 12))
    Path("unbroken.json").write_text(json.dumps(updates))
    with tarfile.open(DATA / f"nemo-{NAME}.tar.xz", "w:xz") as archive:
        archive.add("run/step=5", "checkpoint", filter=without_pickled_objects)
        archive.add("unbroken.json")


with tempfile.TemporaryDirectory() as scratch:
    main(scratch)
