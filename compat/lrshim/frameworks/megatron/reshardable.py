"""Puts the optimizer's state in a torch_dist checkpoint, in the form that loads at any parallelism."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from lrshim.checkpoint.writer import TargetRequirements
from lrshim.formats import tensors
from lrshim.formats.dcp_items import Items
from lrshim.formats.plan import Assign, Edit, KeyPath, PutItems, Replace
from lrshim.formats.scalars import as_count
from lrshim.formats.tensors import Shape, Tensor
from lrshim.frameworks.megatron import distributed, flags, groups, model_flags, moved_groups, muon, stacks
from lrshim.frameworks.megatron.distributed import COMMON_FILE, lacks_common_state
from lrshim.optimizer import kinds
from lrshim.optimizer.state import LossScale, join_shards
from lrshim.run.exported import Export
from lrshim.run.launch_record import Requirements
from lrshim.run.run import Run
from lrshim.schedule.values import DECOUPLED

_FORM = "fully_reshardable"
#: Megatron passes a group's keys on to Muon's update, and takes these settings from its flags.
_NOT_IN_MUONS_GROUPS = ("nesterov", "ns_coefficients", "ns_steps", "adjust_lr_fn", "step", "bias_correction")
_FLAGS = {"is_expert_parallel": False, "is_decoupled_lr": False, "default_config": True, "bias_correction": True}


def _precision(run: Run) -> str:
    """A load casts float32 weights, so with such weights the run goes on in the source's precision."""
    dtypes = {tensor.dtype for tensor in run.weights.tensors.values()}
    if "bfloat16" in dtypes:
        return "bf16"
    return "fp16" if "float16" in dtypes else next(iter(run.optimizer.half_precision), "fp32")


def _loss_scale(run: Run) -> LossScale | None:
    return run.optimizer.loss_scale if _precision(run) == "fp16" else None


def expert_parallel(run: Run) -> int | None:
    """Return the expert parallelism to write for. Above 1 the experts have a second optimizer, with its own groups."""
    if not any(".experts." in name for name in run.weights.tensors):
        return None
    return run.settings.expert_parallel or as_count(run.settings.loop_state.get("expert_model_parallel_size")) or 1


def requirements(run: Run) -> TargetRequirements:
    precision, scale, weights = _precision(run), _loss_scale(run), run.weights.tensors
    # Unless it is told, Megatron pads the vocabulary anew for each parallelism, and loads the added rows as zeros.
    rows = next((tensor.shape[0] for name, tensor in weights.items() if name.endswith("word_embeddings.weight")), None)
    model = model_flags.settings_of(run.model.settings) if run.model else {}
    if share := moved_groups.norm_decay(run.optimizer):
        model[moved_groups.NORM_DECAY] = share
    is_adam, built = run.optimizer.kind is kinds.ADAM_KIND, muon.arguments_for(run.optimizer)
    model |= model_flags.settings_of(built)
    loading = {
        **model_flags.flags_of(model),
        **({"--vocab-size": rows, "--make-vocab-size-divisible-by": 1} if run.model else {}),
        # Trainer averages over all of a step's tokens, and Megatron otherwise over each micro-batch's.
        "--calculate-per-token-loss": True if run.model and run.settings.averages_over_tokens else None,
        "--expert-model-parallel-size": expert_parallel(run),
        "--use-distributed-optimizer": is_adam or None,
        "--ckpt-format": "torch_dist",
        "--no-load-rng": True,
        f"--{precision}": None if precision == "fp32" else True,
        # Megatron loads a dynamic scale and its count. The window, and a static scale, come from the launch.
        "--loss-scale": scale.scale if scale and not scale.is_dynamic else None,
        "--loss-scale-window": scale.growth_interval or None if scale and scale.is_dynamic else None,
        "--padded-vocab-size": rows,
        "--clip-grad": run.optimizer.clipping,
    }
    return TargetRequirements(
        loading={flag: value for flag, value in loading.items() if value is not None},
        recorded=Requirements(
            moved=True,
            precision=precision,
            vocabulary=rows,
            expert_parallel=expert_parallel(run),
            model=model,
            optimizer=built.get("optimizer"),
        ),
    )


