"""Finds which of transformers' schedules a log was written under."""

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
_WHOLE = (_WARMUP, _DECAY, "timescale", "early_lag", "late_lag")
_SHAPES = ("linear", "cosine", "1-sqrt")
_MOST_RESTARTS = 8
_FITTED_POINTS = 48


@dataclass(frozen=True)
class _Family:
    #: 0 is the plainest.
    tier: int
    scheduler: Scheduler
    fixed: Mapping[str, Any] = field(default_factory=dict)
    #: The unknown settings besides the warm-up, each with a first guess.
    guesses: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Fit:
    scheduler: Scheduler
    settings: dict[str, Any]
    peak: float
    #: How far the scheduler was behind the last logged step.
    lag: int
    #: Whether the log pins down the rest of this curve, with evidence to spare.
    firm: bool

    @property
    def curve(self) -> Curve:
        return self.scheduler.formula.shape({**self.scheduler.formula.defaults, **self.settings}).scaled(self.peak)


def _families() -> Iterator[_Family]:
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
    """The plainest schedule that fits every point, if equally plain ones agree about the rest."""
    fitter = _Fitter(log, total, step, named=only is not None and len(only) == 1)
    families = [_with(family, given) for family in _families() if only is None or family.scheduler in only]
    if not (fitter.decays or fitter.named):
        raise _asking("The log shows no decay yet, so it does not say what follows", [f.scheduler for f in families])
    doubtful: list[Fit] = []
    for skips in (False, True):
        for _, tier in groupby(families, key=lambda family: family.tier):
            fits = [fit for family in tier for fit in fitter.fits(family, skips)]
            if fits and not doubtful and fits[0].firm and all(fitter.agree(fits[0], fit) for fit in fits):
                return _in_its_own_terms(fits[0])
            doubtful += fits
        if doubtful:
            cause = "The log fits several schedules, or is too short to fix one"
            raise _asking(cause, [fit.scheduler for fit in doubtful], doubtful)
    raise _asking("None of transformers' schedules that end at max_steps fits the log", [])


def _with(family: _Family, given: Mapping[str, Any]) -> _Family:
    stated = {
        name: value
        for name, value in given.items()
        if name in family.scheduler.formula.setting_names and name not in ("lr_end", "min_lr")
    }
    guesses = {name: guess for name, guess in family.guesses.items() if name not in stated}
    return replace(family, fixed={**family.fixed, **stated}, guesses=guesses)


def _in_its_own_terms(fit: Fit) -> Fit:
    if "lr_end" not in fit.settings:
        return fit
    lr_end = float(f"{fit.settings['lr_end'] * fit.peak:.12g}")
    return replace(fit, settings={**fit.settings, "lr_end": lr_end, "lr_init": fit.peak})


def _asking(cause: str, schedulers: Sequence[Scheduler], fits: Sequence[Fit] = ()) -> MissingFactError:
    def described(fit: Fit) -> str:
        shown = (
            f"{k}={v}" for k, v in _in_its_own_terms(fit).settings.items() if k not in ("lr_init", "num_training_steps")
        )
        return f"{fit.scheduler.short_name} (lr={fit.peak:.6g}, {', '.join(shown)})"

    names = list(dict.fromkeys(map(described, fits)))[:6] or list(dict.fromkeys(s.short_name for s in schedulers))
    options = "the candidates are " + ", ".join(names) if names else "the scheduler that the run used"
    return missing("scheduler", cause, options + "; add --set and --lr for what the log does not show")


