"""The source that most tests convert, and real Trainer runs."""

import torch

from support.megatron import saved
from support.schedules import BATCH


def save_megatron(root):
    """A floored cosine at update 10 of 24, as Megatron's loop saved it."""
    return saved().copy(root)


def source_rates(start=10, stop=24):
    return saved().unbroken.rates()[start:stop]


def watch(optimizer, used):
    """Record the rate that each update really uses; a loop can log one and use another."""
    optimizer.register_step_pre_hook(lambda opt, *_: used.append([float(g["lr"]) for g in opt.param_groups]))
    return used


def tiny_model():
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    sizes = {"vocab_size": 16, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 1}
    return GPT2LMHeadModel(GPT2Config(bos_token_id=0, eos_token_id=0, **sizes))


def train(folder, resume=None, callbacks=(), model=None, **arguments):
    """Run the real Trainer, and return the rates that its updates used."""
    from transformers import Trainer, TrainerCallback, TrainingArguments

    used = []

    class Watch(TrainerCallback):
        def on_train_begin(self, args, state, control, optimizer=None, **kwargs):
            while hasattr(optimizer, "optimizer"):
                optimizer = optimizer.optimizer
            watch(optimizer, used)

    options = {"per_device_train_batch_size": BATCH, "save_steps": 10, "logging_steps": 1, "disable_tqdm": True}
    options["report_to"] = []
    args = TrainingArguments(str(folder), use_cpu=True, **{**options, **arguments})
    data = [{"input_ids": torch.arange(4) + index % 8, "labels": torch.arange(4)} for index in range(64)]
    trainer = Trainer(model or tiny_model(), args, train_dataset=data, callbacks=[*callbacks, Watch()])
    trainer.train(resume_from_checkpoint=resume and str(resume))
    return used


def updates(model, optimizer, step, count):
    used = watch(optimizer, [])
    for _ in range(count):
        model(torch.ones(2)).sum().backward()
        step()
    return list(used)
