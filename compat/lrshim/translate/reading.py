"""Weighs a source's evidence and the user's facts into a State."""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from lrshim.dialects import registry
from lrshim.dialects.scheduler import Scheduler, Setup, amount, require
from lrshim.errors import ContradictionError, FormatError, LrshimError, SettingsError, missing, missing_settings, warn
from lrshim.schedule.state import State
from lrshim.schedule.values import FrozenMap, is_number
from lrshim.translate import identify, position
from lrshim.translate.evidence import Evidence, Found
from lrshim.translate.facts import Facts
from lrshim.translate.ledger import GIVEN, Ledger, contradiction, same
from lrshim.translate.stamp import carried_in, stamp_of
from lrshim.translate.target import regrouped

_SETTING = "settings."
_RUN_FACTS = ("batch_size", "batch_ramp", "processes", "steps_per_epoch", "step", "until", "weight_decay")
_KEPT_OPTIONS = ("initial_lr", "weight_decay", "wd_mult", "beta1", "beta2", "eps")


@dataclass(frozen=True)
class Reading:
    """A State, and how the rates that were saved with it compare."""

    state: State
    #: How the scheduler's own saved rate, and the optimizer's, differ from the curve; "" if they do not.
    scheduler_mismatch: str = ""
    optimizer_mismatch: str = ""
    #: Whether the curve rests on something that only the saved rates can confirm.
    unconfirmed: bool = False
    setup: Setup | None = None
    run: Ledger = field(default_factory=Ledger)

    @property
    def mismatch(self) -> str:
        return self.scheduler_mismatch or self.optimizer_mismatch


def read(evidence: Evidence, facts: Facts, config: Mapping[str, Found]) -> State:
    """The State, unless the saved rates refute it."""
    reading = weigh(evidence, facts, config)
    if reading.setup and (reading.scheduler_mismatch or (reading.mismatch and reading.unconfirmed)):
        raise ContradictionError(
            f"{reading.mismatch}, so {reading.state.scheduler} with these settings is not what the run used. "
            "Check --scheduler, --set and --processes against the run's own script."
        )
    if not reading.mismatch:
        return with_facts(reading.state, facts)
    cause = "a stock scheduler may have driven the run" if reading.setup is None else "`lrshim check` says more"
    note = f"{reading.mismatch}. lrshim follows the curve; {cause}."
    warn(f"{evidence.label}: {note}")
    return with_facts(reading.state.noting(note), facts)


def weigh(evidence: Evidence, facts: Facts, config: Mapping[str, Found]) -> Reading:
    if carried := carried_in(evidence.state):
        carrier, native = registry.named(carried.carrier)[0], evidence.state or {}
        if not carrier.matches(native):
            raise FormatError(
                f"The state lacks the keys of {carrier.name}, which carries its curve. Use an intact copy."
            )
        saved = carrier.parse(native)
        state = replace(carried.at(saved.counter), sources=FrozenMap({"curve": f"carried by {carried.carrier}"}))
        state = stated(state, facts).noting(*evidence.notes)
        return _compared(Reading(state), saved.rates, evidence)
    try:
        return _identified(evidence, facts, config)
    except ContradictionError:
        # A loop can be handed a scheduler that its saved arguments know nothing of.
        if "scheduler" not in evidence.found or _stands(evidence):
            raise
        unnamed = {k: v for k, v in evidence.found.items() if k != "scheduler" and not k.startswith(_SETTING)}
        return _identified(replace(evidence, found=unnamed), facts, config)


def _stands(evidence: Evidence) -> bool:
    try:
        return not _identified(evidence, Facts(), {}).mismatch
    except LrshimError:
        return True


