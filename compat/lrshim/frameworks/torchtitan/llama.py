"""torchtitan's Llama: its parameters in each release, and its settings."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from lrshim import registry
from lrshim.errors import CheckpointError, MissingFactError, Problem
from lrshim.formats.tensors import Tensor
from lrshim.frameworks.torchtitan.model_settings import POSITIONS, ROPE_SCALING
from lrshim.models.config import DROPOUT_CHANGED, FLAVOR_DIFFERS, ModelConfig, RopeScaling, difference
from lrshim.models.layout import DeclaredModel, Layout, Module, module
from lrshim.models.values import USE_INTO, checked, unsupported

Settings = Mapping[str, Any]
_NAME, EMBEDDING = "torchtitan's Llama", "tok_embeddings.weight"


def _layout(head: str, *fusable: Module) -> Layout:
    others = [module("attention.wo", "projection"), module("feed_forward.w2", "down")]
    others += [module("attention_norm", "attention_norm"), module("ffn_norm", "mlp_norm")]
    layer = [own._replace(name=f"layers.{{layer}}.{own.name}") for own in (*fusable, *others)]
    after = [module("norm", "final_norm"), module(head, "head")]
    return Layout([module("tok_embeddings", "embedding")], layer, after, rotates_neighbours=True)


_QKV = module("attention.qkv_linear.wqkv", "q", "k", "v", is_interleaved=True)
_GATE, _UP = module("feed_forward.w1", "gate"), module("feed_forward.w3", "up")
_LATEST = _layout("lm_head", _QKV, module("feed_forward.w13", "gate", "up", is_stacked=True))
#: 0.4; 0.3 with its default of one matrix for queries, keys and values, and with three; 0.2 and earlier.
_LAYOUTS = (
    _LATEST,
    _layout("lm_head", _QKV, _GATE, _UP),
    _layout("lm_head", *(module(f"attention.qkv_linear.w{name}", name) for name in "qkv"), _GATE, _UP),
    _layout("output", *(module(f"attention.w{name}", name) for name in "qkv"), _GATE, _UP),
)
#: The layers, width and heads of each flavor that torchtitan ships.
_FLAVORS = {
    "debugmodel": (6, 256, 16),
    "1B": (16, 2048, 32),
    "3B": (28, 3072, 24),
    "8B": (32, 4096, 32),
    "70B": (80, 8192, 64),
    "405B": (126, 16384, 128),
}
_VOCABULARIES = (2048, 128256)
#: The fields of ModelConfig that are one setting as they are.
_SAME = {
    "layers": "n_layers",
    "hidden_size": "dim",
    "heads": "n_heads",
    "key_value_heads": "n_kv_heads",
    "head_size": "head_dim",
    "ffn_size": "hidden_dim",
    "vocabulary": "vocab_size",
    "max_positions": POSITIONS,
    "norm_epsilon": "norm_eps",
    "is_tied": "enable_weight_tying",
    "rope_base": "rope_theta",
}
_FIXED: dict[str, Any] = {"activation": "swiglu", "norm": "RMSNorm"}
_DROPOUTS = ("attention_dropout", "residual_dropout", "embedding_dropout")
MASKING = (
    "From 0.3, torchtitan's attention stops at each position 0 that its data loader gives, so packed documents do not "
    "see each other. Pack the data on both sides in the same way."
)


def declare(model: ModelConfig) -> DeclaredModel:
    """Return another framework's model as the Llama of torchtitan 0.4."""
    differences: tuple[Problem, ...] = ()
    if dropout := max(getattr(model, name) for name in _DROPOUTS):
        differences = (difference(DROPOUT_CHANGED, f"The source has a dropout of {dropout:g}, and {_NAME} has none."),)
    settings = {name: getattr(model, field) for field, name in _SAME.items()}
    settings["rope_scaling"] = "llama" if model.rope_scaling else "none"
    settings |= dict(zip(ROPE_SCALING, model.rope_scaling or (), strict=False))
    built = _config(settings)
    for field in model._fields:
        if field not in _DROPOUTS and getattr(model, field) != getattr(built, field):
            cause = f"The model has {field} = {getattr(model, field)}, which {_NAME} cannot have."
            raise CheckpointError(cause, "Choose another target.")
    return _declared(built, _LATEST)._replace(settings=settings, differences=differences)


