"""Megatron's files: damaged ones, and those of releases and launchers whose loops cannot run in the tests."""

import json
import shlex

import pytest
import torch
import torch.distributed.checkpoint as dcp
import yaml

import lrshim
from support.commands import as_json, finding_codes, refusal
from support.loops import LaunchError
from support.megatron import DECOUPLED, FOUR_RANKS, PER_RANK, USE_CHECKPOINT, damage, saved
from support.runs import Run, stock
from support.schedules import DATA, MEGATRON, assert_same_rates, megatron_settings, rates_of

LOADS_IT = ["--ignore", "other-checkpoint"]
FSDP = (
    "--ckpt-format fsdp_dtensor --use-megatron-fsdp --use-distributed-optimizer --untie-embeddings-and-output-weights"
)
RANK_FILE = "iter_0000010/mp_rank_00/model_optim_rng.pt"


def test_every_rank_takes_the_schedule_and_other_iterations_are_left_out(tmp_path):
    target, source = saved(setup=FOUR_RANKS, ranks=4), saved(at=19)
    target.copy(tmp_path / "run").joinpath("iter_0000005").mkdir()
    out = as_json("convert", source.folder, "--to", "megatron", "--into", tmp_path / "run", "-o", tmp_path / "out")
    assert [path.name for path in (tmp_path / "out").glob("iter_*")] == ["iter_0000019"]
    assert_same_rates(target.launch(out["launch"], tmp_path / "out").rates(), source.rest)


@pytest.mark.parametrize("gone", ["mp_rank_01_001", "mp_rank_00_001/model_optim_rng.pt"])
def test_a_missing_rank_is_named(gone, tmp_path):
    folder = saved(setup=FOUR_RANKS, ranks=4).copy(tmp_path / "run") / "iter_0000010"
    (folder / gone).rename(tmp_path / "elsewhere")
    assert f"{gone[:14]}/model_optim_rng.pt: This rank's file is missing" in refusal("inspect", folder)


def test_ranks_that_disagree(tmp_path):
    root = saved(setup=FOUR_RANKS, ranks=4).copy(tmp_path)
    damage(root / "iter_0000010/mp_rank_01_000/model_optim_rng.pt", ["opt_param_scheduler"], num_steps=72)
    assert "mp_rank_01_000/model_optim_rng.pt: The ranks disagree" in refusal("inspect", root)
    assert finding_codes(root) == ["ranks-disagree"]


def test_the_sidecar_outranks_the_tracker(tmp_path):
    (saved().copy(tmp_path) / "latest_checkpointed_iteration.txt").write_text("999")
    assert lrshim.read(tmp_path).step == 10


@pytest.mark.xdist_group("0.17.1")
def test_a_checkpoint_that_is_already_loaded():
    run = saved(release="0.17.1")
    state = lrshim.read(torch.load(run.folder / RANK_FILE, weights_only=False))
    assert_same_rates(rates_of(state, state.horizon - state.step), run.rest)


def test_megatron_fsdp(tmp_path):
    run, source = saved({"--lr": 5e-4}, FSDP), saved(at=19)
    assert_same_rates(rates_of(lrshim.read(run.folder), 14), run.rest)
    assert_same_rates(run.take(source.folder, tmp_path).rates(), source.rest)
    # Unlike the other optimizers, it does not look for its groups by their bounds.
    changed = {**run.schedule, "--lr": 1e-3, USE_CHECKPOINT: True}
    assert_same_rates(run.advised(changed, tmp_path).rates(), run.rest)


@pytest.mark.filterwarnings("ignore::UserWarning:torch")
def test_torch_dcp_which_0_21_saves_and_cannot_load(tmp_path):
    run = saved({"--lr": 5e-4}, "--ckpt-format torch_dcp --use-torch-fsdp2 --untie-embeddings-and-output-weights")
    with pytest.raises(LaunchError, match="is_loading"):
        run.launch(run.schedule)
    assert_same_rates(rates_of(lrshim.read(run.folder), 14), run.rest)
    out = as_json("convert", saved(at=19).folder, "--to", "megatron", "--into", run.folder, "-o", tmp_path / "out")
    resumed = Run(MEGATRON, out["settings"], stock, groups=[{"max_lr": 0.0, "min_lr": 0.0}] * 2)
    groups = [{key: group[key] for key in ("lr", "max_lr", "min_lr")} for group in resumed.optimizer.param_groups]
    state = {"opt_param_scheduler": resumed.scheduler.state_dict(), "optimizer": {"param_groups": groups}}
    dcp.load(state, checkpoint_id=tmp_path / "out/iter_0000019", no_dist=True)
    for group, loaded in zip(resumed.optimizer.param_groups, state["optimizer"]["param_groups"], strict=True):
        group.update(loaded)
    resumed.scheduler.load_state_dict(state["opt_param_scheduler"])
    assert_same_rates(resumed.take(5), saved(at=19).rest)


