"""Finds the target's settings with which Muon makes the source's updates, or says which difference prevents that.

Every Muon keeps the same momentum buffer. They differ in how they turn that buffer into an update.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from lrshim.checkpoint.writer import CheckpointWriter, MuonRule
from lrshim.errors import CheckpointError, Problem
from lrshim.models.config import difference, require_accepted
from lrshim.models.layout import DeclaredModel
from lrshim.optimizer.kinds import ADAM_KIND, EXP_AVG, MOMENTUM_BUFFER, MUON, QKV, SPECTRAL, MuonSettings, Settings
from lrshim.optimizer.state import OptimizerState, ParameterGroup, ParameterState
from lrshim.run.run import Run
from lrshim.schedule.curve import Curve
from lrshim.schedule.state import State
from lrshim.schedule.values import FrozenMap

MATRICES, PARAMETERS, WEIGHT_DECAY = "muon-matrices", "muon-parameters", "muon-weight-decay"
#: For each setting that a target may lack: the code that accepts the difference, and the setting in words.
_SETTINGS = {
    "nesterov": ("muon-nesterov", "Nesterov momentum"),
    "ns_coefficients": ("muon-coefficients", "Newton-Schulz coefficients"),
    "ns_steps": ("muon-steps", "number of Newton-Schulz steps"),
    "scale": ("muon-scale", "scale of the update"),
    "split": (MATRICES, "split of a parameter into matrices"),
    "clips_the_update": ("muon-clipping", "clipping after it orthogonalizes"),
}


def translated(
    canonical: OptimizerState, source: DeclaredModel, target: DeclaredModel
) -> tuple[OptimizerState, tuple[Problem, ...]]:
    """Return the state with the split that gives the target's model the source's matrices, and what still differs."""
    if canonical.kind is not MUON or (settings := _muon_settings(canonical)).split not in ("", QKV):
        return canonical, ()
    keys = {key for group in canonical.groups if group.kind is MUON for key in group.keys}
    ours = _matrices(source, settings.split, keys)
    split = min(("", QKV), key=lambda split: len(_matrices(target, split, keys).keys() - ours.keys()))
    theirs, problems = _matrices(target, split, keys), []
    if odd := ours.keys() ^ theirs.keys():
        fused = max(sorted(odd), key=len)
        cause = (
            f"Muon orthogonalizes {' and '.join(fused)} as one matrix in the "
            f"{'source' if fused in ours else 'target'}, and apart on the other side. No setting changes that."
        )
        problems.append(difference(MATRICES, cause))
    elif settings.scale != SPECTRAL and (
        turned := next((parts for parts in ours if ours[parts] != theirs[parts]), None)
    ):
        problems.append(_transposed(turned[0]))
    groups = (
        replace(group, hyperparameters=own._replace(split=split))
        if isinstance(own := group.hyperparameters, MuonSettings)
        else group
        for group in canonical.groups
    )
    return replace(canonical, groups=tuple(groups)), tuple(problems)


def _matrices(model: DeclaredModel, split: str, keys: Collection[str]) -> dict[tuple[str, ...], tuple[int, ...]]:
    """Return the shape of each matrix that Muon orthogonalizes, by the canonical parameters that it is made of."""
    found: dict[tuple[str, ...], tuple[int, ...]] = {}
    for parameter in model.layout.parameters(model.config):
        if parameter.sources[0] not in keys:
            continue
        if split and parameter.sources[0].endswith(".q.weight"):
            found |= {(source,): shape for source, shape in zip(parameter.sources, parameter.shapes, strict=True)}
        else:
            found[parameter.sources] = parameter.shape
    return found


def _transposed(name: str) -> Problem:
    cause = f"The target has {name} transposed, and the source's Muon scales an update by the ratio of rows to columns."
    return difference(_SETTINGS["scale"][0], cause)


def differences_of_a_map(source: OptimizerState, moved: OptimizerState) -> Iterator[Problem]:
    """For a map that was inferred from the weights: yield a difference if Muon's matrices have other shapes."""

    def shapes(optimizer: OptimizerState) -> dict[str, tuple[int, ...]]:
        return {p.key: p.master_weights.shape for g in optimizer.groups if g.kind is MUON for p in g.parameters}

    ours, theirs = Counter(shapes(source).values()), shapes(moved)
    if not (changed := Counter(theirs.values()) - ours):
        return
    name = next(key for key, shape in theirs.items() if shape in changed)
    if Counter(tuple(sorted(s)) for s in theirs.values()) != Counter(tuple(sorted(s)) for s in ours.elements()):
        yield difference(
            MATRICES, f"The target's {name} is not one of the matrices that the source's Muon orthogonalizes."
        )
    elif _muon_settings(source).scale != SPECTRAL:
        yield _transposed(name)


