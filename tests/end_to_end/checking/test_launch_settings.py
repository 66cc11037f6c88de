"""`check` holds a launch to all that decides the run, and a conversion records what its launch must have."""

import json
import shutil

import pytest
import torch
import yaml

from loops.shared_job import model_for
from support import loops, megatron_moves, moves
from support.checkpoints import train
from support.commands import ROOT, as_json, finding_codes, fingerprint, lrshim_cli, refusal
from support.own_script import record_of

pytestmark = pytest.mark.xdist_group("moves")
RUN = {"learning_rate": 1e-3, "max_steps": 24, "warmup_steps": 2, "per_device_train_batch_size": 8}
RUN |= {"max_grad_norm": 0.5, "seed": 7, "save_steps": 10, "logging_steps": 2}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A run's folder, interrupted after checkpoint-10."""
    folder = tmp_path_factory.mktemp("trainer") / "run"
    train(folder, model=model_for({}), **RUN)
    for step in (20, 24):
        shutil.move(folder / f"checkpoint-{step}", folder.with_name(f"later-{step}"))
    return folder


def command(checkpoint, arguments, runner="python"):
    arguments = {"resume_from_checkpoint": checkpoint, **arguments}
    texts = {key: json.dumps(value) if isinstance(value, dict) else value for key, value in arguments.items()}
    flags = [word for key, text in texts.items() if text is not None for word in (f"--{key}", *str(text).split("  "))]
    return ["--", *runner.split(), "train.py", *flags]


def codes(checkpoint, arguments, *flags, runner="python"):
    return finding_codes(checkpoint, *flags, *command(checkpoint, arguments, runner))


def samples_used(folder, resume=None, **arguments):
    """The first token of each sample, by optimizer step. It takes 8 values, so a step's multiset tells steps apart."""
    model, seen = model_for({}), []
    model.register_forward_pre_hook(
        lambda _, args, kwargs: seen.extend(kwargs["input_ids"][:, 0].tolist()), with_kwargs=True
    )
    train(folder, resume, model=model, **arguments)
    return seen


@pytest.mark.parametrize(
    ("change", "code", "right"),
    [
        ({"per_device_train_batch_size": 16}, "batch-changed", "to 8"),
        ({"gradient_accumulation_steps": 2}, "batch-changed", "to 8"),
        ({"max_grad_norm": 2.0}, "clipping-changed", "max_grad_norm to 0.5"),
        ({"max_grad_norm": None}, "clipping-changed", "max_grad_norm to 0.5"),
        ({"seed": 8}, "data-changed", "seed to 7"),
        ({"seed": None}, "data-changed", "seed to 7"),
        ({"data_seed": 3}, "data-changed", "data_seed to None"),
        ({"ignore_data_skip": True}, "data-changed", "Unset ignore_data_skip"),
        ({"bf16": True}, "precision-changed", "Unset bf16"),
        ({"save_steps": 4}, "setting-ignored", "--interval save=4"),
        ({"logging_steps": 0.5}, "setting-ignored", "--interval log=12"),
    ],
)
def test_a_setting_that_changes_the_run_is_a_finding_with_the_right_value(change, code, right, run):
    checkpoint = run / "checkpoint-10"
    assert codes(checkpoint, RUN) == []
    words = ["check", checkpoint, "--json", *command(checkpoint, {**RUN, **change})]
    (finding,) = json.loads(lrshim_cli(*words, status=1).stdout)["findings"]
    assert finding["code"] == code and right in finding["fix"]
    if code != "setting-ignored":
        assert codes(checkpoint, {**RUN, **change}, "--ignore", code) == []


