"""An error keeps its path, its cause and its fix apart."""

import pickle

import pytest

import lrshim
from lrshim.errors import CheckpointError, about
from support.commands import refusal
from support.schedules import DATA


def test_an_input_is_named_though_the_message_has_the_same_word(write):
    write("weights/notes.txt", "nothing")
    said = refusal("convert", DATA / "stored/trainer-1", "--to", "deepspeed", "--into", "weights", "-o", "out")
    assert said.startswith("lrshim: weights: ")


def test_a_file_inside_the_input_is_named_once():
    with pytest.raises(CheckpointError) as raised, about("run"), about("run/optimizer.pt"):
        raise CheckpointError("The run is damaged.", "Copy the run again.")
    assert raised.value.problem[1:] == (
        "run/optimizer.pt: The run is damaged.",
        "Copy the run again.",
        "run/optimizer.pt",
    )
    assert str(pickle.loads(pickle.dumps(raised.value))) == "run/optimizer.pt: The run is damaged. Copy the run again."


def test_a_finding_has_the_path_of_its_file(write):
    write("run/scheduler.pt", "")
    write("run/trainer_state.json", "{}")
    (finding,) = lrshim.check("run").findings
    assert (finding.code, finding.path) == ("file-damaged", "run/scheduler.pt")
    assert finding.fix and finding.fix not in finding.cause
