"""What torchtitan's Trainer needs to run on a CPU. Import this before any other part of torchtitan.

Only the device and the attention kernel are replaced. The model, FSDP2, the optimizer, the scheduler, the checkpoints
and the loop are torchtitan's own.
"""

import os
import time
import types
from unittest import mock

import torch
import torch._dynamo
import torch.distributed as dist
import torch.distributed.pipelining
import torch.utils._triton
from torch.distributed.fsdp import FSDPModule

from loops import absent_packages, no_gpu

torch.utils._triton.has_triton_package()  # torch remembers the answer, and so never takes the stand-in for Triton
absent_packages.stand_in_for(
    *("triton", "attn_gym", "torchtitan.models.common.dist_moe.runtime"),
    *("datasets", "grain", "pyarrow", "renderers", "wandb"),
)


class _Cpu:
    """Has the functions of `torch.cuda` that the Trainer calls."""

    def get_device_name(self, *args):
        return "cpu"

    def get_device_properties(self, *args):
        return types.SimpleNamespace(total_memory=1)

    def memory_stats(self, *args):
        return {}

    def __getattr__(self, name):
        return no_gpu.nothing


def _divide_after_the_sum(module, factor, set_factor=FSDPModule.set_gradient_divide_factor):
    """gloo has no reduction that multiplies first."""
    set_factor(module, factor)
    module.set_force_sum_reduction_for_comms(True)


# torchtitan's modules copy the device's name and module as they are imported.
with mock.patch.multiple(torch._utils, _get_available_device_type=lambda: "cpu", _get_device_module=lambda _: _Cpu()):
    from torchtitan.distributed import utils as distributed_utils
    from torchtitan.tools import utils

utils.get_peak_flops = lambda name: 1.0
FSDPModule.set_gradient_divide_factor = _divide_after_the_sum
distributed_utils.set_pg_timeouts = no_gpu.nothing


def join_the_job(request):
    os.environ["LOCAL_RANK"] = "0"
    time.sleep = no_gpu.nothing  # rank 0 waits for two seconds at the end
    dist.init_process_group("gloo", f"file://{request['store']}", rank=request["rank"], world_size=request["ranks"])


def causal_attention(queries, keys, values, scale):
    """The tensors' axes are sample, position, head and channel. torchtitan's kernels have no backward on a CPU."""
    by_head = (tensor.transpose(1, 2) for tensor in (queries, keys, values))
    attended = torch.nn.functional.scaled_dot_product_attention(*by_head, is_causal=True, scale=scale, enable_gqa=True)
    return attended.transpose(1, 2)


def recording(trainer, optimizers, updates):
    """Add each step's loss and the learning rates that it used to `updates`."""
    used = {}

    def before_a_step(*args):
        used["lr"] = [float(group["lr"]) for optimizer in optimizers for group in optimizer.param_groups]

    next(iter(optimizers)).register_step_pre_hook(before_a_step)
    trainer.metrics_processor.should_log = lambda step: True
    trainer.metrics_processor.log = lambda step, loss, *args, **kwargs: updates.append(
        {**used, "loss": loss, "step": step, "samples": True}
    )
