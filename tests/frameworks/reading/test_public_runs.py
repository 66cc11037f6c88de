"""Rates that public runs logged; tests/data/public-runs.json credits each."""

import json

import pytest
import torch

import lrshim
from support.commands import as_json, finding_codes
from support.runs import MEGATRON, Run, exported, megatron_settings, public_runs, stock

RUNS = public_runs()
TRAINER = [name for name, run in RUNS.items() if run["framework"] == "transformers"]


def described(run):
    settings = dict(run["params"])
    lr = settings.pop("learning_rate", None) or settings.pop("lr", None)
    scheduler = MEGATRON if run["framework"] == "megatron" else f"{run['framework']}.{run['schedule']}"
    return lrshim.read(None, scheduler=scheduler, settings=settings, lr=lr, step=0, batch_size=1)


@pytest.mark.parametrize("name", RUNS)
def test_the_logged_rates_are_reproduced(name):
    run = RUNS[name]
    state = described(run)
    ticks = next((run[key] for key in run if key.startswith("scheduler_s")), None) or [
        p[-2] + run["log_offset"] for p in run["points"]
    ]
    for tick, point in zip(ticks, run["points"], strict=True):
        if "significant_digits" in run:
            assert float(f"{state.lr(tick):.3e}") == point[-1]
        else:
            assert abs(state.lr(tick) - point[-1]) <= 1e-12 * state.peak


@pytest.mark.parametrize("fraction", [1, 2 / 3])
@pytest.mark.parametrize("name", TRAINER)
def test_the_schedule_is_recovered_from_the_log_alone(name, fraction, tmp_path):
    run = RUNS[name]
    points = run["points"][: round(len(run["points"]) * fraction)]
    total = run["params"]["num_training_steps"]
    history = [{"step": step, "learning_rate": rate} for step, rate in points]
    path = tmp_path / "trainer_state.json"
    path.write_text(json.dumps({"global_step": points[-1][0], "max_steps": total, "log_history": history}))
    if points[-1][1] == max(rate for _, rate in points):
        with pytest.raises(lrshim.MissingFactError, match=r"no decay yet.*transformers\.cosine"):
            lrshim.read(path)
        return
    state, truth = lrshim.read(path), described(run)
    assert (state.scheduler, state.step) == (
        truth.scheduler,
        run.get("scheduler_steps", [p[0] for p in points])[len(points) - 1],
    )
    assert any("recovered" in note for note in state.notes)
    assert max(abs(state.lr(k) - truth.lr(k)) for k in range(total + 1)) <= 1e-12 * truth.peak


def bloom_state():
    run = RUNS["meg-tr11-176B"]
    source = Run(MEGATRON, megatron_settings(**run["params"]), stock, batch=2048)
    source.scheduler.step(run["points"][0][1])
    return source


@pytest.mark.parametrize("facts", [{}, {"step": 12695}])
def test_bloom_goes_on_in_transformers(facts):
    source = bloom_state()
    out = lrshim.convert(source.scheduler.state_dict(), "transformers", batch_size=2048, **facts)
    rates, expected = exported(out).take(45_001 - 12_695), source.take(45_001 - 12_695)
    assert f"{rates[-1][0]:.3e}" == "4.298e-05"
    assert max(abs(a[0] - b[0]) for a, b in zip(rates, expected, strict=True)) <= 1e-12 * 6e-5


@pytest.mark.parametrize("name", ["meg-tr11-176B", "meg-gpt2-fp16-skips"])
def test_a_megatron_log_agrees_with_its_checkpoint_and_not_with_another(name, tmp_path):
    run = RUNS[name]
    iteration, samples, _ = run["points"][-1]
    batch_size = run["launch_args"]["--global-batch-size"]
    position = next((run[key][-1] for key in run if key.startswith("scheduler_s")), samples)
    lines = (
        f"[default7]: iteration {i:8d}/  115311 | consumed samples: {s:12d} | learning rate: {r:.3E} | lm loss: 2.0 |"
        for i, s, r in run["points"]
    )
    (tmp_path / "log.txt").write_text("\n".join(lines))
    for peak, codes in ((1, []), (1.01, ["log-mismatch"])):
        state = {**run["params"], "max_lr": run["params"]["max_lr"] * peak, "num_steps": position}
        args = {"consumed_train_samples": samples, "global_batch_size": batch_size, "fp16": True}
        torch.save(
            {"opt_param_scheduler": state, "iteration": iteration, "args": args}, tmp_path / "model_optim_rng.pt"
        )
        assert finding_codes(tmp_path / "model_optim_rng.pt", "--log", tmp_path / "log.txt") == codes
    assert as_json("inspect", tmp_path / "model_optim_rng.pt")["step"] == iteration - (samples - position) // batch_size
