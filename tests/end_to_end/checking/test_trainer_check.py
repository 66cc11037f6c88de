"""`check` says what a launch will do, and the real Trainer then does it."""

import json
import os
import random
import shlex

import pytest
import torch
import yaml
from click.testing import CliRunner

from lrshim.cli import main
from support.checkpoints import train
from support.commands import as_json, finding_codes, lrshim_cli, refusal

pytestmark = pytest.mark.xdist_group("trainer_check")

#: For a longer search: LRSHIM_RESUMES=1000
COUNT = int(os.environ.get("LRSHIM_RESUMES", "40"))
SHARED = {"learning_rate": 2e-4, "per_device_train_batch_size": 16, "weight_decay": 0.1, "save_steps": 8}
RUNS = {
    "epochs": {"lr_scheduler_type": "cosine", "num_train_epochs": 10, "save_steps": 32},
    "steps": {"lr_scheduler_type": "linear", "max_steps": 20, "warmup_steps": 4},
    "ratio": {"lr_scheduler_type": "cosine", "num_train_epochs": 4, "warmup_steps": 0.25},
    "accumulated": {"num_train_epochs": 6, "per_device_train_batch_size": 7, "gradient_accumulation_steps": 4},
    "floored": {"lr_scheduler_type": "cosine_with_min_lr", "max_steps": 16, "lr_scheduler_kwargs": {"min_lr": 2e-5}},
    "constant": {"lr_scheduler_type": "constant_with_warmup", "max_steps": 16, "warmup_steps": 3},
}
CHANGES = {
    "learning_rate": [1e-4, 2e-4],
    "num_train_epochs": [4, 5.5, 6, 15],
    "max_steps": [-1, 16, 18, 20, 40],
    "warmup_steps": [0, 2, 4, 12, 0.25],
    "per_device_train_batch_size": [8, 16, 17, 32],
    "gradient_accumulation_steps": [1, 2, 4],
    "dataloader_drop_last": [True],
    "lr_scheduler_type": ["linear", "cosine", "constant", "polynomial", "cosine_with_min_lr"],
    "lr_scheduler_kwargs": [{"min_lr": 2e-5}, {"min_lr_rate": 0.1}, {"num_cycles": 0.5}],
    "weight_decay": [0.05, 0.1],
    "adam_beta2": [0.95, 0.999],
    "adam_epsilon": [1e-6],
    "logging_steps": [5],
}
ON_THE_CURVE = {
    "batch-changed",
    "data-changed",
    "setting-ignored",
    "stops-short",
    "ends-in-warmup",
    "ends-early",
    "climbs",
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    made = {}

    def run(name):
        arguments = {**SHARED, **RUNS[name]}
        if name not in made:
            folder, at = tmp_path_factory.mktemp(name), arguments["save_steps"]
            made[name] = folder / f"checkpoint-{at}", train(folder, **arguments)[at:]
        return (*made[name], {**arguments, "resume_from_checkpoint": str(made[name][0])})

    return run


def command(arguments):
    texts = {key: json.dumps(value) if isinstance(value, dict) else value for key, value in arguments.items()}
    return ["python", "train.py", *(word for key, text in texts.items() for word in (f"--{key}", str(text)))]


def launch(arguments, form, folder):
    if form == "words":
        return ["--", *command(arguments)]
    (folder / form).write_text(shlex.join(command(arguments)) if form == "a.sh" else yaml.safe_dump(arguments))
    return ["--config", str(folder / form), *(["--to-processes", "1"] if form == "a.yaml" else [])]


@pytest.mark.parametrize("seed", range(COUNT))
def test_a_random_launch(seed, saved, tmp_path):
    rng = random.Random(seed)
    checkpoint, rest, before = saved(rng.choice(list(RUNS)))
    changes = {name: rng.choice(CHANGES[name]) for name in rng.sample(list(CHANGES), rng.choice([0, 1, 1, 1, 2, 2]))}
    arguments = {**before, **changes}
    words = launch(arguments, rng.choice(["words", "a.sh", "a.yaml"]), tmp_path)
    result = CliRunner().invoke(main, ["check", str(checkpoint), "--json", *words], catch_exceptions=False)
    if json.loads(result.stdout).get("missing") == "steps_per_epoch":
        one = train(tmp_path / "epoch", **{**arguments, "max_steps": -1, "num_train_epochs": 1, "save_strategy": "no"})
        result = CliRunner().invoke(main, ["check", str(checkpoint), "--json", "--steps-per-epoch", len(one), *words])
    assert result.exit_code in (0, 1), result.output
    report = json.loads(result.stdout)
    codes = {finding["code"] for finding in report["findings"]}
    try:
        used = train(tmp_path / "again", checkpoint, **{**arguments, "save_steps": 1000})
    except (TypeError, ValueError):
        assert not report["loads"], (changes, report)
        return
    assert report["loads"], (changes, report)
    if "schedule-spent" in codes:
        assert len(used) <= 1, (changes, report)  # Trainer looks at max_steps only after an update
        return
    holds = len(used) > 1 and all(a == pytest.approx(b, abs=2e-16) for a, b in zip(used, rest, strict=False))
    assert bool(codes - ON_THE_CURVE) != holds, (changes, report)
    last = next((tmp_path / "again").glob("checkpoint-*"))
    group = torch.load(last / "optimizer.pt")["param_groups"][0]
    really = {"learning_rate": group["initial_lr"], "adam_beta2": group["betas"][1], "adam_epsilon": group["eps"]}
    really["weight_decay"] = group["weight_decay"]
    is_ignored = any(arguments.get(name, value) != value for name, value in really.items())
    batches = [
        run["per_device_train_batch_size"] * run.get("gradient_accumulation_steps", 1) for run in (before, arguments)
    ]
    assert ("batch-changed" in codes) == (batches[0] != batches[1])
    assert is_ignored == any("the saved" in f["cause"] for f in report["findings"] if f["code"] == "setting-ignored")


def test_more_epochs_move_the_rate(saved, tmp_path):
    checkpoint, rest, arguments = saved("epochs")
    longer = {**arguments, "num_train_epochs": 15}
    (finding,) = as_json("check", checkpoint, *launch(longer, "a.yaml", tmp_path), status=1)["findings"]
    used = train(tmp_path / "again", checkpoint, **longer)
    assert f"step 33 uses {used[1][0]:.6g}, not {rest[1][0]:.6g}" in finding["cause"]


def test_a_quiet_gate_prints_only_what_is_wrong(saved):
    checkpoint, _, arguments = saved("steps")
    assert lrshim_cli("check", checkpoint, "--quiet", "--", *command(arguments)).output == ""
    changed = command({**arguments, "learning_rate": 1e-4})
    assert "setting-ignored" in lrshim_cli("check", checkpoint, "--quiet", "--", *changed, status=1).output


def test_the_words_are_never_run_or_expanded(saved, tmp_path):
    checkpoint, _, arguments = saved("steps")
    lrshim_cli("check", checkpoint, "--", *command({**arguments, "run_name": f"$(touch {tmp_path}/ran); `x` $Y"}))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("old", "new", "asked", "answer"),
    [
        ("0.0002", "${LR:-2e-4}", "--env LR=", ["--env", "LR="]),
        ("--max_steps 20", '--max_steps 20 "$@"', "--env @=", ["--env", "@="]),
        ("--max_steps 20", "--max_steps 20 --vision_lr 1", "--ignore vision_lr", ["--ignore", "vision_lr"]),
    ],
)
def test_nothing_passes_on_a_guess(old, new, asked, answer, saved, tmp_path):
    checkpoint, _, arguments = saved("steps")
    (tmp_path / "a.sh").write_text(shlex.join(command(arguments)).replace(old, new))
    assert asked in refusal("check", checkpoint, "--config", tmp_path / "a.sh")
    assert finding_codes(checkpoint, "--config", tmp_path / "a.sh", *answer) == []


