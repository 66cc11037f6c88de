"""torchtitan."""

from lrshim.frameworks.torchtitan.checkpoint import _Saved
from lrshim.frameworks.torchtitan.config import LAUNCH
from lrshim.frameworks.torchtitan.schedulers import SCHEDULER, WHOLE_STATE
from lrshim.run.framework import Framework

FRAMEWORK = Framework((SCHEDULER, WHOLE_STATE), (LAUNCH,), aliases=("titan",), layouts=lambda: (_Saved,))
