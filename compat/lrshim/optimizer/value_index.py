"""Finds weights by their values, in time that does not grow with the number of weights."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property, partial

from lrshim.formats import tensors
from lrshim.formats.tensors import Tensor, Values

#: How many of a tensor's first values are looked up. The rest is read only if several weights start alike.
_PREFIX_LENGTH = 16
_Rounding = Callable[[Values], Values]
#: A tensor's size, and the digest of its first values.
_PrefixKey = tuple[int, bytes]


def _round_to(dtype: str, values: Values) -> Values:
    return tensors.decoded(tensors.encoded(values, dtype), dtype)


def truncate_to_bfloat16(values: Values) -> Values:
    """Return float32 values without their low 16 bits. Some kernels make bfloat16 in this way, where torch rounds."""
    return (values.astype("<f4").view("<u4") & 0xFFFF0000).view("<f4")  # type: ignore[no-any-return]


_TO_FLOAT32 = partial(_round_to, "float32")
#: The ways in which a saved weight can have been made from its master weights.
_ROUNDINGS: tuple[_Rounding, ...] = (
    _TO_FLOAT32,
    partial(_round_to, "bfloat16"),
    partial(_round_to, "float16"),
    truncate_to_bfloat16,
)


class ValueIndex:
    """An index of named weights by their values. No weight is read before the first search."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self._weights = weights
        self._by_digest: dict[_PrefixKey, dict[bytes, frozenset[str]]] = {}

    @cached_property
    def _by_prefix(self) -> dict[_PrefixKey, list[str]]:
        names: dict[_PrefixKey, list[str]] = {}
        for name, tensor in self._weights.items():
            if tensor.size and tensor.is_floating:
                names.setdefault(_prefix_key(tensor, _TO_FLOAT32), []).append(name)
        return names

    def find_roundings(self, master: Tensor) -> frozenset[str]:
        """Return the names of the weights that may equal these master weights, or a rounding of them.

        If only one weight starts with the right values, the rest of that weight is not compared.
        """
        prefixes = {_prefix_key(master, rounding) for rounding in _ROUNDINGS} & self._by_prefix.keys()
        if sum(len(self._by_prefix[prefix]) for prefix in prefixes) <= 1:
            return frozenset(name for prefix in prefixes for name in self._by_prefix[prefix])
        digests = {_digest(master, rounding) for rounding in _ROUNDINGS}
        groups = [self._group_by_digest(prefix) for prefix in prefixes]
        return frozenset().union(*(group[digest] for group in groups for digest in digests if digest in group))

    def _group_by_digest(self, prefix: _PrefixKey) -> dict[bytes, frozenset[str]]:
        """Return the names of the weights that start alike, by the digest of all their values."""
        if prefix not in self._by_digest:
            groups: dict[bytes, list[str]] = {}
            for name in self._by_prefix[prefix]:
                groups.setdefault(_digest(self._weights[name], _TO_FLOAT32), []).append(name)
            self._by_digest[prefix] = {digest: frozenset(names) for digest, names in groups.items()}
        return self._by_digest[prefix]


def _prefix_key(tensor: Tensor, rounding: _Rounding) -> _PrefixKey:
    return tensor.size, _digest(tensor.part(0, (min(_PREFIX_LENGTH, tensor.size),)), rounding)


def _digest(tensor: Tensor, rounding: _Rounding) -> bytes:
    import hashlib

    digest = hashlib.blake2b(digest_size=16)
    for block in tensor.blocks():
        digest.update(rounding(tensors.decoded(block, tensor.dtype)).tobytes())
    return digest.digest()
