"""The code that `convert` prints runs as it is, and its notes each ask for something."""

import json
import re
import textwrap

import pytest
import torch
import transformers

import lrshim
from support import moves
from support.commands import as_json, lrshim_cli, refusal

pytestmark = pytest.mark.xdist_group("moves")


def run_printed(printed, source, **names):
    blocks = re.findall(r"^(?:Build the .*|Next):\n((?:(?:  .*)?\n)+)", printed, re.MULTILINE)
    config = transformers.AutoConfig.from_pretrained(source.weights)
    names["model"] = transformers.AutoModelForCausalLM.from_config(config)
    exec(textwrap.dedent("".join(blocks)), names)
    return names


def rates_of(names, *suffixes):
    rates = []
    for _ in range(8):
        rates.append([group["lr"] for suffix in suffixes for group in names[f"optimizer{suffix}"].param_groups])
        for suffix in suffixes:
            names[f"optimizer{suffix}"].step()
            names[f"scheduler{suffix}"].step()
    return [pytest.approx(row, abs=1e-14) for row in rates]


@pytest.mark.parametrize("to", ["torch", "accelerate"])
def test_a_script_goes_on_with_nothing_but_the_printed_code(to, tmp_path):
    from accelerate import Accelerator

    source = moves.saved("trainer")
    printed = lrshim_cli("convert", source.folder, "--to", to, "-o", tmp_path / "out").stdout
    assert "Note:" not in printed
    names = run_printed(printed, source, accelerator=Accelerator(cpu=True))
    saved = torch.load(source.folder / "optimizer.pt")["state"]
    assert all(
        torch.equal(own["exp_avg"], saved[i]["exp_avg"]) for i, own in names["optimizer"].state_dict()["state"].items()
    )
    assert len(names["optimizer"].state) == len(saved) and rates_of(names, "") == source.unbroken.rates(moves.AT)


def test_muon_and_adam_each_get_their_scheduler(tmp_path):
    source = moves.saved("muon_beside_adamw", options={"lr": 4e-2})
    facts = ["--model", source.weights, "--model-order", *source.facts]
    names = run_printed(
        lrshim_cli("convert", source.folder, "--to", "torch", *facts, "-o", tmp_path / "o").stdout, source
    )
    assert isinstance(names["optimizer_muon"], torch.optim.Muon) and names["optimizer_muon"].state
    assert rates_of(names, "_muon", "") == source.unbroken.rates(moves.AT)


def test_a_new_plan_explains_its_odd_rate_and_keeps_what_the_move_needed(tmp_path):
    moved = as_json("convert", moves.saved("trainer").folder, "--to", "deepspeed", "-o", tmp_path / "moved")
    words = ["replan", tmp_path / "moved", "--end", 20, "-o", tmp_path / "out"]
    printed = lrshim_cli(*words).stdout
    assert printed.count("The settings are fitted") == 1 and "Re-planned" not in printed
    before, after = (json.loads((tmp_path / name / "lrshim-launch.json").read_text()) for name in ("moved", "out"))
    assert after["launch"]["checkpoint"] == moved["launch"]["checkpoint"] == {"load_universal": True}
    assert after["launch"]["optimizer"]["params"]["lr"] == after["groups"][0]["initial_lr"] != 2e-2
    assert [group["parameters"] for group in after["groups"]] == [group["parameters"] for group in before["groups"]]


def test_the_config_of_a_new_plan_has_its_peak(tmp_path):
    source = moves.saved("engine", 1, stage=1)
    out = as_json("replan", source.folder, "--end", 20, "-o", tmp_path / "out")
    config = json.loads((tmp_path / "out/lrshim-ds-config.json").read_text())
    assert config["optimizer"] == out["launch"]["optimizer"] and out["base_lrs"][0] != 2e-2
    planned = lrshim.replan(lrshim.read(source.folder), end=20)
    rates = moves.resumed("engine", tmp_path / "out", out, stage=1, config_file=config).rates()
    assert [row[0] for row in rates] == pytest.approx([planned.lr(step) for step in range(moves.AT, 14)], abs=1e-14)


def test_a_question_lists_no_scheduler_that_the_state_rules_out():
    message = refusal("inspect", moves.saved("trainer").folder / "scheduler.pt")
    assert "transformers.cosine," in message and "diffusers" not in message and "transformers.constant," not in message
