"""Puts the state of Megatron's parameters together with the optimizer's groups, step and loss scale."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from lrshim.errors import CheckpointError
from lrshim.formats import dcp
from lrshim.formats.plan import KeyPath
from lrshim.formats.scalars import as_count
from lrshim.formats.torchfile.nodes import at, view
from lrshim.frameworks.megatron import muon, stacks
from lrshim.frameworks.megatron.distributed import opened
from lrshim.frameworks.megatron.moved_groups import NORM_DECAY
from lrshim.frameworks.megatron.torch_dist import SavedState
from lrshim.optimizer import kinds
from lrshim.optimizer.incomplete import IncompleteError
from lrshim.optimizer.kinds import Hyperparameters, OptimizerKind, Settings
from lrshim.optimizer.state import LossScale, OptimizerState, ParameterGroup, ParameterState
from lrshim.schedule.values import DECOUPLED, is_number

Values = Mapping[str, Any]


def assemble(
    folder: Path,
    state: SavedState,
    groups: Sequence[Values],
    holders: Sequence[KeyPath],
    arguments: Values,
    kind: OptimizerKind,
) -> OptimizerState:
    """`holders` are the dicts that have the optimizer's groups, and `arguments` are the run's saved `args`."""
    step, clipping = (
        _step(folder, holders) if state.parameters and kind is not kinds.SGD else 0,
        arguments.get("clip_grad"),
    )
    parameters = (replace(parameter, step=step) for parameter in state.parameters)
    return OptimizerState(
        str(folder),
        _group_parameters(folder, parameters, groups, arguments, kind),
        is_decoupled=arguments.get("decoupled_weight_decay") is not False,
        loss_scale=_loss_scale(holders[0], arguments),
        clipping=clipping if is_number(clipping) else None,
        precision=_precision(arguments),
        unread=state.unread,
        lists_members=state.is_whole,
    )


def _precision(arguments: Values) -> str | None:
    flags = {name: arguments.get(name) for name in ("bf16", "fp16")}
    if enabled := next((name for name, flag in flags.items() if flag is True), None):
        return enabled
    return "fp32" if all(flag is False for flag in flags.values()) else None


def _step(folder: Path, holders: Sequence[KeyPath]) -> int:
    """Return Adam's step. A fused Adam counts in its groups, and for torch's Megatron saves a `common_step`."""
    # The loop's own count will not do in its place, since that includes the steps that a loss scaler skipped.
    for file, holder in map(opened, holders):
        state = view(at(holder, ["state"]))
        nodes = [*at(holder, ["param_groups"]), *islice(state.values(), 1)]
        saved = (state.get("common_step"), *(view(node).get("step") for node in nodes))
        if counts := [count for count in map(as_count, map(file.plain, saved)) if count is not None]:
            return max(counts)
    raise IncompleteError("The checkpoint lacks Adam's step.", "Use another one.", path=folder)


def _loss_scale(holder: KeyPath, arguments: Values) -> LossScale | None:
    if (constant := arguments.get("loss_scale")) and is_number(constant) and _precision(arguments) != "fp32":
        return LossScale(float(constant), is_dynamic=False)
    # The scaler is saved beside the groups: in the same dict, or in the next item.
    place = holder._replace(keys=(*holder.keys[:-1], "grad_scaler"))
    if "dp_group_idx" in holder.item:
        place = holder._replace(item=holder.item.replace(".optimizer/", ".grad_scaler/"))
        if place.item not in dcp.Index(holder.path).places:
            return None
    file, node = opened(place)
    state = view(file.plain(node))
    if (scale := state.get("scale")) is None or not is_number(scale):
        return None
    window, count = as_count(arguments.get("loss_scale_window")), as_count(state.get("growth_tracker"))
    return LossScale(float(scale), True, window, 2.0, 0.5, count or 0)  # Megatron has no flags for the factors


def _settings(group: Values, arguments: Values, kind: OptimizerKind, folder: Path) -> Settings:
    if "momentum" not in group:
        return Hyperparameters(group["beta1"], group["beta2"], group["eps"], group.get("weight_decay", 0.0))
    if kind is kinds.MUON:
        return muon.read_settings(group, arguments, folder)
    return kinds.SgdSettings(
        group["momentum"], group.get("weight_decay", 0.0), float(group.get("dampening", 0)), bool(group.get("nesterov"))
    )


def _group_parameters(
    folder: Path, parameters: Iterable[ParameterState], saved: Sequence[Values], arguments: Values, kind: OptimizerKind
) -> tuple[ParameterGroup, ...]:
    """Put each parameter in its group by Megatron's own rule, since few of its formats record the members."""
    homes: dict[tuple[float, bool, bool], int] = {}
    norm_decay = arguments.get(NORM_DECAY)
    for index, group in enumerate(saved):
        share = group.get("wd_mult", 1.0)
        marks = (share if share in (0, norm_decay) else 1.0, bool(group.get(DECOUPLED)), "momentum" in group)
        has_settings = (
            "momentum" in group
            if kind is kinds.SGD or (kind is kinds.MUON and marks[2])
            else {"beta1", "beta2", "eps"} <= group.keys()
        )
        if saved[homes.setdefault(marks, index)] != group or not has_settings:
            raise CheckpointError(
                "The optimizer has groups of the script's own. The checkpoint does not say which parameters are in "
                "them.",
                path=folder,
            )
    members: list[list[ParameterState]] = [[] for _ in saved]
    decays_qk = stacks.decays_qk_norms(arguments)
    for parameter in parameters:
        share = 0.0 if stacks.is_exempt_from_decay(parameter.key, parameter.master_weights.shape, decays_qk) else 1.0
        if norm_decay is not None and stacks.is_rms_norm(parameter.key, arguments):
            share = norm_decay
        wanted = ((share, stacks.is_embedding(parameter.key)), (share, False), (1.0, False))
        choices = ((*marks, kinds.MOMENTUM_BUFFER in parameter.slots) for marks in wanted)
        members[next((homes[marks] for marks in choices if marks in homes), 0)].append(parameter)
    settings = (_settings(group, arguments, kind, folder) for group in saved)
    return tuple(ParameterGroup(own, tuple(held)) for own, held in zip(settings, members, strict=True))
