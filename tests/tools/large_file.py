"""Rewrites a torch file of over 4 GiB and checks it with torch. It needs 9 GB of disk, so it is not part of CI."""

import filecmp
import tempfile
from pathlib import Path

import torch
from torch.utils.serialization import config

from lrshim.formats import content
from lrshim.formats.torchfile.file import TorchFile


def rewritten(path, name, key, value):
    file = TorchFile(path)
    file.set(file.root, key, value)
    with path.with_name(name).open("wb") as out:
        content.write(file.content(), out)
    return path.with_name(name)


def main():
    # One record that is itself over 4 GiB, and small ones on both sides of that offset.
    large = torch.arange(2**29 + 1000)
    saved = {"before": torch.rand(7), "large": large, "after": torch.rand(9), "lr": torch.tensor(0.5), "step": 1}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "large.pt"
        torch.save(saved, path)
        edited = rewritten(path, "edited.pt", "step", "x" * 1000)
        for options, computed in (({}, False), ({"mmap": True}, False), ({"mmap": True}, True)):
            with config.patch({"load.calculate_storage_offsets": computed}):
                loaded = torch.load(edited, weights_only=True, **options)
            assert loaded.pop("step") == "x" * 1000
            assert all(torch.equal(loaded[name], saved[name]) for name in loaded)
        del loaded
        edited.unlink()
        assert filecmp.cmp(path, rewritten(path, "same.pt", "lr", 0.5), shallow=False)
        print(f"{path.stat().st_size:,} bytes: loads alike, and is laid out byte for byte as torch does it")


if __name__ == "__main__":
    main()
