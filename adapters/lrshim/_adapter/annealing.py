"""The base of Megatron's family of schedulers, which save their settings and have two policy flags."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple, cast

from lrshim._adapter.base import Adapter
from lrshim._adapter.groups import set_rate
from lrshim.errors import require, warn
from lrshim.frameworks.megatron.annealing import MegatronState
from lrshim.schedule.curve import Curve
from lrshim.schedule.values import EXACT
from lrshim.scheduler import Parsed, Settings


class _WhereAlike(NamedTuple):
    one: Curve
    other: Curve
    subclass: str

    def at(self, tick: float) -> float:
        value = self.one.at(tick)
        problem = f"{self.subclass} has a style of its own, and leaves its value at {tick} to the base class. Give it"
        require(abs(value - self.other.at(tick)) <= EXACT * self.one.peak, problem)
        return value


class PolicyAdapter(Adapter):
    _hooks: ClassVar[tuple[str, ...]] = ("get_lr", "step")
    #: The attributes that hold the use-checkpoint flag and the override flag.
    _flags: ClassVar[tuple[str, str]] = ("use_checkpoint_lr_scheduler", "override_lr_scheduler")
    _renamed: ClassVar[Mapping[str, str]] = {}

    num_steps: Any

    def _start(self, optimizer: Any, use_checkpoint: Any, override: Any, **settings: Any) -> None:
        require(
            not (use_checkpoint and override),
            "{} and {} exclude each other; set one to False".format(*self._flags),
        )
        self.optimizer = optimizer
        for name, value in (*settings.items(), *zip(self._flags, (use_checkpoint, override), strict=True)):
            setattr(self, self._renamed.get(name, name), value)
        self._scheduler.formula.check_constraints({**self._scheduler.formula.defaults, **self._settings()})

    def _own_curve(self) -> Curve:
        curve = self._cache = self._shaped(self._scheduler.formula.shape, self._settings())
        return curve

    def _shaped(self, shape: Callable[[Settings], Curve], settings: Settings) -> Curve:
        """With a subclass's own style, the base class has values only where the style makes no difference."""
        one, other = (self._in_known_styles(settings, stand_in) for stand_in in (0, 1))
        return shape(one) if one == other else cast("Curve", _WhereAlike(shape(one), shape(other), type(self).__name__))

    def _keeps_own_curve(self) -> bool:
        return bool(getattr(self, self._flags[1]))

    def _check_and_set(self, cls_value: Any, sd_value: Any, name: str) -> Any:
        """Choose between the constructor's value and the checkpoint's, by the policy flags."""
        if self._keeps_own_curve():
            return cls_value
        problem = "{} is {} here and {} in the checkpoint, which do not match. Set {} or {} to choose"
        require(
            getattr(self, self._flags[0]) or cls_value == sd_value,
            problem.format(name, cls_value, sd_value, *self._flags),
        )
        return sd_value

    def _reads(self, state: Mapping[str, Any]) -> bool:
        # The original reads the older generations' keys, but would mistake a token-counting fork's.
        styled = "decay_style" in state or self._scheduler.saved.matches(state)
        return styled and not (
            state.get("lr_decay_tokens") or state.get("warmup_tokens") or state.get("lr_warmup_tokens")
        )

    def _take(self, state: Mapping[str, Any], saved: Parsed) -> None:
        for name, value in saved.settings.items():
            attribute = self._renamed.get(name, name)
            setattr(self, attribute, self._check_and_set(getattr(self, attribute), value, name))
        if "num_iters" in state and self._scheduler.formula.unit == "sample":
            warn(
                "This state counts iterations, and is read as samples, as the original reads it. To convert it, "
                "call lrshim.resume(scheduler, state, scheduler=..., batch_size=...)."
            )

    def _counter(self) -> float:
        return self.num_steps  # type: ignore[no-any-return]

    def _move_to(self, counter: float) -> None:
        self.num_steps = counter
        self.step(0)  # type: ignore[attr-defined]

    def _native_state(self) -> dict[str, Any]:
        return cast("MegatronState", self._scheduler.saved).build(self._settings(), self._counter())

    def load_state_dict(self, sd: Mapping[str, Any]) -> None:
        """Set the position, where the original adds to it. A state of another format is carried."""
        super().load_state_dict(sd)


class SecondAnnealing(PolicyAdapter):
    """Megatron's second AnnealingLR and ColossalAI's copy, which differ in what `step` is given."""

    _curve_attributes = frozenset(("max_lr", "min_lr", "warmup_steps", "decay_steps", "decay_style"))

    def __init__(
        self,
        optimizer: Any,
        max_lr: float,
        min_lr: float,
        warmup_steps: float,
        decay_steps: float,
        decay_style: str,
        use_checkpoint_lr_scheduler: bool = True,
        override_lr_scheduler: bool = False,
    ) -> None:
        lengths = {"warmup_steps": warmup_steps, "decay_steps": decay_steps}
        flags = (use_checkpoint_lr_scheduler, override_lr_scheduler)
        self._start(optimizer, *flags, max_lr=float(max_lr), min_lr=min_lr, decay_style=decay_style, **lengths)
        self._move_to(0)

    def get_lr(self) -> float:
        """The rate at the current position."""
        if self._carried:
            return self._carried_rates(self.num_steps)[0]
        return (self._cache or self._own_curve()).at(self.num_steps)

    def _advance(self, increment: float) -> None:
        counter = self.__dict__["num_steps"] = self.num_steps + increment
        if self._carried:
            self._follow(counter)
        else:
            set_rate(self, self.get_lr())
