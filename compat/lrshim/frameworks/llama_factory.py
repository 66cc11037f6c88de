"""Reads LLaMA-Factory's arguments, which are Trainer's, and its log."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from lrshim.formats.scalars import as_count
from lrshim.frameworks.torch import processes
from lrshim.frameworks.transformers.config import KEYS, TrainerLaunch
from lrshim.launch.kinds import LaunchKind
from lrshim.logs.rows import LogRow
from lrshim.run.config import Load
from lrshim.run.facts import Fact

_COMMAND = r"(llamafactory-cli|llamafactory\.cli|lmf) train"


class _LlamaFactory(TrainerLaunch):
    is_plain, starts_torchrun = False, True

    def _part(self, name: str) -> int | None:
        """Unless they are given, a third of WSD after the warm-up is stable and the rest decays."""
        if self.kind() != "warmup_stable_decay":
            return None
        rest = self.total() - self.warmup()
        return rest // 3 if name == "num_stable_steps" else rest - rest // 3  # type: ignore[no-any-return]

    def ranks(self) -> int | None:
        """Without NPROC_PER_NODE, the `llamafactory-cli` command starts a process on each visible GPU."""
        args, variables = self.args, self.args.runner()

        def by_its_command() -> int | None:
            if args.is_on("ray_num_workers") and variables.is_on("USE_RAY"):
                return processes.whole(args, "ray_num_workers")
            gpus = processes.visible_gpus(variables)
            if gpus == 1 and not variables.is_on("FORCE_TORCHRUN"):
                return 1
            per_node = processes.whole(variables, "NPROC_PER_NODE") or gpus
            return per_node and per_node * processes.whole(variables, "NNODES", default=1)

        return processes.counted(args, by_its_command) if re.search(_COMMAND, args.program_name) else super().ranks()

    def load(self) -> Load | None:
        """LLaMA-Factory resumes from the last checkpoint in output_dir, unless overwrite_output_dir is set."""
        named = self.args.load("resume_from_checkpoint")
        if (named and named.is_set) or self.args.is_on("overwrite_output_dir") or not self.args.has("output_dir"):
            return named
        return self.args.load("output_dir")

    def skips_scheduler(self) -> str | None:
        stage, tuning = self.args.text("stage"), self.args.text("finetuning_type")
        if stage in ("rm", "ppo") and tuning in ("full", "freeze"):
            return f"stage={stage} and finetuning_type={tuning}"
        return super().skips_scheduler()

    def extra_scheduler_args(self) -> dict[str, Fact[Any]]:
        parts = {name: self.args.fact(self._part, name) for name in ("num_stable_steps", "num_decay_steps")}
        return {**parts, **super().extra_scheduler_args()}


def read_log(text: str) -> Iterable[LogRow] | None:
    """Return the rows of a trainer_log.jsonl, or None for any other text."""
    return _rows(text) if '"current_steps"' in text[:10_000] else None


def _rows(text: str) -> Iterator[LogRow]:
    for line in text.splitlines():
        with suppress(ValueError, RecursionError):  # the last line is torn while the run writes it
            row = json.loads(line)
            if isinstance(row, dict) and (step := as_count(row.get("current_steps"))) is not None:
                yield step, str(row.get("lr", row.get("learning_rate")))


LAUNCH = LaunchKind(
    "LLaMA-Factory",
    lambda args: args.has("finetuning_type", "stage") and args.has("model_name_or_path"),
    lambda args: _LlamaFactory(args).read(),
    KEYS,
    program=_COMMAND,
)
