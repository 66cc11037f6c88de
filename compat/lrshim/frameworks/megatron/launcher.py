"""Megatron's training script, as the launcher that builds its schedulers from flags."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from lrshim.errors import Problem
from lrshim.frameworks.megatron import curves, flags, groups, history, ramps
from lrshim.schedule.clock import Clock
from lrshim.scheduler import Settings, Setup
from lrshim.scheduler.launcher import Launcher
from lrshim.scheduler.releases import Release


class BySamples(Launcher):
    """The launcher of any generation of Megatron that counts samples. It writes the flags of Megatron-LM 2."""

    def iteration(self, setup: Setup) -> int:
        return flags.iteration(setup)

    def moves_the_data(self, setup: Setup) -> bool:
        return bool(setup.data and setup.data[0] not in (None, flags.consumed(setup)))

    def saved_arguments(self, launch: Mapping[str, Any], setup: Setup) -> dict[str, Any]:
        from lrshim.frameworks.megatron import saved_arguments

        return saved_arguments.after_launch(dict(launch), setup)

    def optimizer(self, settings: Settings) -> dict[str, Any]:
        return {
            "--weight-decay" if name == "weight_decay" else f"--adam-{name}": value for name, value in settings.items()
        }

    def ramped(self, spelled: Any, steady: Clock) -> Clock:
        return ramps.read_ramp(spelled, steady)

    def launch(self, setup: Setup) -> dict[str, Any] | None:
        settings = {**curves.with_current_names(setup.settings), "start_wd": None, "step_lr_rescale_schedule": None}
        launch = flags.launch(replace(setup, settings=settings, release=history.RELEASES[0]))
        return launch and {flag.replace("opt_param", "lr"): value for flag, value in launch.items()}


class Pretrain(BySamples):
    """The launcher of OptimizerParamScheduler, whose behaviour depends on the release of megatron-core."""

    releases = history.RELEASES
    starts_by_flags = checks_at_start = needs_its_own_layout = ends_the_run = True

    def launch(self, setup: Setup) -> dict[str, Any] | None:
        return flags.launch(setup)

    def advice(self, setup: Setup) -> Iterable[str]:
        from lrshim.frameworks.megatron import advice

        return advice.launch_notes(setup)

    def built_groups(self, saved: Sequence[Settings], decoupled: Settings | None) -> Sequence[Settings]:
        return groups.marked(saved, decoupled)

    def releases_that_save(self, saved: Sequence[Settings], shown: Sequence[Release]) -> tuple[Release, ...]:
        possible = shown
        if any("default_config" in group for group in saved):
            possible = [release for release in shown if release > history.FLAGS_DECOUPLED]
        elif any(groups.FLAGGED in group for group in saved):
            possible = [release for release in shown if release <= history.FLAGS_DECOUPLED]
        return tuple(possible or shown)

    def faults(self, setup: Setup) -> Iterable[Problem]:
        own = groups.bounds({}, setup.settings)
        held = [groups.bounds(group, setup.settings) for group in setup.groups]
        if own not in held:
            cause = (
                f"The scheduler's max_lr and min_lr are {own}, but the groups hold {held[0]}, "
                "and the groups' values override the scheduler's."
            )
            fix = "Put the schedule that you want in with `lrshim convert --into`, which sets both."
            yield Problem("group-bounds", cause, fix)
        if not setup.fresh and (finding := groups.confusion(setup.groups, setup.release)):
            yield finding
