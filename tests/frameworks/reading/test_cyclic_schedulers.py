"""The schedulers that rise and fall or combine others, from their saved state; and torch's own as a target."""

import textwrap

import colossalai.nn.lr_scheduler
import pytest
import torch
from deepspeed.runtime.lr_schedules import OneCycle
from torch.optim import lr_scheduler as ls

import lrshim
import lrshim.transformers
from support import zoo
from support.commands import lrshim_cli
from support.runs import Run, combined, exported, saved_and_loaded, stock
from support.schedules import BATCH, HF_LINEAR, assert_same_rates, lengths, rates_of

TOTAL = 100
DEEPSPEED = {"cycle_min_lr": 1e-4, "cycle_max_lr": [1e-3, 2e-3], "cycle_first_step_size": 20}
DECAYING = {
    **DEEPSPEED,
    "cycle_second_step_size": 31,
    "decay_step_size": 7,
    "decay_lr_rate": 0.3,
    "decay_mom_rate": 1e-3,
}
STAIRS = {**DEEPSPEED, "cycle_second_step_size": 33, "cycle_first_stair_count": 3, "cycle_second_stair_count": 7}
MAKERS = {
    "one cycle": lambda o: ls.OneCycleLR(o, [1e-3, 3e-3], TOTAL),
    "three phases": lambda o: ls.OneCycleLR(
        o, 1e-3, TOTAL, pct_start=0.255, three_phase=True, anneal_strategy="linear", div_factor=7
    ),
    "one cycle, learning rate alone": lambda o: ls.OneCycleLR(o, 1e-3, TOTAL, cycle_momentum=False, final_div_factor=3),
    "colossalai": lambda o: colossalai.nn.lr_scheduler.OneCycleLR(o, TOTAL),
    "triangular": lambda o: ls.CyclicLR(o, [1e-4, 2e-4], 1e-3, 3, 8),
    "triangular2": lambda o: ls.CyclicLR(o, 1e-4, 1e-3, 11, mode="triangular2", cycle_momentum=False),
    "exp_range": lambda o: ls.CyclicLR(o, 1e-4, 1e-3, 6, 9, mode="exp_range", gamma=0.98),
    "restarts": lambda o: ls.CosineAnnealingWarmRestarts(o, 7),
    "growing restarts": lambda o: ls.CosineAnnealingWarmRestarts(o, 6, 2, 1e-5),
    "chained": lambda o: ls.ChainedScheduler(
        [ls.LinearLR(o, 0.1, 1, 30), ls.ExponentialLR(o, 0.99), ls.StepLR(o, 17, 0.7)]
    ),
    "chained cosine": lambda o: ls.ChainedScheduler([ls.ConstantLR(o, 0.3, 25), ls.CosineAnnealingLR(o, TOTAL)]),
    "after a function": lambda o: ls.SequentialLR(
        o, [ls.LambdaLR(o, lambda k: k / 10), ls.CosineAnnealingLR(o, 90, 1e-5)], [10]
    ),
    "restarts after a warm-up": lambda o: ls.SequentialLR(
        o, [ls.LinearLR(o, 0.1, 1, 9), ls.CosineAnnealingWarmRestarts(o, 8)], [9]
    ),
    "deepspeed": lambda o: OneCycle(o, **DEEPSPEED),
    "deepspeed, decaying": lambda o: OneCycle(o, **DECAYING),
    "deepspeed, stairs": lambda o: OneCycle(o, **STAIRS),
}
SETTINGS = {"deepspeed": DEEPSPEED, "deepspeed, decaying": DECAYING, "deepspeed, stairs": STAIRS}


def adam(bases=(1e-3, 5e-4)):
    return torch.optim.AdamW([{"params": [torch.nn.Parameter(torch.ones(1))], "lr": base} for base in bases])


def take(optimizer, scheduler, count):
    """Each update's rates, and its beta1 in the same scale."""
    rows = []
    for _ in range(count):
        rows.append([value for g in optimizer.param_groups for value in (g["lr"], g["betas"][0] * 1e-3)])
        optimizer.step()
        scheduler.step()
    return rows


