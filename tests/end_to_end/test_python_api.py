"""Whatever a command does, a public function does too."""

import shutil

import pytest

import lrshim
from support import moves
from support.commands import as_json, fingerprint, refusal

pytestmark = pytest.mark.xdist_group("moves")
LAUNCH = "python train.py --learning_rate 0.02 --lr_scheduler_type cosine --warmup_steps 3 --max_steps 14"
LAUNCH += " --per_device_train_batch_size 12 --max_grad_norm"


def test_convert_writes_what_the_command_writes(tmp_path):
    source = moves.saved("engine", 3, stage=1)
    printed = source.convert("transformers", source.weights, tmp_path / "cli", "--interval", "save=3")
    done = lrshim.convert(source.folder, "hf", output=tmp_path / "py", into=str(source.weights), intervals={"save": 3})
    assert fingerprint(tmp_path / "py") == fingerprint(tmp_path / "cli")
    assert (done.launch, list(done.notes), done.requires) == (printed["launch"], printed["notes"], printed["requires"])
    assert done.optimizer_state == "moved"
    source.assert_goes_on(moves.resumed("trainer", tmp_path / "py", {"launch": done.launch}))


def test_convert_refuses_as_the_command_does(tmp_path):
    source = moves.saved("engine", 3, stage=1)
    for keywords, words in [
        ({"into": source.weights}, "Give -o"),
        ({"into": source.weights, "output": source.weights / "inside"}, "inside"),
        ({"into": source.weights, "output": tmp_path / "out", "layout": "zero"}, "deepspeed, fsdp"),
        ({"optimizer": True}, "give --into"),
    ]:
        with pytest.raises(lrshim.LrshimError, match=words):
            lrshim.convert(source.folder, "transformers", **keywords)
    assert not list(tmp_path.iterdir())


def test_convert_writes_a_state_from_a_source_in_memory(tmp_path):
    state = lrshim.read(moves.saved("trainer", 2, model="llama").folder)
    lrshim.convert(state, "megatron", output=tmp_path / "state.pt")
    assert lrshim.diff(state, tmp_path / "state.pt").same


@pytest.mark.parametrize(("clipping", "codes"), [(0, []), (1, ["clipping-changed"])])
def test_check(clipping, codes):
    folder = moves.saved("trainer", 2, model="llama").folder
    words = [*LAUNCH.split(), clipping, "--resume_from_checkpoint", folder]
    for command in (words, " ".join(map(str, words))):
        report = lrshim.check(folder, command)
        assert (report.healthy, [finding.code for finding in report.findings]) == (not codes, codes)
    with pytest.raises(lrshim.MissingFactError, match="other-checkpoint"):
        lrshim.check(folder, f"{LAUNCH} 0")
    assert lrshim.check(folder).as_dict() == as_json("check", folder)


def test_replan_checkpoint_and_diff(tmp_path):
    folder = moves.saved("trainer", 2, model="llama").folder
    done = lrshim.replan_checkpoint(folder, tmp_path / "py", end=30, decay="linear")
    assert done.launch == as_json("replan", folder, "--end", 30, "--decay", "linear", "-o", tmp_path / "cli")["launch"]
    assert fingerprint(tmp_path / "py") == fingerprint(tmp_path / "cli")
    found, printed = lrshim.diff(folder, tmp_path / "py"), as_json("diff", folder, tmp_path / "py", status=1)
    assert (found.same, found.first_update, found.max_gap) == (False, printed["first_update"], printed["max_gap"])


def test_an_error_names_an_input_whose_path_is_an_ordinary_word(tmp_path, monkeypatch):
    source = moves.saved("engine", 3, stage=1)
    monkeypatch.chdir(tmp_path)
    shutil.copytree(source.weights, "weights", ignore=shutil.ignore_patterns("*.safetensors"))
    assert refusal("convert", source.folder, "--to", "hf", "--into", "weights", "-o", "out").startswith(
        "lrshim: weights: "
    )
