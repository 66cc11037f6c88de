"""One job in each loop that Adam's state moves between. Each saves at `save_at`, or goes on from `load`."""

import importlib
import json
import os
import re
import socket
from argparse import Namespace
from pathlib import Path

import accelerate
import bmtrain
import deepspeed
import lightning
import peft  # noqa: F401 - slow, so it is imported before any fork
import torch
import torch._dynamo
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from accelerate.utils import fsdp_utils
from colossalai.accelerator import get_accelerator
from colossalai.checkpoint_io import GeneralCheckpointIO
from colossalai.interface import OptimizerWrapper
from safetensors.torch import load_file
from torch.distributed.checkpoint import state_dict as named
from torch.distributed.fsdp import fully_shard
from transformers import LlamaForCausalLM, Trainer  # noqa: F401

from loops import bmtrain_patch, no_gpu, samples_loop, shared_job
from loops.shared_job import ADAM, BATCH, DECAY, PEAK, UPDATES, batch, groups_of, loss_of, model_for, record
from support.runs import combined

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or it compiles for minutes
deepspeed.get_accelerator().is_fp16_supported = lambda: True
PACKAGES = {
    "transformers": "transformers.optimization",
    "colossalai": "colossalai.nn.lr_scheduler",
    "bmtrain": "bmtrain.lr_scheduler",
}
importlib.import_module(PACKAGES["colossalai"])
COSINE = "transformers.get_cosine_schedule_with_warmup"


def scheduler_for(optimizer, request, ticks=1):
    own = {"num_warmup_steps": 3 * ticks, "num_training_steps": UPDATES * ticks}
    if request.get("scheduler", "").startswith("torch."):
        return combined(request["scheduler"], request["settings"], optimizer)
    framework, _, name = request.get("scheduler", COSINE).partition(".")
    return getattr(importlib.import_module(PACKAGES[framework]), name)(optimizer, **request.get("settings", own))


def optimizer_for(model, request):
    """A resumed run has other settings, so that it has to load them."""
    settings = {} if request.get("load") else request.get("options", ADAM)
    module, _, name = request.get("optimizer", "AdamW").rpartition(".")
    kind = getattr(importlib.import_module(module or "torch.optim"), name)
    return kind(groups_of(model, request), lr=PEAK, **{**settings, **request.get("always", {})})


def train(request, updates, model, optimizer, step, save):
    for update in range(request.get("start", 0), request.get("until", UPDATES)):
        if update == request.get("save_at"):
            Path(request["save"]).mkdir(exist_ok=True)
            save(Path(request["save"]))
        tokens = batch(update, request)
        loss = loss_of(model(tokens).logits, tokens)
        record(updates, loss, optimizer)
        step(loss)


def plain_step(optimizer, scheduler, backward=torch.Tensor.backward):
    return lambda loss: (backward(loss), optimizer.step(), scheduler.step(), optimizer.zero_grad())


def export(model, state, folder):
    """What a weight converter would make."""
    model.save_pretrained(f"{folder}.weights", state_dict=state, is_main_process=dist.get_rank() == 0)