@pytest.mark.parametrize("done", [12, 61])
@pytest.mark.parametrize("name", MAKERS)
def test_from_its_saved_state_and_live(name, done, tmp_path):
    scheduler = MAKERS[name](optimizer := adam())
    take(optimizer, scheduler, done)
    torch.save({"optimizer": optimizer.state_dict(), "scheduler": scheduler.state_dict()}, tmp_path / "last.pt")
    facts = {"scheduler": "deepspeed.OneCycle", "settings": SETTINGS[name]} if name in SETTINGS else {}
    state, live = lrshim.read(tmp_path / "last.pt", **facts), lrshim.read(scheduler)
    rest = take(optimizer, scheduler, TOTAL - done)
    for source in (lrshim.State.from_json(state.to_json()), live):
        carrier = lrshim.transformers.get_constant_schedule(other := adam())
        lrshim.resume(carrier, source)
        assert_same_rates(take(other, carrier, len(rest)), rest)
    assert state.peak == pytest.approx(
        max(state.lr(k, g) for k in range(state.first_known, TOTAL) for g in (0, 1)), rel=0.02
    )

    if name not in SETTINGS:
        out = lrshim.convert(state, "torch", until=TOTAL)
        again = combined(out.scheduler, out.settings, other := adam(out.base_lrs))
        for group, update, old in zip(
            other.param_groups,
            out.param_groups,
            torch.load(tmp_path / "last.pt")["optimizer"]["param_groups"],
            strict=True,
        ):
            group.update(update, betas=old["betas"])
        again.load_state_dict(saved_and_loaded(out.state_dict))
        assert_same_rates(take(other, again, len(rest)), rest)


def test_a_moving_momentum_counts_for_exactness():
    for moves in (False, True):
        scheduler = ls.OneCycleLR(optimizer := adam(), 1e-3, TOTAL, cycle_momentum=moves)
        take(optimizer, scheduler, 50)
        out = lrshim.convert(scheduler, "megatron", tolerance=1, batch_size=BATCH)
        assert (out.exact, any("momentum" in note for note in out.notes)) == (not moves, moves)


def test_what_a_state_does_not_hold_is_asked_for_or_sampled():
    scheduler = ls.OneCycleLR(adam(), 1e-3, TOTAL)
    with pytest.raises(lrshim.MissingFactError, match="max_lr"):
        lrshim.read(scheduler.state_dict())
    assert lrshim.read(scheduler.state_dict(), lr=1e-3).lr(40) == lrshim.read(scheduler).lr(40)
    for make in (
        MAKERS["after a function"],
        lambda o: ls.CyclicLR(o, 1e-4, 1e-3, 5, scale_fn=lambda x: 1 / (1 + x), scale_mode="iterations"),
        lambda o: ls.ChainedScheduler([ls.LinearLR(o, 0.1, 1, 10), ls.CosineAnnealingLR(o, TOTAL, 1e-5)]),
    ):
        scheduler = make(optimizer := adam())
        take(optimizer, scheduler, 3)
        with pytest.raises(lrshim.LrshimError, match="until=N"):
            lrshim.read(scheduler.state_dict())
        state = lrshim.read(scheduler, until=TOTAL)
        assert_same_rates(rates_of(state, 97), [row[::2] for row in take(optimizer, scheduler, 97)])


def test_a_periodic_curve_is_as_small_with_any_number_of_cycles():
    name, sizes = "transformers.get_cosine_with_hard_restarts_schedule_with_warmup", set()
    for cycles in (1_000, 3_331):
        run = Run(name, lengths(10, 20_010, num_cycles=cycles), stock).after(15)
        state, out = lrshim.read(run.scheduler), lrshim.convert(run.scheduler, "diffusers")
        sizes.add(len(state.to_json()))
        rest = run.take(3000)
        assert_same_rates(rates_of(state, 3000), rest)
        assert_same_rates(exported(out).take(3000), rest)
    assert len(sizes) == 1


#: Each is made of shapes that torch has too, so a refusal is a fault.
ALWAYS_TO_TORCH = (
    *(f"bmtrain.{name}" for name in ("NoDecay", "Linear", "Cosine", "Exponential")),
    *(f"transformers.get_{name}" for name in ("constant_schedule", "constant_schedule_with_warmup")),
    HF_LINEAR,
)


@pytest.mark.parametrize("name", zoo.ADAPTED)
def test_to_torchs_own(name):
    for seed in range(4):
        case = zoo.draw(name, seed)
        run = case.run().after(case.length // 3 if seed % 2 else 1)
        facts = {"batch_size": BATCH, "steps_per_epoch": 4, "until": case.length}
        try:
            out = lrshim.convert(run.scheduler, "torch", **facts)
        except lrshim.InexactError:
            assert name not in ALWAYS_TO_TORCH, seed
            continue
        rest = run.take(case.length - run.done)
        target = exported(out)
        assert_same_rates(target.take(len(rest)), [row[: len(out.base_lrs)] for row in rest], case.peak)


def test_the_printed_code_builds_it(tmp_path):
    run = Run("transformers.get_cosine_schedule_with_warmup", lengths(10, TOTAL)).after(4)
    torch.save(run.scheduler.state_dict(), tmp_path / "state.pt")
    printed = lrshim_cli("convert", tmp_path / "state.pt", "--to", "torch", "-o", tmp_path / "new.pt").stdout
    target = Run(HF_LINEAR, lengths(0, 1), stock)
    names = {**vars(ls), "optimizer": target.optimizer, "torch": torch}
    exec(textwrap.dedent(printed.partition("own:\n")[2].partition("\n\n")[0]), names)
    target.scheduler = names["scheduler"]
    assert_same_rates(target.take(96), run.take(96))
