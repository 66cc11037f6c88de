"""An export as TrainingArguments."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from lrshim.schedule.values import is_whole
from lrshim.scheduler import (
    Launcher,
    Setup,
)

ADAM_ARGUMENTS = {"beta1": "adam_beta1", "beta2": "adam_beta2", "eps": "adam_epsilon", "weight_decay": "weight_decay"}


class TrainerLauncher(Launcher):
    has_one_rate = first_rate_is_saved = checks_at_start = needs_its_own_layout = True
    state_file_note = "Trainer loads such a file only beside an optimizer file, so for Trainer use --into."

    def _tied_end(self, setup: Setup) -> float | None:
        """Most schedules take max_steps for their own end."""
        return (
            setup.scheduler.formula.end(setup.settings)
            if "num_training_steps" in setup.scheduler.formula.required
            else None
        )

    def iteration(self, setup: Setup) -> int:
        """global_step, by which Trainer both skips data and ends the run. If it cannot suit both, the end counts."""
        wanted, end = setup.iteration_for_the_data, self._tied_end(setup)
        suits_the_end = end is None or (setup.to_go is not None and end - wanted == setup.to_go)
        return wanted if setup.data and suits_the_end else super().iteration(setup)

    def moves_the_data(self, setup: Setup) -> bool:
        return bool(setup.data) and self.iteration(setup) != setup.iteration_for_the_data

    def _ahead(self, setup: Setup) -> float:
        """By how many ticks global_step is ahead of the scheduler. It counts skipped updates too."""
        return (self.iteration(setup) - setup.counter // setup.clock.size) * setup.clock.size

    def length(self, setup: Setup) -> float | None:
        if "num_training_steps" not in setup.scheduler.formula.required:
            return setup.last
        end = self._tied_end(setup)
        return end and end - self._ahead(setup)

    def launch(self, setup: Setup) -> dict[str, Any] | None:
        scheduler, length = setup.scheduler, self.length(setup)
        length = length and length + self._ahead(setup)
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
            yield "Trainer ticks once an update, however many processes it has. For it, give --to-processes 1."

    def to_paste(self, launch: Mapping[str, Any]) -> dict[str, list[str]]:
        from lrshim.formats import pasteable

        flags = {f"--{key}": value for key, value in launch.items() if value != {}}
        return {
            "Launch Trainer with resume_from_checkpoint, and these TrainingArguments:": pasteable.keywords(launch),
            "or, on its command line:": pasteable.shell(flags),
        }