def read(
    settings: Settings | None, folder: Path | None, weights: Mapping[str, Tensor], scales_rope: bool
) -> DeclaredModel:
    """Return a saved run's model, from its job's config or else from the Hugging Face config in `folder`.

    `scales_rope` is False for torchtitan 0.1, whose flavors have no rope scaling.
    """
    layout = _layout_of(weights)
    described: DeclaredModel | None = None
    differences: tuple[Problem, ...] = ()
    if settings and "flavor" in settings:
        name = str(settings["flavor"]).partition("_")[0]  # the rest names an attention kernel
        settings = {**settings, **_flavor(name, layout, weights, scales_rope)} if name in _FLAVORS else None
    if settings:
        down = weights["layers.0.feed_forward.w2.weight"]
        model = _config({"hidden_dim": down.shape[-1], **settings})
        _require_a_plain_llama(settings, model)
        # A launch has only the length that it trains at, which is no limit of the model's.
        model = model._replace(max_positions=max(model.max_positions, _positions_in(folder)))
    elif folder:
        described = registry.load(registry.READ_DECLARED_MODEL)(folder)
        assert described
        model = declare(described.config).config
        differences = tuple(_flavor_differences(model, layout, weights, scales_rope))
    else:
        raise MissingFactError(
            "torchtitan's checkpoint does not record the model's heads, its rotary embedding or its norms' epsilon.",
            "model",
            fix="Give --model a folder with the model's config.json. From torchtitan 0.3, you can instead give "
            "--config the file that the job's debug.save_config_file names.",
        )
    return _declared(model, layout)._replace(differences=differences, notes=(MASKING,))


def _declared(model: ModelConfig, layout: Layout) -> DeclaredModel:
    head = layout.after[-1].name.format(kind="weight")
    return DeclaredModel(_NAME, model, layout, ties={head: EMBEDDING} if model.is_tied else {})


def _layout_of(names: Collection[str]) -> Layout:
    for layout in _LAYOUTS:
        if EMBEDDING in names and all(own.name.format(layer=0, kind="weight") in names for own in layout.layer):
            return layout
    raise CheckpointError(f"The model is not {_NAME}, which is the only one whose layout lrshim has.", USE_INTO)


def _config(settings: Settings) -> ModelConfig:
    model = checked({field: settings.get(name) for field, name in _SAME.items()} | _FIXED, _SAME)
    if model.rope_base is None or model.head_size % 2:
        cause = f"The model has no rotary embedding over the whole of each head, and {_NAME} has one."
        raise CheckpointError(cause, "Choose another target.")
    kind, numbers = settings.get("rope_scaling"), [settings.get(name, "") for name in ROPE_SCALING]
    if kind == "none":
        return model
    if kind != "llama" or not all(type(number) in (int, float) for number in numbers):
        raise unsupported("rope.scaling", kind)
    return model._replace(rope_scaling=RopeScaling(*numbers))


def _require_a_plain_llama(settings: Settings, model: ModelConfig) -> None:
    neutral = dict.fromkeys(("ffn_norm_eps", "final_norm_eps"), model.norm_epsilon)
    for name, value in {**neutral, "rope_dim": model.head_size, "window_size": [-1, 0], "activation_fn": {}}.items():
        if settings.get(name) not in (None, value):
            raise unsupported(name, settings[name])
    if settings.get("padding_idx") is not None:
        raise unsupported("padding_idx", settings["padding_idx"])


def _positions_in(folder: Path | None) -> int:
    try:
        return int(registry.load(registry.READ_DECLARED_MODEL)(folder).config.max_positions) if folder else 0
    except CheckpointError:
        return 0


def _flavor(name: str, layout: Layout, weights: Mapping[str, Tensor], scales_rope: bool) -> dict[str, Any]:
    layers, width, heads = _FLAVORS[name]
    is_small = name in ("1B", "3B")
    settings: dict[str, Any] = {"n_layers": layers, "dim": width, "n_heads": heads, "norm_eps": 1e-5}
    settings |= {"n_kv_heads": heads if name == "debugmodel" else 8, "vocab_size": weights[EMBEDDING].shape[0]}
    settings |= {"enable_weight_tying": is_small, "rope_theta": 500000}
    scaling = RopeScaling(32.0 if is_small and layout is _LATEST else 8.0)
    return settings | {
        "rope_scaling": "llama" if scales_rope else "none",
        **dict(zip(ROPE_SCALING, scaling, strict=True)),
    }


def _flavor_differences(
    model: ModelConfig, layout: Layout, weights: Mapping[str, Tensor], scales_rope: bool
) -> Iterator[Problem]:
    """torchtitan ignores the config.json beside its tokenizer, and some of its flavors differ from that file."""
    for name, sizes in _FLAVORS.items():
        if sizes[:2] != (model.layers, model.hidden_size) or model.vocabulary not in _VOCABULARIES:
            continue
        own = {**_flavor(name, layout, weights, scales_rope), "hidden_dim": model.ffn_size}
        stock = _config({**own, POSITIONS: model.max_positions})
        if field := next((field for field in model._fields if getattr(model, field) != getattr(stock, field)), None):
            cause = (
                f"The run has the sizes of torchtitan's flavor {name}, which has {field} = {getattr(stock, field)}. "
                f"config.json has {getattr(model, field)}, which is right only if the run had a flavor of its own."
            )
            yield difference(FLAVOR_DIFFERS, cause)
