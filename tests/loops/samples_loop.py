"""One job with shuffled data in each loop. Each rank records the samples and the loss of each optimizer step."""

import warnings
from itertools import islice
from pathlib import Path

import accelerate
import deepspeed
import lightning
import torch
import torch.distributed as dist
import transformers
from lightning.fabric.plugins.environments import TorchElasticEnvironment
from torch.utils.data import DataLoader, DistributedSampler

import lrshim
import lrshim.trainer
from loops.shared_job import ADAM, DECAY, PEAK, UPDATES, groups_of, model_for, sample


class Data(torch.utils.data.Dataset):
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return {"input_ids": sample(index), "labels": sample(index), "index": index}


class Steps:
    """Gathers the micro-batches of each optimizer step from all ranks."""

    def __init__(self, updates):
        self.updates, self.seen = updates, []

    def loss(self, model, batch, **options):
        outputs = model(batch["input_ids"], labels=batch["labels"], **options)
        each = torch.nn.functional.cross_entropy(
            outputs.logits[:, :-1].transpose(1, 2), batch["labels"][:, 1:], reduction="none"
        )
        self.seen += zip(batch["index"].tolist(), each.mean(1).tolist(), strict=True)
        return outputs.loss

    def end(self, lr):
        gathered = [None] * dist.get_world_size()
        dist.all_gather_object(gathered, self.seen)
        by_index, self.seen = dict(pair for rank in gathered for pair in rank), []
        self.updates.append({"indexes": sorted(by_index), "loss": sum(by_index.values()) / len(by_index), "lr": [lr]})


def _built(request):
    model = model_for(request)
    optimizer = torch.optim.AdamW(groups_of(model, request), lr=PEAK, **ADAM)
    settings = request.get("settings", {"num_warmup_steps": 3, "num_training_steps": UPDATES})
    return model, optimizer, transformers.get_cosine_schedule_with_warmup(optimizer, **settings)


def trainer_with_samples(request, updates):
    steps = Steps(updates)

    class Recording(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            loss = steps.loss(model, inputs, num_items_in_batch=num_items_in_batch)
            return loss * self.accelerator.num_processes

    class AtEachStep(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *args, optimizer, **others):
            steps.end(optimizer.param_groups[0]["lr"])

    own = {
        "learning_rate": PEAK,
        "warmup_steps": 3,
        "max_steps": UPDATES,
        "lr_scheduler_type": "cosine",
        "weight_decay": DECAY,
    }
    fixed = {
        "use_cpu": True,
        "report_to": [],
        "disable_tqdm": True,
        "remove_unused_columns": False,
        "max_grad_norm": 0.0,
    }
    saving = {"save_steps": request["save_at"]} if "save_at" in request else {"save_strategy": "no"}
    arguments = {**fixed, **saving, **({} if "load" in request else own), **request["launch"]}
    args = transformers.TrainingArguments(request.get("save", request["store"] + ".out"), **arguments)
    trainer = Recording(model_for(request), args, train_dataset=Data(request["length"]), callbacks=[AtEachStep()])
    if "samples" in request:
        lrshim.trainer.use_samples(trainer, request["samples"])
    trainer.train(resume_from_checkpoint=request.get("load"))


def accelerate_with_samples(request, updates):
    steps, data = Steps(updates), Data(request["length"])
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=request["accumulation"])
    samples = lrshim.remaining_samples(request["samples"], len(data))
    sampler = samples.batch_sampler(
        request["micro"], ranks=accelerator.num_processes, rank="all", step=samples.first_step
    )
    model, optimizer, scheduler, loader = accelerator.prepare(*_built(request), DataLoader(data, batch_sampler=sampler))
    accelerator.load_state(request["load"])
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(steps.loss(model, batch))
            if accelerator.sync_gradients:
                steps.end(optimizer.param_groups[0]["lr"])
            optimizer.step(), scheduler.step(), optimizer.zero_grad()


