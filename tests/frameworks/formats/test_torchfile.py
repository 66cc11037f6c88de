"""The reader and writer of torch files, against torch itself."""

import io
import pickle
import sys
import zipfile
from argparse import Namespace
from collections import OrderedDict
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils.serialization import config

from lrshim.formats import content
from lrshim.formats.torchfile import unpickler
from lrshim.formats.torchfile.file import TorchFile
from support.commands import as_json, lrshim_cli, refusal
from support.runs import Run, stock
from support.schedules import DATA, HF_LINEAR, MEGATRON, megatron_settings


def checkpoint():
    torch.manual_seed(0)
    tensors = OrderedDict((f"layer{'x' * i}", torch.randn(i * 7 + 1)) for i in range(35))
    shared, style = torch.arange(10), "cosine"
    return {
        "model": tensors,
        "odd": [torch.empty(0), shared[2:5], shared, torch.ones(2, dtype=torch.bfloat16), 2**70, (1, 2.5, None)],
        "scheduler": {"style": style, "n": 1},
        "same": {"style": style, "lr": torch.tensor(0.5, dtype=torch.float64)},
    }


def rewritten(path, edit=lambda file: None):
    file = TorchFile(path)
    edit(file)
    with path.with_suffix(".new").open("wb") as out:
        content.write(file.content(), out)
    return path.with_suffix(".new")


def edit(file):
    file.set(file.root["scheduler"], "style", "a much longer name than before")
    file.set(file.root["scheduler"], "added", [1, 2**40, -0.5, None, {"x": (True,)}])
    file.set(file.root["same"], "lr", 0.25)


def assert_edited(loaded):
    expected = checkpoint()
    expected["scheduler"].update(style="a much longer name than before", added=[1, 2**40, -0.5, None, {"x": (True,)}])
    expected["same"]["lr"] = torch.tensor(0.25, dtype=torch.float64)
    assert repr(loaded) == repr(expected)
    assert all(torch.equal(loaded["model"][name], tensor) for name, tensor in expected["model"].items())


@pytest.mark.parametrize("saving", [{}, {"compute_crc32": False}, {"storage_alignment": 4096}])
@pytest.mark.parametrize(
    ("loading", "computed_offsets"),
    [({"weights_only": False}, False), ({}, False), ({"mmap": True}, False), ({"mmap": True}, True)],
)
def test_a_rewritten_file_loads_alike_in_every_way(saving, loading, computed_offsets, tmp_path):
    with config.patch({f"save.{name}": value for name, value in saving.items()}):
        torch.save(checkpoint(), tmp_path / "a.pt")
    with config.patch({"load.calculate_storage_offsets": computed_offsets}):
        assert_edited(torch.load(rewritten(tmp_path / "a.pt", edit), **loading))


@pytest.mark.parametrize(
    "options", [{}, {"pickle_protocol": 4}, {"pickle_protocol": 5}, {"_use_new_zipfile_serialization": False}]
)
def test_other_formats_and_no_edit_gives_the_same_bytes(options, tmp_path):
    torch.save(checkpoint(), tmp_path / "a.pt", **options)
    assert rewritten(tmp_path / "a.pt").read_bytes() == (tmp_path / "a.pt").read_bytes()
    file = TorchFile(tmp_path / "a.pt")
    assert file.plain(file.root["same"]) == {"style": "cosine", "lr": 0.5}
    loaded = torch.load(rewritten(tmp_path / "a.pt", edit), weights_only=False)
    loaded["same"]["lr"] = torch.as_tensor(loaded["same"]["lr"], dtype=torch.float64)
    assert_edited(loaded)


def test_our_layout_is_torchs_own_byte_for_byte(tmp_path):
    torch.save(checkpoint(), tmp_path / "a.pt")
    same_value = rewritten(tmp_path / "a.pt", lambda file: file.set(file.root["same"], "lr", 0.5))
    assert same_value.read_bytes() == (tmp_path / "a.pt").read_bytes()
    assert zipfile.ZipFile(rewritten(tmp_path / "a.pt", edit)).testzip() is None


