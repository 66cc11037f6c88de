"""The real Trainer, as a source and as a target."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers

import lrshim
from lrshim.trainer import CarryCallback
from support.checkpoints import save_megatron, source_rates, tiny_model, train
from support.commands import as_json, finding_codes, fingerprint, lrshim_cli, refusal
from support.runs import Run, stock
from support.schedules import HF_LINEAR, MEGATRON, assert_same_rates, lengths, megatron_settings, rates_of

pytestmark = pytest.mark.xdist_group("trainer")

ARGUMENTS = {
    "learning_rate": 5e-4,
    "max_steps": 30,
    "warmup_ratio" if transformers.__version__ < "5" else "warmup_steps": 0.07,
    "lr_scheduler_type": "cosine",
    "weight_decay": 0.05,
}
NOAM = {"start_lr": 0.01, "warmup_iter": 4, "end_iter": 30}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trainer")
    return folder, train(folder, **ARGUMENTS)


@pytest.fixture
def source(tmp_path):
    return save_megatron(tmp_path / "source")


@pytest.fixture
def copy(run, tmp_path):
    return shutil.copytree(run[0] / "checkpoint-10", tmp_path / "checkpoint-10")


def test_as_a_source_from_a_checkpoint_or_from_the_runs_root(run):
    folder, used = run
    state = lrshim.read(folder / "checkpoint-10")
    assert_same_rates(rates_of(state, 20), used[10:])
    assert (state.until, state.batch_size, state.sources["num_warmup_steps"]) == (30, 8, "training_args.bin")
    assert lrshim.read(folder).step == 30


@pytest.mark.parametrize(("step", "codes"), [(10, []), (30, ["schedule-spent"])])
def test_a_checkpoint_is_healthy_until_its_run_ends(run, step, codes):
    assert finding_codes(run[0] / f"checkpoint-{step}", "--log", run[0] / "checkpoint-30/trainer_state.json") == codes


def test_as_a_target(run, source, tmp_path):
    target, before = run[0] / "checkpoint-20", fingerprint(run[0])
    out = as_json("convert", source, "--to", "transformers", "--into", target, "-o", tmp_path / "out")
    assert fingerprint(run[0]) == before
    assert_same_rates(train(tmp_path / "again", tmp_path / "out", **out["launch"]), source_rates())
    assert (
        torch.load(tmp_path / "out/training_args.bin", weights_only=False).lr_scheduler_type.value
        == "cosine_with_min_lr"
    )
    for resumed in (tmp_path / "out", tmp_path / "again/checkpoint-20"):
        assert finding_codes(resumed) == []
        lrshim_cli("diff", source, resumed)
    assert finding_codes(resumed, "--log", resumed) == []


def test_a_batch_size_that_the_files_disagree_on_is_asked_for(copy, tmp_path):
    train(tmp_path / "again", copy, **{**ARGUMENTS, "per_device_train_batch_size": 16})
    assert "--batch-size" in refusal("convert", tmp_path / "again/checkpoint-20", "--to", "megatron")


def test_the_log_of_an_earlier_launch_is_not_held_against_the_arguments(copy, tmp_path):
    used = train(tmp_path / "longer", copy, **{**ARGUMENTS, "max_steps": 40})
    (tmp_path / "longer/checkpoint-20/scheduler.pt").unlink()
    assert_same_rates(rates_of(lrshim.read(tmp_path / "longer/checkpoint-20"), 20), used[10:])


@pytest.mark.parametrize("peak", [5e-4, 1e-3])
def test_a_scheduler_that_trainer_was_handed_and_whose_warm_up_looks_alike(peak, copy):
    handed = Run(HF_LINEAR, lengths(3, 50), stock, [peak]).after(2)
    torch.save(handed.scheduler.state_dict(), copy / "scheduler.pt")
    torch.save(handed.optimizer.state_dict(), copy / "optimizer.pt")
    assert "--scheduler" in refusal("inspect", copy)
    assert_same_rates(rates_of(lrshim.read(copy, scheduler=HF_LINEAR, settings=lengths(3, 50)), 40), handed.take(40))


def test_the_callback_never_rewinds_a_carried_run(source, tmp_path):
    train(tmp_path / "a", callbacks=[CarryCallback(source)], max_steps=10)
    resume = {"resume": tmp_path / "a/checkpoint-10", "max_steps": 18}
    with pytest.raises(lrshim.LrshimError, match="at step 20"):
        train(tmp_path / "b", callbacks=[CarryCallback(source, to_batch_size=4)], **resume)
    settings = megatron_settings(min_lr=1e-4, lr_warmup_steps=32, lr_decay_steps=192)
    expected = Run(MEGATRON, settings, stock, batch=4).after(40).take(8)
    assert_same_rates(train(tmp_path / "c", callbacks=[CarryCallback(to_batch_size=4)], **resume), expected)


def test_into_weights_alone(source, tmp_path):
    tiny_model().save_pretrained(tmp_path / "weights")
    out = as_json(
        "convert",
        source,
        "--to",
        "transformers",
        "--into",
        tmp_path / "weights",
        "--no-optimizer",
        "-o",
        tmp_path / "out",
    )
    assert any("moments restart" in note for note in out["notes"])
    assert [group["weight_decay"] for group in torch.load(tmp_path / "out/optimizer.pt")["param_groups"]] == [0.1, 0.0]
    assert_same_rates(train(tmp_path / "again", tmp_path / "out", **out["launch"]), source_rates())
    assert lrshim.read(tmp_path / "again").step == 24


def test_a_model_that_needs_its_own_code_is_refused(source, tmp_path):
    tiny_model().save_pretrained(tmp_path / "weights")
    (tmp_path / "weights/config.json").write_text(
        '{"architectures": ["Custom"], "auto_map": {"AutoModel": "m.Custom"}}'
    )
    assert "CarryCallback" in refusal(
        "convert",
        source,
        "--to",
        "transformers",
        "--into",
        tmp_path / "weights",
        "--no-optimizer",
        "-o",
        tmp_path / "o",
    )


def test_without_an_optimizer_file_the_scheduler_is_skipped_until_converted(run, copy, tmp_path):
    (copy / "optimizer.pt").unlink()
    assert train(tmp_path / "stock", copy, **ARGUMENTS)[0] == [0, 0]
    assert finding_codes(copy) == ["scheduler-skipped"]
    out = as_json("convert", copy, "--to", "transformers", "--into", copy, "-o", tmp_path / "out")
    assert_same_rates(train(tmp_path / "again", tmp_path / "out", **out["launch"]), run[1][10:])


def test_with_no_scheduler_file_the_arguments_and_the_log_stand_in(run, copy):
    (copy / "scheduler.pt").unlink()
    assert_same_rates(rates_of(lrshim.read(copy), 20), run[1][10:])
    assert_same_rates(rates_of(lrshim.read(copy / "trainer_state.json"), 20, groups=2), run[1][10:])


@pytest.mark.parametrize("only_model", [False, True])
def test_the_callback_carries_through_saves_and_resumes(only_model, tmp_path):
    source = Run("bmtrain.Noam", NOAM, stock).after(7)
    callback = CarryCallback(source.scheduler.state_dict(), scheduler="bmtrain.Noam")
    expected, arguments = source.take(25), {"max_steps": 25, "save_only_model": only_model}
    assert_same_rates(train(tmp_path / "a", callbacks=[callback], **arguments), expected)
    assert_same_rates(train(tmp_path / "b", tmp_path / "a/checkpoint-10", [callback], **arguments), expected[10:])
    assert_same_rates(
        train(tmp_path / "c", tmp_path / "b/checkpoint-20", [CarryCallback()], **arguments), expected[20:]
    )
    assert_same_rates(rates_of(lrshim.read(tmp_path / "b/checkpoint-20"), 5), expected[20:])
    assert finding_codes(tmp_path / "b/checkpoint-20", "--log", tmp_path / "b/checkpoint-20") == []


def test_carry_into_a_checkpoint(copy, tmp_path):
    source = Run("cpm.WarmupStableExp", {"start_lr": 1e-3, "warmup_iter": 2, "drop_begin": 9, "drop_iter": 4}).after(7)
    torch.save(source.scheduler.state_dict(), tmp_path / "cpm.pt")
    command = [
        "convert",
        tmp_path / "cpm.pt",
        "--to",
        "transformers",
        "--until",
        20,
        "--into",
        copy,
        "-o",
        tmp_path / "out",
    ]
    lrshim_cli(*command, status=1)
    out = as_json(*command, "--carry")
    assert_same_rates(train(tmp_path / "again", tmp_path / "out", [CarryCallback()], **out["launch"]), source.take(13))


def test_a_scheduler_that_the_arguments_do_not_describe(copy):
    other = Run("transformers.get_inverse_sqrt_schedule", {"num_warmup_steps": 2}, stock, (5e-4, 5e-4)).after(10)
    torch.save(other.scheduler.state_dict(), copy / "scheduler.pt")
    (copy / "optimizer.pt").unlink()
    assert "is not what the run used" in refusal("inspect", copy)
    state = lrshim.read(copy, scheduler="transformers.inverse_sqrt", settings={"num_warmup_steps": 2})
    assert_same_rates(rates_of(state, 10), other.take(10))


def test_a_fact_that_contradicts_the_arguments_shows_both(copy):
    assert "was given as 9, but training_args.bin has 3" in refusal("inspect", copy, "--set", "num_warmup_steps=9")


@pytest.mark.parametrize(("global_step", "codes"), [(12, []), (5, ["position-ahead"]), (28, ["position-behind"])])
def test_the_position_is_the_schedulers_own(copy, global_step, codes):
    state = json.loads((copy / "trainer_state.json").read_text())
    (copy / "trainer_state.json").write_text(json.dumps({**state, "global_step": global_step}))
    assert lrshim.read(copy).step == 10
    assert finding_codes(copy) == codes


def test_two_ticks_an_update_are_named(copy):
    state = json.loads((copy / "trainer_state.json").read_text())
    (copy / "trainer_state.json").write_text(json.dumps({**state, "global_step": 5}))
    assert "2 scheduler steps per optimizer step" in as_json("check", copy, status=1)["findings"][0]["cause"]


@pytest.mark.filterwarnings("ignore::UserWarning:torch")
def test_fsdp_keeps_its_groups_in_a_distributed_checkpoint(copy, source, tmp_path):
    optimizer = torch.load(copy / "optimizer.pt")
    (copy / "optimizer.pt").unlink()
    dcp.save({"optimizer": optimizer}, checkpoint_id=copy / "optimizer_0", no_dist=True)
    assert finding_codes(copy) == []
    as_json("convert", source, "--to", "transformers", "--into", copy, "-o", tmp_path / "out")
    dcp.load({"optimizer": optimizer}, checkpoint_id=tmp_path / "out/optimizer_0", no_dist=True)
    assert_same_rates([[group["lr"] for group in optimizer["param_groups"]]], source_rates()[:1])


def test_the_wrong_framework_for_the_checkpoint(copy, tmp_path):
    source = save_megatron(tmp_path / "source")
    assert "format of transformers, which megatron does not write" in refusal(
        "convert", source, "--to", "megatron", "--into", copy, "-o", tmp_path / "o"
    )


def test_another_generation_of_the_same_framework(source, tmp_path):
    into = ["--into", source, "-o", tmp_path / "o"]
    message = refusal("convert", source, "--to", "megatron.AnnealingLR_v2", *into)
    assert "not of megatron.AnnealingLR. Give --to megatron.OptimizerParamScheduler" in message
    lrshim_cli("convert", source, "--to", "megatron.OptimizerParamScheduler", *into)


@pytest.mark.parametrize("name", ["optimizer.pt", "scheduler.pt", "training_args.bin"])
def test_a_dangling_link_is_not_taken_for_a_file_that_was_never_saved(name, copy, source, tmp_path):
    (copy / name).unlink()
    (copy / name).symlink_to("gone")
    assert f"{name}: The file is a link" in refusal(
        "convert", source, "--to", "transformers", "--into", copy, "-o", tmp_path / "o"
    )


def test_skipped_updates_stay_among_the_runs_iterations(copy, run, tmp_path):
    state = json.loads((copy / "trainer_state.json").read_text())
    (copy / "trainer_state.json").write_text(json.dumps({**state, "global_step": 12}))
    unbroken = train(tmp_path / "a", copy, **ARGUMENTS)
    out = as_json("convert", copy, "--to", "transformers", "--into", run[0] / "checkpoint-20", "-o", tmp_path / "out")
    assert finding_codes(tmp_path / "out") == []
    assert_same_rates(train(tmp_path / "b", tmp_path / "out", **out["launch"]), unbroken)


@pytest.mark.parametrize("sizes", [{}, {"tp_size": 2}, {"cp_size": 2, "tp_size": 2}, {"sp_size": 4}])
def test_ranks_that_share_their_samples_count_once(sizes, copy):
    from accelerate import ParallelismConfig
    from transformers import Trainer

    # A CPU cannot train like this, so Trainer's own sum is asked about the arguments of such a run.
    arguments = torch.load(copy / "training_args.bin", weights_only=False)
    arguments.parallelism_config = ParallelismConfig(**sizes)
    arguments.distributed_state = SimpleNamespace(num_processes=8)
    torch.save(arguments, copy / "training_args.bin")
    trainer = Trainer.__new__(Trainer)
    trainer.accelerator, trainer.model, trainer.is_deepspeed_enabled = arguments, None, False
    trainer._train_batch_size = arguments.per_device_train_batch_size
    assert lrshim.read(copy).batch_size == trainer.get_total_train_batch_size(arguments)
