"""The format version of the schedules that lrshim stores. docs/formats.md specifies each format."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from lrshim.errors import CheckpointError

FORMAT_VERSION = 2
#: A schedule that needs no later feature is written in this version, so that lrshim's first release can read it.
FIRST_VERSION = 1
#: For each earlier version, the function from (format name, fields) to the next version's fields.
MIGRATIONS: dict[int, Callable[[str, dict[str, Any]], dict[str, Any]]] = {1: lambda form, fields: fields}


def check_version(stored: Mapping[str, Any], form: str, what: str) -> dict[str, Any]:
    """Return stored fields migrated to the latest version, without `version`. `what` names the input in an error."""
    fields = dict(stored)
    version = fields.pop("version", None)
    if version not in (FORMAT_VERSION, *MIGRATIONS):
        raise CheckpointError(
            f"{what} has format version {version!r}, and this lrshim reads up to {FORMAT_VERSION}.", "Upgrade lrshim."
        )
    for earlier in range(int(version), FORMAT_VERSION):
        fields = MIGRATIONS[earlier](form, fields)
    return fields