def _identified(evidence: Evidence, facts: Facts, config: Mapping[str, Found]) -> Reading:
    left, origin = identify.candidates(evidence, config, facts.scheduler)
    if len(left) == 1:
        return _Reader(left[0], origin, evidence, facts, config).reading()
    has_rates = any("lr" in group for group in evidence.groups)
    suggestion = config.get("suggested") or evidence.found.get("suggested")
    suggested = [s for s in registry.named(suggestion.value) if s in left] if suggestion else []
    if suggestion and suggested and not has_rates:
        reading = _Reader(suggested[0], suggestion.origin, evidence, facts, config).reading()
        note = f"{suggestion.origin} is taken to be for today's {suggested[0].name}; --scheduler names another."
        return replace(reading, state=reading.state.noting(note))
    agreeing = {}
    for scheduler in (suggested or left) if has_rates and (suggested or evidence.state) else ():
        try:
            reading = _Reader(scheduler, "the saved rate", evidence, facts, config).reading()
        except LrshimError:
            if suggested:
                raise
            continue
        if not reading.mismatch:
            agreeing[scheduler] = reading
    if suggested and len(agreeing) == 1:
        (reading,) = agreeing.values()
        # In the warm-up, every variant agrees with the saved rate.
        if reading.state.groups[0].rate.phase_at(reading.state.position).falls:
            return reading
    raise identify.ask(left, evidence, list(agreeing))


