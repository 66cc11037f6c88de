"""Finds which of transformers' schedules, and which settings, produced the learning rates in a Trainer log."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import groupby, product
from typing import Any

import numpy as np

from lrshim.errors import LrshimError, MissingFactError, missing
from lrshim.frameworks.transformers import schedulers as hf
from lrshim.logs.least_squares import jacobian, solve
from lrshim.logs.match import behind, match
from lrshim.logs.points import Log
from lrshim.run.progress import likely_skips
from lrshim.schedule.curve import Curve, Floats
from lrshim.scheduler import Scheduler

_WARMUP, _DECAY = "num_warmup_steps", "num_decay_steps"
_WHOLE_NUMBERS = (_WARMUP, _DECAY, "timescale", "early_lag", "late_lag")
_SHAPES = ("linear", "cosine", "1-sqrt")
_MOST_RESTARTS = 8
_FITTED_POINTS = 48


@dataclass(frozen=True)
class _Family:
    """A scheduler with some settings fixed, whose other settings are fitted to the log."""

    #: How plain the schedule is, from 0 for the plainest. A plainer schedule that fits the log is preferred.
    tier: int
    scheduler: Scheduler
    fixed: Mapping[str, Any] = field(default_factory=dict)
    #: The unknown settings besides the warm-up, each with a first guess.
    guesses: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Fit:
    """A scheduler, its settings and its peak learning rate, which together reproduce a log."""

    scheduler: Scheduler
    settings: dict[str, Any]
    peak: float
    #: How many steps the scheduler was behind the last logged step.
    lag: int
    #: True if the log determines the rest of this curve, with more points than that takes.
    firm: bool

    @property
    def curve(self) -> Curve:
        return self.scheduler.formula.shape({**self.scheduler.formula.defaults, **self.settings}).scaled(self.peak)


def _families() -> Iterator[_Family]:
    """Yield every family that is tried, plainest first."""
    yield from (_Family(0, scheduler) for scheduler in (hf.CONSTANT, hf.CONSTANT_WITH_WARMUP))
    yield from (_Family(1, scheduler) for scheduler in (hf.LINEAR, hf.COSINE, hf.INVERSE_SQRT))
    yield _Family(2, hf.COSINE_WITH_MIN_LR, guesses={"min_lr_rate": 0.1})
    yield _Family(2, hf.POLYNOMIAL, {"lr_init": 1.0}, {"lr_end": 0.1})
    for power in (0.5, 2.0):
        yield _Family(3, hf.POLYNOMIAL, {"lr_init": 1.0}, {"lr_end": 0.01, "power": power})
    yield _Family(3, hf.INVERSE_SQRT, guesses={"timescale": 0})
    for cycles in range(2, _MOST_RESTARTS + 1):
        yield _Family(3, hf.RESTARTS, {"num_cycles": cycles})
    for halves in (0.6, 1.5, *range(2, _MOST_RESTARTS + 1)):
        yield _Family(3, hf.COSINE, guesses={"num_cycles": halves / 2})
    for rise, fall in product(_SHAPES, _SHAPES):
        yield _Family(3, hf.WSD, {"warmup_type": rise, "decay_type": fall}, {_DECAY: 0, "min_lr_ratio": 0.05})
    for extra in ({}, {"warmup_lr_rate": 0.1}):
        yield _Family(4, hf.COSINE_WARMUP_WITH_MIN_LR, guesses={"min_lr_rate": 0.1, **extra})
    for guess in (0.3, 1.0, 1.5):
        yield _Family(4, hf.COSINE_WITH_MIN_LR, guesses={"min_lr_rate": 0.1, "num_cycles": guess})


def recover(log: Log, total: int, step: int, only: Sequence[Scheduler] | None, given: Mapping[str, Any]) -> Fit:
    """Return the plainest schedule that fits every logged point. Raise MissingFactError if the log leaves doubt.

    Equally plain fits must agree about the rest of the run. `total` is the run's `max_steps` and `step` its current
    step. `only` limits the schedulers to try, and `given` holds the settings that the user has stated.
    """
    fitter = _Fitter(log, total, step, named=only is not None and len(only) == 1)
    families = [
        _fix_given_settings(family, given) for family in _families() if only is None or family.scheduler in only
    ]
    if not (fitter.decays or fitter.named):
        raise _ask_for_scheduler(
            "The log shows no decay yet, so it does not say what follows", [family.scheduler for family in families]
        )
    doubtful: list[Fit] = []
    for skips in (False, True):
        for _, tier in groupby(families, key=lambda family: family.tier):
            fits = [fit for family in tier for fit in fitter.fits(family, skips)]
            if fits and not doubtful and fits[0].firm and all(fitter.agree(fits[0], fit) for fit in fits):
                return _with_absolute_lr_end(fits[0])
            doubtful += fits
        if doubtful:
            cause = "The log fits several schedules, or is too short to determine one"
            raise _ask_for_scheduler(cause, [fit.scheduler for fit in doubtful], doubtful)
    raise _ask_for_scheduler("None of transformers' schedules that end at max_steps fits the log", [])


def _fix_given_settings(family: _Family, given: Mapping[str, Any]) -> _Family:
    """Return the family with the user's settings fixed, apart from an absolute minimum learning rate."""
    stated = {
        name: value
        for name, value in given.items()
        if name in family.scheduler.formula.setting_names and name not in ("lr_end", "min_lr")
    }
    guesses = {name: guess for name, guess in family.guesses.items() if name not in stated}
    return replace(family, fixed={**family.fixed, **stated}, guesses=guesses)


