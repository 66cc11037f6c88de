"""SequentialLR and ChainedScheduler, whose members are torch's closed-form schedulers.

In their `schedulers` setting, each member is a dict of its settings, with its name under the key `scheduler`.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from lrshim.errors import LrshimError, OwnCodeError, require
from lrshim.frameworks.torch import closed_form, cycles
from lrshim.frameworks.torch.style import (
    MILESTONES,
    LRSchedulerState,
    TorchFormula,
    TorchTarget,
    sort_milestones,
    torch_scheduler,
)
from lrshim.run import metadata
from lrshim.schedule import phases
from lrshim.schedule.curve import Curve
from lrshim.scheduler import LiveObject, Parsed, Proposals, Scheduler, Settings, Setup
from lrshim.scheduler.saved import require_number, require_numbers, saved_value
from lrshim.scheduler.target import propose_nothing

if TYPE_CHECKING:
    from lrshim.schedule.outline import Outline

#: For each of the two classes, the schedulers that lrshim can read as its members.
_MEMBERS = {"SequentialLR": (*closed_form.PLAIN, cycles.WARM_RESTARTS), "ChainedScheduler": closed_form.PLAIN}
_MEMBER_LIST = "a list of dicts, each with `scheduler` and its settings"
_HOW_TO_SAMPLE = "Give the live scheduler with until=N, or a CSV table of its learning rates."
#: Stands for a stage of a SequentialLR that is over, and whose curve is not known.
_UNKNOWN_STAGE = {"scheduler": None}


def _unknown_member_error(owner: str) -> LrshimError:
    names = ", ".join(member.class_name for member in _MEMBERS[owner])
    return OwnCodeError(f"A member of this {owner} that is not over yet is none of {names}. {_HOW_TO_SAMPLE}")


def _member_states(state: Settings) -> list[Any]:
    members = state["_schedulers"]
    require(isinstance(members, list) and members, "The saved _schedulers must list each member's state")
    return members  # type: ignore[no-any-return]


def _parse_member(state: Any, owner: str) -> Parsed | None:
    """Parse a member's state dict, with the member's name among its settings. Return None for an unknown class."""
    if not isinstance(state, Mapping):
        return None
    if metadata.KEY in state:
        raise LrshimError(
            "A member of this scheduler carries a curve, so the combined scheduler can be loaded but not read.",
            "To read that member's curve, give the member's own state as the source.",
        )
    for member in _MEMBERS[owner]:
        if member.saved.matches(state):
            parsed = member.saved.parse({**state, "last_epoch": 0, "T_cur": 0})
            return replace(parsed, settings={"scheduler": member.name, **parsed.settings})
    return None


def _resolve_member(entry: Any, owner: str) -> tuple[Scheduler, dict[str, Any]]:
    """Return the scheduler that an entry of the `schedulers` setting names, and its full, checked settings."""
    require(isinstance(entry, Mapping), f"schedulers must be {_MEMBER_LIST}")
    member = next((member for member in _MEMBERS[owner] if member.name == entry.get("scheduler")), None)
    if member is None:
        raise _unknown_member_error(owner)
    formula = member.formula
    settings = {**formula.defaults, **{key: value for key, value in entry.items() if key != "scheduler"}}
    require(settings.keys() >= set(formula.required), f"{member.name} needs {formula.required}")
    formula.check_values(settings)
    return member, settings


def _require_stock_members(live_members: Iterable[Any], owner: str) -> None:
    for live in live_members:
        if not any(member.live.is_stock_class(type(live)) for member in _MEMBERS[owner]):
            raise _unknown_member_error(owner)


def _member_state_dict(setup: Setup, member: Scheduler, settings: Settings, counter: float) -> dict[str, Any]:
    own = replace(setup, scheduler=member, settings=settings, counter=counter)
    return member.require_target().state_dict(own) or {}


def _last_lrs(state: Settings) -> list[float]:
    return require_numbers(state["_last_lr"], "_last_lr") if "_last_lr" in state else []


# SequentialLR


def _known_stages(settings: Settings) -> list[tuple[float, Scheduler, dict[str, Any]]]:
    """Return the first step, the scheduler and the settings of each stage of a SequentialLR whose curve is known."""
    starts, entries = [0, *sort_milestones(settings["milestones"])], settings["schedulers"]
    has_one_each = isinstance(entries, (list, tuple)) and len(entries) == len(starts)
    require(has_one_each, "Give one scheduler more than milestones")
    stages = [
        (start, *_resolve_member(entry, "SequentialLR"))
        for start, entry in zip(starts, entries, strict=True)
        if entry != _UNKNOWN_STAGE
    ]
    require(stages, "Give a stage that is not over")
    return stages


def _sequential(settings: Settings) -> Curve:
    curve = Curve.of(phases.constant(0))
    for start, member, member_settings in _known_stages(settings):
        curve = curve.then(start, member.formula.lr_curve(member_settings, settings).moved(0, start))
    return curve


class _SequentialFormula(TorchFormula):
    free_form = {**MILESTONES, "schedulers": _MEMBER_LIST}  # noqa: RUF012

    def end(self, settings: Settings) -> float | None:
        start, member, member_settings = _known_stages(settings)[-1]
        end = member.formula.end(member_settings)
        return end and start + end


class _SequentialState(LRSchedulerState):
    def matches(self, state: Settings) -> bool:
        return "_schedulers" in state and "_milestones" in state

    def parse(self, state: Settings) -> Parsed:
        counter = require_number(saved_value(state, "last_epoch"), "last_epoch")
        milestones = sort_milestones(state["_milestones"])
        stages = [_parse_member(member, "SequentialLR") for member in _member_states(state)]
        unfinished = stages[bisect_right(milestones, counter) :]
        if not unfinished or None in unfinished or stages[-1] is None:
            raise _unknown_member_error("SequentialLR")
        entries = [stage.settings if stage else _UNKNOWN_STAGE for stage in stages]
        return Parsed(counter, {"schedulers": entries, "milestones": milestones}, stages[-1].groups, _last_lrs(state))

    def complete_setup(self, setup: Setup, saved_lrs: Sequence[float]) -> tuple[Setup, float]:
        _known_stages(setup.settings)  # raises if the settings are not a list of stages
        ends = zip(sort_milestones(setup.settings["milestones"]), setup.settings["schedulers"], strict=False)
        return setup, max((end for end, entry in ends if entry == _UNKNOWN_STAGE), default=0)


class _LiveSequential(LiveObject):
    def read_settings(self, live: Any) -> dict[str, Any]:
        _require_stock_members(live._schedulers[bisect_right(live._milestones, live.last_epoch) :], "SequentialLR")
        return {}


class _SequentialTarget(TorchTarget):
    def stock_lr_curve(self, setup: Setup, group: Settings) -> Curve:
        require(_UNKNOWN_STAGE not in setup.settings["schedulers"], "A stage that is not known cannot be built")
        return super().stock_lr_curve(setup, group)

    def state_dict(self, setup: Setup) -> dict[str, Any]:
        stages, states = _known_stages(setup.settings), []
        ends = [*(start for start, _, _ in stages[1:]), math.inf]
        for (start, member, settings), end in zip(stages, ends, strict=True):
            counter = min(setup.counter, end - 1) - start
            state = _member_state_dict(setup, member, settings, max(0, counter))
            states.append({**state, "last_epoch": max(-1, counter)})
        return {
            "_milestones": sort_milestones(setup.settings["milestones"]),
            "last_epoch": setup.counter,
            "_last_lr": setup.rates,
            "_schedulers": states,
        }


def _propose_stages(outline: Outline) -> Proposals:
    """Propose a warm-up, a constant stretch, a decay and a minimum learning rate, as far as the curve has them."""
    warmup_end, decay_start = round(outline.rise_end), round(outline.fall_start)
    constant = {"scheduler": closed_form.CONSTANT.name, "factor": 1.0, "total_iters": 1}
    if decay_start < warmup_end and outline.fall:
        return
    before = []
    if outline.rise and warmup_end:
        before.append((0, {"scheduler": closed_form.LINEAR.name, **closed_form.warmup_settings(outline)}))
    if decay_start > warmup_end or not outline.fall:
        before.append((warmup_end, constant))
    for decay in _propose_decays(outline):
        # A decay in jumps holds the peak by itself, so it takes the place of the constant stretch.
        stages = [*before[:-1], (warmup_end, decay)] if outline.levels else [*before, (decay_start, decay)]
        minimum = {**constant, "factor": outline.ratio(outline.floor), "total_iters": round(outline.far)}
        for proposal in (stages, [*stages, (round(outline.held_from or round(outline.fall_end)), minimum)]):
            if len(proposal) > 1:
                starts, entries = zip(*proposal, strict=True)
                yield {"schedulers": list(entries), "milestones": list(starts[1:])}


def _propose_decays(outline: Outline) -> Iterator[dict[str, Any]]:
    """Yield entries for the stage of a SequentialLR that decays. The stage's own counter starts at 0."""
    if not (outline.fall or outline.levels):
        return
    levels = tuple((step - round(outline.rise_end), lr) for step, lr in outline.levels)
    from_zero = replace(outline, fall_start=0, fall_end=outline.fall_end - round(outline.fall_start), levels=levels)
    for member in closed_form.PLAIN:
        if bool(levels) == (member in closed_form.JUMPING):
            for settings in member.require_target().propose(from_zero):
                yield {"scheduler": member.name, **settings}


