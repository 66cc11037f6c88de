"""The real DeepSpeed engine, alone and under Trainer, as a source and as a target."""

import json
import re
from argparse import Namespace
from pathlib import Path

import deepspeed
import torch

import lrshim
import lrshim.deepspeed
from support.checkpoints import train
from support.commands import as_json

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or it compiles for minutes
PARAMS = {"total_num_steps": 20, "warmup_num_steps": 4, "warmup_max_lr": 5e-4, "warmup_type": "linear"}
SCHEDULER = {"scheduler": {"type": "WarmupDecayLR", "params": PARAMS}}


def config(stage, lr=5e-4, **more):
    optimizer = {"type": "AdamW", "params": {"lr": lr, "torch_adam": True}}
    return {"train_batch_size": 8, "optimizer": optimizer, "zero_optimization": {"stage": stage}, **more}


def job(settings, updates, load=None, save=None, scheduler=None, carry=None, bias=None, option="lr"):
    model = torch.nn.Linear(4, 1)
    groups = [{"params": [model.weight]}, {"params": [model.bias], **(bias or {})}]
    engine, *_ = deepspeed.initialize(model=model, model_parameters=groups, config=settings, lr_scheduler=scheduler)
    used = []
    step = engine.optimizer.step
    engine.optimizer.step = lambda: (used.append([g[option] for g in engine.optimizer.param_groups]), step())
    if load:
        engine.load_checkpoint(load)
    if carry:
        lrshim.resume(engine.lr_scheduler, carry)
    for update in range(updates):
        if save and update == 6:
            engine.save_checkpoint(save)
        engine.backward(engine(torch.ones(8, 4)).sum())
        engine.step()
    return used


def adapter(optimizer):
    return lrshim.deepspeed.WarmupDecayLR(optimizer, **PARAMS)


def to_universal(run, folder):
    from deepspeed.checkpoint import ds_to_universal

    workers = {"num_extract_workers": 1, "num_merge_workers": 1}
    paths = {"input_folder": str(run / "global_step6"), "output_folder": str(folder / "global_step6_universal")}
    ds_to_universal.main(Namespace(**paths, **workers, keep_temp_folder=False, strict=True, inject_missing_state=True))


def main():
    deepspeed.init_distributed("gloo")
    report = {}
    for stage in range(4):
        report[f"original {stage}"] = job(config(stage, **SCHEDULER), 20, save=f"zero{stage}")
        out = as_json("convert", "source", "--to", "deepspeed", "--into", f"zero{stage}", "-o", f"converted{stage}")
        report[f"resumed {stage}"] = job(
            config(stage, out["base_lrs"][0], **out["launch"]), 14, load=f"converted{stage}"
        )
    to_universal(Path("zero1"), Path("universal"))
    out = as_json("convert", "source", "--to", "deepspeed", "--into", "universal", "-o", "universal-converted")
    settings = config(1, out["base_lrs"][0], **out["launch"], checkpoint={"load_universal": True})
    report["universal, resumed"] = job(settings, 14, load="universal-converted")
    cosine = {"type": "WarmupCosineLR", "params": {"total_num_steps": 20, "warmup_num_steps": 4}}
    report["own rates"] = job(config(1, scheduler=cosine), 20, save="own-rates", bias={"lr": 1e-4})
    changed = config(1, **SCHEDULER)
    changed["optimizer"]["params"]["betas"] = [0.9, 0.95]
    Path("betas.json").write_text(json.dumps(changed))
    report["betas"] = job(changed, 1, load="zero1", option="betas")
    report["adapter"] = job(config(1), 20, scheduler=adapter)
    report["adapter carrying"] = job(config(1), 14, scheduler=adapter, carry="source", save="carrying")
    report["adapter reloaded"] = job(config(1), 8, scheduler=adapter, load="carrying")
    as_json("convert", "source", "--to", "deepspeed", "--carry", "--into", "zero1", "-o", "carried")
    report["carried"] = job(config(1), 14, scheduler=adapter, load="carried")

    trainer = {"learning_rate": 5e-4, "max_steps": 20, "warmup_steps": 4, "lr_scheduler_type": "cosine"}
    auto = {"type": "WarmupLR", "params": dict.fromkeys(("warmup_min_lr", "warmup_max_lr", "warmup_num_steps"), "auto")}
    report["overridden"] = train("overridden", deepspeed=config(1, scheduler=auto), **trainer)
    report["under trainer"] = train("trainer", deepspeed=config(1), **trainer)
    out = as_json(
        "convert", "source", "--to", "transformers", "--into", "trainer/checkpoint-20", "-o", "trainer-converted"
    )
    settings = config(1, out["base_lrs"][0])
    report["under trainer, resumed"] = train("again", "trainer-converted", deepspeed=settings, **out["launch"])
    out = as_json("convert", "source", "--to", "deepspeed", "--into", "overridden", "-o", "engine-converted")
    (note,) = (note for note in out["notes"] if note.startswith("Give Trainer"))
    arguments = {name: json.loads(value) for name, value in re.findall(r"(\w+)=([\d.e-]+)", note)}
    settings = config(1, out["base_lrs"][0], **out["launch"])
    report["engine's, resumed"] = train("once-more", "engine-converted", deepspeed=settings, **arguments)
    Path("report.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main()
