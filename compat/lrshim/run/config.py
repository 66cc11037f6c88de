"""The facts in the launch that a user gives: a config, a script, or a command."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from pathlib import Path
from typing import Any

from lrshim.errors import CheckpointError, MissingFactError, SettingsError, about
from lrshim.formats import configs, launches
from lrshim.formats.launches import Launch
from lrshim.formats.scalars import Unresolved
from lrshim.run import facts, rate_keys, registry
from lrshim.run.arguments import Arguments, asking_for
from lrshim.run.facts import Fact
from lrshim.run.given import Given
from lrshim.run.launch_kind import LaunchKind
from lrshim.scheduler.launcher import Finding

#: A launcher's commands that take its training's config and train nothing.
_OTHER_JOBS = re.compile(
    r"[ .](export|(web)?chat|api|eval(uate)?|infer(ence)?|deploy|preprocess|quantize|merge[\w-]*)$"
)
#: The keys with which a config file takes settings from another.
_INCLUDES = re.compile(r"defaults|_base_|base_configs?|extends|includes?|inherits?(_from)?")
#: A flag with such a word names a file that is about something other than the schedule.
_OTHER_SUBJECTS = re.compile(r"data|model|token|vocab|template|prompt|fsdp|zero|ds_|peft|lora|quant|eval|log|output")
_CONTINUE = "End that line with a backslash and nothing after it, and keep comments and blank lines out of the command."


@dataclass(frozen=True)
class Config:
    label: str
    launches: Sequence[Launch]
    ignore: Sequence[str] = ()
    #: Whether a script may be given arguments of its own. Otherwise it is read as if it were run without any.
    doubts_arguments: bool = False

    @classmethod
    def at(cls, path: Path, given: Given) -> Config:
        with about(path):
            return cls(str(path), launches.of_path(path, given.env), given.ignore)

    @classmethod
    def typed(cls, words: Sequence[str], given: Given) -> Config:
        with about("The command"):
            return cls("The command", launches.of_words(words, given.env), given.ignore)

    @cached_property
    def _recognised(self) -> list[tuple[Launch, LaunchKind]]:
        each = ((launch, _kind_of(launch.mended or launch)) for launch in self.launches)
        return [(launch, kind) for launch, kind in each if kind]

    @property
    def is_recognised(self) -> bool:
        return bool(self._recognised)

    @property
    def breaks(self) -> list[Finding]:
        """What keeps a command from getting the words that it is meant to."""
        found = []
        for launch, _ in self._recognised:
            if launch.mended:
                lost = [f"--{flag}" for flag in launch.mended.flags if flag not in launch.flags]
                without = f", without {', '.join(lost[:6])}{' and more' if lost[6:] else ''}" if lost else ""
                cause = f"The command ends on {launch.cut_at}{without}: its line continuation is broken."
                found.append(Finding("broken-continuation", cause, _CONTINUE))
            elif blank := [word for word in launch.stray if not word.strip() or word == "\\"]:
                cause = f"The command is given the word {blank[0]!r}, as after a backslash that a space follows."
                found.append(Finding("broken-continuation", cause, "Take out what follows the backslash."))
        return list(dict.fromkeys(found))

    def facts(self, told: Mapping[str, Any], saved: Mapping[str, Any] | None = None) -> dict[str, Fact]:
        """`told` has what the user has said, and `saved` the facts of the checkpoint that the launch is to load."""
        with about(self.label):
            self._require_whole()
            each = [(launch.place, self._of(launch, kind, told, saved)) for launch, kind in self._recognised]
        return reduce(_agreed, each)[1]

    def _require_whole(self) -> None:
        for launch in [launch for launch, _ in self._recognised] or filter(_may_train, self.launches):
            if unseen := launch.unseen if self.doubts_arguments else launch.unseen_but_arguments:
                raise _unseen(launch, unseen)
        if not self._recognised:
            for launch in filter(_may_train, self.launches):
                for name, unread in launch.unread.items():
                    if rate_keys.canonical(name) not in map(rate_keys.canonical, self.ignore):
                        raise _unread_config(name, unread)
            names = ", ".join(dict.fromkeys(kind.name for kind in registry.launch_kinds()))
            is_script = not self.launches or self.launches[0].place
            what = "No command that it runs has" if is_script else "It has no"
            raise CheckpointError(
                f"{what} learning-rate settings that lrshim knows. It reads the launches of {names}. Give one of "
                "those, or give the settings with --set."
            )
        if cut := next((finding for finding in self.breaks if "ends on" in finding.cause), None):
            raise SettingsError(f"{cut.cause} {cut.fix}")

    def _of(
        self, launch: Launch, kind: LaunchKind, told: Mapping[str, Any], saved: Mapping[str, Any] | None
    ) -> dict[str, Fact]:
        ignored = {rate_keys.canonical(key) for key in self.ignore}
        flags = [flag for flag in launch.flags if rate_keys.canonical(flag) not in ignored]
        for name, unread in _unread_configs(launch, kind):
            if rate_keys.canonical(name) not in ignored:
                raise _unread_config(name, unread)
        values = rate_keys.written_out(launch.values, flags, kind)
        odd = [
            pair for pair in rate_keys.unaccounted(values, flags, kind) if rate_keys.canonical(pair[0]) not in ignored
        ]
        if odd:
            raise _not_understood(odd[:8], kind)
        name = self.label.rpartition("/")[2].replace("The command", "the command")
        told = {**told, "is_next_launch": self.doubts_arguments}
        found = facts.worked_out(kind, Arguments(values, told, saved, launch), name)
        found["schedule_keys"] = Fact(rate_keys.schedule_keys(values), name)
        if cause := _unknown_setting(found, ignored):
            if not saved:
                raise SettingsError(f"{cause}. Correct that.")
            found["refusal"] = Fact(cause, name)
        for flag, text in launch.flags.items():
            if rate_keys.canonical(flag) in kind.whole_numbers and isinstance(launch.values.get(flag), float):
                found["refusal"] = Fact(f"--{flag} is {text}, and its parser takes only digits there", name)
        if comment := next((word for word in launch.stray if word.lstrip().startswith("#")), None):
            cause = f"A comment inside quotes is no comment, so the program is given {comment!r:.40} and what follows"
            found["refusal"] = Fact(cause, name)
        return found


def _kind_of(launch: Launch) -> LaunchKind | None:
    return None if _OTHER_JOBS.search(launch.program) else facts.kind_of(Arguments(launch.values, launch=launch))


def _may_train(launch: Launch) -> bool:
    started_by = f"{launch.runner.program if launch.runner else ''} {launch.program}"
    return bool(re.search(r"\.py|python|run\b|train|launch|^ *\$", started_by)) or not started_by.strip()


def _unseen(launch: Launch, unseen: Unresolved) -> MissingFactError:
    way = (
        asking_for(unseen.variables)
        if unseen.variables
        else "Make that readable from here, or give the launch's own words to `lrshim check CHECKPOINT -- COMMAND`"
    )
    where = f"on {launch.place} " if launch.place.startswith("line") else ""
    return MissingFactError(
        f"Any setting of the launch {where}may be in {unseen.text}. {way}.",
        "env" if unseen.variables else "config",
        unseen.variables,
    )


def _unread_configs(launch: Launch, kind: LaunchKind) -> Iterator[tuple[str, Unresolved]]:
    """Yield each config that the launch names and lrshim has not read, unless the launcher's reader deals with it."""
    own = {key.removesuffix(".*") for key in kind.keys}
    yield from ((name, unread) for name, unread in launch.unread.items() if rate_keys.canonical(name) not in own)
    for key, value in launch.values.items():
        name = rate_keys.canonical(key)
        if name in own or name.partition("_")[0] in own or key in launch.read_flags:
            continue
        if key not in launch.flags:
            # `include` can also be a list of hosts.
            is_hosts = name == "include" and not str(value).rstrip("']").endswith(configs.SUFFIXES)
            if _INCLUDES.fullmatch(name) and isinstance(value, (list, str, Unresolved)) and value and not is_hosts:
                yield str(key), Unresolved(f"the config that {key} names, {value!r:.80}")
        elif str(path := launch.flags[key]).endswith((*configs.YAML_SUFFIXES, ".toml")):
            if _OTHER_SUBJECTS.search(name):
                continue
            held = launch.open(path)
            if isinstance(held, Unresolved):
                yield key, held
            elif any(rate_keys.looks_like_a_rate(inner) for inner, _ in configs.leaves(held)):
                yield key, Unresolved(f"{value!s:.200}, which has learning-rate settings and which --{key} names")


