"""The launch flags that give a scheduler its settings.

Each way to spell them is read back as each release would read it, so the printed ones are known to be right.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from decimal import Decimal
from typing import TYPE_CHECKING, Any, NamedTuple

from lrshim.errors import MissingFactError
from lrshim.formats.scalars import canonical_key
from lrshim.frameworks.megatron import curves, groups, history, ramps
from lrshim.schedule.clock import Clock
from lrshim.schedule.values import is_whole, tidy
from lrshim.scheduler import Setup
from lrshim.scheduler.releases import Release

if TYPE_CHECKING:
    from lrshim.frameworks.megatron.lengths import Launch

USE_CHECKPOINT = "--use-checkpoint-opt_param-scheduler"
Flags = dict[str, Any]


class Spelling(NamedTuple):
    flags: Flags
    #: Those on which the flags are right.
    releases: tuple[Release, ...]


def consumed(setup: Setup) -> int:
    """The samples that the loop has read, which skipped updates put ahead of the scheduler's count."""
    lead = setup.lead
    return round(setup.counter + (lead.updates * setup.clock.size if lead.samples is None else lead.samples))


def iteration(setup: Setup) -> int:
    """The iteration to resume at. Megatron sizes its data by iterations, so they must cover the samples used."""
    done = setup.step + setup.lead.updates
    return done if setup.clock.ramps_after(setup.counter) else max(done, math.ceil(consumed(setup) / setup.clock.size))


def loop_clock(setup: Setup) -> Clock:
    """The batch by the samples consumed, as the flags give it."""
    if not setup.clock.ramps_after(setup.counter):
        return Clock("sample", setup.clock.size)
    return setup.clock.delayed(consumed(setup) - setup.counter)


def train_samples(setup: Setup) -> int:
    """The train length, in samples, with which the run takes as many more updates as the source would."""
    if setup.to_go is None:
        return math.ceil(float(setup.settings["lr_decay_steps"]))
    return round(loop_clock(setup).advance(0, iteration(setup) + setup.to_go))


def rescale_text(schedule: Any) -> str:
    return ",".join(f"{tick}:{factor!r}" for tick, factor in curves.rescale_entries(schedule))


def launch(setup: Setup) -> Flags | None:
    chosen = spelling(setup)
    return chosen and chosen.flags


def spelling(setup: Setup) -> Spelling | None:
    """The flags for the target's release; if that is not known, those that suit the most releases."""
    usable = []
    for option in _spellings(setup):
        if USE_CHECKPOINT not in option.flags and option.releases == history.RELEASES:
            return option
        if setup.release in option.releases if setup.release else option.releases:
            usable.append(option)
    if setup.release:
        return min(usable, key=lambda option: USE_CHECKPOINT in option.flags, default=None)
    usable = [option for option in usable if "--rampup-batch-size" in option.flags] or usable  # the run's own way
    return max(usable, key=lambda o: (o.releases[-1], len(o.releases), USE_CHECKPOINT not in o.flags), default=None)


def _spellings(setup: Setup) -> Iterator[Spelling]:
    s, clock = setup.settings, loop_clock(setup)
    for batch, able in ramps.spellings(clock, consumed(setup)):
        for lengths in _lengths(setup, clock):
            flags = {**_rates(setup), **lengths, **batch, **_rescale(s), **_weight_decay(s)}
            fits = _fits(flags, setup, able, steady=not clock.ramp)
            unknown = ["--train-iters", "--train-samples"] if setup.to_go is None else []
            if batch.get("--seq-length") == ramps.IN_SAMPLES:
                unknown += batch
            flags = {flag: value for flag, value in flags.items() if flag not in unknown}
            if setup.fresh:
                yield Spelling({**flags, "--finetune": True}, tuple(r for r in fits if fits[r]))
                continue
            if setup.to_go is not None:
                yield Spelling(flags, tuple(release for release in fits if fits[release]))
            # Flags that only come near the saved values are overruled by them.
            yield Spelling({**flags, USE_CHECKPOINT: True}, tuple(fits))


def _fits(flags: Flags, setup: Setup, able: tuple[Release, ...], steady: bool) -> dict[Release, bool]:
    """The releases on which the flags give all that is not saved, and whether they give what is saved too."""
    from lrshim.frameworks.megatron.lengths import Launch
    from lrshim.launch.arguments import Arguments

    args = Arguments({canonical_key(flag): value for flag, value in flags.items()})
    able = tuple(r for r in able if all(r >= first for name, first in history.FIRST_WITH.items() if args.has(name)))
    if steady:
        fit = _fit(Launch(args, able[-1]), setup)
        return {} if fit is None else dict.fromkeys(able, fit)
    fits = {release: _fit(Launch(args, release), setup) for release in able}
    return {release: fit for release, fit in fits.items() if fit is not None}


