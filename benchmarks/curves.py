"""Comparing two curves at each of 10 million updates."""

import json
import tempfile
from pathlib import Path

from measure import LRSHIM, header, process, row

UPDATES = 10**7


def main():
    with tempfile.TemporaryDirectory() as name:
        a, b = Path(name) / "a.json", Path(name) / "b.json"
        for path, floor in ((a, 1e-4), (b, 2e-4)):
            lengths = {"lr_warmup_steps": 1000, "lr_decay_steps": UPDATES + 2000, "num_steps": 2000}
            path.write_text(json.dumps({"max_lr": 1e-3, "min_lr": floor, "lr_decay_style": "cosine", **lengths}))
        header("Command", "Wall (s)", "Memory (MiB)")
        for label, words, status in (
            ("`diff`", ["diff", a, b], 1),
            ("`convert`, exact", ["convert", a, "--to", "transformers"], 0),
            ("`convert`, fitted to a tolerance", ["convert", a, "--to", "bmtrain", "--tolerance", 0.1], 0),
        ):
            cost = process([*LRSHIM, *words, "--batch-size", 1], status=status)
            row(label, f"{cost.wall:.2f}", f"{cost.mib:.0f}")
