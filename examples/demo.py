"""Moves a small run from DeepSpeed's ZeRO-2 to Trainer half way, with lrshim and without: `demo.py PICTURE`.

All three runs are real, on a CPU. The model is a small Llama, which learns the bytes of the project's licence.
"""

import contextlib
import itertools
import json
import logging
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed
import numpy as np
import torch
import transformers
from matplotlib.figure import Figure

UPDATES, MOVE_AT, WARMUP, BATCH, LENGTH = 240, 120, 20, 16, 48
PEAK, ADAM = 1e-2, {"betas": [0.9, 0.95], "eps": 1e-8, "weight_decay": 0.0}
TEXT = torch.tensor(list((Path(__file__).parents[1] / "LICENSE").read_bytes()))
#: 1,125 samples, so that the run has several shuffled epochs, and each ends with a short batch.
SAMPLES = TEXT[9 * torch.arange(1125)[:, None] + torch.arange(LENGTH)]
SEED = 3


def shuffled():
    sampler = torch.utils.data.DistributedSampler(SAMPLES, num_replicas=1, rank=0, seed=SEED)
    for epoch in itertools.count():
        sampler.set_epoch(epoch)
        yield from SAMPLES[list(sampler)].split(BATCH)


def unbroken(folder):
    """Yield each step's learning rate and loss. On the way, save a checkpoint with the model's config."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=128, **sizes))
    schedule = {"total_num_steps": UPDATES, "warmup_num_steps": WARMUP, "warmup_type": "linear", "cos_min_ratio": 0.1}
    config = {
        "train_batch_size": BATCH,
        "zero_optimization": {"stage": 2},
        "gradient_clipping": 0.0,
        "optimizer": {"type": "AdamW", "params": {"lr": PEAK, "torch_adam": True, **ADAM}},
        "scheduler": {"type": "WarmupCosineLR", "params": schedule},
    }
    with one_process(folder):
        engine, optimizer, _, _ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
        for update, tokens in enumerate(itertools.islice(shuffled(), UPDATES)):
            if update == MOVE_AT:
                engine.save_checkpoint(folder / "deepspeed-run")
                model.config.save_pretrained(folder / "deepspeed-run")
            loss = engine(tokens, labels=tokens).loss
            yield optimizer.param_groups[0]["lr"], loss.item()
            engine.backward(loss)
            engine.step()


@contextlib.contextmanager
def one_process(folder):
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or it compiles for minutes
    with mock.patch.dict(os.environ, RANK="0", LOCAL_RANK="0", WORLD_SIZE="1"):
        torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=0, world_size=1)
        yield
        torch.distributed.destroy_process_group()


def in_trainer(folder, arguments, resume=None):
    used = []

    class Recording(transformers.Trainer):
        def compute_loss(self, model, inputs, **others):
            loss = model(inputs["input_ids"], labels=inputs["input_ids"]).loss
            used.append((self.optimizer.param_groups[0]["lr"], loss.item()))
            self.control.should_training_stop = len(used) == UPDATES - MOVE_AT
            return loss

    fixed = {"save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
    args = transformers.TrainingArguments(folder / "next", **fixed, **arguments)
    model = transformers.LlamaForCausalLM.from_pretrained(folder / "resumed")
    trainer = Recording(model, args, train_dataset=[{"input_ids": tokens} for tokens in SAMPLES])
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(resume_from_checkpoint=resume and str(resume))
    return np.array(used)


def converted(folder):
    command = f"convert deepspeed-run --to transformers --until {UPDATES} -o resumed"
    command += f" --data-order distributed,seed={SEED} --to-processes 1"
    print(f"\n$ lrshim {command}", flush=True)
    words = [sys.executable, "-m", "lrshim", *command.split(), "--force"]
    subprocess.run(words, cwd=folder, check=True)
    return json.loads(subprocess.run([*words, "--json"], cwd=folder, check=True, capture_output=True).stdout)["launch"]


def draw(whole, moves, path):
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    rates, losses, gaps = figure.subplots(1, 3)
    for panel, values in ((rates, whole[:, 0]), (losses, whole[:, 1])):
        panel.plot(values, color="silver", linewidth=4, label="unbroken, in DeepSpeed")
    for (name, run), colour in zip(moves.items(), ("tab:red", "tab:blue"), strict=True):
        for panel, values in ((rates, run[:, 0]), (losses, run[:, 1]), (gaps, run[:, 1] - whole[MOVE_AT:, 1])):
            panel.plot(range(MOVE_AT, UPDATES), values, color=colour, linewidth=1.2, label=f"to Trainer, {name}")
    for panel, title in ((rates, "Learning rate"), (losses, "Loss"), (gaps, "Loss, less the unbroken run's")):
        panel.axvline(MOVE_AT, color="dimgray", linestyle=":", linewidth=1)
        panel.set(xlabel="step", title=title, xlim=(0, UPDATES))
        panel.spines[["top", "right"]].set_visible(False)
    losses.set_ylim(top=whole[WARMUP:, 1].max())
    figure.legend(*rates.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)


def main(picture):
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        print(f"Training for {UPDATES} steps in DeepSpeed, with a checkpoint after {MOVE_AT}.", flush=True)
        print("The first time, DeepSpeed compiles an extension, which takes some minutes.", flush=True)
        whole = np.array(list(unbroken(folder)))
        launch = converted(folder)
        # Even with all the right settings, the weights alone start the schedule, Adam and the data over.
        moves = {
            "weights alone": in_trainer(folder, launch),
            "with lrshim": in_trainer(folder, launch, folder / "resumed"),
        }
    print(f"\nThe largest gap to the unbroken run, over its last {UPDATES - MOVE_AT} steps:")
    for name, run in moves.items():
        rate, loss = np.abs(run - whole[MOVE_AT:]).max(axis=0)
        print(f"  {name:<14} loss {loss:.1e}   learning rate {rate / PEAK:.1e} of the peak")
    draw(whole, moves, picture)
    print(f"Wrote {picture}")


if __name__ == "__main__":
    main(sys.argv[1])
