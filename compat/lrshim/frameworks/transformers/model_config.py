"""Reads and writes the config.json of a declared architecture."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from lrshim.errors import CheckpointError, Problem, about
from lrshim.formats import files
from lrshim.formats.torchfile.nodes import view
from lrshim.frameworks.transformers.architectures import ARCHITECTURES, HEAD, Architecture
from lrshim.frameworks.transformers.file_names import ADAPTER_CONFIG, MODEL_CONFIG
from lrshim.models.config import DROPOUT_CHANGED, ModelConfig, RopeScaling, difference
from lrshim.models.layout import DeclaredModel
from lrshim.models.values import USE_INTO, checked, unsupported

Config = Mapping[str, Any]
_ACTIVATIONS = {"silu": "swiglu", "swish": "swiglu", "gelu": "gelu", "gelu_new": "gelu_tanh"}
_ACTIVATIONS |= {"gelu_pytorch_tanh": "gelu_tanh", "gelu_fast": "gelu_tanh"}
#: Other keys that transformers takes for the same setting.
_SYNONYMS = {"num_experts": "num_local_experts", "num_local_experts": "num_experts"}
_SYNONYMS |= {"n_embd": "hidden_size", "n_layer": "num_hidden_layers", "n_head": "num_attention_heads"}
_SYNONYMS |= {"n_positions": "max_position_embeddings"}
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
_FIRST_WINDOW_LAYER = 28


def architecture_of(config: Config) -> Architecture | None:
    """Return the declared architecture, or None. `auto_map` puts the checkpoint's own code in its place."""
    names = config.get("architectures")
    found = (
        own
        for own in ARCHITECTURES
        if names == [own.name] or (not names and config.get("model_type") == own.model_type)
    )
    return None if "auto_map" in config else next(found, None)


def undeclared_key(architecture: Architecture, config: Config) -> str | None:
    """Return a key whose value makes a variant of the architecture that its declaration does not cover."""
    neutral = {**architecture.defaults_only, "quantization_config": None}
    return next((key for key, value in neutral.items() if config.get(key) not in (None, value)), None)


def read_sizes(architecture: Architecture, config: Config) -> DeclaredModel:
    """Return the model with the right parameters. Settings that do not change any parameter may be left out."""
    fields = {
        field: config.get(_SYNONYMS.get(key, key), config.get(key, default))
        for field, (key, default) in architecture.keys.items()
    }
    names = {field: key for field, (key, _) in architecture.keys.items()}
    fields["activation"] = "swiglu" if architecture.fixed["norm"] == "RMSNorm" else "gelu"
    if "rope_base" in fields:
        fields["rope_base"] = _rope(config).get("rope_theta") or fields["rope_base"]
    model = checked({**fields, **architecture.fixed}, names)
    embedding = architecture.layout.before[0].name.format(kind="weight")
    ties = {f"{HEAD}.weight": embedding} if model.is_tied else {}
    return DeclaredModel(architecture.name, model, architecture.layout, config, ties=ties)


def _rope(config: Config) -> Config:
    return view(config.get("rope_scaling") or config.get("rope_parameters"))


def read(architecture: Architecture, config: Config) -> DeclaredModel:
    """Return the model with every setting, or refuse a setting that ModelConfig cannot express."""
    if undeclared := undeclared_key(architecture, config):
        raise unsupported(undeclared, config[undeclared])
    declared = read_sizes(architecture, config)
    model, (key, default) = declared.config, architecture.keys["activation"]
    activation: Any = _ACTIVATIONS.get(str(config.get(key, default)))
    if activation is None or (activation == "swiglu") != (model.activation == "swiglu"):
        raise unsupported(key, config[key])
    for key, neutral in (("is_causal", True), ("partial_rotary_factor", 1.0)):
        if (value := _rope(config).get(key, config.get(key))) not in (None, neutral):
            raise unsupported(key, value)
    model = model._replace(
        activation=activation,
        rope_scaling=_read_rope_scaling(config) if model.rope_base else None,
        sliding_window=model.sliding_window if _has_a_window(architecture, config, model.layers) else None,
        pooled_router_loss=model.pooled_router_loss if config.get("output_router_logits") else 0.0,
    )
    return declared._replace(config=model, notes=tuple(_notes(model, config)))


def _read_rope_scaling(config: Config) -> RopeScaling | None:
    rope = _rope(config)
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind == "default":
        return None
    # transformers prefers the original length from the top of the config.
    rope = {**rope, **{key: config[key] for key in RopeScaling._fields[-1:] if config.get(key)}}
    values: list[Any] = [rope.get(name) for name in RopeScaling._fields]
    if kind != "llama3" or not all(type(value) in (int, float) for value in values):
        raise unsupported("rope_type", kind)
    return RopeScaling(*values)


