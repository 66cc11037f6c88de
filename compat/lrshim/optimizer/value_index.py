"""Finds weights by their values, in time that does not grow with how many there are."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial

from lrshim.formats import tensors
from lrshim.formats.tensors import Tensor, Values

#: How many of a tensor's first values are looked up. The rest is read only where those leave several candidates.
_HEAD = 16
Rounding = Callable[[Values], Values]


def _through(dtype: str, values: Values) -> Values:
    return tensors.decoded(tensors.encoded(values, dtype), dtype)


def cut_to_bfloat16(values: Values) -> Values:
    """Some kernels cut the low bits off, where torch rounds."""
    return (values.astype("<f4").view("<u4") & 0xFFFF0000).view("<f4")  # type: ignore[no-any-return]


_ROUNDINGS: tuple[Rounding, ...] = (
    *(partial(_through, dtype) for dtype in ("float32", "bfloat16", "float16")),
    cut_to_bfloat16,
)


class ValueIndex:
    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self._weights = weights
        self._by_digest: dict[tuple[int, bytes], dict[bytes, frozenset[str]]] = {}

    @cached_property
    def _by_head(self) -> dict[tuple[int, bytes], list[str]]:
        found: dict[tuple[int, bytes], list[str]] = {}
        for name, tensor in self._weights.items():
            if tensor.size and tensor.is_floating:
                found.setdefault((tensor.size, _digest(_head(tensor), _ROUNDINGS[0])), []).append(name)
        return found

    def roundings_of(self, master: Tensor) -> frozenset[str]:
        """The weights that may be this master or a rounding of it. A lone candidate is compared by its start only."""
        heads = {(master.size, _digest(_head(master), rounding)) for rounding in _ROUNDINGS} & self._by_head.keys()
        if sum(len(self._by_head[head]) for head in heads) <= 1:
            return frozenset(name for head in heads for name in self._by_head[head])
        digests = {_digest(master, rounding) for rounding in _ROUNDINGS}
        return frozenset().union(*(names for head in heads for names in self._with(head, digests)))

    def _with(self, head: tuple[int, bytes], digests: set[bytes]) -> Iterator[frozenset[str]]:
        if head not in self._by_digest:
            names: dict[bytes, list[str]] = {}
            for name in self._by_head[head]:
                names.setdefault(_digest(self._weights[name], _ROUNDINGS[0]), []).append(name)
            self._by_digest[head] = {digest: frozenset(own) for digest, own in names.items()}
        return (self._by_digest[head][digest] for digest in digests & self._by_digest[head].keys())


def _head(tensor: Tensor) -> Tensor:
    return tensor.part(0, (min(_HEAD, tensor.size),))


def _digest(tensor: Tensor, rounding: Rounding) -> bytes:
    import hashlib

    digest = hashlib.blake2b(digest_size=16)
    for block in tensor.blocks():
        digest.update(rounding(tensors.decoded(block, tensor.dtype)).tobytes())
    return digest.digest()
