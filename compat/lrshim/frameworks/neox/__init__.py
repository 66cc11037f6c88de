"""GPT-NeoX."""

from lrshim.frameworks.neox.config import LAUNCH
from lrshim.frameworks.neox.schedulers import SCHEDULERS
from lrshim.run.framework import Framework

FRAMEWORK = Framework(SCHEDULERS, (LAUNCH,), aliases=("gpt_neox",))
