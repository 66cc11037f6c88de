"""Reads a source's snapshot as the state of one given scheduler."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from lrshim.errors import MissingFactError, SettingsError, missing, missing_settings, require
from lrshim.reading import identify, position, releases
from lrshim.reading.ledger import GIVEN, Ledger, contradiction, same
from lrshim.reading.saved_rates import Reading, compared, optimizer_rates
from lrshim.run import facts, ticks
from lrshim.run.facts import SETTING, Fact
from lrshim.run.given import Given
from lrshim.run.snapshot import Live, Snapshot
from lrshim.schedule.clock import NO_LEAD, Clock
from lrshim.schedule.epochs import by_updates
from lrshim.schedule.values import DECOUPLED, FrozenMap, is_number
from lrshim.scheduler import Scheduler, Setup
from lrshim.scheduler.saved import require_number

_RUN_FACTS = ("batch_size", "batch_ramp", "processes", "steps_per_epoch", "step", "until", "weight_decay", "lr")
_KEPT_OPTIONS = ("initial_lr", "weight_decay", "wd_mult", "beta1", "beta2", "eps", "is_decoupled_lr", DECOUPLED)


class Interpreter:
    def __init__(
        self, scheduler: Scheduler, origin: str, snapshot: Snapshot, given: Given, config: Mapping[str, Fact]
    ) -> None:
        self.scheduler, self.origin, self.given = scheduler, origin, given
        self.stamp = snapshot.slot.stamp
        self.saved = None if snapshot.slot.state is None else scheduler.saved.parse(snapshot.slot.state)
        self.release = releases.of_source(scheduler, snapshot, given, config)
        step = snapshot.progress.iteration or given.step
        counter = snapshot.progress.samples or (self.saved.counter if self.saved else None)
        among = (
            self.release.value
            if self.release
            else releases.by_counters(scheduler, {**config, **snapshot.launch}, step, counter)
        )
        self.snapshot = replace(snapshot, launch=releases.settled(snapshot.launch, among))
        self.config = releases.settled(config, among)
        self.live_settings, self.live_groups = snapshot.live.get(scheduler.name, Live({}, ()))
        self.run, self.settings = Ledger(), Ledger()
        #: Whether the peak is the launch's lr, which a script can replace for each group.
        self.assumes_launch_lr = False

    def reading(self) -> Reading:
        scheduler, snapshot, saved = self.scheduler, self.snapshot, self.saved
        self._collect_run()
        self._collect_settings()
        counter = saved.counter if saved else snapshot.counter
        by_one = scheduler.formula.unit == "sample" and ticks.is_stepped_by_one(snapshot, counter or 0, self.given.step)
        clock = Clock() if by_one else position.source_clock(scheduler, self.run)
        if counter is None:
            counter = position.starting_counter(scheduler, clock, self.run, self.settings)
        clock = position.behind_the_data(clock, counter, snapshot.progress)
        epochs = None
        if scheduler.formula.unit == "step":
            steps_per_epoch = position.count(self.run, "steps_per_epoch")
            epochs = ticks.by_epochs(snapshot, counter / clock.size, steps_per_epoch, self.given.step)
        step, notes = (
            (int(counter // clock.size), [])
            if epochs
            else position.step_at(clock, counter, snapshot.progress, self.run)
        )
        if by_one:
            notes.append("The counters show that the scheduler was stepped by 1 an update, not by samples.")
        if epochs or (scheduler.formula.often_stepped_by_epoch and counter):
            notes += ticks.assumptions(snapshot, epochs, self.given)
        release = self.release.value[-1] if self.release else None
        setup = Setup(scheduler, self._settled(counter), self._groups(), clock, counter, step, release=release)
        rates = saved.rates if saved else []
        try:
            setup, known_from = scheduler.saved.complete_setup(setup, rates or optimizer_rates(snapshot))
            scheduler.formula.check_constraints(setup.settings)
            state = setup.state()
            require(all(map(math.isfinite, (*state.next_rates, state.peak))), "The rate is not finite")
        except ArithmeticError as error:
            raise SettingsError(f"These settings give {scheduler.name} no rate ({error}). Check them.") from None
        sources = {"scheduler": self.origin, "position": snapshot.slot.origin if saved else GIVEN}
        sources |= {"from_version": self.release.origin} if self.release else {}
        state = replace(
            state,
            from_version=str(release) if release else None,
            known_from=known_from,
            history_from=self._history_from(step),
            until=position.count(self.run, "until"),
            batch_size=int(clock.size)
            if clock.unit == "sample" and clock.per_update
            else position.count(self.run, "batch_size"),
            processes=position.count(self.run, "processes"),
            steps_per_epoch=position.count(self.run, "steps_per_epoch"),
            sources=FrozenMap({**sources, **self.settings.origins(), **self.run.origins()}),
        ).noting(*snapshot.notes, *notes, *(saved.notes if saved else ()))
        state = replace(state, lead=NO_LEAD if epochs else position.lead_of(state, snapshot.progress))
        if state.until and self.given.until is None:
            # The launch's length counts iterations, and the skipped ones among them were no updates.
            state = replace(state, until=max(1, state.until - state.lead.updates))
        on_trust = self.origin == GIVEN or self.settings.claimed or (snapshot.live and not scheduler.live.modules)
        reading = compared(Reading(state, unconfirmed=bool(on_trust), setup=setup), rates, snapshot)
        if self.assumes_launch_lr:
            self._confirm_bases(reading, setup)
        return replace(reading, state=by_updates(reading.state, *epochs), by_epochs=True) if epochs else reading

    def _history_from(self, step: int) -> int:
        """A conversion describes only what is to come, and a launch that overrides the curve may have changed it."""
        launch = facts.known(self.snapshot.launch)
        if "exported" in self.stamp.get("facts", {}) or launch.get("policy") == "launch":
            return step
        return min(step, launch.get("replanned_at") or 0)

    def _confirm_bases(self, reading: Reading, setup: Setup) -> None:
        held, rates = optimizer_rates(self.snapshot), reading.state.next_rates
        cause = f"{self.scheduler.name} takes each group's peak from the optimizer, which does not save it"
        if len(held) > 1 and not any(rates):
            raise missing("lr", cause, "the rate that each group was built with")
        if reading.optimizer_mismatch and len(held) == len(rates) and all(held) and all(rates):
            bases = (base * saved / rate for base, saved, rate in zip(setup.base_lrs, held, rates, strict=True))
            implied = ",".join(f"{base:.6g}" for base in bases)
            raise missing("lr", f"{cause}, and the saved rates do not fit the launch's lr", f"they would fit {implied}")

    def _collect_run(self) -> None:
        counts_samples = self.scheduler.formula.unit == "sample"
        stamped = {name: Fact(value, identify.STAMP) for name, value in self.stamp.get("facts", {}).items()}
        # A scheduler that has counted a multiple of the optimizer's steps ticks that often an update.
        shown = (
            None if self.snapshot.own_loop or "processes" in self.snapshot.launch else ticks.per_update(self.snapshot)
        )
        counted = {"processes": shown} if shown and shown.value > 1 else {}
        for name, found in (*stamped.items(), *self.snapshot.launch.items(), *counted.items()):
            # Only a count of samples is tied to the batch size; and any horizon may be asked for.
            loose = name in ("until", "lr", "weight_decay") or (name == "batch_size" and not counts_samples)
            if name in (*_RUN_FACTS, "ticks_per_update"):
                self.run.record(name, found._replace(assumed=found.assumed or loose))
        for name, found in self.config.items():
            if name in (*_RUN_FACTS, "ticks_per_update") and getattr(self.given, name, None) is None:
                self.run.claim(name, found)
        for name in _RUN_FACTS:
            if (value := getattr(self.given, name)) is not None:
                self.run.claim(name, Fact(value, GIVEN), alike=lambda _: name == "batch_ramp")  # noqa: B023

    def _collect_settings(self) -> None:
        scheduler, ledger = self.scheduler, self.settings
        start = scheduler.formula.start_setting[0]
        accepted = {*scheduler.formula.setting_names, start}

        def launched(found: Mapping[str, Fact]) -> dict[str, Fact]:
            named = {name.removeprefix(SETTING): fact for name, fact in found.items() if name.startswith(SETTING)}
            return {name: fact for name, fact in named.items() if name in accepted}

        for values, origin in (
            (self.saved.settings if self.saved else {}, self.snapshot.slot.origin),
            (scheduler.formula.normalise(self.stamp.get("settings", {})), identify.STAMP),
            (self.live_settings, "the live scheduler"),
        ):
            for name in filter(accepted.__contains__, values):
                ledger.record(name, Fact(values[name], origin, assumed=name == start))
        for name, found in launched(self.snapshot.launch).items():
            ledger.record(name, found)

        stated = scheduler.formula.normalise(self.given.settings)
        for name in stated.keys() - accepted - set(scheduler.formula.ignored_arguments):
            raise SettingsError(
                f"{scheduler.name} has no setting {name!r}. It takes {', '.join(scheduler.formula.setting_names)}."
            )
        peak = scheduler.formula.peak_setting
        if peak and self.given.lr is not None:
            stated.setdefault(peak, self.given.lr)
        claims = {**launched(self.config), **{k: Fact(v, GIVEN) for k, v in stated.items() if k in accepted}}
        for name, found in claims.items():
            ledger.claim(name, found, alike=partial(self._alike, name))

    def _alike(self, name: str, value: Any) -> bool:
        self.scheduler.formula.check_values({name: value})
        return self.scheduler.saved.is_equivalent(name, value, self.settings.values())

    def _settled(self, counter: float) -> dict[str, Any]:
        """The settings, once all that the remaining curve depends on are known and valid."""
        scheduler, unresolved = self.scheduler, self.settings.unresolved()
        known = {k: v for k, v in self.settings.values().items() if k in scheduler.formula.setting_names}
        if scheduler.formula.default_lr_setting and is_number(self.run.get("lr")):
            known.setdefault(scheduler.formula.default_lr_setting, self.run.get("lr"))
        scheduler.formula.check_values(known)
        needed = list(scheduler.saved.needed_settings(known, counter, self.saved))
        # A default must not stand in for a value that the config sets to something unreadable.
        needed += [
            name
            for name, why in unresolved.items()
            if scheduler.formula.defaults.get(name) is not None
            or (
                why.variables is not None
                and name in scheduler.formula.defaults
                and name not in scheduler.formula.non_lr_settings
            )
        ]
        absent = [name for name in dict.fromkeys(needed) if name not in known]
        if not absent:
            return {**scheduler.formula.defaults, **known}
        reasons = [unresolved[name] for name in absent if name in unresolved]
        if asking := next((reason for reason in reasons if reason.fact), None):
            raise asking
        cause = f"The curve of {scheduler.name} depends on {', '.join(absent)}, which the source does not record"
        why = f" ({'; '.join(dict.fromkeys(map(str, reasons)))})" if reasons else ""
        raise missing_settings(cause + why, {name: scheduler.formula.describe_setting(name) for name in absent})

    def _groups(self) -> list[dict[str, Any]]:
        scheduler, kept = self.scheduler, {*self.scheduler.formula.group_keys, *_KEPT_OPTIONS}
        decoupled = self.snapshot.launch.get("decoupled") or self.config.get("decoupled")
        if decoupled and not decoupled.is_known:
            if not self.snapshot.slot.groups:
                raise MissingFactError(f"{decoupled.value}. Write its value in the config.", "config")
            decoupled = None
        launched = scheduler.launcher.built_groups(self.snapshot.slot.groups, decoupled and decoupled.value)
        # Later layers outrank earlier ones; the last one that exists sets the number of groups.
        layers: list[Sequence[Mapping[str, Any]]] = [
            self.stamp.get("groups", []),
            launched,
            self.live_groups,
            self.saved.groups if self.saved else [],
        ]
        layers = [layer for layer in layers if layer] or [[{}]]
        groups: list[dict[str, Any]] = [{} for _ in layers[-1]]
        for layer in (layer for layer in layers if len(layer) == len(groups)):
            for group, options in zip(groups, layer, strict=True):
                group.update({key: require_number(value, key) for key, value in options.items() if key in kept})
        if self.run.knows("weight_decay") and not any("weight_decay" in group for group in groups):
            groups = [
                {**group, "weight_decay": require_number(self.run.get("weight_decay"), "weight_decay")}
                for group in groups
            ]

        lr = self.run.get("lr")
        bases = (
            [require_number(base, "lr") for base in (lr if isinstance(lr, (list, tuple)) else [lr])]
            if lr is not None
            else []
        )
        if all("initial_lr" in group for group in groups):
            held = [group["initial_lr"] for group in groups]
            agrees = same(bases, held) or (len(bases) == 1 and any(same(bases[0], base) for base in held))
            is_stated = "lr" in self.run.claimed and not self.run.entries["lr"].assumed
            if is_stated and bases and not agrees and not scheduler.formula.peak_setting:
                raise contradiction("lr", self.run.entries["lr"], Fact(held, self.snapshot.slot.origin))
        elif bases:
            require(1 in (len(groups), len(bases)) or len(groups) == len(bases), f"lr needs {len(groups)} rates")
            count = max(len(groups), len(bases))
            from_groups = self.settings.get(
                scheduler.formula.peak_setting
            ) is None and not scheduler.formula.defaults.get(scheduler.formula.peak_setting)
            self.assumes_launch_lr = from_groups and self.given.lr is None
            groups = [{**groups[i % len(groups)], "initial_lr": bases[i % len(bases)]} for i in range(count)]
        elif not scheduler.formula.peak_setting:
            cause = str(self.run.unresolved().get("lr", f"{scheduler.name} takes its peak from the optimizer"))
            raise missing("lr", cause, "the base rate, or one for each group")
        return groups
