"""Reads the launch that a user gives, which is a config, a script or a command, into a TrainingConfig."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from lrshim.errors import CheckpointError, MissingFactError, Problem, SettingsError, about
from lrshim.formats import configs
from lrshim.formats.scalars import Unresolved
from lrshim.launch import kinds, lr_keys, programs
from lrshim.launch.arguments import Arguments, Context, ResumedCheckpoint, how_to_set
from lrshim.launch.kinds import LaunchKind
from lrshim.launch.programs import Program
from lrshim.run.config import TrainingConfig
from lrshim.run.facts import Fact, combine
from lrshim.run.overrides import Overrides
from lrshim.scheduler import lookup

#: A launcher's subcommands that take the training config and train nothing.
_OTHER_JOBS = re.compile(
    r"[ .](export|(web)?chat|api|eval(uate)?|infer(ence)?|deploy|preprocess|quantize|merge[\w-]*)$"
)
#: The keys with which a config file takes settings from another file.
_INCLUDES = re.compile(r"defaults|_base_|base_configs?|extends|includes?|inherits?(_from)?")
#: A flag with such a word names a file that is about something other than the schedule.
_OTHER_SUBJECTS = re.compile(r"data|model|token|vocab|template|prompt|fsdp|zero|ds_|peft|lora|quant|eval|log|output")
_BROKEN = "broken-continuation"
_CONTINUE = "End that line with a backslash and nothing after it, and keep comments and blank lines out of the command."
_COMMAND = "The command"


@dataclass(frozen=True)
class UserLaunch:
    label: str
    #: A script may start several programs, of which some do not train.
    programs: Sequence[Program]
    #: The keys that the user says have no effect on the learning rate.
    ignore: Sequence[str] = ()
    #: True for the launch that `check` is asked about. A script's own arguments are then unknown, and not absent.
    is_next_launch: bool = False

    @classmethod
    def from_path(cls, path: Path, overrides: Overrides) -> UserLaunch:
        with about(path):
            return cls(str(path), programs.from_path(path, overrides.env), overrides.ignore)

    @classmethod
    def from_words(cls, words: Sequence[str], overrides: Overrides) -> UserLaunch:
        with about(_COMMAND):
            return cls(_COMMAND, programs.from_words(words, overrides.env), overrides.ignore)

    @cached_property
    def _recognised(self) -> list[tuple[Program, LaunchKind]]:
        found = ((program, _kind_of(program.mended or program)) for program in self.programs)
        return [(program, kind) for program, kind in found if kind]

    @cached_property
    def _ignored(self) -> set[str]:
        return set(map(lr_keys.canonical, self.ignore))

    @property
    def is_recognised(self) -> bool:
        return bool(self._recognised)

    @property
    def broken_lines(self) -> list[Problem]:
        """The broken line continuations that keep a command from getting the words that it is meant to get."""
        found = []
        for program, _ in self._recognised:
            if program.mended:
                found.append(_cut_short(program, program.mended))
            elif blank := [word for word in program.stray if not word.strip() or word == "\\"]:
                cause = f"The command is given the word {blank[0]!r}, as after a backslash that a space follows."
                found.append(Problem(_BROKEN, cause, "Take out what follows the backslash."))
        return list(dict.fromkeys(found))

    def read(self, overrides: Overrides, checkpoint: ResumedCheckpoint | None = None) -> TrainingConfig:
        """Return the launch's config. With `checkpoint`, the config also says what the launch does to that run."""
        origin = "the command" if self.label == _COMMAND else self.label.rpartition("/")[2]
        context = Context(origin, overrides, self.is_next_launch, checkpoint)
        with about(self.label):
            self._require_readable()
            found = [(program.place, self._read_one(program, kind, context)) for program, kind in self._recognised]
        first_place, config = found[0]
        for place, other in found[1:]:
            config = combine([config, other], partial(_common_fact, first_place, place))
        return config

    def _require_readable(self) -> None:
        candidates = [program for program, _ in self._recognised] or list(filter(_may_train, self.programs))
        for program in candidates:
            if unseen := program.unseen if self.is_next_launch else program.unseen_but_arguments:
                raise _unseen_flags(program, unseen)
        for program, _ in self._recognised:
            if program.mended:
                problem = _cut_short(program, program.mended)
                raise SettingsError(problem.cause, problem.fix)
        if self._recognised:
            return
        for program in candidates:
            self._require_read(iter(program.unread.items()))
        names = ", ".join(dict.fromkeys(kind.name for kind in kinds.all_kinds()))
        is_script = not self.programs or self.programs[0].place
        subject = "No command that it runs has" if is_script else "The config has no"
        raise CheckpointError(
            f"{subject} learning-rate settings that lrshim knows. lrshim reads the launches of {names}.",
            "Give one of those, or give the settings with --set.",
        )

    def _require_read(self, unread_configs: Iterator[tuple[str, Unresolved]]) -> None:
        for name, unread in unread_configs:
            if lr_keys.canonical(name) not in self._ignored:
                raise _unread_config(name, unread)

    def _read_one(self, program: Program, kind: LaunchKind, context: Context) -> TrainingConfig:
        self._require_read(_unread_configs(program, kind))
        flags = [flag for flag in program.flags if lr_keys.canonical(flag) not in self._ignored]
        values = lr_keys.expand_abbreviations(program.values, flags, kind)
        unknown = lr_keys.unknown_keys(values, flags, kind)
        if unexplained := [(key, hint) for key, hint in unknown if lr_keys.canonical(key) not in self._ignored]:
            raise _not_understood(unexplained[:8], kind)
        config = kind.read(Arguments(values, context, program))
        config = replace(config, schedule_keys=Fact(lr_keys.schedule_keys(values), context.origin))
        wrong_argument = _wrong_constructor_argument(config, self._ignored)
        if wrong_argument and not context.checkpoint:
            raise SettingsError(f"{wrong_argument}.", "Correct that.")
        if refusal := _parser_refusal(program, kind) or wrong_argument:
            return replace(config, resume=replace(config.resume, refusal=Fact(refusal, context.origin)))
        return config


