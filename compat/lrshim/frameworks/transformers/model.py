"""The model that a folder's config describes, built by transformers with no memory for its weights."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from lrshim.errors import CheckpointError
from lrshim.formats import files, weights
from lrshim.formats.tensors import CODES, Tensor, in_memory
from lrshim.formats.weights import Weights
from lrshim.frameworks.transformers import decoders
from lrshim.optimizer import naming
from lrshim.optimizer.names import parameter_key
from lrshim.optimizer.naming import Model
from lrshim.optimizer.state import OptimizerState

CONFIG, ADAPTER = "config.json", "adapter_config.json"
_NOT_DECAYED = re.compile(r"bias|layernorm|rmsnorm|(^|\.|_)norm($|\.)")
_LAYER_NORM = re.compile(r"(^|\.)ln_\w+\.weight$")


def at(folder: Path, build: bool = True) -> Model | None:
    """None where the folder describes none. It refuses one that cannot be built."""
    has_adapter = (folder / ADAPTER).is_file()
    if not (has_adapter or (folder / CONFIG).is_file()):
        return None
    with suppress(CheckpointError):
        if known := None if has_adapter else decoders.at(folder / CONFIG):
            return known
    return described(folder) if build else None


def described(folder: Path) -> Model:
    stamps = tuple(path.stat().st_mtime_ns for path in (folder / CONFIG, folder / ADAPTER) if path.exists())
    model = _described(folder.resolve(), stamps)
    # The loaded weights are written back under the path that the user gave, which may be relative or a link.
    return model if (folder / ADAPTER).exists() else replace(model, load=partial(_loaded, folder))


@lru_cache(4)
def _described(folder: Path, stamps: tuple[int, ...]) -> Model:
    has_adapter = (folder / ADAPTER).exists()
    model = _with_adapter(folder) if has_adapter else _built(folder / CONFIG)
    import transformers

    parameters = dict(model.named_parameters())
    trained = [name for name, parameter in parameters.items() if parameter.requires_grad]
    decaying = set(transformers.Trainer.get_decay_parameter_names(None, model))
    firsts = {id(parameter): name for name, parameter in parameters.items()}
    shapes = {name: tuple(parameter.shape) for name, parameter in parameters.items()}
    return Model(
        {name: shapes[name] for name in trained},
        [[name for name in trained if (name in decaying) == decays] for decays in (True, False)],
        {name: firsts[id(p)] for name, p in model.named_parameters(remove_duplicate=False) if firsts[id(p)] != name},
        with_frozen=shapes if has_adapter else {},
        load_base=partial(_base_weights, folder, tuple(model.state_dict())) if has_adapter else None,
    )


def _base_weights(folder: Path, live_names: tuple[str, ...]) -> dict[str, Tensor]:
    """An adapter's base weights, under their names in the adapted model; none unless all are on this machine."""
    configs = _base_configs(folder, files.read_json(folder / ADAPTER))
    held: Mapping[str, Tensor] = {}
    for base in (path.parent for path in configs if path.parent != folder):
        with suppress(CheckpointError):
            held = held or weights.at(base).tensors
    own = set(map(parameter_key, weights.at(folder).tensors))
    ties, found = described(folder).ties, {}
    for name in (name for name in live_names if parameter_key(name) not in own and name not in ties):
        plain = re.sub(r"\.(base_layer|original_module)(?=\.)", "", name).removeprefix("base_model.model.")
        if plain not in held:
            return {}
        found[name] = held[plain]
    return found


def class_in(path: Path) -> tuple[Any, Any]:
    """The class that a config names, and the config as its object."""
    config = files.read_json(path)
    architectures = config.get("architectures")
    try:
        import torch  # noqa: F401
        import transformers
    except ImportError as error:
        raise CheckpointError(
            f"{path.parent}: Building its model needs {error.name}. Run `pip install torch transformers`."
        ) from None
    name = architectures[0] if isinstance(architectures, list) and architectures else None
    kind: Any = getattr(transformers, name, None) if isinstance(name, str) else None
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        raise CheckpointError(
            f"{path}: Its architecture, {name}, is not part of transformers, and lrshim runs no code from a checkpoint."
        )
    # These two can name code to fetch.
    plain = {key: value for key, value in config.items() if "attn_impl" not in key and "experts_impl" not in key}
    try:
        return kind, getattr(transformers, str(name)).config_class.from_dict(plain)
    except Exception as error:
        raise CheckpointError(f"{path}: transformers cannot build {name} from it ({error}).") from None


def _built(path: Path) -> Any:
    kind, config = class_in(path)
    import torch

    try:
        with torch.device("meta"):
            return kind(config)
    except Exception as error:
        raise CheckpointError(f"{path}: transformers cannot build {kind.__name__} from it ({error}).") from None


