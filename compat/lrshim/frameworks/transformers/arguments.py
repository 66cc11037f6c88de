"""Spells an exported scheduler's settings as transformers' TrainingArguments."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from lrshim.schedule.values import is_whole
from lrshim.scheduler import (
    Launcher,
    Setup,
)

#: The TrainingArguments field for each of Adam's hyperparameters.
ADAM_ARGUMENTS = {"beta1": "adam_beta1", "beta2": "adam_beta2", "eps": "adam_epsilon", "weight_decay": "weight_decay"}


class TrainerLauncher(Launcher):
    """transformers' Trainer, which builds the scheduler from its TrainingArguments."""

    has_one_lr = first_lr_is_saved = checks_at_start = needs_its_own_layout = ends_the_run = True
    state_file_note = "Trainer loads a scheduler's state file only beside an optimizer file, so for Trainer use --into."

    def _end_set_by_max_steps(self, setup: Setup) -> float | None:
        """Return the schedule's last step if Trainer takes it from `max_steps`, as it does for most schedules."""
        return (
            setup.scheduler.formula.end(setup.settings)
            if "num_training_steps" in setup.scheduler.formula.required
            else None
        )

    def iteration(self, setup: Setup) -> int:
        """Return the `global_step` to resume at, which Trainer uses both to skip data and to end the run.

        If no value is right for both, return the value that ends the run on time.
        """
        wanted, end = setup.iteration_for_the_data, self._end_set_by_max_steps(setup)
        ends_on_time = end is None or (setup.to_go is not None and end - wanted == setup.to_go)
        return wanted if setup.data and ends_on_time else super().iteration(setup)

    def moves_the_data(self, setup: Setup) -> bool:
        return bool(setup.data) and self.iteration(setup) != setup.iteration_for_the_data

    def _global_step_lead(self, setup: Setup) -> float:
        """Return how many scheduler steps `global_step` is ahead of the scheduler. It also counts skipped steps."""
        return (self.iteration(setup) - setup.counter // setup.clock.size) * setup.clock.size

    def length(self, setup: Setup) -> float | None:
        if "num_training_steps" not in setup.scheduler.formula.required:
            return setup.last
        end = self._end_set_by_max_steps(setup)
        return end and end - self._global_step_lead(setup)

    def launch(self, setup: Setup) -> dict[str, Any] | None:
        scheduler, length = setup.scheduler, self.length(setup)
        length = length and length + self._global_step_lead(setup)
        kwargs = scheduler.require_target().constructor_arguments(setup)
        warmup, total = kwargs.pop("num_warmup_steps", 0), kwargs.pop("num_training_steps", None)
        if "num_decay_steps" in kwargs and "num_stable_steps" not in kwargs and total != length:
            kwargs["num_stable_steps"] = total - warmup - kwargs["num_decay_steps"]
        counts = (warmup, setup.counter, length or 0)
        if setup.clock.size != 1 or warmup < 0 or not all(is_whole(count) for count in counts):
            return None
        return {
            "learning_rate": setup.base_lrs[0],
            "lr_scheduler_type": scheduler.aliases[0],
            "warmup_steps": int(warmup),
            **({"max_steps": int(length)} if length else {}),
            "lr_scheduler_kwargs": kwargs,
        }

    def carrying(self, launch: dict[str, Any], setup: Setup) -> dict[str, Any] | None:
        return None if setup.to_go is None else {**launch, "max_steps": self.iteration(setup) + setup.to_go}

    def optimizer(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        return {ADAM_ARGUMENTS[name]: value for name, value in settings.items()}

    def advice(self, setup: Setup) -> Iterable[str]:
        if setup.clock.size != 1:
            yield (
                "Trainer steps the scheduler once per optimizer step, however many processes it has. "
                "For Trainer, give --to-processes 1."
            )

    def to_paste(self, launch: Mapping[str, Any]) -> dict[str, list[str]]:
        from lrshim.formats import pasteable

        flags = {f"--{key}": value for key, value in launch.items() if value != {}}
        return {
            "Launch Trainer with resume_from_checkpoint, and these TrainingArguments:": pasteable.keywords(launch),
            "or, on its command line:": pasteable.shell(flags),
        }