SEQUENTIAL = torch_scheduler(
    _SequentialFormula("torch.SequentialLR", _sequential, required=("schedulers", "milestones")),
    _propose_stages,
    _SequentialState,
    _LiveSequential,
    _SequentialTarget,
)

# ChainedScheduler


def _chained(settings: Settings) -> Curve:
    entries = settings["schedulers"]
    require(isinstance(entries, (list, tuple)) and entries, f"schedulers must be {_MEMBER_LIST}")
    members = [_resolve_member(entry, "ChainedScheduler") for entry in entries]
    if len(members) == 1:
        member, own = members[0]
        return member.formula.lr_curve(own, settings)
    if any(own.get("eta_min") for _, own in members):
        raise OwnCodeError(
            f"With eta_min, this ChainedScheduler's curve is not the product of its members' curves. {_HOW_TO_SAMPLE}"
        )
    factors = [member.formula.lr_curve(own, {"initial_lr": 1.0}) for member, own in members]
    return phases.product_of(factors).scaled(settings["initial_lr"])


class _ChainedFormula(TorchFormula):
    free_form = {"schedulers": _MEMBER_LIST}  # noqa: RUF012

    def end(self, settings: Settings) -> float | None:
        """Return the step at which the first cosine among the members ends, or None if no member is a cosine."""
        return min((entry["T_max"] for entry in settings["schedulers"] if "T_max" in entry), default=None)

    def known_until(self, settings: Settings) -> float | None:
        # From 0, torch's cosine climbs again by adding to the learning rate, which is then no longer a product.
        return self.end(settings) if len(settings["schedulers"]) > 1 else None