def fit_to_target(
    run: Run, writer: CheckpointWriter, accepted: Collection[str], found: Sequence[Problem] = ()
) -> tuple[Run, tuple[str, ...]]:
    """Return the run with the target's Muon, and notes. `found` has the differences that the model's map has shown."""
    optimizer = run.optimizer
    if optimizer.kind is not MUON:
        return run, ()
    wanted = _muon_settings(optimizer)
    rule = writer.muon_rule(wanted, _lr_ratio(run))
    problems = [*found, *_setting_differences(wanted, rule.settings)]
    # A constant factor on the update is the same as one on the learning rate, with the weight decay divided by it.
    factor = wanted.scale_factor / rule.settings.scale_factor if wanted.scale == rule.settings.scale else 1.0
    groups = [
        replace(
            group, hyperparameters=rule.settings._replace(momentum=own.momentum, weight_decay=own.weight_decay / factor)
        )
        if isinstance(own := group.hyperparameters, MuonSettings)
        else group
        for group in optimizer.groups
    ]
    optimizer, reassigned = _reassigned(replace(optimizer, groups=tuple(groups)), rule)
    notes = require_accepted([*problems, *reassigned], accepted, optimizer.label)
    if not math.isclose(factor, 1):
        notes += (
            f"The target's Muon scales its update by another factor. For the same update, Muon's learning rate is "
            f"{factor:g} times the source's, and its weight decay is divided by that.",
        )
        run = replace(run, schedule=_with_scaled_lrs(run, factor))
    return run.with_optimizer(optimizer), notes


def _muon_settings(optimizer: OptimizerState) -> MuonSettings:
    first, *others = (g.hyperparameters for g in optimizer.groups if isinstance(g.hyperparameters, MuonSettings))
    if any(other._replace(momentum=first.momentum, weight_decay=first.weight_decay) != first for other in others):
        cause = "Muon's groups have different update rules, and lrshim moves only one."
        raise CheckpointError(cause, path=optimizer.label)
    return first


def _setting_differences(wanted: MuonSettings, closest: MuonSettings) -> Iterator[Problem]:
    for name, (code, words) in _SETTINGS.items():
        ours, theirs = getattr(wanted, name), getattr(closest, name)
        if ours != theirs:
            shown = ("none" if value == "" else value for value in (ours, theirs))
            yield difference(
                code, "Muon's {} is {} in the source, and can only be {} in the target.".format(words, *shown)
            )


def _schedule_groups(run: Run, is_muon: bool) -> set[int]:
    own = (group for group in run.optimizer.groups if (group.kind is MUON) == is_muon and group.parameters)
    return {origin for group in own for origin in group.origins if origin < len(run.schedule.groups)}


def _lr_ratio(run: Run) -> float:
    """Return Muon's learning rate as a multiple of Adam's, or 1 if that is not one number."""
    schedule = run.schedule
    position = schedule.clock.advance(schedule.position, 1)
    muon, adam = ({schedule.groups[i].rate.at(position) for i in _schedule_groups(run, own)} for own in (True, False))
    return float(min(muon) / min(adam)) if len(muon) == len(adam) == 1 and min(adam) and min(muon) else 1.0


