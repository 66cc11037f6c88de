"""Writes a universal checkpoint, which loads at ZeRO stages 1 to 3 on any number of ranks."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from lrshim.errors import CheckpointError
from lrshim.formats import tensors
from lrshim.formats.plan import Assign, Edit, KeyPath, Plan, Replace, WriteText
from lrshim.formats.torchfile.nodes import Global, Instance, view
from lrshim.formats.torchfile.storages import as_size
from lrshim.formats.weights import Weights
from lrshim.frameworks.deepspeed.files import TRACKERS, UNIVERSAL, engine_paths, files_in, layer_files, model_files
from lrshim.frameworks.deepspeed.model_parallel import ModelParallelFiles
from lrshim.frameworks.deepspeed.shards import INNER
from lrshim.frameworks.deepspeed.zero import MASTER, SLICING, EngineFiles, folder_name
from lrshim.frameworks.torch import new_files
from lrshim.optimizer import kinds, naming, state_dict
from lrshim.optimizer.names import parameter_key, strip_wrappers
from lrshim.optimizer.state import LossScale, OptimizerState
from lrshim.run import metadata
from lrshim.run.exported import Export
from lrshim.run.run import Run
from lrshim.schedule.values import is_number

#: The loader only requires a version later than 0.3.17.
_VERSION = "0.14.3"
#: The names of the model file. Stage 3 looks for the second name.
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
_LOADING = "Launch with checkpoint.load_universal in DeepSpeed's config, or with --universal-checkpoint."
_LATER = "Remove checkpoint.load_universal after the resumed run's first save."


def arrange(run: Run, replaced: OptimizerState | None) -> Run:
    """The engine loads each parameter by name, and drops an empty group."""
    if replaced:
        return run.with_optimizer(run.optimizer.regroup_like(replaced))
    groups = tuple(group for group in run.optimizer.groups if group.parameters)
    return run.with_optimizer(naming.with_live_names(replace(run.optimizer, groups=groups), run.models))


def loading_config(optimizer: OptimizerState, own: EngineFiles | None) -> dict[str, Any]:
    """Return the sections of a config that make the engine load the checkpoint. `own` is the template's engine."""
    config: dict[str, Any] = {"checkpoint": {"load_universal": True}}
    if own is None:
        config |= {name: {"enabled": True} for name in optimizer.half_precision}
    elif not view(own.config.get("zero_optimization")).get("stage"):
        config["zero_optimization"] = {"stage": 1}
    if optimizer.clipping is not None:
        config["gradient_clipping"] = optimizer.clipping
    return config


def needs_the_scripts_optimizer(optimizer: OptimizerState, own: EngineFiles | None) -> bool:
    """DeepSpeed's own Lion has no sign of 0, and so moves the embeddings of tokens that are never seen."""
    return optimizer.kind is kinds.LION and own is None


def optimizer_config(optimizer: OptimizerState, own: EngineFiles | None, lr: float) -> dict[str, Any]:
    """Return the config's `optimizer` section, or nothing if the template's script builds its own optimizer."""
    saved = view(own.config.get("optimizer")) if own else {}
    if own and not saved:
        return {}
    if needs_the_scripts_optimizer(optimizer, own):
        return {"zero_allow_untested_optimizer": True}
    is_coupled = optimizer.is_decoupled is False and optimizer.has_weight_decay
    if optimizer.kind in (kinds.SGD, kinds.LION):
        section = saved or {"type": optimizer.kind.name}
    else:
        section = saved or {"type": "Adam" if is_coupled else "AdamW", "params": {"torch_adam": True}}
    params = {**view(section.get("params")), **kinds.group_options(optimizer.main_hyperparameters), "lr": lr}
    if optimizer.has_weight_decay and str(section.get("type")).lower() == "adam":
        params["adam_w_mode"] = not is_coupled  # earlier releases dropped this key from the config that they saved
    if "betas" in params:
        params["betas"] = list(params["betas"])
    untested = {"zero_allow_untested_optimizer": True} if optimizer.kind is kinds.SGD else {}
    return {"optimizer": {**section, "params": params}, **untested}


