"""An optimizer file for a model that has none. Without one, Trainer does not load the scheduler."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lrshim.errors import CheckpointError
from lrshim.frameworks.transformers import model
from lrshim.frameworks.transformers.file_names import ADAPTER_CONFIG
from lrshim.optimizer import kinds, state_dict
from lrshim.optimizer.kinds import Hyperparameters
from lrshim.optimizer.state import OptimizerState, ParameterGroup, ParameterState
from lrshim.run.exported import optimizer_settings
from lrshim.schedule.state import State

#: The value of `optim` that builds each optimizer. The other settings are loaded with the state.
OPTIM = {
    kinds.ADAM_KIND: "adamw_torch",
    kinds.AMSGRAD: "adamw_torch",
    kinds.SGD: "sgd",
    kinds.LION: "lion_32bit",
    kinds.ADAFACTOR: "adafactor",
}
_CALLBACK = "You can resume with lrshim.trainer.CarryCallback instead, which needs no optimizer file."
#: Each hyperparameter's name in a group's options, in TrainingArguments, and Trainer's default.
_ADAM = (
    ("weight_decay", "weight_decay", 0.0),
    ("beta1", "adam_beta1", 0.9),
    ("beta2", "adam_beta2", 0.999),
    ("eps", "adam_epsilon", 1e-8),
)


def for_weights(folder: Path, state: State, arguments: Mapping[str, Any]) -> tuple[dict[str, Any], str]:
    """Return the state dict of Trainer's AdamW before its first step, and a note on that for the user."""
    require_adamw(folder, arguments)
    known = optimizer_settings(state)
    values = {name: known.get(name, arguments.get(argument, default)) for name, argument, default in _ADAM}
    defaulted = [name for name, argument, _ in _ADAM if name not in known and argument not in arguments]

    try:
        if (folder / ADAPTER_CONFIG).exists():
            raise CheckpointError(
                "The folder holds a PEFT adapter, whose trainable weights depend on the script.", path=folder
            )
        known_model = model.at(folder) or model.described(folder)
        decayed_names, others = (tuple(map(ParameterState, names)) for names in known_model.groups)
    except CheckpointError as error:
        error.add_fix(_CALLBACK)
        raise
    settings = Hyperparameters(**values)
    optimizer = OptimizerState(
        str(folder),
        (ParameterGroup(settings, decayed_names), ParameterGroup(settings._replace(weight_decay=0.0), others)),
    )
    listed = ", ".join(f"{name} {value:g}" for name, value in values.items())
    note = f"Adam's moments restart. The new optimizer.pt also replaces your arguments with {listed}."
    if defaulted:
        note += (
            f" Nothing records {', '.join(defaulted)}, so those are Trainer's defaults: give --weight-decay, or keep "
            "your own optimizer with lrshim.trainer.CarryCallback."
        )
    return state_dict.new(optimizer, [{"lr": 0.0}] * 2, is_fused(arguments)), note


def require_adamw(folder: Path, arguments: Mapping[str, Any]) -> None:
    if "adamw_torch" not in str(arguments.get("optim", "adamw_torch")):
        raise CheckpointError(
            f"The run uses {arguments['optim']}, and lrshim writes only AdamW's file.", _CALLBACK, path=folder
        )


def is_fused(arguments: Mapping[str, Any]) -> bool | None:
    return arguments.get("optim", "adamw_torch_fused") == "adamw_torch_fused" or None
