"""torchtitan."""

from lrshim.frameworks.torchtitan.checkpoint import _Saved
from lrshim.frameworks.torchtitan.config import LAUNCH
from lrshim.frameworks.torchtitan.schedulers import SCHEDULERS
from lrshim.run.framework import Framework

FRAMEWORK = Framework(SCHEDULERS, (LAUNCH,), aliases=("titan",), layouts=lambda: (_Saved,))
