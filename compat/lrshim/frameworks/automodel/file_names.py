"""The names of NeMo Automodel's files."""

CONFIG = "config.yaml"
WEIGHTS = ("consolidated",)
