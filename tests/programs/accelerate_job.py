"""Two real Accelerate processes: save a run, and resume a copy that took another's schedule."""

import json
from pathlib import Path

import torch
import transformers
from accelerate import Accelerator

from support.checkpoints import train, watch
from support.commands import as_json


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
    if accelerator.is_main_process:
        Path("report.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main()
