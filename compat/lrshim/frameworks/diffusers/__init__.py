"""Hugging Face diffusers."""

from lrshim.frameworks.diffusers.schedulers import FRAMEWORK

__all__ = ["FRAMEWORK"]
