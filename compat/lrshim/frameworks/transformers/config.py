"""Reads TrainingArguments: saved, in a config or as flags. A launcher on top of Trainer subclasses `TrainerLaunch`."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from lrshim.errors import MissingFactError, Problem, SettingsError, missing
from lrshim.frameworks.deepspeed import config as engine
from lrshim.frameworks.torch import processes, resuming
from lrshim.frameworks.transformers import run_settings, sample_order
from lrshim.frameworks.transformers.arguments import ADAM_ARGUMENTS
from lrshim.frameworks.transformers.epochs import Batching
from lrshim.frameworks.transformers.facts import TrainerFacts
from lrshim.launch import changes
from lrshim.launch.arguments import Arguments
from lrshim.launch.kinds import LaunchKind
from lrshim.run.config import Load, ResumeFacts, TrainingConfig
from lrshim.run.facts import ABSENT, Fact
from lrshim.run.sample_order import SampleOrder

KEYS = (
    *(
        "learning_rate",
        "lr_scheduler_type",
        "lr_scheduler_kwargs",
        "lr_scheduler_kwargs.*",
        "warmup_steps",
        "warmup_ratio",
    ),
    *("max_steps", "num_train_epochs", "per_device_train_batch_size", "gradient_accumulation_steps"),
    *("dataloader_drop_last", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon", "optim", "deepspeed"),
    *("deepspeed.*", "torch_empty_cache_steps"),
)
#: Few scripts have one of these unless they parse TrainingArguments.
_MARKS = ("lr_scheduler_type", "per_device_train_batch_size", "num_train_epochs")
_LESSER_MARKS = ("do_train", "model_name_or_path", "warmup_ratio", "save_steps", "logging_steps", "output_dir")
_HYPERPARAMETERS = {"lr": "learning_rate", **ADAM_ARGUMENTS}
_PLAIN_ADAMW = ("adamw_torch", "adamw_torch_fused", "adamw_torch_xla", "adamw_hf")
_EPOCHS = re.compile(r"([a-z]+[-_]){0,2}epochs?")
_TAKE_NO_KWARGS = ("constant", "constant_with_warmup")


class TrainerLaunch:
    #: The launcher's own names and defaults, where they are not Trainer's.
    names: ClassVar[Mapping[str, str]] = {}
    defaults: ClassVar[Mapping[str, Any]] = {
        "lr_scheduler_type": "linear",
        "learning_rate": 5e-5,
        "num_train_epochs": 3,
        "per_device_train_batch_size": 8,
        "gradient_accumulation_steps": 1,
    }
    #: True if the launcher's own command starts torchrun.
    starts_torchrun: ClassVar[bool] = False
    #: True if the launcher has Trainer's defaults, and hands warmup_ratio to TrainingArguments as it is.
    is_plain: ClassVar[bool] = True

    def __init__(self, args: Arguments) -> None:
        self.args = args
        self.saved = args.saved.own(TrainerFacts)

    def default(self, name: str) -> Any:
        args = self.args
        if self.is_plain and not (args.has(*_MARKS, *_LESSER_MARKS) or self.saved.is_plain_trainer.value):
            args.unknown(f"{name} is not set, and nothing shows that the launcher is Trainer")
        others = [key for key in args.written_keys() if _EPOCHS.fullmatch(key)] if name == "num_train_epochs" else []
        if others:
            args.unknown(f"{others[0]} is set, which is not the name that this launcher has for its epochs")
        return self.defaults[name]

    def value(self, name: str) -> Any:
        own = self.names.get(name, name)
        read = self.args.text if name == "lr_scheduler_type" else self.args.number
        return read(own, None if self.args.has(own) else self.default(name))

    # The length

    def ranks(self) -> int | None:
        return processes.started(self.args, self.starts_torchrun)

    def accumulated(self, ranks: int) -> Any:
        return self.value("gradient_accumulation_steps")

    def batching(self) -> Batching:
        """Return how the launch makes its batches. If it does not give its processes, the checkpoint's are assumed."""
        saved = self.args.saved
        ranks = self.ranks() or saved.ranks.value or 1
        samples = max(
            1, round(self.value("per_device_train_batch_size") * run_settings.devices_in_a_batch(saved, ranks))
        )
        return Batching(samples, max(1, int(self.accumulated(ranks))), self.args.is_on("dataloader_drop_last"))

    def sample_order(self) -> SampleOrder | None:
        """Return the order of Trainer's own loader, or None if the launch does not show that."""
        resumed, ranks = self.args.context.checkpoint, self.ranks()
        if not (self.is_plain and resumed and resumed.iteration is not None and ranks):
            return None
        arguments = {name: self.args.get(name) for name in ("seed", "data_seed", "train_sampling_strategy")}
        arguments["group_by_length"] = self.args.is_on("group_by_length")
        batching = self.batching()
        facts = sample_order.of_arguments(arguments, ranks, batching)
        if not isinstance(facts, dict):
            return None
        skipped = 0 if self.args.is_on("ignore_data_skip") else resumed.iteration
        return sample_order.resumed(facts, skipped, batching.batch_size)

    def batch_change(self) -> Problem | None:
        if not (self.args.saved.batch_size.value and self.ranks()):
            return None
        own = " x ".join(
            self.names.get(name, name) for name in ("per_device_train_batch_size", "gradient_accumulation_steps")
        )
        return changes.batch_change(self.args, self.batching().batch_size, f"{own} x processes")

    def load(self) -> Load | None:
        """Return the checkpoint that the launch resumes. `true` stands for the latest checkpoint in output_dir."""
        load = self.args.load("resume_from_checkpoint")
        if load and load.is_set and load.path is None and self.args.is_literal("resume_from_checkpoint"):
            folder = self.args.load("output_dir")
            return folder and load._replace(path=folder.path)
        return load and load._replace(takes_the_latest=False)

    def per_epoch(self) -> range | None:
        if count := self.args.overrides.steps_per_epoch:
            return range(count, count + 1)
        epoch = self.saved.epoch.value
        return epoch.under(self.batching()) if epoch else None

    def stated_total(self) -> Any:
        steps = self.args.count("max_steps")
        if steps == 0 and self.args.is_resuming:
            self.args.unknown("max_steps is 0, which releases take differently; -1 leaves the length to the epochs")
        return steps if steps and steps > 0 else None

    def total_by_epochs(self) -> Any:
        counts = self.per_epoch()
        if counts and len(counts) == 1:
            return math.ceil(self.value("num_train_epochs") * counts[0])
        if self.args.is_resuming:
            cause = "The launch counts epochs, and the checkpoint does not show how many optimizer steps one will have"
            raise missing("steps_per_epoch", cause, "the optimizer steps in an epoch of the next launch")
        raise MissingFactError("max_steps is not set, and the epochs give it only with --steps-per-epoch")

    def total(self) -> Any:
        given = self.args.overrides.settings
        if stated := given.get("num_training_steps") or given.get("total_num_steps"):
            return stated
        return self.args.or_override(self.args.overrides.until, lambda: self.stated_total() or self.total_by_epochs())

    def possible_epochs(self) -> range | None:
        counts = None if self.stated_total() or not self.args.is_resuming else self.per_epoch()
        return counts if counts and len(counts) > 1 else None

    # The curve

    def warmup(self) -> int:
        steps, ratio = self.args.number("warmup_steps"), self.args.number("warmup_ratio")
        if steps and ratio and steps != ratio and self.args.program:
            self.args.unknown(str(self.warmup_conflict()))
        steps = steps or self.args.number("warmup_ratio", 0)
        return int(steps) if steps >= 1 or not steps else math.ceil(self.total() * steps)

    def warmup_conflict(self) -> str | None:
        steps, ratio = self.args.number("warmup_steps"), self.args.number("warmup_ratio")
        if not (steps and ratio) or steps == ratio:
            return None
        return (
            f"warmup_ratio, {ratio}, is set beside warmup_steps, {steps}. transformers 4 takes the steps, the first "
            "releases of 5 take the ratio, and later ones refuse it"
        )

    def leftover_warmup(self) -> str | None:
        ratio = self.args.number("warmup_ratio")
        return (
            f"warmup_ratio, {ratio}, outranks warmup_steps=0" if ratio and self.args.get("warmup_steps") == 0 else None
        )

    def kind(self) -> str:
        return str(self.value("lr_scheduler_type")).removeprefix("SchedulerType.").lower()

    def kwargs(self) -> Arguments:
        kwargs = self.args.get("lr_scheduler_kwargs") or {}
        try:
            return Arguments(dict(json.loads(kwargs) if isinstance(kwargs, str) else kwargs))
        except (TypeError, ValueError, RecursionError):
            raise SettingsError(f"lr_scheduler_kwargs is {kwargs!r:.60}.", "Write it as a JSON object.") from None

    def peak_lr(self) -> Any:
        return self.args.number("learning_rate")

    def extra_scheduler_args(self) -> dict[str, Fact[Any]]:
        """Return the scheduler's arguments besides its two lengths."""
        kwargs = self.kwargs()
        return {name: self.args.fact(kwargs.get, name) for name in kwargs.names()}

    def _own_schedule(self) -> TrainingConfig:
        args, names = self.args, self.kwargs().names()
        lengths = {"num_warmup_steps": args.fact(self.warmup), "num_training_steps": args.fact(self.total)}
        return TrainingConfig(
            scheduler=args.fact(lambda: f"transformers.{self.kind()}"),
            scheduler_args={**lengths, **self.extra_scheduler_args()},
            forwarded_args=args.fact(lambda: names if names and self.kind() not in _TAKE_NO_KWARGS else None),
            lr=args.fact(self.peak_lr),
            default_lr=args.fact(self.value, "learning_rate"),
            resume=ResumeFacts(
                unused_setting=args.fact(self._unused_setting, names),
                overwritten={"lr": args.fact(args.number, "learning_rate")},
            ),
        )

    def _unused_setting(self, kwarg_names: Sequence[str]) -> str | None:
        """Describe a setting that is new in this launch and that its type of schedule does not take."""
        if not self.args.is_resuming or self.kind() not in _TAKE_NO_KWARGS:
            return None
        saved = self.args.saved.scheduler_args
        if self.kind() == "constant" and self.warmup() not in (0, saved.get("num_warmup_steps", ABSENT).value):
            return "the constant schedule has no warm-up; constant_with_warmup has one"
        is_new = any(not saved.get(name, ABSENT).is_known for name in kwarg_names)
        return f"the {self.kind()} schedule takes no lr_scheduler_kwargs" if is_new else None

    # DeepSpeed

    def engine_config(self) -> Arguments:
        return engine.config_of(self.args) if self.args.program else Arguments({})

    def _automatic_values(self) -> dict[str, Callable[[], Any]]:
        """Return what Trainer puts in place of "auto" in the parameters of DeepSpeed's scheduler."""
        return {
            "warmup_min_lr": lambda: 0,
            "warmup_max_lr": partial(self.value, "learning_rate"),
            "warmup_num_steps": self.warmup,
            "total_num_steps": self.total,
        }

    def _schedule(self) -> TrainingConfig:
        args = self.args
        try:
            config = self.engine_config()
        except MissingFactError as error:
            cause = f"DeepSpeed's config can have a scheduler of its own, and {error}"
            question = MissingFactError(cause, "", error.variables)
            return replace(self._own_schedule(), scheduler=Fact(None, args.context.origin, question=question))
        if not config.has("scheduler.type"):
            return self._own_schedule()
        found = engine.read_scheduler(args, config, self._automatic_values())
        return replace(found, lr=args.fact(self.value, "learning_rate"))

    # The load

    def _refusal(self) -> str | None:
        args = self.args
        lacks_the_ratio = self.saved.lacks_warmup_ratio.value and not args.overrides.to_version
        if self.is_plain and args.is_on("warmup_ratio") and lacks_the_ratio:
            return "the release that saved the checkpoint has no warmup_ratio; it takes a fraction as warmup_steps"
        if self.is_plain and (kind := args.text("lr_scheduler_type", "").rpartition(".")[2]) != kind.lower():
            return f"lr_scheduler_type is {kind}, and Trainer takes it only in lower case"
        if engine.is_used_by(args) and self.saved.uses_engine.value is False:
            return "it runs on DeepSpeed, which finds no checkpoint of its own there"
        config = self.engine_config()
        return engine.unloadable(args, config) or self._disagreement_with(config)

    def _disagreement_with(self, config: Arguments) -> str | None:
        """Trainer refuses a DeepSpeed config that states another value than its own arguments give."""
        own_values = {f"scheduler.params.{name}": read for name, read in self._automatic_values().items()}
        del own_values["scheduler.params.warmup_min_lr"]
        for key in ("lr", "weight_decay", "eps"):
            own_values[f"optimizer.params.{key}"] = partial(self.args.number, _HYPERPARAMETERS[key])
        for path, read in own_values.items():
            if config.is_literal(path) and (own := read()) is not None and config.get(path) != own:
                return f"DeepSpeed's config has {path} {config.get(path)}, where Trainer's arguments give {own}"
        return None

    def _assumed_ranks(self) -> int | None:
        """Return the checkpoint's processes, if the launch gives none and its global batch size depends on them."""
        saved_ranks = self.args.saved.ranks.value
        matters = self.args.saved.batch_size.value or (saved_ranks and not self.stated_total())
        return (saved_ranks or 1) if matters and not self.saved.splits_batches.value and self.ranks() is None else None

    def skips_scheduler(self) -> str | None:
        by_runner = "accelerate" in self.args.runner().program_name
        is_dropped = self.saved.engine_is_in_arguments.value and not (engine.named_by(self.args) or by_runner)
        return "no DeepSpeed config, though the optimizer's state is DeepSpeed's" if is_dropped else None

    def _optimizer(self) -> str | None:
        name = self.args.text(self.names.get("optim", "optim"))
        return optimizer_family(name) if name else name

    def read(self) -> TrainingConfig:
        args = self.args
        config = replace(
            self._schedule(), until=args.fact(self.total), weight_decay=args.fact(args.number, "weight_decay")
        )
        if not args.is_resuming:
            return config
        overwritten = {name: args.fact(args.number, key) for name, key in ADAM_ARGUMENTS.items()}
        resume = replace(
            config.resume,
            load=args.fact(self.load),
            skips_scheduler=args.fact(lambda: resuming.skip_if(self.skips_scheduler())),
            refusal=args.fact(self._refusal),
            conflict=args.fact(lambda: changes.leftover_warmup(self.warmup_conflict())),
            likely_cause=args.fact(lambda: changes.leftover_warmup(self.leftover_warmup())),
            overwritten={**config.resume.overwritten, **overwritten},
            assumed_ranks=args.fact(self._assumed_ranks),
            changes={
                "batch": args.fact(self.batch_change),
                **run_settings.find_changes(args, self.is_plain, self.total),
            },
        )
        return replace(
            config,
            ranks=args.fact(self.ranks),
            sample_order=args.fact(self.sample_order),
            optimizer=args.fact(self._optimizer),
            possible_steps_per_epoch=args.fact(self.possible_epochs),
            resume=resume,
        )


def optimizer_family(name: str) -> str:
    return "AdamW" if name.lower() in _PLAIN_ADAMW else name.lower()


LAUNCH = LaunchKind(
    "Trainer",
    lambda args: (
        args.has("learning_rate", *_MARKS) or (args.has("max_steps") and args.has("warmup_steps", *_LESSER_MARKS))
    ),
    lambda args: TrainerLaunch(args).read(),
    KEYS,
    whole_numbers=("max_steps", "per_device_train_batch_size", "gradient_accumulation_steps"),
)
