"""The documentation's examples run, and its lists are whole."""

import importlib
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from loops.shared_job import groups_of, model_for
from lrshim.scheduler import lookup
from support import loops, megatron_moves, moves, s3
from support.checkpoints import train
from support.commands import ROOT, as_json, run_program
from support.examples import examples
from support.megatron import SCHEDULE, WSD, saved
from support.runs import Run, stock
from support.schedules import HF_LINEAR, assert_same_rates, in_groups, lengths

EXAMPLES = list(examples())
RECIPES = [example for example in EXAMPLES if example.resumes]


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
    return llama.unbroken


@pytest.fixture(scope="module")
def guide(tmp_path_factory):
    """Run the examples in one process, which imports the frameworks once and goes on after an example that fails."""
    folder = tmp_path_factory.mktemp("guide")
    cosine = in_groups(the_guides_checkpoints(folder).rates(10)[:10], 1)
    linear = Run(HF_LINEAR, lengths(2, 20), stock, [5e-4]).take(20)[10:]
    with pytest.MonkeyPatch.context() as patch, s3.serving(patch):
        report = run_program("guide_job", folder)
    return SimpleNamespace(folder=folder, report=report, cosine=cosine, linear=linear)


def failure(example, guide):
    return f"{example.place}\n{example.code}\n{guide.report[example.name]['error']}"


def test_the_examples_are_found():
    assert sum(example.code.count("lrshim ") for example in EXAMPLES if example.language == "sh") > 25
    recipes = ("trainer", "deepspeed", "accelerate", "colossalai", "bmtrain")
    assert {example.resumes for example in RECIPES} == {"hf-carried", *(f"for-{name}" for name in recipes)}


@pytest.mark.xdist_group("moves")
@pytest.mark.parametrize("example", [e for e in EXAMPLES if not e.resumes], ids=lambda example: example.name)
def test_an_example_runs(example, guide):
    assert guide.report[example.name]["error"] is None, failure(example, guide)


@pytest.mark.xdist_group("moves")
@pytest.mark.parametrize("example", RECIPES, ids=lambda example: example.name)
def test_a_recipe_resumes_on_the_sources_curve(example, guide):
    assert guide.report[example.name]["error"] is None, failure(example, guide)
    rates, expected = (
        guide.report[example.name]["rates"],
        guide.linear if example.resumes == "for-bmtrain" else guide.cosine,
    )
    assert_same_rates([[rate] for rate in rates[:10]], expected)


@pytest.mark.xdist_group("moves")
def test_megatrons_recipe_resumes_on_the_sources_curve(guide, monkeypatch):
    # Megatron's recipe has no Python: it is the folder, and the flags that the same command prints.
    monkeypatch.chdir(guide.folder)
    command = re.search(r"lrshim (.*) -o for-megatron", (ROOT / "migration_guide.md").read_text())[1]
    out = as_json(*command.split(), "-o", "again")
    resumed = megatron_moves.in_megatron("llama", guide.folder / "for-megatron", out, "--micro-batch-size 8")
    assert_same_rates(resumed.rates(), in_groups(guide.linear, 2))


@pytest.mark.xdist_group("moves")
def test_the_example_for_names_prints_them_group_after_group(guide):
    model = model_for({"model": "as megatron's llama"})
    printed = guide.report["optimizer-whose_moment_is_whose-python-1"]["printed"].splitlines()
    expected = [id(parameter) for group in groups_of(model, {}) for parameter in group["params"]]
    assert [id(model.get_parameter(name)) for name in printed] == expected


@pytest.mark.xdist_group("moves")
def test_the_readme_shows_its_commands_real_output(guide):
    shown = re.search(r"```text\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    printed = guide.report["README-lrshim-sh-1"]["printed"]
    assert [part for part in shown.split("...\n") if part not in printed] == []


def test_every_scheduler_is_listed():
    page = (ROOT / "docs/schedulers.md").read_text()
    for scheduler in lookup.schedulers():
        has_adapter = not scheduler.target or scheduler.target.has_adapter
        assert f"`{scheduler.name}`" in page or (has_adapter and f"`{scheduler.class_name}`" in page)
    for path in (ROOT / "adapters/lrshim").glob("*.py"):
        if path.stem != "trainer":
            assert [n for n in importlib.import_module(f"lrshim.{path.stem}").__all__ if f"`{n}`" not in page] == []


@pytest.mark.parametrize(("rate", "status"), [("1e-3", 0), ("5e-4", 1)])
def test_the_guides_gate_stops_a_wrong_launch(rate, status, tmp_path):
    saved().copy(tmp_path / "megatron-run")
    script = re.search(r"```bash\n(.*?)```", (ROOT / "migration_guide.md").read_text(), re.DOTALL)[1]
    variables = {"LR": rate, "PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin"}
    command = ["bash", "-c", "srun() { echo started; }\n" + script]
    job = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert (job.returncode, job.stdout == "started\n") == (status, not status)
