"""OLMo-core's schedulers, which count steps or tokens and save no state."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from lrshim.errors import OwnCodeError, SettingsError, require
from lrshim.schedule import phases
from lrshim.schedule.curve import Curve, Phase
from lrshim.schedule.values import is_number
from lrshim.scheduler import Formula, LiveObject, SavedState, Scheduler, Settings


def _length_of(settings: Settings, name: str) -> Any:
    """Return the length of the "warmup" or the "decay", which is given as a number or as a fraction of `t_max`."""
    require(settings[name] is not None or settings[f"{name}_fraction"] is not None, f"Give {name} or {name}_fraction")
    return round(settings["t_max"] * settings[f"{name}_fraction"]) if settings[name] is None else settings[name]


def _with_warmup(settings: Settings, *later: Phase, top: float | None = None) -> Curve:
    end = _length_of(settings, "warmup")
    return Curve.of(
        phases.line(0, settings["warmup_min_lr"], end, settings["initial_lr"] if top is None else top).before(end),
        *later,
    )


def _decay_to_alpha(fall: Callable[..., Phase], settings: Settings) -> Curve:
    """Return a warm-up, then a decay of the shape `fall` to the fraction `alpha_f` of the peak, which is then held."""
    min_lr = settings["initial_lr"] * settings["alpha_f"]
    return _with_warmup(
        settings,
        fall(_length_of(settings, "warmup"), settings["initial_lr"], settings["t_max"], min_lr).before(
            settings["t_max"]
        ),
        phases.constant(min_lr),
    )


def _half_cosine(settings: Settings) -> Curve:
    start, end, min_lr = _length_of(settings, "warmup"), settings["t_max"], settings["initial_lr"] * settings["alpha_f"]
    fall = phases.cosine(2 * start - end, settings["initial_lr"], end, min_lr).before(end)
    return _with_warmup(settings, fall, phases.constant(min_lr), top=(settings["initial_lr"] + min_lr) / 2)


def _inverse_root(settings: Settings) -> Curve:
    min_lr = settings["initial_lr"] * settings["alpha_f"]
    return _with_warmup(
        settings,
        replace(phases.inverse_sqrt(_length_of(settings, "warmup"), settings["initial_lr"] - min_lr), offset=min_lr),
    )


def _with_linear_decay(curve: Curve, settings: Settings, top: float | None = None) -> Curve:
    """Return `curve` with its last `decay` steps replaced by a line to `decay_min_lr`.

    The line starts from the curve's own value. If `top` is given, it starts from `top` and yields to the warm-up.
    """
    start = settings["t_max"] - _length_of(settings, "decay")
    fall = phases.line(start, curve.at(start) if top is None else top, settings["t_max"], settings["decay_min_lr"])
    return curve.then(start if top is None else max(start, _length_of(settings, "warmup") + 0.5), Curve.of(fall))


def _constant_with_warmup(settings: Settings) -> Curve:
    return _with_warmup(settings, phases.constant(settings["initial_lr"]))


def _power(settings: Settings) -> Curve:
    return _with_linear_decay(
        _with_warmup(
            settings, Phase(0.0, settings["initial_lr"], "power", settings["b"], 0, _length_of(settings, "warmup"))
        ),
        settings,
    )


def _exponential(settings: Settings) -> Curve:
    start, peak, end = settings["lr_min"], settings["initial_lr"], settings["t_max"]
    return Curve.of(phases.exponential(0, start, peak / start, end).before(end), phases.constant(peak))


def _periods(settings: Settings) -> Curve:
    """WSD-S: one warm-up, and in each period a plateau and a linear decay that includes the period's last step."""
    lengths, min_lr = _amounts(settings, "period_lengths"), settings["decay_min_lr"]
    factors = _amounts(settings, "period_lr_multipliers") or [1.0] * len(lengths)
    require(lengths and len(factors) == len(lengths), "Give period_lengths, and as many period_lr_multipliers or none")
    later, end = [], 0
    for length, factor in zip(lengths, factors, strict=True):
        peak, end = settings["initial_lr"] * factor, end + length
        start = end - _length_of({**settings, "t_max": length}, "decay")
        later += [phases.constant(peak).before(start), phases.line(start, peak, end, min_lr).through(end)]
    top = settings["initial_lr"] * factors[0]
    return _with_warmup({**settings, "t_max": lengths[0]}, *later, phases.constant(min_lr), top=top)


