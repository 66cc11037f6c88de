"""What the commands print for a person: the verdict, the curve in words, and all questions at once."""

import re
import shlex

import pytest
import torch

import lrshim
from support import moves, zoo
from support.checkpoints import tiny_model
from support.commands import as_json, lrshim_cli, refusal, sets
from support.megatron import WSD, saved
from support.runs import Run, stock
from support.schedules import BATCH, HF_COSINE, MEGATRON, STEPS_PER_EPOCH, lengths, megatron_settings


@pytest.fixture(autouse=True)
def narrow(monkeypatch, tmp_path):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.chdir(tmp_path)


def weights():
    tiny_model().save_pretrained("weights")
    return "weights"


def trainer():
    return moves.saved("trainer").folder


def zero():
    return moves.saved("engine", 3, stage=1)


AS_UNIVERSAL = ("--optimizer", "--layout", "deepspeed")
CONVERSIONS = {
    "to weights": lambda: [saved().folder, "--to", "transformers", "--into", weights(), "--no-optimizer"],
    "to trainer": lambda: [saved().folder, "--to", "transformers", "--into", trainer()],
    "to megatron": lambda: [trainer(), "--to", "megatron", "--into", saved().folder],
    "to an engine": lambda: [saved().folder, "--to", "deepspeed", "--into", zero().folder],
    "adam to trainer": lambda: [zero().folder, "--to", "transformers", "--into", zero().weights, "--optimizer"],
    "adam to an engine": lambda: [trainer(), "--to", "deepspeed", "--into", trainer(), *AS_UNIVERSAL],
}


@pytest.mark.xdist_group("moves")
@pytest.mark.parametrize("name", CONVERSIONS)
def test_a_conversion_fits_one_screen_and_verbose_has_the_rest(name):
    command = ["convert", *CONVERSIONS[name](), "-o", "out", "--force"]
    printed = lrshim_cli(*command).stdout
    lines = printed.splitlines()
    besides_python = re.sub(r"(?m)^(Build the .*|Next):\n((  .*)?\n)+", "", printed)
    assert len(besides_python.splitlines()) <= 24 and max(map(len, lines)) <= 80
    assert re.match(r"Result +exact", lines[0])
    out, everything = as_json(*command), " ".join(lrshim_cli(*command, "--verbose").stdout.split())
    assert [key for key in out["launch"] if key not in "".join(lines)] == []
    said = [*out["notes"], *(change for changes in out["changes"].values() for change in changes)]
    assert [text for text in said if text not in everything] == []
    assert any(text not in " ".join(" ".join(lines).split()) for text in said)


@pytest.mark.xdist_group("moves")
def test_a_script_of_ones_own_is_given_python_and_no_trainer_arguments():
    into = moves.saved("own_file").folder
    printed = lrshim_cli("convert", saved().folder, "--to", "transformers", "--into", into, "-o", "out").stdout
    assert "In a loop of your own" in printed and "TrainingArguments" not in printed


def test_the_notes_of_a_conversion_are_plain_text():
    assert {type(note) for note in lrshim.convert(saved().folder, "megatron").notes} == {str}


def described(*source):
    printed = lrshim_cli("inspect", *source).stdout
    return [" ".join(line.split()) for line in re.findall(r"^  \d+ to \d+ .*", printed, re.MULTILINE)], printed


def test_a_curve_is_described_in_updates_and_not_in_ticks():
    torch.save(Run(HF_COSINE, lengths(400, 10_000), stock, ticks=8).after(500).scheduler.state_dict(), "state.pt")
    facts = ["--scheduler", HF_COSINE, *sets(lengths(400, 10_000)), "--processes", 8]
    parts, printed = described("state.pt", *facts)
    assert parts == ["0 to 50 rises linearly from 0 to 0.001", "50 to 1250 falls along a cosine from 0.001 to 0"]
    assert "10000" not in printed and printed.count("*") > 40
    assert "Facts that you gave:" in printed and "--verbose adds their values" in printed
    assert "num_training_steps=10000" in lrshim_cli("inspect", "state.pt", *facts, "--verbose").stdout


def test_a_plateau_and_its_cool_down():
    assert described(saved(WSD).folder)[0] == [
        "0 to 4 rises linearly from 0 to 0.001",
        "4 to 9 stays at 0.001",
        "9 to 24 falls linearly from 0.001 to 0.0001",
    ]


@pytest.mark.parametrize("name", [*zoo.ADAPTED, *zoo.TORCH])
def test_the_words_agree_with_the_rates(name, tmp_path):
    case = zoo.draw(name, 1, uniform=True)
    facts = {"batch_size": BATCH, "steps_per_epoch": STEPS_PER_EPOCH} if name not in zoo.TORCH else {}
    state = lrshim.read(case.run(stock if name in zoo.TORCH else None).after(2).scheduler, until=case.length, **facts)
    (tmp_path / "state.json").write_text(state.to_json())
    parts, _ = described("state.json")
    assert parts and parts[-1].split()[2] == str(case.length)
    for part in parts:
        start, stop = map(int, part.split()[:3:2])
        rates = [state.lr(k) for k in range(start, stop)]
        if level := re.search(r"(?:stays at|(?:rises|falls) .*from) ([\d.e-]+)(?: to|$)", part):
            assert float(level[1]) == pytest.approx(rates[0], rel=1e-3, abs=1e-12)
            assert rates == sorted(rates, reverse="falls" in part) and ("stays" not in part or len(set(rates)) == 1)


