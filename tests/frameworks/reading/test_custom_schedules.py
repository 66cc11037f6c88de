"""A scheduler of the user's own, or a table of rates, goes on exactly."""

import json
import math
import random

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler

import lrshim
from support.commands import as_json, refusal
from support.runs import Run, exported, optimizer_with, saved_and_loaded
from support.schedules import BATCH, HF_LINEAR, MEGATRON, assert_same_rates, lengths, megatron_settings, rates_of


def used(make, count, bases=(1e-3, 1e-4)):
    """The scheduler after some updates, and a function that gives the rates of the next ones."""
    optimizer = optimizer_with(bases)
    scheduler = make(optimizer)

    def take(updates):
        rates = []
        for _ in range(updates):
            rates.append([group["lr"] for group in optimizer.param_groups])
            optimizer.step()
            scheduler.step()
        return rates

    take(count)
    return scheduler, take


def known_shape(rng, total):
    warmup, floor = rng.choice([0, 1, 7, total // 10]), rng.choice([0, 0.1, 0.037])
    start = rng.choice([warmup, warmup, total * 3 // 4])
    fall = rng.choice([lambda x: 1 - x, lambda x: (1 + math.cos(math.pi * x)) / 2, lambda x: 1 - math.sqrt(x)])

    def decaying(k):
        return k / warmup if k < warmup else floor + (1 - floor) * fall(max(0, k - start) / (total - start))

    others = [
        lambda k: min(k / 20, math.sqrt(20 / max(k, 1))),
        lambda k: min(1, k / 9),
        lambda k: k / 10 if k < 10 else ((total - k) / (total - 10)) ** 2.5,
        lambda k: 0.999**k,
        lambda k: 0.1 ** ((k >= total // 2) + (k >= total * 3 // 4)),
    ]
    return rng.choice([decaying] * 6 + others)


def any_function(rng, total):
    a, b, c = (rng.uniform(0.5, 30) for _ in range(3))
    return rng.choice(
        [
            lambda k: 1 / (1 + a * k / total) + 0.1 * math.sin(k / b) ** 2,
            lambda k: math.tanh((k + 1) / c) * math.exp(-((k / total) ** 2) * a),
            lambda k: (k * 2654435761 % 1009) / 1009,
        ]
    )


@pytest.mark.parametrize("seed", range(60))
def test_a_random_function_is_carried_through_a_save_and_a_load(seed):
    rng = random.Random(seed)
    total, is_known = rng.choice([200, 1000, 3001]), seed % 3 > 0
    function, done = (known_shape if is_known else any_function)(rng, total), rng.randrange(total // 3)
    by_steps = type("Mine", (lr_scheduler.LambdaLR,), {})  # stepped, where a stock LambdaLR is asked
    kind = by_steps if seed % 2 else lr_scheduler.LambdaLR
    scheduler, take = used(lambda optimizer: kind(optimizer, function), done)
    before = scheduler.state_dict()
    state, carrier = lrshim.read(scheduler, until=total), Run(HF_LINEAR, lengths(1, 2))
    lrshim.resume(carrier.scheduler, scheduler, until=total)
    assert scheduler.state_dict() == before
    rest = take(total - done)
    assert_same_rates(carrier.take(5), rest[:5], state.peak)
    again = Run(HF_LINEAR, lengths(1, 2))
    again.scheduler.load_state_dict(saved_and_loaded(carrier.scheduler.state_dict()))
    assert_same_rates(again.take(len(rest) - 5), rest[5:], state.peak)
    assert json.loads(state.to_json())["version"] == (1 if is_known else 2)
    if is_known:
        outs = []
        for to in ("megatron", "transformers", "torch"):
            try:
                outs.append(lrshim.convert(state, to, batch_size=BATCH))
            except lrshim.InexactError:
                continue
        assert outs
        for out in outs:
            assert_same_rates(exported(out).take(len(rest)), rest, state.peak)


def test_a_million_updates_are_stored_once_and_end():
    scheduler, _ = used(lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda k: 1 / math.log(k + 3)), 2)
    state = lrshim.read(scheduler, until=10**6)
    text = state.to_json()
    assert len(text) < 12e6 and lrshim.State.from_json(text) == state
    assert state.lr(999_999, 1) == pytest.approx(1e-4 / math.log(10**6 + 2), rel=1e-13)
    with pytest.raises(lrshim.LrshimError, match="past the end of the table"):
        state.lr(10**6 + 1)


def test_a_carrier_says_when_its_table_ends():
    scheduler, _ = used(lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda k: 1 / math.log(k + 3)), 2)
    carrier = Run(MEGATRON, megatron_settings())
    lrshim.resume(carrier.scheduler, scheduler, until=50, batch_size=BATCH)
    carrier.take(48)
    with pytest.raises(lrshim.LrshimError, match="past the end of the table"):
        carrier.take(2)
    assert lrshim.replan(lrshim.read(scheduler, until=50), end=80).lr(79) > 0


def counting():
    calls = []
    return lambda k: calls.append(k) or 1 / len(calls)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda k: random.random()), "chance"),
        (lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda k: 1 + (np.random.rand() > 2)), "chance"),
        (lambda optimizer: lr_scheduler.MultiplicativeLR(optimizer, lambda k: torch.rand(()).item()), "chance"),
        (lambda optimizer: lr_scheduler.LambdaLR(optimizer, counting()), "how often"),
        (lr_scheduler.ReduceLROnPlateau, "metric"),
    ],
)
def test_no_fixed_curve(make, cause):
    scheduler = make(optimizer_with([1e-3]))
    before = random.getstate(), torch.get_rng_state().tolist()
    with pytest.raises(lrshim.LrshimError, match=cause):
        lrshim.read(scheduler, until=100)
    assert (random.getstate(), torch.get_rng_state().tolist()) == before


