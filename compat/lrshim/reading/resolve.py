"""Resolves a saved run and the user's overrides into a State, by choosing the scheduler that saved the run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

from lrshim.errors import ContradictionError, FormatError, LrshimError, MissingFactError, missing, warn
from lrshim.questions import Questions, flags_of
from lrshim.reading import identify
from lrshim.reading.adjust import with_counts
from lrshim.reading.as_scheduler import AsScheduler
from lrshim.reading.ledger import GIVEN, same
from lrshim.reading.needs import USUAL_NEEDS, Needs
from lrshim.reading.saved_lrs import Reading, compared
from lrshim.run import metadata
from lrshim.run.config import NO_CONFIG, TrainingConfig
from lrshim.run.facts import ABSENT
from lrshim.run.overrides import NO_OVERRIDES, Overrides
from lrshim.run.saved_run import SavedRun
from lrshim.schedule.state import State
from lrshim.schedule.values import FrozenMap
from lrshim.scheduler import Scheduler, lookup

#: With more candidates than this, the question about the scheduler does not list what each of them needs.
_MOST_LISTED = 40


def resolve(saved: SavedRun, overrides: Overrides, config: TrainingConfig, needs: Needs = USUAL_NEEDS) -> Reading:
    """Return the saved schedule, and how the saved learning rates compare with it. `config` is from --config."""
    if metadata.KEY in (saved.scheduler.state or {}):
        return _carried(saved, overrides)
    _require_known_keys(saved, overrides, config)
    try:
        return _Resolver(saved, overrides, config, needs).read()
    except ContradictionError:
        # A loop can be handed a scheduler that its saved arguments know nothing of.
        if not saved.config.scheduler.is_set or _arguments_fit(saved):
            raise
        unnamed = saved._replace(config=replace(saved.config, scheduler=ABSENT, scheduler_args={}))
        return _Resolver(unnamed, overrides, config, needs).read()


def accept(reading: Reading, label: str) -> State:
    """Return a reading's State, unless the saved learning rates refute it."""
    if reading.setup and (reading.scheduler_mismatch or (reading.mismatch and reading.unconfirmed)):
        raise ContradictionError(
            f"{reading.mismatch}, so {reading.state.scheduler} with these settings is not what the run used.",
            "Check --scheduler, --set and --processes against the run's own script.",
        )
    if not reading.mismatch:
        return reading.state
    cause = "a stock scheduler may have driven the run" if reading.setup is None else "`lrshim check` says more"
    note = f"{reading.mismatch}. lrshim follows the curve; {cause}."
    warn(f"{label}: {note}")
    return reading.state.with_notes(note)


def _carried(saved: SavedRun, overrides: Overrides) -> Reading:
    native = saved.scheduler.state or {}
    carried = metadata.carried_in(native)
    assert carried
    carrier = lookup.named(carried.carrier)[0]
    if not carrier.saved.matches(native):
        raise FormatError(
            f"The state lacks the keys of {carrier.name}, which carries its curve.", "Use an intact copy."
        )
    parsed = carrier.saved.parse(native)
    state = replace(carried.at(parsed.counter), sources=FrozenMap({"curve": f"carried by {carried.carrier}"}))
    if carrier.formula.stepped_per_process and carried.clock.size > 1:
        state = replace(state, processes=int(carried.clock.size))
    unused = ", ".join(name for name in ("scheduler", "settings", "lr", "batch_ramp") if getattr(overrides, name))
    notes = [f"The curve is carried, so these facts were not used: {unused}."] if unused else []
    return compared(Reading(with_counts(state, overrides).with_notes(*saved.notes, *notes)), parsed.rates, saved)


def _require_known_keys(saved: SavedRun, overrides: Overrides, config: TrainingConfig) -> None:
    """Ask about saved arguments that may shape the schedule, unless the user has described or explained them."""
    unknown = saved.config.unknown_keys
    if not unknown.value or overrides.scheduler:
        return
    from lrshim.launch import lr_keys

    ignored, explained = set(map(lr_keys.canonical, overrides.ignore)), config.schedule_keys.value or {}
    shown = [(k, v) for k, v in unknown.value.items() if k not in ignored and not same(explained.get(k), v)][:8]
    if shown:
        raise MissingFactError(
            f"{unknown.origin} has {', '.join(f'{key:.80}={value!r:.40}' for key, value in shown)}, which may change "
            "the learning rate and which lrshim does not know.",
            "ignore",
            fix="If the schedule does not depend on that, give "
            f"{' '.join(f'--ignore {key:.80}' for key, _ in shown)} (in Python, ignore=[...]). Otherwise give the "
            "launcher's own config with --config, or describe the schedule with --scheduler and --set.",
        )


def _arguments_fit(saved: SavedRun) -> bool:
    try:
        return not _Resolver(saved, NO_OVERRIDES, NO_CONFIG, USUAL_NEEDS).read().mismatch
    except LrshimError:
        return True


