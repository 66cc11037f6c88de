"""YAML as data only: no tag builds an object, and no alias multiplies without bound."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from lrshim.errors import CheckpointError
from lrshim.formats import files
from lrshim.formats.scalars import Unresolved, as_number

_MOST_NODES, _MOST_DEPTH = 200_000, 50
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
    """libyaml's quick parser under Python's composer, which raises on deep nesting where libyaml's would crash."""

    def __init__(self, text: str) -> None:
        yaml.CSafeLoader.__init__(self, text)
        yaml.composer.Composer.__init__(self)


@contextmanager
def _parsing() -> Iterator[None]:
    try:
        yield
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError) as error:
        reason = " ".join(str(error).split())
        raise CheckpointError(f"It is neither valid JSON nor valid YAML ({reason:.200}). Correct that place.") from None


def parse(text: str) -> Any:
    budget = _MOST_NODES

    def build(node: yaml.Node, depth: int) -> Any:
        nonlocal budget
        budget -= 1
        if budget < 0 or depth > _MOST_DEPTH:
            raise CheckpointError(f"It expands to over {_MOST_NODES:,} values or {_MOST_DEPTH} levels. Cut it down.")
        if isinstance(node, yaml.SequenceNode):
            return [build(item, depth + 1) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            pairs = [
                (key.value, build(value, depth + 1)) for key, value in node.value if isinstance(key, yaml.ScalarNode)
            ]
            bases = [
                b for key, v in pairs if key == "<<" for b in (v if isinstance(v, list) else [v]) if isinstance(b, dict)
            ]
            return {**{key: value for base in reversed(bases) for key, value in base.items()}, **dict(pairs)}
        if "${" in node.value or not node.tag.startswith("tag:yaml.org,2002:") or "python/" in node.tag:
            return Unresolved(node.value)
        # YAML 1.1 would take 1e-4 for text and 010 for 8.
        return _WORDS.get(node.value.lower(), as_number(node.value))

    with _parsing():
        documents = [build(root, 0) for root in yaml.compose_all(text, Loader=_Loader)]
    mappings = [document for document in documents if isinstance(document, dict)]
    return {key: value for mapping in mappings for key, value in mapping.items()}


def edited(path: Path, values: Mapping[tuple[str, str], Any]) -> str:
    """The text with new values for those (section, key) that it has. Everything else keeps its tags."""
    with _parsing():
        root = yaml.compose(files.read_text(path, files.MOST_CONFIG_MIB), Loader=_Loader)
        for name, section in root.value if isinstance(root, yaml.MappingNode) else ():
            for index, (key, _) in enumerate(section.value if isinstance(section, yaml.MappingNode) else ()):
                if isinstance(key.value, str) and isinstance(name.value, str) and (name.value, key.value) in values:
                    value = yaml.representer.SafeRepresenter().represent_data(values[name.value, key.value])
                    section.value[index] = (key, value)
        return str(yaml.serialize(root, Dumper=yaml.CSafeDumper)) if root else ""
