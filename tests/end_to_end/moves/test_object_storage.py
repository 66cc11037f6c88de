"""Sources and outputs on a local S3 server."""

import json
import re

import pytest

import lrshim
from support import large_runs, megatron_moves, moves, s3
from support.commands import MANIFEST, as_json, finding_codes, fingerprint, lrshim_cli, refusal
from support.large_runs import SIZES, command, to_trainer
from support.schedules import DATA

pytestmark = pytest.mark.xdist_group("moves")
OUT = f"s3://{s3.BUCKET}/out"


@pytest.fixture
def server(monkeypatch):
    with s3.serving(monkeypatch) as running:
        yield running


@pytest.fixture(scope="module")
def source():
    return large_runs.saved()


def files_in(folder):
    return {name: digest for name, digest in fingerprint(folder).items() if name != MANIFEST}


@pytest.mark.parametrize("ranks", [None, 2])
def test_a_move_from_and_to_s3_resumes(ranks, server, source, tmp_path):
    done = command(*to_trainer(source, OUT, server.upload(source.folder, "run")), "--json", "-v", ranks=ranks)
    assert done.returncode == 0, done.stderr
    assert server.created()[-1] == "out/trainer_state.json"
    out = server.download("out", tmp_path / "out")
    lrshim_cli(*to_trainer(source, tmp_path / "local"))
    assert files_in(out) == files_in(tmp_path / "local")
    written = b"".join(path.read_bytes() for path in out.rglob("*")) + (done.stdout + done.stderr).encode()
    assert s3.SECRET.encode() not in written and s3.KEY.encode() not in written
    if not ranks:
        source.assert_goes_on(moves.resumed("trainer", out, json.loads(done.stdout), sizes=SIZES))


@pytest.mark.parametrize(
    ("make", "flags", "mark"),
    [
        (lambda: megatron_moves.saved("llama"), ["--to", "transformers"], "trainer_state.json"),
        (lambda: megatron_moves.saved("llama"), ["--end", 20], "latest_checkpointed_iteration.txt"),
        (lambda: moves.saved("trainer"), ["--to", "deepspeed"], "latest_universal"),
        (lambda: moves.saved("trainer"), ["--end", 20], "trainer_state.json"),
        (lambda: moves.saved("trainer", model="tied"), ["--to", "megatron"], "latest_checkpointed_iteration.txt"),
    ],
)
def test_each_format_is_read_and_written_as_on_a_disk(make, flags, mark, server, tmp_path):
    folder = make().folder
    lrshim_cli("convert", server.upload(folder, "run"), *flags, "-o", OUT)
    assert server.created()[-1] == f"out/{mark}"
    lrshim_cli("convert", folder, *flags, "-o", tmp_path / "local")
    assert files_in(server.download("out", tmp_path / "out")) == files_in(tmp_path / "local")
    assert finding_codes(OUT) == finding_codes(tmp_path / "local")
    lrshim_cli("diff", OUT, tmp_path / "local", "--tensors")


@pytest.mark.parametrize("name", ["inspect", "check"])
def test_only_the_needed_ranges_are_fetched(name, server, source):
    on_s3, local = as_json(name, server.upload(source.folder, "run")), as_json(name, source.folder)
    assert json.dumps(on_s3).replace(f"s3://{s3.BUCKET}/run", str(source.folder)) == json.dumps(local)
    size = sum(path.stat().st_size for path in source.folder.rglob("*"))
    assert sum(served.sent for served in server.log) < size / 10


def _is_a_long_read(request):
    return (
        request.method == "GET" and request.range and request.range.ranges[0][1] - request.range.ranges[0][0] > 200_000
    )


@pytest.mark.parametrize("is_changed", [False, True])
def test_a_read_that_fails_midway_leaves_nothing_complete_and_a_rerun_finishes(is_changed, server, source, tmp_path):
    words = ["convert", server.upload(source.folder, "run"), "-o", OUT]
    server.fails = lambda request: _is_a_long_read(request) and sum("partial" in key for key in server.created()) > 2
    message = refusal(*words)
    assert "optim_states.pt" in message and "same command" in message
    assert "latest_universal" not in server.keys("out")
    assert finding_codes(OUT) == ["file-damaged"]
    server.fails = lambda request: False
    if is_changed:
        shard = next(source.folder.glob("*/*optim_states.pt"))
        server.put(f"run/{shard.relative_to(source.folder)}", shard.read_bytes() + b"\0")
    assert (as_json(*words)["bytes_reused"] == 0) == is_changed
    lrshim_cli("convert", source.folder, "-o", tmp_path / "local")
    assert files_in(server.download("out", tmp_path / "out")) == files_in(tmp_path / "local")


