"""CPM's training scripts."""

from lrshim.frameworks.cpm.config import LAUNCH
from lrshim.frameworks.cpm.schedulers import SCHEDULERS
from lrshim.run.framework import Framework

FRAMEWORK = Framework(SCHEDULERS, (LAUNCH,))