def test_a_stored_torch_dist_sample():
    wsd = {"lr_decay_style": "WSD", "wsd_decay_steps": 320, "lr_wsd_decay_style": "minus_sqrt", "init_lr": 1e-5}
    expected = Run(MEGATRON, megatron_settings(min_lr=1e-4, lr_warmup_steps=80, lr_decay_steps=800, **wsd), stock)
    state = lrshim.read(DATA / "megatron-0.21-torch-dist")
    assert_same_rates(rates_of(state.at(0), 120), expected.take(120))
    assert (state.step, finding_codes(DATA / "megatron-0.21-torch-dist")) == (70, ["optimizer-missing"])


def before_0_16(groups, step=10):
    """No wheel up to 0.15 has the training loop, so these are its groups, on the real scheduler."""
    settings = megatron_settings(min_lr=1e-4, lr_warmup_steps=32, lr_decay_steps=192, wd_incr_steps=192)
    run = Run(MEGATRON, settings, stock, groups=[{"max_lr": 1e-3, "min_lr": 1e-4, **group} for group in groups])
    run.after(step)
    state = {"optimizer": run.optimizer.state_dict(), "opt_param_scheduler": run.scheduler.state_dict()}
    return state, run.take(14)


def test_older_megatrons_applied_lr_mult():
    state, rates = before_0_16([{}, {"lr_mult": 0.5}])
    assert_same_rates(rates_of(lrshim.read(state, batch_size=8), 14), rates)
    state["optimizer"]["param_groups"][1]["lr"] *= 0.5
    assert_same_rates(rates_of(lrshim.read(state, batch_size=8), 14), [[a, b / 2] for a, b in rates])


def test_up_to_0_15_the_embeddings_group_comes_first(tmp_path):
    state, rates = before_0_16([{"is_decoupled_lr": True, "max_lr": 3e-3, "min_lr": 2e-4}, {"is_decoupled_lr": False}])
    torch.save(state, source := tmp_path / "old.pt")
    facts = ["--batch-size", 8, "--until", 24]
    for plan in ([], ["--end", 24, "--decay", "linear"], ["--fresh"]):
        launch = as_json("convert", source, "--to", "megatron", *facts, *plan)["launch"]
        assert 2.9 < launch["--decoupled-lr"] / launch["--lr"] < 3.1
    assert (
        as_json("convert", source, "--to", "transformers", *facts, "--tolerance", 1)["launch"]["learning_rate"] == 1e-3
    )
    assert finding_codes(source, *facts) == []
    assert finding_codes(source, *facts, "--to-version", "0.21") == ["group-bounds"]
    resumed = saved(DECOUPLED, PER_RANK).take(source, tmp_path, *facts)
    assert_same_rates(resumed.rates(), [[main, embeddings, main] for embeddings, main in rates])


@pytest.fixture
def bridge(tmp_path):
    """Megatron-Bridge saves what 0.21 does, without `args`, and under its own name."""
    folder = saved().copy(tmp_path / "bridge")
    damage(folder / RANK_FILE, [], args=None)
    path = folder / "iter_0000010/run_config.yaml"
    config = yaml.safe_load(path.read_text().replace("megatron.training.config.container.Pretrain", "megatron.bridge."))
    config["optimizer"]["weight_decay"] = 0.5  # which its scheduler overwrites
    path.write_text(yaml.safe_dump(config))
    return folder, config


@pytest.mark.parametrize(
    ("section", "changes", "codes"),
    [
        ("train", {}, []),
        ("checkpoint", {"load_optim": False}, ["scheduler-skipped"]),
        ("checkpoint", {"finetune": True}, ["scheduler-skipped"]),
        ("scheduler", {"start_weight_decay": 0.2, "end_weight_decay": 0.2}, ["equality-check"]),
        ("scheduler", {"max_steps": 48}, ["equality-check"]),
    ],
)
def test_a_megatron_bridge_config(section, changes, codes, bridge, tmp_path):
    folder, config = bridge
    assert_same_rates(rates_of(lrshim.read(folder), 14), saved().rest)
    (tmp_path / "next.yaml").write_text(yaml.safe_dump({**config, section: {**config[section], **changes}}))
    assert finding_codes(folder, "--config", tmp_path / "next.yaml", *LOADS_IT) == codes


def test_into_megatron_bridge_prints_its_keys(bridge, tmp_path):
    folder, config = bridge
    source = saved({"--lr": 5e-4, "--weight-decay": 0.01, "--train-iters": 20})
    out = as_json("convert", source.folder, "--to", "megatron", "--into", folder, "-o", tmp_path / "out")
    for override in shlex.split(next(note for note in out["notes"] if "flags: " in note).partition("flags: ")[2]):
        key, _, value = override.partition("=")
        section, name = key.split(".")
        assert name in config[section]
        config[section][name] = json.loads(value)
    assert config["scheduler"]["start_weight_decay"] == 0.01
    (tmp_path / "next.yaml").write_text(yaml.safe_dump(config))
    assert finding_codes(tmp_path / "out", "--config", tmp_path / "next.yaml", *LOADS_IT) == []
    assert finding_codes(tmp_path / "out", "--config", tmp_path / "out/iter_0000010/run_config.yaml", *LOADS_IT) == []
    assert finding_codes(folder, "--config", tmp_path / "next.yaml") == ["equality-check"]