class _Reader:
    """Reads the evidence as one scheduler's."""

    def __init__(
        self, scheduler: Scheduler, origin: str, evidence: Evidence, facts: Facts, config: Mapping[str, Found]
    ) -> None:
        self.scheduler, self.origin, self.evidence, self.facts, self.config = (
            scheduler,
            origin,
            evidence,
            facts,
            config,
        )
        self.stamp = stamp_of(evidence.state)
        self.saved = None if evidence.state is None else scheduler.parse(evidence.state)
        self.live_settings, self.live_groups = evidence.live.get(scheduler.name, ({}, []))
        self.run, self.settings = Ledger(), Ledger()

    def reading(self) -> Reading:
        scheduler, evidence, saved = self.scheduler, self.evidence, self.saved
        self._collect_run()
        self._collect_settings()
        clock = position.source_clock(scheduler, self.run)
        counter = saved.counter if saved else evidence.counter
        if counter is None:
            counter = position.starting_counter(scheduler, clock, self.run, self.settings)
        clock = position.behind_the_data(clock, counter, evidence.progress)
        step, notes = position.step_at(clock, counter, evidence.progress, self.run)
        setup = Setup(scheduler, self._settled(counter), self._groups(), clock, counter, step)
        rates = saved.rates if saved else []
        try:
            setup, known_from = scheduler.complete(setup, rates or _optimizer_rates(evidence))
            scheduler.check(setup.settings)
            state = setup.state()
            require(all(map(math.isfinite, (*state.next_rates, state.peak))), "The rate is not finite")
        except ArithmeticError as error:
            raise SettingsError(f"These settings give {scheduler.name} no rate ({error}). Check them.") from None
        sources = {"scheduler": self.origin, "position": evidence.state_origin if saved else GIVEN}
        state = replace(
            state,
            known_from=known_from,
            until=position.count(self.run, "until"),
            batch_size=int(clock.size)
            if clock.unit == "sample" and clock.per_update
            else position.count(self.run, "batch_size"),
            processes=position.count(self.run, "processes"),
            steps_per_epoch=position.count(self.run, "steps_per_epoch"),
            sources=FrozenMap({**sources, **self.settings.origins(), **self.run.origins()}),
        ).noting(*evidence.notes, *notes, *(saved.notes if saved else ()))
        on_trust = self.origin == GIVEN or self.settings.claimed or (evidence.live and not scheduler.modules)
        return _compared(Reading(state, unconfirmed=bool(on_trust), setup=setup, run=self.run), rates, evidence)

    def _collect_run(self) -> None:
        counts_samples = self.scheduler.unit == "sample"
        stamped = {name: Found(value, identify.STAMP) for name, value in self.stamp.get("facts", {}).items()}
        for name, found in (*stamped.items(), *self.evidence.found.items()):
            # Only a count of samples is tied to the batch size; and any horizon may be asked for.
            loose = name in ("until", "lr", "weight_decay") or (name == "batch_size" and not counts_samples)
            if name in (*_RUN_FACTS, "lr", "ticks"):
                self.run.record(name, found._replace(assumed=found.assumed or loose))
        for name, found in self.config.items():
            if name in (*_RUN_FACTS, "lr", "ticks") and getattr(self.facts, name, None) is None:
                self.run.claim(name, found)
        for name in (*_RUN_FACTS, "lr"):
            if (value := getattr(self.facts, name)) is not None:
                self.run.claim(name, Found(value, GIVEN), alike=lambda _: name == "batch_ramp")  # noqa: B023

    def _collect_settings(self) -> None:
        scheduler, ledger = self.scheduler, self.settings
        start = scheduler.start_setting[0]
        accepted = {*scheduler.parameters, start}

        def launched(found: Mapping[str, Found]) -> dict[str, Found]:
            named = {name.removeprefix(_SETTING): fact for name, fact in found.items() if name.startswith(_SETTING)}
            return {name: fact for name, fact in named.items() if name in accepted}

        for values, origin in (
            (self.saved.settings if self.saved else {}, self.evidence.state_origin),
            (scheduler.normalised(self.stamp.get("settings", {})), identify.STAMP),
            (self.live_settings, "the live scheduler"),
        ):
            for name in filter(accepted.__contains__, values):
                ledger.record(name, Found(values[name], origin, assumed=name == start))
        for name, found in launched(self.evidence.found).items():
            ledger.record(name, found)

        given = scheduler.normalised(self.facts.settings)
        for name in given.keys() - accepted - set(scheduler.inert):
            raise SettingsError(
                f"{scheduler.name} has no setting {name!r}. It takes {', '.join(scheduler.parameters)}."
            )
        peak = scheduler.peak_setting
        if peak and self.facts.lr is not None:
            given.setdefault(peak, self.facts.lr)
        claims = {**launched(self.config), **{k: Found(v, GIVEN) for k, v in given.items() if k in accepted}}
        for name, found in claims.items():
            ledger.claim(name, found, alike=partial(self._alike, name))

    def _alike(self, name: str, value: Any) -> bool:
        self.scheduler.check_values({name: value})
        return self.scheduler.same_setting(name, value, self.settings.values())

    def _settled(self, counter: float) -> dict[str, Any]:
        """The settings, once all that the remaining curve depends on are known and valid."""
        scheduler, unresolved = self.scheduler, self.settings.unresolved()
        known = {k: v for k, v in self.settings.values().items() if k in scheduler.parameters}
        if scheduler.default_lr_setting and is_number(self.run.get("lr")):
            known.setdefault(scheduler.default_lr_setting, self.run.get("lr"))
        scheduler.check_values(known)
        needed = list(scheduler.needed(known, counter, self.saved))
        # A default must not stand in for a value that the config sets to something unreadable.
        needed += [name for name in unresolved if scheduler.defaults.get(name) is not None]
        absent = [name for name in dict.fromkeys(needed) if name not in known]
        if not absent:
            return {**scheduler.defaults, **known}
        reasons = [unresolved[name] for name in absent if name in unresolved]
        if asking := next((reason for reason in reasons if reason.fact), None):
            raise asking
        cause = f"The curve of {scheduler.name} depends on {', '.join(absent)}, which the source does not record"
        why = f" ({'; '.join(dict.fromkeys(map(str, reasons)))})" if reasons else ""
        raise missing_settings(cause + why, {name: scheduler.describe(name) for name in absent})

    def _groups(self) -> list[dict[str, Any]]:
        scheduler, kept = self.scheduler, {*self.scheduler.group_keys, *_KEPT_OPTIONS}
        # Later layers outrank earlier ones; the last one that exists sets the number of groups.
        layers = [
            self.stamp.get("groups", []),
            self.evidence.groups,
            self.live_groups,
            self.saved.groups if self.saved else [],
        ]
        layers = [layer for layer in layers if layer] or [[{}]]
        groups: list[dict[str, Any]] = [{} for _ in layers[-1]]
        for layer in (layer for layer in layers if len(layer) == len(groups)):
            for group, options in zip(groups, layer, strict=True):
                group.update({key: amount(value, key) for key, value in options.items() if key in kept})
        if self.run.knows("weight_decay") and not any("weight_decay" in group for group in groups):
            groups = [
                {**group, "weight_decay": amount(self.run.get("weight_decay"), "weight_decay")} for group in groups
            ]

        lr = self.run.get("lr")
        bases = (
            [amount(base, "lr") for base in (lr if isinstance(lr, (list, tuple)) else [lr])] if lr is not None else []
        )
        if all("initial_lr" in group for group in groups):
            held = [group["initial_lr"] for group in groups]
            agrees = same(bases, held) or (len(bases) == 1 and any(same(bases[0], base) for base in held))
            if "lr" in self.run.claimed and bases and not agrees and not scheduler.peak_setting:
                raise contradiction("lr", self.run.entries["lr"], Found(held, self.evidence.state_origin))
        elif bases:
            require(1 in (len(groups), len(bases)) or len(groups) == len(bases), f"lr needs {len(groups)} rates")
            count = max(len(groups), len(bases))
            groups = [{**groups[i % len(groups)], "initial_lr": bases[i % len(bases)]} for i in range(count)]
        elif not scheduler.peak_setting:
            cause = str(self.run.unresolved().get("lr", f"{scheduler.name} takes its peak from the optimizer"))
            raise missing("lr", cause, "the base rate, or one for each group")
        return groups