def plan(root: Path, own: EngineFiles | None, run: Run, export: Export, step: int, config: Mapping[str, Any]) -> Plan:
    optimizer = run.optimizer
    # A script that names its tag loads it by that name.
    is_named = own and own.tag != root and not own.tag.name.startswith("global_step")
    tag = root / (own.tag.name if own and is_named else f"global_step{step}")
    frozen = _untrained(own.weights if own else run.weights, optimizer)
    module = {name: tensor for name, tensor in frozen.items() if own or tensor.size <= _LARGEST_BUFFER}
    ties = view(own.model.plain(view(own.model.root).get("shared_params"))) if own else {}
    ties = {**ties, **naming.Model.of(run.weights).ties}
    model_file = {
        **_client_state(own, step),
        "module": module,
        "shared_params": ties,
        **engine_state(optimizer, export, step, config),
    }
    edits = (
        *_state_files(tag, own, run, export, config),
        *(Replace(KeyPath(tag / name), model_file, "new, with the counters and the scheduler") for name in _STUBS),
        WriteText(root / TRACKERS[1], tag.name, (tag.name,)),
    )
    return Plan(root, edits, (*_notes(frozen), _LATER), frozenset(engine_paths(root) if root.is_dir() else ()))


def _state_files(tag: Path, own: EngineFiles | None, run: Run, export: Export, config: Mapping[str, Any]) -> list[Edit]:
    """Return the edits that write the folder `zero`."""
    optimizer = run.optimizer
    optimizer.require_one_step()
    fp16 = view(own.config.get("fp16")) if own else {"enabled": optimizer.precision == "fp16"}
    # A loaded scaler replaces the engine's own, so a target in another precision must not get one.
    scaler = _scaler_entries(optimizer.loss_scale, fp16) if optimizer.loss_scale and fp16.get("enabled") is True else {}
    groups = state_dict.new(optimizer, new_files.group_lrs(export), None)["param_groups"]
    is_stage_3 = view(config.get("zero_optimization")).get("stage") == 3
    if is_stage_3 and len({group["lr"] for group in groups}) > 1:
        raise CheckpointError(
            "The target runs ZeRO stage 3, which loads one learning rate for all groups from a universal checkpoint, "
            "and the source's groups differ.",
            "Give --into a folder of the weights alone, and launch at stage 1 or 2.",
            path=tag.parent,
        )
    if is_stage_3 and optimizer.kind is not kinds.ADAM_KIND:
        cause = "The target runs ZeRO stage 3, which loads only Adam's state from a universal checkpoint."
        raise CheckpointError(
            cause, "Give --into a folder of the weights alone, and launch at stage 1 or 2.", path=tag.parent
        )
    slicing = own.slicing_entries() if own else run.settings.loop_state.get(SLICING, dict)()
    return [
        *_parameter_files(tag / "zero", optimizer, slicing),
        Replace(KeyPath(tag / UNIVERSAL), {**_optimizer_file(optimizer, groups), **scaler}, "new, with the groups"),
    ]


def in_place_of_the_shards(counted: Plan, own: ModelParallelFiles, run: Run, export: Export) -> Plan:
    """Return a plan for a model-parallel template, from the plan that sets its schedule and its counters.

    Each rank's model file stays, since the loop around the engine takes its arguments and random state from there.
    """
    own.require_the_same_groups()
    root, tag, kept = counted.root, own.tag, model_files(own.tag)
    frozen = _untrained(run.weights, run.optimizer)
    small = {name: tensor for name, tensor in frozen.items() if tensor.size <= _LARGEST_BUFFER}
    clipping = {} if run.optimizer.clipping is None else {"gradient_clipping": run.optimizer.clipping}
    edits = [edit for edit in counted.edits if isinstance(edit, (Assign, Replace)) and edit.place.path in kept]
    for path in kept:
        edits.append(
            Replace(
                KeyPath(path, keys=("module",)), small if path != kept[0] else frozen, "module: the untrained weights"
            )
        )
        edits.append(Assign(KeyPath(path, keys=("ds_config",)), clipping, "ds_config ", add=True))
    if arguments := own.portable_arguments():
        edits += (Replace(KeyPath(path, keys=("args",)), arguments, "args: for any parallelism") for path in kept)
    name = counted.renamed.get(tag.name, tag.name)
    tracker = () if tag == root else (WriteText(root / TRACKERS[1], name, (name,)),)
    stale = {*engine_paths(root), *files_in(tag), *layer_files(tag).values(), tag / "zero"} - {tag, *kept}
    notes = (*_notes(frozen), *_slicing_notes(own, run.optimizer), _LOADING, _LATER)
    if tag == root:
        notes += (f"This is one tag's folder. Put it beside a file {TRACKERS[1]} that holds its name.",)
    edits_of_all = (*edits, *_state_files(tag, own, run, export, own.config), *tracker)
    return Plan(root, edits_of_all, notes, frozenset(stale), counted.renamed, counted.data_position)


