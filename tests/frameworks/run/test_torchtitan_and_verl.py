"""What torchtitan's and verl's launches load. The learning rates were recorded from the frameworks' own code."""

import json
import shlex
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
import yaml
from click.testing import CliRunner
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import lrshim
from lrshim.cli import main
from support.commands import finding_codes, refusal
from support.launches import PPO, TITAN, toml
from support.schedules import assert_same_rates, rates_of
from support.trainers import saved_by_titan
from tools.record_trainers import PEAK, PER_EPOCH, RECORDED, TOTAL

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

in_titan = pytest.mark.xdist_group("megatron")
RUNS, DONE = json.loads(RECORDED.read_text()), 5
SFT = "torchrun --nproc_per_node 2 -m verl.trainer.fsdp_sft_trainer"


def codes(checkpoint, command):
    result = CliRunner().invoke(
        main, ["check", checkpoint, "--json", "--", *shlex.split(command)], catch_exceptions=False
    )
    assert result.exit_code in (0, 1), result.output
    return [finding["code"] for finding in json.loads(result.stdout)["findings"]]


def assert_goes_on(source, run, **facts):
    state = lrshim.read(source, **facts)
    assert state.step == DONE
    assert_same_rates(rates_of(state, TOTAL - DONE, groups=2), run["rates"][DONE:], PEAK)


# torchtitan


def titan(write, **checkpoint):
    """A step that torchtitan 0.2 has saved, and the job that it ran."""
    shutil.copytree(saved_by_titan("0.2.2").folder, folder := "outputs/checkpoint/step-6")
    schedule = {"warmup_steps": 3, "decay_type": "cosine", "decay_ratio": 0.7}
    sections = {"optimizer": {"lr": 2e-2}, "lr_scheduler": schedule, "training": {"steps": 14}}
    write("job.toml", toml(**sections, checkpoint={"enable": True, **checkpoint}))
    return folder


@pytest.mark.parametrize("run", RUNS["titan_toml"], ids=lambda run: run["release"])
def test_torchtitans_state_of_a_whole_lambda_lr(run, write):
    write("job.toml", toml(lr_scheduler=run["settings"], training={"steps": TOTAL}))
    assert_goes_on(run["state"], run, config="job.toml")
    settings = {**run["settings"], "total_steps": TOTAL}
    assert_goes_on(run["state"], run, scheduler="torchtitan.LRSchedulersContainer", settings=settings)


@in_titan
def test_a_torchtitan_checkpoint_with_a_whole_lambda_lr(write):
    folder, rates = titan(write), saved_by_titan("0.2.2").unbroken.rates(6)
    for source, config in (("outputs", "job.toml"), (folder, write("a.sh", TITAN))):
        assert_same_rates(rates_of(lrshim.read(source, config=config), 8), rates)
    assert "torchtitan" in (asked := refusal("inspect", folder)) and "--config" in asked


@in_titan
@pytest.mark.parametrize(
    ("flags", "found"),
    [
        ("", []),
        ("--checkpoint.exclude_from_loading lr_scheduler,optimizer", ["scheduler-skipped"]),
        ("--checkpoint.exclude-from-loading optimizer", ["state-skipped"]),
        ("--checkpoint.exclude_from_loading dataloader", ["state-skipped"]),
        ("--checkpoint.no-enable", ["scheduler-skipped"]),
        ("--checkpoint.load_step 0", ["scheduler-skipped", "other-checkpoint"]),
        ("--checkpoint.initial_load_path outputs/checkpoint/step-0", []),
        ("--job.dump_folder new --checkpoint.initial_load_path outputs/checkpoint/step-6", ["scheduler-skipped"]),
        (
            "--job.dump_folder new --checkpoint.initial_load_path outputs/checkpoint/step-6 "
            "--checkpoint.no_initial_load_model_only",
            [],
        ),
        ("--optimizer.lr 3e-3", ["setting-ignored"]),
        ("--lr-scheduler.warmup-steps 9", ["saved-rate"]),
    ],
)
def test_what_a_torchtitan_launch_loads(flags, found, write):
    folder = titan(write)
    write("outputs/checkpoint/step-0/weights", "")
    assert codes(folder, f"{TITAN} {flags}") == found


@in_titan
def test_torchtitans_exclusions_in_its_file(write):
    folder = titan(write, exclude_from_loading=["lr_scheduler", "optimizer"])
    assert finding_codes(folder, "--config", "job.toml") == ["scheduler-skipped"]


