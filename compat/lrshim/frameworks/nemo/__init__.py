"""NeMo 2."""

from lrshim.frameworks.nemo.schedulers import FRAMEWORK

__all__ = ["FRAMEWORK"]