def _kind_of(program: Program) -> LaunchKind | None:
    return None if _OTHER_JOBS.search(program.name) else kinds.kind_of(Arguments(program.values, program=program))


def _may_train(program: Program) -> bool:
    started_by = f"{program.runner.name if program.runner else ''} {program.name}"
    return bool(re.search(r"\.py|python|run\b|train|launch|^ *\$", started_by)) or not started_by.strip()


def _cut_short(program: Program, mended: Program) -> Problem:
    lost = [f"--{flag}" for flag in mended.flags if flag not in program.flags]
    without = f", without {', '.join(lost[:6])}{' and more' if len(lost) > 6 else ''}" if lost else ""
    cause = f"The command ends on {program.cut_at}{without}: its line continuation is broken."
    return Problem(_BROKEN, cause, _CONTINUE)


def _parser_refusal(program: Program, kind: LaunchKind) -> str | None:
    """Return why the program's own argument parser stops, if it does."""
    if comment := next((word for word in program.stray if word.lstrip().startswith("#")), None):
        return f"A comment inside quotes is no comment, so the program is given {comment!r:.40} and what follows"
    for flag, text in reversed(list(program.flags.items())):
        if lr_keys.canonical(flag) in kind.whole_numbers and isinstance(program.values.get(flag), float):
            return f"--{flag} is {text}, and its parser takes only digits there"
    return None


def _wrong_constructor_argument(config: TrainingConfig, ignored: set[str]) -> str | None:
    """A section that the launcher hands to a scheduler's constructor can only have that constructor's arguments."""
    if not (config.forwarded_args.value and config.scheduler.value):
        return None
    scheduler = lookup.named(config.scheduler.value)[0]
    accepted = (*scheduler.formula.setting_names, scheduler.formula.start_setting[0], *ignored)
    for name in config.forwarded_args.value:
        if name not in accepted:
            return (
                f"{scheduler.name} has no setting {name!r:.60}. It takes {', '.join(scheduler.formula.setting_names)}"
            )
    return None