def stated(state: State, facts: Facts) -> State:
    """Add the user's facts to a State that is already whole."""
    if facts.step not in (None, state.step) and state.clock.per_update is not None:
        raise contradiction("step", Found(facts.step, GIVEN), Found(state.step, "the source"))
    if facts.batch_size and state.clock.unit == "sample":
        if state.clock.per_update is None:
            state = state.rebatched(facts.batch_size)
        if facts.batch_size != state.clock.size:
            raise contradiction("batch_size", Found(facts.batch_size, GIVEN), Found(state.clock.size, "the source"))
    names = ("batch_size", "processes", "steps_per_epoch", "until")
    return replace(state, **{name: getattr(facts, name) for name in names if getattr(facts, name)})


def with_facts(state: State, facts: Facts) -> State:
    """Apply the facts that describe the run from here on."""
    if facts.to_batch_size and (facts.to_batch_size != state.batch_size or state.clock.ramps_after(state.position)):
        state = replace(state, until=None if facts.until else state.until).rebatched(facts.to_batch_size)
    if facts.until is not None and facts.until < state.step:
        raise SettingsError(f"until is {facts.until}, but the run is at update {state.step}. Count it from the start.")
    if facts.weight_decay is not None:
        held = max(group.options.get("weight_decay", 0) for group in state.groups)
        shares = [group.options.get("weight_decay", held) / held if held else 1 for group in state.groups]
        groups = (
            replace(group, options=FrozenMap({**group.options, "weight_decay": facts.weight_decay * share}))
            for group, share in zip(state.groups, shares, strict=True)
        )
        state = replace(state, groups=tuple(groups))
    state = replace(state, until=facts.until or state.until, processes=facts.to_processes or state.processes)
    return state if facts.groups is None else regrouped(state, facts.groups)


def _optimizer_rates(evidence: Evidence) -> list[float]:
    return [group["lr"] for group in evidence.groups if "lr" in group]


def _compared(reading: Reading, own_rates: Sequence[float], evidence: Evidence) -> Reading:
    state, held = reading.state, _optimizer_rates(evidence)
    optimizer = mismatch(state, held, "The optimizer")
    if optimizer and evidence.rates_trail:
        # Under gradient accumulation, the rate was last set several steps ago.
        earlier = (state.position - back * state.clock.size for back in range(1, 257))
        if any(not mismatch(replace(state, position=tick), held, "-") for tick in earlier if tick > -1e-9):
            optimizer = ""
    return replace(
        reading, scheduler_mismatch=mismatch(state, own_rates, "The scheduler"), optimizer_mismatch=optimizer
    )


def mismatch(state: State, saved_rates: Sequence[float], holder: str) -> str:
    """Describe the first saved rate that is not the curve's, if there is one."""
    rates = state.next_rates
    if len(rates) != len(saved_rates):
        rates = rates[:1] * len(saved_rates) if state.shares_one_curve else []
    for index, (rate, saved) in enumerate(zip(rates, saved_rates, strict=False)):
        # Recursive schedulers drift a little, and a rate that lived in a tensor has a float32's precision.
        single = is_number(saved) and struct.unpack("f", struct.pack("f", saved))[0] == saved
        if not abs(rate - saved) <= 1e-9 * state.peak + single * 3e-7 * rate:
            return f"{holder} saved the rate {saved!r} for group {index}, where the curve has {rate!r}"
    return ""
