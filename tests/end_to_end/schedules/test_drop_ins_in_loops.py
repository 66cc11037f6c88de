"""Megatron's and bmtrain's own loops train alike on lrshim's drop-in schedulers."""

import pytest

from support import loops
from support.megatron import DECOUPLED, on, saved
from support.schedules import assert_same_rates


@pytest.mark.parametrize("release", [on("0.17.1"), on(loops.LATEST)])
def test_megatrons_loop_on_the_swapped_import(release):
    run = saved(DECOUPLED, "", release)
    swapped = loops.megatron(run.setup, run.schedule, release=release, drop_in=True)
    assert_same_rates(swapped.rates(), run.unbroken.rates())
    assert swapped.of("loss") == pytest.approx(run.unbroken.of("loss"), abs=1e-6)


def test_bmtrains_loop_on_the_swapped_import():
    settings = {"start_lr": 1e-2, "warmup_iter": 3, "end_iter": 12}
    ours, theirs = (loops.bmtrain("Cosine", settings, 12, drop_in=swapped) for swapped in (True, False))
    assert_same_rates(ours.rates(), theirs.rates())
    assert ours.of("loss") == pytest.approx(theirs.of("loss"), abs=1e-6)
