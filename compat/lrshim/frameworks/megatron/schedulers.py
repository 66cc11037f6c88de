"""The list of Megatron's schedulers: three generations, and two forks that count tokens."""

from lrshim.frameworks.megatron.annealing import V1, V2
from lrshim.frameworks.megatron.param_scheduler import PARAM_SCHEDULER
from lrshim.frameworks.megatron.token_forks import BIGSCIENCE, MEGATRON_DEEPSPEED

SCHEDULERS = (PARAM_SCHEDULER, V2, V1, BIGSCIENCE, MEGATRON_DEEPSPEED)