def _slicing_notes(own: EngineFiles, optimizer: OptimizerState) -> Iterator[str]:
    known = own.slicing_entries()
    matrices = (p for p in optimizer.parameters if len(p.master_weights.shape) > 1)
    if unknown := next((p.name for p in matrices if p.name not in known and "position_emb" not in p.key), None):
        yield f"Nothing shows how tensor parallelism slices {unknown}. If a launch slices it, DeepSpeed cuts axis 0."
    embeddings = (p for p in optimizer.parameters if p.key.endswith("word_embeddings.weight"))
    if (embedding := next(embeddings, None)) and "vocab_tensor" not in known.get(str(embedding.name), {}):
        yield (
            f"The vocabulary keeps its {embedding.master_weights.shape[0]} rows, since its padding takes part in the "
            "softmax. At another tensor parallelism, set make_vocab_size_divisible_by so that it pads to the same."
        )


def engine_state(optimizer: OptimizerState, export: Export, step: int, config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries of the model file that the engine itself reads."""
    shapes = [OrderedDict((p.name, as_size(p.master_weights.shape)) for p in g.parameters) for g in optimizer.groups]
    return {
        "param_shapes": shapes,
        "lr_scheduler": export.conversion.state_dict,
        "global_steps": step,
        "skipped_steps": export.setup.skipped.steps,
        **({} if export.source.samples is None else {"global_samples": export.source.samples}),
        "dp_world_size": 1,
        "mp_world_size": 1,
        "ds_config": {**config, **({} if optimizer.clipping is None else {"gradient_clipping": optimizer.clipping})},
        "ds_version": _VERSION,
    }


def _untrained(held: Weights, optimizer: OptimizerState) -> dict[str, tensors.Tensor]:
    trained = {parameter.key for parameter in optimizer.parameters}
    origins = {tensor.origin for name, tensor in held.tensors.items() if parameter_key(name) in trained}
    rest = {
        strip_wrappers(name): t for name, t in held.tensors.items() if parameter_key(name) not in trained and t.size
    }
    return {name: tensor for name, tensor in rest.items() if not tensor.origin or tensor.origin not in origins}


def _client_state(own: EngineFiles | None, step: int) -> dict[str, Any]:
    top = view(own.model.root) if own else {}
    kept = {key: own.model.plain(node) for key, node in top.items() if own and not str(key).startswith(_OF_THE_ENGINE)}
    kept.pop("global_samples", None)
    if odd := next((key for key, value in kept.items() if not metadata.is_plain_data(value)), None):
        assert own
        raise CheckpointError(
            f"The file's {odd} is not plain data, and would be lost.",
            "Give --into a folder of its weights.",
            path=own.model.label,
        )
    return {**kept, **({"iteration": step} if "iteration" in kept else {})}


def _parameter_files(zero: Path, optimizer: OptimizerState, slicing: Mapping[str, Mapping[str, Any]]) -> Iterator[Edit]:
    change = "new, with the optimizer's state and the master weights"
    for parameter in optimizer.parameters:
        folder, entries = zero / folder_name(str(parameter.name)), slicing.get(str(parameter.name), {})
        for key, tensor in {**parameter.with_all_slots(optimizer.kind).slots, MASTER: parameter.master_weights}.items():
            yield Replace(KeyPath(folder / f"{key}.pt"), {"param": tensor.cast("float32"), **entries}, change)
        yield Replace(KeyPath(folder / "step.pt"), tensors.filled((), optimizer.step), change)


def _optimizer_file(optimizer: OptimizerState, groups: list[dict[str, Any]]) -> dict[str, Any]:
    """A group's keys are laid over the live one's, so those that choose an implementation stay out.

    The names stay out too: the live group has one flat slice in place of its parameters.
    """
    left_out = ("foreach", "fused", "capturable", "differentiable", "params", state_dict.NAMES)
    # Apex's FusedAdam counts in the group. Stage 3 of earlier releases replaces the live group with the saved one.
    for_fused_adams = {"step": optimizer.step, "bias_correction": True}
    groups = [{**{k: v for k, v in group.items() if k not in left_out}, **for_fused_adams} for group in groups]
    # Stage 3 gives the first group's settings to all, and one step to all. Only with `fused` does it copy that.
    shared = {key: value for key, value in groups[0].items() if all(group.get(key) == value for group in groups)}
    return {
        "param_groups": [{**group, "params": [index]} for index, group in enumerate(groups)],
        INNER: {"state": {0: {"step": optimizer.step}}, "param_groups": [{**shared, "fused": True, "params": [0]}]},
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


def weights_of(engine: EngineFiles) -> Weights:
    """Return the engine's weights. At stage 3 the model file has none, so the master weights stand in for them."""
    masters = {str(p.name): p.master for p in engine.state.parameters if p.master and p.name}
    held = {strip_wrappers(name): tensor for name, tensor in engine.weights.tensors.items()}
    empty = {name: master for name, master in masters.items() if name not in held or not held[name].size}
    return replace(engine.weights, tensors={**held, **empty}, is_ordered=masters.keys() <= held.keys())
