"""The permutation that torch's samplers draw, from torch's own generator."""

from __future__ import annotations

from typing import Any

from lrshim.errors import LrshimError


def permutation(length: int, seed: int) -> Any:
    try:
        import torch
    except ImportError:
        raise LrshimError("A shuffled order needs torch's generator.", "Run `pip install torch`.") from None
    # The narrower type takes half the memory, and gives the same order.
    dtype = torch.int32 if length < 1 << 31 else torch.int64
    return torch.randperm(length, generator=torch.Generator().manual_seed(seed), dtype=dtype, device="cpu")
