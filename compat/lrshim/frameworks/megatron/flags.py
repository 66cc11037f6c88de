"""The Megatron launch flags that give a scheduler its settings.

There are several ways to spell the same settings. Each is read back as each release would read it, so the printed flags
are known to be right.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from lrshim.errors import MissingFactError
from lrshim.formats.scalars import canonical_key
from lrshim.frameworks.megatron import curves, groups, history, ramps
from lrshim.schedule.clock import Clock
from lrshim.schedule.values import is_whole, tidy
from lrshim.scheduler import Settings, Setup
from lrshim.scheduler.releases import Release

if TYPE_CHECKING:
    from lrshim.frameworks.megatron.lengths import Launch

USE_CHECKPOINT = "--use-checkpoint-opt_param-scheduler"
Flags = dict[str, Any]


class Spelling(NamedTuple):
    """One way to write a setup as Megatron's flags."""

    flags: Flags
    #: The releases of Megatron on which the flags give the wanted settings.
    releases: tuple[Release, ...]


def consumed(setup: Setup) -> int:
    """Return the samples that the loop has read. Skipped optimizer steps put this ahead of the scheduler's counter."""
    skipped = setup.skipped
    return round(setup.counter + (skipped.steps * setup.clock.size if skipped.samples is None else skipped.samples))


def iteration(setup: Setup) -> int:
    """Return the iteration to resume at.

    Megatron sizes its dataset by iterations, so the iterations done must cover the samples consumed.
    """
    done = setup.step + setup.skipped.steps
    return done if setup.clock.ramps_after(setup.counter) else max(done, math.ceil(consumed(setup) / setup.clock.size))


def loop_clock(setup: Setup) -> Clock:
    """Return the batch size as a function of the samples consumed, which is how the flags specify it."""
    if not setup.clock.ramps_after(setup.counter):
        return Clock("sample", setup.clock.size)
    return setup.clock.delayed(consumed(setup) - setup.counter)


def train_samples(setup: Setup) -> int:
    """Return the run's total length in samples that leaves as many optimizer steps to go as the source has."""
    if setup.to_go is None:
        return math.ceil(float(setup.settings["lr_decay_steps"]))
    return round(loop_clock(setup).advance(0, iteration(setup) + setup.to_go))


def rescale_text(schedule: Any) -> str:
    """Return a rescale schedule as the text that --step-lr-rescale-schedule and the constructor take."""
    return ",".join(f"{samples}:{factor!r}" for samples, factor in curves.rescale_entries(schedule))


def launch(setup: Setup) -> Flags | None:
    """Return the flags that launch this setup, or None if no flags can express it."""
    chosen = spelling(setup)
    return chosen and chosen.flags


def spelling(setup: Setup) -> Spelling | None:
    """Return the best flags for the setup's release or, if that is not known, for the newest and most releases."""
    usable = []
    for option in _spellings(setup):
        if USE_CHECKPOINT not in option.flags and option.releases == history.RELEASES:
            return option
        suits_the_release = setup.release is None or setup.release in option.releases
        if option.releases and suits_the_release:
            usable.append(option)
    if setup.release:
        return min(usable, key=lambda option: USE_CHECKPOINT in option.flags, default=None)
    # A run that ramps its batch with --rampup-batch-size keeps that flag.
    usable = [option for option in usable if "--rampup-batch-size" in option.flags] or usable
    return max(usable, key=_preference, default=None)


def _preference(option: Spelling) -> tuple[Release, int, bool]:
    """Rank flags by the newest release that they suit, by how many releases, and by not needing USE_CHECKPOINT."""
    return option.releases[-1], len(option.releases), USE_CHECKPOINT not in option.flags


def _spellings(setup: Setup) -> Iterator[Spelling]:
    settings, clock = setup.settings, loop_clock(setup)
    for batch, releases in ramps.batch_flags(clock, consumed(setup)):
        for lengths in _length_flags(setup, clock):
            flags = {
                **_lr_flags(setup),
                **lengths,
                **batch,
                **_rescale_flags(settings),
                **_weight_decay_flags(settings),
            }
            fits = _check_on_releases(flags, setup, releases, steady=not clock.ramp)
            unknown = ["--train-iters", "--train-samples"] if setup.to_go is None else []
            if batch.get("--seq-length") == ramps.IN_SAMPLES:
                unknown += batch
            flags = {flag: value for flag, value in flags.items() if flag not in unknown}
            if setup.fresh:
                yield Spelling({**flags, "--finetune": True}, tuple(release for release in fits if fits[release]))
                continue
            if setup.to_go is not None:
                yield Spelling(flags, tuple(release for release in fits if fits[release]))
            # With USE_CHECKPOINT the saved values overrule the flags, so the flags need only come near them.
            yield Spelling({**flags, USE_CHECKPOINT: True}, tuple(fits))


def _check_on_releases(flags: Flags, setup: Setup, releases: tuple[Release, ...], steady: bool) -> dict[Release, bool]:
    """Return `_check_launch`'s answer for each release on which the flags can be used at all.

    If `steady` is True the batch size does not change, so every release reads the flags in the same way.
    """
    from lrshim.frameworks.megatron.lengths import Launch
    from lrshim.launch.arguments import Arguments

    args = Arguments({canonical_key(flag): value for flag, value in flags.items()})
    needed = [first for name, first in history.FIRST_WITH.items() if args.has(name)]
    releases = tuple(release for release in releases if all(release >= first for first in needed))
    if steady:
        fit = _check_launch(Launch(args, releases[-1]), setup)
        return {} if fit is None else dict.fromkeys(releases, fit)
    fits = {release: _check_launch(Launch(args, release), setup) for release in releases}
    return {release: fit for release, fit in fits.items() if fit is not None}


