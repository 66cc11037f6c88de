"""A plan is plain data: pickled and carried out in another process, it writes the same bytes."""

import pickle
import subprocess
import sys

import pytest

from lrshim.conversion.request import TargetRequest
from lrshim.writing import output
from support import megatron_moves, moves
from support.commands import fingerprint
from support.plans import plan_of

pytestmark = pytest.mark.xdist_group("moves")
EXECUTE = """
import pickle, sys
from pathlib import Path
from lrshim.writing import output
output.execute(pickle.load(sys.stdin.buffer), output.claim(Path(sys.argv[1]), [], False))
"""
SPLIT = f"{megatron_moves.BUCKETS} {megatron_moves.TP}"


def to_megatron(folder):
    source = moves.saved("trainer", model="as megatron's gpt2")
    return source, TargetRequest(megatron_moves.converted("gpt2", source.weights, folder / "in"), "megatron")


def beside_its_weights(make, to, layout=""):
    return lambda folder: (source := make(), TargetRequest(source.weights, to, layout))


@pytest.mark.parametrize(
    "move",
    [
        beside_its_weights(lambda: megatron_moves.saved("llama", SPLIT, 4), "transformers"),
        beside_its_weights(lambda: megatron_moves.saved("gpt2"), "transformers", "fsdp"),
        beside_its_weights(lambda: moves.saved("engine", 3, stage=3), "deepspeed"),
        beside_its_weights(lambda: moves.saved("engine", 2, stage=2, model="experts"), "transformers"),
        to_megatron,
    ],
)
def test_another_process_writes_the_same_bytes(move, tmp_path):
    source, target = move(tmp_path)
    plan = plan_of(source.folder, target)
    subprocess.run([sys.executable, "-c", EXECUTE, tmp_path / "there"], input=pickle.dumps(plan), check=True)
    output.execute(plan, output.claim(tmp_path / "here", [], False))
    assert fingerprint(tmp_path / "there") == fingerprint(tmp_path / "here") != fingerprint(target.path)