def trainer(request, updates):
    model = model_for(request)
    own = {"learning_rate": PEAK, "warmup_steps": 3, "max_steps": UPDATES, "lr_scheduler_type": "cosine"}
    own |= {
        "weight_decay": request.get("decay", DECAY),
        "adam_beta1": ADAM["betas"][0],
        "adam_beta2": ADAM["betas"][1],
        "adam_epsilon": ADAM["eps"],
    }
    arguments = {"max_grad_norm": 0.0, **({} if request.get("load") else own), **request.get("launch", {})}
    fixed = {"per_device_train_batch_size": BATCH // request["ranks"], "disable_tqdm": True}
    saving = {"save_steps": request["save_at"]} if "save_at" in request else {"save_strategy": "no"}
    folder = request.get("save", request["store"] + ".out")
    if "arguments_file" in request:
        (parsed,) = transformers.HfArgumentParser(transformers.TrainingArguments).parse_json_file(
            request["arguments_file"]
        )
        arguments = {name: getattr(parsed, name) for name in json.loads(Path(request["arguments_file"]).read_text())}
        arguments |= request.get("launch", {})
    args = transformers.TrainingArguments(folder, use_cpu=True, report_to=[], **{**fixed, **saving, **arguments})

    class InOrder(Trainer):
        def _get_train_sampler(self, *args):
            return torch.utils.data.SequentialSampler(self.train_dataset)

        def compute_loss(self, model, inputs, **others):
            loss = loss_of(model(inputs["input_ids"]).logits, inputs["input_ids"])
            record(updates, loss, self.optimizer)
            return loss

    data = [{"input_ids": shared_job.sample(index)} for index in range(BATCH * 2 * UPDATES)]
    InOrder(model, args, train_dataset=data).train(resume_from_checkpoint=request.get("load"))
    if request.get("model") == "lora" and "save" in request and not request["rank"]:
        model.config.architectures = ["LlamaForCausalLM"]
        model.config.save_pretrained(f"{folder}/checkpoint-{request['save_at']}")


def accelerated(request, updates):
    accelerator, bare = accelerate.Accelerator(cpu=True), model_for(request)
    optimizer = optimizer_for(bare, request)
    model, optimizer, scheduler = accelerator.prepare(
        bare, optimizer, scheduler_for(optimizer, request, request["ranks"])
    )
    if "load" in request:
        accelerator.load_state(request["load"], strict=request.get("strict", True))

    def save(folder):
        accelerator.save_state(folder)
        export(bare, bare.state_dict(), folder)

    train(request, updates, model, optimizer, plain_step(optimizer, scheduler, accelerator.backward), save)


def own_file(request, updates):
    model = model_for(request)
    optimizer = optimizer_for(model, request)
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler_for(optimizer, request)}
    if request.get("load") and Path(request["load"], "model.safetensors").exists():
        model.load_state_dict(load_file(f"{request['load']}/model.safetensors"))
        for name in ("optimizer", "scheduler"):
            parts[name].load_state_dict(torch.load(f"{request['load']}/{name}.pt"))
    elif "load" in request:
        for name, state in torch.load(f"{request['load']}/last.pt").items():
            parts[name].load_state_dict(state)

    def save(folder):
        torch.save({name: part.state_dict() for name, part in parts.items()}, folder / "last.pt")
        export(model, model.state_dict(), folder)

    train(request, updates, model, optimizer, plain_step(optimizer, parts["scheduler"]), save)


def muon_beside_adamw(request, updates):
    """torch's Muon for the layers' matrices and the positions, and AdamW for the rest, each with its own scheduler."""
    model, folder = model_for(request), request.get("load")
    if folder:
        groups = groups_of(
            model, {"groups": (saved := json.loads(Path(folder, "lrshim-launch.json").read_text()))["groups"]}
        )
        own = [
            [g for g, s in zip(groups, saved["groups"], strict=True) if s["optimizer"] == n] for n in ("Muon", "Adam")
        ]
        muon, adam = torch.optim.Muon(own[0]), torch.optim.AdamW(own[1])
    else:
        named = list(model.named_parameters())
        inner = [(name, p) for name, p in named if p.ndim == 2 and re.search(r"\.\d+\.|wpe", name)]
        rest = [[(name, p) for name, p in named if name not in dict(inner) and p.ndim == ndim] for ndim in (2, 1)]
        options = {"lr": PEAK, "weight_decay": DECAY, **request.get("options", {})}
        muon = torch.optim.Muon(inner, **options)
        decays = zip(rest, (request.get("decay", DECAY), 0.0), strict=True)
        adam = torch.optim.AdamW([{"params": own, "weight_decay": decay} for own, decay in decays], lr=PEAK, **ADAM)
    parts = {"optimizer_muon": muon, "optimizer": adam}
    parts |= {"scheduler_muon": scheduler_for(muon, request), "scheduler": scheduler_for(adam, request)}
    if folder:
        model.load_state_dict(load_file(f"{folder}/model.safetensors"))
        for name, part in parts.items():
            part.load_state_dict(torch.load(f"{folder}/{name}.pt"))
        if request.get("forget"):
            muon.state.clear(), adam.state.clear()

    def step(loss):
        loss.backward()
        for part in parts.values():
            part.step()
        model.zero_grad()

    def save(to):
        torch.save({name: part.state_dict() for name, part in {"model": model, **parts}.items()}, to / "last.pt")
        export(model, model.state_dict(), to)

    train(request, updates, model, Namespace(param_groups=[*muon.param_groups, *adam.param_groups]), step, save)


