"""Reads axolotl's config, which axolotl turns into Trainer's arguments."""

from __future__ import annotations

from typing import Any

from lrshim.errors import MissingFactError, missing
from lrshim.frameworks.torch import processes, resuming
from lrshim.frameworks.transformers.config import KEYS, TrainerLaunch
from lrshim.launch.arguments import Arguments
from lrshim.launch.kinds import LaunchKind
from lrshim.run.config import Load
from lrshim.run.facts import ABSENT, Fact

_NAMES = {"lr_scheduler_type": "lr_scheduler", "num_train_epochs": "num_epochs"}
_NAMES |= {"per_device_train_batch_size": "micro_batch_size", "optim": "optimizer"}
_DEFAULTS = {
    **TrainerLaunch.defaults,
    "lr_scheduler_type": "cosine",
    "num_train_epochs": 1,
    "per_device_train_batch_size": 1,
}
_FLOOR = "cosine_min_lr_ratio"


class _Axolotl(TrainerLaunch):
    names = _NAMES
    defaults = _DEFAULTS
    is_plain = False

    def ranks(self) -> int | None:
        """`axolotl train` starts accelerate, or what --launcher names, with the flags that follow `--`."""
        args = self.args

        def by_its_command() -> int | None:
            if args.is_on("use_ray"):
                return processes.whole(args, "ray_num_workers", default=1)
            launcher = args.text("launcher", "accelerate").removesuffix(" --")
            if launcher == "python":
                return 1
            return (processes.torchrun if launcher == "torchrun" else processes.accelerate)(args, args.runner())

        return processes.counted(args, by_its_command) if "axolotl train" in args.program_name else super().ranks()

    def load(self) -> Load | None:
        named = self.args.load("resume_from_checkpoint")
        if (named and named.is_set) or not self.args.is_on("auto_resume_from_checkpoints"):
            return named
        return resuming.from_folder("output_dir", lambda: self.args.text("output_dir", "./model-out"))

    def total_by_epochs(self) -> Any:
        """axolotl estimates the length from the packed data, so only an unchanged launch has a known length."""
        epochs, before = self.value("num_train_epochs"), self.saved.batching.value
        if count := self.args.overrides.steps_per_epoch:
            return int(epochs * count)
        if before and epochs == self.saved.epochs.value:
            now = self.batching()
            if (now.samples, now.accumulated) == (before.samples, before.accumulated):
                return self.args.saved.until.value
        if self.args.is_resuming:
            raise missing("until", "axolotl works its length out from the data", "the steps of the next launch's run")
        raise MissingFactError("max_steps is not set, and axolotl works the length out from the data")

    def warmup(self) -> int:
        steps = self.args.count("warmup_steps")
        if steps is None:
            steps = self._share_of(self.total())
            is_streamed = self.args.has("pretraining_dataset") or self.args.is_on("streaming")
            # The share is of max_steps or of the epochs' optimizer steps, whichever is less.
            saved_steps = self.args.saved.scheduler_args.get("num_warmup_steps", ABSENT).value
            if self.stated_total() and not is_streamed and steps != saved_steps:
                if steps and not self.args.overrides.steps_per_epoch:
                    cause = "The warm-up is a share of max_steps or of the epochs, whichever is shorter"
                    raise missing("steps_per_epoch", cause, "the optimizer steps in an epoch")
                steps = steps and self._share_of(min(self.total(), self.total_by_epochs()))
        return 2 if steps == 1 else int(steps)

    def _share_of(self, total: int) -> int:
        ratio = self.args.number("warmup_ratio")
        return min(int(0.03 * total), 100) if ratio is None else int(ratio * total)

    def warmup_conflict(self) -> str | None:
        both = self.args.is_on("warmup_steps") and self.args.is_on("warmup_ratio")
        return "warmup_ratio is set beside warmup_steps, which axolotl refuses" if both else None

    def leftover_warmup(self) -> None:
        return None

    def _has_floor(self) -> bool:
        return self.args.is_on(_FLOOR) and super().kind() == "cosine"

    def kind(self) -> str:
        return "cosine_with_min_lr" if self._has_floor() else super().kind()

    def extra_scheduler_args(self) -> dict[str, Fact[Any]]:
        found = super().extra_scheduler_args()
        if self.args.has(_FLOOR):
            found["min_lr_rate"] = self.args.fact(self.args.number, _FLOOR)
        return found


def _recognises(args: Arguments) -> bool:
    if args.is_command or args.has("lr_scheduler_type") or not args.has("learning_rate"):
        return False
    return args.has("base_model") or (args.is_literal("lr_scheduler") and not args.section("lr_scheduler").names())


LAUNCH = LaunchKind(
    "axolotl",
    _recognises,
    lambda args: _Axolotl(args).read(),
    (*(key for key in KEYS if key not in _NAMES), *_NAMES.values(), _FLOOR, "profiler_steps"),
    program=r"axolotl train|axolotl\.cli\.train",
    abbreviates=False,
)