def answered(flags, answers):
    return [word for flag in flags for word in shlex.split(answers[flag.rpartition("=")[0] or flag.split()[0]])]


WSD_SETTINGS = megatron_settings(lr_decay_style="WSD", wsd_decay_steps=80, lr_wsd_decay_style="linear")
ANSWERS = {
    "--batch-size": f"--batch-size {BATCH}",
    "--steps-per-epoch": "--steps-per-epoch 4",
    "--step": "--step 5",
    "--lr": "--lr 1e-3",
    "--end": "--end 50",
    "--scheduler": "--scheduler bmtrain.Cosine",
    **{f"--set {name}": f"--set {name}={value}" for name, value in {**WSD_SETTINGS, **lengths(10, 100)}.items()},
}


def state_file(name, settings, updates):
    torch.save(Run(name, settings, stock).after(updates).scheduler.state_dict(), "state.pt")
    return "state.pt"


def bmtrain_file():
    return state_file("bmtrain.Cosine", {"start_lr": 1e-3, "warmup_iter": 10, "end_iter": 100}, 40)


@pytest.mark.parametrize(
    ("command", "count"),
    [
        (lambda: ["convert", bmtrain_file(), "--to", "megatron"], 2),
        (lambda: ["convert", state_file(MEGATRON, WSD_SETTINGS, 4), "--to", "epoch", "--tolerance", 1], 5),
        (lambda: ["inspect", state_file(MEGATRON, WSD_SETTINGS, 400)], 3),
        (lambda: ["check", state_file(MEGATRON, WSD_SETTINGS, 400)], 3),
        (lambda: ["convert", "--scheduler", HF_COSINE, "--to", "megatron"], 5),
        (lambda: ["convert", "--scheduler", "transformers.constant", "--to", "megatron", "--floor", 0], 4),
    ],
)
def test_one_run_asks_for_all_and_its_answers_are_enough(command, count):
    command = command()
    asked = as_json(*command, status=2)
    assert len(asked["flags"]) == count
    assert " ".join(asked["flags"]) in refusal(*command).splitlines()[0]
    lrshim_cli(*command, *answered(asked["flags"], ANSWERS))
    for spared in asked["flags"]:
        refusal(*command, *answered([flag for flag in asked["flags"] if flag != spared], ANSWERS))


@pytest.mark.parametrize("name", [*zoo.ADAPTED, *zoo.TORCH])
def test_no_scheduler_stops_the_questions_short(name):
    with pytest.raises(lrshim.MissingFactError) as asked:
        lrshim.convert(None, "megatron", scheduler=name)
    assert "--batch-size N" in str(asked.value) and "--step N" in str(asked.value)


def test_what_depends_on_the_scheduler_is_listed_by_scheduler():
    assert "With bmtrain.Exponential, also add: --set gamma=VALUE" in refusal("inspect", bmtrain_file())


def test_a_class_that_its_package_lacks_is_pointed_out():
    out = lrshim.convert(saved().folder, to="colossalai")
    assert out.scheduler == "colossalai.AnnealingLR" and any("BERT tutorial" in note for note in out.notes)


@pytest.mark.parametrize("command", ["inspect", "plot --until 5000", "convert --to torch", "replan --end 5000"])
def test_a_rate_that_grows_without_bound(command, tmp_path):
    scheduler = torch.optim.lr_scheduler.ExponentialLR(torch.optim.SGD(tiny_model().parameters(), lr=1e-3), 5.9)
    torch.save(scheduler.state_dict(), tmp_path / "finder.pt")
    assert "overflows" in lrshim_cli(*command.split(), "finder.pt", status=0 if command == "inspect" else 2).output


def test_a_misspelt_target():
    assert "Did you mean transformers?" in refusal("convert", trainer(), "--to", "transfomers")


@pytest.mark.xdist_group("moves")
def test_the_groups_to_build_are_given_as_a_rule():
    out = as_json("convert", trainer(), "--to", "lightning", "--attribute", "net", "-o", "out.ckpt")
    assert re.search(r"all \d+ parameters with ndim >= 2.*; all \d+ parameters with ndim < 2", " ".join(out["notes"]))


@pytest.mark.xdist_group("moves")
def test_steps_past_the_schedules_end_are_mentioned_only_if_no_launch_stops_the_run_there():
    words = ["convert", zero().folder, "--into", zero().weights, "--force", "-o", "out", "--to"]
    assert "--until" not in lrshim_cli(*words, "transformers").stdout
    assert "--until" in lrshim_cli(*words, "accelerate").stdout
