"""Reads a NeMo 2 checkpoint: Megatron's torch_dist in `weights`, and the configs in `context`."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from lrshim.checkpoint.reader import CheckpointReader
from lrshim.formats import configs, files
from lrshim.formats.scalars import as_count
from lrshim.formats.torchfile.nodes import at, view
from lrshim.frameworks.megatron import distributed
from lrshim.frameworks.megatron.model_provider import Provider, target_of
from lrshim.frameworks.megatron.optimizer_files import MegatronFiles
from lrshim.frameworks.megatron.reader import MegatronReader
from lrshim.run.config import TrainingConfig
from lrshim.run.facts import fact_if
from lrshim.run.overrides import Overrides

_MODEL, _TRAINER = "context/model.yaml", "context/io.json"
_PACKAGE = r"nemo\.collections\.llm\.gpt\.model\."
#: The classes that only give defaults to Megatron's GPTModel, apart from Llama 3.1's rope scaling.
_STOCK_MODEL = re.compile(
    rf"{_PACKAGE}(base\.GPT|llama\.Llama|mistral\.Mistral|mixtral\.Mixtral|qwen2\.Qwen2|qwen3\.Qwen3)Model"
)
_STOCK_CONFIG = re.compile(
    rf"{_PACKAGE}(base\.GPT|llama\.(Code)?Llama(2|3|31|32)?|mistral\.Mistral(NeMo)?|mixtral\.Mixtral|qwen2\.Qwen25?"
    r"|qwen3\.Qwen3(MoE)?)Config\w*"
)
#: Llama 3.1's rope scaling has these settings besides its factor. Megatron's has only these values for them.
_FIXED_ROPE = {"low_freq_factor": 1, "high_freq_factor": 4, "old_context_len": 8192}
_ATTRIBUTE = re.compile(r"Attr\(name='(\w+)'\)")
_OF_THE_DATA = ("seq_length", "micro_batch_size", "reset_position_ids", "reset_attention_mask", "eod_mask_loss")


@dataclass(frozen=True, eq=False, repr=False)
class NemoReader(MegatronReader):
    @classmethod
    def open_folder(cls, folder: Path, overrides: Overrides) -> CheckpointReader | None:
        weights = folder / "weights"
        if not (files.is_there(folder / _MODEL) and weights.is_dir() and distributed.is_megatrons(weights)):
            return None
        saved, top = distributed.read(weights)
        data, trainer = _arguments_of(folder, "<root>.extra['datamodule']", "<root>.trainer")
        batch_size = None if data.get("rampup_batch_size") else as_count(data.get("global_batch_size"))
        config = TrainingConfig(
            batch_size=fact_if(batch_size, _TRAINER), until=fact_if(as_count(trainer.get("max_steps")), _TRAINER)
        )
        return cls(folder, saved.with_config(config)._replace(label=str(folder)), weights, (top,))

    @cached_property
    def _files(self) -> MegatronFiles:
        return _NemoFiles(self.saved, self.folder, self.tops[0], lambda: self._arguments)

    @cached_property
    def _provider(self) -> Provider:
        saved = configs.load(self.root / _MODEL)
        model, optim = dict(view(saved.get("config"))), view(saved.get("optim"))
        others = [
            target_of(own) or "unknown"
            for own, stock in ((saved, _STOCK_MODEL), (model, _STOCK_CONFIG))
            if not stock.fullmatch(target_of(own))
        ]
        if saved.get("model_transform"):
            others.append(target_of(saved["model_transform"]) or "model_transform")
        if "scale_factor" in model:
            model |= {"rope_scaling": True, "rope_scaling_factor": model["scale_factor"]}
            others += [f"{target_of(model)}({k}={model.get(k)})" for k, v in _FIXED_ROPE.items() if model.get(k) != v]
        rules = (name for name in ("no_weight_decay_cond", "scale_lr_cond") if optim.get(name))
        (data,) = _arguments_of(self.root, "<root>.extra['datamodule']")
        training = {**{name: data[name] for name in _OF_THE_DATA if name in data}, **view(optim.get("config"))}
        return Provider(model, training, next(iter(others), None), next(rules, None))


class _NemoFiles(MegatronFiles):
    @property
    def _groups(self) -> Sequence[Mapping[str, Any]]:
        """NeMo multiplies each group's weight decay by its `wd_mult` once, and then removes that key."""
        decays = any(group.get("weight_decay") for group in self.entry.groups)
        return [{"wd_mult": float(bool(g.get("weight_decay")) or not decays), **g} for g in self.entry.groups]


def _arguments_of(folder: Path, *paths: str) -> list[dict[str, Any]]:
    """Return the arguments that the script gave some objects. io.json is Fiddle's list of every object, by its paths.

    An argument that is itself an object is returned as the reference to that object.
    """
    objects = view(files.read_json(folder / _TRAINER).get("objects")) if files.is_there(folder / _TRAINER) else {}
    found: dict[str, dict[str, Any]] = {path: {} for path in paths}
    for saved in map(view, objects.values()):
        known_as, items = saved.get("paths"), saved.get("items")
        if not (isinstance(known_as, list) and isinstance(items, list)):
            continue
        for path in (path for path in paths if path in known_as):
            named = ((_ATTRIBUTE.fullmatch(str(at(item, [0]))), view(at(item, [1]))) for item in items)
            found[path] = {name[1]: value.get("value", value.get("key")) for name, value in named if name}
    return list(found.values())
