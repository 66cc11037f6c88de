"""A launch's arguments, whichever kind of file they came from, and how a reader turns them into facts."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, ParamSpec, TypeVar

from lrshim.errors import MissingFactError, SettingsError
from lrshim.formats.scalars import Unresolved, as_number, canonical_key
from lrshim.run.config import NO_CONFIG, Load, TrainingConfig
from lrshim.run.facts import ABSENT, Fact
from lrshim.run.overrides import NO_OVERRIDES, Overrides
from lrshim.schedule.values import is_number, snap

if TYPE_CHECKING:
    from lrshim.launch.programs import Program
    from lrshim.run.launch_record import Requirements

T = TypeVar("T")
P = ParamSpec("P")
#: For `Arguments.fact`, None means that a setting is absent. This value means that the setting is known to be None.
NONE: Any = object()


class ResumedCheckpoint(NamedTuple):
    """What a launch reader may know of the checkpoint that the launch is to load."""

    config: TrainingConfig
    requires: Requirements
    folder: Path | None = None
    iteration: int | None = None


class Context(NamedTuple):
    """What a launch reader knows besides the arguments."""

    #: How messages name the arguments.
    origin: str = "the arguments"
    overrides: Overrides = NO_OVERRIDES
    #: True if the arguments are the launch that `check` is asked about, and not the launch of the saved run.
    is_next_launch: bool = False
    #: Set while that next launch is compared with a checkpoint.
    checkpoint: ResumedCheckpoint | None = None


_NO_CONTEXT = Context()


def how_to_set(variables: Iterable[str]) -> str:
    """Return the sentence that asks for the values of environment variables."""
    flags = " ".join("--env @='ARGUMENTS'" if name == "@" else f"--env {name}=VALUE" for name in variables)
    return f"Give {flags} (in Python, env={{...}}), with nothing after the = for what is not set"


class Arguments:
    """Looks values up by dotted path. Hyphens and underscores in a key are the same."""

    def __init__(
        self, values: Mapping[Any, Any], context: Context = _NO_CONTEXT, program: Program | None = None
    ) -> None:
        self._values, self.context = values, context
        #: Set if the user gave these arguments. Saved arguments have been through the launcher's own parser.
        self.program = program
        self._open_config = program and program.open_config
        #: Whether the fact that is being read has fallen back on a default.
        self.used_default = False
        self._defaults: Mapping[str, Any] = {}
        self._spellings: dict[int, dict[str, Any]] = {}

    # What else is known

    @property
    def overrides(self) -> Overrides:
        return self.context.overrides

    @property
    def is_resuming(self) -> bool:
        """True if these arguments are being compared with a checkpoint that they are to load."""
        return self.context.checkpoint is not None

    @property
    def saved(self) -> TrainingConfig:
        """The config of the checkpoint that the launch is to load. Every fact is absent if there is none."""
        return self.context.checkpoint.config if self.context.checkpoint else NO_CONFIG

    # Facts

    def fact(self, read: Callable[P, T | None], *args: P.args, **kwargs: P.kwargs) -> Fact[T]:
        """Return what `read` gives as a fact. None makes the fact absent, and a MissingFactError makes it unknown."""
        origin, self.used_default = self.context.origin, False
        try:
            value = read(*args, **kwargs)
        except MissingFactError as question:
            return Fact(None, origin, self.used_default, question)
        except ArithmeticError:
            raise SettingsError(f"{origin} gives no usable length or batch size.", "Check its sizes.") from None
        if value is None:
            return ABSENT
        return Fact(None if value is NONE else value, origin, self.used_default)

    def stated(self, value: T | None) -> Fact[T]:
        """Return a value that needs no reading as a fact."""
        return self.fact(lambda: value)

    def unknown(self, cause: str) -> NoReturn:
        """Make the fact that is being read unknown."""
        raise MissingFactError(cause, variables=())

    def or_override(self, override: Any, read: Callable[[], Any]) -> Any:
        """Return what `read` gives or, if the arguments leave that open, the user's override."""
        try:
            return read()
        except MissingFactError:
            if override is None:
                raise
            return override

    # The command

    @property
    def is_command(self) -> bool:
        """True if every argument came from the command line, and none from a config file."""
        return bool(self.program and self.program.place and self.program.flags.keys() >= self._values.keys())

    @property
    def program_name(self) -> str:
        """The words before the program's first flag. "" for a config file."""
        return self.program.name if self.program else ""

    def has_flag(self, spelled: str) -> bool:
        """True if the command has a flag in exactly this spelling."""
        return bool(self.program and spelled in self.program.flags)

    def runner(self) -> Arguments:
        """Return the flags of what starts the program, such as torchrun, together with the environment variables."""
        runner = self.program and self.program.runner
        return Arguments(runner.values if runner else {}, program=runner)

    def runner_config(self) -> Arguments:
        """Return the config file from which the runner takes what its flags leave out."""
        runner = self.runner()
        return runner.open_config("config_file") if runner.names_a_file("config_file") else Arguments({})

    def require_all_seen(self) -> None:
        """Raise if the command has an unknown word that may hold more flags."""
        if self.program and self.program.unseen:
            raise _unread("a flag", self.program.unseen)

    def with_defaults(self, defaults: Mapping[str, Any]) -> Arguments:
        self._defaults = defaults
        return self

    # Files

    def names_a_file(self, path: str) -> bool:
        value = self._find(path)
        return not isinstance(value, (bool, type(None))) and value != ""

    def path(self, key: str) -> Path | None:
        """Return a setting that names a file or a folder, as the user wrote it."""
        if self.get(key) is None or not self.names_a_file(key):
            return None
        flags = self.program.flags if self.program else {}
        written = next((text for flag, text in flags.items() if canonical_key(flag) == key), self._find(key))
        return Path(str(written))

    def load(self, path: str) -> Load | None:
        """Return the checkpoint that a setting names. None unless the launch is being compared with a checkpoint."""
        if not self.is_resuming:
            return None
        found = self._find(path)
        is_a_path = isinstance(found, str) and found.lower() not in ("true", "false", "none", "")
        is_set = isinstance(found, Unresolved) or self.is_on(path)
        return Load(f"--{path}" if self.is_command else path, is_set, found if is_a_path else None)

    def open_config(self, path: str) -> Arguments:
        """Return the config that a setting holds, or whose path the setting is."""
        found = self._find(path)
        if self._open_config and not isinstance(found, Mapping):
            written = {**self.program.exported, **self.program.flags} if self.program else {}
            name = next((text for key, text in written.items() if canonical_key(key) == path), None)
            found = self._open_config(name if isinstance(name, str) else str(self.get(path)))
        if isinstance(found, Unresolved):
            raise _unread(path, found)
        return self._inner(found)

    def section(self, path: str) -> Arguments:
        return self._inner(self._find(path))

    def _inner(self, found: Any) -> Arguments:
        inner = Arguments(found if isinstance(found, Mapping) else {}, self.context)
        inner._open_config = self._open_config
        return inner

    # Values

    def has(self, *paths: str) -> bool:
        """True if any of these settings is set."""
        return any(self._find(path) is not None or path in self._defaults for path in paths)

    def is_literal(self, path: str) -> bool:
        """True if a setting is set, to a value that can be read."""
        return self.has(path) and not (isinstance(self._find(path), Unresolved) or self.is_automatic(path))

    def is_automatic(self, path: str) -> bool:
        value = self._find(path)
        return isinstance(value, str) and value == "auto"

    def is_on(self, path: str) -> bool:
        return str(self.get(path)).strip().lower() not in ("none", "false", "no", "0", "0.0", "")

    def get(self, path: str, default: Any = None) -> Any:
        value = self._find(path)
        if isinstance(value, Unresolved):
            raise _unread(path, value)
        if self.is_automatic(path):
            raise MissingFactError(f"{path} is left as auto, which the loop around it fills in")
        default = self._defaults.get(path, default)
        if value is None:
            self.used_default |= default is not None
            return default
        return as_number(value)

    def number(self, path: str, default: float | None = None) -> Any:
        value = self.get(path, default)
        if value is not None and not is_number(value):
            raise SettingsError(f"{path} is {value!r:.60}, which is not a number.", "Write it like 3e-4 or 1000.")
        return value

    def count(self, path: str, default: float | None = None) -> Any:
        """Return a number, as an int if it is whole."""
        value = self.number(path, default)
        return None if value is None else snap(value)

    def need(self, path: str) -> Any:
        """Return a count, and make the fact that is being read unknown if the count is not set."""
        value = self.count(path)
        if value is None:
            raise MissingFactError(f"{path} is not set")
        return value

    def text(self, path: str, default: str | None = None) -> Any:
        value = self.get(path, default)
        return None if value is None else str(value).strip()

    def written_keys(self) -> list[str]:
        return list(map(str, self._values))

    def names(self) -> list[str]:
        """Return the top-level keys, with underscores for hyphens."""
        return [*reversed(self._respelled(self._values))]

    def _respelled(self, node: Mapping[Any, Any]) -> dict[str, Any]:
        if id(node) not in self._spellings:
            self._spellings[id(node)] = {canonical_key(key): value for key, value in reversed(list(node.items()))}
        return self._spellings[id(node)]

    def _find(self, path: str) -> Any:
        node: Any = self._values
        for name in path.split("."):
            if not isinstance(node, Mapping):
                return node if isinstance(node, Unresolved) else None
            found = node.get(name)
            node = self._respelled(node).get(name) if found is None else found
        return node


def _unread(path: str, value: Unresolved) -> MissingFactError:
    way = f". {how_to_set(value.variables)}" if value.variables else ""
    cause = f"{path} is left as {value.text}, and lrshim runs nothing to find it{way}"
    return MissingFactError(cause, "", value.variables)
