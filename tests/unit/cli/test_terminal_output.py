"""The help, the plots and the width of what the commands print."""

import re
import shlex

import pytest

from lrshim.cli import main
from support.commands import lrshim_cli, refusal, sets
from support.schedules import DATA, HF_COSINE, lengths

SAMPLE = DATA / "megatron-0.21-torch-dist"


def test_plot(tmp_path):
    (tmp_path / "log.csv").write_text("Step,Value\n20,0.001\n70,0.00055\n")
    command = ["plot", SAMPLE, "--log", tmp_path / "log.csv", "--to", "bmtrain"]
    lines = lrshim_cli(*command).stdout.splitlines()
    assert sum(line.count("o") for line in lines[:16]) == 2
    assert "| resumes at step 70" in lines
    lrshim_cli(*command, "-o", tmp_path / "a.png")
    lrshim_cli(*command, "-o", tmp_path / "a.svg")
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    assert all(label in (tmp_path / "a.svg").read_text() for label in ("resumes at step 70", "logged", "error / peak"))
    assert ".png or .svg" in refusal(*command, "-o", tmp_path / "a.doc")


@pytest.mark.parametrize(
    "command",
    [
        ["inspect"],
        ["check"],
        ["plot"],
        ["diff", "."],
        ["convert", "--to", "megatron"],
        ["convert", "--to", "transformers"],
        ["convert", "--help"],
    ],
)
def test_output_fits_80_columns_without_colour(command, monkeypatch):
    monkeypatch.chdir(SAMPLE)
    monkeypatch.setenv("COLUMNS", "80")
    output = lrshim_cli(command[0], ".", *command[1:], status=command == ["check"]).stdout  # the sample has no moments
    assert 20 < max(map(len, output.splitlines())) <= 80
    assert "\x1b" not in output


@pytest.fixture(autouse=True)
def narrow(monkeypatch, tmp_path):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", main.list_commands(None))
def test_the_help_has_groups_and_examples_that_parse(name):
    printed = lrshim_cli(name, "--help").stdout
    assert len(re.findall(r"^[A-Z].*:$", printed, re.MULTILINE)) >= 4
    examples = re.findall(rf"^  lrshim {name} (.*)", printed, re.MULTILINE)
    assert examples and max(map(len, printed.splitlines())) <= 80
    for example in examples:
        main.get_command(None, name).make_context(name, shlex.split(example, comments=True))


def test_a_finished_run_is_drawn_to_its_end():
    settings = sets(lengths(2, 20))
    drawn = lrshim_cli("plot", "--scheduler", HF_COSINE, *settings, "--lr", 1e-3, "--step", 20, "--until", 20).stdout
    assert re.search(r"^ +0 +step +20$", drawn, re.MULTILINE)
