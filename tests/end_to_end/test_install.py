"""lrshim installs outside the checkout, without torch, and moves a whole run."""

import json
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig

import pytest
import torch

import lrshim
from support import moves
from support.commands import ROOT
from support.runs import Run, stock


def run(*command, **options):
    return subprocess.run([str(word) for word in command], check=True, capture_output=True, text=True, **options).stdout


@pytest.fixture
def clone(tmp_path):
    folder = tmp_path / "clone"
    for name in ("compat", "adapters", "examples", "scripts"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore", "requirements-dev.txt"):
        shutil.copy(ROOT / name, folder)
    return folder


def assert_bloom_goes_on(state_file):
    out = lrshim.convert(ROOT / "examples/bloom-176b.pt", "transformers", batch_size=2048, step=12695)
    resumed = Run(out.scheduler, out.settings, stock, out.base_lrs)
    resumed.scheduler.load_state_dict(torch.load(state_file, weights_only=True))
    assert f"{resumed.after(45_000 - 12_695).values()[0]:.3e}" == "4.298e-05"


def test_the_readmes_first_command(clone):
    assert "scripts/demo " in (ROOT / "README.md").read_text()
    # It is lent the frameworks that are here, which saves installing them again.
    run(sys.executable, "-m", "venv", clone / ".venv-demo")
    (next(clone.glob(".venv-demo/lib/*/site-packages")) / "lent.pth").write_text(sysconfig.get_path("purelib"))
    printed = run(clone / "scripts/demo")
    gaps = {
        name: (float(loss), float(rate))
        for name, loss, rate in re.findall(r"(\w+) +loss (\S+) +learning rate (\S+)", printed)
    }
    assert gaps["lrshim"][0] < 1e-5 and gaps["lrshim"][1] < 1e-12 and min(gaps["alone"]) > 0.01
    assert (clone / "demo.png").read_bytes().startswith(b"\x89PNG")
    assert_bloom_goes_on(clone / "bloom-scheduler.pt")


@pytest.mark.xdist_group("moves")
@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_from_a_wheel_and_from_a_git_url(kind, clone, tmp_path):
    if kind == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", tmp_path, clone)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        git = ["git", "-C", clone, "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for words in (["init"], ["add", "."], ["commit", "-m", "test"]):
            run(*git, *words)
        requirement = f"git+{clone.as_uri()}"
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    run(sys.executable, "-m", "pip", "--python", tmp_path / "env", "install", "--no-compile", requirement)
    conversion = (
        (clone / "scripts/demo").read_text().partition(".venv-demo/bin/lrshim")[2].replace("\\\n", "").splitlines()[0]
    )
    shutil.move(clone / "examples", tmp_path)
    shutil.rmtree(clone)
    run(tmp_path / "env/bin/lrshim", *shlex.split(conversion), cwd=tmp_path)
    assert_bloom_goes_on(tmp_path / "bloom-scheduler.pt")
    check = "import importlib.util as u, lrshim.megatron; print(u.find_spec('torch'), u.find_spec('adapters'))"
    assert run(tmp_path / "env/bin/python", "-c", check, cwd=tmp_path) == "None None\n"
    assert list((tmp_path / "env").glob("lib/*/site-packages/lrshim/py.typed"))

    source = moves.saved("engine", 3, stage=1)
    move = ["convert", source.folder, "--to", "transformers", "--model", source.weights, "--json"]
    out = json.loads(run(tmp_path / "env/bin/lrshim", *move, "-o", tmp_path / "out", cwd=tmp_path))
    source.assert_goes_on(moves.resumed("trainer", tmp_path / "out", out, pretrained=tmp_path / "out"))
