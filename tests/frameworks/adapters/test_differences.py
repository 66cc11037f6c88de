"""Each way in which an adapter differs from its original on purpose; docs/schedulers.md has a row for each."""

import pytest

import lrshim
import lrshim.epoch
from support import drivers, zoo
from support.runs import Run, adapter, saved_and_loaded, stock
from support.schedules import HF_COSINE, HF_LINEAR, MEGATRON, assert_same_rates, lengths, megatron_settings, quietly

BMTRAIN = {"start_lr": 1e-3, "warmup_iter": 10, "end_iter": 100}
COLOSSAL_COSINE = "colossalai.CosineAnnealingWarmupLR"


def rate(run):
    return run.values()[0]


def test_a_load_sets_the_position_instead_of_adding_to_it():
    settings = megatron_settings(lr_warmup_steps=0)
    state = Run(MEGATRON, settings, stock).after(300).scheduler.state_dict()
    theirs, ours = Run(MEGATRON, settings, stock), Run(MEGATRON, settings)
    for run in (theirs, ours, theirs, ours):
        run.scheduler.load_state_dict(state)
    assert (rate(theirs), rate(ours)) == pytest.approx((3.4549e-4, 7.9389e-4), rel=1e-4)


def test_a_load_writes_the_saved_weight_decay_at_once():
    state = Run(MEGATRON, megatron_settings(start_wd=0.2, end_wd=0.2), stock).after(5).scheduler.state_dict()
    theirs, ours = Run(MEGATRON, megatron_settings(), stock), Run(MEGATRON, megatron_settings())
    for run in (theirs, ours):
        run.scheduler.load_state_dict(state)
    assert (theirs.values("weight_decay"), ours.values("weight_decay")) == ([0.1, 0.1], [0.2, 0.2])


@pytest.mark.parametrize("bounds_at_launch", [{"max_lr": 3e-4, "min_lr": 3e-5}, {"max_lr": 6e-4, "min_lr": 0.0}])
def test_the_override_flag_reaches_the_groups_saved_bounds(bounds_at_launch):
    old = Run(
        MEGATRON, megatron_settings(max_lr=6e-4, lr_warmup_steps=0), stock, groups=[{"max_lr": 6e-4, "min_lr": 0.0}] * 2
    )
    flags = {"override_opt_param_scheduler": True, "use_checkpoint_opt_param_scheduler": False}
    settings, rates = megatron_settings(max_lr=3e-4, min_lr=3e-5, lr_warmup_steps=0, **flags), []
    old.after(500)
    for make in (stock, adapter):
        new = Run(MEGATRON, settings, make, groups=[bounds_at_launch] * 2)
        new.optimizer.load_state_dict(old.optimizer.state_dict())
        quietly(new.scheduler.load_state_dict, old.scheduler.state_dict())
        rates.append(rate(new))
    assert rates == pytest.approx([3e-4, 1.65e-4])


@pytest.mark.parametrize(("name", "settings"), [(MEGATRON, megatron_settings()), ("bmtrain.Cosine", BMTRAIN)])
def test_a_failed_load_is_not_half_done(name, settings):
    peak = "max_lr" if name == MEGATRON else "start_lr"
    state = {**Run(name, settings, stock).scheduler.state_dict(), peak: 0.5}
    del state["num_steps" if name == MEGATRON else "num_iter"]
    for make, after in ((stock, 0.5), (adapter, 1e-3)):
        scheduler = Run(name, settings, make).scheduler
        with pytest.raises(KeyError):
            scheduler.load_state_dict(state)
        assert getattr(scheduler, peak) == after


@pytest.mark.parametrize(
    ("name", "settings"), [(HF_LINEAR, lengths(100, 1000)), ("deepspeed.WarmupLR", {"warmup_num_steps": 10})]
)
def test_a_load_writes_the_rate(name, settings):
    saved = Run(name, settings, stock).after(500)
    theirs, ours = Run(name, settings, stock), Run(name, settings)
    for run in (theirs, ours):
        run.scheduler.load_state_dict(saved.scheduler.state_dict())
    assert (rate(theirs), rate(ours)) == (0, pytest.approx(rate(saved), rel=1e-12))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("transformers.get_polynomial_decay_schedule_with_warmup", lengths(10, 10)),
        ("diffusers.get_polynomial_decay_schedule_with_warmup", lengths(10, 10)),
        ("bmtrain.Linear", {**BMTRAIN, "end_iter": 10}),
        ("bmtrain.Noam", {**BMTRAIN, "warmup_iter": 0}),
        ("colossalai.LinearWarmupLR", {"total_steps": 10, "warmup_steps": 10}),
        ("colossalai.PolynomialWarmupLR", {"total_steps": 10, "warmup_steps": 10}),
        (COLOSSAL_COSINE, {"total_steps": 10, "warmup_steps": 10}),
        ("cpm.WarmupStableDrop", {**BMTRAIN, "end_iter": 15}),
        ("cpm.WarmupStableExp", {"start_lr": 1e-3, "warmup_iter": 10}),
        (
            "neox.AnnealingLR",
            {"start_lr": 1e-3, "warmup_iter": 10, "total_iters": 10, "decay_style": "cosine", "last_iter": 0},
        ),
        ("epoch.LinearScheduler", {"warmup_epochs": 2, "epochs": 2, "lr": 1e-3, "min_lr": 0}),
    ],
)
def test_no_division_by_zero(name, settings):
    if stock(name) is not adapter(name):
        with pytest.raises(ZeroDivisionError):
            Run(name, settings, stock).take(30)
    rates = [rates[0] for rates in Run(name, settings).take(30)]
    assert all(0 <= value <= 1e-3 for value in rates)
    assert max(rates) > 0


