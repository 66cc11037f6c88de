"""The base classes of the adapters for Megatron's schedulers and for their copies in other frameworks."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple, cast

from lrshim._adapter.base import Adapter
from lrshim._adapter.groups import set_lr
from lrshim.errors import require, warn
from lrshim.frameworks.megatron.annealing import MegatronState
from lrshim.schedule.curve import Curve
from lrshim.schedule.values import EXACT
from lrshim.scheduler import Parsed, Settings


class _StyleIndependentCurve(NamedTuple):
    """Stands in for the curve of a subclass that has a decay style of its own.

    It holds the curves of two stock styles, and has a value only where the two agree, as in the warm-up.
    """

    one: Curve
    other: Curve
    subclass: str

    def at(self, counter: float) -> float:
        value = self.one.at(counter)
        problem = (
            f"{self.subclass} has a style of its own, and leaves its value at {counter} to the base class. "
            "Compute that value in the subclass"
        )
        require(abs(value - self.other.at(counter)) <= EXACT * self.one.peak, problem)
        return value


class PolicyAdapter(Adapter):
    """An adapter whose state dict holds its settings.

    Two policy flags say whether a load keeps the constructor's settings or takes the checkpoint's.
    """

    _hooks: ClassVar[tuple[str, ...]] = ("get_lr", "step")
    #: The names of the two attributes that hold the use-checkpoint flag and the override flag.
    _policy_flags: ClassVar[tuple[str, str]] = ("use_checkpoint_lr_scheduler", "override_lr_scheduler")
    #: The attribute that holds a setting, for each setting whose attribute has another name.
    _attribute_names: ClassVar[Mapping[str, str]] = {}

    num_steps: Any

    def _start(self, optimizer: Any, use_checkpoint: Any, override: Any, **settings: Any) -> None:
        require(
            not (use_checkpoint and override),
            "{} and {} exclude each other; set one to False".format(*self._policy_flags),
        )
        self.optimizer = optimizer
        for name, value in (*settings.items(), *zip(self._policy_flags, (use_checkpoint, override), strict=True)):
            setattr(self, self._attribute_names.get(name, name), value)
        self._scheduler.formula.check_constraints({**self._scheduler.formula.defaults, **self._settings()})

    def _build_curve(self) -> Curve:
        curve = self._cache = self._build_with_styles(self._scheduler.formula.shape, self._settings())
        return curve

    def _build_with_styles(self, shape: Callable[[Settings], Curve], settings: Settings) -> Curve:
        """Return `shape(settings)` or, for a style that only a subclass knows, a `_StyleIndependentCurve`."""
        one, other = (self._replace_custom_styles(settings, stand_in) for stand_in in (0, 1))
        return (
            shape(one)
            if one == other
            else cast("Curve", _StyleIndependentCurve(shape(one), shape(other), type(self).__name__))
        )

    def _keeps_own_curve(self) -> bool:
        return bool(getattr(self, self._policy_flags[1]))

    def _check_and_set(self, cls_value: Any, sd_value: Any, name: str) -> Any:
        """Return the constructor's value or the checkpoint's, by the policy flags. With neither, they must match."""
        if self._keeps_own_curve():
            return cls_value
        problem = "{} is {} here and {} in the checkpoint, which do not match. Set {} or {} to choose"
        require(
            getattr(self, self._policy_flags[0]) or cls_value == sd_value,
            problem.format(name, cls_value, sd_value, *self._policy_flags),
        )
        return sd_value

    def _accepts_state(self, state: Mapping[str, Any]) -> bool:
        # The stock class reads the older generations' keys, but would misread the state of a token-counting fork.
        styled = "decay_style" in state or self._scheduler.saved.matches(state)
        return styled and not (
            state.get("lr_decay_tokens") or state.get("warmup_tokens") or state.get("lr_warmup_tokens")
        )

    def _load_attributes(self, state: Mapping[str, Any], saved: Parsed) -> None:
        for name, value in saved.settings.items():
            attribute = self._attribute_names.get(name, name)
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
        """Load a state dict and set the position, which the stock class adds to. Carry any other format's curve."""
        super().load_state_dict(sd)


class SecondAnnealing(PolicyAdapter):
    """The base of Megatron's second AnnealingLR and of ColossalAI's copy, which differ only in `step`'s argument."""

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
        """Return the learning rate at the current position."""
        if self._carried:
            return self._carried_lrs(self.num_steps)[0]
        return (self._cache or self._build_curve()).at(self.num_steps)

    def _advance(self, increment: float) -> None:
        counter = self.__dict__["num_steps"] = self.num_steps + increment
        if self._carried:
            self._apply_carried_curve(counter)
        else:
            set_lr(self, self.get_lr())
