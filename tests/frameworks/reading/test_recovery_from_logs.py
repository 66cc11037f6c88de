"""Schedules recovered from logs that the real transformers wrote the rates of."""

import json
import random

import pytest

import lrshim
from support.runs import Run, stock
from support.schedules import lengths


def random_schedule(rng):
    total = rng.randint(200, 3000)
    warmup, peak = rng.choice([0, 5, total // 20, total // 10, total // 4]), rng.choice([1e-3, 2e-5, 3.7e-4])
    shapes = ["linear", "cosine", "1-sqrt"]
    wsd = {"num_decay_steps": rng.randint(total // 10, total // 2), "min_lr_ratio": rng.choice([0, 0.1])}
    name, settings = rng.choice(
        [
            ("get_linear_schedule_with_warmup", {}),
            ("get_cosine_schedule_with_warmup", {"num_cycles": rng.choice([0.5, 0.5, 0.4, 1])}),
            ("get_cosine_with_hard_restarts_schedule_with_warmup", {"num_cycles": rng.randint(1, 4)}),
            (
                "get_polynomial_decay_schedule_with_warmup",
                {"lr_end": rng.choice([1e-7, peak / 10]), "power": rng.choice([1, 2, 0.5])},
            ),
            ("get_cosine_with_min_lr_schedule_with_warmup", {"min_lr_rate": rng.choice([0.1, 0.01])}),
            ("get_wsd_schedule", {**wsd, "warmup_type": rng.choice(shapes), "decay_type": rng.choice(shapes)}),
            ("get_inverse_sqrt_schedule", None),
        ]
    )
    settings = {"num_warmup_steps": warmup} if settings is None else lengths(warmup, total, **settings)
    return total, [rates[0] for rates in Run(f"transformers.{name}", settings, stock, [peak]).take(total + 1)]


def write_log(path, rates, total, done, every, offset, skipped=()):
    def scheduler_at(step):
        return step - sum(skip <= step for skip in skipped)

    history = [
        {"step": s, "learning_rate": rates[max(0, scheduler_at(s) + offset)]} for s in range(every, done + 1, every)
    ]
    history += [{"step": every, "eval_loss": 1.0}, *history[-1:], {"step": done, "train_runtime": 3.0}, {}]
    version_mark = {"best_global_step": None} if offset else {}
    path.write_text(json.dumps({"global_step": done, "max_steps": total, "log_history": history, **version_mark}))
    return scheduler_at(done)


def outcome(seed, folder, with_skips=False):
    rng = random.Random(seed)
    total, rates = random_schedule(rng)
    every = rng.choice([1, 10, total // 50, total // 12])
    done = max(every, int(total * rng.uniform(0.05, 1)) // every * every)
    skipped = [1, 2, rng.randint(3, done + 3)] if with_skips else []
    step = write_log(folder / "trainer_state.json", rates, total, done, every, rng.choice([0, -1]), skipped)
    try:
        state = lrshim.read(folder)
    except lrshim.MissingFactError:
        return "asked"
    errors = (abs(state.lr(state.step + ahead) - rates[step + ahead]) for ahead in range(total - done))
    return "right" if max(errors, default=0) <= 1e-9 * max(rates) else f"wrong at seed {seed}"


@pytest.mark.parametrize(("first", "with_skips", "least_right"), [(0, False, 20), (40, False, 20), (80, True, 5)])
def test_never_a_confident_wrong_answer(first, with_skips, least_right, tmp_path):
    outcomes = [outcome(seed, tmp_path, with_skips) for seed in range(first, first + (15 if with_skips else 40))]
    assert set(outcomes) <= {"right", "asked"}
    assert outcomes.count("right") >= least_right


def test_equally_plain_fits_that_disagree_are_listed(tmp_path):
    name = "transformers.get_cosine_with_hard_restarts_schedule_with_warmup"
    rates = [rates[0] for rates in Run(name, lengths(20, 420, num_cycles=2), stock).take(421)]
    write_log(tmp_path / "trainer_state.json", rates, 420, 150, 10, 0)
    with pytest.raises(lrshim.MissingFactError, match=r"cosine_with_restarts .*transformers\.cosine \("):
        lrshim.read(tmp_path)
    assert lrshim.read(tmp_path, scheduler="transformers.cosine_with_restarts").lr(300) == pytest.approx(rates[300])


def test_a_level_log_is_read_once_the_scheduler_is_named(tmp_path):
    rates = [
        rates[0]
        for rates in Run("transformers.get_constant_schedule_with_warmup", {"num_warmup_steps": 35}, stock).take(200)
    ]
    write_log(tmp_path / "trainer_state.json", rates, 400, 150, 10, -1)
    assert lrshim.read(tmp_path, scheduler="transformers.constant_with_warmup").settings["num_warmup_steps"] == 35
    with pytest.raises(lrshim.MissingFactError):
        lrshim.read(tmp_path, scheduler="transformers.wsd")
