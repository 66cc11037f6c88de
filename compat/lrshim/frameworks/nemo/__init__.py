"""NeMo 2."""

from lrshim.frameworks.nemo.schedulers import SCHEDULERS
from lrshim.run.framework import Framework

FRAMEWORK = Framework(SCHEDULERS)
