"""A job is requeued many times and wraps its scheduler, and its rates stay those of the unbroken run."""

import copy
import os
import pickle
import random

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.optim import lr_scheduler as lrs

import lrshim
from support import zoo
from support.commands import finding_codes
from support.runs import Run, adapter, is_packaged, saved_and_loaded, stock
from support.schedules import CLOCKS, HF_COSINE, HF_LINEAR, MEGATRON, assert_same_rates, lengths, quietly

#: For a longer search: LRSHIM_SEQUENCES=200
SEEDS = int(os.environ.get("LRSHIM_SEQUENCES", "6"))
TORCH_STYLE = [name for name in zoo.ADAPTED if isinstance(zoo.draw(name, 0).run().scheduler, lrs.LRScheduler)]
STATEFUL = [name for name in zoo.ADAPTED if not name.startswith("epoch.")]
START = 7


def source():
    return Run(HF_COSINE, lengths(3, 90), stock).after(START)


OLD = lrshim.read(source().scheduler, **CLOCKS)
UNBROKEN = source().take(200)


def fresh(name):
    return zoo.draw(name, 2, uniform=True).run()


def resumed(run, origin=OLD, **facts):
    run.done = quietly(lrshim.resume, run.scheduler, origin, **facts).step
    return run


def load(run, saved, optimizer_first=True):
    parts = [(run.optimizer, saved["optimizer"]), (run.scheduler, saved["scheduler"])]
    for part, state in parts if optimizer_first else parts[::-1]:
        part.load_state_dict(copy.deepcopy(state))
    run.done = saved["done"]
    return run


def save(run):
    states = {"optimizer": run.optimizer.state_dict(), "scheduler": run.scheduler.state_dict()}
    return saved_and_loaded({**states, "done": run.done})


WRAPPERS = {
    "sequence": lambda optimizer, inner: lrs.SequentialLR(optimizer, [inner, lrs.ExponentialLR(optimizer, 1)], [999]),
    "chain": lambda optimizer, inner: lrs.ChainedScheduler([inner, lrs.ExponentialLR(optimizer, 1)]),
}


@pytest.mark.parametrize("name", zoo.ADAPTED)
def test_random_sequences_of_steps_saves_and_requeues(name):
    for seed in range(SEEDS):
        rng, case = random.Random(f"{name} {seed}"), zoo.draw(name, seed, uniform=True)
        carries, wrap = rng.random() < 0.7, rng.choice([None, *WRAPPERS] if name in TORCH_STYLE else [None])
        expected, first = (UNBROKEN, START) if carries else (zoo.stock_run(case).take(case.span), 0)

        def launch(saved, case=case, carries=carries, wrap=wrap, rng=rng):
            """What a script does on each start, in one of the orders that scripts have."""
            run = case.run()
            inner, when = run.scheduler, rng.choice(["first", "wrapped", "loaded", *(["never"] if saved else [])])
            for stage in ("first", "wrapped", "loaded"):
                if stage == "wrapped" and wrap:
                    run.scheduler = WRAPPERS[wrap](run.optimizer, inner)
                if stage == "loaded" and saved:
                    load(run, saved, optimizer_first=rng.random() < 0.5)
                if carries and stage == when:
                    run.done = quietly(lrshim.resume, inner, OLD).step
            return run

        run, saved = quietly(launch, None), None
        for _ in range(14):
            action = rng.choice(["step", "step", "save", "requeue", "reload", "pickle"])
            if action == "save":
                saved = save(run)
            elif action == "requeue":
                run = quietly(launch, saved)
            elif action == "reload" and saved:
                quietly(load, run, saved)
            elif action == "pickle":
                run.optimizer, run.scheduler = pickle.loads(pickle.dumps((run.optimizer, run.scheduler)))
            at = run.done - first
            if wanted := expected[at : at + rng.randint(1, 4)]:
                used = quietly(run.take, len(wanted))
                assert used == [pytest.approx(rates, abs=1e-15) for rates in wanted], (seed, action, wrap, carries)


@pytest.mark.parametrize("name", STATEFUL)
def test_resume_keeps_the_position_at_another_batch_size(name):
    saved = save(resumed(fresh(name)).after(9))
    run = resumed(load(fresh(name), saved), to_batch_size=16)
    run.batch = 16
    assert run.done == START + 9
    assert_same_rates(run.take(20), UNBROKEN[9:49:2])


def test_going_back_to_another_curve_is_told():
    run = resumed(fresh(HF_LINEAR)).after(9)
    with pytest.warns(lrshim.LrshimWarning, match="to step 16, and goes back to the source's step 7"):
        lrshim.resume(run.scheduler, lrshim.replan(OLD, end=50))


