"""MAE-style scripts, which compute the learning rate from the fractional epoch."""

from lrshim.frameworks.epoch.config import LAUNCH
from lrshim.frameworks.epoch.schedulers import LINEAR
from lrshim.run.framework import Framework

FRAMEWORK = Framework((LINEAR,), (LAUNCH,), aliases=("mae",))
