"""torchtitan, OLMo-core, NeMo and verl, against the learning rates recorded from their code."""

import json

import pytest
import torch
import torch.distributed.checkpoint as dcp
import yaml
from torch.distributed.checkpoint import state_dict as named

import lrshim
from support.automodel import BY_UPDATES, automodel
from support.commands import as_json, finding_codes, refusal
from support.schedules import assert_same_rates, rates_of
from tools.record_trainers import PEAK, RECORDED, TOKENS, TOTAL

RUNS, DONE = json.loads(RECORDED.read_text()), 5


def trained(rates):
    """A model and its flattened optimizer after DONE updates, with the groups on some rates."""
    model = torch.nn.Linear(3, 2)
    pairs = zip(model.parameters(), (PEAK, PEAK / 2), rates, strict=True)
    optimizer = torch.optim.AdamW([{"params": [p], "initial_lr": base, "lr": rate} for p, base, rate in pairs])
    for _ in range(DONE):
        model(torch.ones(3)).sum().backward()
        optimizer.step()
    options = named.StateDictOptions(flatten_optimizer_state_dict=True)
    return model, optimizer, named.get_optimizer_state_dict(model, optimizer, options=options)


def assert_goes_on(source, run, **facts):
    state = lrshim.read(source, **facts)
    assert state.step == DONE
    assert_same_rates(rates_of(state, TOTAL - DONE, groups=2), run["rates"][DONE:], PEAK)


def assert_the_moments_move(source, model, optimizer, folder, *flags):
    (folder / "weights").mkdir()
    torch.save(model.state_dict(), folder / "weights/model.pt")
    into = ["--optimizer", "--into", folder / "weights", "-o", folder / "out", "--tolerance", 1]
    as_json("convert", source, "--to", "torch", *into, *flags)
    moved = torch.load(folder / "out/optimizer.pt")["state"]
    assert all(
        moved[index]["exp_avg"].equal(optimizer.state[p]["exp_avg"]) for index, p in enumerate(model.parameters())
    )


@pytest.mark.parametrize("run", RUNS["titan"])
def test_torchtitan(run, tmp_path):
    model, optimizer, flat = trained(run["rates"][DONE])
    state = {**model.state_dict(), "optimizer": flat, "lr_scheduler": run["state"], "train_state": {"step": DONE}}
    dcp.save(state, checkpoint_id=tmp_path / "run/checkpoint/step-5", no_dist=True)
    config = {"training": {"steps": TOTAL}, "optim": {"lr_scheduler": run["settings"], "optimizer": {"lr": PEAK}}}
    (tmp_path / "job.json").write_text(json.dumps(config))
    sections = {"training": config["training"], **config["optim"]}
    lines = (
        f"[{name}]\n" + "".join(f"{k} = {json.dumps(v)}\n" for k, v in own.items()) for name, own in sections.items()
    )
    (tmp_path / "job.toml").write_text("".join(lines))
    assert "--config" in refusal("inspect", tmp_path / "run")
    for name in ("job.json", "job.toml"):
        assert_goes_on(tmp_path / "run", run, config=tmp_path / name)
    assert_the_moments_move(tmp_path / "run", model, optimizer, tmp_path, "--config", tmp_path / "job.json")


@pytest.mark.parametrize("run", RUNS["olmo"])
def test_olmo_core(run, tmp_path):
    folder, (model, optimizer, flat) = tmp_path / "run/step5", trained(run["rates"][DONE - 1])
    dcp.save({"model": model.state_dict(), "optim": flat}, checkpoint_id=folder / "model_and_optim", no_dist=True)
    (folder / "train").mkdir()
    counters = {"global_step": DONE, "global_train_tokens_seen": DONE * TOKENS, "max_steps": TOTAL, "epoch": 1}
    torch.save(counters, folder / "train/rank0.pt")
    settings = {key: value for key, value in run["settings"].items() if value is not None}
    scheduler = {**settings, "_CLASS_": f"olmo_core.optim.scheduler.{run['name']}"}
    config = {
        "train_module": {"optim": {"lr": PEAK}, "scheduler": scheduler, "max_sequence_length": 8},
        "data_loader": {"global_batch_size": TOKENS},
        "trainer": {"max_duration": {"value": TOTAL * TOKENS, "unit": "tokens"}},
    }
    (folder / "config.json").write_text(json.dumps(config))
    assert_goes_on(tmp_path / "run", run)
    assert (lrshim.read(folder).batch_size, lrshim.read(folder).until) == (TOKENS // 8, TOTAL)
    assert_the_moments_move(folder, model, optimizer, tmp_path)
    scheduler["_CLASS_"] = "olmo_core.optim.scheduler.SequentialScheduler"
    (folder / "config.json").write_text(json.dumps(config))
    assert "SequentialScheduler" in refusal("inspect", folder)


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
