"""Megatron's three generations of scheduler, its two token-counting forks, and its launcher."""

from lrshim.dialects.dialect import Dialect
from lrshim.dialects.megatron.annealing import V1, V2
from lrshim.dialects.megatron.launch_reader import read_launch
from lrshim.dialects.megatron.param_scheduler import PARAM_SCHEDULER
from lrshim.dialects.megatron.ramps import read_ramp
from lrshim.dialects.megatron.token_forks import BIGSCIENCE, MEGATRON_DEEPSPEED

DIALECT = Dialect(
    (PARAM_SCHEDULER, V2, V1, BIGSCIENCE, MEGATRON_DEEPSPEED),
    read_launch,
    read_ramp=read_ramp,
    aliases=("mcore", "megatron_core"),
)
