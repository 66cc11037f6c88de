"""Swapping an import works for the whole line, and for what people build on it."""

import importlib
import sys
import types
from types import SimpleNamespace

import pytest
from torch.optim.lr_scheduler import LambdaLR

import lrshim
import lrshim.megatron
import lrshim.transformers
from support import zoo
from support.runs import PACKAGES, Run, adapter, optimizer_with, saved_and_loaded, stock
from support.schedules import MEGATRON, assert_same_rates, megatron_settings, rates_of

RECURSIVE = [*zoo.OVERSHOOT, *(f"colossalai.{name}LR" for name in ("CosineAnnealing", "MultiStep", "MultiStepWarmup"))]
FACTORIES = [name for name in zoo.ADAPTED if isinstance(zoo.draw(name, 0).run().scheduler, LambdaLR)]


def own_names(module):
    """Not what it imports for its own use."""
    for name, value in vars(module).items():
        is_own = name.isupper() or getattr(value, "__module__", "").startswith(module.__name__)
        if is_own and not name.startswith("_") and not isinstance(value, (types.ModuleType, bool)):
            yield name


@pytest.mark.parametrize("package", sorted(PACKAGES.keys() - {"torch"}))
def test_every_public_name_is_offered(package):
    ours, theirs = importlib.import_module(f"lrshim.{package}"), importlib.import_module(PACKAGES[package])
    names = set(own_names(theirs))
    assert names
    assert {name for name in names if not hasattr(ours, name)} == set()


def test_the_table_of_factories_has_the_drop_ins():
    table, kinds = lrshim.transformers.TYPE_TO_SCHEDULER_FUNCTION, lrshim.transformers.SchedulerType
    assert table.keys() == stock("transformers.TYPE_TO_SCHEDULER_FUNCTION").keys()
    assert table[kinds.COSINE] is lrshim.transformers.get_cosine_schedule_with_warmup


@pytest.mark.parametrize(
    ("name", "argument"),
    [
        ("get_canonical_lr_for_logging", [{"lr": 1}, {"lr": 2, "default_config": True}]),
        ("get_canonical_lr_for_logging", []),
        ("param_group_override_to_tuple", {"min_lr": 1, "max_lr": 2}),
        ("param_group_override_to_tuple", None),
        ("combine_param_group_overrides", [{"max_lr": 1}, None, {"max_lr": 1, "wd_mult": 0}]),
    ],
)
def test_megatrons_helpers(name, argument):
    assert adapter(f"megatron.{name}")(argument) == stock(f"megatron.{name}")(argument)


@pytest.mark.parametrize("make", [stock, adapter])
def test_overrides_that_conflict(make):
    with pytest.raises(ValueError, match="Conflicting overrides for max_lr"):
        make("megatron.combine_param_group_overrides")([{"max_lr": 1}, {"max_lr": 2}])


def test_lr_mult_is_applied_under_a_release_that_applies_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "megatron.core.package_info", SimpleNamespace(MAJOR=0, MINOR=15))
    run = Run(MEGATRON, megatron_settings(), groups=[{"lr_mult": 1.0}, {"lr_mult": 0.1}]).after(50)
    state, expected = lrshim.read(saved_and_loaded(run.scheduler.state_dict()), batch_size=8), []
    monkeypatch.undo()
    for rate, _ in Run(MEGATRON, megatron_settings(), stock).take(300)[50:]:
        expected.append([rate, rate * 0.1])
    assert_same_rates(run.take(250), expected)
    assert_same_rates(rates_of(state, 250), expected)


def test_otherwise_an_lr_mult_is_ignored_aloud():
    groups = [{}, {"lr_mult": 0.1}]
    with pytest.warns(lrshim.LrshimWarning, match="lr_mult"):
        run = Run(MEGATRON, megatron_settings(), groups=groups)
    assert_same_rates(run.take(200), Run(MEGATRON, megatron_settings(), stock, groups=groups).take(200))


@pytest.mark.parametrize("name", RECURSIVE)
def test_a_change_to_a_groups_rate_is_followed_and_saved(name):
    for seed in range(4):
        case = zoo.draw(name, seed)
        for at in range(1, case.length + 2, 2):
            runs = [zoo.stock_run(case).after(at), case.run().after(at)]
            if name in zoo.OVERSHOOT and not runs[0].scheduler.finished:
                continue  # the original's hand-over is still to come, with its overshoot
            for run in runs:
                run.optimizer.param_groups[1]["lr"] *= 0.5
            again = case.run()
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr("warnings.warn", lambda *args, **named: None)
                again.scheduler.load_state_dict(saved_and_loaded(runs[1].scheduler.state_dict()))
            expected = runs[0].take(case.length)
            assert_same_rates(runs[1].take(case.length), expected, case.peak)
            if again.scheduler._continues_from_group_lrs():
                assert_same_rates(again.take(case.length), expected, case.peak)


@pytest.mark.parametrize("own", [{"lr_decay_style": "halves"}, {"wd_incr_style": "halves"}])
def test_a_megatron_subclass_with_a_style_of_its_own(own):
    def subclass(make):
        class Halving(make(MEGATRON)):
            def get_lr(self, group):
                if self.lr_decay_style == "halves" and self.lr_warmup_steps < self.num_steps <= self.lr_decay_steps:
                    return self.max_lr / 2 ** (self.num_steps // 2000)
                return super().get_lr(group)

            def get_wd(self, group=None):
                return 0.05 if self.wd_incr_style == "halves" else super().get_wd(group)

        return lambda name: Halving

    settings = megatron_settings(min_lr=1e-5, **own)
    first, second = (Run(MEGATRON, settings, subclass(adapter)) for _ in range(2))
    used = first.take(400)
    second.scheduler.load_state_dict(saved_and_loaded(first.scheduler.state_dict()))
    assert_same_rates(used + second.take(700), Run(MEGATRON, settings, subclass(stock)).take(1100))


def test_a_style_that_the_subclass_does_not_supply_either():
    class Mine(adapter(MEGATRON)):
        pass

    with pytest.raises(lrshim.LrshimError, match="Mine has a style of its own"):
        Run(MEGATRON, megatron_settings(lr_decay_style="mine"), lambda name: Mine).take(200)


@pytest.mark.parametrize("name", FACTORIES)
def test_a_factorys_function_in_another_lambda_lr(name):
    case = zoo.draw(name, 2)
    function, runs = case.run().scheduler.lr_lambdas[0], [case.run(), case.run()]
    for run in runs:
        run.optimizer = optimizer_with(case.bases)
        run.scheduler = LambdaLR(run.optimizer, function)
    runs[1].scheduler.load_state_dict(saved_and_loaded(runs[0].after(4).scheduler.state_dict()))
    expected = zoo.stock_run(case).take(case.span)
    assert_same_rates(rates_of(lrshim.read(runs[0].scheduler), case.span - 4), expected[4:], case.peak)
    assert_same_rates(runs[1].after(1).take(case.span - 5), expected[5:], case.peak)
