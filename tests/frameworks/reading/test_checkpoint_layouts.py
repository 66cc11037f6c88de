"""Layouts that need no job of their own: made by the real classes, or laid out from their description."""

from argparse import Namespace
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp

import lrshim
from support.checkpoints import source_rates, updates
from support.commands import as_json, finding_codes, refusal, sets
from support.megatron import saved
from support.runs import Run, stock
from support.schedules import assert_same_rates, lengths, rates_of


@pytest.fixture
def source():
    return saved().folder


def booster_run(name, settings, lr):
    from colossalai.booster import Booster

    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.AdamW([{"params": [model.weight]}, {"params": [model.bias]}], lr=lr)
    return Booster(), model, optimizer, stock(name)(optimizer, **settings)


@pytest.mark.parametrize("shard", [False, True])
def test_colossalai_booster(shard, source, tmp_path):
    from colossalai.interface import OptimizerWrapper

    settings = {"total_steps": 20, "warmup_steps": 3, "eta_min": 1e-5}
    booster, model, optimizer, scheduler = booster_run("colossalai.CosineAnnealingWarmupLR", settings, 5e-4)
    updates(model, optimizer, lambda: (optimizer.step(), scheduler.step()), 7)
    folder = tmp_path / "run/epoch-0_step-7"
    folder.mkdir(parents=True)
    booster.save_lr_scheduler(scheduler, str(folder / "lr_scheduler"))
    booster.save_optimizer(OptimizerWrapper(optimizer), str(folder / "optimizer"), shard=shard)
    expected = updates(model, optimizer, lambda: (optimizer.step(), scheduler.step()), 13)
    assert_same_rates(rates_of(lrshim.read(tmp_path / "run"), 13), expected)
    assert finding_codes(folder) == []

    out = as_json("convert", source, "--to", "colossalai", "--into", folder, "-o", tmp_path / "out")
    booster, model, optimizer, scheduler = booster_run(out["scheduler"], out["settings"], out["base_lrs"][0])
    with mock.patch("colossalai.accelerator.CpuAccelerator.synchronize"):
        booster.load_optimizer(optimizer if shard else OptimizerWrapper(optimizer), str(tmp_path / "out/optimizer"))
    booster.load_lr_scheduler(scheduler, str(tmp_path / "out/lr_scheduler"))
    assert_same_rates(updates(model, optimizer, lambda: (optimizer.step(), scheduler.step()), 14), source_rates())


@pytest.mark.filterwarnings("ignore::UserWarning:torch")
@pytest.mark.parametrize("backend", ["fsdp", "deepspeed"])
def test_accelerate_with_its_optimizer_saved_by_another_backend(backend, source, tmp_path):
    run, folder = Run("transformers.get_linear_schedule_with_warmup", lengths(2, 30)).after(5), tmp_path / "run"
    (folder / "pytorch_model").mkdir(parents=True)
    torch.save(run.scheduler.state_dict(), folder / "scheduler.bin")
    held, engine_file = {"optimizer": run.optimizer.state_dict()}, "pytorch_model/mp_rank_00_model_states.pt"
    if backend == "fsdp":
        dcp.save(held, checkpoint_id=folder / "optimizer_0", no_dist=True)
    else:
        torch.save(held, folder / engine_file)
    assert finding_codes(folder, "--processes", 1) == []
    as_json("convert", source, "--to", "transformers", "--to-processes", 1, "--into", folder, "-o", tmp_path / "out")
    if backend == "fsdp":
        dcp.load(held, checkpoint_id=tmp_path / "out/optimizer_0", no_dist=True)
    else:
        held = torch.load(tmp_path / "out" / engine_file)
    assert_same_rates([[group["lr"] for group in held["optimizer"]["param_groups"]]], source_rates()[:1])


def test_a_gap_among_the_ranks_of_a_folder(tmp_path):
    for rank in (0, 2):
        torch.save(
            {"lr_schedulers": [{"start_lr": 1, "warmup_iter": 3, "end_iter": 9, "num_iter": 5}]},
            tmp_path / f"m.rank-{rank}.opt",
        )
    assert "m.rank-1.opt: This rank's file is missing" in refusal("inspect", tmp_path)


def test_several_schedulers_in_one_file_are_chosen_by_their_place(tmp_path):
    states = [{"start_lr": rate, "warmup_iter": 3, "end_iter": 20, "num_iter": 5} for rate in (0.1, 0.2)]
    torch.save({"lr_schedulers": [states[0], None, states[1]]}, tmp_path / "run.opt")
    assert "#lr_schedulers.0, #lr_schedulers.2" in refusal("inspect", tmp_path / "run.opt")
    assert as_json("inspect", f"{tmp_path}/run.opt#lr_schedulers.2", "--scheduler", "bmtrain.NoDecay")["next_lr"] == [
        0.2
    ]


