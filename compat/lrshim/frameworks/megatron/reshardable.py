"""Puts Adam's state in a torch_dist checkpoint, in the form that loads at any parallelism."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from lrshim.checkpoint.writer import TargetRequirements
from lrshim.errors import CheckpointError
from lrshim.formats import tensors
from lrshim.formats.dcp_items import Items
from lrshim.formats.plan import Assign, Edit, KeyPath, PutItems, Replace
from lrshim.formats.tensors import Tensor
from lrshim.formats.torchfile.nodes import view
from lrshim.frameworks.megatron import flags, groups, stacks
from lrshim.frameworks.megatron.distributed import COMMON_FILE, opened
from lrshim.optimizer import state_dict
from lrshim.optimizer.state import LossScale, OptimizerState, join_shards
from lrshim.run.exported import Export
from lrshim.run.launch_record import Requirements
from lrshim.run.run import Run
from lrshim.schedule.values import FrozenMap

_FORM, _FIRST_TO_LOAD_IT = "fully_reshardable", (0, 15)
#: The groups with and without weight decay. A load finds each group by these keys and by its bounds.
GROUPS = tuple(FrozenMap({"wd_mult": share, "lr_mult": 1.0}) for share in (1.0, 0.0))
_FLAGS = {"is_expert_parallel": False, "is_decoupled_lr": False, "default_config": True, "bias_correction": True}


def lacks_common_state(top: KeyPath) -> bool:
    """True for a converter's checkpoint that has nothing but the weights' items."""
    return top.path.is_dir() and not top.item


def _saved(top: KeyPath, key: str) -> Mapping[str, Any]:
    if lacks_common_state(top):
        return {}
    file, node = opened(top)
    return view(file.plain(view(node).get(key)))


def group_parameters(run: Run, top: KeyPath) -> OptimizerState:
    """Return the optimizer's state in Megatron's two groups."""
    shapes = {name: t.shape for name, t in run.weights.tensors.items() if t.is_floating and not stacks.is_buffer(name)}
    decays_qk = stacks.decays_qk_norms(_saved(top, "args"))
    is_exempt = {name: stacks.is_exempt_from_decay(name, shape, decays_qk) for name, shape in shapes.items()}
    decayed, exempt = [name for name in shapes if not is_exempt[name]], [name for name in shapes if is_exempt[name]]
    optimizer = run.optimizer.regroup([decayed, exempt])
    if optimizer.groups[1].hyperparameters.weight_decay and exempt:
        raise CheckpointError(
            f"The source decays {exempt[0]}, and Megatron decays no bias and no vector.",
            "The updates would differ, so choose another target.",
            path=optimizer.label,
        )
    optimizer.require_one_step()
    return optimizer


def require_a_release_that_loads_it(version: str | None) -> None:
    if version and tuple(map(int, re.findall(r"\d+", version)[:2])) < _FIRST_TO_LOAD_IT:
        raise CheckpointError(
            f"megatron-core {version} cannot load the reshardable optimizer state that lrshim writes.",
            "Resume on 0.15 or later, and give that release as --to-version.",
        )


def _precision(run: Run) -> str:
    """A load casts float32 weights, so with such weights the run goes on in the source's precision."""
    dtypes = {tensor.dtype for tensor in run.weights.tensors.values()}
    if "bfloat16" in dtypes:
        return "bf16"
    return "fp16" if "float16" in dtypes else next(iter(run.optimizer.half_precision), "fp32")


def _loss_scale(run: Run) -> LossScale | None:
    return run.optimizer.loss_scale if _precision(run) == "fp16" else None


def requirements(run: Run) -> TargetRequirements:
    precision, scale, weights = _precision(run), _loss_scale(run), run.weights.tensors
    # Unless it is told, Megatron pads the vocabulary anew for each parallelism, and loads the added rows as zeros.
    rows = next((tensor.shape[0] for name, tensor in weights.items() if name.endswith("word_embeddings.weight")), None)
    # At any other size the experts have a second optimizer, whose groups this checkpoint lacks.
    expert_parallel = 1 if any(".experts." in name for name in weights) else None
    loading = {
        "--expert-model-parallel-size": expert_parallel,
        "--use-distributed-optimizer": True,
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
        recorded=Requirements(moved=True, precision=precision, vocabulary=rows, expert_parallel=expert_parallel),
    )


def edits(folder: Path, top: KeyPath, run: Run, export: Export) -> Iterator[Edit]:
    yield PutItems(folder, dict(_stacked(Items(folder), run.optimizer)), "Adam's moments and the master weights")
    form = {
        "singleton_local_shards": False,
        **_saved(top, "content_metadata"),
        "chained_optim_avoid_prefix": True,
        "distrib_optim_sharding_type": _FORM,
    }
    common = {
        "optimizer": _common_optimizer_state(run, export),
        "opt_param_scheduler": export.conversion.state_dict,
        "content_metadata": form,
    }
    counter = {"iteration": flags.iteration(export.setup)}
    if lacks_common_state(top):
        yield Replace(KeyPath(top.path / COMMON_FILE), {**common, **counter, "checkpoint_version": 3.0}, "new")
        return
    yield from (Replace(top.below(key), value, f"{key}: new") for key, value in common.items())
    yield Assign(top, counter, add=True)


def _stacked(items: Items, optimizer: OptimizerState) -> Iterator[tuple[tuple[str], Tensor]]:
    """Yield each slot and the master weights with all layers in one tensor, as the checkpoint has its weights."""
    by_key = {parameter.key: parameter.with_all_slots(optimizer.kind) for parameter in optimizer.parameters}
    for name in stacks.weight_names(items):
        shape = items.tensor(name).shape
        layers = [by_key[own] for own in stacks.layer_names(name, shape) or [name] if own in by_key]
        if not layers:
            continue
        stacked = join_shards(layers, tensors.joined).reshape(shape)
        for key, tensor in {**stacked.slots, "param": stacked.master_weights}.items():
            yield (f"optimizer.state.{key}.{name}",), tensor.cast("float32")


def _common_optimizer_state(run: Run, export: Export) -> dict[str, Any]:
    setup, built = export.setup, []
    for group, own, update in zip(GROUPS, run.optimizer.groups, export.conversion.param_groups, strict=True):
        bounds = dict(zip(groups.BOUNDS, groups.bounds(update, setup.settings), strict=True))
        options = {
            **state_dict.options(own.hyperparameters),
            **setup.scheduler.require_target().group_changes(setup, update, group),
        }
        built.append({**_FLAGS, **group, **bounds, **options, "step": run.optimizer.step})
    state: dict[str, Any] = {"optimizer": {"param_groups": built}, "param_state_sharding_type": _FORM}
    if (scale := _loss_scale(run)) and scale.is_dynamic:
        state["grad_scaler"] = {
            "scale": tensors.filled((1,), scale.scale),
            "growth_tracker": scale.steps_since_overflow,
            "hysteresis_tracker": 2,
        }
    return state