def test_exponential_can_be_built_past_its_warm_up():
    settings = {**BMTRAIN, "num_iter": 30, "gamma": 0.9}
    with pytest.raises(AttributeError):
        Run("bmtrain.Exponential", settings, stock)
    expected = Run("bmtrain.Exponential", {**settings, "num_iter": 0}, stock).take(40)[30:]
    assert_same_rates(Run("bmtrain.Exponential", settings).take(10), expected)


@pytest.mark.parametrize("name", zoo.GO_NEGATIVE)
def test_the_last_level_is_held_past_the_end(name):
    case = zoo.draw(name, 1)
    rates = case.run().take(3 * case.length)
    assert_same_rates(rates[case.length :], [rates[case.length]] * 2 * case.length, case.peak)
    if stock(name) is not adapter(name):
        assert case.run(stock).take(3 * case.length)[-1][0] < 0


def test_the_cosine_does_not_overshoot():
    settings = {"total_steps": 12, "warmup_steps": 2}
    rates = [rate(Run(COLOSSAL_COSINE, settings, make, bases=[1.0]).after(2)) for make in (stock, adapter)]
    assert rates == [pytest.approx(1.0251, rel=1e-4), 1.0]


def test_a_checkpoint_that_overshot_goes_on_as_it_was_without_the_optimizer():
    settings = {"total_steps": 100, "warmup_steps": 10}
    saved = Run(COLOSSAL_COSINE, settings, stock).after(50)
    theirs, ours, again = (
        Run(COLOSSAL_COSINE, settings, stock),
        Run(COLOSSAL_COSINE, settings),
        Run(COLOSSAL_COSINE, settings),
    )
    for run in (theirs, ours):
        run.scheduler.load_state_dict(saved.scheduler.state_dict())
    expected, used = saved.take(120), ours.take(20)
    again.scheduler.load_state_dict(saved_and_loaded(ours.scheduler.state_dict()))
    assert theirs.take(2)[1][0] == pytest.approx(expected[1][0] / 6, rel=0.1)
    assert_same_rates(used + again.take(100), expected, 1e-3)


def test_diffusers_schedules_can_be_pickled():
    import pickle

    name = "diffusers.get_linear_schedule_with_warmup"
    with pytest.raises((AttributeError, pickle.PicklingError)):
        pickle.dumps(Run(name, lengths(2, 9), stock).scheduler)
    assert pickle.loads(pickle.dumps(Run(name, lengths(2, 9)).after(3).scheduler)).last_epoch == 3


def test_an_unknown_style_is_refused_when_the_scheduler_is_built():
    settings = megatron_settings(lr_decay_style="WSD", wsd_decay_steps=8)
    with pytest.raises(AssertionError):
        Run(MEGATRON, settings, stock).take(1001)
    with pytest.raises(AssertionError, match="lr_wsd_decay_style is None"):
        Run(MEGATRON, settings)


def test_cpm_warns_when_it_would_decay_twice():
    with pytest.warns(lrshim.LrshimWarning, match="decays twice"):
        Run("cpm.Cosine", {**BMTRAIN, "num_iter": 50}, bases=(6e-4, 6e-4))


def test_the_fsdp_driver_warns_once_that_it_does_not_clip():
    with pytest.warns(lrshim.LrshimWarning, match="ignores clip_grad") as warned:
        drivers.train(lrshim.epoch, fsdp=True, clip=0.05)
    assert len(warned) == 1


def test_the_epoch_scheduler_has_a_state():
    first, second = (drivers.driver_of(lrshim.epoch, drivers.model_and_data()[0]) for _ in range(2))
    first.step_and_lr_schedule(1.75, update_grad=False)
    second.load_state_dict(saved_and_loaded(first.state_dict()))
    assert [g["lr"] for g in second.optim.param_groups] == [g["lr"] for g in first.optim.param_groups] != [0, 0]


@pytest.mark.parametrize("make", [stock, adapter])
def test_new_arguments_change_the_schedule_with_a_warning(make):
    saved = Run(HF_COSINE, lengths(10, 100), make).after(50)
    theirs, ours = Run(HF_COSINE, lengths(10, 200), stock), Run(HF_COSINE, lengths(10, 200))
    theirs.scheduler.load_state_dict(saved.scheduler.state_dict())
    with pytest.warns(lrshim.LrshimWarning, match="constructor's settings apply"):
        ours.scheduler.load_state_dict(saved.scheduler.state_dict())
    assert_same_rates(ours.after(1).take(50), theirs.after(1).take(50))


def test_another_bmtrain_class_is_noticed():
    with pytest.warns(lrshim.LrshimWarning, match=r"saved by bmtrain\.Noam"):
        Run("bmtrain.Cosine", BMTRAIN).scheduler.load_state_dict(
            Run("bmtrain.Noam", BMTRAIN).after(20).scheduler.state_dict()
        )
