"""`check --log` on a long Megatron log, beside a bare pass of one regular expression."""

import json
import math
import sys
import tempfile
from pathlib import Path

from measure import LRSHIM, header, in_turn, row

LINES = (30_000, 300_000, 900_000)
BATCH, PEAK = 512, 3e-4
_LINE = (
    " [2025-01-01 00:00:00] iteration {0:8d}/{1:8d} | consumed samples: {2:12d} | elapsed time per iteration (ms): "
    "1234.5 | learning rate: {3:.6E} | global batch size:   512 | lm loss: 2.345678E+00 | loss scale: 1.0 | "
    "grad norm: 0.123 | number of skipped iterations:   0 | number of nan iterations:   0 |\n"
)
BARE = r"""
import re, sys
search = re.compile(r"iteration +(\d+)/.*learning rate: (\S+)").search
print(len([(int(found[1]), float(found[2])) for line in open(sys.argv[1]) if (found := search(line))]))
"""


def main():
    header("Lines", "They print", "Bare pass (s)", "`check --log` (s)", "Ratio", "Memory (MiB)")
    for lines, lag in (*((count, 0) for count in LINES), (LINES[1], 1)):
        # Older forks print the learning rate that was just used, and no count of samples.
        line = _LINE.replace("consumed samples: {2:12d} | ", "") if lag else _LINE
        with tempfile.TemporaryDirectory() as name:
            state, log, total = Path(name, "state.json"), Path(name, "train.log"), 2 * lines
            lengths = {"lr_warmup_steps": 0, "lr_decay_steps": total * BATCH, "num_steps": lines * BATCH}
            state.write_text(json.dumps({"max_lr": PEAK, "min_lr": 0.0, "lr_decay_style": "cosine", **lengths}))
            with log.open("w") as out:
                for k in range(1, lines + 1):
                    out.write(line.format(k, total, k * BATCH, PEAK * (1 + math.cos(math.pi * (k - lag) / total)) / 2))
            check = [*LRSHIM, "check", state, "--batch-size", BATCH, "--log", log]
            bare, ours = in_turn([[sys.executable, "-c", BARE, log], check], 5)
            printed = "the learning rate just used" if lag else "the next learning rate"
            row(
                f"{lines:,}",
                printed,
                f"{bare.wall:.2f}",
                f"{ours.wall:.2f}",
                f"{ours.wall / bare.wall:.1f}",
                f"{ours.mib:.0f}",
            )
