"""Any schedule continues under any adapter."""

import pickle

import pytest
import torch.distributed.checkpoint as dcp

import lrshim
import lrshim.bmtrain
from support import zoo
from support.checkpoints import watch
from support.runs import Run, is_packaged, saved_and_loaded, stock
from support.schedules import (
    BATCH,
    CLOCKS,
    HF_COSINE,
    HF_LINEAR,
    MEGATRON,
    STEPS_PER_EPOCH,
    assert_same_rates,
    in_groups,
    lengths,
    megatron_settings,
    quietly,
    rates_of,
)

FAMILIES = [
    "bmtrain.Noam",
    MEGATRON,
    "megatron.AnnealingLR",
    "colossalai.AnnealingLR",
    HF_LINEAR,
    "diffusers.get_cosine_schedule_with_warmup",
    "llm_studio.get_linear_schedule_with_warmup",
    "pixart.get_cosine_decay_to_constant_with_warmup",
    "cpm.WarmupStableDrop",
    "epoch.LinearScheduler",
    "neox.AnnealingLR",
    "deepspeed.WarmupDecayLR",
    "deepspeed.WarmupCosineLR",
    "colossalai.LinearWarmupLR",
    "colossalai.FlatAnnealingWarmupLR",
]


def carrier(name):
    return zoo.draw(name, 0, uniform=True).run()


def carrying(name, source, **facts):
    run = carrier(name)
    state = quietly(lrshim.resume, run.scheduler, source, **facts)
    run.done = state.step
    return run


@pytest.mark.parametrize("source", [*zoo.ADAPTED, *zoo.TORCH])
def test_every_scheduler_under_every_family_and_through_a_save(source):
    case = zoo.draw(source, 2)
    stops = sorted(
        {0, 1, case.warmup - 1, case.warmup, case.warmup + 1, case.length - 1, case.length, case.length + 3} - {-1}
    )
    original, expected = zoo.stock_run(case), zoo.stock_run(case).take(case.span)
    for step in (stop for stop in stops if stop < case.span - 1):
        original.take(step - original.done)
        facts = {"step": step} if source.startswith("epoch.") else {}
        state = lrshim.read(
            original.scheduler if is_packaged(source) else case.run().after(step).scheduler, **CLOCKS, **facts
        )
        for family in FAMILIES:
            first, second = carrying(family, state), carrier(family)
            used = first.take(1)
            second.scheduler.load_state_dict(saved_and_loaded(first.scheduler.state_dict()))
            second.done = first.done
            assert_same_rates(used + second.take(case.span - step - 1), expected[step:], case.peak)


@pytest.mark.parametrize("label", [*zoo.ADAPTED, *zoo.TORCH, *zoo.RECORDED_ONLY])
def test_a_stock_state_and_its_facts(label):
    for seed in range(zoo.RECORDED_SEEDS):
        case, seen = zoo.original(label, seed)
        half, settings = case.length // 2, {**case.settings, **seen.get("facts", {})}
        groups = [{"lr": rate, **options} for rate, options in zip(seen["rates"][half], case.groups, strict=True)]
        source = {"scheduler": seen["state"], "optimizer": {"param_groups": groups}} if "state" in seen else None
        facts = {"lr": case.bases} if label.startswith("deepspeed.") and "warmup_max_lr" not in settings else {}
        facts |= {"lr": case.bases[0]} if settings.keys() & {"min_lr_rate", "lr_end", "num_cycles"} else {}
        state = lrshim.read(source, scheduler=case.name, settings=settings, step=half, **CLOCKS, **facts)
        expected = [rates if source else rates[:1] for rates in seen["rates"][half:]]
        assert_same_rates(rates_of(state, case.span - half), expected, case.peak)


