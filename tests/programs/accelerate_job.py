"""Two real Accelerate processes: save a run, and resume a copy that took another's schedule."""

import json
from pathlib import Path

import torch
import transformers
from accelerate import Accelerator

from support.checkpoints import watch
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
    if accelerator.is_main_process:
        Path("report.json").write_text(json.dumps({"original": original, "resumed": resumed}))


if __name__ == "__main__":
    main()