@pytest.mark.parametrize("name", TORCH_STYLE)
@pytest.mark.parametrize("wrapped_first", [False, True])
def test_a_later_stage_starts_where_its_curve_stands(name, wrapped_first):
    def launch():
        run = fresh(name)
        inner = run.scheduler if wrapped_first else resumed(run).scheduler
        run.scheduler = lrs.SequentialLR(run.optimizer, [lrs.ConstantLR(run.optimizer, 0.5, 9), inner], [4])
        if wrapped_first:
            quietly(lrshim.resume, inner, OLD)
        return run

    for stop in (2, 6):
        run = launch()
        used, again = run.take(stop), fresh(name)
        again.scheduler = lrs.SequentialLR(again.optimizer, [lrs.ConstantLR(again.optimizer), again.scheduler], [4])
        used += load(again, save(run)).take(20 - stop)
        assert used[:4] == [[group["initial_lr"] / 2 for group in run.optimizer.param_groups]] * 4
        assert_same_rates(used[4:], UNBROKEN[:16])
    with pytest.raises(lrshim.LrshimError, match="member of this scheduler carries"):
        lrshim.read(run.scheduler.state_dict())


@pytest.mark.parametrize("name", [name for name in TORCH_STYLE if is_packaged(name) and name not in zoo.OVERSHOOT])
@pytest.mark.parametrize("optimizer_first", [False, True])
def test_an_adapter_in_a_chain(name, optimizer_first):
    case = zoo.draw(name, 2)

    def launch(make):
        run = case.run(make)
        run.scheduler = lrs.ChainedScheduler([run.scheduler, lrs.ExponentialLR(run.optimizer, 0.9)])
        return run

    for saver in (stock, adapter):
        run = load(launch(adapter), save(launch(saver).after(5)), optimizer_first)
        assert_same_rates(run.take(7), launch(stock).take(12)[5:], case.peak)


def distributed(action, run, folder, order):
    quietly(action, {name: getattr(run, name) for name in order}, checkpoint_id=folder, no_dist=True)


@pytest.mark.parametrize("name", STATEFUL)
def test_resume_stays_in_a_script_that_loads_a_distributed_checkpoint(name, tmp_path):
    first = resumed(fresh(name)).after(9)
    distributed(dcp.save, first, tmp_path, ["scheduler"])
    before, after = resumed(fresh(name)), fresh(name)
    for run in (before, after):
        distributed(dcp.load, run, tmp_path, ["scheduler"])
        run.optimizer.load_state_dict(first.optimizer.state_dict())
    for run in (before, resumed(after)):
        assert_same_rates(run.take(20), UNBROKEN[9:29])
    assert finding_codes(tmp_path, "--batch-size", 8) == ["carry-lost"]
    assert finding_codes(tmp_path, "--batch-size", 8, "--ignore", "carry-lost") == []


@pytest.mark.parametrize("name", ["bmtrain.Noam", MEGATRON, "deepspeed.WarmupDecayLR"])
def test_a_distributed_load_before_the_optimizers(name, tmp_path):
    first, second = resumed(fresh(name)).after(9), fresh(name)
    distributed(dcp.save, first, tmp_path, ["scheduler"])
    distributed(dcp.load, second, tmp_path, ["scheduler"])
    with pytest.raises(lrshim.LrshimError, match=r"call lrshim\.resume before the load"):
        resumed(second)
    with pytest.warns(lrshim.LrshimWarning, match="leaves a carried curve out"):
        second.optimizer.load_state_dict(first.optimizer.state_dict())
    assert_same_rates(resumed(second, tmp_path).take(20), UNBROKEN[9:29])


def test_a_plain_distributed_checkpoint_does_not_keep_a_new_source_from_starting(tmp_path):
    plain, run = Run(HF_LINEAR, lengths(2, 40)).after(20), Run(HF_LINEAR, lengths(2, 40))
    distributed(dcp.save, plain, tmp_path, ["scheduler"])
    distributed(dcp.load, run, tmp_path, ["scheduler"])
    assert_same_rates(resumed(run).take(20), UNBROKEN[:20])


def test_check_sees_that_a_stock_scheduler_has_driven_the_run(tmp_path):
    run = load(Run(HF_LINEAR, lengths(2, 40), stock), save(resumed(fresh(HF_LINEAR)))).after(3)
    torch.save(run.scheduler.state_dict(), tmp_path / "scheduler.pt")
    assert "carry-lost" in finding_codes(tmp_path / "scheduler.pt")