def _fit(read: Launch, setup: Setup) -> bool | None:
    from lrshim.frameworks.megatron import startup

    s = setup.settings
    if startup.refusal(read) or (setup.to_go is not None and read.until() != iteration(setup) + setup.to_go):
        return None
    try:
        if s["lr_decay_style"] == "WSD" and read.wsd_decay() != s["wsd_decay_steps"]:
            return None
        warmup, decay, total = read.warmup(), read.decay(), read.total()
    except MissingFactError:  # the lengths depend on the number of ranks
        return None if s["lr_decay_style"] == "WSD" else False
    if warmup >= decay or decay <= 0:
        return None
    # A fresh run compares nothing with a saved value, so only its curve has to be right.
    same_warmup = math.isclose(warmup, s["lr_warmup_steps"], rel_tol=1e-15 if setup.fresh else 0)
    total_counts = s["start_wd"] is not None and (not setup.fresh or s["wd_incr_style"] != "constant")
    return same_warmup and decay == s["lr_decay_steps"] and (not total_counts or total == s["wd_incr_steps"])


def _lengths(setup: Setup, clock: Clock) -> Iterator[Flags]:
    s, total = setup.settings, train_samples(setup)
    warmup, decay = s["lr_warmup_steps"], s["lr_decay_steps"]
    cool_down = s["wsd_decay_steps"] if s["lr_decay_style"] == "WSD" else None

    def spelled(unit: str, warmup: float, decay: float, cool_down: float | None, total: float) -> Flags:
        whole_warmup = is_whole(warmup) or not is_whole(decay)
        return {
            **({f"--lr-warmup-{unit}": math.floor(warmup)} if whole_warmup else _fraction(warmup, decay)),
            f"--lr-decay-{unit}": math.ceil(decay),
            **({} if cool_down is None else {f"--lr-wsd-decay-{unit}": round(cool_down)}),
            f"--train-{unit}": math.ceil(total),
        }

    warm, end, last = (clock.updates_between(0, samples) for samples in (warmup, decay, total))
    cooling = None if cool_down is None else end - clock.updates_between(0, decay - cool_down)
    by_iters = spelled("iters", warm, end, cooling, last)
    # A fraction is the plainest spelling only of a warm-up that is no whole number of samples.
    plainest = is_whole(end) and is_whole(last) and (is_whole(warm) or not is_whole(warmup))
    if plainest:
        yield by_iters
    for samples in dict.fromkeys((total, s.get("wd_incr_steps") or total)):
        yield spelled("samples", warmup, decay, cool_down, samples)
    if not plainest:
        yield by_iters


def _fraction(warmup: float, decay: float) -> Flags:
    near = warmup / decay
    tries = (tidy(near), near, math.nextafter(near, math.inf), math.nextafter(near, -math.inf))
    share = next((share for share in tries if share * decay == warmup), tries[0])
    return {"--lr-warmup-fraction": _signed(share)}


def _signed(value: float) -> float | str:
    """argparse takes -5e-05 for a flag."""
    return format(Decimal(repr(value)), "f") if -1e-4 < value < 0 else value


def _rates(setup: Setup) -> Flags:
    s, decoupled = setup.settings, groups.decoupled_bounds(setup)
    # Stated for a fresh run, it tells `check` that a warm-up from 0 is meant.
    states_its_start = s["init_lr"] or (setup.fresh and s["lr_warmup_steps"] > 0)
    return {
        "--lr": s["max_lr"],
        "--min-lr": s["min_lr"],
        **({"--decoupled-lr": decoupled[0], "--decoupled-min-lr": decoupled[1]} if decoupled else {}),
        "--lr-decay-style": s["lr_decay_style"],
        **({"--lr-wsd-decay-style": s["lr_wsd_decay_style"]} if s["lr_decay_style"] == "WSD" else {}),
        **({"--lr-warmup-init": _signed(s["init_lr"])} if states_its_start else {}),
    }


def _rescale(s: Any) -> Flags:
    if not s["step_lr_rescale_schedule"]:
        return {}
    return {
        "--step-lr-rescale-schedule": rescale_text(s["step_lr_rescale_schedule"]),
        "--step-lr-rescale-warmup-samples": s["step_lr_rescale_warmup_samples"],
    }


def _weight_decay(s: Any) -> Flags:
    if s["start_wd"] is None:
        return {}
    if s["wd_incr_style"] == "constant":
        return {"--weight-decay": s["end_wd"]}
    return {
        "--start-weight-decay": s["start_wd"],
        "--end-weight-decay": s["end_wd"],
        "--weight-decay-incr-style": s["wd_incr_style"],
    }
