"""`check` says what a launch will do, and Megatron's own loop then does it."""

import json
import os
import random

import pytest
from click.testing import CliRunner

from lrshim.cli import main
from support.commands import as_json, finding_codes, lrshim_cli
from support.loops import LATEST, LaunchError, words
from support.megatron import (
    BY_SAMPLES,
    DECOUPLED,
    DISTRIBUTED,
    FP16,
    OVERRIDE,
    PER_RANK,
    RAMPUP,
    SCHEDULE,
    STEPPED,
    USE_CHECKPOINT,
    WSD,
    on,
    saved,
)

#: For a longer search: LRSHIM_LAUNCHES=0.18.2:200,0.21.0:500
LAUNCHES = os.environ.get("LRSHIM_LAUNCHES", "0.17.1:10,0.19.2:8,0.20.1:10,0.21.0:30")
CASES = [
    on(release, seed) for pair in LAUNCHES.split(",") for release, n in [pair.split(":")] for seed in range(int(n))
]
ON_THE_CURVE = ("batch-changed", "data-changed", "setting-ignored", "stops-short", "ends-in-warmup", "ends-early")
CHANGES = [
    {"--lr": 5e-4},
    {"--lr": 3e-3, "--min-lr": 2e-4},
    {"--min-lr": 0.0},
    {"--min-lr": 2e-3},
    {"--lr-warmup-init": 1e-5},
    {"--lr-warmup-iters": 12},
    {"--lr-warmup-iters": 30},
    {"--lr-warmup-iters": None, "--lr-warmup-samples": None, "--lr-warmup-fraction": 0.5},
    {"--lr-warmup-fraction": 0.1},
    {"--lr-decay-style": "linear"},
    {"--lr-decay-style": "constant"},
    {"--lr-decay-style": "WSD"},
    {"--lr-decay-iters": 20},
    {"--lr-decay-iters": 24, "--train-iters": 16},
    {"--lr-wsd-decay-iters": 5},
    {"--lr-wsd-decay-iters": None},
    {"--lr-wsd-decay-style": "cosine"},
    {"--train-iters": 28},
    {"--train-samples": 192},
    {**BY_SAMPLES, "--train-samples": 192, "--lr-warmup-samples": 32},
    {"--global-batch-size": 16},
    {"--global-batch-size": 12},
    {"--global-batch-size": None},
    {"--global-batch-size": 12, "--decrease-batch-size-if-needed": True, "--eval-global-batch-size": 8},
    {"--weight-decay": 0.05},
    {"--start-weight-decay": 0.1, "--end-weight-decay": 0.1},
    DECOUPLED,
    {"--decoupled-lr": 2e-3},
    dict.fromkeys(DECOUPLED),
    STEPPED,
    {"--step-batch-size-schedule": "0:8 900:16"},
    {"--rampup-batch-size": None},
    {"--max-steps": 30},
    {"--step-lr-rescale-schedule": "0:1.0,120:0.5"},
    {"--no-load-optim": True},
    {"--finetune": True},
]


def checkpoints(release):
    ramp = RAMPUP if release < "0.18" else STEPPED
    plain = [{}, BY_SAMPLES, WSD, ramp, {"--lr-decay-style": "constant", "--lr-warmup-iters": 0}]
    return [
        *((changes, PER_RANK) for changes in plain),
        ({}, f"{FP16} {PER_RANK}"),
        (DECOUPLED, ""),
        (DECOUPLED, DISTRIBUTED),
    ]


def verdicts(run, changes, scratch):
    """What `check` reports, whether the launch then loads, and whether its rates are the unbroken run's."""
    flags = {**run.schedule, **changes}
    result = CliRunner().invoke(main, ["check", str(run.folder), "--config", str(run.script(flags, scratch)), "--json"])
    assert result.exit_code in (0, 1), result.output
    try:
        rates = run.launch(flags).rates()
    except LaunchError:
        return json.loads(result.stdout), False, False
    # A launch can have another number of updates, and of groups: the embeddings' is the middle one of three.
    pairs = [([a[0], a[-2], a[-1]], [b[0], b[-2], b[-1]]) for a, b in zip(rates, run.rest, strict=False)]
    return json.loads(result.stdout), True, all(a == pytest.approx(b, abs=1e-15) for a, b in pairs)


@pytest.mark.parametrize(("release", "seed"), CASES)
def test_a_random_launch(release, seed, tmp_path):
    rng = random.Random(f"{release} {seed}")
    run, changes = saved(*rng.choice(checkpoints(release)), release), {}
    for change in rng.sample(CHANGES, rng.choice([0, 1, 1, 1, 2])):
        changes |= change
    changes |= rng.choice([{}, {OVERRIDE: True}, {OVERRIDE: True}, {USE_CHECKPOINT: True}, {USE_CHECKPOINT: True}])
    if release < "0.18":
        changes.pop("--eval-global-batch-size", None)
    report, loads, holds = verdicts(run, changes, tmp_path)
    assert report["loads"] == loads, (changes, report)
    # Some findings leave the rate alone: a setting that is ignored, and a run that stops at the wrong place.
    harmful = [f for f in report["findings"] if f["code"] not in ON_THE_CURVE]
    harmful = [f for f in harmful if "are ignored" not in f["cause"] and "The learning rate holds" not in f["cause"]]
    assert bool(harmful) != holds, (changes, report)


