"""Layouts that need no job of their own: made by the real classes, or laid out from their description."""

import hashlib
import io
import json
import pickle
from argparse import Namespace
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
import yaml

import lrshim
from support.checkpoints import SOURCE, megatron_state, resumed_megatron, save_megatron, source_rates, watch
from support.commands import as_json, finding_codes, fingerprint, lrshim_cli, refusal, sets
from support.runs import BATCH, DATA, MEGATRON, Run, assert_same_rates, lengths, megatron_settings, rates_of, stock

SAMPLE = DATA / "megatron-0.21-torch-dist"
RANKS = [f"mp_rank_{tensor:02d}_{stage:03d}" for tensor in range(2) for stage in range(2)]
OTHER = megatron_settings(max_lr=5e-4)


@pytest.fixture
def source(tmp_path):
    return save_megatron(tmp_path / "source")


def parallel(**options):
    return megatron_state(30, OTHER, tensor_model_parallel_size=2, pipeline_model_parallel_size=2, **options)


def test_every_rank_of_a_legacy_megatron_checkpoint(source, tmp_path):
    target = save_megatron(tmp_path / "target", parallel(), RANKS)
    save_megatron(target, megatron_state(20, OTHER))
    (target / "latest_checkpointed_iteration.txt").write_text("30\n")
    out = as_json("convert", source, "--to", "megatron", "--into", target, "-o", tmp_path / "out")
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [
        ".lrshim-output.json",
        "iter_0000010",
        "latest_checkpointed_iteration.txt",
    ]
    for rank in RANKS:
        state = torch.load(tmp_path / "out/iter_0000010" / rank / "model_optim_rng.pt", weights_only=False)
        assert_same_rates(resumed_megatron(state, out["launch"]).take(14), source_rates())
        assert (state["iteration"], state["args"].consumed_train_samples, state["args"].train_iters) == (10, 80, 24)


@pytest.mark.parametrize("gone", ["mp_rank_01_001", "mp_rank_00_001/model_optim_rng.pt"])
def test_a_missing_rank_is_named(gone, tmp_path):
    folder = save_megatron(tmp_path / "run", parallel(), RANKS) / "iter_0000030"
    (folder / gone).rename(tmp_path / "elsewhere")
    assert f"{gone[:14]}/model_optim_rng.pt: This rank's file is missing" in refusal("inspect", folder)


def test_ranks_that_disagree(tmp_path):
    root, state = save_megatron(tmp_path, parallel(), RANKS), parallel()
    state["opt_param_scheduler"]["num_steps"] = 232
    torch.save(state, root / "iter_0000030" / RANKS[2] / "model_optim_rng.pt")
    assert f"{RANKS[2]}/model_optim_rng.pt: The ranks disagree" in refusal("inspect", root)
    assert finding_codes(root) == ["ranks-disagree"]


def test_skipped_updates_leave_the_scheduler_behind(tmp_path):
    root = save_megatron(tmp_path, megatron_state(10, skipped=3, fp16=True))
    assert lrshim.read(root).step == 10
    assert_same_rates(rates_of(lrshim.read(root), 14), source_rates())
    assert finding_codes(root) == []


def test_older_megatrons_applied_lr_mult(tmp_path):
    state = megatron_state()
    group = state["optimizer"]["optimizer"]["param_groups"][1]
    group["lr_mult"] = 0.5
    assert_same_rates(rates_of(lrshim.read(state), 14), source_rates())
    group["lr"] *= 0.5
    assert_same_rates(rates_of(lrshim.read(state), 14), [[a, b / 2] for a, b in source_rates()])


def common_state(folder):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    place = next(place for index, place in metadata.storage_data.items() if index.fqn == "common_state/shard_0_1")
    data = (folder / place.relative_path).read_bytes()[place.offset : place.offset + place.length]
    return torch.load(io.BytesIO(data), weights_only=False)[0]


def test_torch_dist_without_common_pt_as_a_source():
    wsd = {"lr_decay_style": "WSD", "wsd_decay_steps": 320, "lr_wsd_decay_style": "minus_sqrt", "init_lr": 1e-5}
    expected = Run(MEGATRON, megatron_settings(min_lr=1e-4, lr_warmup_steps=80, lr_decay_steps=800, **wsd), stock)
    state = lrshim.read(SAMPLE)
    assert_same_rates(rates_of(state.at(0), 120), expected.take(120))
    assert (state.step, finding_codes(SAMPLE)) == (70, [])


def train_state(step):
    return {
        "step": torch.tensor(step),
        "consumed_train_samples": torch.tensor(step * BATCH),
        "release": torch.tensor(False),
    }


