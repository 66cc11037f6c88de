"""The version of all that lrshim stores of a schedule; docs/formats.md specifies each form."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from lrshim.errors import CheckpointError

FORMAT_VERSION = 2
#: What needs nothing of a later version is written in this one, so that the first release reads it.
FIRST_VERSION = 1
#: For each earlier version, what turns its fields into the next one's. It is told which form they are of.
MIGRATIONS: dict[int, Callable[[str, dict[str, Any]], dict[str, Any]]] = {1: lambda form, fields: fields}


def check_version(stored: Mapping[str, Any], form: str, what: str) -> dict[str, Any]:
    """A stored form's fields as the latest version has them, without the version."""
    fields = dict(stored)
    version = fields.pop("version", None)
    if version not in (FORMAT_VERSION, *MIGRATIONS):
        raise CheckpointError(
            f"{what} has format version {version!r}, and this lrshim reads up to {FORMAT_VERSION}. Upgrade lrshim."
        )
    for earlier in range(int(version), FORMAT_VERSION):
        fields = MIGRATIONS[earlier](form, fields)
    return fields
