"""MAE-style scripts, which compute the learning rate from the fractional epoch."""

from lrshim.frameworks.epoch.config import LAUNCH
from lrshim.frameworks.epoch.schedulers import SCHEDULERS
from lrshim.run.framework import Framework

FRAMEWORK = Framework(SCHEDULERS, (LAUNCH,), aliases=("mae",))
