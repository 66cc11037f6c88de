"""Reads the flags of MAE-style scripts."""


from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from lrshim.errors import MissingFactError, OwnCodeError, Problem, SettingsError, missing
from lrshim.formats.scalars import Unresolved, as_count, as_number
from lrshim.launch import changes, saving
from lrshim.launch.arguments import NONE, Arguments
from lrshim.launch.kinds import LaunchKind
from lrshim.run.config import INTERVALS, Load, LoadPolicy, ResumeFacts, SchedulerSkip, TrainingConfig
from lrshim.run.facts import ABSENT, Fact, Facts, combine, fact_if, on_each_release
from lrshim.schedule.values import is_number, snap

from functools import partial
from typing import TYPE_CHECKING

from lrshim.frameworks.epoch.schedulers import LINEAR, SETTINGS

if TYPE_CHECKING:
    pass


def _read(args: Arguments) -> TrainingConfig:
    # MAE's own cosine takes the same arguments, so they only suggest the scheduler.
    return TrainingConfig(
        likely_scheduler=args.stated(LINEAR.name),
        counts_epochs=args.stated(True),
        scheduler_args={name: args.fact(args.number, name) for name in SETTINGS},
    )


LAUNCH = LaunchKind("MAE", lambda args: args.has("warmup_epochs"), _read, SETTINGS)