@pytest.mark.parametrize(
    ("release", "changes", "setup", "launched", "codes", "loads", "holds"),
    [
        on("0.17.1", {}, PER_RANK, {"--lr": 5e-4, USE_CHECKPOINT: True}, [], True, True),
        on("0.17.1", {}, PER_RANK, {"--lr": 5e-4, OVERRIDE: True}, ["group-bounds"], True, True),
        on("0.19.2", {}, PER_RANK, {"--lr": 5e-4, USE_CHECKPOINT: True}, ["group-bounds"], False, False),
        on(LATEST, {}, PER_RANK, {"--lr": 5e-4, USE_CHECKPOINT: True}, ["group-bounds"], False, False),
        on(LATEST, {}, PER_RANK, {"--lr": 5e-4, OVERRIDE: True}, ["group-bounds"], False, False),
        on(LATEST, {}, PER_RANK, {"--train-iters": 30}, ["equality-check"], False, False),
        on(LATEST, {}, PER_RANK, {"--train-iters": 30, USE_CHECKPOINT: True}, [], True, True),
        on(LATEST, {}, PER_RANK, {"--train-iters": 30, OVERRIDE: True}, ["rate-jump"], True, False),
        on(LATEST, {}, PER_RANK, {"--global-batch-size": 16}, ["equality-check"], False, False),
        on(LATEST, BY_SAMPLES, PER_RANK, {"--global-batch-size": 16}, ["curve-changes"], True, False),
        on(LATEST, {}, PER_RANK, {"--finetune": True}, ["scheduler-skipped"], True, False),
        on(LATEST, {}, PER_RANK, {"--no-load-optim": True}, ["scheduler-skipped"], True, False),
        on(LATEST, {}, PER_RANK, {**STEPPED, **BY_SAMPLES}, ["load-fails"], False, False),
        on(LATEST, {}, PER_RANK, {"--optimizer": "sgd"}, ["load-fails"], False, False),
        on(LATEST, {}, PER_RANK, {"--train-iters": 24.0}, ["load-fails"], False, False),
        on(LATEST, WSD, PER_RANK, {"--lr-wsd-decay-style": "cosine"}, ["rate-jump"], True, False),
        on("0.19.2", {}, f"{FP16} {PER_RANK}", {OVERRIDE: True}, [], True, True),
        on("0.20.1", {}, f"{FP16} {PER_RANK}", {OVERRIDE: True}, ["rate-jump"], True, False),
        on("0.19.2", DECOUPLED, "", {OVERRIDE: True}, [], True, True),
        on("0.20.1", DECOUPLED, "", {OVERRIDE: True}, ["rate-jump"], True, False),
    ],
)
def test_what_each_release_does_with_the_policy_flags(release, changes, setup, launched, codes, loads, holds, tmp_path):
    report, *really = verdicts(saved(changes, setup, release), launched, tmp_path)
    assert ([finding["code"] for finding in report["findings"]], report["loads"]) == (codes, loads)
    assert really == [loads, holds]


def test_the_release_is_asked_for_where_nothing_shows_it(tmp_path):
    run = saved()
    as_json("convert", run.folder, "--to", "megatron", "-o", tmp_path / "state.pt")
    config = ["--config", run.script({**run.schedule, "--max-steps": 24}, tmp_path)]
    assert as_json("check", tmp_path / "state.pt", *config, status=2)["missing"] == "to_version"
    assert as_json("check", tmp_path / "state.pt", *config, "--to-version", "0.21")["loads"]
    assert not as_json("check", tmp_path / "state.pt", *config, "--to-version", "0.20", status=1)["loads"]


@pytest.mark.parametrize("release", [on("0.17.1"), on(LATEST)])
def test_new_betas_are_ignored(release, tmp_path):
    run = saved(release=release)
    flags = {**run.schedule, "--adam-beta2": 0.95}
    assert finding_codes(run.folder, "--config", run.script(flags, tmp_path)) == ["setting-ignored"]
    assert run.launch(flags)[-1]["betas"] == run.unbroken[-1]["betas"] != [0.9, 0.95]


def test_a_launch_as_its_words():
    run = saved()
    command = ["--", "srun", "torchrun", "--nproc_per_node", 1, "pretrain_gpt.py", *words(run.setup, run.schedule)]
    command += ["--load", run.folder]
    assert lrshim_cli("check", run.folder, "--quiet", *command).output == ""
    assert "equality-check" in lrshim_cli("check", run.folder, "--quiet", *command, "--lr", 5e-4, status=1).output


def test_a_command_that_loads_another_run(tmp_path):
    run, other = saved(), saved().copy(tmp_path / "other")
    command = ["--", "python", "pretrain_gpt.py", *words(SCHEDULE), "--load"]
    assert "must lead to it" not in lrshim_cli("check", run.folder, *command, run.folder).stdout
    assert "other-checkpoint" in lrshim_cli("check", run.folder, *command, other, status=1).stdout