def _check_launch(read: Launch, setup: Setup) -> bool | None:
    """Compare the lengths that Megatron would derive from a launch with the setup's.

    Return True if all agree, and False if only lengths that the checkpoint saves differ, which USE_CHECKPOINT repairs.
    Return None if the launch fails, or gets a length wrong that is not saved.
    """
    from lrshim.frameworks.megatron import startup

    settings = setup.settings
    if startup.refusal(read) or (setup.to_go is not None and read.until() != iteration(setup) + setup.to_go):
        return None
    try:
        if settings["lr_decay_style"] == "WSD" and read.wsd_decay() != settings["wsd_decay_steps"]:
            return None
        warmup, decay, total = read.warmup(), read.decay(), read.total()
    except MissingFactError:  # the lengths depend on the number of ranks
        return None if settings["lr_decay_style"] == "WSD" else False
    if warmup >= decay or decay <= 0:
        return None
    # A fresh run compares nothing with a saved value, so only its curve has to be right.
    same_warmup = math.isclose(warmup, settings["lr_warmup_steps"], rel_tol=1e-15 if setup.fresh else 0)
    if not same_warmup or decay != settings["lr_decay_steps"]:
        return False
    total_matters = settings["start_wd"] is not None and (not setup.fresh or settings["wd_incr_style"] != "constant")
    return not total_matters or total == settings["wd_incr_steps"]


def _length_flags(setup: Setup, clock: Clock) -> Iterator[Flags]:
    """Yield each way to give the warm-up, decay and training lengths, in iterations or samples, plainest first."""
    settings, total = setup.settings, train_samples(setup)
    warmup, decay = settings["lr_warmup_steps"], settings["lr_decay_steps"]
    cool_down = settings["wsd_decay_steps"] if settings["lr_decay_style"] == "WSD" else None

    def spelled(unit: str, warmup: float, decay: float, cool_down: float | None, total: float) -> Flags:
        whole_warmup = is_whole(warmup) or not is_whole(decay)
        return {
            **({f"--lr-warmup-{unit}": math.floor(warmup)} if whole_warmup else _warmup_fraction_flag(warmup, decay)),
            f"--lr-decay-{unit}": math.ceil(decay),
            **({} if cool_down is None else {f"--lr-wsd-decay-{unit}": round(cool_down)}),
            f"--train-{unit}": math.ceil(total),
        }

    warm, end, last = (clock.steps_between(0, samples) for samples in (warmup, decay, total))
    cooling = None if cool_down is None else end - clock.steps_between(0, decay - cool_down)
    by_iters = spelled("iters", warm, end, cooling, last)
    # A fraction is the plainest spelling only of a warm-up that is no whole number of samples.
    plainest = is_whole(end) and is_whole(last) and (is_whole(warm) or not is_whole(warmup))
    if plainest:
        yield by_iters
    for samples in dict.fromkeys((total, settings.get("wd_incr_steps") or total)):
        yield spelled("samples", warmup, decay, cool_down, samples)
    if not plainest:
        yield by_iters


def _warmup_fraction_flag(warmup: float, decay: float) -> Flags:
    """Return --lr-warmup-fraction, with a float whose product with `decay` is exactly `warmup` if there is one."""
    near = warmup / decay
    tries = (tidy(near), near, math.nextafter(near, math.inf), math.nextafter(near, -math.inf))
    share = next((share for share in tries if share * decay == warmup), tries[0])
    return {"--lr-warmup-fraction": _as_argument(share)}


def _as_argument(value: float) -> float | str:
    """Return a number in a form that argparse accepts, which takes a value such as -5e-05 for a flag."""
    if not -1e-4 < value < 0:
        return value
    from decimal import Decimal

    return format(Decimal(repr(value)), "f")


def _lr_flags(setup: Setup) -> Flags:
    settings, decoupled = setup.settings, groups.decoupled_bounds(setup)
    # In a fresh run, an explicit --lr-warmup-init tells `check` that the warm-up from 0 is intended.
    states_its_start = settings["init_lr"] or (setup.fresh and settings["lr_warmup_steps"] > 0)
    return {
        "--lr": settings["max_lr"],
        "--min-lr": settings["min_lr"],
        **({"--decoupled-lr": decoupled[0], "--decoupled-min-lr": decoupled[1]} if decoupled else {}),
        "--lr-decay-style": settings["lr_decay_style"],
        **({"--lr-wsd-decay-style": settings["lr_wsd_decay_style"]} if settings["lr_decay_style"] == "WSD" else {}),
        **({"--lr-warmup-init": _as_argument(settings["init_lr"])} if states_its_start else {}),
    }


def _rescale_flags(settings: Settings) -> Flags:
    if not settings["step_lr_rescale_schedule"]:
        return {}
    return {
        "--step-lr-rescale-schedule": rescale_text(settings["step_lr_rescale_schedule"]),
        "--step-lr-rescale-warmup-samples": settings["step_lr_rescale_warmup_samples"],
    }


def _weight_decay_flags(settings: Settings) -> Flags:
    if settings["start_wd"] is None:
        return {}
    if settings["wd_incr_style"] == "constant":
        return {"--weight-decay": settings["end_wd"]}
    return {
        "--start-weight-decay": settings["start_wd"],
        "--end-weight-decay": settings["end_wd"],
        "--weight-decay-incr-style": settings["wd_incr_style"],
    }