def booster(request, updates):
    get_accelerator().synchronize = no_gpu.nothing
    model, files = model_for(request), GeneralCheckpointIO()
    optimizer = optimizer_for(model, request)
    scheduler = scheduler_for(optimizer, request)
    if folder := request.get("load"):
        sharded = Path(folder, "optimizer").is_dir()
        files.load_model(model, f"{folder}/model" if sharded else f"{folder}/model.safetensors")
        files.load_optimizer(optimizer, f"{folder}/optimizer" + ("" if sharded else ".pt"))
        files.load_lr_scheduler(scheduler, f"{folder}/lr_scheduler" if sharded else f"{folder}/scheduler.pt")

    def save(folder):
        files.save_model(model, str(folder / "model"), shard=True, size_per_shard=0.004)
        files.save_optimizer(OptimizerWrapper(optimizer), str(folder / "optimizer"), shard=True, size_per_shard=0.008)
        files.save_lr_scheduler(scheduler, str(folder / "lr_scheduler"))
        export(model, model.state_dict(), folder)

    train(request, updates, model, optimizer, plain_step(optimizer, scheduler), save)


def _sharded(request):
    model = model_for(request)
    for module in (*model.base_model.layers, model):
        fully_shard(module)
    optimizer = optimizer_for(model, request)
    return model, optimizer, scheduler_for(optimizer, request)


def _export_sharded(model, folder, request):
    whole = named.get_model_state_dict(model, options=named.StateDictOptions(full_state_dict=True))
    export(model_for(request), whole, folder)


def fsdp(request, updates):
    """With the functions by which Trainer and Accelerate save and load under FSDP, which they start only on a GPU."""
    model, optimizer, scheduler = _sharded(request)
    plugin = accelerate.FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type=request["form"])

    class WithFsdp(accelerate.Accelerator):
        is_fsdp2 = True

    accelerator = WithFsdp(cpu=True)
    if folder := request.get("load"):
        fsdp_utils.load_fsdp_model(plugin, accelerator, model, folder)
        fsdp_utils.load_fsdp_optimizer(plugin, accelerator, optimizer, model, folder)
        scheduler.load_state_dict(torch.load(f"{folder}/scheduler.pt"))

    def save(folder):
        fsdp_utils.save_fsdp_model(plugin, accelerator, model, folder)
        fsdp_utils.save_fsdp_optimizer(plugin, accelerator, optimizer, model, folder)
        if not request["rank"]:
            torch.save(scheduler.state_dict(), folder / "scheduler.pt")
        _export_sharded(model, folder, request)

    train(request, updates, model, optimizer, plain_step(optimizer, scheduler), save)


