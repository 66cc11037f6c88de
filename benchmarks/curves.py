"""Long curves, many groups and long tables."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from measure import LRSHIM, header, process, row

UPDATES, GROUPS, ROWS = 10**7, (500, 2000, 4000), 10**6
COSINE = ["--scheduler", "transformers.cosine", "--set", "num_warmup_steps=0", "--set", "num_training_steps=10000"]
SAMPLING = f"""
import math, time, torch, lrshim
optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=1e-3)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda k: 1 / (1 + math.log1p(k)))
start = time.perf_counter()
stored = lrshim.read(scheduler, until={ROWS}).to_json()
print(f"Sampling {ROWS:,} steps: {{time.perf_counter() - start:.2f}} s, {{len(stored) / 1e6:.1f}} MB stored.")
"""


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
        for count in GROUPS:
            rates = [1e-3 * 0.999**index for index in range(count)]
            a.write_text(
                json.dumps({"base_lrs": rates, "last_epoch": 0, "_last_lr": rates, "lr_lambdas": [{}] * count})
            )
            cost = process([*LRSHIM, "convert", a, *COSINE, "--batch-size", 1, "--to", "megatron"], repeats=3)
            row(f"`convert`, {count:,} groups on learning rates of their own", f"{cost.wall:.2f}", f"{cost.mib:.0f}")
    print(flush=True)
    subprocess.run([sys.executable, "-c", SAMPLING], check=True)
