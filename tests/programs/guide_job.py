"""Runs the examples of the README and the migration guide, in order, on real checkpoints."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import bmtrain
import deepspeed
import torch
from accelerate import Accelerator
from colossalai.booster import Booster
from colossalai.interface import OptimizerWrapper
from torch.optim.optimizer import register_optimizer_step_pre_hook

from support.checkpoints import tiny_model, train
from support.commands import ROOT
from support.runs import HF_LINEAR, lengths, stock

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
LAUNCH = (
    "--lr 1e-3 --min-lr 1e-4 --lr-decay-style cosine --lr-warmup-iters 4 --train-iters 24 --global-batch-size 8 "
    "--weight-decay 0.1"
)


class Adam(torch.optim.AdamW):
    def state_dict(self, gather=False):  # as bmtrain's optimizers have it
        return super().state_dict()


def script():
    """What the examples take the reader's script to have."""
    model = tiny_model()
    first, *others = model.parameters()
    return {
        "model": model,
        "optimizer": Adam([{"params": [first]}, {"params": others}], lr=1e-3),
        "dataset": [{"input_ids": torch.arange(4), "labels": torch.arange(4)}] * 64,
        "your_arguments": {"use_cpu": True, "report_to": [], "disable_tqdm": True},
        "your_config": {
            "train_batch_size": 8,
            "optimizer": {"type": "AdamW", "params": {"lr": 1e-3, "torch_adam": True}},
        },
        "accelerator": Accelerator(cpu=True),
        "booster": Booster(),
        "optim_manager": bmtrain.optim.OptimManager(grad_scale=1),
    }


def make_checkpoints():
    shutil.copytree(ROOT / "examples", "examples")
    Path("launch.sh").write_text("python pretrain_gpt.py " + LAUNCH)
    train("hf-run", learning_rate=5e-4, warmup_steps=2, max_steps=20)
    tiny_model().save_pretrained("hf-weights")

    has = script()
    has["optim_manager"].add_optimizer(has["optimizer"], stock("bmtrain.Cosine")(has["optimizer"], 1e-3, 10, 100, 40))
    os.mkdir("bmtrain-run")
    torch.save(has["optim_manager"].state_dict(), "bmtrain-run/model.rank-0.opt")

    has = script()
    os.mkdir("colossalai-run")
    scheduler = stock("colossalai.CosineAnnealingWarmupLR")(has["optimizer"], 50, 5)
    has["booster"].save_lr_scheduler(scheduler, "colossalai-run/lr_scheduler")
    has["booster"].save_optimizer(OptimizerWrapper(has["optimizer"]), "colossalai-run/optimizer")

    has = script()
    has["accelerator"].prepare(has["model"], has["optimizer"], stock(HF_LINEAR)(has["optimizer"], **lengths(5, 50)))
    has["accelerator"].save_state("accelerate-run")

    has = script()
    config = {**has["your_config"], "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 5}}}
    deepspeed.initialize(model=has["model"], model_parameters=has["model"].parameters(), config=config)[
        0
    ].save_checkpoint("deepspeed-run")


def main():
    deepspeed.init_distributed("gloo")
    make_checkpoints()
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    report, used = {"commands": 0}, []
    register_optimizer_step_pre_hook(lambda opt, *_: used.append(opt.param_groups[0]["lr"]))
    for page in ("README.md", "migration_guide.md"):
        for language, code in re.findall(r"```(\w+)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
            if language == "sh" and not code.startswith("scripts/"):
                subprocess.run(["sh", "-e", "-c", code], env=environment, check=True)
                report["commands"] += code.count("lrshim ")
            elif language == "python":
                has = script()
                used.clear()
                exec(code, has)
                if resumed := re.search(r'"(for-\w+|hf-carried)', code):
                    for _ in range(0 if used else 10):
                        used.append(has["optimizer"].param_groups[0]["lr"])
                        has["scheduler"].step()
                    report[resumed[1]] = list(used)
    Path("report.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main()
