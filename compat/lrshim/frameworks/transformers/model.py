"""The model that a folder's config describes, built by transformers with no memory for its weights."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from lrshim.checkpoint import weight_files
from lrshim.errors import CheckpointError
from lrshim.formats import files
from lrshim.formats.tensors import CODES, Tensor, in_memory
from lrshim.formats.weights import Weights
from lrshim.frameworks.transformers import declared
from lrshim.frameworks.transformers.file_names import ADAPTER_CONFIG, MODEL_CONFIG
from lrshim.optimizer.names import parameter_key
from lrshim.optimizer.naming import Model


def at(folder: Path, build: bool = True) -> Model | None:
    """Return the model that a folder describes, or None if it has no config. Raise if the model cannot be built."""
    has_adapter = (folder / ADAPTER_CONFIG).is_file()
    if not (has_adapter or (folder / MODEL_CONFIG).is_file()):
        return None
    if known := None if has_adapter else declared.at(folder / MODEL_CONFIG):
        return known
    return described(folder) if build else None


def described(folder: Path) -> Model:
    stamps = tuple(
        path.stat().st_mtime_ns for path in (folder / MODEL_CONFIG, folder / ADAPTER_CONFIG) if path.exists()
    )
    model = _described(folder.resolve(), stamps)
    # The loaded weights are written back under the path that the user gave, which may be relative or a link.
    return model if (folder / ADAPTER_CONFIG).exists() else replace(model, load=partial(_loaded, folder))


@lru_cache(4)
def _described(folder: Path, stamps: tuple[int, ...]) -> Model:
    has_adapter = (folder / ADAPTER_CONFIG).exists()
    model = _with_adapter(folder) if has_adapter else _built(folder / MODEL_CONFIG)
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
    """Return an adapter's base weights under their names in the adapted model, if all are on this machine."""
    configs = _base_configs(folder, files.read_json(folder / ADAPTER_CONFIG))
    held: Mapping[str, Tensor] = {}
    for base in (path.parent for path in configs if path.parent != folder):
        with suppress(CheckpointError):
            held = held or weight_files.find(base).tensors
    own = set(map(parameter_key, weight_files.find(folder).tensors))
    ties, found = described(folder).ties, {}
    for name in (name for name in live_names if parameter_key(name) not in own and name not in ties):
        plain = re.sub(r"\.(base_layer|original_module)(?=\.)", "", name).removeprefix("base_model.model.")
        if plain not in held:
            return {}
        found[name] = held[plain]
    return found


def class_in(path: Path) -> tuple[Any, Any]:
    """Return the model class that a config.json names, and the config as that class's config object."""
    config = files.read_json(path)
    architectures = config.get("architectures")
    try:
        import torch  # noqa: F401
        import transformers
    except ImportError as error:
        raise CheckpointError(
            f"Building its model needs {error.name}.", "Run `pip install torch transformers`.", path=path.parent
        ) from None
    name = architectures[0] if isinstance(architectures, list) and architectures else None
    if name is None:
        fix = 'Add the model\'s class to it, as in "architectures": ["T5ForConditionalGeneration"].'
        raise CheckpointError("The config does not say which class the model is.", fix, path=path)
    kind: Any = getattr(transformers, name, None) if isinstance(name, str) else None
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        raise CheckpointError(
            f"The model's architecture, {name}, is not part of transformers, and lrshim runs no code from a "
            "checkpoint.",
            path=path,
        )
    # These two can name code to fetch.
    plain = {key: value for key, value in config.items() if "attn_impl" not in key and "experts_impl" not in key}
    try:
        return kind, getattr(transformers, str(name)).config_class.from_dict(plain)
    except Exception as error:
        raise CheckpointError(f"transformers cannot build {name} from it ({error}).", path=path) from None


def _built(path: Path) -> Any:
    kind, config = class_in(path)
    import torch

    try:
        with torch.device("meta"):
            return kind(config)
    except Exception as error:
        raise CheckpointError(f"transformers cannot build {kind.__name__} from it ({error}).", path=path) from None


def _loaded(folder: Path) -> Weights:
    """Load the weights with transformers, which alone knows how it fuses a file's tensors into parameters."""
    kind, config = class_in(folder / MODEL_CONFIG)
    import torch
    import transformers

    transformers.utils.logging.disable_progress_bar()
    try:
        model, found = kind.from_pretrained(
            folder, config=config, dtype="auto", use_safetensors=True, local_files_only=True, output_loading_info=True
        )
    except Exception as error:
        raise CheckpointError(
            f"transformers cannot load it ({error!s:.300}).", "Give whole safetensors files.", path=folder
        ) from None
    if found["missing_keys"]:
        raise CheckpointError(
            f"The model lacks {min(found['missing_keys'])}.", "Give all of the model's weights.", path=folder
        )

    def lazy(values: Any) -> Tensor:
        dtype = str(values.dtype).removeprefix("torch.")
        flat = values.detach().reshape(-1).view(torch.uint8).numpy().view(CODES[dtype])
        return in_memory(dtype, tuple(values.shape), flat)

    aliases = described(folder).ties
    held = {name: lazy(values) for name, values in model.state_dict().items() if name not in aliases}
    return Weights(str(folder), held, is_ordered=True, home=folder / "model.safetensors")


def _with_adapter(folder: Path) -> Any:
    settings = files.read_json(folder / ADAPTER_CONFIG)
    path = next(_base_configs(folder, settings), None)
    if path is None or settings.get("peft_type") != "LORA" or settings.get("megatron_config"):
        raise CheckpointError(
            f"To build a LoRA adapter's model, put its base model's {MODEL_CONFIG} in this folder.", path=folder
        )
    model = _built(path)
    try:
        import peft
        import torch

        config = peft.LoraConfig.from_peft_type(
            **{**settings, "inference_mode": False, "init_lora_weights": False, "base_model_name_or_path": None}
        )
        with torch.device("meta"):
            return peft.get_peft_model(model, config)
    except Exception as error:
        raise CheckpointError(f"peft cannot build it ({error}).", path=folder / ADAPTER_CONFIG) from None


def _base_configs(folder: Path, settings: Mapping[str, Any]) -> Iterator[Path]:
    """Yield the base model's config: beside the adapter's, in the folder that it names, or in the hub's cache."""
    base = str(settings.get("base_model_name_or_path") or folder)
    return (
        path for path in (folder / MODEL_CONFIG, Path(base, MODEL_CONFIG), _cached(base)) if path and path.is_file()
    )


def _cached(name: str) -> Path | None:
    try:
        from huggingface_hub import try_to_load_from_cache

        found = try_to_load_from_cache(name, MODEL_CONFIG)
    except (ImportError, ValueError):
        return None
    return Path(found) if isinstance(found, str) else None
