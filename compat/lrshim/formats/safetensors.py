"""The safetensors format: the header's length, the header in JSON, and the tensors' bytes.

The safetensors library is not used, because it gives neither a tensor's offset nor, without torch, bfloat16 values.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

from lrshim.errors import CheckpointError, DamagedFileError
from lrshim.formats import files, tensors
from lrshim.formats.content import Content
from lrshim.formats.tensors import Tensor

SUFFIX = ".safetensors"
_DTYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "BOOL": "bool", "U8": "uint8"}
_DTYPES |= {"I64": "int64", "I32": "int32", "I16": "int16", "I8": "int8"}
_METADATA, _MOST_HEADER = "__metadata__", 100 << 20


def read(path: Path) -> tuple[dict[str, Tensor], Any]:
    """Return a file's tensors by name, unread, and its metadata."""
    with files.opened(path) as file:
        header, start, size = _read_header(file, path)
        metadata = header.pop(_METADATA, None)
        return {name: _locate_tensor(path, name, entry, start, size) for name, entry in header.items()}, metadata


def stored_names(path: Path) -> list[str]:
    """Return the names of a file's tensors, of any dtype. Refuse a file that is too short to hold them all."""
    with files.opened(path) as file:
        header, start, size = _read_header(file, path)
        header.pop(_METADATA, None)
        for name, entry in header.items():
            match entry:
                case {"data_offsets": [int(), int(last)]} if start + last <= size:
                    continue
            raise _truncated(name)
        return list(header)


def _read_header(file: BinaryIO, path: Path) -> tuple[dict[str, Any], int, int]:
    """Return the header, the offset at which the tensors' bytes start, and the file's size."""
    length, size = int.from_bytes(file.read(8), "little"), path.stat().st_size
    if length > min(_MOST_HEADER, size - 8):
        raise DamagedFileError("The file is truncated, or is not a safetensors file.", "Copy it again.")
    return files.parse_json(files.decoded(file.read(length))), 8 + length, size


def _truncated(name: str) -> DamagedFileError:
    return DamagedFileError(f"The file is truncated or damaged at {name:.200}.", "Copy the file again.")


def _locate_tensor(path: Path, name: str, entry: Any, start: int, size: int) -> Tensor:
    match entry:
        case {"dtype": str(code), "shape": lengths, "data_offsets": [int(first), int(last)]} if code in _DTYPES:
            if (shape := tensors.as_shape(lengths)) is not None:
                tensor = tensors.stored(path, start + first, _DTYPES[code], shape)
                if first >= 0 and last - first == tensor.size * tensor.width and start + last <= size:
                    return tensor
        case {"dtype": str(code)} if code not in _DTYPES:
            raise CheckpointError(
                f"{name:.200} is in {code:.20}, which lrshim does not read.", "Give unquantised weights."
            )
    raise _truncated(name)


def new_content(held: Mapping[str, Tensor], metadata: Any = None) -> Content:
    codes = {dtype: code for code, dtype in _DTYPES.items()}
    # widest dtype first, so that every tensor is aligned
    ordered = sorted(held.items(), key=lambda item: -item[1].width)
    header, offset = {_METADATA: metadata or {"format": "pt"}}, 0
    for name, tensor in ordered:
        end = offset + tensor.size * tensor.width
        header[name] = {"dtype": codes[tensor.dtype], "shape": tensor.shape, "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, *(tensor for _, tensor in ordered)
