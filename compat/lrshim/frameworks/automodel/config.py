"""Reads NeMo Automodel's config, which has the scheduler settings that its saved state lacks."""

from __future__ import annotations

from dataclasses import replace

from lrshim.frameworks.megatron.param_scheduler import PARAM_SCHEDULER
from lrshim.frameworks.torch import processes, resuming
from lrshim.launch.arguments import Arguments
from lrshim.launch.kinds import LaunchKind
from lrshim.run.config import ResumeFacts, SchedulerSkip, TrainingConfig

_UNSAVED = ("wsd_decay_steps", "lr_wsd_decay_style")


def _read(args: Arguments) -> TrainingConfig:
    own = args.section("lr_scheduler")

    def start() -> object:
        return own.number("init_lr") if own.has("init_lr") else args.need("optimizer.lr") * 0.1

    config = TrainingConfig(
        likely_scheduler=args.stated(PARAM_SCHEDULER.name),
        scheduler_args={"init_lr": args.fact(start), **{name: args.fact(own.get, name) for name in _UNSAVED}},
        batch_size=args.fact(args.count, "step_scheduler.global_batch_size"),
    )
    return _with_resume_facts(config, args) if args.is_resuming else config


def _with_resume_facts(config: TrainingConfig, args: Arguments) -> TrainingConfig:
    def path() -> str:
        """A name without a slash is one in checkpoint_dir. Without a name, the latest checkpoint there is loaded."""
        folder, name = args.text("checkpoint.checkpoint_dir", "checkpoints"), args.text("checkpoint.restore_from", "")
        return str(name if "/" in name else folder if name.upper() in ("", "LATEST") else f"{folder}/{name}")

    def ranks() -> int | None:
        """The `automodel` command starts torchrun, by default on all the GPUs."""
        if args.program_name.partition(" ")[0].rpartition("/")[2] in ("automodel", "am"):
            return processes.counted(args, lambda: processes.whole(args, "nproc_per_node") or None)
        return processes.started(args)

    def skips_scheduler() -> SchedulerSkip | None:
        is_off = args.has("checkpoint.enabled") and not args.is_on("checkpoint.enabled")
        return SchedulerSkip("checkpoint.enabled=false") if is_off else None

    setting = "checkpoint.restore_from" if args.has("checkpoint.restore_from") else "checkpoint.checkpoint_dir"
    resume = ResumeFacts(
        load=args.fact(resuming.from_folder, setting, path), skips_scheduler=args.fact(skips_scheduler)
    )
    return replace(config, ranks=args.fact(ranks), resume=resume)


LAUNCH = LaunchKind(
    "NeMo Automodel",
    lambda args: args.has("step_scheduler") and args.has("optimizer"),
    _read,
    ("optimizer.*", "step_scheduler.*", *(f"lr_scheduler.{name}" for name in PARAM_SCHEDULER.formula.setting_names)),
)
