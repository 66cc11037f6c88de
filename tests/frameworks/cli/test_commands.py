"""inspect, convert and diff on state files, and what they say of bad input."""

import json
import shlex
import subprocess
import sys

import pytest
import torch

import lrshim
from support.commands import as_json, lrshim_cli, refusal, sets
from support.megatron import WSD, saved
from support.runs import Run, stock
from support.schedules import BATCH, DATA, HF_COSINE, MEGATRON, assert_same_rates, lengths, megatron_settings

BMTRAIN = {"start_lr": 1e-3, "warmup_iter": 10, "end_iter": 100, "num_iter": 40}
ANNEALING = {"max_lr": 1e-3, "min_lr": 0, "warmup_steps": 1, "decay_steps": 9, "decay_style": "linear", "num_steps": 3}
IN_WSD = megatron_settings(lr_decay_style="WSD", wsd_decay_steps=80, lr_wsd_decay_style="linear")
SAMPLE = DATA / "megatron-0.21-torch-dist"


def megatron(step, settings=None):
    return Run(MEGATRON, settings or megatron_settings(min_lr=1e-4), stock).after(step).scheduler.state_dict()


def lambda_lr():
    return Run(HF_COSINE, lengths(10, 100), stock).after(40).scheduler.state_dict()


@pytest.fixture
def save(tmp_path):
    def saved(state, name="state.pt"):
        torch.save(state, tmp_path / name)
        return tmp_path / name

    return saved


@pytest.mark.parametrize(
    "wrap", [lambda state: state, lambda state: {"model": {"w": torch.ones(2)}, "lr_scheduler": state}]
)
@pytest.mark.parametrize("to", ["transformers", "megatron", "colossalai", "deepspeed"])
def test_the_written_state_loads_in_the_stock_framework(wrap, to, save, tmp_path):
    path, facts = save(wrap(BMTRAIN)), ["--scheduler", "bmtrain.Cosine", "--batch-size", BATCH]
    assert (
        as_json("inspect", path, *facts).items()
        >= {"framework": "bmtrain", "scheduler": "bmtrain.Cosine", "step": 40}.items()
    )
    out = as_json("convert", path, "--to", to, "-o", tmp_path / "out.pt", *facts)
    run = Run(out["scheduler"], out["settings"], stock, out["base_lrs"])
    run.optimizer.param_groups[0].update(out["param_groups"][0])
    run.scheduler.load_state_dict(torch.load(tmp_path / "out.pt", weights_only=True))
    assert_same_rates(run.take(60), Run("bmtrain.Cosine", BMTRAIN, stock, [1e-3]).take(60))
    lrshim_cli("diff", path, tmp_path / "out.pt", *facts, "--until", 100)


@pytest.mark.parametrize("to", ["bmtrain", "cpm", "epoch", "pixart", "neox", "colossalai"])
def test_a_carried_state_file_loads_in_the_adapter(to, save, tmp_path):
    facts = [
        "--batch-size",
        BATCH,
        "--steps-per-epoch",
        4,
        *sets({"wsd_decay_steps": 80, "lr_wsd_decay_style": "linear"}),
    ]
    out = as_json("convert", save(megatron(980, IN_WSD)), "--to", to, "--carry", "-o", tmp_path / "out.pt", *facts)
    run = Run(out["scheduler"], out["settings"].get("args", out["settings"]), bases=[0.1, 0.1, 0.1])
    run.scheduler.load_state_dict(torch.load(tmp_path / "out.pt"))
    run.done = 4 * getattr(run.scheduler, "epoch", 0)
    assert_same_rates(run.take(40), Run(MEGATRON, IN_WSD, stock, [0.1] * 3).take(1020)[980:])


def test_the_printed_python_runs(save, tmp_path):
    printed = lrshim_cli(
        "convert",
        save(lambda_lr()),
        "--scheduler",
        HF_COSINE,
        *sets(lengths(10, 100)),
        "--to",
        "bmtrain",
        "-o",
        tmp_path / "o.pt",
    ).stdout
    code = printed.partition("In a loop of your own:\n")[2].partition("\n\n")[0]
    run = Run(HF_COSINE, lengths(10, 100), stock)
    names = {"optimizer": run.optimizer, "torch": torch}
    exec("if True:\n" + code, names)
    run.scheduler = names["scheduler"]
    assert_same_rates(run.take(60), Run(HF_COSINE, lengths(10, 100), stock).take(100)[40:])


