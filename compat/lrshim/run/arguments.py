"""A run's launch arguments, whichever kind of file they came from."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from lrshim.errors import MissingFactError, SettingsError
from lrshim.formats.scalars import Unresolved, as_number, canonical_key
from lrshim.schedule.values import is_number, snap

if TYPE_CHECKING:
    from lrshim.formats.launches import Launch

#: For each fact, how to work it out. A constructor argument is named "settings.NAME".
Recipes = dict[str, Callable[[], Any]]

#: A recipe's None means "not known". This means "known to be None".
UNSET = object()


class Load(NamedTuple):
    """The setting by which a launch names its checkpoint."""

    setting: str
    is_set: bool
    #: None where the launch does not spell one out.
    path: str | None
    #: Whether the path may be a run's folder, from which the loop takes the latest checkpoint.
    takes_the_latest: bool = True


def asking_for(variables: Iterable[str]) -> str:
    flags = " ".join("--env @='ARGUMENTS'" if name == "@" else f"--env {name}=VALUE" for name in variables)
    return f"Give {flags} (in Python, env={{...}}), with nothing after the = for what is not set"


class Arguments:
    """Looks values up by dotted path, and remembers when it had to fall back on a default."""

    def __init__(
        self,
        values: Mapping[Any, Any],
        told: Mapping[str, Any] | None = None,
        saved: Mapping[str, Any] | None = None,
        launch: Launch | None = None,
    ) -> None:
        self._values, self._launch = values, launch
        self._open = launch and launch.open
        #: The facts that the user has given, and those of the checkpoint if this is the launch that loads it.
        self.told, self.saved = told or {}, saved or {}
        self.used_default = False
        self._defaults: Mapping[str, Any] = {}
        self._spellings: dict[int, dict[str, Any]] = {}

    @property
    def is_typed(self) -> bool:
        """Whether a user gave them, where saved ones have been through the launcher."""
        return self._launch is not None

    @property
    def is_command(self) -> bool:
        """Whether they are all flags."""
        return bool(self._launch and self._launch.place and self._launch.flags.keys() >= self._values.keys())

    @property
    def launch(self) -> Launch | None:
        return self._launch

    @property
    def program(self) -> str:
        return self._launch.program if self._launch else ""

    def has_flag(self, spelled: str) -> bool:
        return bool(self._launch and spelled in self._launch.flags)

    def runner(self) -> Arguments:
        """The flags of what starts the program, and the variables that it is given."""
        runner = self._launch and self._launch.runner
        return Arguments(runner.values if runner else {}, launch=runner)

    def runner_config(self) -> Arguments:
        """The file from which the runner takes what its flags leave out."""
        runner = self.runner()
        return runner.opened("config_file") if runner.names_a_file("config_file") else Arguments({})

    def require_all_seen(self) -> None:
        if self._launch and self._launch.unseen:
            raise _unread("a flag", self._launch.unseen)

    def with_defaults(self, defaults: Mapping[str, Any]) -> Arguments:
        self._defaults = defaults
        return self

    def names_a_file(self, path: str) -> bool:
        return not isinstance(self._find(path), (bool, type(None))) and self._find(path) != ""

    def path(self, key: str) -> Path | None:
        """A setting that names a file or a folder, as it was written."""
        if self.get(key) is None or not self.names_a_file(key):
            return None
        flags = self._launch.flags if self._launch else {}
        written = next((text for flag, text in flags.items() if canonical_key(flag) == key), self._find(key))
        return Path(str(written))

    def load(self, path: str) -> Load | None:
        """None unless this is the launch that is checked against a checkpoint."""
        if not self.saved:
            return None
        found = self._find(path)
        is_a_path = isinstance(found, str) and found.lower() not in ("true", "false", "none", "")
        is_set = isinstance(found, Unresolved) or self.is_on(path)
        return Load(f"--{path}" if self.is_command else path, is_set, found if is_a_path else None)

    def opened(self, path: str) -> Arguments:
        """The config that a value is, or is the path of."""
        found = self._find(path)
        if self._open and not isinstance(found, Mapping):
            written = {**self._launch.exported, **self._launch.flags} if self._launch else {}
            name = next((text for key, text in written.items() if canonical_key(key) == path), None)
            found = self._open(name if isinstance(name, str) else str(self.get(path)))
        if isinstance(found, Unresolved):
            raise _unread(path, found)
        return self._inner(found)

    def _inner(self, found: Any) -> Arguments:
        inner = Arguments(found if isinstance(found, Mapping) else {}, self.told, self.saved)
        inner._open = self._open
        return inner

    def unknown(self, cause: str) -> Any:
        """A recipe for what cannot be told."""
        raise MissingFactError(cause, variables=())

    def or_told(self, fact: str, recipe: Callable[[], Any]) -> Any:
        """What the arguments give or, if they leave it open, what the user has said."""
        try:
            return recipe()
        except MissingFactError:
            if self.told.get(fact) is None:
                raise
            return self.told[fact]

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

    def has(self, *paths: str) -> bool:
        return any(self._find(path) is not None or path in self._defaults for path in paths)

    def is_literal(self, path: str) -> bool:
        """Whether it is set, and to something that can be read."""
        return self.has(path) and not (isinstance(self._find(path), Unresolved) or self.is_automatic(path))

    def is_automatic(self, path: str) -> bool:
        return isinstance(value := self._find(path), str) and value == "auto"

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
            raise SettingsError(f"{path} is {value!r:.60}, which is not a number. Write it like 3e-4 or 1000.")
        return value

    def count(self, path: str, default: float | None = None) -> Any:
        value = self.number(path, default)
        return None if value is None else snap(value)

    def need(self, path: str) -> Any:
        value = self.count(path)
        if value is None:
            raise MissingFactError(f"{path} is not set")
        return value

    def text(self, path: str, default: str | None = None) -> Any:
        value = self.get(path, default)
        return None if value is None else str(value).strip()

    def section(self, path: str) -> Arguments:
        return self._inner(self._find(path))

    def written_keys(self) -> list[str]:
        return list(map(str, self._values))

    def keys(self) -> list[str]:
        return [*reversed(self._respelled(self._values))]


def _unread(path: str, value: Unresolved) -> MissingFactError:
    way = f". {asking_for(value.variables)}" if value.variables else ""
    return MissingFactError(
        f"{path} is left as {value.text}, and lrshim runs nothing to find it{way}", "", value.variables
    )