@in_titan
def test_a_torchtitan_scheduler_that_was_restarted(write):
    folder = titan(write)
    dcp_to_torch_save(folder, "whole.pt")
    restarted = torch.load("whole.pt", weights_only=False)
    restarted["train_state"]["step"] = 30
    dcp.save(restarted, checkpoint_id=folder, no_dist=True)
    assert "position-behind" in codes(folder, TITAN)


# verl


def save_verl(write, run, below=""):
    for rank in range(2):
        path = write(f"run/global_step_{DONE}/{below}extra_state_world_size_2_rank_{rank}.pt", "")
        torch.save({"lr_scheduler": run["state"], "rng": {}}, path)
    write("run/latest_checkpointed_iteration.txt", str(DONE))


@pytest.mark.parametrize("run", RUNS["verl_sft"])
def test_verls_sft_command(run, write):
    save_verl(write, run)
    script = write("a.sh", " ".join([SFT, *(f"{key}={value}" for key, value in run["overrides"].items())]))
    assert "--steps-per-epoch" in refusal("inspect", "run", "--config", script)
    assert_goes_on("run", run, config=script, steps_per_epoch=PER_EPOCH)


def test_verls_sft_config(write):
    save_verl(write, run := RUNS["verl_sft"][1])
    optim = {"lr": PEAK, "warmup_steps_ratio": 0.2, "lr_scheduler": "wsd"}
    config = write("sft.yaml", yaml.safe_dump({"optim": optim, "trainer": {"total_epochs": 4}}))
    assert_goes_on("run", run, config=config, steps_per_epoch=PER_EPOCH)
    assert_goes_on("run", run, config=config, until=TOTAL)


@pytest.mark.parametrize(
    ("overrides", "found"),
    [
        ("", []),
        ("trainer.n_gpus_per_node=4", ["load-fails"]),
        ("trainer.nnodes=2", ["load-fails"]),
        ("trainer.nnodes=2 trainer.n_gpus_per_node=1", []),
        ("trainer.resume_mode=disable", ["scheduler-skipped"]),
        ("actor_rollout_ref.actor.checkpoint.load_contents=[model,optimizer]", ["scheduler-skipped"]),
        ("actor_rollout_ref.actor.checkpoint.load_contents=[model,extra]", ["state-skipped"]),
        ("trainer.default_local_dir=other", ["other-checkpoint"]),
        ("trainer.default_local_dir=other trainer.resume_mode=resume_path trainer.resume_from_path=run", []),
        ("trainer.default_local_dir=other trainer.resume_from_path=run", ["other-checkpoint"]),
        ("'trainer.default_local_dir=${trainer.project_name}' trainer.project_name=other", ["other-checkpoint"]),
    ],
)
def test_what_a_verl_launch_loads(overrides, found, write):
    save_verl(write, RUNS["verl"][2], "actor/")
    write("other/file", "")
    for checkpoint in ("run", "run/global_step_5", "run/global_step_5/actor"):
        assert codes(checkpoint, f"{PPO} {overrides}") == found


def test_verl_with_several_optimizer_steps_for_one_of_the_scheduler(write):
    save_verl(write, run := RUNS["verl"][2], "actor/")
    groups = zip(run["state"]["base_lrs"], run["rates"][DONE], strict=True)
    optimizer = torch.optim.AdamW([{"params": [torch.ones(2)], "initial_lr": a, "lr": b} for a, b in groups])
    for _ in range(4 * DONE):
        for group in optimizer.param_groups:
            group["params"][0].grad = torch.ones(2)
        optimizer.step()
    for rank in range(2):
        torch.save(optimizer.state_dict(), f"run/global_step_5/actor/optim_world_size_2_rank_{rank}.pt")
    assert codes("run", PPO) == []
    assert codes("run", f"{PPO} trainer.n_gpus_per_node=4") == ["load-fails"]
    assert "--steps-per-epoch" in refusal("inspect", "run", "--config", write("a.sh", PPO))


def test_verls_last_rank_is_missing(write, tmp_path):
    save_verl(write, RUNS["verl"][2], "actor/")
    (tmp_path / "run/global_step_5/actor/extra_state_world_size_2_rank_1.pt").unlink()
    assert "rank_1.pt: This rank's file is missing" in refusal("inspect", "run")
