"""torchtitan, OLMo-core, NeMo and verl, against the learning rates recorded from their code."""

import json

import pytest
import torch
import torch.distributed.checkpoint as dcp
import yaml

import lrshim
from support.automodel import BY_UPDATES, automodel
from support.commands import finding_codes, refusal
from support.launches import toml
from support.schedules import assert_same_rates, rates_of
from tools.record_trainers import PEAK, RECORDED, TOKENS, TOTAL

RUNS, DONE = json.loads(RECORDED.read_text()), 5


def assert_goes_on(source, run, **facts):
    state = lrshim.read(source, **facts)
    assert state.step == DONE
    assert_same_rates(rates_of(state, TOTAL - DONE, groups=2), run["rates"][DONE:], PEAK)


@pytest.mark.parametrize("run", RUNS["titan"])
def test_torchtitan(run, tmp_path):
    config = {"training": {"steps": TOTAL}, "optim": {"lr_scheduler": run["settings"]}}
    (tmp_path / "job.json").write_text(json.dumps(config))
    (tmp_path / "job.toml").write_text(toml(training=config["training"], **config["optim"]))
    for name in ("job.json", "job.toml"):
        assert_goes_on(run["state"], run, config=tmp_path / name, lr=[PEAK, PEAK / 2])


@pytest.mark.parametrize("run", RUNS["olmo"])
def test_olmo_core(run, tmp_path):
    settings = {key: value for key, value in run["settings"].items() if value is not None}
    scheduler = {**settings, "_CLASS_": f"olmo_core.optim.scheduler.{run['name']}"}
    config = {
        "train_module": {"optim": {"eps": 1e-8}, "scheduler": scheduler},
        "data_loader": {"global_batch_size": TOKENS},
        "trainer": {"max_duration": {"value": TOTAL * TOKENS, "unit": "tokens"}},
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_goes_on(tmp_path / "config.json", run, step=DONE, lr=[PEAK, PEAK / 2])


@pytest.mark.parametrize("unit", ["steps", "tokens"])
@pytest.mark.parametrize("counted_in", ["steps", "tokens"])
def test_an_olmo_core_config_without_a_length(unit, counted_in, tmp_path):
    scheduler = {"_CLASS_": "olmo_core.optim.scheduler.CosWithWarmup", "warmup": 2, "units": counted_in}
    config = {
        "train_module": {"optim": {"lr": PEAK}, "scheduler": scheduler},
        "data_loader": {"global_batch_size": TOKENS},
        "trainer": {"max_duration": {"unit": unit}},
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert "max_duration.value is not set" in refusal("inspect", "--config", tmp_path / "config.json", "--step", 3)


@pytest.mark.parametrize("run", RUNS["nemo"])
def test_nemo_2(run, tmp_path):
    folder = tmp_path / "model--step=4-last/weights"
    dcp.save({"module.weight": torch.zeros(2)}, checkpoint_id=folder, no_dist=True)
    torch.save({"global_step": DONE, "epoch": 0, "lr_schedulers": [run["state"]]}, folder / "common.pt")
    assert_goes_on(run["state"], run)
    assert_goes_on(folder.parent, run)


@pytest.mark.parametrize("run", RUNS["verl"])
def test_verl(run, tmp_path):
    (folder := tmp_path / "global_step_5/actor").mkdir(parents=True)
    for rank in range(2):
        torch.save({"lr_scheduler": run["state"], "rng": {}}, folder / f"extra_state_world_size_2_rank_{rank}.pt")
    settings = {**run["settings"]}
    optim = {
        "lr": PEAK,
        "lr_scheduler_type": run["name"],
        "lr_warmup_steps": settings.pop("num_warmup_steps"),
        **settings,
    }
    config = {"actor_rollout_ref": {"actor": {"optim": optim}}, "trainer": {"total_training_steps": TOTAL}}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    assert_goes_on(folder.parent, run, config=tmp_path / "config.yaml")


def test_automodel_in_its_warm_up_takes_the_first_rate_from_its_config(tmp_path):
    run, holder = automodel({**BY_UPDATES, "init_lr": BY_UPDATES["max_lr"] * 0.1})
    run.take(3)
    folder = tmp_path / "epoch_0_step_2"
    dcp.save(holder.state_dict(), checkpoint_id=folder / "optim", no_dist=True)
    config = {"step_scheduler": {"global_batch_size": 8}, "optimizer": {"lr": BY_UPDATES["max_lr"]}, "lr_scheduler": {}}
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    state = lrshim.read(tmp_path)
    assert (state.step, state.batch_size, finding_codes(folder)) == (3, 8, [])
    assert_same_rates(rates_of(state, 90, groups=2), run.take(90))
