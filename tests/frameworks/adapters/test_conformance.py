"""One suite over every adapter, with its original as the oracle."""

import copy
import pickle
from types import SimpleNamespace

import pytest
import torch
import torch.distributed.checkpoint as dcp

import lrshim
from support import zoo
from support.runs import adapter, is_packaged, saved_and_loaded, stock
from support.schedules import CLOCKS, MEGATRON, assert_same_rates, rates_of

pytestmark = pytest.mark.filterwarnings("error::lrshim.LrshimWarning")

EVERY = pytest.mark.parametrize("name", zoo.ADAPTED)
WITH_STATE = pytest.mark.parametrize("name", [name for name in zoo.ADAPTED if not name.startswith("epoch.")])
PACKAGED = pytest.mark.parametrize("name", [name for name in zoo.ADAPTED if is_packaged(name)])
CLASSES = [name for name in zoo.ADAPTED if name.partition(".")[2][0].isupper()]


@EVERY
def test_signature(name):
    label = name + "+0.21" if name == MEGATRON else name
    expected = zoo.recordings()[label]["signature"] if label in zoo.recordings() else zoo.signature(stock(name))
    assert zoo.signature(adapter(name)) == expected


@pytest.mark.parametrize("label", [*zoo.ADAPTED, MEGATRON + "+0.21"])
def test_rates_and_weight_decay_to_twice_the_length(label):
    for seed in zoo.seeds(label):
        case, seen = zoo.original(label, seed)
        ours = zoo.observe(case, case.run())
        assert_same_rates(ours["rates"], seen["rates"])
        if seen["weight_decays"]:
            assert_same_rates(ours["weight_decays"], seen["weight_decays"])


@pytest.mark.parametrize("label", [*(n for n in zoo.ADAPTED if not n.startswith("epoch.")), MEGATRON + "+0.21"])
def test_state_has_the_original_keys_and_settings(label):
    for seed in range(4):
        case, seen = zoo.original(label, seed)
        ours = zoo.observe(case, case.run())["state"]
        assert zoo.key_tree(ours) == zoo.key_tree(seen["state"])
        for key in ours.keys() - {"_last_lr", "after_scheduler_dict", "step_lr_rescale_schedule"}:
            assert ours[key] == seen["state"][key], key


@WITH_STATE
@pytest.mark.parametrize("times", [1, 2])
def test_loads_the_original_state_and_leaves_it_unchanged(name, times):
    for seed in range(6):
        case, seen = zoo.original(name, seed)
        run, state, half = case.run(), copy.deepcopy(seen["state"]), case.length // 2
        for _ in range(times):
            run.scheduler.load_state_dict(state)
        assert state == seen["state"]
        assert_same_rates(run.take(case.span - half), seen["rates"][half:], case.peak)


@EVERY
def test_an_ordinary_resume_with_the_optimizer_loaded_first_does_not_warn(name):
    for seed in range(6):
        case, seen = zoo.original(name, seed)
        half = case.length // 2
        before, after = case.run().after(half), case.run()
        after.optimizer.load_state_dict(before.optimizer.state_dict())
        after.scheduler.load_state_dict(saved_and_loaded(before.scheduler.state_dict()))
        after.done = half
        assert_same_rates(after.take(case.span - half), seen["rates"][half:], case.peak)


@PACKAGED
def test_the_original_loads_our_state(name):
    for seed in range(6):
        case, seen = zoo.original(name, seed)
        half = case.length // 2
        ours, theirs = case.run().after(half), zoo.stock_run(case)
        theirs.optimizer.load_state_dict(ours.optimizer.state_dict())
        theirs.scheduler.load_state_dict(saved_and_loaded(ours.scheduler.state_dict()))
        assert_same_rates(theirs.take(case.span - half), seen["rates"][half:], case.peak)


@EVERY
def test_a_state_that_we_saved_needs_no_facts(name):
    for seed in range(6):
        case, seen = zoo.original(name, seed)
        half = case.length // 2
        state = lrshim.read(saved_and_loaded(case.run().after(half).scheduler.state_dict()), **CLOCKS)
        assert (state.scheduler, state.step) == (name, half)
        assert_same_rates(
            rates_of(state, case.span - half, groups=len(seen["rates"][0])), seen["rates"][half:], case.peak
        )


@EVERY
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_pickling_and_copying(name, duplicate):
    case, seen = zoo.original(name, 1)
    run = case.run().after(5)
    run.optimizer, run.scheduler = duplicate((run.optimizer, run.scheduler))
    assert_same_rates(run.take(case.span - 5), seen["rates"][5:], case.peak)


@EVERY
def test_a_tensor_rate_is_filled_in_place(name):
    case, seen = zoo.original(name, 2)
    tensors = [torch.tensor(base, dtype=torch.float64) for base in case.bases]
    case.bases = list(tensors)
    run = case.run()
    assert_same_rates(run.take(5), seen["rates"][:5], max(max(seen["rates"])))
    run.scheduler.load_state_dict(saved_and_loaded(run.scheduler.state_dict()))
    assert_same_rates(run.take(case.span - 5), seen["rates"][5:], max(max(seen["rates"])))
    assert all(group["lr"] is tensor for group, tensor in zip(run.optimizer.param_groups, tensors, strict=True))


