"""When the unit tier runs alone, an import of a framework fails the test or the module that makes it.

In a run with the other tiers the check is off, because collecting those imports the frameworks.
"""

import sys
from pathlib import Path

import pytest

FRAMEWORKS = {
    "accelerate",
    "bmtrain",
    "colossalai",
    "deepspeed",
    "diffusers",
    "lightning",
    "megatron",
    "nemo_automodel",
    "peft",
    "pytorch_lightning",
    "safetensors",
    "tensorboard",
    "torch",
    "transformers",
}


class FrameworkBlocker:
    def find_spec(self, name, path=None, target=None):
        if name in FRAMEWORKS:
            # Unlike an ImportError, this passes through `except Exception` in the code under test.
            pytest.fail(f"A unit test imported {name}. Move it to tests/frameworks, or do without the import.")


def pytest_configure(config):
    paths = [(config.invocation_params.dir / argument.partition("::")[0]).resolve() for argument in config.args]
    if all(path.is_relative_to(Path(__file__).resolve().parent) for path in paths):
        if loaded := FRAMEWORKS & sys.modules.keys():
            raise pytest.UsageError(f"A plugin or a conftest.py imported {min(loaded)} before the unit tests began.")
        sys.meta_path.insert(0, FrameworkBlocker())