def _with_scaled_lrs(run: Run, factor: float) -> State:
    groups = list(run.schedule.groups)
    if len(groups) != len({origin for group in run.optimizer.groups for origin in group.origins}):
        raise CheckpointError("The schedule does not have the optimizer's groups.", "Leave out --groups.")
    for index in _schedule_groups(run, is_muon=True):
        options = {k: v * factor if k == "lr" or k.endswith("_lr") else v for k, v in groups[index].options.items()}
        rate = groups[index].rate.scaled(factor)
        # A target with one learning rate needs Adam's very curve, and not one that is a rounding error away.
        rate = next((group.rate for group in run.schedule.groups if _are_close(group.rate, rate)), rate)
        groups[index] = replace(groups[index], rate=rate, options=FrozenMap(options))
    return replace(run.schedule, groups=tuple(groups), settings=FrozenMap())


def _are_close(one: Curve, other: Curve) -> bool:
    return len(one.phases) == len(other.phases) and all(
        ours.scaled(0) == theirs.scaled(0)
        and all(math.isclose(getattr(ours, n), getattr(theirs, n), rel_tol=1e-14) for n in ("offset", "scale", "clamp"))
        for ours, theirs in zip(one.phases, other.phases, strict=True)
    )


def _reassigned(optimizer: OptimizerState, rule: MuonRule) -> tuple[OptimizerState, list[Problem]]:
    """Return the state with each parameter on the optimizer that the target gives it, and what that changes."""
    muon = next(group for group in optimizer.groups if group.kind is MUON)
    adams = [group for group in optimizer.groups if group.kind is not MUON]
    adam = max(adams, key=lambda group: any(len(p.master_weights.shape) > 1 for p in group.parameters), default=None)
    members: dict[tuple[Settings, tuple[int, ...]], list[ParameterState]] = {}
    causes: dict[str, str] = {}
    for group in optimizer.groups:
        for parameter in group.parameters:
            home, shape = group, parameter.master_weights.shape
            if (is_muon := rule.takes(parameter.key, shape)) not in (None, group.kind is MUON):
                if adam is None:
                    cause = f"The target trains {parameter.key} with Adam, and the source has no Adam."
                    raise CheckpointError(cause, "Choose another target.", path=optimizer.label)
                home, parameter = (muon if is_muon else adam), _switched(parameter, bool(is_muon))
                causes.setdefault(
                    PARAMETERS,
                    f"The source trains {parameter.key} with {group.kind.name}, and the target with {home.kind.name}. "
                    + ("Its exp_avg becomes Muon's momentum." if is_muon else "Its moments start at 0."),
                )
            settings, decay = home.hyperparameters, muon.hyperparameters.weight_decay
            if rule.has_one_weight_decay and len(shape) > 1 and settings.weight_decay != decay:
                if not math.isclose(settings.weight_decay, decay, rel_tol=1e-9):
                    causes.setdefault(
                        WEIGHT_DECAY,
                        f"The target has one weight decay for all matrices. Muon's needs {decay:g}, and the source "
                        f"gives {parameter.key} {settings.weight_decay:g}.",
                    )
                settings = settings._replace(weight_decay=decay)
            members.setdefault((settings, home.origins), []).append(parameter)
    groups = (ParameterGroup(settings, tuple(own), origins) for (settings, origins), own in members.items())
    muon_first = tuple(sorted(groups, key=lambda group: group.kind is not MUON))
    return replace(optimizer, groups=muon_first), [difference(code, cause) for code, cause in causes.items()]


def _switched(parameter: ParameterState, to_muon: bool) -> ParameterState:
    if to_muon:
        return replace(parameter, slots={MOMENTUM_BUFFER: parameter.slot_or_zeros(EXP_AVG)})
    return replace(parameter, slots={}).with_all_slots(ADAM_KIND)