def test_a_pixart_file_ticks_once_for_each_process(tmp_path):
    settings = lengths(8, 120, final_lr=0.25)
    run = Run("pixart.get_cosine_decay_to_constant_with_warmup", settings, stock, ticks=4).after(10)
    optimizer = {**run.optimizer.state_dict(), "state": {0: {"step": torch.tensor(10.0)}}}
    (tmp_path / "checkpoints").mkdir()
    torch.save(
        {"epoch": 1, "scheduler": run.scheduler.state_dict(), "optimizer": optimizer},
        tmp_path / "checkpoints/epoch_1_step_10.pth",
    )
    state = lrshim.read(tmp_path, scheduler="pixart.cosine_decay_to_constant", settings=settings)
    assert state.step == 10
    assert_same_rates(rates_of(state, 25), run.take(25))


@pytest.mark.parametrize("last_used", [11, 12])
def test_an_mae_file_resumes_after_its_last_finished_epoch(last_used, tmp_path):
    args = {"warmup_epochs": 1, "epochs": 6, "lr": 1e-3, "min_lr": 1e-5}
    run = Run("epoch.LinearScheduler", args, stock, groups=[{}, {"lr_scale": 0.5}]).after(last_used)
    saved = {"epoch": 2, "args": Namespace(**args), "optimizer": run.optimizer.state_dict()}
    torch.save(saved, tmp_path / "checkpoint-2.pth")
    assert "--steps-per-epoch" in refusal("inspect", tmp_path)
    assert_same_rates(rates_of(lrshim.read(tmp_path, steps_per_epoch=4), 12), run.after(12 - last_used).take(12))
    saved["optimizer"]["param_groups"][0]["lr"] = 7.1234e-4  # on some other curve, as MAE's own cosine is
    torch.save(saved, tmp_path / "checkpoint-2.pth")
    assert "--scheduler" in refusal("inspect", tmp_path, "--steps-per-epoch", 4)


@pytest.mark.parametrize("label", ["neox.AnnealingLR", "neox.AnnealingLR_v1"])
def test_gpt_neox_whose_saved_rate_tells_its_formula(label, tmp_path):
    from support import zoo

    cases = (zoo.original(label, seed) for seed in range(zoo.RECORDED_SEEDS))
    case, seen = next(
        (c, s)
        for c, s in cases
        if c.settings["decay_style"] in ("linear", "cosine") and 0 < c.warmup < c.length // 2 - 1
    )
    half, tag = case.length // 2, tmp_path / "global_step1"
    (tag / "configs").mkdir(parents=True)
    (tag / "configs/model.yml").write_text(
        '{"optimizer": {"params": {"lr": 1e-3}},\n # a comment\n "train-iters": 99,}'
    )
    optimizer = {"optimizer_state_dict": {"param_groups": [{"lr": seen["rates"][half][0]}]}}
    torch.save(
        {"lr_scheduler": seen["state"], "iteration": half, "optimizer": optimizer}, tag / "mp_rank_00_model_states.pt"
    )
    state = lrshim.read(tmp_path)
    assert (state.scheduler, state.until) == (label, 99)
    assert_same_rates(rates_of(state, half), [rates[:1] for rates in seen["rates"][half : 2 * half]])


def test_a_run_that_saved_nothing_is_described_by_facts():
    run = Run("cpm.Cosine", {"start_lr": 1e-3, "warmup_iter": 5, "end_iter": 50}, stock, (1e-3, 1e-4)).after(20)
    facts = ["--scheduler", "cpm.Cosine", *sets({"start_lr": 1e-3, "warmup_iter": 5, "end_iter": 50})]
    assert "--step" in refusal("inspect", *facts, "--lr", "1e-3")
    assert "--lr" in refusal("inspect", *facts, "--step", 20)
    assert_same_rates([as_json("inspect", *facts, "--step", 20, "--lr", "1e-3,1e-4")["next_lr"]], run.take(1))


def test_placeholders_in_a_folder_of_torch_files(source, tmp_path):
    run, folder = Run("transformers.get_linear_schedule_with_warmup", lengths(2, 30)).after(5), tmp_path / "run"
    folder.mkdir()
    torch.save(run.scheduler.state_dict(), folder / "scheduler.pt")
    torch.save(run.optimizer.state_dict(), folder / "adam.pt")
    (folder / "weights.pt").write_text("version https://git-lfs.github.com/spec/v1\n")
    command = ["convert", source, "--to", "transformers", "--into", folder, "-o", tmp_path / "out", "--force"]
    assert "weights.pt" in as_json(*command)["notes"][-1]
    (folder / "optimizer.pt").symlink_to("gone")
    assert "optimizer.pt: The file is a link" in refusal(*command)
    (folder / "optimizer.pt").unlink()
    (folder / "adam.pt").unlink()
    assert "weights.pt: This is a Git LFS pointer" in refusal(*command)  # it may hold the groups
