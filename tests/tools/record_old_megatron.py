"""Saves a checkpoint with an old megatron-core's own model, distributed optimizer and save code, on 4 CPU ranks.

    pip install --no-deps --target OLD megatron-core==0.10.0
    PYTHONPATH=OLD:tests python tests/tools/record_old_megatron.py run fully_sharded_model_space
    tar -cJf tests/data/old-megatron/0.10.0-fully_sharded_model_space.tar.xz -C run .

Those wheels have no training loop. The moments are set to known functions of the master weights, so that a test can
tell whether each value has reached its place: exp_avg is twice the master, and exp_avg_sq its square.
"""

import inspect
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.checkpoint import filesystem

from loops import megatron_patch

np.product = np.prod  # NumPy 2 dropped the name that these releases call

from megatron.core import dist_checkpointing, distributed, optimizer, parallel_state  # noqa: E402
from megatron.core.dist_checkpointing.strategies import filesystem_async  # noqa: E402
from megatron.core.models.gpt import GPTModel, gpt_layer_specs  # noqa: E402
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler  # noqa: E402
from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed  # noqa: E402
from megatron.core.transformer import TransformerConfig  # noqa: E402

RANKS, TENSOR_RANKS, STEPS = 4, 2, 3


def adapt_to_this_torch():
    megatron_patch._replace_cuda()
    optimizer.Adam = optimizer.distrib_optimizer.Adam = megatron_patch.FusedAdam
    optimizer.distrib_optimizer.HAVE_APEX_OR_TE = True
    if "serialization_format" not in inspect.getsource(filesystem_async):
        transforms, form = filesystem._StorageWriterTransforms(), filesystem.SerializationFormat.TORCH_SAVE
        filesystem_async._write_item = lambda *arguments: filesystem._write_item(transforms, *arguments, form)


def save(root, form):
    parallel_state.initialize_model_parallel(TENSOR_RANKS)
    model_parallel_cuda_manual_seed(1)
    half = {"bf16": True, "params_dtype": torch.bfloat16}
    sizes = {"num_layers": 2, "hidden_size": 8, "num_attention_heads": 2, "ffn_hidden_size": 12}
    options = {"gated_linear_unit": True, "add_bias_linear": False, "use_cpu_initialization": True}
    config = TransformerConfig(**sizes, **options, **half, tensor_model_parallel_size=TENSOR_RANKS)
    spec = gpt_layer_specs.get_gpt_layer_local_spec()
    model = GPTModel(config, spec, 20, 8, position_embedding_type="none").bfloat16()
    for index, weight in enumerate(model.parameters()):
        is_split = getattr(weight, "tensor_model_parallel", False)
        torch.manual_seed(2 * index + is_split * parallel_state.get_tensor_model_parallel_rank())
        weight.data.normal_()
    buckets = distributed.DistributedDataParallelConfig(use_distributed_optimizer=True, grad_reduce_in_fp32=True)
    settings = optimizer.OptimizerConfig(lr=1e-2, min_lr=0.0, clip_grad=0.0, use_distributed_optimizer=True, **half)
    adam = optimizer.get_megatron_optimizer(settings, [distributed.DistributedDataParallel(config, buckets, model)])
    scheduler = OptimizerParamScheduler(adam, 0.0, 1e-2, 0.0, 12, 120, "cosine", 0.1, 0.1, 120, "constant")
    for _ in range(STEPS):
        for weight in model.parameters():
            weight.main_grad.copy_(weight.data.float().sin())
        adam.step()
        scheduler.step(12)
    for master, moments in getattr(adam, "chained_optimizers", [adam])[0].optimizer.state.items():
        moments.update(exp_avg=2 * master.data, exp_avg_sq=master.data.square())

    weights = model.sharded_state_dict()
    state = {"model": weights, "optimizer": adam.sharded_state_dict(weights, sharding_type=form)}
    counters = {"opt_param_scheduler": scheduler.state_dict(), "iteration": STEPS, "checkpoint_version": 3.0}
    dist_checkpointing.save({**state, **counters}, str(root / f"iter_{STEPS:07d}"))


def main(root, form):
    (Path(root) / f"iter_{STEPS:07d}").mkdir(parents=True)
    (Path(root) / "latest_checkpointed_iteration.txt").write_text(str(STEPS))
    os.environ.update(GLOO_SOCKET_IFNAME="lo")
    adapt_to_this_torch()
    with tempfile.TemporaryDirectory() as meeting:

        def run(rank):
            store = dist.FileStore(f"{meeting}/store", RANKS)
            dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS)
            save(Path(root), form)

        torch.multiprocessing.start_processes(run, nprocs=RANKS, start_method="fork")


if __name__ == "__main__":
    main(*sys.argv[1:])
