"""The base class of every adapter: saving, loading and carrying, by the rules in docs/schedulers.md.

An *adapter* is a drop-in replacement for a framework's own (stock) scheduler. It *carries* a curve when it follows
another scheduler's curve exactly, in place of the curve that its own settings give.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, ClassVar

from lrshim._adapter import groups as optimizer_groups
from lrshim._adapter.groups import Group, set_lrs, set_value
from lrshim.errors import FormatError, LrshimError, about, warn
from lrshim.run import metadata
from lrshim.schedule.values import plain
from lrshim.scheduler import Parsed, Scheduler, Setup

if TYPE_CHECKING:
    from lrshim.schedule.carried import Carried
    from lrshim.schedule.curve import Curve
    from lrshim.schedule.state import State

_RELEASE_CALL = "lrshim.release(scheduler)"
#: Two stock styles, either of which can stand in for a style that only a user's subclass knows.
_STAND_IN_STYLES = ("linear", "cosine")
#: Attributes that go into neither a state dict nor a pickle.
TRANSIENT = ("_cache", "_handed_out", "_filled_with", "_plain_groups")


def resolve_scheduler(scheduler: Any) -> Any:
    """Return the Scheduler for a pickled value, which is its name or, in the first release's pickles, itself."""
    if not isinstance(scheduler, str):
        return scheduler
    from lrshim.scheduler import lookup

    return lookup.by_full_name(scheduler)