def _amounts(settings: Settings, name: str) -> list[Any]:
    values = [] if settings[name] is None else settings[name]
    is_valid = isinstance(values, (list, tuple)) and all(is_number(value) and value >= 0 for value in values)
    require(is_valid, f"{name} is {values!r:.60}. Give a list of numbers of 0 or more")
    return list(values)


def _configs(settings: Settings, name: str) -> list[Settings]:
    values = settings[name]
    is_valid = isinstance(values, (list, tuple)) and values and all(isinstance(own, Mapping) for own in values)
    require(is_valid, f"{name} is {values!r:.60}. Give a list of configs")
    return list(values)


def _amount_in(stage: Settings, name: str) -> Any:
    value: Any = stage.get(name)
    require(is_number(value) and value >= 0, f"A stage's {name} is {value!r:.60}. Give a number of 0 or more")
    return value


def _stage(stage: Settings, start: float, lr_before: float, initial_lr: float) -> tuple[Phase, float]:
    """Return a stage of a ComposableScheduler, or an override decay, and the learning rate that it ends at."""

    def lr(name: str) -> Any:
        is_stated = stage.get(name) is not None
        return _amount_in(stage, name) if is_stated else initial_lr * _amount_in(stage, f"{name}_fraction")

    shape = stage.get("shape") or "linear"
    require(shape in ("linear", "cosine"), f"A stage's shape is {shape!r:.60}. Give linear or cosine")
    has_a_start = any(stage.get(name) is not None for name in ("start_lr", "start_lr_fraction"))
    end, end_lr = start + _amount_in(stage, "duration"), lr("end_lr")
    between = phases.line if shape == "linear" else phases.cosine
    return between(start, lr("start_lr") if has_a_start else lr_before, end, end_lr).before(end), end_lr


def _with_override(curve: Curve, settings: Settings) -> Curve:
    override = settings["override_decay"]
    if override is None:
        return curve
    require(isinstance(override, Mapping), f"override_decay is {override!r:.60}. Give a config")
    start = _amount_in(override, "start")
    decay, end_lr = _stage(override, start, curve.at(start), settings["initial_lr"])
    return curve.then(start, Curve.of(decay, phases.constant(end_lr)))


def _composed(settings: Settings) -> Curve:
    stages: list[Phase] = []
    lr = settings["initial_lr"]
    for stage in _configs(settings, "stages"):
        phase, lr = _stage(stage, stages[-1].until if stages else 0, lr, settings["initial_lr"])
        stages.append(phase)
    return _with_override(Curve.of(*stages, phases.constant(lr)), settings)


def _sequence(settings: Settings) -> Curve:
    """Each scheduler keeps the step at which it ends, and its last learning rate is the next one's `initial_lr`."""
    *configs, last = _configs(settings, "schedulers")
    lengths = _amounts(settings, "schedulers_max")
    require(len(lengths) - len(configs) in (0, 1), "Give schedulers_max a length for each scheduler but the last")
    earlier: list[Phase] = []
    lr, start, total = settings["initial_lr"], 0, settings["t_max"]
    for config, length in zip(configs, lengths, strict=False):
        if start + length >= total:
            last = config
            break
        own, end = _curve_of(config, lr, length).moved(0, start), start + length
        earlier += [s.phase if s.stop <= end else s.phase.through(end) for s in own.stretches(start) if s.start <= end]
        lr, start = own.at(end), end
    return _with_override(Curve.of(*earlier, *_curve_of(last, lr, total - start).moved(0, start).phases), settings)


def _curve_of(config: Settings, initial_lr: float, t_max: float) -> Curve:
    require(config.get("_CLASS_") or config.get("type"), "A scheduler in the sequence has no _CLASS_ or type")
    formula = scheduler_for(config).formula
    stated = {name: config.get(key_of(name, config)) for name in formula.setting_names}
    settings = {**formula.defaults, "t_max": t_max, **{k: v for k, v in stated.items() if v is not None}}
    formula.check_values(settings)
    if missing := [name for name in formula.required if name not in settings]:
        raise SettingsError(f"{formula.name} in the sequence lacks {missing[0]}.", "Correct the config.")
    return formula.shape({**settings, "initial_lr": initial_lr})


def key_of(name: str, config: Settings) -> str:
    """Return a setting's key in a scheduler's config. Some keys once ended in `_steps`."""
    return f"{name}_steps" if config.get(name) is None and config.get(f"{name}_steps") is not None else name