def test_the_same_global_batch_on_other_processes_is_the_same_run(run):
    checkpoint, split = run / "checkpoint-10", {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    assert codes(checkpoint, {**RUN, **split}, runner="torchrun --nproc_per_node 2") == []
    assert codes(checkpoint, RUN, runner="torchrun --nproc_per_node 2") == ["batch-changed"]


def test_what_the_launch_does_not_show_is_asked_even_by_a_quiet_check(run, tmp_path):
    checkpoint, quiet = run / "checkpoint-10", ["check", run / "checkpoint-10", "--quiet"]
    for load in (None, "/mnt/elsewhere/checkpoint-10"):
        launch = command(load, RUN)
        assert "--ignore other-checkpoint" in refusal(*quiet, *launch)
        assert lrshim_cli(*quiet, "--ignore", "other-checkpoint", *launch).output == ""
    (tmp_path / "a.yaml").write_text(yaml.safe_dump({**RUN, "resume_from_checkpoint": str(checkpoint)}))
    assert "--to-processes" in refusal(*quiet, "--config", tmp_path / "a.yaml")
    assert lrshim_cli(*quiet, "--config", tmp_path / "a.yaml", "--to-processes", 1).output == ""
    assert finding_codes(checkpoint, "--config", tmp_path / "a.yaml", "--to-processes", 2) == ["batch-changed"]


def test_a_runs_folder_stands_for_its_latest_checkpoint(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    latest = {**RUN, "resume_from_checkpoint": True, "output_dir": copy}
    assert codes(copy / "checkpoint-10", latest) == []
    shutil.copytree(run.with_name("later-20"), copy / "checkpoint-20")
    assert "other-checkpoint" in codes(copy / "checkpoint-10", latest)
    assert codes(copy / "checkpoint-20", latest) == []


@pytest.mark.parametrize(
    ("name", "limit", "loses"),
    [("checkpoint-10", None, True), ("checkpoint-20", None, False), ("checkpoint-20", 1, True), ("copy", 2, True)],
)
def test_a_launch_that_destroys_checkpoints_is_the_one_that_is_reported(name, limit, loses, run, tmp_path):
    folder = shutil.copytree(run, tmp_path / "run")
    shutil.copytree(run.with_name("later-20"), folder / "checkpoint-20")
    checkpoint = shutil.copytree(folder / "checkpoint-20", tmp_path / name) if name == "copy" else folder / name
    found = codes(checkpoint, {**RUN, "output_dir": folder, "save_total_limit": limit})
    before = {path: path.stat().st_mtime_ns for path in folder.glob("*/optimizer.pt")}
    train(folder, checkpoint, model=model_for({}), **RUN, save_total_limit=limit)
    assert any(not path.exists() or path.stat().st_mtime_ns != time for path, time in before.items()) == loses
    assert found == (["overwrites-checkpoints"] if loses else [])


def test_a_requeue_that_rotates_as_before_is_fine(tmp_path):
    train(tmp_path, **RUN, save_total_limit=2)
    shutil.rmtree(tmp_path / "checkpoint-24")
    assert codes(tmp_path / "checkpoint-20", {**RUN, "output_dir": tmp_path, "save_total_limit": 2}) == []


def test_a_larger_batch_overwrites_nothing_and_repeats_no_sample(run, tmp_path):
    folder, out = shutil.copytree(run, tmp_path / "run"), tmp_path / "out"
    before, launch = fingerprint(folder), as_json("replan", folder, "--to-batch-size", 16, "-o", out)["launch"]
    assert record_of(out)["launch"] == launch and record_of(out)["requires"]["batch_size"] == 16
    arguments = {**RUN, "output_dir": folder, **launch}
    assert codes(out, arguments) == []
    assert codes(out, {**arguments, "output_dir": folder}) == ["overwrites-checkpoints"]
    assert "batch-changed" in codes(out, {**arguments, "gradient_accumulation_steps": 1})

    unbroken, saves_to = samples_used(tmp_path / "unbroken", **RUN), arguments.pop("output_dir")
    assert samples_used(saves_to, out, **arguments) == unbroken[80:]
    assert fingerprint(folder) == before
    # Its own saves remember why the optimizer has made more steps than the loop has counted.
    assert finding_codes(f"{saves_to}/checkpoint-10") == []


def weights_of(checkpoint, folder):
    return shutil.copytree(
        checkpoint, folder, ignore=lambda _, names: set(names) - {"config.json", "model.safetensors"}
    )


def test_the_sources_intervals_and_data_order_go_on(run, tmp_path):
    into, out = weights_of(run / "checkpoint-10", tmp_path / "weights"), tmp_path / "out"
    done = as_json("convert", run, "--to", "transformers", "--into", into, "--to-processes", 1, "-o", out)
    assert "goes on where the source left it" in " ".join(done["notes"]) and codes(out, done["launch"]) == []
    seen = samples_used(tmp_path / "next", out, **{"save_steps": 500, "logging_steps": 500, **done["launch"]})
    assert seen == samples_used(tmp_path / "unbroken", **RUN)[80:]
    state = json.loads((tmp_path / "next/checkpoint-20/trainer_state.json").read_text())
    assert [row["step"] for row in state["log_history"]] == list(range(2, 21, 2))


def test_an_interval_can_be_set_without_editing_a_file(run, tmp_path):
    as_json("replan", run, "--interval", "save=4", "-o", tmp_path / "out")
    assert codes(tmp_path / "out", {**RUN, "save_steps": 4}) == []
    train(tmp_path / "next", tmp_path / "out", model=model_for({}), **{**RUN, "save_steps": 4})
    assert {path.name for path in (tmp_path / "next").iterdir()} == {f"checkpoint-{n}" for n in (12, 16, 20, 24)}
    assert "Give save, log or eval" in refusal("replan", run, "--interval", "safe=4")


def test_a_launch_is_held_to_the_record_of_a_conversion(tmp_path):
    source, out = megatron_moves.saved("llama"), tmp_path / "out"
    done = source.convert("transformers", source.weights, out, "--data-order", "unknown")
    assert "Only the count of samples moves" in " ".join(done["notes"])
    assert json.loads((out / "trainer_state.json").read_text())["save_steps"] == moves.AT
    launch = {**done["launch"], "per_device_train_batch_size": 6}
    assert codes(out, launch, runner="torchrun --nproc_per_node 2") == []
    assert codes(out, launch) == ["batch-changed"]
    assert codes(out, {**launch, "max_grad_norm": None}, "--to-processes", 2) == ["clipping-changed"]
    assert codes(out, {**launch, "adam_beta2": 0.999}, "--to-processes", 2) == ["setting-ignored"]
    assert "cannot be split" in refusal(
        "convert", source.folder, "--to", "hf", "--into", source.weights, "--to-processes", 5, "-o", tmp_path / "no"
    )


def test_clipping_that_the_source_does_not_record_must_be_stated(tmp_path):
    source, out = moves.saved("own_file"), tmp_path / "out"
    launch = source.convert("transformers", source.weights, out, "--model-order")["launch"]
    assert "max_grad_norm" in refusal("check", out, *command(out, launch))
    assert codes(out, {**launch, "max_grad_norm": 0}) == []


def test_accelerates_lengths_are_for_a_number_of_processes(tmp_path):
    source, out = moves.saved("trainer", 2, model="llama"), tmp_path / "out"
    done = source.convert("accelerate", source.weights, out, "--to-processes", 2)
    assert record_of(out)["requires"]["processes"] == 2
    arguments = {"learning_rate": 2e-2, "lr_scheduler_type": "cosine", "max_grad_norm": 0}
    arguments |= {
        "warmup_steps": done["settings"]["num_warmup_steps"],
        "max_steps": done["settings"]["num_training_steps"],
    }
    for count, found in ((2, False), (4, True)):
        launch = {**arguments, "per_device_train_batch_size": 12 // count}
        assert ("processes-changed" in codes(out, launch, runner=f"accelerate launch --num_processes {count}")) == found


def test_a_requeue_that_loads_the_converted_folder_again_is_reported(run, tmp_path):
    into, out = weights_of(run / "checkpoint-10", tmp_path / "weights"), tmp_path / "out"
    launch = {**RUN, **as_json("convert", run, "--to", "transformers", "--into", into, "-o", out)["launch"]}
    assert codes(out, {**launch, "output_dir": out}) == []
    train(out, out, model=model_for({}), **launch)
    assert codes(out, {**launch, "output_dir": out}) == ["overwrites-checkpoints"]


def test_what_changes_nothing_is_no_finding(run, tmp_path):
    folder = shutil.copytree(run, tmp_path / "run")
    (folder / "checkpoint-20").mkdir()  # as after an interrupted save
    assert codes(folder / "checkpoint-10", {**RUN, "output_dir": folder, "data_seed": 7}) == []
    assert samples_used(tmp_path / "a", **RUN, data_seed=7) == samples_used(tmp_path / "b", **RUN)


def test_trainers_best_checkpoint_goes_on(run, tmp_path):
    source = shutil.copytree(run / "checkpoint-10", tmp_path / "source")
    state = {**json.loads((source / "trainer_state.json").read_text()), "best_metric": 0.25, "best_global_step": 5}
    (source / "trainer_state.json").write_text(json.dumps(state))
    out = as_json("convert", source, "--to", "hf", "--into", weights_of(source, tmp_path / "w"), "-o", tmp_path / "out")
    train(tmp_path / "next", tmp_path / "out", model=model_for({}), **out["launch"])
    assert json.loads((tmp_path / "next/checkpoint-20/trainer_state.json").read_text())["best_metric"] == 0.25


def test_past_an_epoch_the_count_of_samples_is_not_claimed_to_be_exact(run):
    notes = " ".join(as_json("replan", run, "--to-batch-size", 4)["notes"])
    assert "use_samples" in notes and "where the source left it" not in notes


def test_a_carried_curve_runs_for_the_runs_own_length(tmp_path):
    source = moves.saved("own_file", scheduler="torch.StepLR", settings={"step_size": 4})
    into = ["--into", source.weights, "--model-order", "--carry", "--until", 14, "-o", tmp_path / "out"]
    launch = as_json("convert", source.folder, "--to", "transformers", *into)["launch"]
    assert launch["max_steps"] - json.loads((tmp_path / "out/trainer_state.json").read_text())["global_step"] == 8


def test_a_stored_record_still_holds_a_launch(tmp_path):
    folder = shutil.copytree(ROOT / "tests/data/stored/launch-1", tmp_path / "out")
    arguments = {**record_of(folder)["launch"], "per_device_train_batch_size": 12, "max_grad_norm": 0}
    assert codes(folder, arguments, "--processes", 1) == []
    assert codes(folder, {**arguments, "fp16": True}, "--processes", 1) == ["precision-changed"]
    (folder / "lrshim-launch.json").write_text(json.dumps({**record_of(folder), "version": 9}))
    assert "Upgrade lrshim" in refusal("check", folder, "--processes", 1, *command(folder, arguments))


def test_master_weights_are_not_rounded_again(tmp_path):
    source, out = moves.saved("engine", 2, stage=1, dump=True, launch={"bf16": {"enabled": True}}), tmp_path / "out"
    launch = source.convert("transformers", source.weights, out, "--to-processes", 1)["launch"]
    assert codes(out, {**launch, "dtype": "float32"}) == []
    assert codes(out, {**launch, "dtype": "bfloat16"}) == codes(out, {**launch, "bf16": False}) == ["precision-changed"]


def test_a_launch_that_does_not_carry_the_curve_is_not_passed(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    launch = {**RUN, **as_json("replan", run, "--decay", "1-sqrt", "--carry", "-o", "out")["launch"]}
    (tmp_path / "train.py").write_text("# CarryCallback()\ntrainer = Trainer(model, args)\n")
    assert "CarryCallback" in refusal("check", "out", "--quiet", *command("out", launch))
    assert codes("out", launch, "--ignore", "carry-lost") == []
    (tmp_path / "train.py").write_text("trainer = Trainer(model, args, callbacks=[CarryCallback()])\n")
    assert codes("out", launch) == []


@pytest.mark.parametrize(
    ("change", "found"),
    [
        ({"lora_r": 3, "lora_target_modules": "v_proj  q_proj  o_proj", "lora_alpha": 8}, []),
        ({"lora_r": 4}, ["load-fails"]),
        ({"lora_rank": 3, "lora_target": "q_proj,v_proj"}, ["load-fails"]),
        ({"lora_alpha": 16}, ["model-changed"]),
    ],
)
def test_an_adapters_settings(change, found, tmp_path):
    import peft

    train(tmp_path / "run", model=model_for({"model": "lora"}), **RUN)
    assert codes(tmp_path / "run/checkpoint-20", {**RUN, **change}) == found
    if found == ["load-fails"]:
        config = peft.LoraConfig(
            r=change.get("lora_r", 3), target_modules=change.get("lora_target", "q_proj,v_proj,o_proj").split(",")
        )
        with pytest.raises((RuntimeError, ValueError)):
            train(
                tmp_path / "next",
                tmp_path / "run/checkpoint-20",
                model=peft.get_peft_model(model_for({}), config),
                **RUN,
            )


def emptied(path):
    path.write_bytes(b"")


def shortened(path):
    path.write_bytes(path.read_bytes()[:-9])


@pytest.mark.parametrize("damage", [emptied, shortened, lambda path: path.unlink()])
def test_each_file_that_trainer_cannot_resume_without(damage, run, tmp_path):
    whole = shutil.copytree(run / "checkpoint-10", tmp_path / "whole", ignore=shutil.ignore_patterns("*.safetensors"))
    model_for({"weights": run / "checkpoint-10"}).save_pretrained(whole, max_shard_size="10KB")
    assert finding_codes(whole) == []
    optional = {"rng_state.pth", "config.json"} if damage not in (emptied, shortened) else set()
    for name in {path.name for path in whole.iterdir()} - {"generation_config.json", "training_args.bin"} - optional:
        copy = shutil.copytree(whole, tmp_path / name)
        damage(copy / name)
        report = as_json("check", copy, status=1)
        assert report["findings"][0]["code"] in ("file-damaged", "scheduler-skipped"), name


@pytest.mark.parametrize(
    ("loop", "ranks", "options", "name"),
    [
        ("accelerated", 2, {}, "model.safetensors"),
        ("trainer", 2, {"model": "llama"}, "rng_state_1.pth"),
        ("trainer", 2, {"model": "lora"}, "adapter_model.safetensors"),
        ("booster", 1, {}, "model/pytorch_model-00002.bin"),
        ("fsdp", 3, {"form": "SHARDED_STATE_DICT"}, "pytorch_model_fsdp_0/__1_0.distcp"),
        ("engine", 3, {"stage": 1}, "global_step6/zero_pp_rank_1_mp_rank_00_optim_states.pt"),
    ],
)
@pytest.mark.parametrize("damage", [shortened, lambda path: path.unlink()])
def test_the_same_in_other_layouts(loop, ranks, options, name, damage, tmp_path):
    source = moves.saved(loop, ranks, **options)
    copy = shutil.copytree(source.folder, tmp_path / "copy")
    assert finding_codes(copy, *source.facts) == []
    damage(copy / name)
    (finding,) = as_json("check", copy, *source.facts, status=1)["findings"]
    assert finding["code"] == "file-damaged" and name in finding["cause"]


@pytest.mark.parametrize(
    ("change", "code"),
    [
        ("--clip-grad 1", "clipping-changed"),
        ("--seed 5", "data-changed"),
        ("--seq-length 4", "data-changed"),
        ("--bf16", "precision-changed"),
        ("--save {run}", "overwrites-checkpoints"),
    ],
)
def test_megatrons_settings(change, code, tmp_path):
    folder = shutil.copytree(megatron_moves.saved("llama").folder, tmp_path / "run")
    launch = [
        "--",
        "torchrun",
        "pretrain_gpt.py",
        *loops.words(megatron_moves.SETUP, megatron_moves.RUN, "--load", folder),
    ]
    shutil.copytree(folder / "iter_0000006", folder / "iter_0000012")
    assert finding_codes(folder, *launch) == []
    assert finding_codes(folder, *launch, *change.format(run=folder).split()) == [code]


def test_megatrons_flags_for_a_moved_optimizer(tmp_path):
    source, out = moves.saved("trainer", model="as megatron's llama"), tmp_path / "out"
    done = source.convert("megatron", megatron_moves.converted("llama", source.weights, tmp_path / "in"), out)

    def found(folder, launch):
        return finding_codes(
            folder, "--", "torchrun", "pretrain_gpt.py", *loops.words(megatron_moves.SETUP, launch, "--load", folder)
        )

    assert found(out, done["launch"]) == []
    launch = {**done["launch"], "--use-distributed-optimizer": None}
    assert found(out, launch) == ["load-fails"]
    with pytest.raises(loops.LaunchError):
        megatron_moves.in_megatron("llama", out, {"launch": launch})
    assert found(out, {**done["launch"], "--padded-vocab-size": None}) == ["model-changed"]
    # A later save into the same folder outdates the record, and the flag that skips the random state.
    megatron_moves.in_megatron("llama", out, done, f"--save {out} --save-interval 8", save_at=8)
    assert found(out, done["launch"]) == ["random-state-skipped"]
    assert found(out, {**done["launch"], "--no-load-rng": None}) == []


@pytest.mark.parametrize(
    ("change", "code"),
    [
        ({"train_batch_size": 24}, "batch-changed"),
        ({"gradient_clipping": 1.0}, "clipping-changed"),
        ({"bf16": {"enabled": True}}, "precision-changed"),
    ],
)
def test_deepspeeds_settings(change, code, tmp_path):
    folder, config = moves.saved("engine", 3, stage=1).folder, tmp_path / "ds.json"
    own = torch.load(next(folder.glob("*/mp_rank_00_model_states.pt")), weights_only=False)["ds_config"]
    config.write_text(json.dumps(own))
    assert "--to-processes" in refusal("check", folder, "--quiet", "--config", config)
    assert finding_codes(folder, "--config", config, "--to-processes", 3) == []
    config.write_text(json.dumps({**own, **change}))
    assert finding_codes(folder, "--config", config, "--to-processes", 3) == [code]
