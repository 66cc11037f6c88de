"""ms-swift's two launchers, over Trainer and over Megatron, each with defaults of its own."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from lrshim.frameworks.megatron import launch_reader as megatron
from lrshim.frameworks.torch import processes
from lrshim.frameworks.transformers.launch_reader import KEYS, Reader
from lrshim.run.arguments import Arguments, Recipes
from lrshim.run.framework import Framework
from lrshim.run.launch_kind import LaunchKind

_DEFAULTS = {**Reader.defaults, "lr_scheduler_type": "cosine", "per_device_train_batch_size": 1}
_TUNER = ("tuner_type", "train_type")
#: They schedule a loss's weight or a conversation, not the rate.
_OF_ITS_OWN = ("multi_turn_scheduler", "chord_mu_warmup_steps", "chord_mu_decay_steps", *_TUNER)
#: Its own configs for DeepSpeed, none of which has a scheduler.
_PRESETS = ("zero0", "zero1", "zero2", "zero3", "zero2_offload", "zero3_offload")


def _default_rate(args: Arguments) -> float:
    return 1e-5 if "full" in map(args.text, _TUNER) else 1e-4


class _Swift(Reader):
    defaults = _DEFAULTS
    is_plain, starts_torchrun = False, True

    def default(self, name: str) -> Any:
        return _default_rate(self.args) if name == "learning_rate" else super().default(name)

    def accumulated(self, ranks: int) -> Any:
        stated = self.args.count("gradient_accumulation_steps")
        return stated or math.ceil(16 / self.value("per_device_train_batch_size") / ranks)

    def engine_config(self) -> Arguments:
        is_preset = self.args.is_literal("deepspeed") and self.args.get("deepspeed") in _PRESETS
        return Arguments({}) if is_preset else super().engine_config()

    def skips_scheduler(self) -> str | None:
        return "resume_only_model" if self.args.is_on("resume_only_model") else super().skips_scheduler()

    def recipes(self) -> Recipes:
        return {**super().recipes(), "lr": lambda: self.value("learning_rate")}


def _megatron_recipes(args: Arguments) -> Recipes:
    defaults = {"lr_decay_style": "cosine", "weight_decay": 0.1, "global_batch_size": 16, "finetune": True}
    # Its later releases have renamed Megatron's --load. With an adapter, that is what holds the training state.
    setting = next(filter(args.has, ("mcore_adapter", "adapter_load", "mcore_model")), "load")
    return {
        **megatron.recipes(args.with_defaults({**defaults, "lr": _default_rate(args)})),
        "load": partial(args.load, setting),
        "ranks": lambda: processes.started(args, reads_variables=True) if args.saved else None,
    }


def _is_its_config(args: Arguments) -> bool:
    return args.has(*_TUNER) or (args.has("model") and args.has("dataset") and not args.is_command)


LAUNCHES = (
    LaunchKind(
        "ms-swift",
        lambda args: _is_its_config(args) and args.has("lr", "global_batch_size", "train_iters"),
        _megatron_recipes,
        (*megatron.FLAGS, *_OF_ITS_OWN, "nccl_comm_warmup"),
        program=r"\bmegatron (pt|sft|rlhf)\b|_megatron[./](pt|sft|rlhf)\b",
    ),
    LaunchKind(
        "ms-swift",
        lambda args: _is_its_config(args) and args.has("learning_rate"),
        lambda args: _Swift(args).recipes(),
        (*KEYS, *_OF_ITS_OWN, "resume_only_model"),
        program=r"\bswift (pt|sft|rlhf)\b|swift[./]cli[./](pt|sft|rlhf)\b",
    ),
)
FRAMEWORK = Framework((), LAUNCHES)
