"""Asks for all missing facts at once. It finds them by going on with trial answers, whose results it discards."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from lrshim.errors import LrshimError, MissingFactError
from lrshim.reading import adjust, sources, weigh
from lrshim.reading.sources import Read
from lrshim.run import registry
from lrshim.run.given import Given
from lrshim.run.snapshot import Snapshot
from lrshim.schedule.state import State

#: Something that is done with a source once it is read, and that can ask for facts too.
Need = Callable[[Read, Given], Read]
#: Each question, by its flag as it is pasted.
Questions = dict[str, MissingFactError]

_RATE, _LONG = 1e-3, 10**9
_TRIALS: dict[str, Any] = {"lr": _RATE, "until": _LONG, "step": 1, "steps_per_epoch": 1}
_TRIALS |= dict.fromkeys(("batch_size", "processes", "to_processes"), 1)
_FORMS = {"scheduler": "NAME", "lr": "RATE", "groups": "LIST", "config": "FILE", "batch_ramp": "RAMP"}
_FORMS |= {"from_version": "RELEASE", "to_version": "RELEASE", "from_optimizer": "adam|adamw"}
_MOST_LISTED = 40


@contextmanager
def all_at_once(source: Any, given: Given, needs: Sequence[Need] = ()) -> Iterator[None]:
    """Add to a question that is raised inside those that would follow it."""
    try:
        yield
    except MissingFactError as error:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            trial = _Trial(source, needs)
            found = trial.questions(given)
        asked = list(dict.fromkeys(found.values()))
        if asked and asked[0].fact == error.fact and (len(asked) > 1 or trial.by_scheduler):
            label = sources.label(source)
            lead = f"{label}: More facts are needed. Add: {' '.join(found)}"
            error.parts = (lead, *(str(each).removeprefix(f"{label}: ") for each in (error, *asked[1:])))
            error.parts += tuple(
                f"With {', '.join(names)}, also add: {' '.join(flags)}" for flags, names in trial.by_scheduler.items()
            )
            error.flags, error.args = tuple(found), ("\n".join(error.parts),)
        raise


class _Trial:
    def __init__(self, source: Any, needs: Sequence[Need]) -> None:
        self.source, self.needs = source, needs
        self.opened: Snapshot | State | None = None
        #: The flags that only some answers to --scheduler need, and those answers.
        self.by_scheduler: dict[tuple[str, ...], list[str]] = {}

    def questions(self, given: Given) -> Questions:
        try:
            read = self._read(given)
        except LrshimError as error:
            return self._from(error, given)
        found: Questions = {}
        for need in self.needs:
            try:
                read = need(read, given)
            except LrshimError as error:
                found |= self._from(error, given)
        return found

    def _read(self, given: Given) -> Read:
        """The saved rates are not held against it, since they refute any trial."""
        if self.opened is None:
            self.opened = sources.snapshot_of(self.source, given)
        if isinstance(self.opened, State):
            read = Read(adjust.with_counts(self.opened, given))
        else:
            read = Read(weigh.weigh(self.opened, given, sources.config_facts(given)).state, self.opened)
        state = adjust.from_here_on(read.state, given)
        state.clock.require_size()
        return read._replace(state=state)

    def _from(self, error: LrshimError, given: Given) -> Questions:
        """A refusal's own question, and those that follow whatever its answer is."""
        if not (isinstance(error, MissingFactError) and error.fact):
            return {}
        own = dict.fromkeys(_flags(error), error)
        later = {name: self.questions(tried) for name, tried in _answered(error, given).items()}
        common = {flag: asked for flag, asked in next(iter(later.values()), {}).items() if flag not in own}
        common = {flag: asked for flag, asked in common.items() if all(flag in each for each in later.values())}
        for name, each in later.items() if error.fact == "scheduler" and len(later) <= _MOST_LISTED else ():
            if flags := tuple(flag for flag in each if flag not in common and flag not in own):
                self.by_scheduler.setdefault(flags, []).append(name)
        return {**own, **common}


def _flags(error: MissingFactError) -> list[str]:
    if error.fact == "settings":
        return [f"--set {name}=VALUE" for name in error.settings or ["KEY"]]
    return [f"--{error.fact.replace('_', '-')} {_FORMS.get(error.fact, 'N')}"]


def _answered(error: MissingFactError, given: Given) -> dict[str, Given]:
    """The facts with each trial answer; none if one was tried already."""
    if error.settings and not given.settings.keys() & error.settings:
        trials = {name: _setting(name) for name in error.settings}
        return {"": replace(given, settings={**given.settings, **trials})}
    values: Sequence[Any] = error.trials or ([_TRIALS[error.fact]] if error.fact in _TRIALS else [])
    # A scheduler's name can be that of several.
    is_open = getattr(given, error.fact, "") is None or (error.fact == "scheduler" and given.scheduler not in values)
    return {str(value): replace(given, **{error.fact: value}) for value in values if is_open}


def _setting(name: str) -> Any:
    """A value that makes no other setting necessary: a short warm-up, a long run and a plain shape."""
    for scheduler in registry.schedulers():
        if choices := scheduler.formula.choices.get(name):
            return "linear" if "linear" in choices else choices[0]
    if name == "milestones":
        return [_LONG]
    words = set(name.split("_"))
    if words & {"steps", "step", "iter", "iters", "epochs", "tokens", "T", "size"}:
        return 1 if "warmup" in words else _LONG
    return _RATE if words & {"lr", "rate", "ratio"} else 1
