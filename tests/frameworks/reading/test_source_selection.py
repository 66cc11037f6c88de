"""Which checkpoint of a run is read, and when Trainer's saved arguments do not describe the schedule."""

import json
import shutil
from functools import partial

import pytest
import torch
import transformers
from torch.optim.lr_scheduler import LambdaLR

import lrshim
from support.checkpoints import tiny_model, train
from support.commands import as_json, refusal, sets
from support.runs import Run, stock
from support.schedules import HF_LINEAR, assert_same_rates, lengths, rates_of

pytestmark = pytest.mark.xdist_group("sources")

ARGUMENTS = {"learning_rate": 1e-3, "lr_scheduler_type": "cosine", "warmup_steps": 8, "max_steps": 40}
LINEAR = ["--scheduler", HF_LINEAR, *sets(lengths(2, 30))]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    return folder, train(folder, save_steps=4, **ARGUMENTS)


@pytest.fixture
def copy(run, tmp_path):
    def copied(step, name="checkpoint", **fields):
        """A checkpoint whose arguments have more fields, as those of a subclass of TrainingArguments do."""
        folder = shutil.copytree(run[0] / f"checkpoint-{step}", tmp_path / name)
        arguments = torch.load(folder / "training_args.bin", weights_only=False)
        vars(arguments).update(fields)
        torch.save(arguments, folder / "training_args.bin")
        return folder

    return copied


@pytest.mark.parametrize(
    "field", [{"cosine_min_lr_ratio": 0.1}, {"min_lr": 1e-5}, {"lr_quadratic_warmup": True}, {"decay_steps": 9}]
)
def test_an_unknown_schedule_key_in_the_saved_arguments(field, copy, run, tmp_path):
    folder, (key,) = copy(4, **field), field
    for command in (["inspect"], ["check"], ["convert", "--to", "torch", "-o", tmp_path / "out.pt"]):
        assert f"--ignore {key}" in refusal(*command, folder)
    assert_same_rates(rates_of(lrshim.read(folder, ignore=[key]), 36, groups=2), run[1][4:])


def test_the_user_can_describe_what_the_unknown_key_does(copy, tmp_path):
    folder = copy(4, cosine_min_lr_ratio=0.1)
    floored = Run(
        "transformers.get_cosine_with_min_lr_schedule_with_warmup",
        {**lengths(8, 40), "min_lr_rate": 0.1},
        stock,
        [1e-3] * 2,
    )
    rest = floored.take(40)[4:]
    state = lrshim.read(folder, scheduler="transformers.cosine_with_min_lr", settings={"min_lr_rate": 0.1})
    assert_same_rates(rates_of(state, 36, groups=2), rest)
    config = tmp_path / "axolotl.yaml"
    config.write_text(base := "base_model: m\nlearning_rate: 1e-3\nwarmup_steps: 8\nmax_steps: 40\n")
    assert "cosine_min_lr_ratio" in refusal("inspect", folder, "--config", config)
    config.write_text(base + "cosine_min_lr_ratio: 0.1")
    assert_same_rates(rates_of(lrshim.read(folder, config=config), 36, groups=2), rest)


def test_ordinary_fields_raise_no_question(copy, run, tmp_path):
    seq2seq = vars(transformers.Seq2SeqTrainingArguments(str(tmp_path / "unused"), use_cpu=True))
    added = {key: value for key, value in seq2seq.items() if key.startswith(("generation", "predict_with", "sortish"))}
    unset = {"warmup_ratio": 0.0, "cosine_min_lr_ratio": None, "lr_quadratic_warmup": False}
    peaks = {"loraplus_lr_embedding": 1e-6, "mm_projector_lr": 2e-5, "embedding_learning_rate": 1e-5}
    folder = copy(4, **added, **unset, **peaks, ref_model_sync_steps=512, total_episodes=9, steps_per_generation=2)
    assert_same_rates(rates_of(lrshim.read(folder), 36, groups=2), run[1][4:])


def handed(folder, groups, make):
    """Run the real Trainer with an optimizer and a scheduler of the script's own."""
    model = tiny_model()
    parameters = list(model.parameters())
    optimizer = torch.optim.AdamW([{"params": parameters[i::groups]} for i in range(groups)], lr=1e-3)
    options = {**ARGUMENTS, "max_steps": 12, "save_steps": 2, "report_to": [], "disable_tqdm": True}
    data = [{"input_ids": torch.arange(4), "labels": torch.arange(4)}] * 8
    arguments = transformers.TrainingArguments(str(folder), use_cpu=True, **options)
    transformers.Trainer(model, arguments, train_dataset=data, optimizers=(optimizer, make(optimizer))).train()


