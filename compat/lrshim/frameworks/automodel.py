"""NeMo Automodel steps Megatron's formula by 1 an update. The config beside its checkpoint has what the state lacks."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from pathlib import Path

from lrshim.formats import dcp, files
from lrshim.frameworks.megatron.param_scheduler import PARAM_SCHEDULER
from lrshim.frameworks.torch import processes, resuming
from lrshim.run import assembly, contents, facts
from lrshim.run.arguments import Arguments, Recipes
from lrshim.run.checkpoint import Checkpoint
from lrshim.run.framework import Framework
from lrshim.run.given import Given
from lrshim.run.launch_kind import LaunchKind

_CONFIG = "config.yaml"
_UNSAVED = ("wsd_decay_steps", "lr_wsd_decay_style")


def _recipes(args: Arguments) -> Recipes:
    own = args.section("lr_scheduler")

    def start() -> object:
        return own.number("init_lr") if own.has("init_lr") else args.need("optimizer.lr") * 0.1

    return {
        "suggested": lambda: PARAM_SCHEDULER.name,
        "settings.init_lr": start,
        **{f"settings.{name}": partial(own.get, name) for name in _UNSAVED},
        "batch_size": partial(args.count, "step_scheduler.global_batch_size"),
        **(_loading(args) if resuming.is_checked(args) else {}),
    }


def _loading(args: Arguments) -> Recipes:
    def path() -> str:
        """A name without a slash is one in checkpoint_dir. Without a name, the latest checkpoint there is loaded."""
        folder, name = args.text("checkpoint.checkpoint_dir", "checkpoints"), args.text("checkpoint.restore_from", "")
        return str(name if "/" in name else folder if name.upper() in ("", "LATEST") else f"{folder}/{name}")

    def ranks() -> int | None:
        """Its own command starts torchrun, by default on all the GPUs."""
        if args.program.partition(" ")[0].rpartition("/")[2] in ("automodel", "am"):
            return processes.counted(args, lambda: processes.whole(args, "nproc_per_node") or None)
        return processes.started(args)

    setting = "checkpoint.restore_from" if args.has("checkpoint.restore_from") else "checkpoint.checkpoint_dir"
    is_set = args.has("checkpoint.enabled")
    return {
        "load": partial(resuming.from_folder, setting, path),
        "ranks": ranks,
        "skips_scheduler": lambda: (
            "checkpoint.enabled=false" if is_set and not args.is_on("checkpoint.enabled") else None
        ),
    }


LAUNCH = LaunchKind(
    "NeMo Automodel",
    lambda args: args.has("step_scheduler") and args.has("optimizer"),
    _recipes,
    ("optimizer.*", "step_scheduler.*", *(f"lr_scheduler.{name}" for name in PARAM_SCHEDULER.formula.setting_names)),
)


class _Saved(Checkpoint):
    precedence = 46

    @classmethod
    def at(cls, folder: Path, given: Given) -> Checkpoint | None:
        if not (files.is_there(folder / _CONFIG) and dcp.is_distributed(folder / "optim")):
            return None
        from lrshim.formats import configs

        arguments = Arguments(configs.load(folder / _CONFIG))
        if not LAUNCH.recognises(arguments):
            return None
        held = assembly.of_one(contents.of_file(folder / "optim"))
        launch = facts.joined(held.launch, facts.worked_out(LAUNCH, arguments, _CONFIG))
        stamp = {"facts": {"by_updates": True}, **held.slot.stamp}
        return cls(
            **vars(replace(held, label=str(folder), launch=launch, slot=replace(held.slot, stamp=stamp))), root=folder
        )


FRAMEWORK = Framework((), (LAUNCH,), layouts=lambda: (_Saved,))