@pytest.mark.parametrize("label", ["megatron.BigScienceAnnealingLR", "megatron.DeepSpeedOptimizerParamScheduler"])
def test_token_forks_from_before_their_warm_up_ends(label):
    for seed in range(zoo.RECORDED_SEEDS):
        case, seen = zoo.original(label, seed)
        state = lrshim.read(seen["first_state"], settings=seen["facts"], batch_size=BATCH)
        assert_same_rates(rates_of(state, case.span, groups=2), seen["rates"])


@pytest.mark.parametrize("step", [0, 2, 3, 4, 9, 13, 20])
def test_sequential_lr(step):
    from torch.optim import lr_scheduler as lrs

    def build(optimizer):
        stages = [
            lrs.LinearLR(optimizer, 0.1, 1, 3),
            lrs.CosineAnnealingLR(optimizer, 10, 1e-5),
            lrs.StepLR(optimizer, 2, 0.5),
        ]
        return lrs.SequentialLR(optimizer, stages, [3, 13])

    run = Run("torch.SequentialLR", {}, lambda name: build, bases=(1e-3, 5e-4)).after(step)
    states = [lrshim.read(run.scheduler), lrshim.read(saved_and_loaded(run.scheduler.state_dict()))]
    expected = run.take(20)
    for state in states:
        assert_same_rates(rates_of(state, 20), expected, 1e-3)


@pytest.mark.parametrize("step", [2, 5, 9])
def test_an_adapter_as_one_stage_of_a_sequential_lr(step):
    from torch.optim import lr_scheduler as lrs

    def build(make):
        def sequence(optimizer):
            stages = [
                lrs.ExponentialLR(optimizer, 0.9),
                make(HF_LINEAR)(optimizer, 1, 8),
                lrs.ExponentialLR(optimizer, 0.5),
            ]
            return lrs.SequentialLR(optimizer, stages, [4, 8])

        return Run("torch.SequentialLR", {}, lambda name: sequence)

    from support.runs import adapter

    first, second = build(adapter).after(step), build(adapter)
    second.optimizer.load_state_dict(first.optimizer.state_dict())
    second.scheduler.load_state_dict(first.scheduler.state_dict())
    assert_same_rates(second.take(8), build(stock).after(step).take(8))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_carrier_can_be_pickled_and_has_one_more_key(family):
    source = Run(HF_COSINE, lengths(3, 20), stock).after(8)
    run = carrying(family, source.scheduler, **CLOCKS)
    assert run.scheduler.state_dict().keys() - carrier(family).scheduler.state_dict().keys() == {"lrshim"}
    run.optimizer, run.scheduler = pickle.loads(pickle.dumps((run.optimizer, run.scheduler)))
    assert_same_rates(run.take(10), source.take(10))


def test_load_state_dict_carries_another_format():
    source = Run("bmtrain.Noam", {"start_lr": 0.01, "warmup_iter": 4, "end_iter": 20}).after(6)
    target = carrier(HF_LINEAR)
    target.scheduler.load_state_dict(source.scheduler.state_dict())
    assert_same_rates(target.take(20), source.take(20))


def test_updates_are_never_loaded_as_samples():
    source = carrier("colossalai.AnnealingLR").after(6)
    with pytest.raises(lrshim.MissingFactError, match="--batch-size"):
        carrier(MEGATRON).scheduler.load_state_dict(source.scheduler.state_dict())


def test_samples_carry_to_samples_without_a_batch_size():
    source, target = Run(MEGATRON, megatron_settings(), stock).after(300), carrier("megatron.AnnealingLR")
    lrshim.resume(target.scheduler, source.scheduler.state_dict())
    source.batch = target.batch = 13
    assert_same_rates(target.take(50), source.take(50))
    assert_same_rates(rates_of(lrshim.read(target.scheduler, batch_size=13), 50), source.take(50))


def test_a_setting_cannot_change_until_the_curve_is_released():
    run = carrying("bmtrain.Noam", Run(HF_COSINE, lengths(3, 20), stock).after(8).scheduler)
    with pytest.raises(lrshim.LrshimError, match=r"lrshim\.release"):
        run.scheduler.start_lr = 0.5
    lrshim.release(run.scheduler)
    assert "lrshim" not in run.scheduler.state_dict()
    assert_same_rates(run.take(5), zoo.draw("bmtrain.Noam", 0).run(stock).after(8).take(5))


