"""A fact is one setting of a run, which is known, absent or unknown, together with where it came from."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from lrshim.errors import MissingFactError

if TYPE_CHECKING:
    from lrshim.scheduler.releases import Release

T_co = TypeVar("T_co", covariant=True)
Group = TypeVar("Group", bound="Facts")


@dataclass(frozen=True)
class Fact(Generic[T_co]):
    #: None if the fact is absent, is unknown or depends on the release. A known fact can be None too.
    value: T_co | None = None
    #: The file or other place that the fact came from. "" if the fact is absent.
    origin: str = ""
    #: True for a default or a derived value, which anything that is stated outranks without a contradiction.
    is_assumed: bool = False
    #: For an unknown fact: the error that says why the value cannot be read.
    question: MissingFactError | None = None
    #: The fact on each release of the framework, where the releases differ.
    by_release: Mapping[Release, Fact[T_co]] | None = None

    @property
    def is_set(self) -> bool:
        """True if the source has this setting, whether or not its value can be read."""
        return bool(self.origin)

    @property
    def is_known(self) -> bool:
        return self.is_set and self.question is None

    def assumed(self) -> Fact[T_co]:
        return replace(self, is_assumed=True) if self.is_set else self

    def agrees_with(self, other: Fact[Any]) -> bool:
        return (self.is_set, self.value, str(self.question)) == (other.is_set, other.value, str(other.question))


ABSENT: Fact[Any] = Fact()
#: Makes one fact from the same-named facts of several groups. The first argument is the facts' name.
Combine = Callable[[str, Sequence[Fact[Any]]], Fact[Any]]


def fact_if(value: T_co | None, origin: str) -> Fact[T_co]:
    """Return a known fact, or an absent one for None."""
    return ABSENT if value is None else Fact(value, origin)


def first_known(*facts: Fact[T_co]) -> Fact[T_co]:
    """Return the first known fact, or else the last unknown one."""
    unknown: Fact[T_co] = ABSENT
    for fact in facts:
        if fact.is_known:
            return fact
        if fact.is_set:
            unknown = fact
    return unknown


def on_each_release(facts: Mapping[Release, Fact[T_co]]) -> Fact[T_co]:
    """Return one fact that stands for a fact on each release."""
    first, *others = facts.values()
    if not any(fact.is_set for fact in facts.values()):
        return ABSENT
    is_assumed = any(fact.is_assumed for fact in facts.values())
    if all(map(first.agrees_with, others)):
        return replace(first, is_assumed=is_assumed)
    origin = next(fact.origin for fact in facts.values() if fact.is_set)
    return Fact(None, origin, is_assumed, by_release=facts)


def known_values(facts: Mapping[str, Fact[T_co]]) -> dict[str, Any]:
    return {name: fact.value for name, fact in facts.items() if fact.is_known}


class Facts:
    """The base of a frozen dataclass whose fields are facts, further such dataclasses, or mappings of either."""

    def map(self: Group, change: Callable[[Fact[Any]], Fact[Any]]) -> Group:
        """Return a copy in which `change` has replaced each fact that is set."""
        return combine([self], lambda name, facts: change(facts[0]))

    def completed_by(self: Group, *others: Group) -> Group:
        """Return a copy that takes each absent or unknown fact from the first of `others` that knows it."""
        return combine([self, *others], lambda name, facts: first_known(*facts))


def combine(groups: Sequence[Group], merge: Combine) -> Group:
    """Return one group of facts from several. `merge` is not called for a fact that all of them lack."""
    merged = {name: _combine_field(name, [vars(group)[name] for group in groups], merge) for name in vars(groups[0])}
    return type(groups[0])(**merged)


def _combine_field(name: str, fields: Sequence[Any], merge: Combine) -> Any:
    """`fields` has None in the place of a group whose mapping lacks this entry."""
    present = next(field for field in fields if field is not None)
    if isinstance(present, Fact):
        facts = [field or ABSENT for field in fields]
        return merge(name, facts) if any(fact.origin for fact in facts) else ABSENT
    if isinstance(present, Facts):
        return combine([field or type(present)() for field in fields], merge)
    keys = dict.fromkeys(key for field in fields for key in field)
    entries = {key: _combine_field(str(key), [field.get(key) for field in fields], merge) for key in keys}
    return {key: entry for key, entry in entries.items() if not isinstance(entry, Fact) or entry.is_set}


def only_set(facts: Mapping[str, Fact[T_co]]) -> dict[str, Fact[T_co]]:
    return {name: fact for name, fact in facts.items() if fact.is_set}