def _with_absolute_lr_end(fit: Fit) -> Fit:
    """Return the fit with `lr_end` as a learning rate. During fitting it is a fraction of the peak."""
    if "lr_end" not in fit.settings:
        return fit
    lr_end = float(f"{fit.settings['lr_end'] * fit.peak:.12g}")
    return replace(fit, settings={**fit.settings, "lr_end": lr_end, "lr_init": fit.peak})


def _ask_for_scheduler(cause: str, schedulers: Sequence[Scheduler], fits: Sequence[Fit] = ()) -> MissingFactError:
    """Return the error that asks for --scheduler, and that lists the fits or else the schedulers as candidates."""

    def describe(fit: Fit) -> str:
        shown = (
            f"{name}={value}"
            for name, value in _with_absolute_lr_end(fit).settings.items()
            if name not in ("lr_init", "num_training_steps")
        )
        return f"{fit.scheduler.short_name} (lr={fit.peak:.6g}, {', '.join(shown)})"

    names = list(dict.fromkeys(map(describe, fits)))[:6] or list(
        dict.fromkeys(scheduler.short_name for scheduler in schedulers)
    )
    options = "the candidates are " + ", ".join(names) if names else "the scheduler that the run used"
    return missing("scheduler", cause, options + "; add --set and --lr for what the log does not show")