def test_a_stock_lambda_lr_in_between_is_noticed():
    settings = {"start_lr": 0.01, "warmup_iter": 4, "end_iter": 20}
    source = Run("bmtrain.Noam", settings, stock).after(6)
    between = Run(HF_LINEAR, lengths(2, 30), stock)
    between.scheduler.load_state_dict(carrying(HF_LINEAR, source.scheduler).scheduler.state_dict())
    last = carrier(HF_LINEAR)
    with pytest.warns(lrshim.LrshimWarning, match="stock scheduler may have driven"):
        last.scheduler.load_state_dict(between.after(3).scheduler.state_dict())
    assert_same_rates(last.take(5), source.after(3).take(5))


@pytest.mark.parametrize("family", ["bmtrain.Noam", MEGATRON, "deepspeed.WarmupDecayLR", HF_LINEAR])
def test_a_distributed_load_cannot_drop_the_curve_in_silence(family, tmp_path):
    source = Run(HF_COSINE, lengths(3, 20), stock).after(8)
    first, second = carrying(family, source.scheduler, batch_size=BATCH).after(2), carrier(family)
    quietly(dcp.save, {"scheduler": first.scheduler}, checkpoint_id=tmp_path, no_dist=True)
    second.optimizer.load_state_dict(first.optimizer.state_dict())
    with pytest.warns(lrshim.LrshimWarning, match=r"lrshim\.resume"):
        dcp.load({"scheduler": second.scheduler}, checkpoint_id=tmp_path, no_dist=True)
    lrshim.resume(second.scheduler, tmp_path)
    assert_same_rates(second.take(10), source.after(2).take(10))


