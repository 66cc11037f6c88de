"""Hugging Face diffusers."""

from lrshim.frameworks.diffusers.schedulers import SCHEDULERS
from lrshim.run.framework import Framework

FRAMEWORK = Framework(SCHEDULERS)
