"""The releases of a framework, for launches that behave differently from one release to the next."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from lrshim.errors import SettingsError

_VERSION = re.compile(r"\s*(?:[a-z_-]{1,20}(?:==| )?)?(\d{1,4})\.(\d{1,4})(?:[.+a-z][\w.+]{0,40})?\s*", re.IGNORECASE)


class Release(NamedTuple):
    """A release of a framework, such as 0.17.

    It also stands for every earlier release back to, but not including, the previous entry of a launcher's `releases`.
    """

    major: int
    minor: int

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"


def is_version(text: object) -> bool:
    """Return True if `text` is a version such as 0.17, 0.17.1 or core_v0.17.1."""
    return isinstance(text, str) and bool(_VERSION.fullmatch(text))


def named(version: str, known: Sequence[Release]) -> Release:
    """Return the release in `known` that stands for a version such as 0.17.1 or core_v0.17.1."""
    found = _VERSION.fullmatch(version)
    assert found
    release = next((release for release in known if release >= (int(found[1]), int(found[2]))), None)
    if release is None:
        raise SettingsError(
            f"lrshim does not know release {version}; its latest is {known[-1]}.",
            f"Give {known[-1]} if your release behaves the same, or {known[0]} for a release from before that "
            "numbering.",
        )
    return release


def described(some: Sequence[Release], known: Sequence[Release]) -> str:
    """Return a phrase for some of the known releases, such as "0.17 and earlier" or "0.18 to 0.20"."""
    spans: list[list[int]] = []
    for index in sorted(map(known.index, some)):
        if spans and spans[-1][1] == index - 1:
            spans[-1][1] = index
        else:
            spans.append([index, index])
    return ", and ".join(_describe_range(known, first, last) for first, last in spans)


def _describe_range(known: Sequence[Release], first: int, last: int) -> str:
    """Return a phrase for the releases that `known[first]` to `known[last]` stand for."""
    if not first:
        return f"{known[last]} and earlier"
    since = Release(known[first - 1].major, known[first - 1].minor + 1)
    return str(since) if since == known[last] else f"{since} to {known[last]}"