class _Fitter:
    """Fits families of schedules to one log by least squares.

    In its methods, `rows` are the indexes of the logged points in use. `values` holds the settings being fitted and the
    *lags*: how many steps the scheduler is behind the logged step, as after skipped optimizer steps. `named` is True if
    the user has named the one scheduler to try.
    """

    def __init__(self, log: Log, total: int, step: int, named: bool) -> None:
        self.log, self.total, self.named = log, total, named
        self.points = log.whole()
        self.steps, self.rates, self.slack = self.points.steps, self.points.rates, log.slack(self.points.rates)
        dropped = self.rates < np.maximum.accumulate(self.rates) - 2 * self.slack
        self.decays = bool(dropped.any())
        self.first_drop = int(dropped.argmax()) if self.decays else len(self.rates)
        # The index of the first point at the peak. All earlier points are in the warm-up.
        self.top = int((self.rates >= self.rates[: self.first_drop].max() - self.slack.max()).argmax())
        self.future = np.unique(np.linspace(min(step, total), total, 64).round())

    def agree(self, one: Fit, other: Fit) -> bool:
        """Return True if two fits give the same learning rates for the rest of the run."""
        ours, theirs = (fit.curve.over(self.future - max(0, fit.lag - 1)) for fit in (one, other))
        return bool(np.abs(ours - theirs).max() <= self._tolerance())

    def _tolerance(self) -> float:
        return max(1e-9 * self.log.peak, 10 * float(self.slack.max()))

    def fits(self, family: _Family, skips: bool) -> Iterator[Fit]:
        """Yield the family's fits to the log. If `skips` is True, allow for optimizer steps that were skipped."""
        if skips and family.tier > 3:
            return
        for rows, lags in self._trials_with_skips() if skips else self._trials_without_skips():
            for start in self._initial_guesses(family):
                with suppress(LrshimError, ArithmeticError, np.linalg.LinAlgError), np.errstate(all="ignore"):
                    if fit := self._fit(family, rows, {**start, **lags}, skips):
                        yield fit
                        if skips:
                            return
                        break

    def _trials_without_skips(self) -> Iterator[tuple[Any, dict[str, float]]]:
        """Return the (rows, lags) to try if no optimizer step was skipped, so that the whole log has one lag."""
        count = len(self.steps)
        near = [
            index for bend in (self.top, self.first_drop) for index in range(bend - 3, bend + 3) if 0 <= index < count
        ]
        rows = np.unique([*near, *np.linspace(0, count - 1, _FITTED_POINTS).round().astype(int)])
        # Depending on its release, Trainer logs the next step's learning rate or the one just used.
        return ((rows, {"lag": lag}) for lag in (0, 1))

    def _trials_with_skips(self) -> Iterator[tuple[Any, dict[str, float]]]:
        """Yield the (rows, lags) to try if optimizer steps were skipped.

        Few skips fall between neighbouring points, so a short stretch of the warm-up and one of the decay each have a
        single lag.
        """
        count, first = len(self.steps), self.first_drop
        early = (
            [list(range(max(0, stop - 3), stop)) for stop in {self.top, self.top * 2 // 3 + 1}]
            if self.top > 1
            else [[]]
        )
        late = [
            list(range(max(first, stop - 5), stop)) for stop in {count, (first + count) // 2 + 1, min(count, first + 5)}
        ]
        for before, after in product(early, late):
            if len(after) > 2:
                yield np.array(before + after), {"late_lag": 2.0, **({"early_lag": 2.0} if before else {})}

    def _initial_guesses(self, family: _Family) -> Iterator[dict[str, float]]:
        """Yield starting values for the family's unknown settings."""
        steps, top, first = self.steps, self.top, min(self.first_drop, len(self.steps) - 1)
        # The warm-up ends on one side or the other of the highest point.
        before = (steps[top] + (steps[top - 1] if top else 0)) / 2
        after = (steps[top] + steps[min(top + 1, len(steps) - 1)]) / 2
        free = _WARMUP in family.scheduler.formula.setting_names and _WARMUP not in family.fixed
        # No warm-up at all is a guess of its own: the curve is not smooth there, so no search would arrive at it.
        warmups = (before, after) if top else (0, before, after)
        for warmup in warmups if free else (before,):
            guesses = {**family.guesses, **({_WARMUP: warmup} if free else {})}
            if "timescale" in guesses:
                guesses["timescale"] = max(warmup, self.total / 10)
            if _DECAY in guesses:
                guesses[_DECAY] = self.total - (steps[first] + steps[max(0, first - 1)]) / 2 + 1
            yield guesses

    def _factors(self, family: _Family, values: Mapping[str, float], scheduler_steps: Floats) -> Floats:
        return family.scheduler.formula.shape(
            {**family.scheduler.formula.defaults, **self._settings(family, values)}
        ).over(scheduler_steps)

    def _settings(self, family: _Family, values: Mapping[str, float]) -> dict[str, Any]:
        settings = {"num_training_steps": self.total, **family.fixed, **values}
        return {name: value for name, value in settings.items() if name in family.scheduler.formula.setting_names}

    def _scheduler_steps(self, rows: Any, values: Mapping[str, float]) -> Floats:
        lags = np.where(rows < self.first_drop, values.get("early_lag", 0), values.get("late_lag", 0))
        return np.maximum.accumulate(np.maximum(0, self.steps[rows] - lags - values.get("lag", 0)))

    def _peak_and_misfit(self, family: _Family, rows: Any, values: Mapping[str, float]) -> tuple[float, Floats]:
        """Return the peak that fits best, and each point's remaining error in units of the log's rounding."""
        factors, weights = self._factors(family, values, self._scheduler_steps(rows, values)), 1 / self.slack[rows]
        peak = float((factors * self.rates[rows] * weights**2).sum() / (factors**2 * weights**2).sum())
        return peak, (peak * factors - self.rates[rows]) * weights

    def _solve_for(self, family: _Family, rows: Any, values: dict[str, float], names: list[str]) -> dict[str, float]:
        """Return `values` with the entries in `names` adjusted to fit the logged points as well as possible."""

        def misfit(x: Floats) -> Floats:
            try:
                return self._peak_and_misfit(family, rows, {**values, **dict(zip(names, x.tolist(), strict=True))})[1]
            except (LrshimError, ArithmeticError):
                return np.full(len(rows), np.inf)

        return {
            **values,
            **dict(zip(names, solve(misfit, np.array([values[name] for name in names])).tolist(), strict=True)),
        }

    def _is_close(self, family: _Family, rows: Any, values: Mapping[str, float], within: float = 1) -> bool:
        return bool(np.abs(self._peak_and_misfit(family, rows, values)[1]).max() <= within)

    def _fit(self, family: _Family, rows: Any, start: dict[str, float], skips: bool) -> Fit | None:
        """Fit the family from one starting guess. Return None unless the result matches the whole log."""
        unknown = [name for name in start if name != "lag" and (name != _WARMUP or start[name])]
        values = self._solve_for(family, rows, start, unknown)
        if not self._is_close(family, rows, values, within=1e4):
            return None
        for name in (name for name in unknown if name in _WHOLE_NUMBERS):
            unknown = [other for other in unknown if other != name]
            values = self._solve_for(family, rows, {**values, name: max(0, round(values[name]))}, unknown)
        values = self._round_values(family, rows, values, unknown)
        if any(value < 0 for value in values.values()) or not self._is_close(family, rows, values, within=2):
            return None
        settings, exact = self._settings(family, values), self._peak_and_misfit(family, rows, values)[0]
        offset = int(values.get("lag", 0))
        for peak in dict.fromkeys(float(f"{exact:.{digits}g}") for digits in (1, 2, 3, 4, 6, 9, 17)):
            fit = Fit(family.scheduler, settings, peak, 0, False)
            found = match(
                self.log,
                [self.points],
                behind(fit.curve, offset),
                lambda point: 1 + likely_skips(int(point.steps[0])) if skips else 0,
            )
            if not found.miss:
                firm = self._is_firm(family, rows, values, peak)
                return replace(fit, lag=found.lag + offset, firm=firm)
        return None

    def _round_values(
        self, family: _Family, rows: Any, values: dict[str, float], unknown: list[str]
    ) -> dict[str, float]:
        """Return `values` with each unknown setting as round as the log allows, since people choose round numbers."""
        for name in unknown:
            scale = self._peak_and_misfit(family, rows, values)[0] if name == "lr_end" else 1
            rest = unknown[unknown.index(name) + 1 :]
            for rounded in (
                0.0,
                *(float(f"{values[name] * scale:.{digits}g}") / scale for digits in (1, 2, 3, 4)),
            ):
                tried = self._solve_for(family, rows, {**values, name: rounded}, rest)
                if self._is_close(family, rows, tried):
                    values = tried
                    break
        if family.tier == 1 and self.top == 0 and _WARMUP in values and _WARMUP not in family.fixed:
            # With no point in the warm-up, a longer one and a lower peak can give the same decay.
            options = ({**values, _WARMUP: warmup} for warmup in range(min(int(self.steps[0]), 1000) + 1))
            peaks = ((self._peak_and_misfit(family, rows, option)[0], option) for option in options)
            for peak, option in peaks:
                if f"{peak:.3g}" == f"{peak:.10g}" and self._is_close(family, rows, option):
                    return option
        return values

    def _is_firm(self, family: _Family, rows: Any, values: Mapping[str, float], peak: float) -> bool:
        """Return True if the logged points determine the rest of the curve, and there are more than that takes."""
        names = [name for name in values if "lag" not in name]
        scheduler_steps = self._scheduler_steps(rows, values)

        def curve(x: Floats) -> Floats:
            trial = {**values, **dict(zip(names, x[1:].tolist(), strict=True))}
            factors = [self._factors(family, trial, part) for part in (scheduler_steps, self.future)]
            return x[0] * peak * np.concatenate(factors)  # type: ignore[no-any-return]

        slopes = jacobian(curve, np.array([1.0, *(values[name] for name in names)]))
        slopes /= np.maximum(np.abs(slopes).max(axis=0), 1e-300)
        logged, future = slopes[: len(rows)], slopes[len(rows) :]
        # Each direction in which the settings can move: how much the future moves for one unit of the log's slack.
        _, strengths, directions = np.linalg.svd(
            np.vstack([logged, np.zeros((len(names) + 1,) * 2)]), full_matrices=False
        )
        moves = np.abs(future @ directions.T).max(axis=0)
        loose = (moves > 1e-5) & (moves * self.slack.max() > np.maximum(strengths - 1e-7, 0) * 1e3 * self._tolerance())
        if loose.any() or values.get("num_cycles", 0) > _MOST_RESTARTS / 2:
            return False
        # That a length comes out whole is evidence in itself, so only the other unknowns use up a point.
        real = logged[:, [True, *(name not in _WHOLE_NUMBERS for name in names)]]
        early = rows < self.first_drop
        used_up = np.linalg.matrix_rank(real, 1e-6) - (np.linalg.matrix_rank(real[early], 1e-6) if self.top else 0)
        return self.named or bool((~early).sum() + (self.top == 0) > used_up + (self.top == 0 or self.log.digits < 15))
