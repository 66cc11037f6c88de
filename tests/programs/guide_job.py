"""Runs the documentation's examples, in order, on real checkpoints, and reports on each."""

import io
import json
import os
import re
import subprocess
import sys
import traceback
from contextlib import redirect_stdout
from pathlib import Path

import bmtrain
import deepspeed
import torch
from accelerate import Accelerator
from colossalai.booster import Booster
from torch.optim.optimizer import register_optimizer_step_pre_hook
from transformers import LlamaForCausalLM

from loops.shared_job import groups_of, model_for
from support.examples import examples
from support.runs import stock
from support.schedules import HF_LINEAR, lengths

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
        "dataset": [{"input_ids": torch.arange(4), "labels": torch.arange(4)}] * 192,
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
    optimizer.step(), parts["lr_sched"].step()
    os.mkdir("own-run")
    torch.save({name: part.state_dict() for name, part in parts.items()}, "own-run/last.pt")


def run_shell(example):
    # A reader's shell is no rank of this job.
    environment = {name: text for name, text in os.environ.items() if not re.search("RANK|WORLD_SIZE|^MASTER_", name)}
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(["sh", "-e", "-x", "-c", example.code], env=environment, capture_output=True, text=True)
    error = f"{done.stderr}{done.stdout}Exit status {done.returncode}" if done.returncode else None
    return {"error": error, "printed": done.stdout}


def run_python(example):
    """Return the example's error, or what it printed and the learning rates of the run that it resumed."""
    has, used = script(), []
    hook = register_optimizer_step_pre_hook(lambda opt, *_: used.append(opt.param_groups[0]["lr"]))
    try:
        with redirect_stdout(io.StringIO()) as printed:
            exec(example.code, has)
        if example.resumes and not used:
            for _ in range(10):
                used.append(has["optimizer"].param_groups[0]["lr"])
                has["scheduler"].step()
    except Exception:
        return {"error": traceback.format_exc()}
    finally:
        hook.remove()
    return {"error": None, "printed": printed.getvalue(), "rates": used}


def main():
    deepspeed.init_distributed("gloo")
    save_own_run()
    runners = {"sh": run_shell, "python": run_python}
    report = {example.name: runners[example.language](example) for example in examples()}
    Path("report.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main()
