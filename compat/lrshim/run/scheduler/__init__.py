"""What a framework tells the rest of lrshim about one stock scheduler. Each job has a file."""

from __future__ import annotations

from typing import ClassVar

from lrshim.run.launcher import Launcher
from lrshim.run.scheduler.formula import Settings
from lrshim.run.scheduler.live import LiveForm
from lrshim.run.scheduler.saved import Parsed, amount, amounts, value_of
from lrshim.run.scheduler.setup import Setup
from lrshim.run.scheduler.target import Offers, Target, whole

__all__ = ["Offers", "Parsed", "Scheduler", "Settings", "Setup", "amount", "amounts", "value_of", "whole"]


class Scheduler(Target, LiveForm):
    """One stock class or factory. A framework subclasses this for each saved format."""

    launcher: ClassVar[Launcher] = Launcher()
