"""Inputs never change, and output appears whole or not at all."""

import errno
import os
import random
import shlex
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest

import lrshim
from lrshim.writing import output
from support import moves
from support.commands import MANIFEST, as_json, fingerprint, lrshim_cli, refusal
from support.megatron import FOUR_RANKS, saved
from support.schedules import DATA


@pytest.fixture
def run(tmp_path):
    root = saved(setup=FOUR_RANKS, ranks=4).copy(tmp_path / "run")
    for rank in root.glob("iter_*/mp_rank_*"):
        (rank / "distrib_optim.pt").write_bytes(os.urandom(1 << 20) * 2)
    return root


def command(run, out):
    return ["convert", run, "--to", "megatron", "--end", "50", "--into", run, "-o", out]


def earlier_output(run, out, *flags):
    lrshim_cli(*command(run, out), "--end", 40, *flags)
    return fingerprint(out)


@pytest.mark.parametrize("kind", ["file", "empty folder", "output", "linked output", "moved output"])
def test_an_existing_output_needs_force(kind, run, tmp_path):
    out = tmp_path / "out"
    if kind == "file":
        out.write_text("old")
    elif kind == "empty folder":
        out.mkdir()
    elif kind == "moved output":
        earlier_output(run, tmp_path / "first")
        shutil.copytree(tmp_path / "first", out)
    else:
        earlier_output(run, out, *["--link"] * (kind == "linked output"))
    before = fingerprint(tmp_path)
    assert "Give --force" in refusal(*command(run, out))
    assert fingerprint(tmp_path) == before
    lrshim_cli(*command(run, out), "--force")
    assert lrshim.read(out).horizon == 50
    assert not list(tmp_path.glob(".*"))


def test_a_path_through_a_link_goes_where_the_system_takes_it(run, tmp_path, monkeypatch):
    (tmp_path / "deep/ckpt").mkdir(parents=True)
    (tmp_path / "ckpt").symlink_to("deep/ckpt")
    monkeypatch.chdir(tmp_path)
    before = fingerprint(run)
    lrshim_cli("convert", "run", "--to", "transformers", "-o", "ckpt/../run")
    assert (fingerprint(run), lrshim.read("deep/run").step) == (before, 10)
    assert "overlaps the input" in refusal("convert", "run", "--to", "transformers", "-o", "ckpt/../../run", "--force")


@pytest.mark.parametrize("out", ["results", "results/", "link", "results/gone/..", "."])
@pytest.mark.parametrize("whole", [False, True])
def test_force_refuses_a_folder_of_the_users(out, whole, run, tmp_path, monkeypatch):
    (tmp_path / "results").mkdir()
    (tmp_path / "results/notes.txt").write_text("kept")
    (tmp_path / "link").symlink_to("results")
    monkeypatch.chdir(tmp_path / "results" if out == "." else tmp_path)
    before, words = (
        fingerprint(tmp_path),
        command(run, out) if whole else ["convert", run, "--to", "megatron", "-o", out],
    )
    assert "notes.txt" in refusal(*words, "--force")
    assert fingerprint(tmp_path) == before


def test_force_refuses_a_checkpoint_that_only_looks_like_the_output(run, tmp_path):
    shutil.copytree(run, tmp_path / "other")
    assert "iter_0000010" in refusal(*command(run, tmp_path / "other"), "--force")
    assert fingerprint(tmp_path / "other") == fingerprint(run)


@pytest.mark.parametrize(
    ("name", "named"),
    [
        ("iter_0000020/model.pt", "iter_0000020"),
        ("iter_0000010/notes.txt", "iter_0000010/notes.txt"),
        ("latest_checkpointed_iteration.txt", "latest_checkpointed_iteration.txt (changed since)"),
        (MANIFEST, "iter_0000010"),
    ],
)
def test_force_refuses_an_output_that_has_gained_anything(name, named, run, tmp_path):
    earlier_output(run, out := tmp_path / "out")
    (out / name).parent.mkdir(exist_ok=True)
    (out / name).write_text("20")  # as long as the tracker was
    before = fingerprint(out)
    assert named in refusal(*command(run, out), "--force")
    assert fingerprint(out) == before


def test_a_stored_manifest_still_vouches_for_its_folder(run, tmp_path):
    out = shutil.copytree(DATA / "stored/output-1", tmp_path / "out")
    for path in out.rglob("*"):
        os.utime(path, (1e9, 1e9))  # git keeps no times
    lrshim_cli(*command(run, out), "--force")
    assert not (out / "weights").exists()