RUN_CONFIG = """
optimizer: {_target_: megatron.core.optimizer.OptimizerConfig, lr: 0.001, min_lr: 1.0e-04, weight_decay: 0.1}
train: {global_batch_size: 8, train_iters: 24, train_samples: null}
scheduler: {lr_decay_style: cosine, lr_warmup_iters: 4, lr_decay_iters: 24, lr_warmup_init: 0.0, lr_decay_steps: 192}
model: {params_dtype: !!python/name:torch.bfloat16 ''}
"""


@pytest.mark.filterwarnings("ignore::UserWarning:torch")
def test_torch_dist_without_common_pt_as_a_target_with_its_sidecars(source, tmp_path):
    import shutil

    target = shutil.copytree(SAMPLE, tmp_path / "target")
    folder = target / "iter_0000070"
    for path in (target / "latest_train_state.pt", folder / "train_state.pt"):
        torch.save(train_state(70), path)
    (folder / "run_config.yaml").write_text(RUN_CONFIG.replace("24", "100").replace("192", "800"))
    (folder / "integrity.json").write_text(json.dumps({"algorithm": "sha256", "files": fingerprint(folder)}))
    out = as_json("convert", source, "--to", "megatron", "--into", target, "-o", tmp_path / "out")

    new = tmp_path / "out/iter_0000010"
    assert_same_rates(resumed_megatron(common_state(new), out["launch"]).take(14), source_rates())
    assert torch.load(new / "train_state.pt") == torch.load(tmp_path / "out/latest_train_state.pt") == train_state(10)
    config = yaml.load((new / "run_config.yaml").read_text(), yaml.BaseLoader)
    assert (config["train"]["train_iters"], config["scheduler"]["lr_decay_steps"]) == ("24", "192")
    assert "python/name:torch.bfloat16" in (new / "run_config.yaml").read_text()
    listed = json.loads((new / "integrity.json").read_text())["files"]
    assert listed == {
        p.name: hashlib.sha256(p.read_bytes()).hexdigest() for p in new.iterdir() if p.name != "integrity.json"
    }
    weights = {"w": torch.zeros(4)}
    dcp.load(weights, checkpoint_id=new, no_dist=True)
    assert weights["w"].tolist() == [0, 1, 2, 3]
    lrshim_cli("diff", source, tmp_path / "out")


def test_megatron_bridge_has_its_arguments_in_a_sidecar(tmp_path):
    state, folder = megatron_state(2), tmp_path / "iter_0000002"
    folder.mkdir()
    torch.save({key: state[key] for key in ("optimizer", "opt_param_scheduler")}, folder / "common.pt")
    (folder / "run_config.yaml").write_text(RUN_CONFIG)
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("999")
    for path in (tmp_path / "latest_train_state.pt", folder / "train_state.pt"):
        torch.save(train_state(2), path)
    assert_same_rates(rates_of(lrshim.read(tmp_path), 22), source_rates(2))


@pytest.mark.filterwarnings("ignore::UserWarning:torch")
@pytest.mark.parametrize("fsdp", [False, True])
def test_megatrons_plain_distributed_checkpoints(fsdp, source, tmp_path):
    state = megatron_state(30, OTHER)
    if fsdp:
        groups = state["optimizer"]["optimizer"]["param_groups"]
        state["optimizer"] = {"param_to_group_meta": dict(zip(("layer.0.weight", "layer.0.bias"), groups, strict=True))}
    dcp.save(state, checkpoint_id=tmp_path / "iter_0000030", no_dist=True)
    assert_same_rates(rates_of(lrshim.read(tmp_path / "iter_0000030"), 50), Run(MEGATRON, OTHER, stock).take(80)[30:])
    out = as_json("convert", source, "--to", "megatron", "--into", tmp_path / "iter_0000030", "-o", tmp_path / "out")
    dcp.load(state, checkpoint_id=tmp_path / "out", no_dist=True)
    state["optimizer"] = {"optimizer": {"param_groups": groups}} if fsdp else state["optimizer"]
    assert_same_rates(resumed_megatron(state, out["launch"]).take(14), source_rates())
    assert state["args"].lr == 1e-3


def test_megatron_weights_alone_get_the_fresh_flags(source, tmp_path):
    folder = tmp_path / "weights/release/mp_rank_00"
    folder.mkdir(parents=True)
    torch.save({"model": {"weight": torch.ones(2)}}, folder / "model_optim_rng.pt")
    (tmp_path / "weights/latest_checkpointed_iteration.txt").write_text("release")
    message = refusal("convert", source, "--to", "megatron", "--into", tmp_path / "weights", "-o", tmp_path / "out")
    assert "--lr-warmup-iters -6 --lr-decay-iters 14" in message
    assert "lrshim.resume" in message
    assert finding_codes(tmp_path / "weights") == ["scheduler-skipped"]
    assert "no scheduler state" in refusal("inspect", tmp_path / "weights")