def engine_with_samples(request, updates):
    steps, data, model = Steps(updates), Data(request["length"]), model_for(request)
    config = {**request["engine"], "train_micro_batch_size_per_gpu": request["micro"]}
    engine, *_ = deepspeed.initialize(model=model, model_parameters=groups_of(model, {}), config=config)
    if "samples" in request:
        engine.load_checkpoint(request["load"])
        samples = lrshim.remaining_samples(request["samples"], len(data))
        sampler = samples.batch_sampler(
            request["micro"], ranks=request["ranks"], rank=request["rank"], step=engine.global_steps
        )
        batches = zip(sampler.loss_weights(), DataLoader(data, batch_sampler=sampler), strict=True)
    else:
        own = DataLoader(data, request["micro"], sampler=DistributedSampler(data, seed=5))
        batches = ((1.0, batch) for epoch in range(UPDATES) for batch in (own.sampler.set_epoch(epoch) or own))
    for weight, batch in islice(batches, (UPDATES - engine.global_steps) * engine.gradient_accumulation_steps()):
        engine.backward(weight * steps.loss(engine, batch))
        if is_last := engine.is_gradient_accumulation_boundary():
            steps.end(engine.optimizer.param_groups[0]["lr"])
        engine.step()
        if is_last and engine.global_steps == request.get("save_at"):
            engine.save_checkpoint(request["save"])


def lightning_with_samples(request, updates):
    steps, data = Steps(updates), Data(request["length"])

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, *self.built = _built(request)

        def training_step(self, batch):
            return steps.loss(self.model, batch)

        def on_before_optimizer_step(self, optimizer):
            steps.end(optimizer.param_groups[0]["lr"])

        def configure_optimizers(self):
            return [self.built[0]], [{"scheduler": self.built[1], "interval": "step"}]

        def train_dataloader(self):
            if "samples" not in request:
                return DataLoader(data, request["micro"], shuffle=True)
            samples = lrshim.remaining_samples(request["samples"], len(data))
            place = {"ranks": self.trainer.world_size, "rank": self.global_rank, "step": lambda: self.global_step}
            return DataLoader(data, batch_sampler=samples.batch_sampler(request["micro"], **place))

    class Save(lightning.pytorch.callbacks.ModelCheckpoint):
        def _save_checkpoint(self, trainer, path):
            if trainer.global_step == request.get("save_at"):
                super()._save_checkpoint(trainer, f"{request['save']}/last.ckpt")
                trainer.lightning_module.model.config.save_pretrained(request["save"])

    lightning.seed_everything(11)
    ranks = {"devices": request["ranks"], "strategy": "ddp" if request["ranks"] > 1 else "auto"}
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    saver = Save(request["store"] + ".out", every_n_train_steps=1, save_top_k=-1)
    options = {
        "accumulate_grad_batches": request.get("accumulation", 1),
        "use_distributed_sampler": "samples" not in request,
    }
    plugins = [TorchElasticEnvironment()]
    trainer = lightning.Trainer(
        accelerator="cpu", callbacks=[saver], plugins=plugins, max_steps=UPDATES, **ranks, **quiet, **options
    )
    trainer.fit(Module(), ckpt_path=request.get("load"))


def script_with_samples(request, updates):
    """As ColossalAI's and bmtrain's scripts have it: a loop of their own, around a DataLoader."""
    warnings.simplefilter("error", lrshim.LrshimWarning)
    steps, data, folder = Steps(updates), Data(request["length"]), Path(request["load"])
    model, optimizer, scheduler = _built({**request, "weights": folder})
    optimizer.load_state_dict(torch.load(folder / "optimizer.pt"))
    scheduler.load_state_dict(torch.load(folder / "scheduler.pt"))
    samples = lrshim.remaining_samples(folder, len(data))
    sampler = samples.batch_sampler(request["micro"], ranks=1, rank=0, step=samples.first_step)
    for count, (weight, batch) in enumerate(
        zip(sampler.loss_weights(), DataLoader(data, batch_sampler=sampler), strict=True), 1
    ):
        (weight * steps.loss(model, batch) / sampler.accumulation).backward()
        if count % sampler.accumulation == 0:
            steps.end(optimizer.param_groups[0]["lr"])
            optimizer.step(), scheduler.step(), optimizer.zero_grad()
