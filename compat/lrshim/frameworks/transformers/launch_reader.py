"""The facts in TrainingArguments: saved, in a config, or as flags. Launchers on top of Trainer subclass the reader."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar

from lrshim.errors import MissingFactError, SettingsError, missing
from lrshim.frameworks.deepspeed import config as engine
from lrshim.frameworks.torch import processes
from lrshim.frameworks.transformers import run_settings
from lrshim.frameworks.transformers.arguments import ADAM_ARGUMENTS
from lrshim.frameworks.transformers.epochs import Batching
from lrshim.run import training
from lrshim.run.arguments import Arguments, Load, Recipes
from lrshim.run.launch_kind import LaunchKind
from lrshim.scheduler.launcher import Finding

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
_ASKED = {"lr": "learning_rate", **ADAM_ARGUMENTS}
_PLAIN_ADAMW = ("adamw_torch", "adamw_torch_fused", "adamw_torch_xla", "adamw_hf")
_EPOCHS = re.compile(r"([a-z]+[-_]){0,2}epochs?")
_TAKE_NO_KWARGS = ("constant", "constant_with_warmup")


class Reader:
    #: The launcher's own names and defaults, where they are not Trainer's.
    names: ClassVar[Mapping[str, str]] = {}
    defaults: ClassVar[Mapping[str, Any]] = {
        "lr_scheduler_type": "linear",
        "learning_rate": 5e-5,
        "num_train_epochs": 3,
        "per_device_train_batch_size": 8,
        "gradient_accumulation_steps": 1,
    }
    #: Whether it starts its own processes, and whether it hands warmup_ratio to TrainingArguments as it is.
    starts_torchrun: ClassVar[bool] = False
    is_plain: ClassVar[bool] = True

    def __init__(self, args: Arguments) -> None:
        self.args = args

    def default(self, name: str) -> Any:
        args = self.args
        if self.is_plain and not (args.has(*_MARKS, *_LESSER_MARKS) or args.saved.get("by_plain_trainer")):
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
        """What the launch does not say of its processes is taken to be as in the checkpoint."""
        saved = self.args.saved
        ranks = self.ranks() or saved.get("ranks", 1)
        samples = max(
            1, round(self.value("per_device_train_batch_size") * run_settings.devices_in_a_batch(saved, ranks))
        )
        return Batching(samples, max(1, int(self.accumulated(ranks))), self.args.is_on("dataloader_drop_last"))

    def batch_change(self) -> Finding | None:
        if not (self.args.saved.get("batch_size") and self.ranks()):
            return None
        own = " x ".join(
            self.names.get(name, name) for name in ("per_device_train_batch_size", "gradient_accumulation_steps")
        )
        return training.batch_change(self.args, math.prod(self.batching()[:2]), f"{own} x processes")

    def load(self) -> Load | None:
        """`true` stands for the latest checkpoint in output_dir."""
        load = self.args.load("resume_from_checkpoint")
        if load and load.is_set and load.path is None and self.args.is_literal("resume_from_checkpoint"):
            folder = self.args.load("output_dir")
            return folder and load._replace(path=folder.path)
        return load and load._replace(takes_the_latest=False)

    def per_epoch(self) -> range | None:
        if count := self.args.told.get("steps_per_epoch"):
            return range(count, count + 1)
        epoch = self.args.saved.get("epoch")
        return epoch.under(self.batching()) if epoch else None

    def stated_total(self) -> Any:
        steps = self.args.count("max_steps")
        if steps == 0 and self.args.saved:
            self.args.unknown("max_steps is 0, which releases take differently; -1 leaves the length to the epochs")
        return steps if steps and steps > 0 else None

    def total_by_epochs(self) -> Any:
        counts = self.per_epoch()
        if counts and len(counts) == 1:
            return math.ceil(self.value("num_train_epochs") * counts[0])
        if self.args.saved:
            cause = "The launch counts epochs, and the checkpoint does not show how many updates one will have"
            raise missing("steps_per_epoch", cause, "the updates in an epoch of the next launch")
        raise MissingFactError("max_steps is not set, and the epochs give it only with --steps-per-epoch")

    def total(self) -> Any:
        told = self.args.told
        if stated := told.get("settings.num_training_steps") or told.get("settings.total_num_steps"):
            return stated
        return self.args.or_told("until", lambda: self.stated_total() or self.total_by_epochs())

    def possible_epochs(self) -> range | None:
        counts = None if self.stated_total() or not self.args.saved else self.per_epoch()
        return counts if counts and len(counts) > 1 else None

    # The curve

    def warmup(self) -> int:
        steps, ratio = self.args.number("warmup_steps"), self.args.number("warmup_ratio")
        if steps and ratio and steps != ratio and self.args.is_typed:
            self.args.unknown(str(self.collision()))
        steps = steps or self.args.number("warmup_ratio", 0)
        return int(steps) if steps >= 1 or not steps else math.ceil(self.total() * steps)

    def collision(self) -> str | None:
        steps, ratio = self.args.number("warmup_steps"), self.args.number("warmup_ratio")
        if not (steps and ratio) or steps == ratio:
            return None
        return (
            f"warmup_ratio, {ratio}, is set beside warmup_steps, {steps}. transformers 4 takes the steps, the first "
            "releases of 5 take the ratio, and later ones refuse it"
        )

    def leftover(self) -> str | None:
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
            raise SettingsError(f"lr_scheduler_kwargs is {kwargs!r:.60}. Write it as a JSON object.") from None

    def own_schedule(self) -> Recipes:
        extra = self.kwargs()
        return {
            "scheduler": lambda: f"transformers.{self.kind()}",
            "settings.num_warmup_steps": self.warmup,
            "settings.num_training_steps": self.total,
            **{f"settings.{name}": partial(extra.get, name) for name in extra.keys()},  # noqa: SIM118
            "passes_on": lambda: extra.keys() if extra.keys() and self.kind() not in _TAKE_NO_KWARGS else None,
            "unused": lambda: self._unused(extra),
            "asks.lr": partial(self.args.number, "learning_rate"),
            "built_lr": partial(self.value, "learning_rate"),
        }

    def _unused(self, extra: Arguments) -> str | None:
        """A setting that is new in this launch and that its type of schedule does not take."""
        if not self.args.saved or self.kind() not in _TAKE_NO_KWARGS:
            return None
        if self.kind() == "constant" and self.warmup() not in (0, self.args.saved.get("settings.num_warmup_steps")):
            return "the constant schedule has no warm-up; constant_with_warmup has one"
        is_new = any(f"settings.{name}" not in self.args.saved for name in extra.keys())  # noqa: SIM118
        return f"the {self.kind()} schedule takes no lr_scheduler_kwargs" if is_new else None

    # DeepSpeed

    def engine_config(self) -> Arguments:
        return engine.opened(self.args) if self.args.is_typed else Arguments({})

    def _filled(self) -> Recipes:
        lr = partial(self.value, "learning_rate")
        return {
            "warmup_min_lr": lambda: 0,
            "warmup_max_lr": lr,
            "warmup_num_steps": self.warmup,
            "total_num_steps": self.total,
        }

    def schedule(self) -> Recipes:
        try:
            config = self.engine_config()
        except MissingFactError as error:
            why = MissingFactError(
                f"DeepSpeed's config can have a scheduler of its own, and {error}", "", error.variables
            )
            return {**self.own_schedule(), "scheduler": partial(_raise, why)}
        if not config.has("scheduler.type"):
            return self.own_schedule()
        return {**engine.scheduler_recipes(config, self._filled()), "lr": partial(self.value, "learning_rate")}

    def refusal(self) -> str | None:
        args, saved = self.args, self.args.saved
        if not saved:
            return None
        if (
            self.is_plain
            and args.is_on("warmup_ratio")
            and saved.get("lacks_warmup_ratio")
            and not args.told.get("to_version")
        ):
            return "the release that saved the checkpoint has no warmup_ratio; it takes a fraction as warmup_steps"
        if self.is_plain and (kind := args.text("lr_scheduler_type", "").rpartition(".")[2]) != kind.lower():
            return f"lr_scheduler_type is {kind}, and Trainer takes it only in lower case"
        if engine.is_used_by(args) and saved.get("engine") is False:
            return "it runs on DeepSpeed, which finds no checkpoint of its own there"
        config = self.engine_config()
        if cause := engine.unloadable(args, config):
            return cause
        stated = {
            f"scheduler.params.{name}": recipe for name, recipe in self._filled().items() if name != "warmup_min_lr"
        }
        stated |= {
            f"optimizer.params.{key}": partial(args.number, _ASKED[key]) for key in ("lr", "weight_decay", "eps")
        }
        for path, recipe in stated.items():
            if config.is_literal(path) and (own := recipe()) is not None and config.get(path) != own:
                return f"DeepSpeed's config has {path} {config.get(path)}, where Trainer's arguments give {own}"
        return None

    def assumed_ranks(self) -> int | None:
        """The checkpoint's processes, if the launch does not give its own and the global batch depends on them."""
        saved = self.args.saved
        matters = saved.get("batch_size") or (saved.get("ranks") and not self.stated_total())
        return saved.get("ranks", 1) if matters and not saved.get("splits_batches") and self.ranks() is None else None

    def skips_scheduler(self) -> str | None:
        by_runner = "accelerate" in self.args.runner().program
        dropped = self.args.saved.get("engine_in_arguments") and not (engine.named_by(self.args) or by_runner)
        return "no DeepSpeed config, though the optimizer's state is DeepSpeed's" if dropped else None

    def recipes(self) -> Recipes:
        args = self.args
        recipes: Recipes = {
            "lr": partial(args.number, "learning_rate"),
            "until": self.total,
            "weight_decay": partial(args.number, "weight_decay"),
            **self.schedule(),
        }
        if not args.saved:
            return recipes
        return {
            **recipes,
            **{f"asks.{name}": partial(args.number, key) for name, key in _ASKED.items() if name != "lr"},
            "load": self.load,
            "ranks": self.ranks,
            "optim": lambda: (name := args.text(self.names.get("optim", "optim"))) and optimizer_family(name),
            "possible_epochs": self.possible_epochs,
            f"{training.CHANGE}batch": self.batch_change,
            **run_settings.changes(args, self.is_plain, self.total),
            "assumes_ranks": self.assumed_ranks,
            "collision": self.collision,
            "leftover": self.leftover,
            "refusal": self.refusal,
            "skips_scheduler": self.skips_scheduler,
        }


def _raise(error: Exception) -> Any:
    raise error


def optimizer_family(name: str) -> str:
    return "AdamW" if name.lower() in _PLAIN_ADAMW else name.lower()


LAUNCH = LaunchKind(
    "Trainer",
    lambda args: (
        args.has("learning_rate", *_MARKS) or (args.has("max_steps") and args.has("warmup_steps", *_LESSER_MARKS))
    ),
    lambda args: Reader(args).recipes(),
    KEYS,
    whole_numbers=("max_steps", "per_device_train_batch_size", "gradient_accumulation_steps"),
)