def test_carry_into_megatron(tmp_path):
    source = Run("transformers.get_polynomial_decay_schedule_with_warmup", lengths(2, 30, power=2.0)).after(9)
    torch.save(source.scheduler.state_dict(), tmp_path / "state.pt")
    target = save_megatron(tmp_path / "target")
    as_json("convert", tmp_path / "state.pt", "--to", "megatron", "--carry", "--into", target, "-o", tmp_path / "out")
    state = torch.load(tmp_path / "out/iter_0000009/mp_rank_00/model_optim_rng.pt", weights_only=False)
    run = Run(MEGATRON, SOURCE)
    run.optimizer.load_state_dict(state["optimizer"]["optimizer"])
    run.scheduler.load_state_dict(state["opt_param_scheduler"])
    assert_same_rates(run.take(30), source.take(30))
    assert run.values("weight_decay") == [0.1, 0.0]


def booster_run(name, settings, lr):
    from colossalai.booster import Booster

    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.AdamW([{"params": [model.weight]}, {"params": [model.bias]}], lr=lr)
    return Booster(), model, optimizer, stock(name)(optimizer, **settings)


def updates(model, optimizer, step, count):
    used = watch(optimizer, [])
    for _ in range(count):
        model(torch.ones(2)).sum().backward()
        step()
    return list(used)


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


def bmtrain_manager(name, settings):
    import bmtrain

    class Adam(torch.optim.Adam):
        def state_dict(self, gather=False):
            return super().state_dict()

    model = torch.nn.Linear(2, 1)
    optimizer, manager = Adam(model.parameters()), bmtrain.optim.OptimManager(grad_scale=1)
    manager.add_optimizer(optimizer, stock(name)(optimizer, **settings))
    return model, optimizer, manager


@mock.patch("torch.cuda.current_stream", mock.Mock())
def test_bmtrain_optim_manager(tmp_path):
    import bmtrain

    linear = {**SOURCE, "lr_decay_style": "linear"}
    source = save_megatron(tmp_path / "source", megatron_state(10, linear))
    with mock.patch.dict(bmtrain.config, load_stream=mock.Mock()):
        model, optimizer, manager = bmtrain_manager(
            "bmtrain.Noam", {"start_lr": 0.01, "warmup_iter": 3, "end_iter": 20}
        )
        updates(model, optimizer, manager.step, 7)
        (tmp_path / "run").mkdir()
        for rank in range(2):
            torch.save(manager.state_dict(), tmp_path / f"run/model.rank-{rank}.opt")
        assert "the saved rate agrees with bmtrain.Noam" in refusal("inspect", tmp_path / "run")
        assert "is not what the run used" in refusal("inspect", tmp_path / "run", "--scheduler", "bmtrain.Cosine")
        state = lrshim.read(tmp_path / "run/model.rank-0.opt", scheduler="bmtrain.Noam")
        assert_same_rates(rates_of(state, 13), updates(model, optimizer, manager.step, 13))

        out = as_json("convert", source, "--to", "bmtrain", "--into", tmp_path / "run", "-o", tmp_path / "out")
        for rank in range(2):
            model, optimizer, manager = bmtrain_manager(out["scheduler"], out["settings"])
            manager.load_state_dict(torch.load(tmp_path / f"out/model.rank-{rank}.opt"))
            used = updates(model, optimizer, manager.step, 14)
            assert_same_rates(used, rates_of(lrshim.read(source), 14))
            assert_same_rates(used, Run(MEGATRON, linear, stock).take(24)[10:])


@pytest.mark.filterwarnings("ignore::UserWarning:torch")
@pytest.mark.parametrize("backend", ["fsdp", "deepspeed"])
def test_accelerate_with_its_optimizer_saved_by_another_backend(backend, source, tmp_path):
    run, folder = Run("transformers.get_linear_schedule_with_warmup", lengths(2, 30)).after(5), tmp_path / "run"
    (folder / "pytorch_model").mkdir(parents=True)
    torch.save(run.scheduler.state_dict(), folder / "scheduler.bin")
    saved, engine_file = {"optimizer": run.optimizer.state_dict()}, "pytorch_model/mp_rank_00_model_states.pt"
    if backend == "fsdp":
        dcp.save(saved, checkpoint_id=folder / "optimizer_0", no_dist=True)
    else:
        torch.save(saved, folder / engine_file)
    assert finding_codes(folder, "--processes", 1) == []
    as_json("convert", source, "--to", "transformers", "--to-processes", 1, "--into", folder, "-o", tmp_path / "out")
    if backend == "fsdp":
        dcp.load(saved, checkpoint_id=tmp_path / "out/optimizer_0", no_dist=True)
    else:
        saved = torch.load(tmp_path / "out" / engine_file)
    assert_same_rates([[group["lr"] for group in saved["optimizer"]["param_groups"]]], source_rates()[:1])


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
