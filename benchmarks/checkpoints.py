"""Reading and rewriting a Megatron checkpoint, beside `torch.load` and `cp`."""

import os
import sys
import tempfile
import warnings
from collections import OrderedDict
from pathlib import Path

from measure import LRSHIM, copying, header, in_turn, process, row

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

BYTES = int(os.environ.get("LRSHIM_BENCHMARK_MB", 300)) * 10**6
#: Tensors in all, and ranks.
SHAPES = ((1_000, 1), (10_000, 10))
LOAD = """
import glob, sys, torch
for path in glob.glob(sys.argv[1] + "/*/*/*.pt"):
    print(torch.load(path, mmap=True, weights_only=False)["opt_param_scheduler"])
"""


def build(root, tensors, ranks):
    """A checkpoint of Megatron's own loop, with larger weights in it."""
    import torch

    from support.megatron import saved

    saved(release="0.17.1").copy(root)
    folder = root / "iter_0000010"
    state, size = torch.load(folder / "mp_rank_00/model_optim_rng.pt", weights_only=False), BYTES // tensors // 4
    state["model"] = OrderedDict((f"decoder.layers.{i}.weight", torch.rand(size)) for i in range(tensors // ranks))
    for rank in range(ranks):
        (folder / f"mp_rank_{rank:02d}").mkdir(exist_ok=True)
        torch.save(state, folder / f"mp_rank_{rank:02d}/model_optim_rng.pt")
    return root


def main():
    warnings.simplefilter("ignore")
    reading, writing = [], []
    for tensors, ranks in SHAPES:
        with tempfile.TemporaryDirectory() as name:
            os.environ["LRSHIM_TEST_RUNS"] = name
            root, shape = build(Path(name) / "run", tensors, ranks), (f"{tensors:,}", ranks)
            load, inspect = process([sys.executable, "-c", LOAD, root], repeats=3), process([*LRSHIM, "inspect", root])
            reading.append(
                (*shape, f"{load.cpu:.2f}", f"{inspect.cpu:.3f}", f"{load.cpu / inspect.cpu:.0f}", f"{inspect.mib:.0f}")
            )
            out = Path(name) / "out"
            cp, ours = in_turn(
                [
                    copying(root, out),
                    [*LRSHIM, "convert", root, "--to", "megatron", "--end", 50, "--into", root, "-o", out],
                ],
                2,
                out,
            )
            writing.append(
                (*shape, f"{cp.wall:.2f}", f"{ours.wall:.2f}", f"{ours.wall / cp.wall:.2f}", f"{ours.mib:.0f}")
            )
    for columns, rows in (
        (("`torch.load` (CPU s)", "`inspect` (CPU s)", "Times less"), reading),
        (("`cp -r` and `sync` (s)", "`convert --into` (s)", "Ratio"), writing),
    ):
        header("Tensors", "Ranks", *columns, "Memory (MiB)")
        for cells in rows:
            row(*cells)
        print()
