"""A different cluster, and a different plan."""

import itertools

import pytest

import lrshim
from support import zoo
from support.checkpoints import save_megatron
from support.commands import refusal
from support.runs import Run, exported, stock
from support.schedules import (
    BATCH,
    CLOCKS,
    HF_COSINE,
    HF_LINEAR,
    MEGATRON,
    assert_same_rates,
    lengths,
    megatron_settings,
    rates_of,
)

pytestmark = pytest.mark.filterwarnings("ignore::lrshim.LrshimWarning")


@pytest.mark.parametrize("to", ["transformers", "bmtrain", "megatron"])
def test_a_smaller_batch_keeps_the_rate_for_the_same_data(to):
    source = Run(HF_LINEAR, lengths(0, 8), stock).after(4)
    out = lrshim.convert(source.scheduler, to, batch_size=16, to_batch_size=4)
    assert out.base_lrs == [1e-3, 1e-3]
    assert_same_rates(exported(out, batch=4).take(17), Run(HF_LINEAR, lengths(0, 32), stock).take(33)[16:])


@pytest.mark.parametrize("batch", [3, 8, 20])
@pytest.mark.parametrize("step", [50, 400])
def test_another_batch_size_from_megatron(batch, step):
    source = Run(MEGATRON, megatron_settings(min_lr=1e-4), stock).after(step)
    state = lrshim.read(source.scheduler, batch_size=BATCH, to_batch_size=batch)
    source.batch, count = batch, (1000 - step) * BATCH // batch
    expected, carrier = source.take(count), Run(HF_LINEAR, lengths(1, 2))
    lrshim.resume(carrier.scheduler, state)
    assert_same_rates(carrier.take(count), expected)
    assert_same_rates(exported(lrshim.convert(state, "transformers")).take(count), expected)


