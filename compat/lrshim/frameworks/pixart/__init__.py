"""PixArt."""

from lrshim.frameworks.pixart.schedulers import FRAMEWORK

__all__ = ["FRAMEWORK"]
