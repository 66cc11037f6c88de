"""What a release has offered or stored keeps working."""

import io
import lzma
import math
import pickle
import re

import pytest
import torch

import lrshim
from support import zoo
from support.runs import Run, optimizer_with, stock
from support.schedules import (
    DATA,
    HF_LINEAR,
    MEGATRON,
    assert_same_rates,
    lengths,
    megatron_settings,
    quietly,
    rates_of,
)
from tools import pin

STORED = DATA / "stored"
#: What every stored sample holds, at update 300.
SCHEDULE = megatron_settings(min_lr=1e-4, start_wd=0.01, wd_incr_style="linear")


def expected(key="lr"):
    return Run(MEGATRON, SCHEDULE, stock).after(300).take(800, key)


def test_the_public_surface_is_what_is_pinned():
    pinned, now = set(pin.PINNED.read_text().splitlines()), set(pin.surface())
    # A required parameter may gain a default.
    assert pinned - now - {re.sub(r"=.*\)$", ")", line) for line in now} == set(), (
        "this breaks programs written against a release"
    )
    assert now - pinned == set(), "if this is meant to be public, run tests/tools/pin.py"


@pytest.mark.parametrize("name", ["state-1.json", "adapter-1.pt", "carried-1.pt", "trainer-1"])
def test_a_stored_sample_opens_whole(name):
    state = lrshim.read(STORED / name, batch_size=8)
    assert state.step == 300
    assert_same_rates(rates_of(state, 800, groups=2), expected())
    assert_same_rates([[state.weight_decay(300 + ahead)] * 2 for ahead in range(800)], expected("weight_decay"))


def test_a_stored_carried_curve_loads_in_its_adapter():
    run = Run(HF_LINEAR, lengths(1, 2))
    run.scheduler.load_state_dict(torch.load(STORED / "carried-1.pt"))
    assert_same_rates(run.take(800), expected())


def test_a_stored_adapter_pickle_loads():
    run = Run(HF_LINEAR, lengths(1, 2))
    run.optimizer, run.scheduler = torch.load(STORED / "pickled-1.pt", weights_only=False)
    assert_same_rates(run.take(800), expected())


@pytest.fixture(scope="module")
def every_adapter():
    """Each adapter of 808aaac after 3 updates of its own curve, and after 2 of a carried one."""
    return torch.load(io.BytesIO(lzma.decompress((STORED / "every-adapter-1.pt.xz").read_bytes())), weights_only=False)


@pytest.mark.parametrize("name", zoo.ADAPTED)
def test_every_adapters_stored_pickle_goes_on(name, every_adapter):
    case = zoo.draw(name, 1)
    for kind, rates in (("own", zoo.stock_run(case).take(case.length)[3:]), ("carrying", expected()[2:40])):
        run = case.run()
        run.optimizer, run.scheduler, run.done = every_adapter[name, kind]
        assert_same_rates(run.take(len(rates)), rates, case.peak)


@pytest.mark.parametrize("name", zoo.ADAPTED)
def test_a_new_pickle_names_only_what_is_public(name):
    run, named = zoo.draw(name, 1).run().after(3), set()

    class Listing(pickle.Unpickler):
        def find_class(self, module, name):
            named.add(f"{module}.{name}")
            return super().find_class(module, name)

    for _ in ("on its own curve", "carrying"):
        Listing(io.BytesIO(pickle.dumps(run.scheduler))).load()
        lrshim.resume(run.scheduler, STORED / "state-1.json", batch_size=8, steps_per_epoch=4)
    ours = {name for name in named if name.startswith("lrshim.")}
    assert ours and ours <= set(pin.PINNED.read_text().splitlines())


@pytest.mark.parametrize("label", [*zoo.ADAPTED, MEGATRON + "+0.21"])
def test_the_json_form_loses_nothing(label):
    state = lrshim.read(zoo.draw(label, 1).run().after(3).scheduler, batch_size=8, steps_per_epoch=4, to_batch_size=3)
    again = lrshim.State.from_json(state.to_json())
    assert (again, hash(again)) == (state, hash(state))


def test_a_stored_sample_of_version_2_opens_whole():
    state = lrshim.read(STORED / "state-2.json")
    scheduler = torch.optim.lr_scheduler.CyclicLR(
        optimizer_with([1e-3], momentum=0.9), 1e-4, 1e-3, 5, mode="triangular2"
    )
    for k in range(40):
        (group,) = scheduler.optimizer.param_groups
        wanted = (group["lr"], group["momentum"], 1e-3 / math.log(k + 3))
        assert (state.lr(k), state.momentum(k), state.lr(k, 1)) == pytest.approx(wanted, rel=1e-12)
        quietly(scheduler.step)
    with pytest.raises(lrshim.LrshimError, match="past the end"):
        state.lr(41)
