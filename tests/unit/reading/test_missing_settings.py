"""Every scheduler asks for the settings that it lacks, and refuses those of the wrong type."""

import math
import re
from itertools import product

import pytest

import lrshim
from lrshim.scheduler import lookup

OF_OLMO_CORE = {
    "olmo_core.WSDS": {"period_lengths": [40], "decay": 4},
    "olmo_core.ComposableScheduler": {"stages": [{"duration": 40, "end_lr": 0}]},
    "olmo_core.SequentialScheduler": {"schedulers": [{"type": "exponential"}] * 2, "schedulers_max": [40]},
}


def usual_value(formula, name):
    if choices := formula.choices.get(name):
        return "linear" if "linear" in choices else choices[0]
    if name == "milestones":
        return [10**9]
    if re.search(r"steps|iter|epochs|tokens|^T_|size", name):
        return 1 if "warmup" in name else 10**9
    return 1e-3 if re.search("lr|rate|ratio", name) else 1


@pytest.mark.parametrize("scheduler", lookup.schedulers(), ids=lambda scheduler: scheduler.name)
def test_a_run_of_which_only_the_scheduler_is_known_gets_a_question(scheduler):
    with pytest.raises(lrshim.MissingFactError, match="--step"):
        lrshim.convert(None, to="megatron", scheduler=scheduler.name)


def test_a_decay_by_tokens_past_its_warm_up_asks_where_that_ended():
    settings = {"max_lr": 1e-3, "min_lr": 0, "lr_warmup_steps": 8, "lr_decay_steps": 800, "lr_decay_style": "linear"}
    settings |= {"lr_decay_tokens": 1600, "seq_length": 2, "num_tokens": 160}
    facts = {"scheduler": "megatron.BigScienceAnnealingLR", "step": 10, "batch_size": 8}
    with pytest.raises(lrshim.LrshimError, match="Set lr_warmup_tokens"):
        lrshim.read(None, settings=settings, **facts)
    assert 0 < lrshim.read(None, settings={**settings, "lr_warmup_tokens": 16}, **facts).lr(10) < 1e-3


@pytest.mark.parametrize("scheduler", lookup.schedulers(), ids=lambda scheduler: scheduler.name)
def test_a_setting_of_the_wrong_type_is_refused(scheduler):
    formula = scheduler.formula
    usual = {name: usual_value(formula, name) for name in (*formula.required, *scheduler.saved.unsaved)}
    needed = ("warmup", "lr_decay_tokens", "seq_length", "num_tokens", "min_lr_rate", "num_stable_steps")
    needed = (*needed, "lr_warmup_tokens")
    usual |= {name: usual_value(formula, name) for name in needed if name in formula.setting_names}
    if "schedulers" in usual:
        usual["schedulers"] = [{"scheduler": "torch.ConstantLR"}] * 2
    usual |= OF_OLMO_CORE.get(scheduler.name, {})
    facts = {"scheduler": scheduler.name, "step": 3, "batch_size": 2, "steps_per_epoch": 2, "lr": 1e-3}
    unchanged = lrshim.read(None, settings=usual, **facts)
    for name, value in product(formula.setting_names, (None, 1, 0, -1, "x", [], [1], ["x"], [[1]], {}, {"a": 1}, [{}])):
        try:
            state = lrshim.read(None, settings={**usual, name: value}, **facts)
            rate = state.lr(5)
        except lrshim.LrshimError:
            continue
        assert math.isfinite(rate), (name, value)
        # Text, or a list or dict of anything but numbers, may pass only for a setting that the curve does not use.
        # The old AnnealingLRs take any decay_style that they do not know for a constant.
        if value in ("x", ["x"], [[1]], {"a": 1}, [{}]) and name != "decay_style":
            assert [state.lr(k) for k in (3, 5, 50)] == [unchanged.lr(k) for k in (3, 5, 50)], (name, value)