def test_a_scalar_that_shares_a_storage_with_a_skipped_tensor(tmp_path):
    buffer = torch.arange(10, dtype=torch.float64)
    torch.save({"first": torch.ones(3, dtype=torch.float64), "buffer": buffer, "one": buffer[7]}, tmp_path / "a.pt")
    file = TorchFile(tmp_path / "a.pt")
    assert file.plain(file.root["one"]) == 7


def test_numpy_and_tensor_values_in_a_state(tmp_path):
    state = {"start_lr": np.float64(1e-3), "warmup_iter": np.int64(10), "end_iter": 100, "num_iter": torch.tensor(5)}
    torch.save({"nested": {"my_scheduler": state}, "rng": np.random.get_state()}, tmp_path / "a.pt")
    assert as_json("inspect", tmp_path / "a.pt", "--scheduler", "bmtrain.Linear")["next_lr"] == [5e-4]


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def a_checkpoint():
    run = Run(MEGATRON, megatron_settings(), stock).after(10)
    return {
        "args": Namespace(global_batch_size=8),
        "model": torch.ones(600),
        "lr_scheduler": run.scheduler.state_dict(),
    }


def test_nothing_in_a_pickle_is_run_or_imported(tmp_path):
    (tmp_path / "planted.py").write_text("class Thing: pass")
    with mock.patch("sys.path", [str(tmp_path), *sys.path]):
        import planted

        torch.save({**a_checkpoint(), "trap": Trap(tmp_path / "sprung"), "thing": planted.Thing()}, tmp_path / "a.pt")
        del sys.modules["planted"]
        lrshim_cli(
            "convert", tmp_path / "a.pt", "--to", "megatron", "--into", tmp_path / "a.pt", "-o", tmp_path / "b.pt"
        )
    assert "planted" not in sys.modules
    assert not (tmp_path / "sprung").exists()


def saved_bytes(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def doubling():
    return b"\x80\x02}X\x09\x00\x00\x00scheduler}X\x01\x00\x00\x00x]" + b"q\x000(h\x00h\x00t" * 60 + b"ss."


CARRIED_BY_CPM = torch.load(DATA / "stored/carried-1.pt")["lrshim"].replace(HF_LINEAR, "cpm.Cosine")
BAD_FILES = {
    "is empty": b"",
    "truncated": saved_bytes(a_checkpoint())[:1500],
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n",
    "no scheduler state": saved_bytes({"weight": torch.ones(2)}),
    "neither a torch file": b"hello",
    "checksum": saved_bytes(a_checkpoint()).replace(b"cosine", b"cosinf"),
    "nests deeper": b"\x80\x02" + b"]" * 5000 + b"a" * 4999 + b".",
    "deeper than the limit": b"\x80\x02" + b"(" * 5000,
    "exceed 200,000 values": doubling(),
    "damaged": b"\x80\x02Nr\xff\xff\xff\x7fj\x00\x00\x00\x70.",
    "lacks the keys of cpm.Cosine": saved_bytes({"last_epoch": 1, "lr_lambdas": [], "lrshim": CARRIED_BY_CPM}),
    "not valid JSON": b'{"global_step": ',
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_named_with_its_cause(cause, tmp_path):
    (tmp_path / "state.pt").write_bytes(BAD_FILES[cause])
    message = refusal("inspect", tmp_path / "state.pt")
    assert cause in message
    assert message.count(str(tmp_path / "state.pt")) == 1


@pytest.mark.parametrize(
    "content", [saved_bytes({"x": "y" * 2000}), pickle.dumps({"x": "y" * 2000})], ids=["zip", "bare"]
)
def test_an_oversized_pickle_is_refused_before_it_is_read(content, tmp_path):
    (tmp_path / "state.pt").write_bytes(content)
    with mock.patch.object(unpickler, "MOST_BYTES", 1000):
        assert "larger than the limit" in refusal("inspect", tmp_path / "state.pt")
