"""GPT-NeoX."""

from lrshim.frameworks.neox.config import LAUNCH
from lrshim.frameworks.neox.schedulers import ANNEALING, EARLIER
from lrshim.run.framework import Framework

FRAMEWORK = Framework((ANNEALING, EARLIER), (LAUNCH,), aliases=("gpt_neox",))
