"""The registry's entries exist, and its marks never hide a framework that a full search would find."""

import subprocess
import sys

import pytest

from lrshim import registry
from lrshim.launch import kinds, programs
from lrshim.launch.arguments import Arguments
from support.launches import AXOLOTL, ENGINE, FACTORY, PLAIN, PPO, TRAINER
from support.schedules import DATA

IMPORTED = """
import contextlib, sys
from lrshim.cli import main
with contextlib.suppress(SystemExit):
    main(sys.argv[1:])
print(*sorted(sys.modules), file=sys.stderr)
"""


def modules_after(*words):
    run = subprocess.run([sys.executable, "-c", IMPORTED, *map(str, words)], capture_output=True, text=True, check=True)
    return run.stderr.split()


def test_every_entry_names_something():
    entries = [
        *registry.LAUNCH_KINDS,
        *(name for entry in registry.CHECKPOINT_FORMATS for name in (entry.reader, entry.writer)),
        *registry.NEW_CHECKPOINT_WRITERS.values(),
        *(name for entry in registry.OPTIMIZER_FILES for name in (entry.files, entry.writer)),
        *registry.WEIGHT_FILES,
        *registry.LOG_FILES.values(),
    ]
    assert all(registry.load(entry) for entry in entries if entry)


@pytest.mark.parametrize(
    "launch",
    [
        *sorted((DATA / "configs").iterdir()),
        *(("a.sh", text) for text in (TRAINER, PLAIN, PPO)),
        *(("a.yaml", text) for text in (AXOLOTL, FACTORY)),
        ("a.json", ENGINE % ""),
    ],
    ids=lambda launch: getattr(launch, "name", None),
)
def test_the_marks_of_a_launch_agree_with_asking_every_kind(launch, write):
    found = [
        Arguments(program.values)
        for program in programs.from_path(write(*launch) if type(launch) is tuple else launch, {})
    ]
    by_marks = [kinds.kind_of(args) for args in found]
    assert any(by_marks)
    assert by_marks == [next((kind for kind in kinds.all_kinds() if kind.recognises(args)), None) for args in found]


def test_reading_a_checkpoint_imports_only_the_frameworks_that_it_may_be_of():
    modules = modules_after("inspect", DATA / "megatron-0.21-torch-dist")
    assert {name.split(".")[2] for name in modules if name.startswith("lrshim.frameworks.")} <= {"megatron", "torch"}


def test_a_command_after_two_dashes_does_not_go_through_the_shell_reader():
    modules = modules_after("check", DATA / "megatron-0.21-torch-dist", "--", *PLAIN.split(), "--save", "$(x); `y")
    assert "lrshim.launch.user_launch" in modules and "lrshim.formats.shell.statements" not in modules
