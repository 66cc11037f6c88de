"""Puts a moved optimizer's parameters in the groups that Megatron's flags can build."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from lrshim.errors import CheckpointError
from lrshim.frameworks.megatron import history, muon, stacks
from lrshim.optimizer.kinds import MUON
from lrshim.optimizer.state import OptimizerState, ParameterGroup
from lrshim.run.run import Run
from lrshim.schedule.values import DECOUPLED, FrozenMap

NORM_DECAY = "rmsnorm_weight_decay_mult"
#: The first release that loads the reshardable form, that tells the embeddings' group apart in it, and that has
#: --rmsnorm-weight-decay-mult.
_FIRST_RELEASE, _WITH_EMBEDDINGS, _WITH_NORM_DECAY = (0, 15), (0, 19), (0, 21)


def arrange(run: Run, arguments: Mapping[str, Any]) -> OptimizerState:
    """Return the groups: with weight decay, without, and then any for RMSNorm's weights, the embeddings and Muon."""
    optimizer, weights = run.optimizer, run.weights.tensors
    muon.require_a_run_for_it(optimizer)
    of_muon = {key for group in optimizer.groups if group.kind is MUON for key in group.keys}
    shapes = {name: t.shape for name, t in weights.items() if t.is_floating and not stacks.is_buffer(name)}
    decays_qk = stacks.decays_qk_norms(arguments)
    vectors = [name for name, shape in shapes.items() if stacks.is_exempt_from_decay(name, shape, decays_qk)]
    norms = [name for name in shapes if stacks.is_rms_norm(name, arguments)]
    norms = norms if _decays_vectors(optimizer, vectors, norms) else []
    embeddings = list(filter(stacks.is_embedding, shapes)) if not of_muon and _has_an_embedding_lr(run) else []
    matrices = [name for name in shapes if name in of_muon]
    exempt = [name for name in vectors if name not in norms]
    apart = {*exempt, *norms, *embeddings, *matrices}
    optimizer = optimizer.regroup(
        [[name for name in shapes if name not in apart], exempt, *filter(None, (norms, embeddings, matrices))]
    )
    _require_shared_settings(optimizer)
    optimizer.require_one_step()
    return optimizer


def _decays_vectors(optimizer: OptimizerState, vectors: Collection[str], norms: Collection[str]) -> bool:
    decayed = {key for group in optimizer.groups if group.hyperparameters.weight_decay for key in group.keys}
    if odd := next((name for name in vectors if name in decayed and name not in norms), None):
        raise CheckpointError(
            f"The source decays {odd}, and Megatron decays no bias and no vector but RMSNorm's weights.",
            "The updates would differ, so choose another target.",
            path=optimizer.label,
        )
    return not decayed.isdisjoint(vectors)


def _has_an_embedding_lr(run: Run) -> bool:
    curves: dict[bool, set[object]] = {False: set(), True: set()}
    for group in run.optimizer.groups:
        for key in group.keys:
            origins = (origin for origin in group.origins if origin < len(run.schedule.groups))
            curves[stacks.is_embedding(key)].update(run.schedule.groups[origin].rate for origin in origins)
    return len(curves[True]) == len(curves[False]) == 1 and curves[True] != curves[False]


def _further_groups(optimizer: OptimizerState) -> list[ParameterGroup]:
    """Return the groups of RMSNorm's weights and of the embeddings, where those have their own."""
    return [group for group in optimizer.groups[2:] if group.kind is not MUON]


def _is_of_embeddings(group: ParameterGroup) -> bool:
    return bool(group.keys) and all(map(stacks.is_embedding, group.keys))


def _require_shared_settings(optimizer: OptimizerState) -> None:
    main = optimizer.groups[0].hyperparameters
    for group in _further_groups(optimizer):
        decay = group.hyperparameters.weight_decay
        if decay != main.weight_decay if _is_of_embeddings(group) else decay > main.weight_decay:
            raise CheckpointError(
                f"The source gives {group.keys[0]} a weight decay of {decay:g}, which Megatron's flags cannot give it "
                f"beside the matrices' {main.weight_decay:g}.",
                "The updates would differ, so choose another target.",
                path=optimizer.label,
            )


def options(optimizer: OptimizerState) -> tuple[FrozenMap, ...]:
    """Return the keys by which a load finds each group, apart from the group's bounds."""
    found: list[dict[str, float]] = [{"wd_mult": 1.0}, {"wd_mult": 0.0}]
    for group in _further_groups(optimizer):
        found.append({"wd_mult": 1.0, DECOUPLED: 1} if _is_of_embeddings(group) else {"wd_mult": norm_decay(optimizer)})
    found += [{"wd_mult": 1.0}] if optimizer.kind is MUON else []
    return tuple(FrozenMap({**own, "lr_mult": 1.0}) for own in found)


def norm_decay(optimizer: OptimizerState) -> float:
    """Return the weight decay of RMSNorm's weights, as a share of the matrices'."""
    norms = next((group for group in _further_groups(optimizer) if not _is_of_embeddings(group)), None)
    return norms.hyperparameters.weight_decay / optimizer.groups[0].hyperparameters.weight_decay if norms else 0.0


def require_a_release_that_loads_them(optimizer: OptimizerState, version: str | None, saved: str | None) -> None:
    """`version` is the release that the user names, and `saved` is the release that the run would go on with."""
    needs = [(_FIRST_RELEASE, "the reshardable optimizer state that lrshim writes", version)]
    if any(map(_is_of_embeddings, optimizer.groups[2:])):
        needs.append((_WITH_EMBEDDINGS, "a group with the embeddings' own learning rate", saved))
    if optimizer.kind is MUON:
        needs.append((_WITH_EMBEDDINGS, "Muon's state in this form", saved))
    if norm_decay(optimizer):
        needs.append((_WITH_NORM_DECAY, "a group with weight decay on RMSNorm's weights", saved))
    for first, what, release in reversed(needs):
        if release and history.is_before(release, first):
            raise CheckpointError(
                f"megatron-core {release} cannot load {what}.",
                f"Resume on {first[0]}.{first[1]} or later, and give that release as --to-version.",
            )