class Adapter:
    """Gives a drop-in scheduler `state_dict`, `load_state_dict`, pickling and the ability to carry a curve.

    The class has no `__init__`, because users' subclasses do not always call their base class's.
    """

    _scheduler: Scheduler
    #: The attributes that shape the curve.
    _curve_attributes: ClassVar[frozenset[str]] = frozenset()
    #: The methods that a user can replace to change the curve.
    _hooks: ClassVar[tuple[str, ...]] = ()
    #: True if the stock scheduler writes the weight decay on every step.
    _sets_weight_decay: ClassVar[bool] = False

    #: The curves built from the settings. Steps reuse them until one of `_curve_attributes` is assigned.
    _cache: Any = None
    #: The list of groups in which `set_lr` last found no tensor learning rate, and the length of that list.
    _plain_groups: tuple[object, int] = (None, 0)
    #: The other scheduler's curve that the adapter follows in place of its own settings, if any.
    _carried: Carried | None = None
    #: True once a step has applied the carried curve, which a subclass's own `step` might never do.
    _followed = False
    #: The `_metadata` object of the last state dict that `state_dict` returned, and the counter at that time.
    _handed_out: tuple[object, float] | None = None
    #: Not None after a distributed load: torch.distributed.checkpoint fills the state dict that the adapter returned
    #: with another position, and passes that same dict back. This holds the learning rates that came with the load.
    _filled_with: list[float] | None = None

    optimizer: Any

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._curve_attributes:
            if self._carried and plain(value) != plain(getattr(self, name, None)):
                raise LrshimError(
                    f"{type(self).__name__} is carrying another scheduler's curve, so setting {name} would do nothing.",
                    f"To follow its own settings again, call {_RELEASE_CALL} first.",
                )
            self.__dict__.pop("_cache", None)
        object.__setattr__(self, name, value)

    def __getstate__(self) -> dict[str, Any]:
        """Return the attributes as plain values, so that a pickle names no lrshim class but the adapter's own."""
        state = {name: value for name, value in self.__dict__.items() if name not in TRANSIENT}
        if "_scheduler" in state:
            state["_scheduler"] = self._scheduler.name
        if self._carried:
            state["_carried"] = self._carried.to_json()
        return state

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        self.__dict__.update({name: value for name, value in state.items() if name not in TRANSIENT})
        if "_scheduler" in state:
            self.__dict__["_scheduler"] = resolve_scheduler(state["_scheduler"])
        if isinstance(state.get("_carried"), str):
            self.__dict__["_carried"] = metadata.carried_in({metadata.KEY: state["_carried"]})

    # What the adapters of each framework supply

    def _counter(self) -> float:
        """Return the scheduler's position, in the unit that it counts: steps, samples or epochs."""
        raise NotImplementedError

    def _move_to(self, counter: float) -> None:
        """Set the counter, and write the learning rate at that position into every parameter group."""
        raise NotImplementedError

    def _native_state(self) -> dict[str, Any]:
        """Return the state dict that the stock scheduler would save, with nothing of lrshim's in it."""
        raise NotImplementedError

    def _load_attributes(self, state: Mapping[str, Any], saved: Parsed) -> None:
        """Copy from a state dict of the adapter's own format whatever the stock loader would, except the position."""

    def _settings(self) -> dict[str, Any]:
        return plain(self._scheduler.live.read_settings(self) or {})  # type: ignore[no-any-return]

    def _build_curve(self) -> Curve:
        """Build the curve from the adapter's own settings, store it in `_cache`, and return it."""
        curve = self._cache = self._scheduler.formula.shape(self._settings())
        return curve

    def _group_options(self) -> list[dict[str, Any]]:
        """Return, for each parameter group, the values that its curve depends on, such as `initial_lr`."""
        return plain(self._scheduler.live.read_groups(self))  # type: ignore[no-any-return]

    def _accepts_state(self, state: Mapping[str, Any]) -> bool:
        """Return True if the stock scheduler's `load_state_dict` is meant for a state dict with these keys."""
        return self._scheduler.saved.matches(state)

    def _keeps_own_curve(self) -> bool:
        """Return True if the user has asked for the constructor's settings to override any saved curve."""
        return False

    def _param_groups(self) -> list[Group]:
        return self.optimizer.param_groups  # type: ignore[no-any-return]

    # Saving

    def _custom_code_name(self) -> str | None:
        """Return the name of the user's subclass or replaced method that decides the curve, or else None."""
        kind = type(self)
        if not kind.__module__.startswith("lrshim."):
            return f"{kind.__module__}.{kind.__qualname__}"
        return next((f"a replaced {kind.__name__}.{hook}" for hook in self._hooks if hook in self.__dict__), None)

    def _add_metadata(self, native: Mapping[str, Any]) -> dict[str, Any]:
        """Return the stock state dict with lrshim's metadata, and with the carried curve if there is one."""
        if custom := self._custom_code_name():
            return metadata.with_metadata(native, metadata.Metadata(custom=custom), self._carried)
        known = metadata.Metadata(self._scheduler.name, settings=self._settings(), groups=self._group_options())
        return metadata.with_metadata(native, known, self._carried)

    def state_dict(self) -> dict[str, Any]:
        """Return a state dict with the stock scheduler's keys.

        The settings that those keys lack travel in its `_metadata` attribute, and a carried curve under the extra key
        `lrshim`.
        """
        state = self._add_metadata(self._native_state())
        self.__dict__["_handed_out"] = (state._metadata, self._counter())  # type: ignore[attr-defined]
        return state

    # Loading

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load a state dict of this scheduler's own format as the stock class would, or carry any other's curve."""
        with about(f"{type(self).__name__}.load_state_dict"):
            if not isinstance(state_dict, Mapping):
                raise FormatError(f"The argument is a {type(state_dict).__name__}.", "Pass a scheduler's state_dict().")
            if not self._is_own_format(state_dict):
                from lrshim.reading import sources
                from lrshim.run.overrides import NO_OVERRIDES

                self._carry(sources.read_to_carry(state_dict, NO_OVERRIDES))
                return
            with self._all_or_nothing():
                self._load_own_format(state_dict)

    def _is_own_format(self, state: Mapping[str, Any]) -> bool:
        """Return True if a state dict has this scheduler's keys, and its counter is in this scheduler's unit."""
        if not self._accepts_state(state):
            return False
        carried = metadata.carried_in(state)
        maker = carried.carrier if carried else metadata.metadata_of(state).scheduler or self._scheduler.name
        if maker == self._scheduler.name:
            return True
        from lrshim.scheduler import lookup

        # The same keys can count samples in one framework and optimizer steps in another.
        return lookup.named(maker)[0].formula.unit == self._scheduler.formula.unit

    def _load_own_format(self, state: Mapping[str, Any]) -> None:
        saved, carried = self._scheduler.saved.parse(metadata.plain_state(state)), metadata.carried_in(state)
        self._scheduler.formula.check_values(self._replace_custom_styles(saved.settings))
        if self._keeps_own_curve():
            dropped = carried
        elif carried:
            dropped = None
        else:
            dropped = self._carried
        restored = self._restored_lrs()
        self._carried = None
        self._load_attributes(state, saved)
        self.__dict__.pop("_cache", None)
        if carried and not dropped:
            self._install(self._fit_to_groups(carried), saved.counter)
        else:
            self._continue_from(saved)
        self._record_distributed_load(state, saved, restored)
        if dropped:
            self._warn_of_dropping(dropped)
        else:
            self._warn_of_change(state, saved, restored)

    def _continue_from(self, saved: Parsed) -> None:
        """Move to the position in a state dict of the adapter's own format."""
        self._move_to(saved.counter)

    def _replace_custom_styles(self, settings: Mapping[str, Any], stand_in: int = 0) -> dict[str, Any]:
        """Return the settings with a stock style in place of each style that only the user's subclass knows.

        `stand_in` is the index of that stock style in `_STAND_IN_STYLES`.
        """
        choices = self._scheduler.formula.choices if self._custom_code_name() else {}
        own = (name for name in choices if isinstance(settings.get(name), str) and settings[name] not in choices[name])
        return {**settings, **dict.fromkeys(own, _STAND_IN_STYLES[stand_in])}

    def _warn_of_dropping(self, carried: Carried) -> None:
        warn(f"{type(self).__name__} drops the curve of {carried.state.scheduler} and follows its own settings.")

    def _warn_of_change(self, state: Mapping[str, Any], saved: Parsed, restored: list[float]) -> None:
        if change := self._describe_curve_change(state, saved, restored):
            lost = " A distributed load leaves a carried curve out." if self._filled_with is not None else ""
            warn(f"{type(self).__name__}: {change}{lost}")

    def _record_distributed_load(self, state: Mapping[str, Any], saved: Parsed, restored: list[float]) -> None:
        """Set `_filled_with` if `state` is the adapter's own last state dict, filled in with another position."""
        metadata, counter = self._handed_out or (self, 0)
        is_filled = getattr(state, "_metadata", None) is metadata and saved.counter != counter and not self._carried
        self._filled_with = (saved.rates or restored) if is_filled else None

        def compare(optimizer: Any) -> None:
            if self._filled_with == [] and self._counter() == saved.counter:
                self._filled_with = [plain(group["lr"]) for group in optimizer.param_groups]
                self._warn_of_change({}, saved, self._filled_with)

        # Only the optimizer's learning rates can show a lost curve, and the optimizer may be loaded second.
        if self._filled_with == [] and hasattr(self.optimizer, "register_load_state_dict_post_hook"):
            self.optimizer.register_load_state_dict_post_hook(compare)

    def _restored_lrs(self) -> list[float]:
        """Return the groups' learning rates if this scheduler did not set them, as after the optimizer was loaded.

        Otherwise return []. To find out, this writes the scheduler's own learning rates into the groups.
        """
        if self._custom_code_name():
            return []
        held = [plain(group.get("lr")) for group in self._param_groups()]
        self._move_to(self._counter())
        return held if held != [plain(group["lr"]) for group in self._param_groups()] and None not in held else []

    def _fit_to_groups(self, carried: Carried) -> Carried:
        """Return the carried curve with one group for each of the optimizer's parameter groups."""
        from dataclasses import replace

        from lrshim.schedule.regroup import fitted

        groups = self._param_groups()
        if len(groups) in (0, len(carried.state.groups)):
            return carried
        return replace(carried, state=fitted(carried.state, groups))

    def _describe_curve_change(self, state: Mapping[str, Any], saved: Parsed, restored: list[float]) -> str:
        """Return a warning if the state dict was saved on another curve than the adapter now follows, or else ""."""
        from lrshim.reading.changes import carried_change, curve_change
        from lrshim.schedule.clock import Clock

        if self._carried:
            return carried_change(self._carried.at(saved.counter), saved.rates, restored)
        if self._custom_code_name():
            return ""
        settings = {**self._scheduler.formula.defaults, **self._settings()}
        groups = self._group_options() or [{}]
        now = Setup(self._scheduler, settings, groups, Clock(self._scheduler.formula.unit), saved.counter)
        return curve_change(now.state(), state, saved.rates, restored)

    @contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        """Restore the adapter's attributes and the optimizer's groups if the `with` block raises."""
        parts = [self, *self._nested_schedulers()]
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

    def _nested_schedulers(self) -> list[Any]:
        """Return the scheduler objects inside this one, whose attributes a load also changes."""
        return []

    # Carrying

    def _resume(self, source: State, wrapper_steps: int | None, steps_are_given: bool) -> State:
        """Carry the source's curve, for `lrshim.resume`. Return the source at the position that the run resumes from.

        `wrapper_steps` is how many times a wrapper is known to step this scheduler in each optimizer step.
        `steps_are_given` is True if the user has stated that number with `to_processes`.
        """
        from dataclasses import replace

        from lrshim._adapter.resuming import advance_to_adapter

        source = source if steps_are_given or not wrapper_steps else replace(source, processes=wrapper_steps)
        with self._all_or_nothing():
            further = advance_to_adapter(self, source)
            if not (further and self._already_carries(further, steps_are_given)):
                self._carry(further or source, self._counter() if further else None, steps_are_given)
        return further or source

    def _already_carries(self, state: State, steps_are_given: bool) -> bool:
        """Return True if the adapter already carries this curve, on the same clock.

        The caller then leaves the groups alone, which keeps any learning rates that a wrapper has set.
        """
        from lrshim.schedule.regroup import regroup_schedule

        held = self._carried and self._carried.state
        if not held or (steps_are_given and held.processes != state.processes):
            return False
        ours, theirs = (
            [group.rate for group in regroup_schedule(one, len(held.groups)).groups] for one in (held, state)
        )
        return ours == theirs and (held.clock, held.batch_size) == (state.clock, state.batch_size)

    def _carry(self, state: State, counter: float | None = None, steps_are_given: bool = False) -> None:
        """Start following `state`'s curve.

        The counter is set to `counter` or, if that is None, to the value it would have if this scheduler had run from
        the start.
        """
        from dataclasses import replace

        from lrshim.export.target_counter import carry

        carried = carry(state, self._scheduler, self._param_groups())
        if counter is not None:
            carried = replace(carried, origin=counter)
        if self._scheduler.formula.stepped_per_process and not steps_are_given:
            carried = replace(carried, state=replace(carried.state, processes=None))
        own_peaks = {repr(options) for options in self._group_options()}
        with self._all_or_nothing():
            self._install(carried, carried.origin)
        if len(state.groups) == 1 < len(own_peaks):
            warn(
                f"The source has one curve, so every group of this {type(self).__name__} now has the same "
                "learning rate."
            )

    def _install(self, carried: Carried, counter: float) -> None:
        """Store the carried curve and move to `counter`. Raise if a subclass's overrides would drop the curve."""
        self._carried, self._followed, self._filled_with = carried, False, None
        self.__dict__.pop("_cache", None)
        self._move_to(counter)
        if not (self._followed and metadata.KEY in self.state_dict()):
            raise LrshimError(
                f"{type(self).__name__} replaces `step` or `state_dict` without calling the base class, so it would "
                "drop a carried curve.",
                f"Resume with one of the classes in lrshim.{self._scheduler.framework}.",
            )

    def _release(self) -> None:
        """Stop carrying a curve and follow the adapter's own settings again, for `lrshim.release`."""
        with self._all_or_nothing():
            self._carried = self._filled_with = None
            self.__dict__.pop("_cache", None)
            self._move_to(self._counter())

    def _carried_lrs(self, counter: float) -> list[float]:
        """Return each group's learning rate on the carried curve, at this value of the adapter's counter."""
        assert self._carried
        tick, groups = self._carried.tick(counter), self._carried.state.groups
        state = self._carried.state
        # A loop steps the scheduler once more after its last optimizer step, and that learning rate is never used.
        if state.known_until is not None and state.step_at(tick) > state.step_at(state.known_until) + 1:
            raise state.past_its_end(round(state.step_at(tick)))
        wanted = len(self._param_groups()) or len(groups)
        if wanted != len(groups):
            self.__dict__["_carried"] = self._fit_to_groups(self._carried)
            return self._carried_lrs(counter)
        return [group.rate.at(tick) for group in groups]

    def _apply_carried_curve(self, counter: float) -> list[float]:
        """Write the carried learning rate, weight decay and momentum into every group. Return the learning rates."""
        lrs, targets = self._carried_lrs(counter), self._param_groups()
        assert self._carried
        self.__dict__["_followed"] = True
        set_lrs(targets, lrs)
        state = self._carried.state
        if self._sets_weight_decay or state.moves_weight_decay:
            tick = self._carried.tick(counter)
            for target, group in zip(targets, state.groups, strict=False):
                if group.weight_decay:
                    share = target.get("wd_mult", group.options.get("wd_mult", 1.0))
                    set_value(target, "weight_decay", group.weight_decay.at(tick) * share)
        if state.moves_momentum:
            for target, group in zip(targets, state.groups, strict=False):
                if group.momentum:
                    optimizer_groups.set_momentum(target, group.momentum.at(self._carried.tick(counter)))
        return lrs