@EVERY
def test_follows_groups_that_the_optimizer_replaced(name):
    case, seen = zoo.original(name, 3)
    run = case.run().after(3)
    run.optimizer.load_state_dict(run.optimizer.state_dict())
    assert_same_rates(run.take(case.span - 3), seen["rates"][3:], case.peak)


def _halve_the_peak(scheduler):
    for attribute in ("max_lr", "start_lr", "lr", "delta_lrs", "org_lrs", "base_lrs"):
        if hasattr(scheduler, attribute):
            value = getattr(scheduler, attribute)
            setattr(scheduler, attribute, [item / 2 for item in value] if isinstance(value, list) else value / 2)
            return


@EVERY
def test_assigning_to_an_attribute_takes_effect(name):
    case = zoo.draw(name, 4, uniform=True)
    changed, unchanged = case.run().after(2), case.run().after(3)
    _halve_the_peak(changed.scheduler)
    changed.step()
    rates = changed.take(case.length - 3)
    assert rates != unchanged.take(case.length - 3)
    works_from_last_rate = name.startswith("colossalai.") and (
        "Annealing" in name or "Multi" in name or "Warmup" in name
    )
    if is_packaged(name) and not works_from_last_rate:
        theirs = case.run(stock).after(2)
        _halve_the_peak(theirs.scheduler)
        assert_same_rates(rates, theirs.after(1).take(case.length - 3))


@pytest.mark.parametrize("name", [name for name in CLASSES if not name.startswith("epoch.")])
def test_a_subclass_can_replace_get_lr_and_is_not_mistaken_for_its_base(name):
    class Halved(adapter(name)):
        def get_lr(self, *args):
            rate = super().get_lr(*args)
            return [item / 2 for item in rate] if isinstance(rate, list) else rate / 2

    case, seen = zoo.original(name, 5)
    run = case.run(lambda name: Halved)
    assert_same_rates(run.take(case.span), [[rate / 2 for rate in rates] for rates in seen["rates"]])
    for source in (run.scheduler, saved_and_loaded(run.scheduler.state_dict())):
        with pytest.raises(lrshim.LrshimError, match="Halved"):
            lrshim.read(source, **CLOCKS)


@pytest.mark.parametrize(
    "name", [n for n in CLASSES if not issubclass(adapter(n), torch.optim.lr_scheduler.LRScheduler)]
)
def test_any_object_with_param_groups_will_do(name):
    case, seen = zoo.original(name, 0)
    run = case.run()
    run.optimizer = run.scheduler.optimizer = SimpleNamespace(
        param_groups=[dict(g) for g in run.optimizer.param_groups]
    )
    assert_same_rates(run.take(case.span), seen["rates"])


@WITH_STATE
@pytest.mark.filterwarnings("ignore::UserWarning:torch")
def test_distributed_checkpoint_of_the_original_loads(name, tmp_path):
    case, seen = zoo.original(name, 1)
    run, half = case.run(), case.length // 2
    dcp.save({"scheduler": seen["state"]}, checkpoint_id=tmp_path, no_dist=True)
    dcp.load({"scheduler": run.scheduler}, checkpoint_id=tmp_path, no_dist=True)
    assert_same_rates(run.take(case.span - half), seen["rates"][half:], case.peak)


@EVERY
@pytest.mark.parametrize("damage", ["drop", float("nan"), -5])
def test_a_failed_load_changes_nothing(name, damage):
    case, seen = zoo.original(name, 0)
    run, state = case.run().after(2), dict(case.run().after(7).scheduler.state_dict())
    counters = ("num_iter", "num_iters", "num_steps", "last_epoch", "last_batch_iteration", "epoch")
    counter = next(key for key in counters if key in state)
    state.pop(counter) if damage == "drop" else state.update({counter: damage})
    before = copy.deepcopy(run.scheduler.state_dict())
    with pytest.raises(KeyError if damage == "drop" else ValueError) as refusal:
        run.scheduler.load_state_dict(state)
    assert isinstance(refusal.value, lrshim.LrshimError)
    assert run.scheduler.state_dict() == before
    assert_same_rates(run.take(case.span - 2), seen["rates"][2:], case.peak)


@PACKAGED
def test_public_attributes(name):
    case = zoo.draw(name, 0)
    ours, theirs = case.run().after(3).scheduler, case.run(stock).after(3).scheduler
    for attribute, value in vars(theirs).items():
        if isinstance(value, (int, float, str)) and not attribute.startswith("_"):
            assert getattr(ours, attribute) == pytest.approx(value), attribute
    assert {a for a in dir(theirs) if not a.startswith("_")} <= set(dir(ours))
