"""What one release makes of a launch's flags: its batch, its length, and the scheduler's lengths in samples."""

from __future__ import annotations

import math
from typing import Any

from lrshim.errors import MissingFactError
from lrshim.frameworks.megatron import history, ramps
from lrshim.frameworks.megatron.facts import MegatronFacts
from lrshim.frameworks.torch import processes
from lrshim.launch.arguments import Arguments
from lrshim.schedule.clock import Clock
from lrshim.scheduler.releases import Release

#: Megatron-Bridge's and run_config.yaml's section for each argument that is not under `scheduler`.
_SECTIONS = {
    **dict.fromkeys(("lr", "min_lr", "weight_decay", "decoupled_lr", "decoupled_min_lr"), "optimizer"),
    **dict.fromkeys(
        ("adam_beta1", "adam_beta2", "adam_eps", "use_distributed_optimizer", "bf16", "fp16", "clip_grad"), "optimizer"
    ),
    **dict.fromkeys(("train_iters", "train_samples", "global_batch_size", "micro_batch_size"), "train"),
    **dict.fromkeys(("rampup_batch_size", "step_batch_size_schedule", "decrease_batch_size_if_needed"), "train"),
    **dict.fromkeys(("load", "finetune", "load_optim", "save_optim", "load_rng", "ckpt_format"), "checkpoint"),
    **dict.fromkeys(("save", "save_interval"), "checkpoint"),
    "expert_model_parallel_size": "model",
    "seed": "rng",
    "log_interval": "logger",
    "eval_interval": "train",
    "seq_length": "model",
    "data_parallel_size": "",
}
_SHARING_A_BATCH = ("tensor_model", "pipeline_model", "context")


def section(name: str) -> str:
    return _SECTIONS.get(name, "scheduler")


def is_sectioned(args: Arguments) -> bool:
    return args.has("scheduler.lr_decay_style", "train.global_batch_size", "train.train_iters", "train.train_samples")


