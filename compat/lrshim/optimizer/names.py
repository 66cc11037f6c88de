"""Reduces a parameter's name to a form that is the same whatever wraps the model."""

from __future__ import annotations

import re
from functools import lru_cache

_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|_forward_module)\.")
#: Only at the start of a name: further in, `module` can be the model's own attribute.
_DATA_PARALLEL = re.compile(r"^(module\.)+")
_ADAPTERS = re.compile(r"\.(modules_to_save\.)?default(?![^.])")


def strip_wrappers(name: str) -> str:
    """Return a parameter's name without the parts that compiling, sharding or data parallelism add."""
    return _DATA_PARALLEL.sub("", _WRAPPERS.sub("", name))


@lru_cache(1 << 17)
def parameter_key(name: str) -> str:
    """Return the key by which a parameter in an optimizer is paired with its weight in a file.

    The key has no wrappers. It has no LoRA adapter's name either, because an adapter's file leaves that name out.
    """
    return _ADAPTERS.sub("", strip_wrappers(name)).replace(".lora_magnitude_vector.weight", ".lora_magnitude_vector")