def test_a_request_that_fails_is_never_taken_for_an_absent_file(server, source):
    url = server.upload(source.folder, "run")
    server.fails = lambda request: "global_step" in request.args.get("prefix", "")
    assert "could not read it (PermissionError)" in refusal("inspect", url)
    assert "no such file" in refusal("inspect", f"{url}-2")


def test_a_users_objects_are_never_replaced(server):
    folder = moves.saved("trainer").folder
    words = ["convert", server.upload(folder, "run"), "--end", 20, "-o"]
    assert "overlaps the input" in refusal(*words, f"s3://{s3.BUCKET}/run/inside", "--force")
    assert "no record of writing" in refusal(*words, server.upload(folder, "other"), "--force")
    lrshim_cli(*words, OUT)
    assert "Give --force" in refusal(*words, OUT)
    lrshim.convert(folder, "deepspeed", output=OUT, force=True)
    assert "optimizer.pt" not in server.keys("out")
    server.put("out/config.json", b"{}")
    server.log.clear()
    assert "config.json" in refusal(*words, OUT, "--force")
    assert {served.method for served in server.log} <= {"GET", "HEAD"}


@pytest.mark.parametrize("force", [[], ["--force"]])
def test_objects_that_a_user_saves_over_an_interrupted_output_are_kept(force, server):
    words = ["convert", moves.saved("trainer").folder, "--end", 20, "-o", OUT, *force]
    if force:
        lrshim_cli(*words)
    server.fails = lambda request: request.method != "GET" and request.path.endswith("/out/optimizer.pt")
    refusal(*words)
    server.fails = lambda request: False
    server.put("out/optimizer.pt", b"the user's own")
    server.log.clear()
    assert "optimizer.pt" in refusal(*words)
    assert {served.method for served in server.log} <= {"GET", "HEAD"}


def test_an_object_that_was_written_but_not_yet_recorded_is_written_again(server, tmp_path):
    words = ["convert", moves.saved("trainer").folder, "--end", 20, "-o"]
    server.fails = lambda request: request.method == "PUT" and re.search(r"partial/\w+-\d+-", request.path)
    refusal(*words, OUT)
    assert any("partial" not in key for key in server.keys("out"))
    server.fails = lambda request: False
    assert as_json(*words, OUT)["bytes_reused"] == 0
    lrshim_cli(*words, tmp_path / "local")
    assert files_in(server.download("out", tmp_path / "out")) == files_in(tmp_path / "local")


def test_a_stored_manifest_still_vouches_for_its_objects(server):
    url = server.upload(sample := DATA / "stored/output-in-a-store-1", "out")
    # An object's version depends on how it was uploaded, and lrshim uploads in parts.
    where = {"Bucket": s3.BUCKET, "Key": "out/weights.txt"}
    where["UploadId"] = server.client.create_multipart_upload(**where)["UploadId"]
    part = server.client.upload_part(**where, PartNumber=1, Body=(sample / "weights.txt").read_bytes())
    server.client.complete_multipart_upload(
        **where, MultipartUpload={"Parts": [{"PartNumber": 1, "ETag": part["ETag"]}]}
    )
    lrshim_cli("convert", moves.saved("trainer").folder, "--to", "deepspeed", "-o", url, "--force")
    assert {"weights.txt", "trainer_state.json"}.isdisjoint(server.keys("out"))


def test_a_single_file_and_the_python_functions(server):
    folder = moves.saved("trainer").folder
    lrshim.convert(server.upload(folder, "run"), "bmtrain", tolerance=1, output=f"{OUT}.pt")
    assert lrshim.read(f"{OUT}.pt").step == moves.AT
    assert lrshim.check(f"s3://{s3.BUCKET}/run").healthy


@pytest.mark.parametrize("url", ["s3://key:hunter2@runs/a", "s3://key:hunter2/x@runs/a", "az://runs/a?sig=hunter2"])
def test_a_url_with_a_secret_is_refused_and_not_repeated(url):
    message = refusal("inspect", url)
    assert "in the environment" in message and "hunter2" not in message
    with pytest.raises(lrshim.LrshimError) as error:
        lrshim.read(url)
    assert "hunter2" not in str(error.value)