def _has_a_window(architecture: Architecture, config: Config, layers: int) -> bool:
    if architecture.window_switch and not config.get(architecture.window_switch):
        return False
    key, listed = architecture.first_window_layer, config.get("layer_types")
    if not (key or (listed and not architecture.expert_names)):
        return True
    first = config.get(key, _FIRST_WINDOW_LAYER)
    if isinstance(listed, list):
        key, windows = "layer_types", {kind == "sliding_attention" for kind in listed}
    else:
        windows = {type(first) is int and layer >= first for layer in range(layers)}
    if len(windows) != 1:
        raise unsupported(key, config.get(key, first), "Only some of the layers have a sliding window.")
    return bool(windows.pop())


def _notes(model: ModelConfig, config: Config) -> Iterator[str]:
    if model.rope_base and config.get("pad_token_id") is not None:
        yield (
            f"transformers gives the embedding of pad_token_id {config['pad_token_id']!r:.20} no gradient as an input, "
            "and the target does. The updates differ only if that token comes before tokens that count in the loss."
        )


def in_folder(folder: Path | None) -> DeclaredModel:
    """Return the model that a folder's config describes, for a move to a framework with models of its own."""
    if folder is None or not (files.is_there(folder / MODEL_CONFIG) or files.is_there(folder / ADAPTER_CONFIG)):
        raise CheckpointError(f"There is no {MODEL_CONFIG}, so the model is unknown.", "Give --model its folder.")
    if files.is_there(folder / ADAPTER_CONFIG):
        cause = "The run trains a LoRA adapter, which the target's model has no place for."
        raise CheckpointError(cause, "Choose another target.", path=folder)
    config = files.read_json(folder / MODEL_CONFIG)
    with about(folder / MODEL_CONFIG):
        if architecture := architecture_of(config):
            return read(architecture, config)
        what = (
            "the checkpoint's own code (auto_map)" if "auto_map" in config else f"{config.get('architectures')!r:.80}"
        )
        declared = ", ".join(own.name for own in ARCHITECTURES)
        raise CheckpointError(f"The architecture is {what}, and lrshim has the layouts of only {declared}.", USE_INTO)


def declare(model: ModelConfig, folder: Path | None) -> DeclaredModel:
    """Return another framework's model as an architecture of transformers. `folder` may have its original config."""
    original = files.read_json(folder / MODEL_CONFIG) if folder and files.is_there(folder / MODEL_CONFIG) else {}
    model, differences = model.with_router_loss(is_pooled=True)
    if model.norm == "RMSNorm" and (model.residual_dropout or model.embedding_dropout):
        differences += (_lost_dropout(model),)
        model = model._replace(residual_dropout=0.0, embedding_dropout=0.0)
    candidates = [(own, _written(own, model, original)) for own in ARCHITECTURES]
    if known := architecture_of(original):
        candidates = [
            (known, {**original, "architectures": [known.name]}),
            *sorted(candidates, key=lambda c: c[0] is not known),
        ]
    misfits = []
    for architecture, config in candidates:
        if architecture.needs_whole_heads and model.hidden_size % model.heads:
            continue
        try:
            declared = read(architecture, config)
        except CheckpointError:
            continue
        misfit = [field for field in model._fields if getattr(declared.config, field) != getattr(model, field)]
        if not misfit:
            return declared._replace(differences=differences, notes=())
        misfits.append((len(misfit), architecture.name, misfit[0]))
    _, closest, field = min(misfits, default=(0, ARCHITECTURES[0].name, "activation"))
    raise CheckpointError(
        f"None of the declared architectures has this model's settings. The closest, {closest}, cannot have "
        f"{field} = {getattr(model, field)} beside the others.",
        USE_INTO,
    )


def _lost_dropout(model: ModelConfig) -> Problem:
    cause = (
        f"The source has a dropout of {model.residual_dropout:g} on the embeddings and the residuals, and the "
        "target's architecture has none there."
    )
    return difference(DROPOUT_CHANGED, cause)


def _written(architecture: Architecture, model: ModelConfig, original: Config) -> dict[str, Any]:
    """Return a config that states every setting, in the spelling that transformers 4 and 5 both read."""
    config: dict[str, Any] = {"architectures": [architecture.name], "model_type": architecture.model_type}
    config |= {key: getattr(model, field) for field, (key, _) in architecture.keys.items()}
    config[architecture.keys["activation"][0]] = next(
        key for key, own in _ACTIVATIONS.items() if own == model.activation
    )
    if model.rope_scaling:
        config["rope_scaling"] = {"rope_type": "llama3", **model.rope_scaling._asdict()}
    if architecture.window_switch:
        config[architecture.window_switch] = model.sliding_window is not None
    if architecture.first_window_layer:
        config[architecture.first_window_layer] = 0 if model.sliding_window else model.layers
    if "experts" in architecture.keys:
        config["output_router_logits"] = bool(model.pooled_router_loss)
    # Only a tokenizer knows these, and transformers' defaults would be wrong for most.
    return config | {key: original.get(key) for key in _TOKEN_IDS}
