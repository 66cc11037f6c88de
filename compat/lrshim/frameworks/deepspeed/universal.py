"""Writes a universal checkpoint, which loads at ZeRO stages 1 to 3 on any number of ranks."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lrshim.errors import CheckpointError
from lrshim.formats import tensors, weights
from lrshim.formats.plan import Edit, Place, Plan, Replace, WriteText
from lrshim.formats.torchfile.nodes import Global, Instance, view
from lrshim.formats.torchfile.storages import as_size
from lrshim.formats.weights import Weights
from lrshim.frameworks.deepspeed.checkpoint import TRACKERS, UNIVERSAL, engine_paths, is_engine_file
from lrshim.frameworks.deepspeed.zero import INNER, MASTER, Engine
from lrshim.frameworks.torch import receivers
from lrshim.optimizer import naming, state_dict
from lrshim.optimizer.matching import MatchedState
from lrshim.optimizer.names import parameter_key, strip_wrappers
from lrshim.optimizer.state import LossScale, OptimizerState
from lrshim.run.exported import Export
from lrshim.run.receiver import Models, Receiver
from lrshim.run.rewriting import schedule_edits
from lrshim.run.stamp import is_plain_data
from lrshim.schedule.values import is_number

#: The loader only asks that it is later than 0.3.17.
_VERSION = "0.14.3"
#: Stage 3 looks for the second.
_STUBS = ("mp_rank_00_model_states.pt", "zero_pp_rank_0_mp_rank_00_model_states.pt")
_LARGEST_BUFFER = 1 << 20
_OF_THE_ENGINE = (
    "module",
    "optimizer",
    "buffer_names",
    "param_shapes",
    "shared_params",
    "frozen_param",
    "ds_",
    "universal",
    "checkpoint_parallel",
    "sparse_",
)
_LATER = "Take checkpoint.load_universal out of the config again once the run has saved a checkpoint of its own."


def grouped(adam: OptimizerState, own: OptimizerState | None, models: Models) -> OptimizerState:
    """It loads by name, and the engine drops an empty group."""
    if own:
        return adam.regroup_like(own)
    return naming.as_in(replace(adam, groups=tuple(group for group in adam.groups if group.parameters)), models())


def loading(adam: OptimizerState, own: Engine | None) -> dict[str, Any]:
    """The sections of a config that make the engine load it."""
    is_unsharded = own and not view(own.config.get("zero_optimization")).get("stage")
    return {
        "checkpoint": {"load_universal": True},
        **({"zero_optimization": {"stage": 1}} if is_unsharded else {}),
        **({} if own else {name: {"enabled": True} for name in adam.half_precision}),
        **({} if adam.clipping is None else {"gradient_clipping": adam.clipping}),
    }


def plan(target: Receiver, export: Export, matched: MatchedState, step: int, config: Mapping[str, Any]) -> Plan:
    root, adam = receivers.folder_of(target), matched.optimizer
    own = target.store if isinstance(target.store, Engine) else None
    adam.require_one_step()
    # A script that names its tag loads it by that name.
    is_named = own and own.tag != root and not own.tag.name.startswith("global_step")
    tag = root / (own.tag.name if own and is_named else f"global_step{step}")
    frozen = _untrained(own.weights if own else target.weights, matched)
    fp16 = view(own.config.get("fp16")) if own else {"enabled": adam.precision == "fp16"}
    # A loaded scaler replaces the engine's own, so a target in another precision must not get one.
    scaler = _scaler_entries(adam.loss_scale, fp16) if adam.loss_scale and fp16.get("enabled") is True else {}
    groups = state_dict.new(adam, receivers.rates_for(export), None)["param_groups"]
    if view(config.get("zero_optimization")).get("stage") == 3 and len({group["lr"] for group in groups}) > 1:
        raise CheckpointError(
            f"{root}: The target runs ZeRO stage 3, which loads one learning rate for all groups from a universal "
            "checkpoint, and the source's groups differ. Give --into a folder of the weights alone, and launch at "
            "stage 1 or 2."
        )
    stub = {
        **_client_state(own, step),
        "module": {name: tensor for name, tensor in frozen.items() if own or tensor.size <= _LARGEST_BUFFER},
        "param_shapes": [
            OrderedDict((p.name, as_size(p.master_weights.shape)) for p in g.parameters) for g in adam.groups
        ],
        "lr_scheduler": export.conversion.state_dict,
        "global_steps": step,
        "skipped_steps": export.setup.lead.updates,
        **({} if export.source.samples is None else {"global_samples": export.source.samples}),
        "dp_world_size": 1,
        "mp_world_size": 1,
        "ds_config": {**config, **({} if adam.clipping is None else {"gradient_clipping": adam.clipping})},
        "ds_version": _VERSION,
    }
    edits = (
        *_parameter_files(tag / "zero", adam),
        Replace(Place(tag / UNIVERSAL), {**_optimizer_file(adam, groups), **scaler}, "new, with the groups"),
        *(Replace(Place(tag / name), stub, "new, with the counters and the scheduler") for name in _STUBS),
        WriteText(root / TRACKERS[1], tag.name, (tag.name,)),
    )
    return Plan(root, edits, (*_notes(frozen), _LATER), frozenset(engine_paths(root)))


def _untrained(held: Weights, matched: MatchedState) -> dict[str, tensors.Tensor]:
    trained = {parameter.key for parameter in matched.optimizer.parameters}
    origins = {tensor.origin for name, tensor in held.tensors.items() if parameter_key(name) in trained}
    rest = {
        strip_wrappers(name): t for name, t in held.tensors.items() if parameter_key(name) not in trained and t.size
    }
    return {name: tensor for name, tensor in rest.items() if not tensor.origin or tensor.origin not in origins}


def _client_state(own: Engine | None, step: int) -> dict[str, Any]:
    top = view(own.model.root) if own else {}
    kept = {key: own.model.plain(node) for key, node in top.items() if own and not str(key).startswith(_OF_THE_ENGINE)}
    kept.pop("global_samples", None)
    if odd := next((key for key, value in kept.items() if not is_plain_data(value)), None):
        assert own
        raise CheckpointError(
            f"{own.model.label}: Its {odd} is not plain data, and would be lost. Give --into a folder of its weights."
        )
    return {**kept, **({"iteration": step} if "iteration" in kept else {})}


def _parameter_files(zero: Path, adam: OptimizerState) -> Iterator[Edit]:
    change = "new, with Adam's state and the master weights"
    for parameter in adam.parameters:
        folder = zero / weights.as_file_name(str(parameter.name))
        for key, tensor in {**parameter.with_all_slots(adam.kind).slots, MASTER: parameter.master_weights}.items():
            yield Replace(Place(folder / f"{key}.pt"), {"param": tensor.cast("float32")}, change)
        yield Replace(Place(folder / "step.pt"), tensors.filled((), adam.step), change)


def _optimizer_file(adam: OptimizerState, groups: list[dict[str, Any]]) -> dict[str, Any]:
    """A group's keys are laid over the live one's, so those that choose an implementation stay out.

    The names stay out too: the live group has one flat slice in place of its parameters.
    """
    left_out = ("foreach", "fused", "capturable", "differentiable", "params", state_dict.NAMES)
    # Apex's FusedAdam counts in the group. Stage 3 of earlier releases replaces the live group with the saved one.
    for_fused_adams = {"step": adam.step, "bias_correction": True}
    groups = [{**{k: v for k, v in group.items() if k not in left_out}, **for_fused_adams} for group in groups]
    # Stage 3 gives the first group's settings to all, and one step to all. Only with `fused` does it copy that.
    shared = {key: value for key, value in groups[0].items() if all(group.get(key) == value for group in groups)}
    return {
        "param_groups": [{**group, "params": [index]} for index, group in enumerate(groups)],
        INNER: {"state": {0: {"step": adam.step}}, "param_groups": [{**shared, "fused": True, "params": [0]}]},
        "ds_version": _VERSION,
    }


def _scaler_entries(source: LossScale, fp16: Mapping[str, Any]) -> dict[str, Any]:
    """What the source does not record comes from the target's `fp16` section, or is the engine's default."""

    def configured(key: str, default: int) -> Any:
        return fp16[key] if is_number(fp16.get(key)) else default

    state: dict[str, Any] = {"cur_scale": source.scale, "dynamic": source.is_dynamic}
    if source.is_dynamic:
        state |= {
            "cur_iter": source.steps_since_overflow,
            "last_overflow_iter": -1,
            "scale_factor": source.growth_factor or 2.0,
            "scale_window": source.growth_interval or configured("loss_scale_window", 1000),
            "min_scale": configured("min_loss_scale", 1),
            **dict.fromkeys(("delayed_shift", "cur_hysteresis"), configured("hysteresis", 2)),
            "consecutive_hysteresis": fp16.get("consecutive_hysteresis") is True,
            "raise_error_at_min_scale": True,
            "dtype": Global("torch", "float16"),
        }
    kind = Global("deepspeed.runtime.fp16.loss_scaler", "DynamicLossScaler" if source.is_dynamic else "LossScaler")
    return {"loss_scaler": Instance(kind, state), "dynamic_loss_scale": source.is_dynamic}


def _notes(frozen: Mapping[str, tensors.Tensor]) -> Iterator[str]:
    if named := next((name for name, tensor in frozen.items() if tensor.is_floating), None):
        yield f"A universal checkpoint loads no frozen weights. If {named} is one, build the model with them."


@dataclass(frozen=True)
class Universal(Receiver):
    """For a script's own loop around the engine."""

    loads_by_name = True

    @property
    def _own(self) -> Engine | None:
        return self.store if isinstance(self.store, Engine) else None

    def grouped(self, adam: OptimizerState, models: Models) -> OptimizerState:
        return grouped(adam, self.own, models)

    def requirements(self, export: Export, matched: MatchedState) -> Mapping[str, Any]:
        """Stage 3 loads only the settings that all groups share."""
        return {"max_zero_stage": 2} if len({group["lr"] for group in export.conversion.param_groups}) > 1 else {}

    def launch(self, export: Export, adam: OptimizerState) -> Mapping[str, Any]:
        is_coupled = adam.is_decoupled is False and adam.has_weight_decay
        saved = view(self._own.config.get("optimizer")) if self._own else {}
        section = saved or {"type": "Adam" if is_coupled else "AdamW", "params": {"torch_adam": True}}
        params = {
            **view(section.get("params")),
            **state_dict.options(adam.main_hyperparameters),
            "lr": export.conversion.base_lrs[0],
        }
        if adam.has_weight_decay and str(section.get("type")).lower() == "adam":
            params["adam_w_mode"] = not is_coupled  # earlier releases dropped this key from the config that they saved
        built = (
            {}
            if self._own and not saved
            else {"optimizer": {**section, "params": {**params, "betas": list(params["betas"])}}}
        )
        return {**built, **loading(adam, self._own)}

    def plan(self, export: Export, matched: MatchedState, models: Models) -> Plan:
        setup, own = export.setup, self._own
        saved = {key: value for key, value in own.config.items() if key != "scheduler"} if own else {}
        launch = {key: value for key, value in export.conversion.launch.items() if isinstance(value, dict)}
        made = plan(self, export, matched, setup.scheduler.launcher.iteration(setup), {**saved, **launch})
        if own:
            slot = self.checkpoint.slot
            beside = tuple(place for place in slot.state_at if not is_engine_file(place.path))
            return replace(
                made, edits=(*made.edits, *schedule_edits(replace(slot, state_at=beside, groups_at=()), export))
            )
        return replace(
            made, notes=(receivers.how_to_build(matched.optimizer, "the engine's optimizer", by_name=True), *made.notes)
        )


def weights_of(store: Engine) -> Weights:
    """The masters are what the engine goes on from, and at stage 3 there are no others."""
    masters = {str(p.name): p.master for p in store.adam.parameters if p.master and p.name}
    held = {strip_wrappers(name): tensor for name, tensor in store.weights.tensors.items()}
    empty = {name: master for name, master in masters.items() if name not in held or not held[name].size}
    return replace(store.weights, tensors={**held, **empty}, is_ordered=masters.keys() <= held.keys())
