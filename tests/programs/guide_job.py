"""Runs the examples of the README and the migration guide, in order, on real checkpoints."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import bmtrain
import deepspeed
import torch
from accelerate import Accelerator
from colossalai.booster import Booster
from torch.optim.optimizer import register_optimizer_step_pre_hook
from transformers import LlamaForCausalLM

from loops.shared_job import groups_of, model_for
from support.commands import ROOT
from support.runs import HF_LINEAR, lengths, stock

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


class Adam(torch.optim.AdamW):
    def state_dict(self, gather=False):  # as bmtrain's optimizers have it
        return super().state_dict()


def script():
    """What the examples take the reader's script to have."""
    model = model_for({"model": "as megatron's llama"})
    groups = groups_of(model, {})
    return {
        "model": model,
        "groups": groups_of(model, {}),
        "optimizer": Adam(groups, lr=1e-3),
        "dataset": [{"input_ids": torch.arange(4), "labels": torch.arange(4)}] * 64,
        "your_arguments": {"use_cpu": True, "report_to": [], "disable_tqdm": True},
        "your_config": {"train_batch_size": 8, "zero_optimization": {"stage": 2}},
        "accelerator": Accelerator(cpu=True),
        "booster": Booster(),
        "optim_manager": bmtrain.optim.OptimManager(grad_scale=1),
    }


def save_own_run():
    model = LlamaForCausalLM.from_pretrained("hf-weights")
    optimizer = torch.optim.AdamW(groups_of(model, {}))
    parts = {"net": model, "adam": optimizer, "lr_sched": stock(HF_LINEAR)(optimizer, **lengths(5, 50))}
    model(torch.arange(4)[None]).logits.sum().backward()
    optimizer.step()
    os.mkdir("own-run")
    torch.save({name: part.state_dict() for name, part in parts.items()}, "own-run/last.pt")


def main():
    deepspeed.init_distributed("gloo")
    save_own_run()
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    report, used = {"commands": 0}, []
    register_optimizer_step_pre_hook(lambda opt, *_: used.append(opt.param_groups[0]["lr"]))
    for page in ("README.md", "migration_guide.md"):
        for language, code in re.findall(r"```(\w+)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
            if language == "sh" and not code.startswith(("scripts/", "pip ")):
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
