"""What `lrshim check` finds, and what it leaves alone."""

import gzip
import json

import pytest
import torch

from support.checkpoints import save_megatron, source_rates
from support.commands import as_json, finding_codes, refusal, sets
from support.megatron import FP16, PER_RANK, SCHEDULE, damage, saved
from support.runs import HF_COSINE, HF_LINEAR, Run, lengths, megatron_settings, stock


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
    assert f"{24 - len(run.unbroken.rates())} updates behind" in as_json("check", run.folder)["notes"][0]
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


LOGS = {
    "trainer, next rate": lambda rates: json.dumps(
        {"log_history": [{"step": k, "learning_rate": r} for k, r in enumerate(rates)]}
    ),
    "trainer, used rate": lambda rates: json.dumps(
        {
            "log_history": [{"step": k + 1, "learning_rate": r} for k, r in enumerate(rates)]
            + [{"step": 3, "eval_loss": 1}]
        }
    ),
    "megatron": lambda rates: (
        "setup\n"
        + "\n".join(
            f"{k % 2}:  [2024-01-01 00:00:00] iteration {k:8d}/ 24 | consumed samples: {k * 8} | learning rate: "
            f"{r:.3E} | number of skipped iterations:   0 |"
            for k, r in enumerate(rates)
        )
    ),
    "tensorboard": lambda rates: (
        "Wall time,Step,Value\n" + "\n".join(f"1.7e9,{k},{torch.tensor(r).item()!r}" for k, r in enumerate(rates))
    ),
    "wandb": lambda rates: (
        '"Step","train/global_step","run - train/learning_rate","run - train/learning_rate__MIN"\n'
        + "\n".join(f'"{3 * k}","{k}","{r}","0"\n"{3 * k + 1}","{k}","",""' for k, r in enumerate(rates))
    ),
    "json lines, torn": lambda rates: (
        "".join(json.dumps({"current_steps": k, "lr": r}) + "\n" for k, r in enumerate(rates)) + '{"current_steps": 2'
    ),
    "coloured, after a config": lambda rates: (
        '{"a": 1}\n'
        + "".join(f" iteration {k}/ 24 | learning rate: \x1b[32m{r:.3E}\x1b[0m |\n" for k, r in enumerate(rates))
        + " iteration 24/ 24 | learning rate: 1.0"
    ),
    "with totals": lambda rates: "step,lr\n" + "".join(f"{k},{r}\n" for k, r in enumerate(rates)) + "Total,0.01\n",
    "spreadsheet": lambda rates: (
        "\ufeffMy run\r\n\r\nStep;Learning rate\r\n"
        + "\r\n".join(f"{k};{r:.9f}".replace(".", ",") for k, r in enumerate(rates))
    ),
}


@pytest.mark.parametrize("kind", LOGS)
def test_logs_as_evidence(kind, tmp_path):
    run, rates = save_megatron(tmp_path / "run"), [rates[0] for rates in source_rates(0)]
    (tmp_path / "log").write_text(LOGS[kind](rates))
    assert "24 logged rates are on the curve" in as_json("check", run, "--log", tmp_path / "log")["notes"][-1]
    (tmp_path / "log").write_text(LOGS[kind]([*rates[:15], *(rate * 1.005 for rate in rates[15:])]))
    assert finding_codes(run, "--log", tmp_path / "log") == ["log-mismatch"]


def test_a_gzipped_log(tmp_path):
    (tmp_path / "log.gz").write_bytes(gzip.compress(LOGS["megatron"]([r[0] for r in source_rates(0)]).encode()))
    assert "24 logged rates" in as_json("check", saved().folder, "--log", tmp_path / "log.gz")["notes"][-1]


def test_a_restarted_warm_up_is_not_taken_for_skipped_updates(tmp_path):
    rates = [rates[0] for rates in source_rates(0)]
    (tmp_path / "log").write_text(LOGS["tensorboard"](rates[:8] + rates[:8]))
    assert finding_codes(save_megatron(tmp_path / "run"), "--log", tmp_path / "log") == ["log-mismatch"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("Step,loss\n1,2\n", "no learning rates"),
        ("step,lr\n1,fast\n", "Line 2"),
        ("step,a lr,b lr\n1,0.1,0.2\n", "several"),
    ],
)
def test_a_log_that_cannot_be_read(text, cause, tmp_path):
    (tmp_path / "log.csv").write_text(text)
    assert cause in refusal("check", save_megatron(tmp_path / "run"), "--log", tmp_path / "log.csv")
