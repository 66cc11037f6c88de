"""Small checkpoints: real ones from Trainer, and others laid out as their frameworks lay them out."""

from argparse import Namespace

import torch

from support.runs import BATCH, MEGATRON, Run, megatron_settings, stock

#: A floored cosine over 24 updates, which most tests convert from update 10.
SOURCE = megatron_settings(min_lr=1e-4, lr_warmup_steps=4 * BATCH, lr_decay_steps=24 * BATCH, wd_incr_steps=24 * BATCH)
GROUPS = [{"max_lr": 1e-3, "min_lr": 1e-4, "wd_mult": multiplier} for multiplier in (1.0, 0.0)]


def source_rates(start=10, stop=24):
    return Run(MEGATRON, SOURCE, stock).take(stop)[start:]


def megatron_state(step=10, settings=SOURCE, skipped=0, **arguments):
    """What Megatron's training loop saves, around the real scheduler's state."""
    bounds = {key: settings[key] for key in ("max_lr", "min_lr")}
    run = Run(MEGATRON, settings, stock, groups=[{**group, **bounds} for group in GROUPS]).after(step)
    args = {
        "lr": settings["max_lr"],
        "min_lr": settings["min_lr"],
        "lr_warmup_init": settings["init_lr"],
        "lr_decay_style": settings["lr_decay_style"],
        "lr_warmup_iters": settings["lr_warmup_steps"] // BATCH,
        "lr_decay_iters": settings["lr_decay_steps"] // BATCH,
        "lr_wsd_decay_iters": settings.get("wsd_decay_steps", 0) // BATCH or None,
        "lr_wsd_decay_style": settings.get("lr_wsd_decay_style", "exponential"),
        "train_iters": settings["wd_incr_steps"] // BATCH,
        "global_batch_size": BATCH,
        "weight_decay": settings["end_wd"],
        "consumed_train_samples": (step + skipped) * BATCH,
        "params_dtype": torch.bfloat16,
        **dict.fromkeys(("train_samples", "lr_decay_samples", "lr_warmup_fraction", "rampup_batch_size")),
        **arguments,
    }
    return {
        "args": Namespace(**args),
        "iteration": step + skipped,
        "model": {"weight": torch.arange(6.0)},
        "optimizer": {"optimizer": run.optimizer.state_dict()},
        "opt_param_scheduler": run.scheduler.state_dict(),
    }


def save_megatron(root, state=None, ranks=("mp_rank_00",)):
    state = state or megatron_state()
    for rank in ranks:
        folder = root / f"iter_{state['iteration']:07d}" / rank
        folder.mkdir(parents=True)
        torch.save(state, folder / "model_optim_rng.pt")
    (root / "latest_checkpointed_iteration.txt").write_text(str(state["iteration"]))
    return root


def resumed_megatron(state, launch):
    """The real scheduler, built from launch flags as Megatron builds it, with its equality check on."""
    unit = "iters" if "--lr-decay-iters" in launch else "samples"
    size = launch["--global-batch-size"] if unit == "iters" else 1
    settings = megatron_settings(
        init_lr=launch.get("--lr-warmup-init", 0.0),
        max_lr=launch["--lr"],
        min_lr=launch["--min-lr"],
        lr_warmup_steps=launch[f"--lr-warmup-{unit}"] * size,
        lr_decay_steps=launch[f"--lr-decay-{unit}"] * size,
        lr_decay_style=launch["--lr-decay-style"],
        start_wd=launch["--weight-decay"],
        end_wd=launch["--weight-decay"],
        wd_incr_steps=launch[f"--train-{unit}"] * size,
        wsd_decay_steps=launch.get(f"--lr-wsd-decay-{unit}", 0) * size,
        lr_wsd_decay_style=launch.get("--lr-wsd-decay-style"),
        use_checkpoint_opt_param_scheduler="--use-checkpoint-opt_param-scheduler" in launch,
    )
    run = Run(MEGATRON, settings, stock, batch=launch["--global-batch-size"])
    run.optimizer.load_state_dict({"state": {}, **state["optimizer"]["optimizer"]})
    run.scheduler.load_state_dict(state["opt_param_scheduler"])
    return run


def watch(optimizer, used):
    """Record the rate that each update really uses; a loop can log one and use another."""
    optimizer.register_step_pre_hook(lambda opt, *_: used.append([float(g["lr"]) for g in opt.param_groups]))
    return used


def tiny_model():
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    sizes = {"vocab_size": 16, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 1}
    return GPT2LMHeadModel(GPT2Config(bos_token_id=0, eos_token_id=0, **sizes))


def train(folder, resume=None, callbacks=(), **arguments):
    """Run the real Trainer, and return the rates that its updates used."""
    from transformers import Trainer, TrainerCallback, TrainingArguments

    used = []

    class Watch(TrainerCallback):
        def on_train_begin(self, args, state, control, optimizer=None, **kwargs):
            while hasattr(optimizer, "optimizer"):
                optimizer = optimizer.optimizer
            watch(optimizer, used)

    options = {"per_device_train_batch_size": BATCH, "save_steps": 10, "logging_steps": 1, "disable_tqdm": True}
    args = TrainingArguments(str(folder), use_cpu=True, report_to=[], **{**options, **arguments})
    data = [{"input_ids": torch.arange(4) + index % 8, "labels": torch.arange(4)} for index in range(64)]
    trainer = Trainer(tiny_model(), args, train_dataset=data, callbacks=[*callbacks, Watch()])
    trainer.train(resume_from_checkpoint=resume and str(resume))
    return used
