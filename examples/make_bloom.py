"""Writes bloom-176b.pt: BLOOM-176B's schedule at iteration 12,695, as megatron-core's scheduler saves it.

The figures are from BigScience's launch script and chronicles:
https://github.com/bigscience-workshop/bigscience/tree/9e64edec2ad1fb9263bf39ba616a84ff64b4d947/train/tr11-176B-ml
"""

from pathlib import Path

import torch
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

CONSUMED_SAMPLES = 9_841_584

scheduler = OptimizerParamScheduler(
    torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))]),
    init_lr=0.0,
    max_lr=6e-5,
    min_lr=6e-6,
    lr_warmup_steps=183_105,
    lr_decay_steps=200_000_000,
    lr_decay_style="cosine",
    start_wd=0.1,
    end_wd=0.1,
    wd_incr_steps=220_000_000,
    wd_incr_style="constant",
)
scheduler.step(CONSUMED_SAMPLES)
torch.save(scheduler.state_dict(), Path(__file__).with_name("bloom-176b.pt"))
