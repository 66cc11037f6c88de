"""Puts Adam's state in a torch_dist checkpoint, in the form that loads at any parallelism."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from lrshim.errors import CheckpointError
from lrshim.formats import dcp, tensors
from lrshim.formats.dcp_items import Items
from lrshim.formats.plan import Assign, Edit, Place, Plan, PutItems, Replace
from lrshim.formats.tensors import Tensor
from lrshim.formats.torchfile.nodes import view
from lrshim.formats.weights import Weights
from lrshim.frameworks.megatron import flags, groups, optimizer, stacks
from lrshim.frameworks.megatron.checkpoint import Megatron
from lrshim.frameworks.megatron.distributed import COMMON_FILE
from lrshim.optimizer import state_dict
from lrshim.optimizer.adam import Adam, LossScale
from lrshim.optimizer.kinds import FIRST, SECOND
from lrshim.optimizer.matching import Matched
from lrshim.run.checkpoint import Checkpoint, Groups
from lrshim.run.exported import Export
from lrshim.run.receiver import Models, Receiver
from lrshim.run.snapshot import Slot
from lrshim.schedule.state import State
from lrshim.schedule.values import FrozenMap

_FORM, _FIRST_TO_LOAD_IT = "fully_reshardable", (0, 15)
#: A load finds each group by these keys and its bounds.
_GROUPS = tuple(FrozenMap({"wd_mult": share, "lr_mult": 1.0}) for share in (1.0, 0.0))
_FLAGS = {"is_expert_parallel": False, "is_decoupled_lr": False, "default_config": True, "bias_correction": True}
_WAY = "Give --into a torch_dist checkpoint of the weights, as converters write it, or as --no-save-optim does"


def beside(folder: Checkpoint, weights: Weights) -> Receiver:
    raise CheckpointError(f"It is not a checkpoint of Megatron's. {_WAY}.")


def of(checkpoint: Megatron) -> Receiver:
    if not dcp.is_distributed(checkpoint.folder):
        raise CheckpointError(f"It is in the torch format, which loads only at the parallelism that saved it. {_WAY}.")
    blank = replace(checkpoint, slot=Slot(groups=_GROUPS), findings=())
    return Reshardable(blank, stacks.weights_in(checkpoint.folder, Items(checkpoint.folder)))


def _loss_scale_flags(scale: LossScale | None) -> dict[str, Any]:
    """Megatron loads a dynamic scale and its count. The window, and a static scale, come from the launch."""
    if scale and not scale.is_dynamic:
        return {"--loss-scale": scale.scale}
    return {"--loss-scale-window": scale.growth_interval} if scale and scale.growth_interval else {}


@dataclass(frozen=True)
class Reshardable(Receiver):
    checkpoint: Megatron

    on_padding = optimizer.PADDING

    @property
    def is_decoupled(self) -> bool:
        return True

    def grouped(self, adam: Adam, models: Models) -> Adam:
        shapes = {
            name: t.shape for name, t in self.weights.tensors.items() if t.is_floating and not stacks.is_buffer(name)
        }
        decays_qk = stacks.decays_qk_norms(view(self._top.get("args")))
        exempt = [name for name, shape in shapes.items() if stacks.is_exempt_from_decay(name, shape, decays_qk)]
        adam = adam.regrouped([[name for name in shapes if name not in set(exempt)], exempt])
        if adam.groups[1].settings.weight_decay and exempt:
            raise CheckpointError(
                f"{adam.label}: It decays {exempt[0]}, and Megatron decays no bias and no vector. The updates would "
                "differ, so choose another target."
            )
        adam.require_one_step()
        return adam

    def receive(self, state: State, adam: Adam) -> tuple[State, Groups]:
        if state.to_version and tuple(map(int, re.findall(r"\d+", state.to_version)[:2])) < _FIRST_TO_LOAD_IT:
            raise CheckpointError(
                f"megatron-core {state.to_version} cannot load the reshardable optimizer state that lrshim writes. "
                "Resume on 0.15 or later, and give that release as --to-version."
            )
        return self.checkpoint.receive(state)

    def _half_precision(self, adam: Adam) -> list[str]:
        """A load casts float32 weights, so with those the run goes on in the source's precision."""
        dtypes = {tensor.dtype for tensor in self.weights.tensors.values()}
        return ["bf16"] if "bfloat16" in dtypes else ["fp16"] if "float16" in dtypes else adam.half_precision

    def _loss_scale(self, adam: Adam) -> LossScale | None:
        return adam.loss_scale if self._half_precision(adam) == ["fp16"] else None

    def launch(self, export: Export, adam: Adam) -> Mapping[str, Any]:
        precision = {f"--{name}": True for name in self._half_precision(adam)}
        # Unless it is told, Megatron pads the vocabulary anew for each parallelism, and loads such rows as zeros.
        embeddings = (t for name, t in self.weights.tensors.items() if name.endswith("word_embeddings.weight"))
        vocabulary = {"--padded-vocab-size": embedding.shape[0]} if (embedding := next(embeddings, None)) else {}
        clipping = {} if adam.clipping is None else {"--clip-grad": adam.clipping}
        # At any other size the experts have a second optimizer, whose groups this checkpoint lacks.
        has_experts = any(".experts." in name for name in self.weights.tensors)
        return {
            **({"--expert-model-parallel-size": 1} if has_experts else {}),
            "--use-distributed-optimizer": True,
            "--ckpt-format": "torch_dist",
            "--no-load-rng": True,
            **precision,
            **_loss_scale_flags(self._loss_scale(adam)),
            **vocabulary,
            **clipping,
        }

    def requirements(self, export: Export, matched: Matched) -> Mapping[str, Any]:
        launch = self.launch(export, matched.adam)
        precision = next((name for name in ("bf16", "fp16") if f"--{name}" in launch), "fp32")
        return {
            "moved": True,
            "precision": precision,
            "vocabulary": launch.get("--padded-vocab-size"),
            "expert_parallel": launch.get("--expert-model-parallel-size"),
        }

    def plan(self, export: Export, matched: Matched, models: Models) -> Plan:
        folder, adam = self.checkpoint.folder, matched.adam
        items = dict(self._stacked(adam))
        top = self.checkpoint.tops[0]
        is_new = top.path.is_dir() and not top.item
        target = replace(self.checkpoint, tops=()) if is_new else self.checkpoint
        plan = target.rewrite(export, {"no_save_optim": None, "save_optim": True})
        edits = (
            PutItems(folder, items, "Adam's moments and the master weights"),
            *self._common(export, adam, is_new),
            *plan.edits,
        )
        note = "Leave --no-load-rng out again once the run has saved a checkpoint of its own."
        return replace(plan, edits=edits, notes=(*plan.notes, note))

    @cached_property
    def _top(self) -> Mapping[str, Any]:
        """What its common state has of the launch and of the form."""
        top = self.checkpoint.tops[0]
        if top.path.is_dir() and not top.item:
            return {}
        file, node = optimizer.opened(top)
        return {key: file.plain(view(node).get(key)) for key in ("args", "content_metadata")}

    @cached_property
    def _items(self) -> Items:
        return Items(self.checkpoint.folder)

    def _stacked(self, adam: Adam) -> Iterator[tuple[tuple[str], Tensor]]:
        held = {parameter.key: parameter.whole for parameter in adam.parameters}
        for name in stacks.weight_names(self._items):
            shape = self._items.tensor(name).shape
            layers = [held[own] for own in stacks.layer_names(name, shape) or [name] if own in held]
            for key, parts in zip((FIRST, SECOND, "param"), zip(*layers, strict=True), strict=False):
                yield (f"optimizer.state.{key}.{name}",), tensors.joined(parts).cast("float32").shaped(shape)

    def _common(self, export: Export, adam: Adam, is_new: bool) -> Iterator[Edit]:
        setup, built = export.setup, []
        for group, own, update in zip(_GROUPS, adam.groups, export.conversion.param_groups, strict=True):
            bounds = dict(zip(groups.BOUNDS, groups.bounds(update, setup.settings), strict=True))
            rates = setup.scheduler.require_target().group_changes(setup, update, group)
            built.append({**_FLAGS, **group, **bounds, **state_dict.options(own.settings), **rates, "step": adam.step})
        state: dict[str, Any] = {"optimizer": {"param_groups": built}, "param_state_sharding_type": _FORM}
        if (scale := self._loss_scale(adam)) and scale.is_dynamic:
            state["grad_scaler"] = {
                "scale": tensors.filled((1,), scale.scale),
                "growth_tracker": scale.steps_since_overflow,
                "hysteresis_tracker": 2,
            }
        top = self.checkpoint.tops[0]
        old = view(self._top.get("content_metadata"))
        form = {
            "singleton_local_shards": False,
            **old,
            "chained_optim_avoid_prefix": True,
            "distrib_optim_sharding_type": _FORM,
        }
        common = {"optimizer": state, "opt_param_scheduler": export.conversion.state_dict, "content_metadata": form}
        counter = {"iteration": flags.iteration(setup)}
        if is_new:
            yield Replace(Place(top.path / COMMON_FILE), {**common, **counter, "checkpoint_version": 3.0}, "new")
            return
        yield from (Replace(top.below(key), value, f"{key}: new") for key, value in common.items())
        yield Assign(top, counter, add=True)
