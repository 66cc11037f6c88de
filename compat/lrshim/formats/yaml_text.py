"""Reads and edits YAML as data only: no tag builds an object, and aliases cannot expand without limit."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from lrshim.errors import CheckpointError
from lrshim.formats import files
from lrshim.formats.scalars import MOST_LEVELS, MOST_VALUES, Unresolved, as_number, too_many_values

_WORDS = {
    "null": None,
    "none": None,
    "~": None,
    "": None,
    "true": True,
    "yes": True,
    "false": False,
    "no": False,
}


class _Loader(yaml.composer.Composer, yaml.CSafeLoader):
    """libyaml's fast parser with Python's composer, which raises on deep nesting where libyaml's would crash."""

    def __init__(self, text: str) -> None:
        yaml.CSafeLoader.__init__(self, text)
        yaml.composer.Composer.__init__(self)


@contextmanager
def _parsing() -> Iterator[None]:
    try:
        yield
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError) as error:
        reason = " ".join(str(error).split())
        raise CheckpointError(f"The file is not valid YAML ({reason:.200}).", "Correct that place.") from None


def parse(text: str) -> dict[Any, Any]:
    """Return the top-level mapping of a YAML text.

    The data is built from the parser's events, so that a size limit stops the parse before the rest is read.
    """
    events, count = yaml.parse(text, Loader=yaml.CSafeLoader), 0
    anchors: dict[str | None, tuple[Any, int]] = {}

    def items(depth: int) -> Iterator[Any]:
        for event in events:
            if isinstance(event, yaml.CollectionEndEvent):
                return
            if isinstance(event, yaml.NodeEvent):
                yield build(event, depth)

    def build(event: Any, depth: int) -> Any:
        nonlocal count
        before = count
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                raise ValueError(f"*{event.anchor} has no anchor before it")
            value, size = anchors[event.anchor]
            count += size
        elif isinstance(event, yaml.ScalarEvent):
            value, count = _Scalar(event.value, event.tag), count + 1
        elif depth < MOST_LEVELS:
            count += 1
            listed = list(items(depth + 1))
            value = (
                list(map(_resolve_scalar, listed))
                if isinstance(event, yaml.SequenceStartEvent)
                else _build_mapping(listed)
            )
        else:
            raise too_many_values()
        if count > MOST_VALUES:
            raise too_many_values()
        if event.anchor and not isinstance(event, yaml.AliasEvent):
            anchors[event.anchor] = value, count - before
        return value

    with _parsing():
        return {key: value for root in items(0) if isinstance(root, dict) for key, value in root.items()}


class _Scalar(NamedTuple):
    text: str
    tag: str | None


def _resolve_scalar(item: Any) -> Any:
    if not isinstance(item, _Scalar):
        return item
    if "${" in item.text or (item.tag and (not item.tag.startswith("tag:yaml.org,2002:") or "python/" in item.tag)):
        return Unresolved(item.text)
    # YAML 1.1 would take 1e-4 for text and 010 for 8.
    return _WORDS.get(item.text.lower(), as_number(item.text))


def _build_mapping(items: list[Any]) -> dict[str, Any]:
    """Return a dict from alternating keys and values, with YAML's `<<` merge keys applied."""
    pairs = [
        (k.text, _resolve_scalar(v)) for k, v in zip(items[::2], items[1::2], strict=True) if isinstance(k, _Scalar)
    ]
    merged = [base for key, value in pairs if key == "<<" for base in (value if isinstance(value, list) else [value])]
    inherited = {key: value for base in reversed(merged) if isinstance(base, dict) for key, value in base.items()}
    return {**inherited, **{key: value for key, value in pairs if key != "<<"}}


def edited(path: Path, values: Mapping[tuple[str, str], Any]) -> str:
    """Return a YAML file's text with new values for existing (section, key) entries. The rest keeps its tags."""
    with _parsing():
        root = yaml.compose(files.read_text(path, files.MOST_CONFIG_MIB), Loader=_Loader)
        for name, section in _entries_of(root):
            for index, (key, _) in enumerate(_entries_of(section)):
                if isinstance(key.value, str) and isinstance(name.value, str) and (name.value, key.value) in values:
                    value = yaml.representer.SafeRepresenter().represent_data(values[name.value, key.value])
                    section.value[index] = (key, value)
        return str(yaml.serialize(root, Dumper=yaml.CSafeDumper)) if root else ""


def _entries_of(node: Any) -> Any:
    """Return a mapping node's (key, value) nodes, or nothing for any other node."""
    return node.value if isinstance(node, yaml.MappingNode) else ()
