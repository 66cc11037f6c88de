"""Collects the options of each parameter group, above all the base learning rate that the group was built with."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from lrshim.errors import MissingFactError, missing, require
from lrshim.reading.ledger import contradiction, same
from lrshim.reading.run_facts import RunFacts
from lrshim.reading.saved_lrs import Reading, optimizer_lrs
from lrshim.run.config import TrainingConfig
from lrshim.run.facts import Fact
from lrshim.run.saved_run import LiveSettings, SavedRun
from lrshim.schedule.values import DECOUPLED
from lrshim.scheduler import Parsed, Scheduler
from lrshim.scheduler.saved import require_number

_KEPT_OPTIONS = ("initial_lr", "weight_decay", "wd_mult", "beta1", "beta2", "eps", "is_decoupled_lr", DECOUPLED)


class GroupOptions(NamedTuple):
    groups: list[dict[str, Any]]
    #: True if the base learning rates are the `lr` fact, because the groups do not record their own.
    are_from_a_single_lr: bool = False


def collect(
    scheduler: Scheduler,
    saved: SavedRun,
    config: TrainingConfig,
    run: RunFacts,
    parsed: Parsed | None,
    live: LiveSettings,
) -> GroupOptions:
    launched = scheduler.launcher.built_groups(saved.scheduler.groups, _embedding_lr(saved, config))
    layers = (saved.scheduler.metadata.groups, launched, live.groups, parsed.groups if parsed else ())
    groups = _merge(layers, {*scheduler.formula.group_keys, *_KEPT_OPTIONS})
    if run.weight_decay.is_known and not any("weight_decay" in group for group in groups):
        weight_decay = require_number(run.weight_decay.value, "weight_decay")
        groups = [{**group, "weight_decay": weight_decay} for group in groups]
    return _with_base_lrs(groups, scheduler, run, saved.scheduler.origin)


def _embedding_lr(saved: SavedRun, config: TrainingConfig) -> Mapping[str, float] | None:
    fact = saved.config.embedding_lr if saved.config.embedding_lr.is_set else config.embedding_lr
    if fact.question and not saved.scheduler.groups:
        raise MissingFactError(f"{fact.question}.", "config", fix="Write its value in the config.")
    return fact.value


def _merge(layers: Iterable[Sequence[Mapping[str, Any]]], kept: Collection[str]) -> list[dict[str, Any]]:
    """Later layers outrank earlier ones, and the last layer that has any groups sets their number."""
    present = [layer for layer in layers if layer] or [[{}]]
    groups: list[dict[str, Any]] = [{} for _ in present[-1]]
    for layer in present:
        if len(layer) == len(groups):
            for group, options in zip(groups, layer, strict=True):
                group.update({key: require_number(value, key) for key, value in options.items() if key in kept})
    return groups


def _with_base_lrs(groups: list[dict[str, Any]], scheduler: Scheduler, run: RunFacts, origin: str) -> GroupOptions:
    lr, has_a_peak_setting = run.lr.value, bool(scheduler.formula.peak_setting)
    listed = lr if isinstance(lr, (list, tuple)) else [lr]
    bases = [] if lr is None else [require_number(base, "lr") for base in listed]
    if all("initial_lr" in group for group in groups):
        if bases and run.is_lr_claimed and not run.lr.is_assumed and not has_a_peak_setting:
            _require_agreement(bases, [group["initial_lr"] for group in groups], run.lr, origin)
        return GroupOptions(groups)
    if bases:
        require(1 in (len(groups), len(bases)) or len(groups) == len(bases), f"lr needs {len(groups)} learning rates")
        indexes = range(max(len(groups), len(bases)))
        return GroupOptions([{**groups[i % len(groups)], "initial_lr": bases[i % len(bases)]} for i in indexes], True)
    if not has_a_peak_setting:
        cause = str(run.lr.question or f"{scheduler.name} takes its peak from the optimizer")
        raise missing("lr", cause, "the base learning rate, or one for each group") from run.lr.question
    return GroupOptions(groups)


def _require_agreement(stated: list[float], saved: list[float], fact: Fact[Any], origin: str) -> None:
    if not (same(stated, saved) or (len(stated) == 1 and any(same(stated[0], base) for base in saved))):
        raise contradiction("lr", fact, Fact(saved, origin))


def confirm_base_lrs(reading: Reading, saved: SavedRun) -> None:
    """A script can give each group another learning rate than its launch's, so the saved values must confirm that."""
    assert reading.setup
    held, expected = optimizer_lrs(saved), reading.state.next_rates
    cause = f"{reading.setup.scheduler.name} takes each group's peak from the optimizer, which does not save it"
    if len(held) > 1 and not any(expected):
        raise missing("lr", cause, "the learning rate that each group was built with")
    if reading.optimizer_mismatch and len(held) == len(expected) and all(held) and all(expected):
        rows = zip(reading.setup.base_lrs, held, expected, strict=True)
        implied = ",".join(f"{base * saved_lr / expected_lr:.6g}" for base, saved_lr, expected_lr in rows)
        raise missing(
            "lr", f"{cause}, and the saved learning rates do not fit the launch's lr", f"they would fit {implied}"
        )