def test_printed_flags_survive_a_shell():
    from transformers import HfArgumentParser, TrainingArguments

    printed = (
        lrshim_cli("convert", SAMPLE, "--to", "transformers")
        .stdout.partition("command line:\n")[2]
        .partition("\n\n")[0]
    )
    words = subprocess.run(
        ["sh", "-c", "printf '%s\\0' " + printed.strip()], capture_output=True, text=True, check=True
    ).stdout
    (args,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses([*words.split("\0")[:-1], "--use_cpu"])
    launch = lrshim.convert(SAMPLE, "transformers").launch
    assert {name: getattr(args, name) for name in launch} == launch


@pytest.mark.parametrize(
    ("state", "flags", "wanted"),
    [
        (BMTRAIN, [], ["--scheduler", "scheduler=", "bmtrain.Noam", "bmtrain.Cosine"]),
        (BMTRAIN, ["--scheduler", "bmtrain.Exponential"], ["--set gamma=", "settings="]),
        (BMTRAIN, ["--scheduler", "bmtrain.Cosinus"], ["Cosinus", "bmtrain.Cosine"]),
        (BMTRAIN, ["--scheduler", "transformers.cosine"], ["transformers.cosine", "bmtrain"]),
        (BMTRAIN, ["--scheduler", "bmtrain.Cosine", "--set", "end_iter=200"], ["200", "100"]),
        (BMTRAIN, ["--scheduler", "bmtrain.Cosine", "--set", "end=200"], ["no setting 'end'", "end_iter"]),
        (BMTRAIN, ["--scheduler", "bmtrain.Cosine", "--step", 7], ["7", "40"]),
        (BMTRAIN, ["--scheduler", "bmtrain.Cosine", "--lr", 0.5], ["0.5", "0.001"]),
        (BMTRAIN, ["--scheduler", "bmtrain.Cosine", "--until", 7], ["until is 7"]),
        (BMTRAIN, ["--set", "gamma"], ["KEY=VALUE"]),
        ({**BMTRAIN, "start_lr": float("nan")}, ["--scheduler", "bmtrain.Cosine"], ["start_lr is nan"]),
        ({**BMTRAIN, "start_lr": -1.0}, ["--scheduler", "bmtrain.Cosine"], ["start_lr is -1.0"]),
        ({**BMTRAIN, "num_iter": -3}, ["--scheduler", "bmtrain.Cosine"], ["num_iter is -3"]),
        ({"start_lr": 1e-3, "num_iter": 3}, ["--scheduler", "bmtrain.Cosine"], ["lacks the key 'warmup_iter'"]),
        (
            {"start_lr": 1e-3, "warmup_iter": 1, "end_iter": 3},
            ["--scheduler", "bmtrain.Cosine"],
            ["lacks the key 'num_iter'"],
        ),
        ({"lr_scheduler": {"what": 1}}, [], ["not the state of any scheduler", "what"]),
        (ANNEALING, [], ["megatron.AnnealingLR", "colossalai.AnnealingLR", "samples"]),
        (lambda: megatron(400), [], ["--batch-size", "batch_size="]),
        (lambda: megatron(400), ["--batch-size", 0], ["batch_size is 0"]),
        (lambda: megatron(40), ["--batch-size", BATCH], ["--set init_lr="]),
        (lambda: megatron(400, IN_WSD), ["--batch-size", BATCH], ["wsd_decay_steps", "minus_sqrt"]),
        (lambda_lr, [], ["--scheduler", "transformers.cosine"]),
        (lambda_lr, ["--scheduler", "transformers.cosine"], ["num_warmup_steps", "num_training_steps"]),
        (
            lambda_lr,
            ["--scheduler", "transformers.cosine", *sets(lengths(10, 200))],
            ["saved the learning rate 0.00075"],
        ),
        ({"last_batch_iteration": 5}, ["--scheduler", "deepspeed.WarmupLR"], ["warmup_num_steps"]),
    ],
)
def test_a_refusal_names_the_input_the_cause_and_the_way_forward(state, flags, wanted, save):
    path = save(state() if callable(state) else state)
    message = refusal("inspect", path, *flags)
    assert [word for word in wanted if word not in message] == []
    assert str(path) in message or message.startswith(("lrshim: --set", "lrshim: batch_size"))
    assert "error" in json.loads(lrshim_cli("inspect", path, *flags, "--json", status=2).stdout)


def test_a_fact_is_not_asked_for_once_the_curve_no_longer_depends_on_it():
    state = lrshim.read(megatron(1001, IN_WSD), batch_size=BATCH)
    assert state.lr(1001) == 0
    with pytest.raises(lrshim.MissingFactError, match="in the past"):
        state.lr(995)
    assert lrshim.read(BMTRAIN, scheduler="bmtrain.Cosine", settings={"num_iter": 0}).step == 40


def test_an_inexact_conversion_has_status_1_and_writes_nothing(save, tmp_path):
    command = ["convert", save(megatron(400)), "--batch-size", BATCH, "--to", "bmtrain", "-o", tmp_path / "out.pt"]
    refused = lrshim_cli(*command, status=1).stderr
    assert not (tmp_path / "out.pt").exists()
    out = as_json(*command, *shlex.split(refused[refused.index("--tolerance") :].strip().rstrip(".")))
    assert (out["exact"], (tmp_path / "out.pt").exists()) == (False, True)


def test_a_curve_that_climbs_again_after_the_run_is_reported_only_with_verbose(save):
    words = ["convert", save(BMTRAIN), "--scheduler", "bmtrain.Cosine", "--to", "transformers"]
    assert "climbs again" not in lrshim_cli(*words).stdout and "climbs again" in lrshim_cli(*words, "-v").stdout


def test_diff_finds_where_curves_part_and_their_largest_gap():
    a, b = saved(WSD), saved({**WSD, "--lr-wsd-decay-style": "minus_sqrt"}, at=5)
    gaps = [abs(x[0] - y[0]) for x, y in zip(a.unbroken.rates(), b.unbroken.rates(), strict=True)]
    found = as_json("diff", a.folder, b.folder, status=1)
    assert (found["first_update"], found["max_gap_update"]) == (10, gaps.index(max(gaps)))
    assert found["max_gap"] == pytest.approx(max(gaps) / 1e-3)
    assert as_json("diff", saved().folder, saved(at=19).folder)["same"]


def test_diff_takes_facts_for_each_side(save):
    facts = [save(BMTRAIN), save(BMTRAIN, "b.pt"), "--scheduler", "bmtrain.Cosine"]
    lrshim_cli("diff", *facts)
    assert "part at step 40" in lrshim_cli("diff", *facts, "--b-scheduler", "bmtrain.Linear", status=1).stdout


def test_text_from_a_checkpoint_is_printed_as_text(save):
    state = {
        "start_lr": 1.0,
        "warmup_iter": 1,
        "end_iter": 9,
        "num_iters": 3,
        "min_lr": 0,
        "decay_style": "\x1b]0;x\x07[bold]",
    }
    assert r"\x1b]0;x\x07[bold]" in lrshim_cli("inspect", save(state), "--scheduler", "neox.AnnealingLR").stdout


def loaded_after(code, *arguments):
    program = f"import sys\ntry:\n    {code}\nfinally:\n    print(*{{name.split('.')[0] for name in sys.modules}})"
    result = subprocess.run(
        [sys.executable, "-c", program, *map(str, arguments)], capture_output=True, text=True, check=True
    )
    return set(result.stdout.splitlines()[-1].split())


def test_heavy_libraries_are_imported_only_where_they_are_used(tmp_path):
    light = (
        "lrshim.bmtrain, lrshim.megatron, lrshim.cpm, lrshim.neox, lrshim.deepspeed, lrshim.epoch, lrshim.colossalai"
    )
    assert not loaded_after(f"import {light}") & {"torch", "numpy", "click", "yaml", "rich"}
    assert not loaded_after("import lrshim.transformers, lrshim.diffusers") & {"transformers", "diffusers"}
    command = "import lrshim.cli; lrshim.cli.main()"
    assert not loaded_after(command, "inspect", SAMPLE) & {"torch", "numpy", "megatron"}
    assert not loaded_after(command, "convert", SAMPLE, "--to", "megatron", "--into", SAMPLE, "-o", tmp_path / "o") & {
        "torch"
    }