def distributed(request, updates):
    model, optimizer, scheduler = _sharded(request)
    options = named.StateDictOptions(flatten_optimizer_state_dict=request.get("flatten", False))

    def state():
        weights, moments = named.get_state_dict(model, optimizer, options=options)
        return {"model": weights, "optimizer": moments, "scheduler": scheduler.state_dict()}

    if "load" in request:
        dcp.load(loaded := state(), checkpoint_id=request["load"])
        named.set_state_dict(
            model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"], options=options
        )
        scheduler.load_state_dict(loaded["scheduler"])

    def save(folder):
        dcp.save(state(), checkpoint_id=folder)
        _export_sharded(model, folder, request)

    train(request, updates, model, optimizer, plain_step(optimizer, scheduler), save)


def engine(request, updates):
    model, stage = model_for(request), request["stage"]
    schedule = {"total_num_steps": UPDATES, "warmup_num_steps": 3, "warmup_type": "linear", "cos_min_ratio": 0.0}
    own = {
        "optimizer": {"type": "AdamW", "params": {"lr": PEAK, "torch_adam": True, **ADAM}},
        "scheduler": {"type": "WarmupCosineLR", "params": schedule},
    }
    zero = {"stage": stage, **({"sub_group_size": 300, "stage3_param_persistence_threshold": 0} if stage == 3 else {})}
    config = {
        "train_batch_size": BATCH,
        "zero_optimization": zero,
        "gradient_clipping": 0.0,
        **({} if "load" in request else own),
        **request.get("launch", {}),
    }
    config = request.get("config_file", config)
    groups = [group for group in groups_of(model, request) if group["params"]]
    own = {"model_parameters": groups}
    if "optimizer" in request:  # a class that DeepSpeed cannot build on a CPU
        own = {"optimizer": optimizer_for(model, request)}
        config = {**{k: v for k, v in config.items() if k != "optimizer"}, "zero_allow_untested_optimizer": True}
    running, *_ = deepspeed.initialize(model=model, config=config, **own)
    if "load" in request:
        running.load_checkpoint(request["load"])
        if request.get("forget"):
            running.basic_optimizer.state.clear()
        updates.append({"loss_scale": getattr(running.optimizer, "cur_scale", None)}) if request.get(
            "until"
        ) == 0 else None

    def save(folder):
        running.save_checkpoint(folder, client_state={"epoch": 0, "note": "the script's own"})
        with deepspeed.zero.GatheredParameters(list(model.parameters()), enabled=stage == 3):
            export(model, {name: tensor.clone() for name, tensor in model.state_dict().items()}, folder)
        if request.get("dump"):
            _dump(model, running.optimizer, folder)

    train(
        {**request, "start": running.global_steps},
        updates,
        running,
        running.optimizer,
        lambda loss: (running.backward(loss), running.step()),
        save,
    )


def _dump(model, optimizer, folder):
    """Each parameter's state, as DeepSpeed's own functions give it."""
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

    if hasattr(optimizer, "_hp_optimizer_states_linked"):  # it links them before the second group has any
        optimizer._hp_optimizer_states_linked = False
        optimizer._lazy_init_hp_params_optimizer_state()
    held = {
        name: [
            *(safe_get_full_optimizer_state(p, key) for key in ("exp_avg", "exp_avg_sq")),
            safe_get_full_fp32_param(p),
        ]
        for name, p in model.named_parameters()
    }
    if not dist.get_rank():
        torch.save(held, f"{folder}.state")


