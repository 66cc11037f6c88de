"""Two real Accelerate processes: save a run, and resume a copy that took another's schedule."""

import json
from pathlib import Path

import torch
import transformers
from accelerate import Accelerator

import lrshim
from support import zoo
from support.checkpoints import train, watch
from support.commands import as_json
from support.runs import adapter

CARRIERS = [
    name for name in zoo.ADAPTED if isinstance(zoo.draw(name, 2).run().scheduler, torch.optim.lr_scheduler.LRScheduler)
]


def job(factory, settings, lr, updates, load=None, save=None, **options):
    accelerator = Accelerator(cpu=True, **options)
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.AdamW([{"params": [model.weight]}, {"params": [model.bias]}], lr=lr)
    used = watch(optimizer, [])
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, factory(optimizer, **settings))
    if load:
        accelerator.load_state(load)
    for update in range(updates):
        if save and update == 6:
            accelerator.save_state(save)
        accelerator.backward(model(torch.ones(2)).sum())
        optimizer.step()
        scheduler.step()
    accelerator.wait_for_everyone()
    return accelerator, used


def carrying(name):
    """A drop-in that is resumed before it is prepared."""

    def build(optimizer):
        scheduler = adapter(name)(optimizer, **zoo.draw(name, 2).settings)
        lrshim.resume(scheduler, "source")
        return scheduler

    return build


def samples_in_an_update(folder, **arguments):
    """As Trainer's model is given them, over all ranks."""
    sizes = []

    class Count(transformers.TrainerCallback):
        def on_train_begin(self, args, state, control, model=None, **kwargs):
            model.transformer.wte.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))

    train(folder, callbacks=[Count()], max_steps=2, save_steps=2, gradient_accumulation_steps=2, **arguments)
    total = torch.tensor(sum(sizes))
    torch.distributed.all_reduce(total)
    return int(total) / 2


def main():
    linear = (transformers.get_linear_schedule_with_warmup, {"num_warmup_steps": 4, "num_training_steps": 40}, 5e-4)
    accelerator, original = job(*linear, updates=20, save="saved")
    job(*linear, updates=7, save="stepped-once", step_scheduler_with_optimizer=False)
    if accelerator.is_main_process:
        out = as_json("convert", "source", "--to", "transformers", "--into", "saved", "-o", "converted")
        Path("conversion.json").write_text(json.dumps(out))
    accelerator.wait_for_everyone()
    out = json.loads(Path("conversion.json").read_text())
    factory = getattr(transformers.optimization, out["scheduler"].partition(".")[2])
    _, resumed = job(factory, out["settings"], out["base_lrs"][0], updates=14, load="converted")
    report = {"original": original, "resumed": resumed, "own-batches": samples_in_an_update("own-batches")}
    report["split-batches"] = samples_in_an_update("split-batches", accelerator_config={"split_batches": True})
    report["carried"] = {name: job(carrying(name), {}, 1e-3, updates=14)[1] for name in CARRIERS}
    job(carrying(CARRIERS[0]), {}, 1e-3, updates=7, save="carrying", step_scheduler_with_optimizer=False)
    report["requeued"] = job(carrying(CARRIERS[0]), {}, 1e-3, updates=8, load="carrying")[1]
    if accelerator.is_main_process:
        Path("report.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main()
