"""Reading and rewriting a Megatron-like checkpoint, beside `torch.load` and `cp`."""

import os
import shutil
import sys
import tempfile
import warnings
from collections import OrderedDict
from pathlib import Path

from measure import LRSHIM, header, median, once, process, row

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

BYTES = 2 * 10**9
#: Tensors in all, and ranks.
SHAPES = ((1_000, 1), (10_000, 10), (10_000, 1))
LOAD = """
import glob, sys, torch
for path in glob.glob(sys.argv[1] + "/*/*/*.pt"):
    print(torch.load(path, mmap=True, weights_only=False)["opt_param_scheduler"])
"""


def build(root, tensors, ranks):
    import torch
    from megatron.core.enums import ModelType

    from support.checkpoints import megatron_state, save_megatron

    # Real arguments number several hundred, and their enums make torch.load import Megatron.
    state = megatron_state(model_type=ModelType.encoder_or_decoder, **{f"argument_{i}": i for i in range(700)})
    size = BYTES // tensors // 4
    state["model"] = OrderedDict((f"decoder.layers.{i}.weight", torch.rand(size)) for i in range(tensors // ranks))
    return save_megatron(root, state, [f"mp_rank_{rank:02d}" for rank in range(ranks)])


def copy_costs(root, out):
    commands = (
        ["cp", "-r", root, out],
        [*LRSHIM, "convert", root, "--to", "megatron", "--end", 50, "--into", root, "-o", out],
    )
    costs = ([], [])
    for _ in range(7):
        for command, measured in zip(commands, costs, strict=True):
            os.sync()
            measured.append(once(command))
            shutil.rmtree(out)
    return map(median, costs)


def main():
    warnings.simplefilter("ignore")
    reading, writing = [], []
    for tensors, ranks in SHAPES:
        with tempfile.TemporaryDirectory() as name:
            root, shape = build(Path(name) / "run", tensors, ranks), (f"{tensors:,}", ranks)
            load, inspect = process([sys.executable, "-c", LOAD, root], repeats=3), process([*LRSHIM, "inspect", root])
            reading.append(
                (*shape, f"{load.cpu:.2f}", f"{inspect.cpu:.3f}", f"{load.cpu / inspect.cpu:.0f}", f"{inspect.mib:.0f}")
            )
            cp, ours = copy_costs(root, Path(name) / "out")
            writing.append(
                (*shape, f"{cp.wall:.2f}", f"{ours.wall:.2f}", f"{ours.wall / cp.wall:.2f}", f"{ours.mib:.0f}")
            )
    for columns, rows in (
        (("`torch.load` (CPU s)", "`inspect` (CPU s)", "Times less"), reading),
        (("`cp -r` (s)", "`convert --into` (s)", "Ratio"), writing),
    ):
        header("Tensors", "Ranks", *columns, "Memory (MiB)")
        for cells in rows:
            row(*cells)
        print()
