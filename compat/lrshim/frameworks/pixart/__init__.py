"""PixArt."""

from lrshim.frameworks.pixart.schedulers import SCHEDULERS
from lrshim.run.framework import Framework

FRAMEWORK = Framework(SCHEDULERS)