@pytest.mark.parametrize("name", [name for name in (*zoo.ADAPTED, *zoo.TORCH) if not name.startswith("epoch.")])
def test_a_distributed_checkpoint_of_any_original_is_a_source(name, tmp_path):
    case = zoo.draw(name, 2, uniform=True)
    run = zoo.stock_run(case).after(case.length // 2)
    quietly(dcp.save, {"scheduler": dict(run.scheduler.state_dict())}, checkpoint_id=tmp_path, no_dist=True)
    state = lrshim.read(tmp_path, scheduler=name, settings=case.settings, lr=case.bases, **CLOCKS)
    assert_same_rates(rates_of(state, case.length // 2), run.take(case.length // 2), case.peak)


def test_loading_a_plain_state_says_that_it_drops_the_curve():
    run = carrying(HF_LINEAR, Run(HF_COSINE, lengths(3, 20), stock).after(8).scheduler)
    with pytest.warns(lrshim.LrshimWarning, match="drops the curve"):
        run.scheduler.load_state_dict(carrier(HF_LINEAR).after(4).scheduler.state_dict())
    assert_same_rates(run.take(5), carrier(HF_LINEAR).after(4).take(5))


def test_a_subclass_that_would_drop_the_curve_is_refused():
    class OwnStep(lrshim.bmtrain.Cosine):
        def step(self, num_iter=None):
            self.num_iter = num_iter

    run = Run("bmtrain.Cosine", {"start_lr": 1.0, "warmup_iter": 2, "end_iter": 9}, lambda name: OwnStep)
    with pytest.raises(lrshim.LrshimError, match="OwnStep replaces"):
        lrshim.resume(run.scheduler, carrier(HF_LINEAR).after(3).scheduler)
    assert (run.scheduler.num_iter, run.values()) == (0, [1e-3, 1e-3])


def test_a_stock_scheduler_cannot_carry():
    with pytest.raises(lrshim.LrshimError, match="not an lrshim scheduler"):
        lrshim.resume(Run(HF_LINEAR, lengths(1, 9), stock).scheduler, carrier(HF_LINEAR).scheduler)


def test_groups_are_matched_not_zipped():
    source = Run(HF_COSINE, lengths(3, 20), stock, bases=(1e-3, 1e-4)).after(8)
    target = Run(HF_LINEAR, lengths(1, 9), bases=(1.0, 1.0, 1.0))
    with pytest.raises(lrshim.MissingFactError, match="--groups"):
        lrshim.resume(target.scheduler, source.scheduler)
    lrshim.resume(target.scheduler, source.scheduler, groups=[1, 0, 0])
    assert_same_rates(target.take(5), [[b, a, a] for a, b in source.take(5)])


@pytest.mark.parametrize(
    ("name", "settings"),
    [(HF_COSINE, lengths(3, 20)), ("cpm.Cosine", {"start_lr": 1e-3, "warmup_iter": 3, "end_iter": 20})],
)
def test_only_equal_base_rates_load_into_another_number_of_groups(name, settings):
    target = Run(name, settings, bases=(1.0, 1.0, 1.0))
    with pytest.raises(lrshim.MissingFactError, match="2 groups with different learning rates, and the optimizer 3"):
        target.scheduler.load_state_dict(Run(name, settings, stock, (1e-3, 1e-4)).after(8).scheduler.state_dict())
    source = Run(name, settings, stock).after(8)
    target.scheduler.load_state_dict(source.scheduler.state_dict())
    assert_same_rates(target.take(10), in_groups(source.take(10), 3))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_moving_weight_decay_is_carried_and_spares_exempt_groups(family):
    settings = megatron_settings(start_wd=0.01, wd_incr_style="cosine")
    source = Run(MEGATRON, settings, stock, groups=[{"wd_mult": 1.0}, {"wd_mult": 0.0}]).after(300)
    run = carrier(family)
    run.optimizer.param_groups[0].update(weight_decay=0.3)
    run.optimizer.param_groups[1].update(weight_decay=0.0, **({"wd_mult": 0.0} if family == MEGATRON else {}))
    run.done = lrshim.resume(run.scheduler, source.scheduler.state_dict(), **CLOCKS).step
    assert_same_rates(run.take(30, "weight_decay"), source.take(30, "weight_decay"))


def test_a_source_without_weight_decay_leaves_the_targets_alone():
    into_megatron = Run(MEGATRON, megatron_settings(start_wd=0.07, end_wd=0.07))
    lrshim.resume(into_megatron.scheduler, carrier(HF_LINEAR).after(3).scheduler, batch_size=BATCH)
    assert into_megatron.take(2, "weight_decay") == [[0.07, 0.07]] * 2
    into_lambda = Run(HF_LINEAR, lengths(1, 9), groups=[{"weight_decay": 0.3}, {"weight_decay": 0.0}])
    lrshim.resume(into_lambda.scheduler, Run(MEGATRON, megatron_settings(), stock).scheduler, batch_size=BATCH)
    assert into_lambda.take(2, "weight_decay") == [[0.3, 0.0]] * 2


@pytest.mark.parametrize("lead", [0, 1])
@pytest.mark.parametrize("fsdp", [False, True])
def test_a_driver_carries_whichever_epoch_the_loop_passes(lead, fsdp):
    import lrshim.epoch
    from support import drivers

    source = Run(HF_COSINE, lengths(3, 20), stock).after(8)
    model, data = drivers.model_and_data()
    driver, used = drivers.driver_of(lrshim.epoch, model, fsdp), []
    quietly(lrshim.resume, driver, source.scheduler, steps_per_epoch=STEPS_PER_EPOCH)
    watch(driver.optim, used)
    for batch in range(16, 36):
        driver.loss_scale_and_backward(model(data).square().mean())
        driver.step_and_lr_schedule((batch + lead) / 2 / STEPS_PER_EPOCH, update_grad=batch % 2 == 1)
        driver.zero_grad()
    assert_same_rates(used, source.take(10))
