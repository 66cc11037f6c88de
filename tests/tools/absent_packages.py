"""Stand-ins for the packages that a heavy trainer imports and that a tiny run on a CPU never calls."""

import importlib.abc
import importlib.machinery
import sys
from types import ModuleType
from unittest.mock import MagicMock


class _Anything(type):
    """A class whose every attribute is another such class, so that it can be subclassed or used in an annotation."""

    def __getattr__(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return _made(name)

    def __getitem__(cls, key):
        return cls


def _made(name):
    members = {"__init__": lambda self, *args, **kwargs: None, "__call__": lambda self, *args, **kwargs: None}
    return _Anything(name, (), members) if name[0].isupper() else MagicMock(name=name, return_value=None)


class _Module(ModuleType):
    __version__ = "0.0"

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, made := _made(name))
        return made


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, names):
        self.names = names

    def find_spec(self, name, path, target=None):
        is_absent = any(f"{name}.".startswith(f"{own}.") for own in self.names)
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if is_absent else None

    def create_module(self, spec):
        return _Module(spec.name)

    def exec_module(self, module):
        pass


def stand_in_for(*names):
    sys.meta_path.insert(0, _Finder(names))


def without_its_init(name, folder):
    """Make a package importable without running its __init__.py, which imports every model that it has."""
    sys.modules[name] = package = ModuleType(name)
    package.__path__ = [str(folder)]
    return package