class _Fitter:
    def __init__(self, log: Log, total: int, step: int, named: bool) -> None:
        self.log, self.total, self.named = log, total, named
        self.points = log.whole()
        self.steps, self.rates, self.slack = self.points.steps, self.points.rates, log.slack(self.points.rates)
        dropped = self.rates < np.maximum.accumulate(self.rates) - 2 * self.slack
        self.decays = bool(dropped.any())
        self.first_drop = int(dropped.argmax()) if self.decays else len(self.rates)
        # The first point at the peak; all before it are in the warm-up.
        self.top = int((self.rates >= self.rates[: self.first_drop].max() - self.slack.max()).argmax())
        self.future = np.unique(np.linspace(min(step, total), total, 64).round())

    def agree(self, a: Fit, b: Fit) -> bool:
        ours, theirs = (fit.curve.over(self.future - max(0, fit.lag - 1)) for fit in (a, b))
        return bool(np.abs(ours - theirs).max() <= self._tolerable())

    def _tolerable(self) -> float:
        return max(1e-9 * self.log.peak, 10 * float(self.slack.max()))

    def fits(self, family: _Family, skips: bool) -> Iterator[Fit]:
        trials = self._with_skips() if skips else self._without_skips()
        for rows, lags in trials if not skips or family.tier <= 3 else ():
            for start in self._starts(family):
                with suppress(LrshimError, ArithmeticError, np.linalg.LinAlgError), np.errstate(all="ignore"):
                    if fit := self._fit(family, rows, {**start, **lags}, skips):
                        yield fit
                        if skips:
                            return
                        break

    def _without_skips(self) -> Iterator[tuple[Any, dict[str, float]]]:
        count = len(self.steps)
        near = [
            index for bend in (self.top, self.first_drop) for index in range(bend - 3, bend + 3) if 0 <= index < count
        ]
        rows = np.unique([*near, *np.linspace(0, count - 1, _FITTED_POINTS).round().astype(int)])
        # The two offsets with which Trainer has logged.
        return ((rows, {"lag": lag}) for lag in (0, 1))

    def _with_skips(self) -> Iterator[tuple[Any, dict[str, float]]]:
        """Few skips fall between neighbouring points, so short stretches have one lag each."""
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

    def _starts(self, family: _Family) -> Iterator[dict[str, float]]:
        steps, top, first = self.steps, self.top, min(self.first_drop, len(self.steps) - 1)
        # The warm-up ends on one side or the other of the highest point.
        before = (steps[top] + (steps[top - 1] if top else 0)) / 2
        after = (steps[top] + steps[min(top + 1, len(steps) - 1)]) / 2
        free = _WARMUP in family.scheduler.formula.setting_names and _WARMUP not in family.fixed
        # No warm-up at all is a guess of its own: the curve is not smooth there, so no search would arrive at it.
        for warmup in ((before, after) if top else (0, before, after)) if free else (before,):
            guesses = {**family.guesses, **({_WARMUP: warmup} if free else {})}
            if "timescale" in guesses:
                guesses["timescale"] = max(warmup, self.total / 10)
            if _DECAY in guesses:
                guesses[_DECAY] = self.total - (steps[first] + steps[max(0, first - 1)]) / 2 + 1
            yield guesses

    def _factors(self, family: _Family, values: Mapping[str, float], ticks: Floats) -> Floats:
        return family.scheduler.formula.shape(
            {**family.scheduler.formula.defaults, **self._settings(family, values)}
        ).over(ticks)

    def _settings(self, family: _Family, values: Mapping[str, float]) -> dict[str, Any]:
        settings = {"num_training_steps": self.total, **family.fixed, **values}
        return {name: value for name, value in settings.items() if name in family.scheduler.formula.setting_names}

    def _ticks(self, rows: Any, values: Mapping[str, float]) -> Floats:
        lags = np.where(rows < self.first_drop, values.get("early_lag", 0), values.get("late_lag", 0))
        return np.maximum.accumulate(np.maximum(0, self.steps[rows] - lags - values.get("lag", 0)))

    def _peak_and_misfit(self, family: _Family, rows: Any, values: Mapping[str, float]) -> tuple[float, Floats]:
        factors, weights = self._factors(family, values, self._ticks(rows, values)), 1 / self.slack[rows]
        peak = float((factors * self.rates[rows] * weights**2).sum() / (factors**2 * weights**2).sum())
        return peak, (peak * factors - self.rates[rows]) * weights

    def _solved(self, family: _Family, rows: Any, values: dict[str, float], names: list[str]) -> dict[str, float]:
        def misfit(x: Floats) -> Floats:
            try:
                return self._peak_and_misfit(family, rows, {**values, **dict(zip(names, x.tolist(), strict=True))})[1]
            except (LrshimError, ArithmeticError):
                return np.full(len(rows), np.inf)

        return {
            **values,
            **dict(zip(names, solve(misfit, np.array([values[name] for name in names])).tolist(), strict=True)),
        }

    def _close(self, family: _Family, rows: Any, values: Mapping[str, float], within: float = 1) -> bool:
        return bool(np.abs(self._peak_and_misfit(family, rows, values)[1]).max() <= within)

    def _fit(self, family: _Family, rows: Any, start: dict[str, float], skips: bool) -> Fit | None:
        unknown = [name for name in start if name != "lag" and (name != _WARMUP or start[name])]
        values = self._solved(family, rows, start, unknown)
        if not self._close(family, rows, values, within=1e4):
            return None
        for name in (name for name in unknown if name in _WHOLE):
            unknown = [other for other in unknown if other != name]
            values = self._solved(family, rows, {**values, name: max(0, round(values[name]))}, unknown)
        values = self._roundest(family, rows, values, unknown)
        if any(value < 0 for value in values.values()) or not self._close(family, rows, values, within=2):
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

    def _roundest(self, family: _Family, rows: Any, values: dict[str, float], unknown: list[str]) -> dict[str, float]:
        """People choose round numbers, so prefer those among values that fit alike."""
        for name in unknown:
            scale = self._peak_and_misfit(family, rows, values)[0] if name == "lr_end" else 1
            rest = unknown[unknown.index(name) + 1 :]
            for rounded in (
                0.0,
                *(float(f"{values[name] * scale:.{digits}g}") / scale for digits in (1, 2, 3, 4)),
            ):
                tried = self._solved(family, rows, {**values, name: rounded}, rest)
                if self._close(family, rows, tried):
                    values = tried
                    break
        if family.tier == 1 and self.top == 0 and _WARMUP in values and _WARMUP not in family.fixed:
            # With no point in the warm-up, a longer one and a lower peak can give the same decay.
            options = ({**values, _WARMUP: warmup} for warmup in range(min(int(self.steps[0]), 1000) + 1))
            peaks = ((self._peak_and_misfit(family, rows, option)[0], option) for option in options)
            values = next((o for p, o in peaks if f"{p:.3g}" == f"{p:.10g}" and self._close(family, rows, o)), values)
        return values

    def _is_firm(self, family: _Family, rows: Any, values: Mapping[str, float], peak: float) -> bool:
        """Whether the logged points fix the rest of the curve, and are more than it takes to."""
        names = [name for name in values if "lag" not in name]
        ticks = self._ticks(rows, values)

        def curve(x: Floats) -> Floats:
            trial = {**values, **dict(zip(names, x[1:].tolist(), strict=True))}
            factors = [self._factors(family, trial, part) for part in (ticks, self.future)]
            return x[0] * peak * np.concatenate(factors)  # type: ignore[no-any-return]

        slopes = jacobian(curve, np.array([1.0, *(values[name] for name in names)]))
        slopes /= np.maximum(np.abs(slopes).max(axis=0), 1e-300)
        logged, future = slopes[: len(rows)], slopes[len(rows) :]
        # Each direction in which the settings can move: how much the future moves for one unit of the log's slack.
        _, strengths, directions = np.linalg.svd(
            np.vstack([logged, np.zeros((len(names) + 1,) * 2)]), full_matrices=False
        )
        moves = np.abs(future @ directions.T).max(axis=0)
        loose = (moves > 1e-5) & (moves * self.slack.max() > np.maximum(strengths - 1e-7, 0) * 1e3 * self._tolerable())
        if loose.any() or values.get("num_cycles", 0) > _MOST_RESTARTS / 2:
            return False
        # That a length comes out whole is evidence in itself, so only the other unknowns use up a point.
        real = logged[:, [True, *(name not in _WHOLE for name in names)]]
        early = rows < self.first_drop
        used_up = np.linalg.matrix_rank(real, 1e-6) - (np.linalg.matrix_rank(real[early], 1e-6) if self.top else 0)
        return self.named or bool((~early).sum() + (self.top == 0) > used_up + (self.top == 0 or self.log.digits < 15))