@pytest.mark.parametrize(("batch", "to_batch"), [(8, 16), (8, 3), (7, 3), (6, 10), (12, 5), (10, 3)])
@pytest.mark.parametrize("processes", [1, 3])
@pytest.mark.parametrize("step", [3, 10, 11])
def test_stairs_keep_their_edges_at_another_batch_size(batch, to_batch, processes, step):
    stairs = ("torch.StepLR", {"step_size": 10, "gamma": 0.9}, stock)
    by_tick, count = Run(*stairs).take(400), 40 * batch // to_batch
    expected = [by_tick[processes * (step * batch + k * to_batch) // batch] for k in range(count)]
    source = Run(*stairs, ticks=processes).after(step).scheduler
    state = lrshim.read(source, processes=processes, batch_size=batch, to_batch_size=to_batch, until=step + count)
    assert_same_rates(rates_of(state, count), expected)
    for fresh in (False, True):
        out = lrshim.convert(state, "diffusers", fresh=fresh, to_processes=1)
        assert_same_rates(exported(out).take(count), expected)
        assert out.settings["step_rules"].count(":") <= count


@pytest.mark.parametrize("name", [name for name in zoo.ADAPTED if not name.startswith(("megatron.", "epoch."))])
def test_every_jump_keeps_its_place_at_another_batch_size(name):
    ticks = 3 if ".get_" in name else 1
    for seed, batch in itertools.product(range(3), (7, 10)):
        case = zoo.draw(name, seed, uniform=True)
        by_tick = zoo.stock_run(case).take(case.span)
        source, carrier = case.run(ticks=ticks).after(1).scheduler, Run(HF_LINEAR, lengths(1, 2))
        facts = {"processes": ticks, "to_processes": 1} if ticks > 1 else {}
        lrshim.resume(carrier.scheduler, source, batch_size=batch, to_batch_size=1, **facts)
        expected = by_tick[ticks::ticks]
        assert_same_rates(carrier.take(batch * len(expected))[::batch], expected, case.peak)


@pytest.mark.parametrize(("processes", "to_processes"), [(2, None), (2, 1), (2, 3), (1, 4)])
def test_another_number_of_processes(processes, to_processes):
    source = Run(HF_COSINE, lengths(20, 200), stock, ticks=processes).after(7)
    facts, ticks = {"processes": processes, "to_processes": to_processes}, to_processes or processes
    out, carrier = lrshim.convert(source.scheduler, "transformers", **facts), Run(HF_LINEAR, lengths(1, 2), ticks=ticks)
    lrshim.resume(carrier.scheduler, source.scheduler, **facts)
    expected = source.take(90)
    assert_same_rates(exported(out, ticks=ticks).take(90), expected)
    assert_same_rates(carrier.take(90), expected)


def ramped(start, increment, samples, batch_size, settings, updates):
    """The real scheduler under the real batch calculator: its rates, and the samples seen before each update."""
    from megatron.core.num_microbatches_calculator import RampupBatchsizeNumMicroBatchesCalculator as Calculator

    calculator, run, rates, seen = (
        Calculator(batch_size, 1, 1, False, 1, start, increment, samples),
        Run(MEGATRON, settings, stock),
        [],
        [],
    )
    for _ in range(updates):
        calculator.update(run.scheduler.num_steps, consistency_check=False)
        run.batch = calculator.get_current_global_batch_size()
        seen.append(run.scheduler.num_steps)
        rates += run.take(1)
    return rates, seen


RAMP = megatron_settings(lr_warmup_steps=100, lr_decay_steps=1600, wd_incr_steps=1600)


@pytest.mark.parametrize("step", [0, 7, 20, 60])
@pytest.mark.parametrize(
    ("ramp", "flags", "release"),
    [
        ((8, 8, 160), "--rampup-batch-size 8 8 160 --global-batch-size 16", "0.17"),
        ((4, 2, 500), "--rampup-batch-size 4 2 500 --global-batch-size 16", "0.15"),
        ((8, 8, 160), "--step-batch-size-schedule '0:8 1.6K:16' --seq-length 10", None),
    ],
)
def test_samples_follow_the_batch_ramp(step, ramp, flags, release, tmp_path):
    rates, seen = ramped(*ramp, 16, RAMP, 100)
    script = "--lr 1e-3 --lr-decay-style cosine --weight-decay 0.1 --train-samples 1600 --lr-warmup-samples 100"
    (tmp_path / "launch.sh").write_text(f"python pretrain_gpt.py {script} {flags}")
    run = Run(MEGATRON, RAMP, stock)
    run.scheduler.step(seen[step])
    saved = lrshim.read(run.scheduler.state_dict(), config=tmp_path / "launch.sh", from_version=release)
    states = [saved, lrshim.read(run.scheduler.state_dict(), batch_size=16, batch_ramp=ramp, settings={"init_lr": 0})]
    if step:  # the two counters then show that the ramp was followed
        states.append(lrshim.read(run.scheduler.state_dict(), config=tmp_path / "launch.sh", step=step))
    for state in states:
        assert state.step == step
        assert_same_rates(rates_of(state.at(0), 100, groups=2), rates)
    carrier = Run("bmtrain.Noam", {"start_lr": 1, "warmup_iter": 1, "end_iter": 2})
    lrshim.resume(carrier.scheduler, saved)
    assert_same_rates(carrier.take(100 - step), rates[step:])

    steady = Run(MEGATRON, RAMP, stock, batch=10)
    steady.scheduler.step(seen[step])
    assert_same_rates(
        exported(lrshim.convert(saved, "transformers", to_batch_size=10, groups=2)).take(80), steady.take(80)
    )
    if seen[step] < ramp[2]:
        assert flags.split()[0] in lrshim.convert(saved, "megatron").launch
        with pytest.raises(lrshim.InexactError, match="--to-batch-size"):
            lrshim.convert(saved, "transformers")


@pytest.mark.parametrize("name", zoo.ADAPTED)
@pytest.mark.parametrize(("decay", "rewarm"), [("linear", 0), ("cosine", 0), ("1-sqrt", 3), (None, 0)])
def test_a_new_plan_starts_at_the_current_rate_and_ends_on_the_floor(name, decay, rewarm):
    case = zoo.draw(name, 3)
    old = lrshim.read(case.run().after(case.warmup + 3).scheduler, **CLOCKS)
    new = lrshim.replan(old, end=50, decay=decay, floor=0.0, rewarm=rewarm)
    assert new.next_rates == pytest.approx(old.next_rates, rel=1e-12)
    assert (new.at(50).next_rates, new.at(90).next_rates) == ([0.0] * len(old.groups),) * 2
    falling = [new.lr(k) for k in range(new.step + rewarm, 51)]
    assert all(a >= b for a, b in itertools.pairwise(falling))
    assert falling[0] == pytest.approx(max(old.lr(k) for k in range(case.length)) if rewarm else old.lr(old.step))


@pytest.mark.parametrize("to", ["transformers", "megatron"])
@pytest.mark.parametrize("decay", ["linear", "cosine", "1-sqrt"])
def test_annealing_from_a_stable_checkpoint(to, decay):
    stable = Run("transformers.get_constant_schedule_with_warmup", {"num_warmup_steps": 10}, stock).after(400)
    plan = lrshim.replan(lrshim.read(stable.scheduler, batch_size=BATCH), end=500, decay=decay, floor=1e-4)
    wsd = {
        "num_warmup_steps": 0,
        "num_stable_steps": 400,
        "num_decay_steps": 100,
        "decay_type": decay,
        "min_lr_ratio": 0.1,
    }
    assert_same_rates(
        exported(lrshim.convert(plan, to)).take(100), Run("transformers.get_wsd_schedule", wsd, stock).take(500)[400:]
    )


def test_what_is_left_out_stays_as_it_was():
    settings = megatron_settings(min_lr=1e-4)
    plan = lrshim.replan(lrshim.read(Run(MEGATRON, settings, stock).after(50).scheduler, batch_size=BATCH), end=2000)
    longer = Run(MEGATRON, {**settings, "lr_decay_steps": 2000 * BATCH}, stock)
    assert_same_rates(rates_of(plan, 2100), longer.take(2150)[50:])


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--end", 5], "cannot start before"),
        (["--floor", 1], "above the learning rate"),
        (["--decay", "x"], "linear, cosine"),
        (["--peak", 1], "jump"),
        (["--floor", "nan"], "nan"),
    ],
)
def test_a_plan_that_cannot_be(flags, cause, tmp_path):
    assert cause in refusal("convert", save_megatron(tmp_path), "--to", "megatron", *flags)


@pytest.mark.parametrize("call", [lrshim.read, lambda state, **facts: lrshim.convert(state, "megatron", **facts)])
def test_facts_about_a_whole_state_must_be_its_own(call):
    run = Run(HF_LINEAR, lengths(10, 100)).after(20)
    state = lrshim.read(run.scheduler, batch_size=8)
    assert call(state, lr=1e-3, scheduler="transformers.linear", settings=lengths(10, 100), step=20) == call(state)
    others = {"lr": 5e-4, "settings": lengths(10, 200), "scheduler": "bmtrain.Cosine", "step": 3}
    for name, value in [*others.items(), ("settings", {"min_lr": 0.1}), ("batch_ramp", (2, 2, 100))]:
        with pytest.raises(lrshim.LrshimError, match="given"):
            call(state, **{name: value})