def scheduler_for(config: Settings) -> Scheduler:
    """Return the scheduler that a config names by its class or by its registered name."""
    kind = str(config.get("_CLASS_") or config.get("type") or "olmo_core.ConstantScheduler")
    for found in SCHEDULERS:
        is_named = kind in found.aliases or (kind.startswith("olmo_core.") and kind.endswith(f".{found.class_name}"))
        # With a t_max of its own, a scheduler that ends in a linear decay has two lengths.
        has_two_lengths = config.get("t_max") is not None and "decay" in found.formula.defaults
        if is_named and not has_two_lengths and config.get("lr_field") in (None, "lr"):
            return found
    raise own_code(kind)


def own_code(what: str) -> OwnCodeError:
    cause = f"The config's schedule comes from {what:.200}, which lrshim does not read."
    return OwnCodeError(cause, "Give a CSV table of its learning rates.")


class _Formula(Formula):
    """OLMo-core evaluates optimizer step k at k + 1, or at the tokens seen up to and including that step's batch."""

    group_keys = ("initial_lr",)
    signed_settings = ("b", "tokens_ahead")
    free_form = {  # noqa: RUF012
        **dict.fromkeys(("period_lengths", "period_lr_multipliers", "schedulers_max"), "a list of numbers"),
        **dict.fromkeys(("stages", "schedulers"), "a list of configs"),
        "override_decay": "a config",
    }

    def lr_curve(self, settings: Settings, group: Settings) -> Curve:
        per_step = settings["tokens_per_batch"] or 1
        return super().lr_curve(settings, group).moved(settings["tokens_ahead"] + per_step, 0, 1 / per_step)

    def end(self, settings: Settings) -> float | None:
        end: float = (settings["t_max"] - settings["tokens_ahead"]) / (settings["tokens_per_batch"] or 1)
        return end


def _scheduler(
    class_name: str, alias: str, shape: Callable[[Settings], Curve], *required: str, **defaults: Any
) -> Scheduler:
    defaults |= {"tokens_per_batch": None, "tokens_ahead": 0}
    formula = _Formula(f"olmo_core.{class_name}", shape, required=("t_max", *required), defaults=defaults)
    live = LiveObject(formula, ("olmo_core.",))
    return Scheduler(formula, SavedState(formula), live, aliases=(alias,))


_WARMUP: dict[str, Any] = {"warmup": None, "warmup_fraction": None, "warmup_min_lr": 0.0}
_DECAY: dict[str, Any] = {"decay": None, "decay_fraction": 0.1, "decay_min_lr": 0.0}
SCHEDULERS: tuple[Scheduler, ...] = (
    _scheduler("ConstantScheduler", "constant", lambda settings: Curve.of(phases.constant(settings["initial_lr"]))),
    _scheduler("ConstantWithWarmup", "constant_with_warmup", _constant_with_warmup, **_WARMUP),
    _scheduler("CosWithWarmup", "cos_with_warmup", partial(_decay_to_alpha, phases.cosine), alpha_f=0.1, **_WARMUP),
    _scheduler("LinearWithWarmup", "linear_with_warmup", partial(_decay_to_alpha, phases.line), alpha_f=0.1, **_WARMUP),
    _scheduler("HalfCosWithWarmup", "half_cos_with_warmup", _half_cosine, alpha_f=0.1, **_WARMUP),
    _scheduler("InvSqrtWithWarmup", "inv_sqrt_with_warmup", _inverse_root, alpha_f=0.1, **_WARMUP),
    _scheduler(
        "WSD",
        "wsd",
        lambda settings: _with_linear_decay(_constant_with_warmup(settings), settings, settings["initial_lr"]),
        **_WARMUP,
        **_DECAY,
    ),
    _scheduler("PowerLR", "power_lr", _power, b=-0.51, **_WARMUP, **_DECAY),
    _scheduler(
        "CosWithWarmupAndLinearDecay",
        "cos_with_warmup_and_linear_decay",
        lambda settings: _with_linear_decay(_decay_to_alpha(phases.cosine, settings), settings),
        alpha_f=0.1,
        **_WARMUP,
        **_DECAY,
    ),
    _scheduler("ExponentialScheduler", "exponential", _exponential, lr_min=1e-9),
    _scheduler(
        "WSDS",
        "wsds",
        _periods,
        "period_lengths",
        period_lr_multipliers=None,
        **_WARMUP,
        **{**_DECAY, "decay_fraction": None},
    ),
    _scheduler("ComposableScheduler", "composable", _composed, "stages", override_decay=None),
    _scheduler("SequentialScheduler", "sequential", _sequence, "schedulers", "schedulers_max", override_decay=None),
)
