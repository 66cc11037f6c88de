"""Inputs never change, and output appears whole or not at all."""

import errno
import os
import random
import signal
import subprocess
import sys
import time
from unittest import mock

import pytest

from support.checkpoints import save_megatron
from support.commands import fingerprint, lrshim_cli, refusal


@pytest.fixture
def run(tmp_path):
    root = save_megatron(tmp_path / "run", ranks=[f"mp_rank_{rank:02d}" for rank in range(4)])
    for rank in root.glob("iter_*/mp_rank_*"):
        (rank / "distrib_optim.pt").write_bytes(os.urandom(1 << 20) * 12)
    return root


def command(run, out):
    return ["convert", run, "--to", "megatron", "--end", "50", "--into", run, "-o", out]


def test_an_existing_output_needs_force(run, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/mine").write_text("kept")
    assert "--force" in refusal(*command(run, tmp_path / "out"))
    assert (tmp_path / "out/mine").read_text() == "kept"
    lrshim_cli(*command(run, tmp_path / "out"), "--force")
    assert fingerprint(tmp_path / "out").keys() == fingerprint(run).keys()


@pytest.mark.parametrize("out", ["run", "run/inside", ".", "link"])
def test_force_never_reaches_an_input(out, run, tmp_path):
    (tmp_path / "link").symlink_to(run)
    before = fingerprint(run)
    assert "overlaps the input" in refusal(*command(run, tmp_path / out), "--force")
    assert fingerprint(run) == before


def test_force_never_replaces_a_file_that_an_input_links_to(run, tmp_path):
    (tmp_path / "store").mkdir()
    moment = next(run.glob("*/*/distrib_optim.pt"))
    moment.symlink_to(moment.rename(tmp_path / "store/moments"))
    assert "overlaps the input" in refusal(*command(run, tmp_path / "store"), "--force")
    assert moment.exists()


@pytest.mark.parametrize("link", [False, True])
def test_link_shares_only_the_untouched_files(link, run, tmp_path):
    before = fingerprint(run)
    lrshim_cli(*command(run, tmp_path / "out"), *["--link"] * link)
    shared = {p.name for p in run.rglob("*.*") if p.samefile(tmp_path / "out" / p.relative_to(run))}
    assert shared == ({"distrib_optim.pt"} if link else set())
    assert fingerprint(run) == before


def test_a_pointer_among_the_weights_is_refused(run, tmp_path):
    next(run.glob("*/*/distrib_optim.pt")).write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "distrib_optim.pt: It is a Git LFS pointer" in refusal(*command(run, tmp_path / "out"))
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_file_systems_without_fast_copies(run, tmp_path):
    lrshim_cli(*command(run, tmp_path / "fast"))
    with mock.patch("os.copy_file_range", side_effect=OSError(errno.EXDEV, "")):
        lrshim_cli(*command(run, tmp_path / "slow"))
    assert fingerprint(tmp_path / "slow") == fingerprint(tmp_path / "fast")


def started(arguments, **options):
    return subprocess.Popen(
        [sys.executable, "-m", "lrshim", *map(str, arguments)],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        **options,
    )


def test_a_full_disk_leaves_the_old_output(run, tmp_path):
    import resource

    (tmp_path / "out").write_text("old")
    before = fingerprint(tmp_path)
    process = started(
        [*command(run, tmp_path / "out"), "--force", "--link"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000)),
    )
    assert "could not be written" in process.communicate()[1]
    assert (process.returncode, fingerprint(tmp_path)) == (2, before)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_a_kill_at_any_moment(how, run, tmp_path):
    lrshim_cli(*command(run, tmp_path / "whole"))
    before, whole, rng, out = fingerprint(run), fingerprint(tmp_path / "whole"), random.Random(0), tmp_path / "out"
    for _ in range(6):
        known = set(tmp_path.iterdir())
        process = started([*command(run, out), "--force"])
        while process.poll() is None and not set(tmp_path.iterdir()) - known:
            time.sleep(0.001)
        time.sleep(rng.uniform(0, 0.03))
        process.send_signal(how)
        process.communicate()
        assert not out.exists() or fingerprint(out) == whole
    lrshim_cli(*command(run, out), "--force")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "run", "whole"]
    assert fingerprint(run) == before


def test_a_long_copy_shows_progress_on_a_terminal(run, tmp_path):
    import pty

    ours, theirs = pty.openpty()
    program = "import lrshim.cli.convert; lrshim.cli.convert._LONG_COPY = 0; lrshim.cli.main()"
    arguments = [sys.executable, "-c", program, *map(str, command(run, tmp_path / "out"))]
    subprocess.run(arguments, stdout=subprocess.DEVNULL, stderr=theirs, check=True, env=os.environ | {"TERM": "xterm"})
    assert b"Copying" in os.read(ours, 4096)
    for descriptor in (ours, theirs):
        os.close(descriptor)
