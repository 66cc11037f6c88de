"""`lrshim replan`, and its preview in `plot`."""

import pytest
import torch

import lrshim
from support.checkpoints import train
from support.commands import as_json, fingerprint, lrshim_cli
from support.megatron import WSD, saved
from support.runs import Run, stock
from support.schedules import BATCH, assert_same_rates, rates_of


def planned(source, count, **changes):
    return rates_of(lrshim.replan(lrshim.read(source), **changes), count)


def test_megatron_resumes_on_the_new_plan(tmp_path):
    run = saved({**WSD, "--lr-wsd-decay-iters": 8})
    out = as_json("replan", run.folder, "--end", 30, "--decay", "wsd", "-o", tmp_path / "out")
    used = run.advised(out["launch"], tmp_path, tmp_path / "out").rates()
    assert_same_rates(used, [*[run.rest[0]] * 6, *run.rest])


def test_trainer_resumes_on_the_new_plan(tmp_path):
    train(tmp_path / "run", learning_rate=5e-4, warmup_steps=2, max_steps=20)
    source = tmp_path / "run/checkpoint-10"
    out = as_json("replan", source, "--end", 26, "--decay", "cosine", "-o", tmp_path / "out")
    used = train(tmp_path / "next", tmp_path / "out", **out["launch"])
    assert_same_rates(used, planned(source, 16, end=26, decay="cosine"))


def test_a_carried_curve_stays_carried(tmp_path):
    run = Run("bmtrain.Noam", {"start_lr": 1.0, "warmup_iter": 1, "end_iter": 2})
    lrshim.resume(run.scheduler, saved().folder)
    torch.save(run.scheduler.state_dict(), tmp_path / "state.pt")
    lrshim_cli("replan", tmp_path / "state.pt", "--end", 40, "--decay", "1-sqrt", "-o", tmp_path / "out.pt")
    run.scheduler.load_state_dict(torch.load(tmp_path / "out.pt"))
    assert_same_rates(run.take(30), planned(saved().folder, 30, end=40, decay="1-sqrt"))


def test_without_an_output_it_prints_the_same_launch_and_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = ["replan", saved().copy(tmp_path / "run"), "--end", 48]
    before, launch = fingerprint(tmp_path), as_json(*command)["launch"]
    assert "Nothing was written" in lrshim_cli(*command).stdout
    assert fingerprint(tmp_path) == before
    assert as_json(*command, "-o", "out")["launch"] == launch


def test_plot_draws_the_plan_beside_the_old_curve():
    lines = lrshim_cli("plot", saved().folder, "--end", 48, "--batch-size", BATCH).stdout.splitlines()
    assert "+ the new plan" in lines and lines[17].endswith("48")
    old, new = (max(line.rfind(mark) for line in lines[:16]) for mark in "*+")
    assert (old - 11) / (new - 11) == pytest.approx(0.5, abs=0.02)


def test_a_table_is_drawn_only_as_far_as_it_goes(tmp_path):
    rates = Run("torch.ExponentialLR", {"gamma": 0.9}, stock).take(20)
    rows = (f"{k},{row[0] * (1 + k % 3)}\n" for k, row in enumerate(rates))
    (tmp_path / "rates.csv").write_text("update,rate\n" + "".join(rows))
    for flags in ([], ["--end", 60]):
        assert "resumes at step 5" in lrshim_cli("plot", tmp_path / "rates.csv", "--step", 5, *flags).stdout
    assert "by a table" in lrshim_cli("inspect", tmp_path / "rates.csv", "--step", 5).stdout
