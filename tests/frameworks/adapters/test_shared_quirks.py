"""Quirks and habits that the adapters share with their originals."""

import pytest
import torch

import lrshim
import lrshim.bmtrain
import lrshim.diffusers
import lrshim.epoch
import lrshim.llm_studio
import lrshim.pixart
import lrshim.transformers
from support import drivers, zoo
from support.runs import Run, adapter, optimizer_with, stock
from support.schedules import (
    BATCH,
    HF_COSINE,
    HF_LINEAR,
    MEGATRON,
    assert_same_rates,
    lengths,
    megatron_settings,
    quietly,
)

BMTRAIN = {"start_lr": 1e-3, "warmup_iter": 10, "end_iter": 100}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((f"bmtrain.{name}", {**BMTRAIN, "end_iter": -1}) for name in ("NoDecay", "Noam", "Linear", "Cosine")),
        *((f"bmtrain.{name}", {**BMTRAIN, "end_iter": 5}) for name in ("Linear", "Cosine")),
        ("bmtrain.Cosine", {**BMTRAIN, "num_iter": 40}),
        *(
            (name, lengths(*pair))
            for name in (HF_LINEAR, HF_COSINE)
            for pair in ((50, 20), (20, 20), (2.5, 30.5), (-5, 30))
        ),
        ("transformers.get_wsd_schedule", {"num_warmup_steps": 30, "num_decay_steps": 30, "num_training_steps": 40}),
        ("transformers.get_cosine_with_hard_restarts_schedule_with_warmup", lengths(0, 49, num_cycles=49)),
        ("transformers.get_cosine_with_hard_restarts_schedule_with_warmup", lengths(3, 113, num_cycles=2.2)),
        ("deepspeed.WarmupDecayLR", {"total_num_steps": 5, "warmup_num_steps": 20}),
        ("deepspeed.WarmupCosineLR", {"total_num_steps": 5, "warmup_num_steps": 20}),
        ("deepspeed.WarmupLR", {"warmup_num_steps": 10, "warmup_type": "unheard of", "last_batch_iteration": 4}),
        ("colossalai.MultiStepWarmupLR", {"total_steps": 20, "milestones": [0, 5]}),
    ],
)
def test_quirks_that_running_jobs_follow(name, settings):
    assert_same_rates(quietly(Run, name, settings).take(200), Run(name, settings, stock).take(200))


def test_deepspeed_runs_one_update_behind():
    settings = {"warmup_max_lr": 1.0, "warmup_num_steps": 10, "warmup_type": "linear"}
    assert [rates[0] for rates in Run("deepspeed.WarmupLR", settings).take(4)] == pytest.approx([0, 0, 0.1, 0.2])


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        (MEGATRON, megatron_settings(min_lr=1.0)),
        (MEGATRON, megatron_settings(init_lr=1.0)),
        (MEGATRON, megatron_settings(lr_warmup_steps=9000)),
        (MEGATRON, megatron_settings(lr_decay_style="WSD")),
        (MEGATRON, megatron_settings(end_wd=0.2)),
        (MEGATRON, megatron_settings(override_opt_param_scheduler=True)),
        ("bmtrain.Cosine", {**BMTRAIN, "num_iter": -1}),
        ("transformers.get_polynomial_decay_schedule_with_warmup", lengths(1, 9, lr_end=1.0)),
        ("transformers.get_cosine_with_min_lr_schedule_with_warmup", lengths(1, 9)),
        ("transformers.get_wsd_schedule", {"num_warmup_steps": 1, "num_decay_steps": 2}),
        (HF_LINEAR, lengths(1, 9, last_epoch=3)),
        ("deepspeed.WarmupLR", {"warmup_num_steps": 0}),
        ("deepspeed.WarmupLR", {"warmup_max_lr": [1, 2, 3]}),
        ("colossalai.FlatAnnealingLR", {"total_steps": 9, "pct_start": 2}),
        ("colossalai.PolynomialLR", {"total_steps": 9, "end_lr": -1}),
        ("colossalai.MultiStepWarmupLR", {"total_steps": 9, "milestones": []}),
    ],
)
def test_the_same_except_clause_catches_what_the_original_refuses(name, settings):
    with pytest.raises((AssertionError, KeyError, ValueError)) as theirs:
        Run(name, settings, stock)
    with pytest.raises(theirs.type):
        Run(name, settings)


