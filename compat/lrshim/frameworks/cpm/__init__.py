"""CPM's training scripts."""

from lrshim.frameworks.cpm.config import LAUNCH
from lrshim.frameworks.cpm.schedulers import COSINE, STABLE_DROP, STABLE_EXP
from lrshim.run.framework import Framework

FRAMEWORK = Framework((COSINE, STABLE_DROP, STABLE_EXP), (LAUNCH,))