def _loaded(folder: Path) -> Weights:
    """transformers alone knows how a file's keys become parameters, as when it fuses experts."""
    kind, config = class_in(folder / CONFIG)
    import torch
    import transformers

    transformers.utils.logging.disable_progress_bar()
    try:
        model, found = kind.from_pretrained(
            folder, config=config, dtype="auto", use_safetensors=True, local_files_only=True, output_loading_info=True
        )
    except Exception as error:
        raise CheckpointError(
            f"{folder}: transformers cannot load it ({error!s:.300}). Give whole safetensors files."
        ) from None
    if found["missing_keys"]:
        raise CheckpointError(f"{folder}: It lacks {min(found['missing_keys'])}. Give all of the model's weights.")

    def lazy(values: Any) -> Tensor:
        dtype = str(values.dtype).removeprefix("torch.")
        flat = values.detach().reshape(-1).view(torch.uint8).numpy().view(CODES[dtype])
        return in_memory(dtype, tuple(values.shape), flat)

    aliases = described(folder).ties
    held = {name: lazy(values) for name, values in model.state_dict().items() if name not in aliases}
    return Weights(str(folder), held, is_ordered=True, home=folder / "model.safetensors")


def _with_adapter(folder: Path) -> Any:
    settings = files.read_json(folder / ADAPTER)
    path = next(_base_configs(folder, settings), None)
    if path is None or settings.get("peft_type") != "LORA" or settings.get("megatron_config"):
        raise CheckpointError(
            f"{folder}: To build a LoRA adapter's model, put its base model's {CONFIG} in this folder."
        )
    model = _built(path)
    try:
        import peft
        import torch

        config = peft.LoraConfig.from_peft_type(**{**settings, "inference_mode": False, "init_lora_weights": False})
        with torch.device("meta"):
            return peft.get_peft_model(model, config)
    except Exception as error:
        raise CheckpointError(f"{folder / ADAPTER}: peft cannot build it ({error}).") from None


def _base_configs(folder: Path, settings: Mapping[str, Any]) -> Iterator[Path]:
    """The base model's config is beside the adapter's, in the folder that it names, or in the hub's local cache."""
    base = str(settings.get("base_model_name_or_path") or folder)
    return (path for path in (folder / CONFIG, Path(base, CONFIG), _cached(base)) if path and path.is_file())


def _cached(name: str) -> Path | None:
    try:
        from huggingface_hub import try_to_load_from_cache

        found = try_to_load_from_cache(name, CONFIG)
    except (ImportError, ValueError):
        return None
    return Path(found) if isinstance(found, str) else None


def trainers_groups(adam: OptimizerState, models: Iterable[Model], folder: Path) -> list[list[str]]:
    """Trainer's two groups. Where the names alone show which vectors are norms, nothing has to be built."""
    shapes = {parameter.key: parameter.master_weights.shape for parameter in adam.parameters}
    exempt = {key for key in shapes if _NOT_DECAYED.search(key.lower()) or _LAYER_NORM.search(key)}
    is_plain = all(key in exempt for key, shape in shapes.items() if len(shape) < 2)
    model = naming.having(shapes, models)
    if model is None or model.is_stated or not (model.groups or is_plain):
        with suppress(CheckpointError):
            # A script may have added a module, such as a value head, that the config knows nothing of.
            model = naming.having(shapes, filter(None, [at(folder)])) or model
    if model is None:
        raise naming.OrderError(f"{folder}: Trainer's groups follow the model's order, which nothing here gives.")
    if model.is_stated and len(model.shapes) > 2 and list(model.shapes) == sorted(model.shapes):
        raise naming.OrderError(
            f"{folder}: Trainer's groups follow the model's order, and the names are in the alphabet's. If the model "
            "really has that one, give --into a checkpoint that Trainer has saved with these weights."
        )
    if model.groups:
        exempt = set(map(parameter_key, model.groups[1]))
    elif not is_plain:
        unknown = {key for key, shape in shapes.items() if len(shape) < 2} - exempt
        if len(adam.groups) != 2:
            raise CheckpointError(
                f"{folder}: Trainer's groups depend on whether {min(unknown)} is a LayerNorm's, which is not shown. "
                "Give --into a checkpoint that Trainer has saved with these weights."
            )
        exempt |= unknown & set(min(reversed(adam.groups), key=lambda group: group.hyperparameters.weight_decay).keys)
    # Trainer leaves an adapter's frozen base out. A base weight that the source trains is refused by `regrouped`.
    order = [key for key in map(parameter_key, model.shapes) if key in shapes]
    return [[key for key in order if (key in exempt) == is_exempt] for is_exempt in (False, True)]
