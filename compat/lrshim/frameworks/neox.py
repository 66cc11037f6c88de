"""GPT-NeoX's AnnealingLR, which keeps the keys of Megatron's first and has changed its formula."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from lrshim.errors import require
from lrshim.frameworks.megatron import annealing, launch_reader
from lrshim.frameworks.torch import processes
from lrshim.run.arguments import Arguments, Recipes
from lrshim.run.framework import Framework
from lrshim.run.launch_kind import LaunchKind
from lrshim.run.launcher import Launcher
from lrshim.run.scheduler import Offers, Settings, Setup
from lrshim.schedule import phases
from lrshim.schedule.curve import Curve
from lrshim.schedule.values import is_whole, snap, tidy

if TYPE_CHECKING:
    from lrshim.schedule.outline import Outline


class _Config(Launcher):
    def launch(self, setup: Setup) -> dict[str, Any] | None:
        s = setup.settings
        end = s["total_iters"]
        if not is_whole(end):
            return None
        warmup = s["warmup_iter"] / end
        return {
            "optimizer": {"params": {"lr": s["start_lr"]}},
            "min_lr": s["min_lr"],
            "lr_decay_style": s["decay_style"],
            "lr_decay_iters": end,
            "warmup": warmup,
            **({"train_iters": round(setup.last) + setup.lead.updates} if setup.last else {}),
            # Without this, a warm-up that the fraction misses by rounding fails the equality check.
            **({} if warmup * end == s["warmup_iter"] else {"use_checkpoint_lr_scheduler": True}),
        }


class NeoX(annealing.AnnealingV1):
    launcher = _Config()
    group_keys = ("width_mult",)
    free_form = {**annealing.AnnealingV1.free_form, "use_mup": "true or false"}  # noqa: RUF012

    def rate(self, settings: Settings, group: Settings) -> Curve:
        return self.shape(settings).scaled(width_scale(group) if settings["use_mup"] else 1)

    def stock_rate(self, setup: Setup, group: Settings) -> Curve:
        require(setup.settings["total_iters"] != setup.settings["warmup_iter"], "The stock class divides by zero")
        return self.rate(setup.settings, group)

    def settings_of(self, live: Any) -> dict[str, Any] | None:
        # The earlier formula has the same attributes, so there the saved rate or the user decides.
        return self.attributes_of(live) if hasattr(live, "use_mup") else None

    def spread(self, settings: Settings, outlines: Sequence[Outline]) -> tuple[Settings, list[dict[str, Any]]]:
        if len({shape.peak for shape in outlines}) == 1 or not all(shape.peak for shape in outlines):
            return super().spread(settings, outlines)
        widths = [{"width_mult": tidy(settings["start_lr"] / shape.peak)} for shape in outlines]
        return {**settings, "use_mup": True}, widths

    def arguments(self, setup: Setup) -> dict[str, Any]:
        return {**super().arguments(setup), "last_iter": 0}

    def state_dict(self, setup: Setup) -> dict[str, Any]:
        return {**self.saved_form(setup.settings), "num_iters": setup.counter}


def width_scale(group: Settings) -> Any:
    """What muP multiplies a group's rate by."""
    return 1 / group.get("width_mult", 1)


def _current(s: Settings) -> Curve:
    peak, floor, warmup, end = float(s["start_lr"]), s["min_lr"], s["warmup_iter"], s["total_iters"]
    decay = annealing.iteration_decay(s, warmup, end, cosine_floor=floor)
    if warmup <= 0:
        return Curve.of(decay)
    first = phases.constant(peak / warmup).through(min(1, warmup))
    return Curve.of(first, phases.line(0, 0, warmup, peak).through(warmup), decay)


def _offer(o: Outline) -> Offers:
    def settings(style: str, end: float) -> dict[str, Any]:
        floor = o.floor if o.fall else 0.0
        return {
            "start_lr": o.peak,
            "warmup_iter": o.warmup,
            "total_iters": end,
            "decay_style": style,
            "min_lr": floor,
        }

    if not o.fall:
        yield settings("constant", o.fall_end)
    yield settings("linear", o.reaches(0))
    yield settings("cosine", o.fall_end)
    yield settings("exponential", snap(o.warmup + o.half_life * annealing.HALF_LIVES))


def _recipes(args: Arguments) -> Recipes:
    def end() -> Any:
        stated = args.told.get("settings.total_iters") or args.count("lr_decay_iters")
        return stated or int(
            args.or_told("until", lambda: args.need("train_iters")) * (args.number("lr_decay_fraction") or 1)
        )

    return {
        "suggested": lambda: "neox",
        "may_be_old": lambda: _is_dated(args.written_keys()) or None,
        **{f"asks.{name}": partial(_adam, args, name) for name in ("beta1", "beta2", "eps")},
        "until": lambda: args.count("train_iters"),
        "batch_size": lambda: args.count("train_batch_size"),
        "settings.start_lr": lambda: args.number("optimizer.params.lr"),
        "settings.min_lr": lambda: args.number("min_lr", 0.0),
        "settings.total_iters": end,
        "settings.warmup_iter": lambda: args.number("warmup", 0.01) * end(),
        "settings.decay_style": lambda: args.text("lr_decay_style", "linear"),
        "settings.use_mup": lambda: args.is_on("use_mup"),
        "policy": lambda: launch_reader.policy(
            args.is_on("override_lr_scheduler"), args.is_on("use_checkpoint_lr_scheduler")
        ),
        "skips_scheduler": lambda: next((name for name in ("no_load_optim", "finetune") if args.is_on(name)), None),
        "load": partial(args.load, "load"),
        "ranks": lambda: processes.counted(args, partial(_ranks, args)) if args.is_typed and args.saved else None,
    }


def _ranks(args: Arguments) -> int | None:
    """deepy.py starts DeepSpeed's runner with the config's counts, and by default on all the GPUs."""
    if args.has("global_num_gpus"):
        return processes.whole(args, "global_num_gpus")
    nodes = processes.whole(args, "num_nodes", default=0 if args.has("hostfile") else 1)
    return processes.whole(args, "num_gpus") * nodes or None


def _is_dated(keys: list[str]) -> bool:
    """Its configs had hyphens until 2023, when the formula changed too. It still takes them."""
    return any("-" in key for key in keys) and not {"train_iters", "lr_decay_iters", "lr_decay_style"} & set(keys)


def _adam(args: Arguments, name: str) -> Any:
    betas = args.get("optimizer.params.betas")
    if name == "eps":
        return args.number("optimizer.params.eps")
    return betas[name == "beta2"] if isinstance(betas, list) and len(betas) == 2 else None


_LAUNCH = LaunchKind(
    "GPT-NeoX",
    lambda args: args.has("optimizer.params.lr") and args.has("train_iters", "lr_decay_style", "lr_decay_iters"),
    _recipes,
    (
        *("optimizer.params.lr", "min_lr", "warmup", "lr_decay_style", "lr_decay_iters", "lr_decay_fraction"),
        *("train_iters", "override_lr_scheduler", "use_checkpoint_lr_scheduler"),
    ),
    abbreviates=False,
)
_FIELDS: dict[str, Any] = {**annealing.V1_FIELDS, "defaults": {"min_lr": 0.0, "use_mup": False}}

ANNEALING = NeoX("neox.AnnealingLR", _current, _offer, **_FIELDS)
EARLIER = NeoX("neox.AnnealingLR_v1", annealing.v1_rate, aliases=("v1", "legacy", "earlier"), **_FIELDS)

FRAMEWORK = Framework((ANNEALING, EARLIER), (_LAUNCH,), aliases=("gpt_neox",))