class _ChainedState(LRSchedulerState):
    def matches(self, state: Settings) -> bool:
        return "_schedulers" in state and "_milestones" not in state

    def parse(self, state: Settings) -> Parsed:
        states = _member_states(state)
        members = [parsed for member in states if (parsed := _parse_member(member, "ChainedScheduler"))]
        if len(members) < len(states) or len({member.get("last_epoch") for member in states}) > 1:
            raise _unknown_member_error("ChainedScheduler")
        counter = require_number(saved_value(states[0], "last_epoch"), "last_epoch")
        settings = {"schedulers": [member.settings for member in members]}
        return Parsed(counter, settings, members[0].groups, _last_lrs(state))


class _LiveChained(LiveObject):
    def read_settings(self, live: Any) -> dict[str, Any]:
        _require_stock_members(live._schedulers, "ChainedScheduler")
        return {}


class _ChainedTarget(TorchTarget):
    def state_dict(self, setup: Setup) -> dict[str, Any]:
        members = (_resolve_member(entry, "ChainedScheduler") for entry in setup.settings["schedulers"])
        states = [_member_state_dict(setup, member, settings, setup.counter) for member, settings in members]
        return {"_last_lr": setup.rates, "_schedulers": states}


CHAINED = torch_scheduler(
    _ChainedFormula("torch.ChainedScheduler", _chained, required=("schedulers",)),
    propose_nothing,
    _ChainedState,
    _LiveChained,
    _ChainedTarget,
)
