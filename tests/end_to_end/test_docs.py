"""The documentation's examples run, and its lists are whole."""

import importlib
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from loops.shared_job import model_for
from lrshim.run import registry
from support import loops, megatron_moves, moves
from support.checkpoints import train
from support.commands import ROOT, as_json, lrshim_cli, run_program
from support.megatron import SCHEDULE, WSD, saved
from support.runs import HF_LINEAR, Run, assert_same_rates, in_groups, lengths, stock
from tools import export_table

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def the_guides_checkpoints(folder):
    """Returns Megatron's run."""
    llama = megatron_moves.saved("llama", "--micro-batch-size 8", run=SCHEDULE, at=10)
    for name, source in {
        "megatron-run": llama.folder,
        "hf-weights": llama.weights,
        "wsd-run": saved({**WSD, "--lr-wsd-decay-iters": 8}).folder,
        "deepspeed-run": moves.saved("engine", 3, stage=1).folder,
        "bmtrain-run": moves.saved("bmt", 3).folder,
        "examples": ROOT / "examples",
    }.items():
        shutil.copytree(source, folder / name)
    launch = loops.words(megatron_moves.SETUP, SCHEDULE, "--micro-batch-size 8 --load megatron-run")
    (folder / "launch.sh").write_text(shlex.join(["python", "pretrain_gpt.py", *launch]))
    model = model_for({"model": "as megatron's llama"})
    train(folder / "hf-run", model=model, learning_rate=5e-4, warmup_steps=2, max_steps=20)
    megatron_moves.converted("llama", folder / "hf-run/checkpoint-10", folder / "megatron-weights")
    (folder / "bmtrain-weights").mkdir()
    torch.save(model.from_pretrained(folder / "hf-run/checkpoint-10").state_dict(), folder / "bmtrain-weights/model.pt")
    return llama.unbroken


@pytest.mark.xdist_group("moves")
def test_every_example_runs_and_each_recipe_resumes_on_the_sources_curve(tmp_path, monkeypatch):
    cosine = in_groups(the_guides_checkpoints(tmp_path).rates(10)[:10], 1)
    report = run_program("guide_job", tmp_path)
    assert report.pop("commands") > 25
    linear = Run(HF_LINEAR, lengths(2, 20), stock, [5e-4]).take(20)[10:]
    recipes = ("trainer", "deepspeed", "accelerate", "colossalai", "bmtrain")
    assert report.keys() == {"hf-carried", *(f"for-{name}" for name in recipes)}
    for recipe, rates in report.items():
        assert_same_rates([[rate] for rate in rates[:10]], linear if recipe == "for-bmtrain" else cosine)

    # Megatron's recipe has no Python: it is the folder, and the flags that the same command prints.
    monkeypatch.chdir(tmp_path)
    command = re.search(r"lrshim (.*) -o for-megatron", (ROOT / "migration_guide.md").read_text())[1]
    out = as_json(*command.split(), "-o", "again")
    resumed = megatron_moves.in_megatron("llama", tmp_path / "for-megatron", out, "--micro-batch-size 8")
    assert_same_rates(resumed.rates(), in_groups(linear, 2))


def test_the_export_table_is_current():
    assert export_table.PAGE.read_text().endswith(export_table.table()), "run tests/tools/export_table.py"


def test_every_scheduler_is_listed():
    page = (ROOT / "docs/schedulers.md").read_text()
    for scheduler in registry.schedulers():
        assert f"`{scheduler.name}`" in page or (scheduler.has_a_drop_in and f"`{scheduler.class_name}`" in page)
    for path in (ROOT / "adapters/lrshim").glob("*.py"):
        if path.stem != "trainer":
            assert [n for n in importlib.import_module(f"lrshim.{path.stem}").__all__ if f"`{n}`" not in page] == []


@pytest.mark.parametrize("command", ["inspect", "convert", "replan", "check", "diff", "plot"])
def test_every_flag_is_in_the_reference(command):
    flags = set(re.findall(r"^  (?:-\w, )?(--[a-z-]+)", lrshim_cli(command, "--help").stdout, re.MULTILINE))
    page = (ROOT / "docs/reference.md").read_text()
    assert {flag for flag in flags if flag not in page} <= {"--help", "--output"} < flags | {"--output"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([\w./-]+)(?:#([\w-]+))?\)", page.read_text()):
        assert (page.parent / target).exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize(("rate", "status"), [("1e-3", 0), ("5e-4", 1)])
def test_the_guides_gate_stops_a_wrong_launch(rate, status, tmp_path):
    saved().copy(tmp_path / "megatron-run")
    script = re.search(r"```bash\n(.*?)```", (ROOT / "migration_guide.md").read_text(), re.DOTALL)[1]
    variables = {"LR": rate, "PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin"}
    command = ["bash", "-c", "srun() { echo started; }\n" + script]
    job = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert (job.returncode, job.stdout == "started\n") == (status, not status)