@pytest.mark.parametrize(
    ("run", "old", "new", "codes"),
    [
        ("steps", " --warmup_steps", " \\ \n --warmup_steps", ["broken-continuation"]),
        ("steps", "--warmup_steps 4", "--warmup_steps 4 --warmup_ratio 0.1", ["warmup-leftover"]),
        ("steps", "--max_steps 20", "--max_steps 8", ["schedule-spent"]),
        ("steps", "--max_steps 20", "--max_steps 20 --optim adafactor", ["load-fails"]),
        ("steps", "--max_steps 20", "--max_steps 2e1", ["load-fails"]),
        ("steps", "python", "torchrun --nproc_per_node 2", ["batch-changed"]),
        ("ratio", "python", "deepspeed --include localhost:0,1", ["schedule-spent", "batch-changed"]),
        (
            "ratio",
            "python",
            "echo num_processes: 2 > a.yml; accelerate launch --config_file a.yml",
            ["schedule-spent", "batch-changed"],
        ),
        ("ratio", "python", "torchrun --nproc_per_node 2", ["schedule-spent", "batch-changed"]),
        ("epochs", "python", "torchrun --standalone --nproc_per_node 1", []),
    ],
)
def test_findings_of_a_script(run, old, new, codes, saved, tmp_path):
    checkpoint, _, arguments = saved(run)
    (tmp_path / "a.sh").write_text(shlex.join(command(arguments)).replace(old, new))
    assert finding_codes(checkpoint, "--config", tmp_path / "a.sh") == codes


@pytest.mark.parametrize(
    ("loads", "status", "said"),
    [
        (lambda own: own, 0, "No findings"),
        (lambda own: own.with_name("checkpoint-16"), 1, "other-checkpoint"),
        (lambda own: True, 2, "does not spell out"),
        (lambda own: "/in/a/container", 2, "does not lead to this checkpoint"),
        (lambda own: None, 2, "has no --resume_from_checkpoint"),
    ],
)
def test_the_checkpoint_that_a_command_loads(loads, status, said, saved):
    folder, _, arguments = saved("steps")
    words = ["--", *command({**arguments, "resume_from_checkpoint": loads(folder)})]
    assert said in lrshim_cli("check", folder, *words, status=status).output
    lrshim_cli("check", folder, "--ignore", "other-checkpoint", *words)


@pytest.mark.parametrize("change", [{"max_steps": 40}, {"learning_rate": 1e-4}])
def test_the_command_in_a_fix_runs(change, saved, tmp_path):
    folder, _, arguments = saved("steps")
    report = json.loads(lrshim_cli("check", folder, "--json", "--", *command({**arguments, **change}), status=1).stdout)
    words = report["findings"][0]["fix"].split("`")[1].replace("--end N", "--end 40").split()
    filled = {"CHECKPOINT": folder, "M": 2, "RATE": 3e-4, "OUT": tmp_path / "out"}
    launch = as_json(*(filled.get(word, word) for word in words[1:]))["launch"]
    launch = {**arguments, **launch, "resume_from_checkpoint": tmp_path / "out"}
    assert "No findings" in lrshim_cli("check", tmp_path / "out", "--", *command(launch)).stdout


def test_a_launch_without_the_two_dashes(saved):
    folder, _, arguments = saved("steps")
    assert "put -- before the launch" in refusal("check", folder, *command(arguments))
