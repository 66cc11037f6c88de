"""NeMo Automodel's scheduler and checkpoint wrapper on a small model."""

import torch

from support.checkpoints import updates

BY_UPDATES = {
    "init_lr": 1e-4,
    "max_lr": 1e-3,
    "min_lr": 1e-5,
    "lr_warmup_steps": 10,
    "lr_decay_steps": 100,
    "lr_decay_style": "cosine",
    "start_wd": 0.1,
    "end_wd": 0.1,
    "wd_incr_steps": 100,
    "wd_incr_style": "constant",
}


class SteppedByOne:
    def __init__(self, kind, settings, **options):
        self.model = torch.nn.Linear(2, 1)
        groups = [{"params": [self.model.weight]}, {"params": [self.model.bias], **options}]
        self.optimizer = torch.optim.AdamW(groups, lr=settings["max_lr"])
        self.scheduler = kind(self.optimizer, **settings)

    def take(self, count):
        return updates(self.model, self.optimizer, lambda: (self.optimizer.step(), self.scheduler.step(1)), count)


def automodel(settings, **options):
    from nemo_automodel.components.checkpoint.stateful_wrappers import OptimizerState
    from nemo_automodel.components.optim.scheduler import OptimizerParamScheduler

    run = SteppedByOne(OptimizerParamScheduler, settings, **options)
    return run, OptimizerState(run.model, run.optimizer, [run.scheduler])
