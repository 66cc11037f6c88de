"""Lets bmtrain train on a CPU: gloo does NCCL's work, and streams do nothing."""

import os
import sys

import bmtrain
import torch
import torch.distributed as dist
from bmtrain import block_layer, nccl

from loops import no_gpu


def _flat(data):
    return data.view(-1) if isinstance(data, torch.Tensor) else torch.empty(0, dtype=data.dtype).set_(data)


def _reduced(source, operation):
    total = _flat(source).clone()
    dist.all_reduce(total, getattr(dist.ReduceOp, "SUM" if operation == "avg" else operation.upper()))
    return total / dist.get_world_size() if operation == "avg" else total


def _all_reduce(source, target, operation, comm):
    _flat(target).copy_(_reduced(source, operation))


def _reduce_scatter(source, target, operation, comm):
    _flat(target).copy_(_reduced(source, operation).chunk(dist.get_world_size())[dist.get_rank()])


def _all_gather(source, target, comm):
    dist.all_gather(list(_flat(target).chunk(dist.get_world_size())), _flat(source).clone())


def _broadcast(source, target, root, comm):
    dist.broadcast(_flat(target).copy_(_flat(source)), root)


def _adam_fp16(master, weight, grad, mean, square, beta1, beta2, eps, lr, scale, decay, step):
    """In place of AdamOptimizer's CUDA kernel. The gradient and both moments are multiplied by the loss scale."""
    mean.copy_(mean.float().lerp(grad.float(), 1 - beta1))
    square.lerp_(grad.float().square() / scale, 1 - beta2)
    spread = (square / scale / (1 - beta2**step)).sqrt() + eps
    master.mul_(1 - lr * decay).addcdiv_(mean.float() / scale, spread, value=-lr / (1 - beta1**step))
    weight.copy_(master)


def install(store, rank, ranks):
    dist.init_process_group("gloo", store=dist.FileStore(store, ranks), rank=rank, world_size=ranks)
    no_gpu.install()
    plain_tensor = torch.tensor
    # A function mode is off inside backward(), where bmtrain makes tensors on "cuda".
    torch.tensor = lambda *args, device=None, **kwargs: plain_tensor(*args, **kwargs)
    torch.cuda.FloatTensor = torch.FloatTensor
    torch.Tensor.is_cuda = property(lambda self: sys._getframe(1).f_globals["__name__"].startswith("bmtrain"))
    os.sched_setaffinity = no_gpu.nothing
    block_layer.storage_type_cuda = lambda kind: kind
    bmtrain.optim.optim_manager.has_inf_nan = lambda grad, found: found.add_(~grad.isfinite().all())
    bmtrain.optim._function.adam_fp16 = _adam_fp16

    ops = bmtrain.distributed.ops
    nccl.getUniqueId = lambda: b"0"
    nccl.commInitRank = nccl.groupStart = nccl.groupEnd = no_gpu.nothing
    nccl.commCount = ops.commCount = lambda comm: ranks
    nccl.commRank = ops.commRank = lambda comm: rank
    nccl.allReduce = ops.ncclAllReduce = _all_reduce
    nccl.allGather = ops.ncclAllGather = _all_gather
    nccl.reduceScatter, nccl.broadcast = _reduce_scatter, _broadcast