class Launch:
    """A launch's arguments as one release reads them, whether they are flags or are in the sections of a config."""

    def __init__(self, args: Arguments, release: Release) -> None:
        self.args, self.release, self.sectioned = args, release, is_sectioned(args)
        self._saved_data_parallel = args.saved.own(MegatronFacts).data_parallel.value
        #: Megatron's own run_config.yaml has the same sections as Bridge's.
        self.bridge = self.sectioned and not str(args.get("_target_")).startswith("megatron.training.")

    def path(self, name: str) -> str:
        return f"{section(name)}.{name}".lstrip(".") if self.sectioned else name

    def has(self, *names: str) -> bool:
        return self.args.has(*map(self.path, names))

    def number(self, name: str, default: float | None = None) -> Any:
        return self.args.number(self.path(name), default)

    def count(self, name: str, default: float | None = None) -> Any:
        return self.args.count(self.path(name), default)

    def need(self, name: str) -> Any:
        return self.args.need(self.path(name))

    def get(self, name: str, default: Any = None) -> Any:
        return self.args.get(self.path(name), default)

    def flag(self, *names: str) -> bool:
        return any(self.args.is_on(self.path(name)) for name in names)

    # The batch

    def smallest_batch(self) -> Any:
        """Return the batch size of one micro-batch on each data-parallel rank."""
        return self.need("micro_batch_size") * self.data_parallel()

    def data_parallel(self) -> Any:
        if self.has("data_parallel_size") or self.sectioned:
            return self.count("data_parallel_size") or self._saved_data_parallel or self.need("data_parallel_size")
        if ranks := processes.started(self.args):
            size = ranks // math.prod(self.args.count(f"{name}_parallel_size", 1) for name in _SHARING_A_BATCH)
            return size or self.args.unknown("there are too few processes for the model parallelism")
        return self._saved_data_parallel or self.need("data_parallel_size")

    def assumed_ranks(self) -> Any:
        """Return the checkpoint's data-parallel size, if the batch size depends on it and the launch gives none."""
        depends = self.flag("decrease_batch_size_if_needed") or not self.has(
            "global_batch_size", "step_batch_size_schedule"
        )
        is_silent = depends and not self.has("data_parallel_size") and not processes.started(self.args)
        return self._saved_data_parallel if is_silent else None

    def stated_batch(self) -> Any:
        """Return the batch size by which Megatron turns iterations into samples. Real batches can be smaller."""
        by_default = not self.has("global_batch_size") and self.has("micro_batch_size")
        return self.args.or_override(
            self.args.overrides.batch_size,
            self.smallest_batch if by_default else lambda: self.need("global_batch_size"),
        )

    def planned_clock(self) -> Clock:
        if schedule := self.get("step_batch_size_schedule"):
            return ramps.stepped(str(schedule), self.need("seq_length"))
        if self.release < history.STEPS_THE_BATCH and (rampup := self.get("rampup_batch_size")):
            seq_length = self.count("seq_length") if self.args.is_literal(self.path("seq_length")) else None
            return ramps.rampup(rampup, self.stated_batch(), seq_length)
        return Clock("sample", self.stated_batch())

    def clock(self) -> Clock:
        if self.flag("decrease_batch_size_if_needed"):
            return ramps.rounded_down(self.planned_clock(), self.smallest_batch())
        return self.planned_clock()

    def ramp(self) -> Clock | None:
        rampup = self.has("rampup_batch_size") and self.release < history.STEPS_THE_BATCH
        return self.clock() if rampup or self.has("step_batch_size_schedule") else None

    def batch_size(self) -> Any:
        if self.has("step_batch_size_schedule"):
            return self.clock().size
        if not self.has("global_batch_size", "micro_batch_size"):
            return None
        multiple = self.smallest_batch() if self.flag("decrease_batch_size_if_needed") else 1
        return self.stated_batch() // multiple * multiple

    # Lengths

    @property
    def by_samples(self) -> bool:
        # A saved run that was launched by samples has train_iters filled in as well.
        return self.has("train_samples", "lr_decay_samples")

    @property
    def _walks(self) -> bool:
        return self.has("step_batch_size_schedule") and self.release >= history.WALKS_THE_SCHEDULE and not self.bridge

    def samples(self, iterations: float) -> Any:
        if not self._walks:
            return iterations and iterations * self.stated_batch()
        # In Megatron's own order of operations, since it compares the result with a saved one for equality.
        clock, whole = self.clock(), max(int(iterations), 0)
        consumed = clock.advance(0, whole)
        return consumed + (iterations - whole) * clock.legs(consumed)[0].size

    def iterations(self, name: str) -> Any:
        """Return a length in iterations. --max-steps replaces the train length and the decay's."""
        most = self.count("max_steps")
        return most if most and most > 0 else (name != "train" and self.count(f"{name}_iters")) or self._train_iters()

    def _train_iters(self) -> Any:
        told = None if self.by_samples else self.args.overrides.until
        return self.args.or_override(self.args.overrides.until, lambda: self.count("train_iters")) or told

    def total(self) -> Any:
        iterations = None if self.by_samples else self.iterations("train")
        total = self.samples(iterations) if iterations else self.count("train_samples")
        if total is None:
            raise MissingFactError("neither --train-iters nor --train-samples is set")
        return total

    def until(self) -> Any:
        """Return the iteration at which the loop stops."""
        if not self.by_samples:
            return self._train_iters()
        clock, total = self.planned_clock(), self.total()
        ends_in_a_ramp = self.has("step_batch_size_schedule") or clock.ramps_after(total)
        return (math.ceil if ends_in_a_ramp else math.floor)(clock.steps_between(0, total))

    def decay(self) -> Any:
        if told := self.args.overrides.settings.get("lr_decay_steps") or self.args.overrides.settings.get(
            "decay_steps"
        ):
            return told
        if self.by_samples:
            return self.count("lr_decay_samples") or self.total()
        return self.samples(self.iterations("lr_decay") or 0) or self.total()

    def wsd_decay(self) -> Any:
        if self.by_samples:
            return self.count("lr_wsd_decay_samples")
        length, end = self.count("lr_wsd_decay_iters"), self.iterations("lr_decay")
        if length is None and (self.bridge or self.count("max_steps")):
            length = end
        return self.decay() - self.samples(end - length) if length is not None and end else None

    def warmup(self) -> Any:
        share = self.number("lr_warmup_fraction")
        if share is not None:
            warmup = (
                self.samples(share * self.iterations("lr_decay")) if self._walks_iterations else share * self.decay()
            )
        elif self.by_samples:
            warmup = self.count("lr_warmup_samples", 0)
        else:
            warmup = self.samples(self.count("lr_warmup_iters", 0))
        return self.decay() - 1 if self.bridge and warmup >= self.decay() else warmup

    @property
    def _walks_iterations(self) -> bool:
        return self._walks and not self.by_samples and bool(self.iterations("lr_decay"))
