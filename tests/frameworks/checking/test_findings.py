"""What `lrshim check` finds, and what it leaves alone."""

import json

import pytest
import torch

from support.commands import as_json, finding_codes, sets
from support.megatron import FP16, PER_RANK, SCHEDULE, damage, saved
from support.runs import Run, stock
from support.schedules import HF_COSINE, HF_LINEAR, lengths, megatron_settings


def damaged(folder, *place, **values):
    damage(saved().copy(folder) / "iter_0000010/mp_rank_00/model_optim_rng.pt", place, **values)
    return folder


@pytest.mark.parametrize("step", [2, 10])
def test_a_healthy_checkpoint(step):
    assert finding_codes(saved(at=step).folder) == []


def test_a_finished_run_has_no_schedule_left():
    assert finding_codes(saved(at=24).folder) == ["schedule-spent"]


def test_a_group_whose_rate_is_off_the_curve(tmp_path):
    (finding,) = as_json("check", damaged(tmp_path, "optimizer", "param_groups", 1, lr=0.0), status=1)["findings"]
    assert finding["code"] == "group-rate"
    assert "group 1" in finding["cause"]
    assert "--into" in finding["fix"]


def test_groups_whose_bounds_outrank_the_scheduler(tmp_path):
    run = damaged(tmp_path / "run", "opt_param_scheduler", max_lr=3e-4, min_lr=3e-5)
    assert finding_codes(run) == ["group-bounds"]
    as_json("convert", run, "--to", "megatron", "--into", run, "-o", tmp_path / "out")
    assert finding_codes(tmp_path / "out") == []


def test_a_position_counted_twice(tmp_path):
    findings = as_json("check", damaged(tmp_path, "opt_param_scheduler", num_steps=160), status=1)["findings"]
    assert (findings[-1]["code"], "twice" in findings[-1]["cause"]) == ("position-ahead", True)


def test_a_lag_is_a_note_unless_skips_cannot_explain_it(tmp_path):
    run = saved(setup=f"{FP16} {PER_RANK}")
    assert f"{24 - len(run.unbroken.rates())} optimizer steps behind" in as_json("check", run.folder)["notes"][0]
    saved().launch({**SCHEDULE, "--no-load-optim": True, "--save": tmp_path, "--save-interval": 12}, save_at=12)
    assert finding_codes(tmp_path) == ["position-behind"]


@pytest.mark.parametrize(
    ("name", "settings", "ticks", "step", "flags", "codes"),
    [
        (HF_LINEAR, lengths(100, 1000), 2, 500, ["--processes", 2], ["ends-early"]),
        (HF_LINEAR, lengths(100, 1000), 2, 200, ["--processes", 2, "--until", 1000], ["ends-early"]),
        (HF_LINEAR, lengths(200, 2000), 2, 500, ["--processes", 2, "--until", 1000], []),
        (HF_COSINE, lengths(1200, 4000), 1, 500, ["--until", 1000], ["ends-in-warmup"]),
        (HF_COSINE, lengths(100, 4000), 1, 500, ["--until", 1000], ["stops-short"]),
        (HF_LINEAR, lengths(10, 100), 1, 100, [], ["schedule-spent"]),
        (HF_COSINE, lengths(0, 100), 1, 200, [], ["climbs"]),
        (HF_COSINE, lengths(0, 100), 1, 50, ["--until", 200], ["climbs"]),
        (HF_COSINE, lengths(0, 100), 1, 50, [], []),
        (HF_COSINE, lengths(0, 100, num_cycles=1.5), 1, 50, ["--until", 100], []),
        ("colossalai.LinearWarmupLR", {"total_steps": 100}, 1, 50, ["--until", 105], ["negative"]),
        ("colossalai.LinearWarmupLR", {"total_steps": 100}, 1, 103, [], ["saved-rate", "negative"]),
    ],
)
def test_the_shape_of_the_rest_of_the_run(name, settings, ticks, step, flags, codes, tmp_path):
    torch.save(Run(name, settings, stock, ticks=ticks).after(step).scheduler.state_dict(), tmp_path / "state.pt")
    assert finding_codes(tmp_path / "state.pt", "--scheduler", name, *sets(settings), *flags) == codes


def test_a_decay_length_includes_the_warm_up(tmp_path):
    settings = megatron_settings(lr_warmup_steps=5_120_000, lr_decay_steps=102_400_000)
    state = {**Run("megatron.OptimizerParamScheduler", settings, stock).scheduler.state_dict(), "num_steps": 97_280_000}
    torch.save(state, tmp_path / "state.pt")
    out = as_json("convert", tmp_path / "state.pt", "--batch-size", 1024, "--to", "transformers")
    assert out["param_groups"][0]["lr"] == pytest.approx(6.8193e-6, rel=1e-4)


@pytest.mark.parametrize(("total", "codes"), [(100, []), (200, ["rate-jump"])])
def test_a_new_deepspeed_launch(total, codes, tmp_path):
    def config(total):
        return {"scheduler": {"type": "WarmupDecayLR", "params": {"total_num_steps": total, "warmup_num_steps": 10}}}

    run = Run("deepspeed.WarmupDecayLR", config(100)["scheduler"]["params"], stock).after(40)
    saved = {
        "lr_scheduler": run.scheduler.state_dict(),
        "optimizer": run.optimizer.state_dict(),
        "ds_config": config(100),
    }
    torch.save(saved, tmp_path / "mp_rank_00_model_states.pt")
    (tmp_path / "ds.json").write_text(json.dumps(config(total)))
    assert finding_codes(tmp_path, "--config", tmp_path / "ds.json") == codes
