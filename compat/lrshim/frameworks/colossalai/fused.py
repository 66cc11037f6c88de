"""The moments of GPT-2's fused attention, which the hybrid plugin saves in another order than the weights.

With tensor parallelism each rank has its queries, keys and values side by side. The plugin saves the weights as all
queries, all keys and all values, but the moments as one rank after another. No file records the number of ranks. The
moments show it: a key's bias cancels in the softmax, so its gradient is only rounding error.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace

from lrshim.errors import CheckpointError
from lrshim.formats import tensors
from lrshim.formats.tensors import Tensor
from lrshim.formats.weights import Weights
from lrshim.optimizer.kinds import EXP_AVG_SQ
from lrshim.optimizer.state import OptimizerState, ParameterState

MODULE = "attn.c_attn"
#: The vision encoders of BLIP-2 and SAM are sliced likewise. lrshim only refuses their slices.
_FUSED = re.compile(rf".*({MODULE}|vision_model\.encoder\..*\.self_attn\.qkv|vision_encoder\..*\.attn\.qkv)\.weight")
_MOST_RANKS = 64
#: The share of the keys' biases that must be among the third with the least gradient. A wrong order gets at most half.
_MOST_OF_THEM = 0.75


def as_the_weights(saved: OptimizerState, weights: Callable[[], Weights]) -> OptimizerState:
    """Return the saved state with each moment in its weight's order. `weights` is called only for a likely GPT-2."""
    width, ranks = _slicing(saved, weights)
    return _reordered(saved, width, (ranks, 3)) if ranks > 1 else saved


def as_saved(new: OptimizerState, saved: OptimizerState, weights: Callable[[], Weights]) -> OptimizerState:
    """Return a new state in the order that the run which wrote `saved` loads."""
    width, ranks = _slicing(saved, weights)
    return _reordered(new, width, (3, ranks)) if ranks > 1 else new


def _shape_of(parameter: ParameterState) -> tuple[int, ...]:
    return parameter.first_slot.shape if parameter.first_slot else ()


def _slicing(saved: OptimizerState, weights: Callable[[], Weights]) -> tuple[int, int]:
    """Return the model's width, and the number of ranks that sliced its attention."""
    shapes = set(map(_shape_of, saved.parameters))
    if not any(len(shape) == 2 and max(shape) == 3 * min(shape) and (max(shape),) in shapes for shape in shapes):
        return 0, 1
    held = {name: tensor.shape for name, tensor in weights().tensors.items()}
    name = next((name for name, shape in held.items() if _FUSED.fullmatch(name) and shape in shapes), "")
    if not name:
        return 0, 1
    width = min(held[name])
    biases = (p.slots[EXP_AVG_SQ] for p in saved.parameters if _shape_of(p) == (3 * width,))
    shown = {ranks for bias in biases if (ranks := _ranks_shown_by(bias, width))}
    # The parameters have no names yet, so they are reordered by shape.
    alike = [own for own, shape in held.items() if shape in (held[name], (3 * width,))]
    if shown != {1} and (len(shown) != 1 or not all(f"{MODULE}." in own for own in alike)):
        raise CheckpointError(
            f"With tensor parallelism, ColossalAI saves the moments of {name} in another order than the weight, and "
            "lrshim cannot restore that order here.",
            path=saved.label,
        )
    return width, shown.pop()


def _ranks_shown_by(squares: Tensor, width: int) -> int | None:
    import numpy as np

    values = tensors.decoded(squares.read(0, squares.size), squares.dtype)
    is_quiet = values < np.sort(values)[width]
    counts = (ranks for ranks in range(1, _MOST_RANKS + 1) if not width % ranks)
    return next((ranks for ranks in counts if is_quiet.reshape(ranks, 3, -1)[:, 1].mean() > _MOST_OF_THEM), None)


def _reordered(optimizer: OptimizerState, width: int, grid: tuple[int, int]) -> OptimizerState:
    """Take each fused row as a grid of equal blocks, and list its blocks column by column."""

    def reorder(slot: Tensor) -> Tensor:
        size, (height, length) = 3 * width // (grid[0] * grid[1]), grid
        rows = slot.size // (3 * width)
        order = [row * length + column for column in range(length) for row in range(height)]
        blocks = (tensors.strided(slot.shaped((slot.size,)), n * size, (rows, size), (3 * width, 1)) for n in order)
        tiles = [((0, place * size), block) for place, block in enumerate(blocks)]
        return tensors.tiled((rows, 3 * width), tiles).shaped(slot.shape)

    def own(parameter: ParameterState) -> ParameterState:
        if _shape_of(parameter) not in ((width, 3 * width), (3 * width,)):
            return parameter
        return replace(parameter, slots={name: reorder(slot) for name, slot in parameter.slots.items()})

    return optimizer.with_parameters(map(own, optimizer.parameters))
