"""Stand-ins for the packages that NeMo and Megatron-Bridge import. These need functions that return None."""

import sys
from types import ModuleType
from unittest.mock import MagicMock

import loops.absent_packages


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


def stand_in_for(*names):
    loops.absent_packages.stand_in_for(*names, module_class=_Module)


def without_its_init(name, folder):
    """Make a package importable without running its __init__.py, which imports every model that it has."""
    sys.modules[name] = package = ModuleType(name)
    package.__path__ = [str(folder)]
    return package
