"""Chooses one of the schedulers in a file, and finds the optimizer that this scheduler drives."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import permutations
from typing import NamedTuple

from lrshim.checkpoint import muon_pair
from lrshim.checkpoint.contents import USUAL_KEYS, Contents, SavedOptimizer, SavedScheduler
from lrshim.errors import CheckpointError
from lrshim.optimizer.kinds import ADAM_KIND, MUON
from lrshim.optimizer.recognition import DECLARED

_COMMON_WORDS = re.compile(r"sched(ul(er?)s?)?|optim(i[sz]ers?)?|opt|states?|dict|lr|param|base|groups?|pytorch")


class Pair(NamedTuple):
    #: The copies of one scheduler's state.
    schedulers: tuple[SavedScheduler, ...]
    optimizers: tuple[SavedOptimizer, ...]
    doubt: str = ""
    notes: tuple[str, ...] = ()
    #: For Muon beside Adam: each one's number of groups. Both schedulers then have the state for all groups.
    group_counts: tuple[int, ...] = ()


def choose_pair(contents: Contents, choice: str = "") -> Pair:
    everyone = contents.schedulers
    if not choice and not any(scheduler.is_named for scheduler in everyone):
        hint = f"If {_names(everyone)} is its scheduler, add that place to the path."
        return Pair((), contents.optimizers, notes=(hint,) if everyone else ())
    if not choice and (together := muon_beside_adam(contents)):
        return together
    chosen = _chosen(contents, choice)
    others = _names(s for s in everyone if s not in chosen)
    notes = (
        (f"This is the scheduler at #{chosen[0].name}; the file also has {others}.",) if others and not choice else ()
    )
    driven: list[SavedOptimizer] = []
    for scheduler in chosen:
        if (own := _driven(scheduler, everyone, contents.optimizers)) is None:
            names = ", ".join(dict.fromkeys(optimizer.name for optimizer in contents.optimizers))
            doubt = (
                f"Neither names nor learning rates show which of {names} the scheduler at "
                f"{scheduler.name or 'its top'} drives"
            )
            return Pair(chosen, (), doubt, notes)
        driven += [optimizer for optimizer in own if optimizer not in driven]
    return Pair(chosen, tuple(driven), "", notes)


def muon_beside_adam(contents: Contents) -> Pair | None:
    """Return Muon and Adam as one optimizer, if there is no other and their schedulers differ only in their groups."""
    optimizers = sorted(contents.optimizers, key=lambda optimizer: optimizer.summary.kind != MUON.name)
    if [DECLARED.get(o.summary.kind) for o in optimizers] != [MUON, ADAM_KIND] or len(contents.schedulers) != 2:
        return None
    fitting = [
        pair
        for pair in permutations(contents.schedulers)
        if all(_fits(scheduler.state, optimizer) for scheduler, optimizer in zip(pair, optimizers, strict=True))
    ]
    # If both orders fit, the two states have the same learning rates, and so either will do.
    state = muon_pair.joined_state(fitting[0][0].state, fitting[0][1].state) if fitting else None
    if state is None:
        return None
    return Pair(
        tuple(scheduler._replace(state=state) for scheduler in fitting[0]),
        tuple(optimizer._replace(label=optimizers[0].label) for optimizer in optimizers),
        group_counts=tuple(len(optimizer.groups) for optimizer in optimizers),
    )


def _names(schedulers: Iterable[SavedScheduler]) -> str:
    return ", ".join(dict.fromkeys(f"#{scheduler.name}" for scheduler in schedulers))


def _chosen(contents: Contents, choice: str) -> tuple[SavedScheduler, ...]:
    everyone = contents.schedulers
    if choice:
        if chosen := tuple(scheduler for scheduler in everyone if scheduler.name == choice):
            return chosen
        there = f"Choose one of {_names(everyone)}." if everyone else "The file holds none that lrshim knows."
        raise CheckpointError(f"There is no scheduler at #{choice}.", there, path=contents.label)
    under_usual_keys = (tuple(s for s in everyone if s.name.partition(".")[0] == key) for key in USUAL_KEYS)
    chosen = next(filter(None, under_usual_keys), tuple(s for s in everyone if s.is_named))
    # Copies under one name are the ranks' own, and are compared as such.
    states = {scheduler.name: scheduler.state for scheduler in reversed(chosen)}
    if any(state != chosen[0].state for state in states.values()):
        raise CheckpointError(
            "The file holds several schedulers.",
            f"Choose one by adding its place to the path: {_names(chosen)}.",
            path=contents.label,
        )
    return chosen


def _tag(name: str) -> tuple[str, ...]:
    """Return the words that set a name apart, such as ("g",) for both scheduler_g and optimizerG."""
    return tuple(re.findall(r"[^\W_]+", _COMMON_WORDS.sub(" ", name.lower())))


def _driven(
    scheduler: SavedScheduler, everyone: Sequence[SavedScheduler], optimizers: Sequence[SavedOptimizer]
) -> list[SavedOptimizer] | None:
    """Return the optimizers that a scheduler drives, or None if that is not certain."""
    rivals = [other for other in everyone if other.name != scheduler.name and _tag(other.name) != _tag(scheduler.name)]
    by_name = {optimizer.name: optimizer for optimizer in reversed(optimizers)}
    names = _by_name_or_lr(scheduler, rivals, by_name) or _by_elimination(scheduler, rivals, by_name)
    return None if names is None else [optimizer for optimizer in optimizers if optimizer.name in names]


def _by_name_or_lr(
    scheduler: SavedScheduler, rivals: Sequence[SavedScheduler], optimizers: Mapping[str, SavedOptimizer]
) -> list[str]:
    named = [name for name in optimizers if _tag(name) == _tag(scheduler.name)]
    fitting = [name for name in optimizers if _fits(scheduler.state, optimizers[name])]
    if len(named) == 1 and (named[0] in fitting or not fitting):
        return named
    if len(fitting) == 1 and not any(_fits(rival.state, optimizers[fitting[0]]) for rival in rivals):
        return fitting
    return _chain(optimizers) if not fitting and not _tag(scheduler.name) else []


def _chain(names: Iterable[str]) -> list[str]:
    """Several optimizers can be chained into one, which is then saved as a list."""
    chain = [name for name in names if name.startswith("optimizer.") and all(map(str.isdigit, _tag(name)))]
    return chain if len(chain) > 1 else []


def _by_elimination(
    scheduler: SavedScheduler, rivals: Sequence[SavedScheduler], names: Collection[str]
) -> list[str] | None:
    unclaimed = [name for name in names if all(_tag(name) != _tag(rival.name) for rival in rivals)]
    if not unclaimed or (len(names) == 1 and not rivals and not _is_anothers(scheduler, unclaimed[0])):
        return unclaimed
    return None


def _is_anothers(scheduler: SavedScheduler, optimizer: str) -> bool:
    """For an optimizer whose learning rates do not fit the scheduler: True if their names differ too."""
    return "base_lrs" in scheduler.state and bool(_tag(scheduler.name) and _tag(optimizer))


def _fits(state: Mapping[str, object], optimizer: SavedOptimizer) -> bool:
    """True if the learning rates that a scheduler saved are this optimizer's."""
    keys = {"base_lrs": "initial_lr", "_last_lr": "lr"}
    held = {key: [group.options.get(option) for group in optimizer.groups] for key, option in keys.items()}
    return not state.keys().isdisjoint(("base_lrs", "_schedulers")) and all(
        state.get(key, rates) == rates for key, rates in held.items()
    )