def edits(folder: Path, top: KeyPath, run: Run, export: Export) -> Iterator[Edit]:
    items = Items(folder)
    shapes = {name: items.tensor(name).shape for name in stacks.weight_names(items, with_copies=True)}
    state = {(name,): tensor for name, tensor in stacked_state(shapes, run)}
    yield PutItems(folder, state, "the optimizer's state and the master weights")
    common = common_state(run, export, distributed.saved(top, "content_metadata"))
    counter = {"iteration": flags.iteration(export.setup)}
    if lacks_common_state(top):
        yield Replace(KeyPath(top.path / COMMON_FILE), {**common, **counter, "checkpoint_version": 3.0}, "new")
        return
    yield from (Replace(top.below(key), value, f"{key}: new") for key, value in common.items())
    yield Assign(top, counter, add=True)


def stacked_state(shapes: Mapping[str, Shape], run: Run) -> Iterator[tuple[str, Tensor]]:
    """Yield each slot and the master weights with all layers in one tensor. `shapes` has the stacked weights'."""
    by_key = {p.key: p.with_all_slots(group.kind) for group in run.optimizer.groups for p in group.parameters}
    # Only a lone Adam is distributed. Muon and the Adam beside it have master weights only in half precision, under
    # another name.
    master = "param" if run.optimizer.kind is kinds.ADAM_KIND else "" if _precision(run) == "fp32" else "fp32_param"
    first_names = {second: name for name, second in stacks.SECOND_NAMES.items() if name in shapes}
    for name, shape in shapes.items():
        layers = [
            by_key[own] for own in stacks.layer_names(first_names.get(name, name), shape) or [name] if own in by_key
        ]
        if not layers:
            continue
        stacked = join_shards(layers, tensors.joined).reshape(shape)
        for key, tensor in {**stacked.slots, **({master: stacked.master_weights} if master else {})}.items():
            yield f"optimizer.state.{key}.{name}", tensor.cast("float32")


def common_state(run: Run, export: Export, content_metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries that are not sharded. `content_metadata` is what the template says of its own items."""
    form = {"singleton_local_shards": False, **content_metadata}
    form |= {"chained_optim_avoid_prefix": True, "distrib_optim_sharding_type": _FORM}
    optimizer: dict[Any, Any] = _optimizer_state(run, export, is_expert_parallel=False)
    if run.optimizer.kind is not kinds.ADAM_KIND:
        del form["distrib_optim_sharding_type"]
        optimizer = _muon_and_adam(optimizer["optimizer"]["param_groups"], run)
    elif (expert_parallel(run) or 1) > 1:
        optimizer = {0: optimizer, 1: _optimizer_state(run, export, is_expert_parallel=True)}
    return {"optimizer": optimizer, "opt_param_scheduler": export.conversion.state_dict, "content_metadata": form}


def _muon_and_adam(groups_of_all: Sequence[Mapping[str, Any]], run: Run) -> dict[int, Any]:
    """Return the state of Muon with Adam chained behind it. Neither is distributed, or has an empty group."""
    chain: tuple[list[Any], list[Any]] = ([], [])
    for group, saved in zip(run.optimizer.groups, groups_of_all, strict=True):
        if group.kind is kinds.MUON and group.parameters:
            chain[0].append({key: value for key, value in saved.items() if key not in _NOT_IN_MUONS_GROUPS})
        elif group.parameters:
            chain[1].append({**saved, "optimizer": "adam"})
    states = ({"param_groups": own} for own in chain)
    return dict(enumerate(state if _precision(run) == "fp32" else {"optimizer": state} for state in states))


def _optimizer_state(run: Run, export: Export, is_expert_parallel: bool) -> dict[str, Any]:
    setup, built = export.setup, []
    pairs = zip(moved_groups.options(run.optimizer), run.optimizer.groups, export.conversion.param_groups, strict=True)
    for group, own, update in pairs:
        bounds = dict(zip(groups.BOUNDS, groups.bounds(update, setup.settings), strict=True))
        options = {
            **kinds.group_options(own.hyperparameters),
            **setup.scheduler.require_target().group_changes(setup, update, group),
        }
        marks = {**_FLAGS, "is_expert_parallel": is_expert_parallel, "default_config": DECOUPLED not in group}
        saved = {**marks, **group, **bounds, **options, "step": run.optimizer.step}
        built.append({key: value for key, value in saved.items() if key != DECOUPLED})
    state: dict[str, Any] = {"optimizer": {"param_groups": built}, "param_state_sharding_type": _FORM}
    if (scale := _loss_scale(run)) and scale.is_dynamic:
        state["grad_scaler"] = {
            "scale": tensors.filled((1,), scale.scale),
            "growth_tracker": scale.steps_since_overflow,
            "hysteresis_tracker": 2,
        }
    return state
