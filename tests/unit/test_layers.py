"""Imports run one way."""

import ast
import graphlib
import re

import pytest

from lrshim.run import registry
from support.commands import ROOT

#: Lowest first. A module may import from its own layer and those before it.
LAYERS = [
    "errors",
    "schedule",
    "formats",
    "optimizer",
    "scheduler",
    "run",
    "dialects",
    "logs",
    "frameworks",
    "reading",
    "export",
    "checking",
    "commands",
    "api",
    "__init__",
    "cli",
    "__main__",
]
FRAMEWORKS = {
    "torch",
    "transformers",
    "diffusers",
    "deepspeed",
    "megatron",
    "bmtrain",
    "colossalai",
    "accelerate",
    "peft",
}
#: Taking a model's groups from the real model is the one thing that cannot be done without them.
MAY_IMPORT_FRAMEWORKS = {"model.py"}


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


def test_the_schedules_modules_have_no_cycle():
    folder = ROOT / "compat/lrshim/schedule"
    names = {path.stem for path in folder.glob("*.py")}
    uses = {
        name: {used.split(".")[2] for used in imports(folder / f"{name}.py") if used.startswith("lrshim.schedule.")}
        for name in names
    }
    assert set(graphlib.TopologicalSorter(uses).static_order()) == names


#: A fork builds on what it forked, a loop on the engine that it can run, and any entry on torch's.
BUILDS_ON = {
    **dict.fromkeys(("colossalai", "neox", "automodel"), ("megatron",)),
    **dict.fromkeys(("diffusers", "llm_studio", "pixart", "axolotl", "llama_factory", "verl"), ("transformers",)),
    **dict.fromkeys(("accelerate", "transformers"), ("deepspeed",)),
    "ms_swift": ("transformers", "megatron", "deepspeed"),
}
WORDS = "|".join(
    {*registry.NAMES, "colossal", "hugging", "trainer", "llm.studio", r"\bverl"} - {"torch", "epoch", "verl"}
)


def test_no_framework_is_named_outside_its_entry_and_the_registry():
    package = ROOT / "compat/lrshim"
    naming = {
        path.relative_to(package).as_posix()
        for path in package.rglob("*.py")
        if "frameworks" not in path.parts and re.search(WORDS, path.read_text(), re.IGNORECASE)
    }
    assert naming == {"run/registry.py"}
    assert {path.stem for path in (package / "frameworks").glob("[!_]*")} == set(registry.NAMES)


def test_an_entry_is_imported_only_by_itself_and_what_builds_on_it():
    package = ROOT / "compat/lrshim"
    for path in package.rglob("*.py"):
        used = {name.split(".")[2] for name in imports(path) if name.startswith("lrshim.frameworks.")}
        layer, own, *_ = [*path.relative_to(package).with_suffix("").parts, ""]
        assert used <= ({own, "torch", *BUILDS_ON.get(own, ())} if layer == "frameworks" else set()), path