def lit(request, updates):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.add_module(request.get("attribute", "net"), model_for(request))

        @property
        def inner(self):
            return next(self.children())

        def training_step(self, _):
            tokens = batch(self.global_step, request)
            loss = loss_of(self.inner(tokens).logits, tokens)
            record(updates, loss, self.trainer.optimizers[0])
            return loss

        def configure_optimizers(self):
            optimizer = optimizer_for(self.inner, request)
            for group, base in zip(optimizer.param_groups, request.get("base_lrs", ()), strict=False):
                group["lr"] = base
            scheduler = scheduler_for(optimizer, request)
            return [optimizer], [{"scheduler": scheduler, "interval": request.get("interval", "step")}]

    class Save(lightning.pytorch.callbacks.ModelCheckpoint):
        def _save_checkpoint(self, trainer, path):
            if trainer.global_step == request.get("save_at"):
                super()._save_checkpoint(trainer, f"{request['save']}/last.ckpt")
                net = trainer.lightning_module.inner
                export(net, net.state_dict(), request["save"])

    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    saver = Save(request["store"] + ".out", every_n_train_steps=request.get("every", 1), save_top_k=-1)
    length = {"max_epochs": request["epochs"]} if "epochs" in request else {"max_steps": request.get("until", UPDATES)}
    fitting = lightning.Trainer(accelerator="cpu", callbacks=[saver], **length, **quiet)
    data = torch.utils.data.DataLoader(range(request.get("per_epoch", 100)))
    fitting.fit(Module(), data, ckpt_path=request.get("load"))


def to_universal(request, updates):
    from deepspeed.checkpoint import ds_to_universal

    options = {"num_extract_workers": 1, "num_merge_workers": 1, "keep_temp_folder": False, "strict": True}
    paths = {"input_folder": request["source"], "output_folder": request["out"]}
    ds_to_universal.main(Namespace(**paths, **options, inject_missing_state=True))


def bmt(request, updates):
    bmtrain.init_distributed(f"file://{request['store']}")
    bare = model_for(request)
    model = model_for(request).to(getattr(torch, request.get("dtype", "float32")))
    for module in model.modules():
        for name, parameter in module._parameters.items():
            if parameter is not None:
                module._parameters[name] = bmtrain.DistributedParameter(parameter.data)
                module.__class__ = type(type(module).__name__, (bmtrain.DistributedModule, type(module)), {})
    for layer in model.model.layers:
        layer.mlp = bmtrain.Block(layer.mlp, use_checkpoint=False)
    kind = getattr(bmtrain.optim, request.get("optimizer", "AdamOffloadOptimizer"))
    optimizer = kind(groups_of(model, request), **({} if "load" in request else ADAM))
    own = {"scheduler": "bmtrain.Cosine", "settings": {"start_lr": PEAK, "warmup_iter": 3, "end_iter": UPDATES}}
    scheduler = scheduler_for(optimizer, {**own, **request})
    manager = bmtrain.optim.OptimManager(loss_scale=None)
    manager.add_optimizer(optimizer, scheduler)
    if folder := request.get("load"):
        bmtrain.load(model, f"{folder}/model.pt")
        paths = (Path(folder, name) for name in (f"model.rank-{request['rank']}.opt", "model.opt"))
        manager.load_state_dict(torch.load(next(filter(Path.exists, paths))))

    def save(folder):
        bmtrain.save(model, str(folder / "model.pt"))
        is_gathered = request.get("gathered", False)
        if request.get("optimizer"):  # the manager cannot save this one
            state = {"optimizers": [optimizer.state_dict()], "lr_schedulers": [scheduler.state_dict()]}
        else:
            state = manager.state_dict(is_gathered)
        if not (is_gathered and request["rank"]):
            torch.save(state, folder / ("model.opt" if is_gathered else f"model.rank-{request['rank']}.opt"))
        dist.barrier()
        export(bare, torch.load(folder / "model.pt"), folder)

    train(
        request,
        updates,
        model,
        optimizer,
        lambda loss: (manager.zero_grad(), manager.backward(loss), manager.step()),
        save,
    )


def run(request, updates):
    rank, ranks = request["rank"], request["ranks"]
    with socket.socket() as probe:  # nothing listens there: the ranks meet in a file
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    os.environ.update(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(ranks), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    if request["loop"] == "bmt":
        bmtrain_patch.install(request["store"] + ".gloo", rank, ranks)
    else:
        dist.init_process_group("gloo", store=dist.FileStore(request["store"], ranks), rank=rank, world_size=ranks)
    {**vars(samples_loop), **globals()}[request["loop"]](request, updates)