def test_a_class_of_the_users_own_with_weight_decay_and_momentum():
    class Mine:
        def __init__(self, optimizer):
            self.optimizer, self.count = optimizer, 0

        def step(self):
            self.count += 1
            for group in self.optimizer.param_groups:
                group.update(lr=group["lr"] * 0.9, weight_decay=self.count / 100, momentum=1 - 1 / (self.count + 1))

    scheduler, _ = used(Mine, 3)
    with pytest.raises(lrshim.LrshimError, match="until=N"):
        lrshim.read(scheduler)
    carrier = Run(HF_LINEAR, lengths(1, 2))
    lrshim.resume(carrier.scheduler, scheduler, until=30, step=3)
    for _ in range(27):
        for key in ("lr", "weight_decay", "momentum"):
            assert carrier.values(key) == pytest.approx([g[key] for g in scheduler.optimizer.param_groups], abs=1e-15)
        carrier.step()
        scheduler.step()


def test_one_that_is_stepped_once_an_epoch():
    optimizer = torch.optim.AdamW([torch.nn.Parameter(torch.ones(1))], lr=1e-3)
    optimizer.param_groups[0]["params"][0].grad = torch.ones(1)
    scheduler, rates = lr_scheduler.LambdaLR(optimizer, lambda epoch: 1 / math.log(epoch + 3)), []
    for update in range(200):
        if update == 34:
            with pytest.raises(lrshim.MissingFactError, match="steps-per-epoch"):
                lrshim.read(scheduler, until=200)
            state = lrshim.read(scheduler, until=200, steps_per_epoch=10)
        rates.append([optimizer.param_groups[0]["lr"]])
        optimizer.step()
        scheduler.step() if update % 10 == 9 else None
    assert_same_rates(rates_of(state, 166), rates[34:])


@pytest.mark.parametrize(
    ("header", "row", "encoding"),
    [
        ("update,rate\n", "{},{!r}\n".format, "utf-8"),
        ("Rates of run 7\r\n\r\nStep;Learning Rate\r\n", lambda k, v: f"{k};{v!r}\r\n".replace(".", ","), "utf-16"),
        ("lr\tstep\n", "{1!r}\t{0}\n\n".format, "utf-8-sig"),
    ],
)
def test_a_csv_table(header, row, encoding, tmp_path):
    rates = Run("transformers.get_cosine_schedule_with_warmup", lengths(10, 100)).take(100)
    path = tmp_path / "rates.csv"
    path.write_bytes((header + "".join(row(k, both[0]) for k, both in enumerate(rates))).encode(encoding))
    assert "--step" in refusal("inspect", path)
    out = as_json("convert", path, "--step", 4, "--to", "transformers")
    assert (out["exact"], out["launch"]["warmup_steps"], out["launch"]["max_steps"]) == (True, 10, 100)


def test_a_csv_table_that_is_rounded_or_has_gaps(tmp_path):
    rates, path = (
        Run("transformers.get_cosine_schedule_with_warmup", lengths(10, 100)).take(100),
        tmp_path / "rates.csv",
    )
    lines = ["update,rate", *(f"{k},{both[0]:.4g}" for k, both in enumerate(rates))]
    path.write_text("\n".join(lines) + "\n")
    assert as_json("convert", path, "--step", 4, "--to", "hf", status=1)["max_error"] < 1e-3
    assert as_json("convert", path, "--step", 4, "--to", "hf", "--carry", "-o", tmp_path / "state.pt")["exact"]
    assert rates_of(lrshim.read(tmp_path / "state.pt"), 96) == [[float(line.split(",")[1])] for line in lines[5:]]
    assert "past the end" in refusal("inspect", path, "--step", 4, "--until", 101)
    path.write_text("\n".join(lines[:20] + lines[21:]) + "\n")
    assert "no row for step 19" in refusal("inspect", path, "--step", 4)
