"""OLMo-core, which saves no scheduler state."""

from lrshim.frameworks.olmo_core.checkpoint import _Saved
from lrshim.frameworks.olmo_core.config import LAUNCH
from lrshim.frameworks.olmo_core.schedulers import SCHEDULERS
from lrshim.run.framework import Framework

FRAMEWORK = Framework(SCHEDULERS, (LAUNCH,), aliases=("olmo",), layouts=lambda: (_Saved,))
