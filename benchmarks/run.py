"""Measures each figure in docs/performance.md beside its peer: `python benchmarks/run.py [PART ...]`."""

import compileall
import os
import sys
from pathlib import Path

import checkpoints
import curves
import imports
import launches
import logs
import maps
import moves
import ranks
import steps
import tensor_counts

PARTS = {
    "steps": steps,
    "imports": imports,
    "checkpoints": checkpoints,
    "moves": moves,
    "ranks": ranks,
    "tensors": tensor_counts,
    "maps": maps,
    "curves": curves,
    "logs": logs,
    "launches": launches,
}

if __name__ == "__main__":
    # An installed package has its bytecode, and so have the peers.
    for root in ("compat", "adapters"):
        compileall.compile_dir(Path(__file__).parents[1] / root, quiet=1)
    os.environ.setdefault("DS_ACCELERATOR", "cpu")
    os.environ.setdefault("HF_HUB_OFFLINE", "1")
    for name in sys.argv[1:] or PARTS:
        print(f"\n## {name}\n", flush=True)
        PARTS[name].main()