@pytest.mark.parametrize(
    ("groups", "make"),
    [
        (1, partial(transformers.get_linear_schedule_with_warmup, **lengths(8, 12))),
        (2, partial(LambdaLR, lr_lambda=lambda step: min(1, step / 8))),
    ],
)
def test_a_handed_scheduler_in_its_warm_up_is_a_question(groups, make, tmp_path):
    handed(tmp_path, groups, make)
    assert "Trainer was handed" in refusal("inspect", tmp_path / "checkpoint-4")


def test_a_handed_optimizer_alone_is_confirmed_by_the_decay(tmp_path):
    handed(tmp_path, 1, lambda optimizer: None)
    assert as_json("inspect", tmp_path / "checkpoint-10")["next_lr"] == pytest.approx([5e-4])
    assert as_json("inspect", tmp_path / "checkpoint-4", "--scheduler", "transformers.cosine")["next_lr"] == [5e-4]


@pytest.mark.parametrize(("release", "lag", "step"), [("4.46.3", 1, 19), ("4.50.1", 2, 18), ("4.57.1", 2, 19)])
@pytest.mark.parametrize("with_config", [False, True])
def test_skipped_updates_in_a_log_that_stands_in(release, lag, step, with_config, copy, run, tmp_path):
    folder = copy(20, fp16=True)
    for name in ("scheduler.pt", "optimizer.pt"):
        (folder / name).unlink()
    state = json.loads((folder / "trainer_state.json").read_text())
    state["log_history"] = [{"step": at, "learning_rate": run[1][at - lag][0]} for at in range(10, 21)]
    (folder / "trainer_state.json").write_text(json.dumps(state))
    (folder / "config.json").write_text(json.dumps({"transformers_version": release}))
    (tmp_path / "a.json").write_text(json.dumps(ARGUMENTS))
    config = ["--config", tmp_path / "a.json"] if with_config else []
    assert as_json("inspect", folder, *config)["next_lr"] == pytest.approx(run[1][step][:1])


# A run's folder


@pytest.mark.parametrize("name", ["checkpoint-last", "latest", "final_model", "checkpoint_3", "epoch_1"])
@pytest.mark.parametrize("step", [4, 12])
def test_the_counters_choose_the_checkpoint(name, step, copy, tmp_path):
    copy(8, "checkpoint-8")
    copy(step, name)
    (tmp_path / "final_eval").mkdir()
    (tmp_path / "final_eval/results.json").write_text("{}")
    assert as_json("inspect", tmp_path)["step"] == max(step, 8)


def test_a_summary_beside_the_last_checkpoint(copy, tmp_path):
    last = copy(4, "checkpoint-last")
    shutil.copy(last / "trainer_state.json", tmp_path)
    assert as_json("inspect", tmp_path)["next_lr"] == as_json("inspect", last)["next_lr"]


def test_of_two_copies_of_a_step_the_one_with_the_state_is_taken(copy, tmp_path):
    copy(8, "final")
    weights_alone = copy(8, "checkpoint-8")
    for name in ("scheduler.pt", "optimizer.pt"):
        (weights_alone / name).unlink()
    assert as_json("check", tmp_path)["findings"] == []


@pytest.mark.parametrize("rival", ["weights alone", "a restarted scheduler", "truncated"])
def test_counters_that_do_not_settle_it(rival, tmp_path):
    def state(done):
        return Run(HF_LINEAR, lengths(2, 30), stock).after(done).scheduler.state_dict()

    torch.save({"scheduler": state(10), "global_step": 10}, tmp_path / "step_10.pt")
    last = {"weight": torch.zeros(2)} if rival == "weights alone" else {"scheduler": state(3), "global_step": 13}
    torch.save(last, tmp_path / "model_final.pt")
    if rival == "truncated":
        (tmp_path / "model_final.pt").write_bytes((tmp_path / "model_final.pt").read_bytes()[:200])
    message = refusal("inspect", tmp_path, *LINEAR)
    assert "step_10.pt" in message and "model_final.pt" in message
