"""Imports run one way, and a framework's rules stay in its folder."""

import ast
import graphlib
import re

import pytest

from lrshim import registry
from support.commands import ROOT

PACKAGE = ROOT / "compat/lrshim"
#: Lowest first. A module may import from its own layer and those before it.
LAYERS = [
    *(
        "errors",
        "questions",
        "registry",
        "schedule",
        "formats",
        "writing",
        "optimizer",
        "models",
        "scheduler",
        "run",
        "launch",
    ),
    *(
        "checkpoint",
        "samples",
        "dialects",
        "logs",
        "frameworks",
        "reading",
        "export",
        "conversion",
        "checking",
        "commands",
    ),
    *("api", "__init__", "cli", "__main__"),
]
FRAMEWORKS = {
    *("torch", "transformers", "diffusers", "deepspeed", "megatron", "bmtrain", "colossalai", "accelerate", "peft"),
}
#: Taking a model's groups from the real model, shuffling as torch does, and joining torchrun's ranks need them.
MAY_IMPORT_FRAMEWORKS = {"model.py", "permutation.py", "ranks.py"}


def imports(path):
    """Every import in a file: those in functions and those that only a type checker follows too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_from_those_below_it(layer):
    paths = [*PACKAGE.glob(f"{layer}.py"), *PACKAGE.glob(f"{layer}/**/*.py")]
    assert paths
    for path, name in [(source, imported) for source in paths for imported in imports(source)]:
        top, second, *_ = [*name.split("."), ""]
        assert top != "lrshim" or second in LAYERS[: LAYERS.index(layer) + 1], f"{path} imports {name}"
        assert top not in FRAMEWORKS or path.name in MAY_IMPORT_FRAMEWORKS, f"{path} imports {name}"


def test_every_module_has_a_layer():
    assert {path.stem for path in PACKAGE.iterdir()} - {"py", "__pycache__"} == set(LAYERS)


def test_adapters_use_neither_the_command_nor_mathematics():
    for path in (ROOT / "adapters").rglob("*.py"):
        assert [name for name in imports(path) if name.startswith(("lrshim.cli", "math", "numpy"))] == [], path


def test_there_is_no_import_cycle():
    paths = {
        ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): path
        for root in (ROOT / "compat", ROOT / "adapters")
        for path in root.glob("lrshim/**/*.py")
    }

    def module_of(name):
        return name if name in paths else name.rpartition(".")[0]

    uses = {name: {module_of(used) for used in imports(path)} & paths.keys() - {name} for name, path in paths.items()}
    assert "lrshim.errors" in uses["lrshim.questions"]
    assert set(graphlib.TopologicalSorter(uses).static_order()) == paths.keys()


#: A fork builds on what it forked, a loop on the engine that it can run, and any framework on torch.
BUILDS_ON = {
    **dict.fromkeys(("colossalai", "neox", "automodel", "nemo"), ("megatron",)),
    **dict.fromkeys(("diffusers", "llm_studio", "pixart", "axolotl", "llama_factory", "verl"), ("transformers",)),
    **dict.fromkeys(("accelerate", "transformers"), ("deepspeed",)),
    "ms_swift": ("transformers", "megatron", "deepspeed"),
}
WORDS = "|".join(
    {*registry.FRAMEWORKS, "colossal", "hugging", "trainer", "llm.studio", r"\bverl"} - {"torch", "epoch", "verl"}
)


def test_no_framework_is_named_outside_its_folder_and_the_registry():
    naming = {
        path.relative_to(PACKAGE).as_posix()
        for path in PACKAGE.rglob("*.py")
        if "frameworks" not in path.parts and re.search(WORDS, path.read_text(), re.IGNORECASE)
    }
    assert naming == {"registry.py"}
    assert {path.stem for path in (PACKAGE / "frameworks").glob("[!_]*")} == set(registry.FRAMEWORKS)


def test_a_framework_is_imported_only_by_itself_and_what_builds_on_it():
    for path in PACKAGE.rglob("*.py"):
        used = {name.split(".")[2] for name in imports(path) if name.startswith("lrshim.frameworks.")}
        layer, own, *_ = [*path.relative_to(PACKAGE).with_suffix("").parts, ""]
        assert used <= ({own, "torch", *BUILDS_ON.get(own, ())} if layer == "frameworks" else set()), path
