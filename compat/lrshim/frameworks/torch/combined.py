"""SequentialLR and ChainedScheduler, whose members are torch's plain schedulers."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from lrshim.errors import LrshimError, OwnCodeError, require
from lrshim.frameworks.torch import cycles, schedulers
from lrshim.frameworks.torch.style import MILESTONES, Torch, listed
from lrshim.run import stamp
from lrshim.run.scheduler import Offers, Parsed, Settings, Setup, amount, amounts, value_of, whole
from lrshim.schedule import phases
from lrshim.schedule.curve import Curve

if TYPE_CHECKING:
    from lrshim.schedule.outline import Outline

_MEMBERS = (*schedulers.PLAIN, cycles.WARM_RESTARTS)
#: What a ChainedScheduler multiplies.
_FACTORS = schedulers.PLAIN
_LISTED = {"schedulers": "a list of dicts, each with `scheduler` and its settings"}
_SAMPLE_IT = "Give the live scheduler with until=N, or a CSV table of its rates."
#: Stands for a stage that is over and whose curve is not known.
_OVER = {"scheduler": None}


def _no_closed_form(kind: str, able: Sequence[Torch]) -> LrshimError:
    return OwnCodeError(
        f"A member of this {kind} that is not over yet is none of {', '.join(s.class_name for s in able)}. "
        + _SAMPLE_IT
    )


def _members(state: Settings) -> list[Any]:
    members = state["_schedulers"]
    require(isinstance(members, list) and members, "The saved _schedulers must list each member's state")
    return members  # type: ignore[no-any-return]


def _parsed(member: Any, able: Sequence[Torch]) -> tuple[dict[str, Any], Parsed] | None:
    if isinstance(member, Mapping) and stamp.KEY in member:
        raise LrshimError(
            "A member of this scheduler carries a curve, and the whole is read only by loading it. "
            "For that member's curve, give its own state as the source."
        )
    found = next((s for s in able if isinstance(member, Mapping) and s.matches(member)), None)
    saved = found and found.parse({**member, "last_epoch": 0, "T_cur": 0})
    return ({"scheduler": found.name, **saved.settings}, saved) if found and saved else None


def _described(member: Any, kind: str, able: Sequence[Torch]) -> tuple[Torch, dict[str, Any]]:
    require(isinstance(member, Mapping), f"schedulers must be {_LISTED['schedulers']}")
    scheduler = next((plain for plain in able if plain.name == member.get("scheduler")), None)
    if scheduler is None:
        raise _no_closed_form(kind, able)
    settings = {**scheduler.defaults, **{key: value for key, value in member.items() if key != "scheduler"}}
    require(settings.keys() >= set(scheduler.required), f"{scheduler.name} needs {scheduler.required}")
    scheduler.check_values(settings)
    return scheduler, settings


def _rates(state: Settings) -> list[float]:
    return amounts(state["_last_lr"], "_last_lr") if "_last_lr" in state else []


def _stages(s: Settings) -> list[tuple[float, Torch, dict[str, Any]]]:
    """The first tick, the scheduler and the settings of each stage that is known."""
    starts, stages = [0, *listed(s["milestones"])], s["schedulers"]
    require(isinstance(stages, (list, tuple)) and len(stages) == len(starts), "Give one scheduler more than milestones")
    known = ((start, stage) for start, stage in zip(starts, stages, strict=True) if stage != _OVER)
    found = [(start, *_described(stage, "SequentialLR", _MEMBERS)) for start, stage in known]
    require(found, "Give a stage that is not over")
    return found


def _sequential(s: Settings) -> Curve:
    curve = Curve.of(phases.constant(0))
    for start, scheduler, settings in _stages(s):
        curve = curve.then(start, scheduler.rate(settings, s).moved(0, start))
    return curve


class Sequential(Torch):
    free_form = {**MILESTONES, **_LISTED}  # noqa: RUF012

    def end(self, settings: Settings) -> float | None:
        start, last, own = _stages(settings)[-1]
        end = last.end(own)
        return end and start + end

    def matches(self, state: Settings) -> bool:
        return "_schedulers" in state and "_milestones" in state

    def parse(self, state: Settings) -> Parsed:
        counter, milestones = amount(value_of(state, "last_epoch"), "last_epoch"), listed(state["_milestones"])
        found, now = [_parsed(member, _MEMBERS) for member in _members(state)], bisect_right(milestones, counter)
        known = [pair for pair in found[now:] if pair]
        if not known or len(known) < len(found) - now:
            raise _no_closed_form(self.class_name, _MEMBERS)
        settings = {"schedulers": [pair[0] if pair else _OVER for pair in found], "milestones": milestones}
        return Parsed(counter, settings, known[-1][1].groups, _rates(state))

    def complete(self, setup: Setup, rates: Sequence[float]) -> tuple[Setup, float]:
        _stages(setup.settings)  # refuses what is no list of stages
        stops = zip(listed(setup.settings["milestones"]), setup.settings["schedulers"], strict=False)
        return setup, max((stop for stop, stage in stops if stage == _OVER), default=0)

    def settings_of(self, live: Any) -> dict[str, Any]:
        ahead = live._schedulers[bisect_right(live._milestones, live.last_epoch) :]
        if not all(any(s.is_class(type(member)) for s in _MEMBERS) for member in ahead):
            raise _no_closed_form(self.class_name, _MEMBERS)
        return {}

    def stock_rate(self, setup: Setup, group: Settings) -> Curve:
        require(_OVER not in setup.settings["schedulers"], "A stage that is not known cannot be built")
        return self.rate(setup.settings, group)

    def state_dict(self, setup: Setup) -> dict[str, Any]:
        stages, states = _stages(setup.settings), []
        stops = [*(start for start, _, _ in stages[1:]), math.inf]
        for (start, scheduler, settings), stop in zip(stages, stops, strict=True):
            counter = min(setup.counter, stop - 1) - start
            own = scheduler.state_dict(replace(setup, scheduler=scheduler, settings=settings, counter=max(0, counter)))
            states.append({**own, "last_epoch": max(-1, counter)})
        own = {"_milestones": listed(setup.settings["milestones"]), "last_epoch": setup.counter}
        return {**own, "_last_lr": setup.rates, "_schedulers": states}


def _offer_stages(o: Outline) -> Offers:
    """A warm-up, a level stretch, a fall and a floor, as far as the curve has them."""
    level = {"scheduler": schedulers.CONSTANT.name, "factor": 1.0, "total_iters": 1}
    rise, start, end = whole(o.rise_end), whole(o.fall_start), whole(o.fall_end)
    lead_in = [(0, {"scheduler": schedulers.LINEAR.name, **schedulers.rising(o)})] if o.rise and rise else []
    lead_in += [(rise, level)] if start > rise or not o.fall else []
    if start < rise and o.fall:
        return
    shifted = replace(o, fall_start=0, fall_end=o.fall_end - start, levels=tuple((t - rise, v) for t, v in o.levels))
    for scheduler in schedulers.PLAIN if o.fall or o.levels else ():
        for offer in (
            scheduler.offers(shifted)
            if scheduler.offers and bool(o.levels) == (scheduler in schedulers.JUMPING)
            else ()
        ):
            stages = [
                *(lead_in[:-1] if o.levels else lead_in),
                (rise if o.levels else start, {"scheduler": scheduler.name, **offer}),
            ]
            held = (whole(o.held_from or end), {**level, "factor": o.ratio(o.floor), "total_iters": whole(o.far)})
            for each in (stages, [*stages, held]):
                if len(each) > 1:
                    yield {"schedulers": [stage for _, stage in each], "milestones": [tick for tick, _ in each[1:]]}


def _chained(s: Settings) -> Curve:
    require(
        isinstance(s["schedulers"], (list, tuple)) and s["schedulers"], f"schedulers must be {_LISTED['schedulers']}"
    )
    members = [_described(member, "ChainedScheduler", _FACTORS) for member in s["schedulers"]]
    if len(members) > 1 and any(settings.get("eta_min") for _, settings in members):
        raise OwnCodeError(f"With eta_min, this ChainedScheduler is no product of its members. {_SAMPLE_IT}")
    if len(members) == 1:
        return members[0][0].rate(members[0][1], s)
    return phases.product_of([scheduler.rate(own, {"initial_lr": 1.0}) for scheduler, own in members]).scaled(
        s["initial_lr"]
    )


class Chained(Torch):
    free_form = _LISTED

    def _cosines_end(self, settings: Settings) -> float | None:
        return min((member["T_max"] for member in settings["schedulers"] if "T_max" in member), default=None)

    def end(self, settings: Settings) -> float | None:
        return self._cosines_end(settings)

    def known_until(self, settings: Settings) -> float | None:
        """From 0, a cosine climbs again by a sum, and the rate is no longer a product."""
        return self._cosines_end(settings) if len(settings["schedulers"]) > 1 else None

    def matches(self, state: Settings) -> bool:
        return "_schedulers" in state and "_milestones" not in state

    def parse(self, state: Settings) -> Parsed:
        members = _members(state)
        found = [pair for member in members if (pair := _parsed(member, _FACTORS))]
        if len(found) < len(members) or len({member.get("last_epoch") for member in members}) > 1:
            raise _no_closed_form(self.class_name, _FACTORS)
        counter = amount(value_of(members[0], "last_epoch"), "last_epoch")
        return Parsed(counter, {"schedulers": [settings for settings, _ in found]}, found[0][1].groups, _rates(state))

    def settings_of(self, live: Any) -> dict[str, Any]:
        if not all(any(s.is_class(type(member)) for s in _FACTORS) for member in live._schedulers):
            raise _no_closed_form(self.class_name, _FACTORS)
        return {}

    def state_dict(self, setup: Setup) -> dict[str, Any]:
        members = (_described(member, self.class_name, _FACTORS) for member in setup.settings["schedulers"])
        states = [own.state_dict(replace(setup, scheduler=own, settings=settings)) for own, settings in members]
        return {"_last_lr": setup.rates, "_schedulers": states}


SEQUENTIAL = Sequential("torch.SequentialLR", _sequential, _offer_stages, required=("schedulers", "milestones"))
CHAINED = Chained("torch.ChainedScheduler", _chained, cycles.only_its_own, required=("schedulers",))
