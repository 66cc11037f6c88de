"""An optimizer file for a model that has none. Without one, Trainer does not load the scheduler."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lrshim.errors import CheckpointError
from lrshim.formats import files
from lrshim.schedule.state import State

_CALLBACK = "Resume with lrshim.trainer.CarryCallback instead, which needs no optimizer file."
#: Each hyperparameter's name in a group's options, in TrainingArguments, and Trainer's default.
_ADAM = (
    ("weight_decay", "weight_decay", 0.0),
    ("beta1", "adam_beta1", 0.9),
    ("beta2", "adam_beta2", 0.999),
    ("eps", "adam_epsilon", 1e-8),
)


def for_weights(folder: Path, state: State, arguments: Mapping[str, Any]) -> tuple[dict[str, Any], str]:
    """The state dict of Trainer's AdamW before its first step, and what the user must know about it."""
    if "adamw_torch" not in str(arguments.get("optim", "adamw_torch")):
        raise CheckpointError(
            f"{folder}: The run uses {arguments['optim']}, and lrshim writes only AdamW's file. {_CALLBACK}"
        )
    decayed = max(state.groups, key=lambda group: group.options.get("weight_decay", 0))
    known = dict(decayed.options)
    if decayed.weight_decay:
        known["weight_decay"] = decayed.weight_decay.at(state.position)
    values = {name: known.get(name, arguments.get(argument, default)) for name, argument, default in _ADAM}
    defaulted = [name for name, argument, _ in _ADAM if name not in known and argument not in arguments]

    groups = _groups(folder)
    import torch

    groups[0]["weight_decay"], groups[1]["weight_decay"] = values["weight_decay"], 0.0
    fused = arguments.get("optim", "adamw_torch_fused") == "adamw_torch_fused" or None
    optimizer = torch.optim.AdamW(groups, betas=(values["beta1"], values["beta2"]), eps=values["eps"], fused=fused)
    listed = ", ".join(f"{name} {value:g}" for name, value in values.items())
    note = f"Adam's moments restart. The new optimizer.pt also replaces your arguments with {listed}."
    if defaulted:
        note += (
            f" Nothing records {', '.join(defaulted)}, so those are Trainer's defaults: give --weight-decay, or keep "
            "your own optimizer with lrshim.trainer.CarryCallback."
        )
    return optimizer.state_dict(), note


def _groups(folder: Path) -> list[dict[str, Any]]:
    """Trainer's two groups, from the real model built without memory for its weights."""
    if (folder / "adapter_config.json").exists():
        raise CheckpointError(
            f"{folder}: It holds a PEFT adapter, whose trainable weights depend on the script. {_CALLBACK}"
        )
    config = files.read_json(folder / "config.json")
    architectures = config.get("architectures")
    try:
        import torch
        import transformers
    except ImportError as error:
        raise CheckpointError(
            f"{folder}: Building the model's groups needs {error.name}. Install torch and transformers."
        ) from None
    name = architectures[0] if isinstance(architectures, list) and architectures else None
    kind = getattr(transformers, name, None) if isinstance(name, str) else None
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        raise CheckpointError(
            f"{folder / 'config.json'}: Its architecture, {name}, is not part of transformers, and lrshim runs no code "
            f"from a checkpoint. {_CALLBACK}"
        )
    try:
        described = {key: value for key, value in config.items() if "attn_impl" not in key}
        with torch.device("meta"):
            model = kind(getattr(transformers, str(name)).config_class.from_dict(described))
    except Exception as error:
        raise CheckpointError(
            f"{folder / 'config.json'}: transformers cannot build {name} from it ({error}). {_CALLBACK}"
        ) from None
    decaying = set(transformers.Trainer.get_decay_parameter_names(None, model))
    trained = [(name, parameter) for name, parameter in model.named_parameters() if parameter.requires_grad]
    return [{"params": [p for name, p in trained if (name in decaying) == decays]} for decays in (True, False)]
