"""Lets a trainer import the packages that only its GPU kernels, data sources and loggers use."""

import importlib.abc
import importlib.machinery
import sys
import types


class _Anything(type):
    """A class that can be subclassed, subscripted and used as a decorator, and that has any attribute."""

    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _anything(name)

    def __getitem__(cls, key):
        return cls

    def __call__(cls, *args, **kwargs):
        return args[0] if len(args) == 1 and isinstance(args[0], types.FunctionType) else _anything(cls.__name__)


def _anything(name):
    return _Anything(name, (), {})


class _Module(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, _anything(name))
        return getattr(self, name)


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, names, module_class):
        self.prefixes, self.module_class = tuple(f"{name}." for name in names), module_class

    def find_spec(self, name, path, target=None):
        is_absent = f"{name}.".startswith(self.prefixes)
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if is_absent else None

    def create_module(self, spec):
        return self.module_class(spec.name)

    def exec_module(self, module):
        pass


def stand_in_for(*names, module_class=_Module):
    sys.meta_path.insert(0, _Finder(names, module_class))
