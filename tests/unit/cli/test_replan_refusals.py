"""`lrshim replan` says what it needs when it cannot write a new plan."""

import pytest

from support.commands import refusal
from support.schedules import DATA


@pytest.mark.parametrize(
    ("source", "flags", "said"),
    [("megatron-0.21-torch-dist", [], "--end"), ("stored/state-1.json", ["--end", 5000], "lrshim convert")],
)
def test_refusals(source, flags, said):
    assert said in refusal("replan", DATA / source, *flags)
