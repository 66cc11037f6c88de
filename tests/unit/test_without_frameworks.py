"""What needs no framework, and so runs on any Python that lrshim supports."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

import lrshim
from lrshim import bmtrain, deepspeed, megatron
from lrshim.cli import main

DATA = Path(__file__).parents[1] / "data"
BLOOM = Path(__file__).parents[2] / "examples/bloom-176b.pt"
SAMPLE = DATA / "megatron-0.21-torch-dist"
RECORDED = json.loads((DATA / "originals.json").read_text())


def run(*arguments):
    result = CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def optimizer():
    return SimpleNamespace(param_groups=[{"lr": 1e-3}])


@pytest.mark.parametrize("case", RECORDED["megatron.OptimizerParamScheduler+0.21"]["cases"])
def test_megatrons_drop_in_follows_its_recording(case):
    scheduler = megatron.OptimizerParamScheduler(optimizer(), **case["settings"])
    for rates in case["rates"]:
        assert abs(scheduler.optimizer.param_groups[0]["lr"] - rates[0]) <= 1e-12 * case["settings"]["max_lr"]
        scheduler.step(8)


@pytest.mark.parametrize("build", [lambda: bmtrain.Noam(optimizer(), 1, 1, 2), lambda: deepspeed.WarmupLR(optimizer())])
def test_bloom_is_carried_to_its_published_rate(build):
    scheduler = build()
    lrshim.resume(scheduler, BLOOM, batch_size=2048)
    for _ in range(45_000 - 12_695):
        scheduler.step()
    assert f"{scheduler.optimizer.param_groups[0]['lr']:.3e}" == "4.298e-05"


def test_each_command(tmp_path):
    run("convert", SAMPLE, "--to", "transformers", "-o", tmp_path / "state.pt")
    run("convert", tmp_path / "state.pt", "--to", "megatron", "--until", 100, "--into", SAMPLE, "-o", tmp_path / "out")
    assert json.loads(run("inspect", tmp_path / "out", "--json"))["next_lr"] == pytest.approx([5.5e-4] * 2)
    assert "the same" in run("diff", SAMPLE, tmp_path / "out")
    assert "No findings" in run("check", tmp_path / "out")
    assert "resumes at step 70" in run("plot", SAMPLE)


@pytest.mark.parametrize("config", sorted((DATA / "configs").iterdir()), ids=lambda path: path.name)
def test_each_kind_of_config(config):
    assert lrshim.read(None, config=config, step=4, steps_per_epoch=20).peak == pytest.approx(1e-3, rel=2e-3)


def test_a_schedule_is_recovered(tmp_path):
    public = json.loads((DATA / "public-runs.json").read_text())["runs"][0]
    history = [{"step": step, "learning_rate": rate} for step, rate in public["points"]]
    (tmp_path / "trainer_state.json").write_text(
        json.dumps({"global_step": 7000, "max_steps": 9411, "log_history": history})
    )
    assert lrshim.read(tmp_path).settings["num_warmup_steps"] == public["params"]["num_warmup_steps"]
