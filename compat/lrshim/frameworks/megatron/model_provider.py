"""Reads the configs that Megatron-Bridge and NeMo 2 save in place of `args`, and spells them as those arguments."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from lrshim.errors import CheckpointError
from lrshim.formats.torchfile.nodes import view

#: Among the arguments: the script's function or class that chose each parameter's group, if Megatron's rule did not.
OWN_GROUPS = "own_parameter_groups"
#: The argument for each of TransformerConfig's and GPTModel's fields that Megatron's launcher names otherwise.
_RENAMED = {
    "layernorm_epsilon": "norm_epsilon",
    "num_moe_experts": "num_experts",
    "rope_scaling": "use_rope_scaling",
    "seq_len_interpolation_factor": "rotary_seq_len_interpolation_factor",
    "bias_activation_fusion": "bias_gelu_fusion",
    "seq_length": "max_position_embeddings",
}
_SILU, _GELU = "torch.nn.functional.silu", ("torch._C._nn.gelu", "torch.nn.functional.gelu")
#: The fields that are functions, each with its usual value.
_FUNCTIONS = {"activation_func": _SILU, "transformer_layer_spec": "megatron.training.models.gpt.default_layer_spec"}
_STOCK_LAYERS = re.compile(r"(megatron|nemo)\.[\w.]+\.(default|local|transformer_engine)_layer_spec")
#: Fields that change the model's function, and that have no argument for `gpt_model` to refuse.
_UNSET = ("softmax_scale", "use_transformer_engine_full_layer_spec", "restore_modelopt_state", "mtp_enabled")


def target_of(value: object) -> str:
    """Return the class or function that a config names, which lrshim never imports. "" if there is none."""
    return str(view(value).get("_target_") or "")


class Provider(NamedTuple):
    #: The fields of a TransformerConfig, and the arguments of GPTModel.
    model: Mapping[str, Any]
    #: The fields of the OptimizerConfig, and the other settings that have the names of Megatron's arguments.
    training: Mapping[str, Any]
    #: The class of the model or of its config, unless that class is known to build Megatron's plain GPTModel.
    other_class: str | None = None
    own_groups: str | None = None

    def arguments(self) -> dict[str, Any]:
        model = self.model
        values = {
            **self.training,
            **model,
            **{argument: model[field] for field, argument in _RENAMED.items() if field in model},
            # A mixed-precision setting may be saved in either config alone.
            **{name: self.training[name] for name in ("bf16", "fp16") if self.training.get(name)},
            "swiglu": bool(model.get("gated_linear_unit")),
            "group_query_attention": model.get("num_query_groups") not in (None, model.get("num_attention_heads")),
            "untie_embeddings_and_output_weights": not model.get("share_embeddings_and_output_weights"),
            **({OWN_GROUPS: self.own_groups} if self.own_groups else {}),
        }
        return {name: value for name, value in values.items() if name != "_target_" and not isinstance(value, dict)}

    def require_a_stock_model(self) -> None:
        """Refuse a model that `arguments` does not describe."""
        from lrshim.models.values import unsupported

        if self.other_class:
            raise unsupported("the class", self.other_class, "That class may change Megatron's GPTModel.")
        if absent := next((name for name in _FUNCTIONS if name not in self.model), None):
            raise CheckpointError(
                f"The saved config lacks {absent}. A GPTModelConfig saves no functions.",
                f"Add the run's under `model` in run_config.yaml, as in {absent}: {{_target_: {_FUNCTIONS[absent]}}}.",
            )
        layers, activation = self.model.get("transformer_layer_spec"), target_of(self.model.get("activation_func"))
        if layers is not None and not _STOCK_LAYERS.fullmatch(target_of(layers)):
            raise unsupported("transformer_layer_spec", target_of(layers) or layers)
        if activation not in ((_SILU,) if self.model.get("gated_linear_unit") else _GELU):
            raise unsupported("activation_func", activation)
        if name := next((name for name in _UNSET if self.model.get(name)), None):
            raise unsupported(name, self.model[name])
