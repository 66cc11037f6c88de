"""LLaMA-Factory's arguments, which are Trainer's, and its log."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial

from lrshim.formats.scalars import as_count
from lrshim.frameworks.transformers.launch_reader import KEYS, Reader
from lrshim.run.arguments import Recipes
from lrshim.run.framework import Framework, LogRow
from lrshim.run.launch_kind import LaunchKind


class _LlamaFactory(Reader):
    is_plain, starts_torchrun = False, True

    def _part(self, name: str) -> int | None:
        """Unless they are given, a third of WSD after the warm-up is stable and the rest decays."""
        if self.kind() != "warmup_stable_decay":
            return None
        rest = self.total() - self.warmup()
        return rest // 3 if name == "num_stable_steps" else rest - rest // 3  # type: ignore[no-any-return]

    def own_schedule(self) -> Recipes:
        parts: Recipes = {f"settings.{n}": partial(self._part, n) for n in ("num_stable_steps", "num_decay_steps")}
        return {**parts, **super().own_schedule()}


def _read_log(text: str) -> Iterable[LogRow] | None:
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
    lambda args: _LlamaFactory(args).recipes(),
    KEYS,
    program=r"(llamafactory-cli|lmf) train",
)
FRAMEWORK = Framework((), (LAUNCH,), read_log=_read_log, log_file="trainer_log.jsonl")