@pytest.mark.parametrize("flags", [(True, False), (False, True), (False, False)])
@pytest.mark.parametrize(
    "keys",
    [
        ("max_lr", "lr_warmup_steps", "lr_decay_steps", "lr_decay_style", "num_steps"),
        ("max_lr", "warmup_steps", "decay_steps", "decay_style", "num_steps"),
        ("start_lr", "warmup_iter", "end_iter", "decay_style", "num_iters"),
    ],
)
def test_megatrons_policy_flags_and_older_keys(flags, keys):
    state = {"min_lr": 0.0, **dict(zip(keys, (2e-3, 80, 4000, "linear", 400), strict=True))}
    settings = megatron_settings(use_checkpoint_opt_param_scheduler=flags[0], override_opt_param_scheduler=flags[1])
    theirs, ours = Run(MEGATRON, settings, stock), Run(MEGATRON, settings)
    if not any(flags):
        with pytest.raises(AssertionError, match="do not match"):
            ours.scheduler.load_state_dict(state)
        return
    for run in (theirs, ours):
        quietly(run.scheduler.load_state_dict, state)
    assert_same_rates(ours.take(1200), theirs.take(1200))


def test_a_bmtrain_subclass_with_its_own_hooks():
    def subclass(make):
        class Stepped(make("bmtrain.WarmupLRScheduler")):
            def get_lr_warmup(self, num_iter):
                return self.start_lr / 2

            def get_lr_decay(self, num_iter):
                return self.start_lr / (1 + num_iter // 7)

        class Floored(make("bmtrain.Cosine")):
            def get_lr_decay(self, num_iter):
                return max(super().get_lr_decay(num_iter + 3), super().get_lr_warmup(1))

        return Stepped, Floored

    for theirs, ours in zip(subclass(stock), subclass(adapter), strict=True):
        first, second = (Run("bmtrain.", BMTRAIN, lambda _, kind=ours: kind) for _ in range(2))
        second.scheduler.load_state_dict(first.after(20).scheduler.state_dict())
        assert_same_rates(second.take(150), Run("bmtrain.", BMTRAIN, lambda _, kind=theirs: kind).take(170)[20:])


def test_a_subclass_may_skip_the_base_constructor():
    class Bare(lrshim.bmtrain.WarmupLRScheduler):
        def __init__(self, optimizer):
            self.optimizer, self.num_iter, self.warmup_iter = optimizer, 0, 0

        def get_lr_decay(self, num_iter):
            return 1 / num_iter

    run = Run("bmtrain.", {}, lambda name: Bare).after(4)
    assert (run.values(), run.scheduler.current_lr) == ([0.25, 0.25], 0.25)


@pytest.mark.parametrize(
    ("name", "hook"),
    [
        ("cpm.Cosine", "get_lr_decay"),
        ("cpm.WarmupStableDrop", "get_lr_stable"),
        ("deepspeed.WarmupLR", "_get_gamma"),
        (MEGATRON, "get_lr"),
        ("bmtrain.Noam", "get_lr_decay"),
    ],
)
def test_a_hook_replaced_on_the_instance(name, hook):
    run = zoo.draw(name, 0, uniform=True).run()
    setattr(run.scheduler, hook, lambda *args: 0.125)
    assert any(rates[0] == 0.125 or "gamma" in hook for rates in run.take(30)[1:])
    assert run.values() != zoo.draw(name, 0, uniform=True).run().after(30).values() or name == "cpm.WarmupStableDrop"
    with pytest.raises(lrshim.LrshimError, match=hook):
        lrshim.read(run.scheduler, batch_size=BATCH)


@pytest.mark.parametrize("make", [stock, adapter])
def test_a_lambda_of_the_users_own_works_and_is_refused_by_name(make):
    def halved(step):
        return 0.5

    run = Run(HF_LINEAR, lengths(1, 9), make)
    run.scheduler.lr_lambdas = [halved, halved]
    assert run.after(2).values() == [5e-4, 5e-4]
    with pytest.raises(lrshim.LrshimError, match="halved"):
        lrshim.read(run.scheduler, scheduler=HF_LINEAR, settings=lengths(1, 9))


def test_a_stock_subclass_is_refused_by_name():
    class Mine(stock("bmtrain.Cosine")):
        pass

    with pytest.raises(lrshim.LrshimError, match="Mine"):
        lrshim.read(Run("bmtrain.", BMTRAIN, lambda name: Mine).scheduler)


@pytest.mark.parametrize(
    ("build", "named"),
    [
        (lambda lrs, optimizer: lrs.ReduceLROnPlateau(optimizer), "ReduceLROnPlateau"),
        (lambda lrs, optimizer: lrshim.transformers.get_scheduler("greedy", optimizer), "driven by a metric"),
    ],
)
def test_schedulers_with_no_fixed_curve_are_refused_by_name(build, named):
    scheduler = build(torch.optim.lr_scheduler, optimizer_with([0.1]))
    for source in (scheduler, scheduler.state_dict()):
        with pytest.raises(lrshim.LrshimError, match=named):
            lrshim.read(source)


def test_a_partials_keywords_can_be_changed():
    runs = [Run(HF_LINEAR, lengths(2, 10), make) for make in (stock, adapter)]
    for run in runs:
        run.scheduler.lr_lambdas[0].keywords["num_training_steps"] = 30
    assert_same_rates(runs[1].take(40), runs[0].take(40))


def test_accelerate_recognises_the_adapter_and_it_can_be_resumed_through_the_wrapper():
    from accelerate import Accelerator
    from accelerate.scheduler import AcceleratedScheduler

    run, source = Run(HF_LINEAR, lengths(2, 10)), Run("bmtrain.Noam", BMTRAIN, stock).after(20)
    assert isinstance(run.scheduler, torch.optim.lr_scheduler.LambdaLR)
    _, run.scheduler = Accelerator(cpu=True).prepare(run.optimizer, run.scheduler)
    assert isinstance(run.scheduler, AcceleratedScheduler)
    lrshim.resume(run.scheduler, source.scheduler)
    assert_same_rates(run.take(10), source.take(10))


_KWARGS = {
    "cosine_with_min_lr": {"min_lr": 1e-4},
    "cosine_warmup_with_min_lr": {"min_lr_rate": 0.1},
    "warmup_stable_decay": {"num_decay_steps": 7},
    "polynomial": {"power": 2.0},
    "constant_with_warmup": {"ignored": 1},
}


@pytest.mark.parametrize("package", ["transformers", "diffusers"])
def test_get_scheduler(package):
    kinds = stock(f"{package}.SchedulerType")
    assert zoo.signature(adapter(f"{package}.get_scheduler")) == zoo.signature(stock(f"{package}.get_scheduler"))
    for kind in (kind for kind in kinds if kind.value not in ("reduce_lr_on_plateau", "greedy")):
        extra = {"scheduler_specific_kwargs": _KWARGS.get(kind.value)}
        extra = extra if package == "transformers" else {"step_rules": "1:5,0.1", "num_cycles": 3, "power": 2.0}

        def run(make, name, extra=extra):
            build = make(f"{package}.get_scheduler")
            return Run(f"{package}.", {}, lambda _: lambda optimizer: build(name, optimizer, **lengths(3, 20), **extra))

        for name in (kind, kind.value):
            assert_same_rates(run(adapter, name).take(40), run(stock, name).take(40))
    for arguments in (("linear",), ("no such schedule",)):
        with pytest.raises(ValueError, match=arguments[0]):
            adapter(f"{package}.get_scheduler")(*arguments, optimizer_with([0.1]))


def test_every_factory_of_the_packages_is_there():
    import diffusers.optimization
    import transformers.optimization

    for ours, theirs in ((lrshim.transformers, transformers.optimization), (lrshim.diffusers, diffusers.optimization)):
        assert {name for name in vars(theirs) if name.startswith("get_")} - {"get_adafactor_schedule"} <= set(
            ours.__all__
        )
    plateau = lrshim.transformers.get_scheduler("reduce_lr_on_plateau", optimizer_with([0.1]))
    assert type(plateau) is torch.optim.lr_scheduler.ReduceLROnPlateau


def test_llm_studios_factory():
    schedulers = lrshim.llm_studio.Schedulers
    assert (schedulers.names(), schedulers.get("Unknown")) == (["Constant", "Cosine", "Linear"], None)
    for name in schedulers.names():
        built = schedulers.get(name)(optimizer=optimizer_with([0.1]), **lengths(2, 9, min_learning_rate_ratio=0.1))
        assert name.lower() in lrshim.read(built).scheduler


class Config(dict):
    __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__


@pytest.mark.parametrize(
    ("kind", "name", "settings"),
    [
        ("constant", "diffusers.get_constant_schedule_with_warmup", {"num_warmup_steps": 3}),
        ("cosine", "diffusers.get_cosine_schedule_with_warmup", lengths(3, 20)),
        ("cosine_decay_to_constant", "pixart.get_cosine_decay_to_constant_with_warmup", lengths(3, 20, final_lr=0.25)),
    ],
)
def test_pixarts_builder(kind, name, settings):
    config = Config(lr_schedule=kind, lr_schedule_args={"num_warmup_steps": 3}, num_epochs=4)
    run = Run(
        "pixart.", {}, lambda _: lambda optimizer: lrshim.pixart.build_lr_scheduler(config, optimizer, range(5), 4)
    )
    assert_same_rates(run.take(40), Run(name, settings, stock).take(40))
    with pytest.raises(RuntimeError, match="lr_schedule"):
        lrshim.pixart.build_lr_scheduler(Config(config, lr_schedule="other"), run.optimizer, range(5), 4)


@pytest.mark.parametrize("name", drivers.CONFIGURATIONS)
def test_the_step_drivers_train_as_the_originals_do(name):
    ours = quietly(drivers.train, lrshim.epoch, **drivers.CONFIGURATIONS[name])
    for quantity, values in zoo.recordings()["drivers"][name].items():
        assert ours[quantity] == pytest.approx(values, rel=1e-12), quantity
    assert float(lrshim.epoch.get_grad_norm_([torch.nn.Parameter(torch.ones(1))])) == 0
