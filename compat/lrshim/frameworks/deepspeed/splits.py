"""How tensor parallelism slices each parameter: by the checkpoint's own record, or by a fork's known names."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from lrshim.formats import tensors
from lrshim.formats.tensors import Shape, Tensor

MEGATRON_DEEPSPEED, NEOX = "Megatron-DeepSpeed", "GPT-NeoX"
#: All that GPT-NeoX saves as `args`. A resume demands that the launch has the same value for each one that is saved.
_NEOX_ARGUMENTS = {
    *("num_layers", "hidden_size", "num_attention_heads", "max_position_embeddings", "tokenizer_type"),
    *("make_vocab_size_divisible_by", "padded_vocab_size", "model_parallel_size"),
}
#: The syntax that the recorded patterns are known to use. Other syntax could take exponential time to match.
_PLAIN_PATTERN = re.compile(r"\^?(?:\\d\+|\\\.|\.\*|[\w.]){1,200}\$?")
_MOST_REPEATS = 4


class Split(NamedTuple):
    #: The axis that the ranks share out. None if each rank has the whole parameter.
    axis: int | None
    #: 2 if each rank has its rows of the gate and then its rows of the up projection.
    parts: int = 1

    def entries(self) -> dict[str, Any]:
        """Return what a universal checkpoint's file has beside the tensor, for the loader to slice it by."""
        if self.axis is None:
            return {}
        return {"cat_dim": self.axis, **({"param_n_sub_params": self.parts} if self.parts > 1 else {})}

    def fits(self, shapes: Sequence[Shape]) -> bool:
        if len(set(shapes)) > 1:
            return False
        return self.axis is None or (self.axis < len(shapes[0]) <= 2 and not shapes[0][self.axis] % self.parts)

    def join(self, slices: Sequence[Tensor]) -> Tensor:
        if self.axis is None or len(slices) == 1:
            return slices[0]
        height, *rest = slices[0].shape
        if self.axis == 1:
            tiles = [((0, rank * rest[0]), tile) for rank, tile in enumerate(slices)]
            return tensors.tiled((height, rest[0] * len(slices)), tiles)
        size = slices[0].size // self.parts
        pieces = [own.part(part * size, (size,)) for part in range(self.parts) for own in slices]
        return tensors.joined(pieces).shaped((height * len(slices), *rest))


REPLICATED, BY_ROWS, BY_COLUMNS, GATED = Split(None), Split(0), Split(1), Split(0, 2)

#: What comes before a name in the tables: a pipeline's layer or tied module, or a part of the model without a pipeline.
_PREFIX = re.compile(r"\d+\.|tied_modules\.embed\.|language_model\.(embedding\.|encoder\.(layers\.\d+\.)?)?")
_NORM = r"((input|post_attention|final)_layernorm\.|(word_embeddings\.)?norm\.)?(weight|bias|scale|offset|g)"
_ATTENTION = r"(self_)?attention\."
_KNOWN = {
    REPLICATED: (
        _NORM,
        r"(position|tokentype)_embeddings\.(weight|inv_freq)",
        rf"{_ATTENTION}(dense\.bias|rotary_emb\.inv_freq)",
        r"mlp\.(dense_4h_to_h|linear2|w2)\.bias",
    ),
    BY_ROWS: (
        r"(word_embeddings|lm_head|output_layer|final_linear)\.weight",
        rf"{_ATTENTION}((query_key_value|query|key_value)\.(weight|bias)|alibi_embed\.slopes)",
        r"mlp\.(dense_h_to_4h|linear1|w1|w3)\.(weight|bias)",
    ),
    BY_COLUMNS: (rf"{_ATTENTION}dense\.weight", r"mlp\.(dense_4h_to_h|linear2|w2)\.weight"),
}
_MLP_INPUT = re.compile(r"(.*\.mlp\.)(dense_h_to_4h|linear1)\.\w+")
_MLP_OUTPUTS = {"dense_h_to_4h": "dense_4h_to_h.weight", "linear1": "linear2.weight"}
#: The biases that GPT-NeoX adds on every rank before it sums over the ranks, if the residual is parallel.
OUTPUT_BIAS = re.compile(r"\d+\.(attention\.dense|mlp\.(dense_4h_to_h|linear2|w2))\.bias")