def test_force_refuses_what_is_not_a_file(run, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert "neither a file nor a folder" in refusal(*command(run, tmp_path / "pipe"), "--force")
    assert (tmp_path / "pipe").is_fifo()


@contextmanager
def meanwhile(function, action):
    """Do something once, just before the command first calls one of os's functions."""
    plain, pending = getattr(os, function), [action]

    def interrupted(*args, **kwargs):
        if pending:
            pending.pop()()
        return plain(*args, **kwargs)

    with mock.patch.object(os, function, interrupted):
        yield
    assert not pending


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize(("exists", "force"), [(False, []), (False, ["--force"]), (True, ["--force"])])
@pytest.mark.parametrize("moment", ["fsync", "the rename"])
def test_of_two_converts_to_one_place_the_slower_is_refused(whole, exists, force, moment, run, tmp_path):
    out = tmp_path / ("out" if whole else "out.pt")
    words = command(run, out) if whole else ["convert", run, "--to", "megatron", "--end", 50, "-o", out]
    if exists:
        lrshim_cli(*words, "--end", 30)
    function = moment if moment == "fsync" else "rename" if whole or exists else "link"
    with meanwhile(function, lambda: started([*words, "--end", 40, *force]).communicate()):
        assert "Something else wrote it" in refusal(*words, *force)
    assert lrshim.read(out).horizon == 40
    assert sorted(path.name for path in tmp_path.iterdir()) == [out.name, "run"]


@pytest.mark.parametrize("moment", ["fsync", "rename"])
def test_a_file_added_to_the_old_output_during_the_copy_is_kept(moment, run, tmp_path):
    before = earlier_output(run, out := tmp_path / "out")
    with meanwhile(moment, lambda: (out / "notes.txt").write_text("kept")):
        assert "notes.txt" in refusal(*command(run, out), "--force")
    assert fingerprint(out).items() > before.items()


@pytest.mark.xdist_group("moves")
@pytest.mark.parametrize("words", [["convert", "--to", "deepspeed"], ["replan", "--end", 30]])
def test_a_source_that_is_saved_again_while_it_is_planned_is_refused(words, tmp_path):
    live = shutil.copytree(moves.saved("trainer").folder, tmp_path / "live")
    later, execute = moves.saved("trainer", at=moves.AT + 2).folder, output.execute

    def after_a_save(*arguments):
        shutil.copytree(later, live, dirs_exist_ok=True)
        return execute(*arguments)

    with mock.patch.object(output, "execute", after_a_save):
        assert "would mix two saves" in refusal(*words, live, "-o", tmp_path / "out")
    assert list(tmp_path.iterdir()) == [live]


def test_everything_is_synced_before_it_appears_and_its_name_after(run, tmp_path):
    out, synced = tmp_path / "new/out", {}
    with mock.patch("os.fsync", lambda descriptor: synced.setdefault(os.fstat(descriptor).st_ino, out.exists())):
        lrshim_cli(*command(run, out))
    assert {synced[path.stat().st_ino] for path in (out, *out.rglob("*"))} == {False}
    assert {synced[path.stat().st_ino] for path in (out.parent, tmp_path)} == {True}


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


def hollow_out(path, kind):
    path.unlink(missing_ok=True)
    path.symlink_to("../gone") if kind == "link" else path.write_text("version https://git-lfs.github.com/spec/v1\n")


@pytest.mark.parametrize("kind", ["link", "pointer"])
def test_a_placeholder_that_is_not_needed_is_copied_as_it_is(kind, run, tmp_path):
    hollow_out(moments := next(run.glob("*/*/distrib_optim.pt")), kind)
    for force in ([], ["--force"]):
        assert "distrib_optim.pt" in as_json(*command(run, tmp_path / "out"), *force)["notes"][-1]
    read = os.readlink if kind == "link" else Path.read_bytes
    assert read(tmp_path / "out" / moments.relative_to(run)) == read(moments)


@pytest.mark.parametrize(("kind", "cause"), [("link", "which is not there"), ("pointer", "Git LFS pointer")])
@pytest.mark.parametrize("name", ["model_optim_rng.pt", "train_state.pt", "latest_checkpointed_iteration.txt"])
def test_a_placeholder_that_is_needed_is_refused(kind, cause, name, run, tmp_path):
    if name.endswith(".txt"):
        (run / "latest_train_state.pt").unlink(missing_ok=True)
    hollow_out(next(run.rglob(name), run / "iter_0000010" / name), kind)
    message = refusal(*command(run, tmp_path / "out"))
    assert f"{name}: " in message and cause in message
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


@pytest.mark.parametrize(
    ("redirection", "status", "said"),
    [
        ("> /dev/full", 2, "Standard output"),
        ("--json > /dev/full", 2, "Standard output"),
        ("--help > /dev/full", 2, "Standard output"),
        (">&-", 0, ""),
        (">&- 2>&-", 0, ""),
        ("| true", 0, ""),
        ("--end 1 --json > /dev/full 2>&1", 2, ""),
    ],
)
def test_a_full_or_closed_standard_output(redirection, status, said, run, tmp_path):
    words = shlex.join([sys.executable, "-m", "lrshim", *map(str, command(run, tmp_path / "out"))])
    done = subprocess.run(["bash", "-o", "pipefail", "-c", f"{words} {redirection}"], capture_output=True, text=True)
    assert (done.returncode, len(done.stderr.splitlines())) == (status, bool(said))
    assert said in done.stderr
    assert (tmp_path / "out").exists() == (not redirection.startswith(("--help", "--end")))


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
    assert b"Writing" in os.read(ours, 4096)
    for descriptor in (ours, theirs):
        os.close(descriptor)