class _Resolver:
    def __init__(self, saved: SavedRun, overrides: Overrides, config: TrainingConfig, needs: Needs) -> None:
        self.saved, self.overrides, self.config, self.needs = saved, overrides, config, needs

    def read(self) -> Reading:
        saved = self.saved
        left, origin = identify.candidates(saved, self.config, self.overrides.scheduler)
        if len(left) == 1:
            return self._read_as(left[0], origin)
        hint = self.config.likely_scheduler if self.config.likely_scheduler.is_set else saved.config.likely_scheduler
        likely = [scheduler for scheduler in lookup.named(hint.value) if scheduler in left] if hint.value else []
        # With a doubt, the scheduler's own saved learning rate must confirm the likely scheduler.
        has_saved_lrs = saved.config.scheduler_doubt.is_set or any("lr" in group for group in saved.scheduler.groups)
        if likely and has_saved_lrs:
            return self._confirmed_by_the_saved_lr(likely, left)
        if likely:
            return self._unconfirmed(likely, hint.origin)
        agreeing = self._agreeing(left) if has_saved_lrs and saved.scheduler.state else []
        left = self._not_ruled_out(left)
        raise self._with_later_questions(identify.ask(left, saved, [s for s in agreeing if s in left]), left)

    def _not_ruled_out(self, candidates: list[Scheduler]) -> list[Scheduler]:
        """Shorten the list in a question. --scheduler still takes a scheduler that is left out here."""
        if not (state := self.saved.scheduler.state):
            return candidates
        left = [scheduler for scheduler in candidates if scheduler.saved.is_usual(state)] or candidates
        contradicted = []
        for scheduler in left:
            with suppress(LrshimError):
                contradicted += [scheduler] if self._read_as(scheduler, GIVEN).mismatch else []
        left = [scheduler for scheduler in left if scheduler not in contradicted] or left
        counts = Counter(scheduler.framework for scheduler in left)
        return sorted(left, key=lambda scheduler: -counts[scheduler.framework])

    def _read_as(self, scheduler: Scheduler, origin: str) -> Reading:
        return AsScheduler(scheduler, origin, self.saved, self.overrides, self.config).read(self.needs)

    def _unconfirmed(self, likely: list[Scheduler], origin: str) -> Reading:
        reading = self._read_as(likely[0], origin)
        if not (self.config.may_be_an_old_scheduler.is_set or self.saved.config.may_be_an_old_scheduler.is_set):
            note = f"{origin} is taken to be for today's {likely[0].name}; --scheduler names another."
            return replace(reading, state=reading.state.with_notes(note))
        from lrshim.schedule import compare

        older = [self._read_as(scheduler, "").state for scheduler in likely[1:]]
        if all(compare.gap(reading.state, other, compare.remaining(other)).exact for other in older):
            return reading
        raise self._with_later_questions(identify.ask(likely, self.saved, []), likely)

    def _confirmed_by_the_saved_lr(self, likely: list[Scheduler], left: list[Scheduler]) -> Reading:
        readings = {scheduler: self._read_as(scheduler, "the saved learning rate") for scheduler in likely}
        agreeing = [scheduler for scheduler, reading in readings.items() if not reading.mismatch]
        if len(agreeing) == 1:
            state = readings[agreeing[0]].state
            # In the warm-up, every variant agrees with the saved learning rate.
            if state.groups[0].rate.phase_at(state.position).falls:
                return readings[agreeing[0]]
        if doubt := self.saved.config.scheduler_doubt.value:
            name = likely[0].short_name
            options = f"{name} if the run followed its arguments, or else the scheduler that it used, with --set"
            raise self._with_later_questions(missing("scheduler", doubt, options), likely[:1])
        raise self._with_later_questions(identify.ask(left, self.saved, agreeing), left)

    def _agreeing(self, candidates: Iterable[Scheduler]) -> list[Scheduler]:
        """Return the candidates whose curves have the saved learning rates."""
        agreeing = []
        for scheduler in candidates:
            with suppress(LrshimError):
                if not self._read_as(scheduler, "the saved learning rate").mismatch:
                    agreeing.append(scheduler)
        return agreeing

    def _with_later_questions(self, which: MissingFactError, candidates: Sequence[Scheduler]) -> MissingFactError:
        """Add the facts that every candidate lacks, and list those that only some candidates lack."""
        lacking = {scheduler.short_name: self._questions_as(scheduler) for scheduler in candidates}
        questions = Questions()
        questions.add(which)
        for question in next(iter(lacking.values())).asked:
            if all(set(flags_of(question)) <= set(each.flags) for each in lacking.values()):
                questions.add(question)
        by_scheduler: dict[tuple[str, ...], list[str]] = {}
        for name, each in lacking.items() if len(lacking) <= _MOST_LISTED else ():
            if flags := tuple(flag for flag in each.flags if flag not in questions.flags):
                by_scheduler.setdefault(flags, []).append(name)
        questions.by_scheduler.update(by_scheduler)
        return questions.as_error()

    def _questions_as(self, scheduler: Scheduler) -> Questions:
        questions = Questions()
        with suppress(LrshimError), questions.collect():
            self.needs.check(self._read_as(scheduler, GIVEN).state, self.overrides, questions, is_blocked=True)
        return questions