#: The lists of patterns in `universal_checkpoint_info`, in the order that DeepSpeed tries them.
_RECORDED = {
    "tp_replicated_parameter_patterns": REPLICATED,
    "parameter_to_average_patterns": REPLICATED,
    "parameter_with_2_sub_params_cat_dim_0": GATED,
    "parameter_with_row_parallelism_patterns": BY_COLUMNS,
    "vocabulary_parameter_patterns": BY_ROWS,
}
#: AutoTP records these. They describe slices that the lists above cannot.
_UNREAD = ("affine_map", "parameter_with_sub_params", "autotp_unsupported_parameter_patterns")


def fork_of(arguments: Mapping[str, Any]) -> str | None:
    """Return the fork of Megatron that saved these arguments. BLOOM's is a Megatron-DeepSpeed."""
    if "tensor_model_parallel_size" in arguments:
        return MEGATRON_DEEPSPEED
    return NEOX if "padded_vocab_size" in arguments and arguments.keys() <= _NEOX_ARGUMENTS else None


class Splits(NamedTuple):
    """What one checkpoint shows of its slices."""

    #: The saved `universal_checkpoint_info`, and the saved `args`.
    info: Mapping[str, Any]
    arguments: Mapping[str, Any]
    #: The shape of each weight on one tensor-parallel rank.
    shapes: Mapping[str, Shape]

    def of(self, name: str) -> Split | None:
        """Return the split that the checkpoint or the fork's table names for a weight, or None."""
        if not self.is_readable:
            return None
        recorded = (split for key, split in _RECORDED.items() if any(re.match(p, name) for p in self._patterns(key)))
        return next(recorded, None) or self._known(name)

    @property
    def is_readable(self) -> bool:
        patterns = [pattern for key in _RECORDED for pattern in self._patterns(key)]
        are_plain = all(_PLAIN_PATTERN.fullmatch(p) and p.count("+") + p.count("*") <= _MOST_REPEATS for p in patterns)
        return are_plain and not any(map(self.info.get, _UNREAD))

    @property
    def lists_the_exceptions(self) -> bool:
        """True if the record lists the row-parallel weights, which declares that what it omits is cut on axis 0."""
        is_listed = bool(self._patterns("parameter_with_row_parallelism_patterns"))
        # A fork's record has the names of its stock layers alone, so it says nothing of a layer that was added.
        return is_listed and self.is_readable and not fork_of(self.arguments)

    def _patterns(self, key: str) -> list[str]:
        listed = self.info.get(key)
        return list(map(str, listed)) if isinstance(listed, (list, tuple)) else []

    def _known(self, name: str) -> Split | None:
        fork, prefix = fork_of(self.arguments), _PREFIX.match(name)
        if not (fork and prefix and name in self.shapes):
            return None
        own, shape = name[prefix.end() :], self.shapes[name]
        if re.fullmatch(_NORM, own):
            return REPLICATED if len(shape) == 1 else None
        if found := _MLP_INPUT.fullmatch(name):
            output = self.shapes.get(found[1] + _MLP_OUTPUTS[found[2]], ())
            return {output[1:]: BY_ROWS, tuple(2 * width for width in output[1:]): GATED}.get(shape[:1])
        if fork == NEOX and own.startswith("attention.query_key_value."):
            # With grouped queries, GPT-NeoX has had two orders of rows, and its checkpoints do not show which.
            output = self.shapes.get(f"{prefix[0]}attention.dense.weight", ())
            return BY_ROWS if shape[:1] == tuple(3 * width for width in output[1:]) else None
        if own == "final_linear.weight" and shape[1:] != (self.arguments.get("hidden_size"),):
            return BY_COLUMNS  # output_layer_parallelism: row
        return next((split for split, known in _KNOWN.items() if any(re.fullmatch(p, own) for p in known)), None)
