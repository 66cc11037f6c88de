"""Reads a saved run as the state of one given scheduler, and asks in one pass for every fact that this takes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from lrshim.checkpoint import stepping
from lrshim.errors import MissingFactError, SettingsError, missing_settings, require
from lrshim.questions import Questions
from lrshim.reading import groups, position, releases, run_facts
from lrshim.reading.identify import METADATA
from lrshim.reading.ledger import GIVEN, Ledger
from lrshim.reading.needs import Needs
from lrshim.reading.run_facts import count
from lrshim.reading.saved_lrs import Reading, compared, optimizer_lrs
from lrshim.run.config import TrainingConfig
from lrshim.run.facts import Fact
from lrshim.run.overrides import Overrides
from lrshim.run.saved_run import LiveSettings, SavedRun
from lrshim.schedule.clock import NONE_SKIPPED, Clock
from lrshim.schedule.epochs import by_updates
from lrshim.schedule.state import State
from lrshim.schedule.values import FrozenMap, is_number
from lrshim.scheduler import Scheduler, Setup


class _Position(NamedTuple):
    clock: Clock
    counter: float
    step: int
    epochs: stepping.Epochs | None
    notes: Sequence[str]


class AsScheduler:
    def __init__(
        self, scheduler: Scheduler, origin: str, saved: SavedRun, overrides: Overrides, config: TrainingConfig
    ) -> None:
        """`origin` is what named the scheduler, and `config` is the launch that the user gave with --config."""
        self.scheduler, self.formula, self.origin, self.overrides = scheduler, scheduler.formula, origin, overrides
        self.parsed = None if saved.scheduler.state is None else scheduler.saved.parse(saved.scheduler.state)
        self.releases = releases.of_source(scheduler, saved, overrides, config)
        step = saved.progress.iteration or overrides.step
        counter = saved.progress.samples or (self.parsed.counter if self.parsed else None)
        among = self.releases.value or releases.by_counters(scheduler, saved.config.completed_by(config), step, counter)
        self.saved = saved._replace(config=releases.settle(saved.config, among))
        self.config = releases.settle(config, among)
        self.live = saved.live.get(scheduler.name, LiveSettings())
        self.run = run_facts.collect(self.saved, self.config, overrides, self.formula.unit == "sample")
        self.settings = self._collect_settings()

    def read(self, needs: Needs) -> Reading:
        questions = Questions()
        place = self._position(questions)
        settings = options = None
        with questions.collect():
            # While the position is unknown, the run may be anywhere on the curve, so every setting counts.
            settings = self._required_settings(place.counter if place else self._saved_counter or 0)
        with questions.collect():
            options = groups.collect(self.scheduler, self.saved, self.config, self.run, self.parsed, self.live)
        if not (place and settings is not None and options):
            self._add_later_questions(questions, needs)
            questions.ask()
        assert place and settings is not None and options
        release = self.releases.value[-1] if self.releases.value else None
        setup = Setup(self.scheduler, settings, options.groups, place.clock, place.counter, place.step, release=release)
        reading = self._reading(setup, place)
        if options.are_from_a_single_lr and self.overrides.lr is None and not self._has_its_own_peak:
            groups.confirm_base_lrs(reading, self.saved)
        if place.epochs:
            return replace(reading, state=by_updates(reading.state, *place.epochs), by_epochs=True)
        return reading

    @property
    def _has_its_own_peak(self) -> bool:
        peak = self.formula.peak_setting
        return self.settings[peak].value is not None or bool(self.formula.defaults.get(peak))

    @property
    def _saved_counter(self) -> float | None:
        return self.parsed.counter if self.parsed else self.saved.counter

    def _add_later_questions(self, questions: Questions, needs: Needs) -> None:
        run, overrides = self.run, self.overrides
        has_batch_size = bool(run.batch_size.value or overrides.to_batch_size)
        if needs.counts_steps and self.formula.unit == "sample" and not has_batch_size:
            with questions.collect():
                if not self._is_stepped_by_one():
                    Clock("sample", None).require_size()
        has_end = bool(run.until.value or self.formula.end_setting)
        needs.add_questions(questions, has_batch_size, bool(run.steps_per_epoch.value), has_end)

    # The position

    def _is_stepped_by_one(self) -> bool:
        counter = self._saved_counter or 0
        return self.formula.unit == "sample" and stepping.is_stepped_by_one(self.saved, counter, self.overrides.step)

    def _position(self, questions: Questions) -> _Position | None:
        """Return where the run stands, or None after adding the questions that this depends on."""
        clock, counter, is_by_one = None, self._saved_counter, False
        with questions.collect():
            is_by_one = self._is_stepped_by_one()
            clock = Clock() if is_by_one else position.source_clock(self.scheduler, self.run)
        if counter is None:
            with questions.collect():
                counter = position.starting_counter(self.scheduler, clock, self.overrides.step, self.settings)
        if clock and counter is not None:
            with questions.collect():
                return self._position_at(
                    position.behind_the_data(clock, counter, self.saved.progress), counter, is_by_one
                )
        return None

    def _position_at(self, clock: Clock, counter: float, is_by_one: bool) -> _Position:
        saved, overrides, epochs = self.saved, self.overrides, None
        if self.formula.unit == "step":
            steps_per_epoch = count("steps_per_epoch", self.run.steps_per_epoch)
            epochs = stepping.by_epochs(saved, counter / clock.size, steps_per_epoch, overrides.step)
        notes: list[str] = []
        if epochs:
            step = int(counter // clock.size)
        else:
            step, notes = position.step_at(clock, counter, saved.progress, overrides.step)
        if is_by_one:
            notes.append("The counters show that the scheduler was stepped by 1 per optimizer step, not by samples.")
        if epochs or (self.formula.often_stepped_by_epoch and counter):
            notes += stepping.assumptions(saved, epochs, overrides)
        return _Position(clock, counter, step, epochs, notes)

    # The settings

    def _collect_settings(self) -> Ledger:
        formula, ledger, entry = self.formula, Ledger(), self.saved.scheduler
        start = formula.start_setting[0]
        accepted = {*formula.setting_names, start}
        for values, origin in (
            (self.parsed.settings if self.parsed else {}, entry.origin),
            (formula.normalise(entry.metadata.settings), METADATA),
            (self.live.settings, "the live scheduler"),
        ):
            for name in filter(accepted.__contains__, values):
                ledger.record(name, Fact(values[name], origin, is_assumed=name == start))
        for name in filter(accepted.__contains__, self.saved.config.scheduler_args):
            ledger.record(name, self.saved.config.scheduler_args[name])
        stated = formula.normalise(self.overrides.settings)
        for name in stated.keys() - accepted - set(formula.ignored_arguments):
            raise SettingsError(
                f"{formula.name} has no setting {name!r}.", f"It takes {', '.join(formula.setting_names)}."
            )
        if formula.peak_setting and self.overrides.lr is not None:
            stated.setdefault(formula.peak_setting, self.overrides.lr)
        claims = {**self.config.scheduler_args, **{name: Fact(value, GIVEN) for name, value in stated.items()}}
        for name in filter(accepted.__contains__, claims):
            ledger.claim(name, claims[name], partial(self._is_equivalent, ledger, name))
        return ledger

    def _is_equivalent(self, ledger: Ledger, name: str, value: Any) -> bool:
        self.formula.check_values({name: value})
        return self.scheduler.saved.is_equivalent(name, value, ledger.values())

    def _required_settings(self, counter: float) -> dict[str, Any]:
        """Return the settings, once all that the remaining curve depends on are known and valid."""
        formula, lr = self.formula, self.run.lr.value
        known = {name: value for name, value in self.settings.values().items() if name in formula.setting_names}
        if formula.default_lr_setting and is_number(lr):
            known.setdefault(formula.default_lr_setting, lr)
        formula.check_values(known)
        unreadable = {name: fact.question for name, fact in self.settings.entries.items() if fact.question}
        needed = list(self.scheduler.saved.needed_settings(known, counter, self.parsed))
        needed += [name for name, why in unreadable.items() if self._default_would_hide(name, why)]
        absent = [name for name in dict.fromkeys(needed) if name not in known]
        if not absent:
            return {**formula.defaults, **known}
        reasons = [unreadable[name] for name in absent if name in unreadable]
        if question := next((reason for reason in reasons if reason.fact), None):
            raise question
        cause = f"The curve of {formula.name} depends on {', '.join(absent)}, which the source does not record"
        why = f" ({'; '.join(dict.fromkeys(map(str, reasons)))})" if reasons else ""
        raise missing_settings(cause + why, {name: formula.describe_setting(name) for name in absent})

    def _default_would_hide(self, name: str, why: MissingFactError) -> bool:
        """A default must not stand in for a value that the config sets to something unreadable."""
        formula = self.formula
        if formula.defaults.get(name) is not None:
            return True
        return why.variables is not None and name in formula.defaults and name not in formula.non_lr_settings

    # The result

    def _reading(self, setup: Setup, place: _Position) -> Reading:
        saved, saved_lrs = self.saved, self.parsed.rates if self.parsed else []
        try:
            setup, known_from = self.scheduler.saved.complete_setup(setup, saved_lrs or optimizer_lrs(saved))
            self.formula.check_constraints(setup.settings)
            state = setup.state()
            require(all(map(math.isfinite, (*state.next_rates, state.peak))), "The learning rate is not finite")
        except ArithmeticError as error:
            raise SettingsError(
                f"These settings give {self.scheduler.name} no learning rate ({error}).", "Check them."
            ) from None
        state = replace(self._with_run_facts(state, setup), known_from=known_from)
        state = state.with_notes(*saved.notes, *place.notes, *(self.parsed.notes if self.parsed else ()))
        state = replace(state, skipped=NONE_SKIPPED if place.epochs else position.skipped_steps(state, saved.progress))
        if state.until and self.overrides.until is None:
            # The launch's length counts iterations, and the skipped iterations among them were no optimizer steps.
            state = replace(state, until=max(1, state.until - state.skipped.steps))
        is_on_trust = self.origin == GIVEN or self.settings.claimed or (saved.live and not self.scheduler.live.modules)
        return compared(Reading(state, unconfirmed=bool(is_on_trust), setup=setup), saved_lrs, saved)

    def _with_run_facts(self, state: State, setup: Setup) -> State:
        run, clock = self.run, setup.clock
        sources = {"scheduler": self.origin, "position": self.saved.scheduler.origin if self.parsed else GIVEN}
        if self.releases.is_set:
            sources["from_version"] = self.releases.origin
        has_a_batch_clock = clock.unit == "sample" and clock.per_update
        return replace(
            state,
            from_version=str(setup.release) if setup.release else None,
            history_from=self._history_from(setup.step),
            until=count("until", run.until),
            batch_size=int(clock.size) if has_a_batch_clock else count("batch_size", run.batch_size),
            processes=count("processes", run.processes),
            steps_per_epoch=count("steps_per_epoch", run.steps_per_epoch),
            sources=FrozenMap({**sources, **self.settings.origins(), **run.origins()}),
        )

    def _history_from(self, step: int) -> int:
        """A conversion describes only what is to come, and a launch that overrides the curve may have changed it."""
        config = self.saved.config
        if self.saved.scheduler.metadata.exported or config.resume.policy.value == "launch":
            return step
        return min(step, config.replanned_at.value or 0)
