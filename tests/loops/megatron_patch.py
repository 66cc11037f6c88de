"""Lets Megatron train on a CPU.

Devices, streams, the CUDA generator and the fused Adam kernel are replaced. The arguments, the model, the optimizer's
wrappers, the scheduler, the loop and the checkpoint code are Megatron's.
"""

import copy
import sys
import typing
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
import torch._dynamo  # while torch still knows that there is no GPU and no triton
import torch.distributed.checkpoint
import typing_extensions
import yaml
from torch.distributed.device_mesh import DeviceMesh

from loops import no_gpu


class FusedAdam(torch.optim.Optimizer):
    """AdamW with `step` in each group, as in Transformer Engine and apex.

    Megatron's distributed optimizer does not resume torch's own AdamW rightly.
    """

    def __init__(self, params, lr, betas, eps, weight_decay, adam_w_mode=True, **unused):
        assert adam_w_mode
        defaults = {"lr": lr, "bias_correction": True, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            if not group["params"]:
                continue
            group["step"] = step = group.get("step", 0) + 1
            rate, (beta1, beta2) = group["lr"], group["betas"]
            for weight in group["params"]:
                state = self.state[weight]
                mean = state.setdefault("exp_avg", torch.zeros_like(weight)).lerp_(weight.grad, 1 - beta1)
                square = state.setdefault("exp_avg_sq", torch.zeros_like(weight)).lerp_(weight.grad**2, 1 - beta2)
                spread = (square / (1 - beta2**step)).sqrt() + group["eps"]
                weight.mul_(1 - rate * group["weight_decay"]).addcdiv_(mean, spread, value=-rate / (1 - beta1**step))


def install():
    if not hasattr(typing, "override"):  # the wheels are for Python 3.12
        typing.override = typing_extensions.override
    if not no_gpu.HAS_GPU:
        _import_without_triton()
        _replace_cuda()

    from megatron.core import optimizer
    from megatron.core.datasets import utils

    # Up to 0.19 a save spawns a helper, which would spend seconds on imports.
    with suppress(ImportError):
        from megatron.core.dist_checkpointing.strategies import filesystem_async

        filesystem_async.get_write_results_queue = partial(filesystem_async.get_write_results_queue, "fork")
    yaml.safe_load = partial(yaml.load, Loader=yaml.CSafeLoader)  # a quarter of a resumed launch otherwise
    if not no_gpu.HAS_GPU:
        from megatron.core.models.common.embeddings import rotary_pos_embedding

        rotary_pos_embedding.torch = no_gpu.torch_with_devices_on_the_cpu()
    _allow_sequence_parallel_norms()
    utils.compile_helpers = no_gpu.nothing  # it runs make, and the wheel has no Makefile
    if optimizer.USING_PYTORCH_OPTIMIZER:
        optimizer.Adam = optimizer.distrib_optimizer.Adam = FusedAdam
        optimizer.USING_PYTORCH_OPTIMIZER = False
        optimizer.distrib_optimizer.HAVE_APEX_OR_TE = optimizer.distrib_optimizer.USING_APEX_OPTIMIZER = True


def _allow_sequence_parallel_norms():
    """Experts with tensor parallelism need sequence parallelism, which Megatron refuses with torch's norms."""
    from megatron.core.transformer.torch_norm import WrappedTorchNorm

    build = WrappedTorchNorm.__new__

    def build_marked(cls, config, *others, **named):
        if not config.sequence_parallel:
            return build(cls, config, *others, **named)
        whole = copy.copy(config)
        whole.sequence_parallel = False
        norm = build(cls, whole, *others, **named)
        for parameter in norm.parameters():
            parameter.sequence_parallel = True  # Megatron then sums its gradient over the ranks
        return norm

    WrappedTorchNorm.__new__ = build_marked


def _import_without_triton():
    """From 0.18 it is always imported, and here never called."""
    triton = MagicMock(__version__="3.0.0", __spec__=None)
    sys.modules.update({"triton": triton, "triton.language": triton.language})
    import megatron.training  # noqa: F401


def _called_by_megatron():
    return sys._getframe(2).f_globals.get("__name__", "").startswith("megatron.")


def _replace_cuda():
    from megatron.core import parallel_state
    from megatron.core.tensor_parallel import random

    no_gpu.install()
    cuda, plain_type = torch.cuda, torch.Tensor.type

    def cuda_type(self, *args, **kwargs):  # the optimizers compare it with "torch.cuda.FloatTensor"
        name = plain_type(self, *args, **kwargs)
        return name.replace("torch.", "torch.cuda.") if isinstance(name, str) and _called_by_megatron() else name

    torch.Tensor.type = cuda_type
    # torch itself has to go on knowing that there is no GPU.
    cuda.is_available = lambda: _called_by_megatron()
    cuda.device_count = lambda: int(_called_by_megatron())
    cuda.get_device_properties = lambda *args: SimpleNamespace(major=8, minor=0, name="cpu", total_memory=1 << 34)
    cuda.get_device_capability = lambda *args: (8, 0)
    cuda.is_current_stream_capturing = lambda: False
    cuda.memory_stats = lambda *args: {}
    torch.accelerator.memory.empty_host_cache = no_gpu.nothing
    parallel_state.get_nccl_options = lambda *args, **kwargs: None
    plain_mesh = DeviceMesh.__init__
    DeviceMesh.__init__ = lambda self, device_type, *args, **kwargs: plain_mesh(self, "cpu", *args, **kwargs)
    random._set_cuda_rng_state = torch.cpu.set_rng_state = cuda.set_rng_state
    torch.cpu.get_rng_state = cuda.get_rng_state
