"""The documentation's examples run, and its lists are whole."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

from lrshim.run import registry
from support.checkpoints import source_rates
from support.commands import ROOT, as_json, lrshim_cli, run_program
from support.megatron import WSD, saved
from support.runs import HF_LINEAR, Run, assert_same_rates, in_groups, lengths, stock
from tools import export_table

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def test_every_example_runs_and_each_recipe_resumes_on_the_sources_curve(tmp_path):
    saved().copy(tmp_path / "megatron-run")
    saved({**WSD, "--lr-wsd-decay-iters": 8}).copy(tmp_path / "wsd-run")
    report = run_program("guide_job", tmp_path)
    assert report.pop("commands") > 15
    linear = Run(HF_LINEAR, lengths(2, 20), stock, [5e-4]).take(20)[10:]
    assert report.keys() == {
        "for-trainer",
        "for-deepspeed",
        "for-accelerate",
        "for-colossalai",
        "for-bmtrain",
        "hf-carried",
    }
    for recipe, rates in report.items():
        expected = linear if recipe == "for-bmtrain" else in_groups(source_rates()[:10], 1)
        assert_same_rates([[rate] for rate in rates[:10]], expected)

    # Megatron's recipe has no Python: it is the folder, and the flags that the same command prints.
    command = ["convert", tmp_path / "hf-run/checkpoint-10", "--to", "megatron", "--into", tmp_path / "megatron-run"]
    launch = as_json(*command, "-o", tmp_path / "again")["launch"]
    assert_same_rates(saved().launch(launch, tmp_path / "for-megatron").rates(), in_groups(linear, 2))


def test_the_export_table_is_current():
    assert export_table.PAGE.read_text().endswith(export_table.table()), "run tests/tools/export_table.py"


def test_every_scheduler_is_listed():
    page = (ROOT / "docs/schedulers.md").read_text()
    for scheduler in registry.schedulers():
        assert f"`{scheduler.class_name if scheduler.offers else scheduler.name}`" in page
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
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize(("rate", "status"), [("1e-3", 0), ("5e-4", 1)])
def test_the_guides_gate_stops_a_wrong_launch(rate, status, tmp_path):
    saved().copy(tmp_path / "megatron-run")
    script = re.search(r"```bash\n(.*?)```", (ROOT / "migration_guide.md").read_text(), re.DOTALL)[1]
    variables = {"LR": rate, "PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin"}
    command = ["bash", "-c", "srun() { echo started; }\n" + script]
    job = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert (job.returncode, job.stdout == "started\n") == (status, not status)
