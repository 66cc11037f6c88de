"""Measures each figure in docs/performance.md beside its peer: `python benchmarks/run.py [PART ...]`."""

import os
import sys

import checkpoints
import curves
import imports
import steps

PARTS = {"steps": steps, "imports": imports, "checkpoints": checkpoints, "curves": curves}

if __name__ == "__main__":
    os.environ.setdefault("DS_ACCELERATOR", "cpu")
    for name in sys.argv[1:] or PARTS:
        print(f"\n## {name}\n", flush=True)
        PARTS[name].main()
