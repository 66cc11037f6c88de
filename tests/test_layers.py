"""Imports run one way."""

import ast

import pytest

from support.commands import ROOT

#: Lowest first. A module may import from its own layer and those before it.
LAYERS = [
    "errors",
    "schedule",
    "dialects",
    "translate",
    "checkpoints",
    "sources",
    "health",
    "api",
    "__init__",
    "cli",
    "__main__",
]
FRAMEWORKS = {"torch", "transformers", "diffusers", "deepspeed", "megatron", "bmtrain", "colossalai", "accelerate"}
#: Taking a model's groups from the real model is the one thing that cannot be done without them.
MAY_IMPORT_FRAMEWORKS = {"trainer_optimizer.py"}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_the_core(layer):
    package = ROOT / "compat/lrshim"
    paths = [*package.glob(f"{layer}.py"), *package.glob(f"{layer}/**/*.py")]
    assert paths
    for path, name in [(source, imported) for source in paths for imported in imports(source)]:
        top, second, *_ = [*name.split("."), ""]
        assert top != "lrshim" or second in LAYERS[: LAYERS.index(layer) + 1], f"{path} imports {name}"
        assert top not in FRAMEWORKS or path.name in MAY_IMPORT_FRAMEWORKS, f"{path} imports {name}"


def test_every_module_has_a_layer():
    assert {path.stem for path in (ROOT / "compat/lrshim").iterdir()} - {"py", "__pycache__"} == set(LAYERS)


def test_adapters_use_neither_the_command_nor_mathematics():
    for path in (ROOT / "adapters").rglob("*.py"):
        assert [name for name in imports(path) if name.startswith(("lrshim.cli", "math", "numpy"))] == [], path