def _unseen_flags(program: Program, unseen: Unresolved) -> MissingFactError:
    where = f"on {program.place} " if program.place.startswith("line") else ""
    cause = f"Any setting of the launch {where}may be in {unseen.text}."
    if unseen.variables:
        return MissingFactError(cause, "env", unseen.variables, fix=f"{how_to_set(unseen.variables)}.")
    fix = "Make that readable from here, or give the launch's own words to `lrshim check CHECKPOINT -- COMMAND`."
    return MissingFactError(cause, "config", unseen.variables, fix=fix)


def _unread_configs(program: Program, kind: LaunchKind) -> Iterator[tuple[str, Unresolved]]:
    """Yield each config that the launch names and lrshim has not read, unless the kind's own reader opens it."""
    own = {key.removesuffix(".*") for key in kind.keys}
    yield from ((name, unread) for name, unread in program.unread.items() if lr_keys.canonical(name) not in own)
    for key, value in program.values.items():
        name = lr_keys.canonical(key)
        if name in own or name.partition("_")[0] in own or key in program.read_flags:
            continue
        if key not in program.flags:
            if _includes_a_config(name, value):
                yield str(key), Unresolved(f"the config that {key} names, {value!r:.80}")
        elif str(program.flags[key]).endswith((*configs.YAML_SUFFIXES, ".toml")) and not _OTHER_SUBJECTS.search(name):
            config = program.open_config(str(program.flags[key]))
            if isinstance(config, Unresolved):
                yield key, config
            elif any(lr_keys.looks_like_an_lr(inner) for inner, _ in configs.leaves(config)):
                yield key, Unresolved(f"{value!s:.200}, which has learning-rate settings and which --{key} names")


def _includes_a_config(name: str, value: object) -> bool:
    # `include` can also be a list of hosts.
    is_hosts = name == "include" and not str(value).rstrip("']").endswith(configs.SUFFIXES)
    return bool(_INCLUDES.fullmatch(name) and isinstance(value, (list, str, Unresolved)) and value and not is_hosts)


def _unread_config(name: str, unread: Unresolved) -> MissingFactError:
    way = how_to_set(unread.variables) if unread.variables else "Give all the settings in one config file or command"
    return MissingFactError(
        f"Any setting of the launch may be in {unread.text}.",
        "env" if unread.variables else "config",
        unread.variables,
        fix=f"{way}. If that has no training settings, give --ignore {name:.200}.",
    )


def _not_understood(keys_and_hints: list[tuple[str, str]], kind: LaunchKind) -> MissingFactError:
    keys = [key[:80] for key, _ in keys_and_hints]
    hints = "".join(dict.fromkeys(hint for _, hint in keys_and_hints))
    flags = " ".join("--ignore " + key.lstrip("-") for key in keys)
    return MissingFactError(
        f"The launch sets {', '.join(keys)}, which may change the learning rate and which lrshim does not know as a "
        f"setting of {kind.name}.",
        "ignore",
        fix=f"{hints}If the learning rate does not depend on that, give {flags} (in Python, ignore=[...]). Otherwise "
        "describe the run with --scheduler and --set, in place of this launch.",
    )


def _common_fact(first_place: str, other_place: str, name: str, facts: Sequence[Fact[Any]]) -> Fact[Any]:
    """Return the fact that two launches in one script agree on. Nothing says which of them is the run's."""
    first, other = facts
    if unknown := next((fact for fact in facts if fact.question), None):
        return unknown
    if first.is_set and other.is_set and repr((first.value, first.by_release)) == repr((other.value, other.by_release)):
        return first
    places = f"{first_place} and {other_place}"
    if first_place == other_place:
        places = f"the rounds of the loop around {first_place}"
    cause = f"the launches of {places} differ in {name}; give a script with one launch"
    chosen = first if first.is_set else other
    return Fact(None, chosen.origin, chosen.is_assumed, MissingFactError(cause, variables=()))
