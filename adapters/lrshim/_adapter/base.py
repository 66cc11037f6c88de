"""Saving, loading and carrying, by the rules in docs/schedulers.md."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, ClassVar

from lrshim._adapter import groups as optimizer_groups
from lrshim._adapter.groups import Group, put, set_rates
from lrshim.errors import FormatError, LrshimError, about, warn
from lrshim.run import metadata
from lrshim.schedule.values import plain
from lrshim.scheduler import Parsed, Scheduler, Setup

if TYPE_CHECKING:
    from lrshim.schedule.carried import Carried
    from lrshim.schedule.curve import Curve
    from lrshim.schedule.state import State

_LET_GO = "lrshim.release(scheduler)"
_STAND_INS = ("linear", "cosine")
#: Attributes that are neither saved nor pickled.
TRANSIENT = ("_cache", "_handed_out", "_filled_with", "_plain_groups")


def by_name(scheduler: Any) -> Any:
    """The first release pickled a scheduler's description itself, and later ones its name."""
    if not isinstance(scheduler, str):
        return scheduler
    from lrshim.scheduler import lookup

    return lookup.by_full_name(scheduler)


class Adapter:
    """A mixin with no __init__, because users' subclasses do not always call the base's."""

    _scheduler: Scheduler
    #: The attributes that shape the curve, and the methods that a user can replace to change it.
    _curve_attributes: ClassVar[frozenset[str]] = frozenset()
    _hooks: ClassVar[tuple[str, ...]] = ()
    #: Whether the stock scheduler writes weight decay on every step.
    _sets_weight_decay: ClassVar[bool] = False

    #: What steps reuse until an attribute changes.
    _cache: Any = None
    _plain_groups: tuple[object, int] = (None, 0)
    _carried: Carried | None = None
    #: Whether a step has followed the carried curve, which a subclass's own `step` might not.
    _followed = False
    #: The metadata of the last state that it handed out, and its counter then.
    _handed_out: tuple[object, float] | None = None
    #: After a load of that very state with another position in it, as torch.distributed.checkpoint makes: the rates
    #: that came with it.
    _filled_with: list[float] | None = None

    optimizer: Any

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._curve_attributes:
            if self._carried and plain(value) != plain(getattr(self, name, None)):
                raise LrshimError(
                    f"{type(self).__name__} is carrying another scheduler's curve, so setting {name} would do "
                    f"nothing. To follow its own settings again, call {_LET_GO} first."
                )
            self.__dict__.pop("_cache", None)
        object.__setattr__(self, name, value)

    def __getstate__(self) -> dict[str, Any]:
        """In plain values, so that a pickle names no class but the adapter's own."""
        state = {name: value for name, value in self.__dict__.items() if name not in TRANSIENT}
        if "_scheduler" in state:
            state["_scheduler"] = self._scheduler.name
        if self._carried:
            state["_carried"] = self._carried.to_json()
        return state

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        self.__dict__.update({name: value for name, value in state.items() if name not in TRANSIENT})
        if "_scheduler" in state:
            self.__dict__["_scheduler"] = by_name(state["_scheduler"])
        if isinstance(state.get("_carried"), str):
            self.__dict__["_carried"] = metadata.carried_in({metadata.KEY: state["_carried"]})

    # What each family supplies

    def _counter(self) -> float:
        raise NotImplementedError

    def _move_to(self, counter: float) -> None:
        """Set the counter and write every group."""
        raise NotImplementedError

    def _native_state(self) -> dict[str, Any]:
        raise NotImplementedError

    def _take(self, state: Mapping[str, Any], saved: Parsed) -> None:
        """Take from a state of its own format whatever the original would, apart from the position."""

    def _settings(self) -> dict[str, Any]:
        return plain(self._scheduler.live.read_settings(self) or {})  # type: ignore[no-any-return]

    def _own_curve(self) -> Curve:
        """Build the curve of the settings, and keep it as the cache."""
        curve = self._cache = self._scheduler.formula.shape(self._settings())
        return curve

    def _group_options(self) -> list[dict[str, Any]]:
        """What the curve takes from each group."""
        return plain(self._scheduler.live.read_groups(self))  # type: ignore[no-any-return]

    def _reads(self, state: Mapping[str, Any]) -> bool:
        """Whether the original's loader is meant for these keys."""
        return self._scheduler.saved.matches(state)

    def _keeps_own_curve(self) -> bool:
        """Whether the user has asked for the constructor's curve over any saved one."""
        return False

    def _param_groups(self) -> list[Group]:
        return self.optimizer.param_groups  # type: ignore[no-any-return]

    # Saving

    def _users_own(self) -> str | None:
        """The name of the user's code that decides the curve, if there is any."""
        kind = type(self)
        if not kind.__module__.startswith("lrshim."):
            return f"{kind.__module__}.{kind.__qualname__}"
        return next((f"a replaced {kind.__name__}.{hook}" for hook in self._hooks if hook in self.__dict__), None)

    def _stamped(self, native: Mapping[str, Any]) -> dict[str, Any]:
        if custom := self._users_own():
            return metadata.with_metadata(native, metadata.Metadata(custom=custom), self._carried)
        known = metadata.Metadata(self._scheduler.name, settings=self._settings(), groups=self._group_options())
        return metadata.with_metadata(native, known, self._carried)

    def state_dict(self) -> dict[str, Any]:
        """The original's keys. The rest travels in `_metadata`, and a carried curve under `lrshim`."""
        state = self._stamped(self._native_state())
        self.__dict__["_handed_out"] = (state._metadata, self._counter())  # type: ignore[attr-defined]
        return state

    # Loading

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load a state of this scheduler's own format as the original would, and carry any other."""
        with about(f"{type(self).__name__}.load_state_dict"):
            if not isinstance(state_dict, Mapping):
                raise FormatError(f"It was given {type(state_dict).__name__}. Pass a scheduler's state_dict().")
            if not self._is_own(state_dict):
                from lrshim.reading import sources
                from lrshim.run.overrides import NO_OVERRIDES

                self._carry(sources.read_to_carry(state_dict, NO_OVERRIDES))
                return
            with self._all_or_nothing():
                self._load_own(state_dict)

    def _is_own(self, state: Mapping[str, Any]) -> bool:
        if not self._reads(state):
            return False
        carried = metadata.carried_in(state)
        maker = carried.carrier if carried else metadata.metadata_of(state).scheduler or self._scheduler.name
        if maker == self._scheduler.name:
            return True
        from lrshim.scheduler import lookup

        # The same keys can count samples in one framework and updates in another.
        return lookup.named(maker)[0].formula.unit == self._scheduler.formula.unit

    def _load_own(self, state: Mapping[str, Any]) -> None:
        saved, carried = self._scheduler.saved.parse(metadata.plain_state(state)), metadata.carried_in(state)
        self._scheduler.formula.check_values(self._in_known_styles(saved.settings))
        dropped = carried if self._keeps_own_curve() else None if carried else self._carried
        restored = self._restored_rates()
        self._carried = None
        self._take(state, saved)
        self.__dict__.pop("_cache", None)
        if carried and not dropped:
            self._install(self._for_these_groups(carried), saved.counter)
        else:
            self._go_on_from(saved)
        self._note_if_filled(state, saved, restored)
        if dropped:
            self._warn_of_dropping(dropped)
        else:
            self._warn_of_change(state, saved, restored)

    def _go_on_from(self, saved: Parsed) -> None:
        self._move_to(saved.counter)

    def _in_known_styles(self, settings: Mapping[str, Any], stand_in: int = 0) -> dict[str, Any]:
        """A subclass may have a style of its own, which one of the stock styles then stands in for."""
        choices = self._scheduler.formula.choices if self._users_own() else {}
        own = (name for name in choices if isinstance(settings.get(name), str) and settings[name] not in choices[name])
        return {**settings, **dict.fromkeys(own, _STAND_INS[stand_in])}

    def _warn_of_dropping(self, carried: Carried) -> None:
        warn(f"{type(self).__name__} drops the curve of {carried.state.scheduler} and follows its own settings.")

    def _warn_of_change(self, state: Mapping[str, Any], saved: Parsed, restored: list[float]) -> None:
        if change := self._change(state, saved, restored):
            lost = " A distributed load leaves a carried curve out." if self._filled_with is not None else ""
            warn(f"{type(self).__name__}: {change}{lost}")

    def _note_if_filled(self, state: Mapping[str, Any], saved: Parsed, restored: list[float]) -> None:
        metadata, counter = self._handed_out or (self, 0)
        is_filled = getattr(state, "_metadata", None) is metadata and saved.counter != counter and not self._carried
        self._filled_with = (saved.rates or restored) if is_filled else None

        def compare(optimizer: Any) -> None:
            if self._filled_with == [] and self._counter() == saved.counter:
                self._filled_with = [plain(group["lr"]) for group in optimizer.param_groups]
                self._warn_of_change({}, saved, self._filled_with)

        # Only the optimizer's rates can show a lost curve, and it may be loaded second.
        if self._filled_with == [] and hasattr(self.optimizer, "register_load_state_dict_post_hook"):
            self.optimizer.register_load_state_dict_post_hook(compare)

    def _restored_rates(self) -> list[float]:
        """The groups' rates if they are not this scheduler's doing, as after the optimizer was loaded."""
        if self._users_own():
            return []
        held = [plain(group.get("lr")) for group in self._param_groups()]
        self._move_to(self._counter())
        return held if held != [plain(group["lr"]) for group in self._param_groups()] and None not in held else []

    def _for_these_groups(self, carried: Carried) -> Carried:
        from dataclasses import replace

        from lrshim.schedule.regroup import fitted

        groups = self._param_groups()
        if len(groups) in (0, len(carried.state.groups)):
            return carried
        return replace(carried, state=fitted(carried.state, groups))

    def _change(self, state: Mapping[str, Any], saved: Parsed, restored: list[float]) -> str:
        """What the saved state shows of a curve other than the one that is now followed."""
        from lrshim.reading.changes import carried_change, curve_change
        from lrshim.schedule.clock import Clock

        if self._carried:
            return carried_change(self._carried.at(saved.counter), saved.rates, restored)
        if self._users_own():
            return ""
        settings = {**self._scheduler.formula.defaults, **self._settings()}
        groups = self._group_options() or [{}]
        now = Setup(self._scheduler, settings, groups, Clock(self._scheduler.formula.unit), saved.counter)
        return curve_change(now.state(), state, saved.rates, restored)

    @contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        parts = [self, *self._parts()]
        attributes = [dict(part.__dict__) for part in parts]
        groups = optimizer_groups.snapshot(self._param_groups())
        try:
            yield
        except BaseException:
            for part, before in zip(parts, attributes, strict=True):
                part.__dict__.clear()
                part.__dict__.update(before)
            optimizer_groups.restore(groups)
            raise

    def _parts(self) -> list[Any]:
        """Other objects that a load changes."""
        return []

    # Carrying

    def _resume(self, source: State, ticks: int | None, ticks_are_told: bool) -> State:
        """`ticks` is how often a wrapper is known to step it an update."""
        from dataclasses import replace

        from lrshim._adapter.resuming import where_it_stands

        source = source if ticks_are_told or not ticks else replace(source, processes=ticks)
        with self._all_or_nothing():
            further = where_it_stands(self, source)
            if not (further and self._carries(further, ticks_are_told)):
                self._carry(further or source, self._counter() if further else None, ticks_are_told)
        return further or source

    def _carries(self, state: State, ticks_are_told: bool) -> bool:
        """Whether it is on that very course already. A wrapper's rates are then left alone."""
        from lrshim.schedule.regroup import regrouped

        held = self._carried and self._carried.state
        if not held or (ticks_are_told and held.processes != state.processes):
            return False
        rates = [[group.rate for group in regrouped(one, len(held.groups)).groups] for one in (held, state)]
        return rates[0] == rates[1] and (held.clock, held.batch_size) == (state.clock, state.batch_size)

    def _carry(self, state: State, counter: float | None = None, ticks_are_told: bool = False) -> None:
        """Go on from the state, with the counter at a given reading or else where the whole run would have put it."""
        from dataclasses import replace

        from lrshim.export.target_counter import carry

        carried = carry(state, self._scheduler, self._param_groups())
        if counter is not None:
            carried = replace(carried, origin=counter)
        if self._scheduler.formula.stepped_per_process and not ticks_are_told:
            carried = replace(carried, state=replace(carried.state, processes=None))
        own_peaks = {repr(options) for options in self._group_options()}
        with self._all_or_nothing():
            self._install(carried, carried.origin)
        if len(state.groups) == 1 < len(own_peaks):
            warn(f"The source has one curve, so every group of this {type(self).__name__} now has the same rate.")

    def _install(self, carried: Carried, counter: float) -> None:
        self._carried, self._followed, self._filled_with = carried, False, None
        self.__dict__.pop("_cache", None)
        self._move_to(counter)
        if not (self._followed and metadata.KEY in self.state_dict()):
            raise LrshimError(
                f"{type(self).__name__} replaces `step` or `state_dict` without calling the base class, so it "
                f"would drop a carried curve. Resume with one of the classes in lrshim.{self._scheduler.framework}."
            )

    def _release(self) -> None:
        with self._all_or_nothing():
            self._carried = self._filled_with = None
            self.__dict__.pop("_cache", None)
            self._move_to(self._counter())

    def _carried_rates(self, counter: float) -> list[float]:
        assert self._carried
        tick, groups = self._carried.tick(counter), self._carried.state.groups
        state = self._carried.state
        # A loop steps once more after its last update, and that rate is never used.
        if state.known_until is not None and state.update_at(tick) > state.update_at(state.known_until) + 1:
            raise state.past_its_end(round(state.update_at(tick)))
        wanted = len(self._param_groups()) or len(groups)
        if wanted != len(groups):
            self.__dict__["_carried"] = self._for_these_groups(self._carried)
            return self._carried_rates(counter)
        return [group.rate.at(tick) for group in groups]

    def _follow(self, counter: float) -> list[float]:
        """Put every group on the carried curve."""
        rates, targets = self._carried_rates(counter), self._param_groups()
        assert self._carried
        self.__dict__["_followed"] = True
        set_rates(targets, rates)
        state = self._carried.state
        if self._sets_weight_decay or state.moves_weight_decay:
            tick = self._carried.tick(counter)
            for target, group in zip(targets, state.groups, strict=False):
                if group.weight_decay:
                    share = target.get("wd_mult", group.options.get("wd_mult", 1.0))
                    put(target, "weight_decay", group.weight_decay.at(tick) * share)
        for target, group in zip(targets, state.groups, strict=False) if state.moves_momentum else ():
            if group.momentum:
                optimizer_groups.set_momentum(target, group.momentum.at(self._carried.tick(counter)))
        return rates