def _unread_config(name: str, unread: Unresolved) -> MissingFactError:
    way = asking_for(unread.variables) if unread.variables else "Give all the settings in one config file or command"
    return MissingFactError(
        f"Any setting of the launch may be in {unread.text}. {way}. If that has no training settings, give "
        f"--ignore {name:.200}.",
        "env" if unread.variables else "config",
        unread.variables,
    )


def _not_understood(keys_and_hints: list[tuple[str, str]], kind: LaunchKind) -> MissingFactError:
    keys = [key[:80] for key, _ in keys_and_hints]
    hints = "".join(dict.fromkeys(hint for _, hint in keys_and_hints))
    flags = " ".join("--ignore " + key.lstrip("-") for key in keys)
    return MissingFactError(
        f"It sets {', '.join(keys)}, which may change the rate and which lrshim does not know as a setting of "
        f"{kind.name}. {hints}If the rate does not depend on that, give {flags} (in Python, ignore=[...]). Otherwise "
        "describe the run with --scheduler and --set, in place of this launch.",
        "ignore",
    )


def _unknown_setting(found: Mapping[str, Fact], ignored: set[str]) -> str | None:
    """A section that is handed to a constructor can only have that constructor's arguments."""
    known = facts.known(found)
    if not (known.get("passes_on") and "scheduler" in known):
        return None
    scheduler = registry.named(known["scheduler"])[0]
    accepted = (*scheduler.formula.setting_names, scheduler.formula.start_setting[0], *ignored)
    name = next((name for name in known["passes_on"] if name not in accepted), None)
    return (
        name and f"{scheduler.name} has no setting {name!r:.60}. It takes {', '.join(scheduler.formula.setting_names)}"
    )


def _agreed(a: tuple[str, dict[str, Fact]], b: tuple[str, dict[str, Fact]]) -> tuple[str, dict[str, Fact]]:
    """The facts of two launches, where nothing says which of them is the run's."""
    agreed = {}
    for name, fact in {**b[1], **a[1]}.items():
        pair = [found.get(name) for _, found in (a, b)]
        agreed[name] = next((one for one in pair if one and not one.is_known), fact)
        if agreed[name].is_known and not (pair[0] and pair[1] and repr(pair[0].value) == repr(pair[1].value)):
            places = f"{a[0]} and {b[0]}" if a[0] != b[0] else f"the rounds of the loop around {a[0]}"
            cause = f"the launches of {places} differ in {name.rpartition('.')[2]}; give a script with one launch"
            agreed[name] = fact._replace(value=MissingFactError(cause, variables=()))
    return a[0], agreed
