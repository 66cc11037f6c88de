"""One conversion on several ranks, and conversions that are interrupted."""

import json
import os
import shutil
import signal
import zipfile
from unittest import mock

import pytest
import torch

from lrshim.writing.disk_stage import DiskStage
from support import large_runs, moves
from support.commands import as_json, fingerprint, lrshim_cli, refusal
from support.large_runs import SIZES, command, dying, to_trainer

pytestmark = pytest.mark.xdist_group("moves")


@pytest.fixture(scope="module")
def source():
    return large_runs.saved()


@pytest.fixture(scope="module")
def alone(source, tmp_path_factory):
    lrshim_cli(*to_trainer(source, out := tmp_path_factory.mktemp("alone") / "out"))
    return out


def test_two_ranks_write_what_one_process_does_and_trainer_resumes_it(source, alone, tmp_path):
    done = command(*to_trainer(source, tmp_path / "out"), "--json", ranks=2)
    assert done.returncode == 0, done.stderr
    conversion = json.loads(done.stdout)
    assert 0.4 < conversion["bytes_by_rank"][0] / sum(conversion["bytes_by_rank"]) < 0.6
    assert fingerprint(tmp_path / "out") == fingerprint(alone)
    assert zipfile.ZipFile(tmp_path / "out/optimizer.pt").testzip() is None
    lrshim_cli("diff", tmp_path / "out", alone, "--tensors")
    source.assert_goes_on(moves.resumed("trainer", tmp_path / "out", conversion, sizes=SIZES))


def test_after_a_rank_dies_another_number_of_processes_finishes_the_output(source, alone, tmp_path):
    words = to_trainer(source, tmp_path / "to/out")
    done = command(*words, ranks=2, env=dying(tmp_path, signal.SIGKILL, only="RANK"))
    assert done.returncode and not (tmp_path / "to/out").exists()
    assert "no checkpoint" in refusal("check", tmp_path / "to")
    assert as_json(*words)["bytes_reused"] > 0
    assert fingerprint(tmp_path / "to/out") == fingerprint(alone)
    assert os.listdir(tmp_path / "to") == ["out"]


def test_a_value_that_one_rank_refuses_stops_all_and_is_reported_once(source, tmp_path):
    run = shutil.copytree(source.folder, tmp_path / "run")
    shard = next(run.glob("*/*rank_1_*optim_states.pt"))
    saved = torch.load(shard, weights_only=False)
    saved["optimizer_state_dict"]["base_optimizer_state"]["state"][0]["exp_avg"][-999] = torch.nan
    torch.save(saved, shard)
    done = command(*to_trainer(source, tmp_path / "out", run), ranks=2)
    assert done.returncode and done.stderr.count("has a NaN") == 1 and "--no-optimizer" in done.stderr
    assert os.listdir(tmp_path) == ["run"]


def test_a_subprocess_of_a_training_job_does_not_wait_for_the_jobs_ranks(source, tmp_path):
    inherited = {"TORCHELASTIC_RUN_ID": "job", "WORLD_SIZE": "2", "RANK": "1"}
    assert command(*to_trainer(source, tmp_path / "out"), env=inherited).returncode == 0
    assert (tmp_path / "out/optimizer.pt").exists()


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
@pytest.mark.parametrize("to", ["transformers", "megatron", "deepspeed"])
def test_a_killed_conversion_goes_on_where_it_stopped(how, to, source, tmp_path):
    words = ["convert", source.folder, "--model", source.weights, "--to", to, "-o"]
    whole = as_json(*words, tmp_path / "whole")
    done = command(*words, tmp_path / "out", env=dying(tmp_path, how))
    assert done.returncode and not (tmp_path / "out").exists()
    assert ("same command goes on" in done.stderr) == (how == signal.SIGTERM)
    rest = json.loads(command(*words, tmp_path / "out", "--json").stdout)
    assert rest["bytes_reused"] == whole["bytes_by_rank"][0] - rest["bytes_by_rank"][0] > 0
    assert rest["changes"] == whole["changes"]
    assert fingerprint(tmp_path / "out") == fingerprint(tmp_path / "whole")


def _flip_a_bit_of_each_moment(run):
    """Each file keeps its size and its modification time."""
    for shard in run.glob("*/*optim_states.pt"):
        status, data = shard.stat(), bytearray(shard.read_bytes())
        state = torch.load(shard, weights_only=False)["optimizer_state_dict"]["base_optimizer_state"]["state"]
        moment = state[0]["exp_avg"]
        data[data.index(moment.numpy().tobytes())] ^= 1
        shard.write_bytes(data)
        os.utime(shard, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("change", ["the source", "the command", "a lost part"])
def test_nothing_is_reused_after_a_change(change, source, tmp_path):
    run, flags = shutil.copytree(source.folder, tmp_path / "run"), ["--end", 20] * (change == "the command")
    assert command(*to_trainer(source, tmp_path / "out", run), env=dying(tmp_path, signal.SIGKILL)).returncode
    if change == "the source":
        _flip_a_bit_of_each_moment(run)
    elif change == "a lost part":
        for path in tmp_path.glob(".out*/new/*"):
            path.unlink()
    assert as_json(*to_trainer(source, tmp_path / "out", run), *flags)["bytes_reused"] == 0
    lrshim_cli(*to_trainer(source, tmp_path / "whole", run), *flags)
    assert fingerprint(tmp_path / "out") == fingerprint(tmp_path / "whole")
    assert not list(tmp_path.glob(".*"))


def test_a_source_that_is_written_to_meanwhile_gives_no_output(source, tmp_path):
    run, record = shutil.copytree(source.folder, tmp_path / "run"), DiskStage.record
    shard = next(run.glob("*/*optim_states.pt"))
    with mock.patch.object(DiskStage, "record", lambda *arguments: (shard.touch(), record(*arguments))):
        assert f"{shard.name}: The file changed" in refusal(*to_trainer(source, tmp_path / "out", run))
    assert os.listdir(tmp_path) == ["run"]
