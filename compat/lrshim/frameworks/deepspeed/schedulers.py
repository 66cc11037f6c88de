"""The list of DeepSpeed's schedulers."""

from lrshim.frameworks.deepspeed.one_cycle import ONE_CYCLE
from lrshim.frameworks.deepspeed.warmup import WARMUP, WARMUP_COSINE, WARMUP_DECAY

SCHEDULERS = (WARMUP, WARMUP_DECAY, WARMUP_COSINE, ONE_CYCLE)
