"""A bmtrain training script: a Block, an `OptimManager` with loss scaling, and a file a rank."""

import importlib
from pathlib import Path

import bmtrain
import torch
import torch._dynamo  # an optimizer imports it, which is slow, so it is done before any fork

from loops import bmtrain_patch, no_gpu


class Layer(bmtrain.DistributedModule):
    def __init__(self, inputs, outputs, dtype, bias_dtype):
        super().__init__()
        self.weight = bmtrain.DistributedParameter((torch.randn(outputs, inputs) * 0.3).to(dtype))
        self.bias = bmtrain.DistributedParameter(torch.zeros(outputs, dtype=bias_dtype))

    def forward(self, x):
        return torch.tanh(x @ self.weight.t() + self.bias).to(x.dtype)


def run(request, updates):
    """Train up to update `until`. Iterations in `overflow` get a loss that the scaler skips."""
    rank, dtype = request["rank"], getattr(torch, request.get("dtype", "float32"))
    if not no_gpu.HAS_GPU:
        bmtrain_patch.install(request["store"] + ".gloo", rank, request["ranks"])
    bmtrain.init_distributed(f"file://{request['store']}")
    torch.manual_seed(0)
    dtypes = dtype, getattr(torch, request.get("bias_dtype", request.get("dtype", "float32")))
    model = torch.nn.Sequential(bmtrain.Block(Layer(5, 7, *dtypes), use_checkpoint=False), Layer(7, 3, *dtypes))
    kind, groups = request.get("optimizer", "AdamOffloadOptimizer"), model.parameters()
    if request.get("exempts_biases"):
        weights, biases = ([p for name, p in model.named_parameters() if word in name] for word in ("weight", "bias"))
        groups = [{"params": weights}, {"params": biases, "weight_decay": 0.0}]
    optimizer = getattr(bmtrain.optim, kind)(groups, weight_decay=0.1)
    if kind == "AdamOptimizer":  # the manager passes an argument that this one does not take
        optimizer.state_dict = lambda gather, own=optimizer.state_dict: own()
    module = importlib.import_module("lrshim.bmtrain") if request.get("drop_in") else bmtrain.lr_scheduler
    scheduler = getattr(module, request["scheduler"].removeprefix("bmtrain."))(optimizer, **request["settings"])
    manager = bmtrain.optim.OptimManager(loss_scale=request.get("loss_scale", 1024 if dtype is torch.half else None))
    manager.add_optimizer(optimizer, scheduler)
    if folder := request.get("load"):
        bmtrain.load(model, f"{folder}/model.pt")
        paths = (Path(folder, name) for name in (f"model.rank-{rank}.opt", "model.opt"))
        manager.load_state_dict(torch.load(next(filter(Path.exists, paths))))

    while (done := scheduler.num_iter) < request["until"]:
        if done == request.get("save_at"):
            Path(folder := request["save"]).mkdir(exist_ok=True)
            bmtrain.save(model, f"{folder}/model.pt")
            torch.save(manager.state_dict(), f"{folder}/model.rank-{rank}.opt")
        x = torch.randn(4, 5, generator=torch.Generator().manual_seed(done)).to(dtype).cuda().requires_grad_()
        loss = (model(x).float() - 0.5).square().mean()
        manager.zero_grad()
        manager.backward(loss * (1e30 if len(updates) in request.get("overflow", ()) else 1))
        rates = [group["lr"] for group in optimizer.param_groups]
        manager.step()
        updates.append({"lr": rates, "loss": loss.item(), "samples": 4 * (scheduler.num_iter - done)})
        updates[-1]["loss_scale"] = manager.loss_scale if manager.loss_scale_enabled else None
