"""Reading configs at the size limit, and scripts of growing length."""

import json
import tempfile
from pathlib import Path

from measure import LRSHIM, header, process, row

SIZE = int(3.9 * 2**20)
SETTINGS = {"learning_rate": 1e-3, "lr_scheduler_type": "cosine", "max_steps": 1000}
LAUNCH = "torchrun pretrain_gpt.py --lr 1e-3 --train-iters 1000 --global-batch-size 8\n"


def inputs():
    """Each one's label, file name, text and exit status."""
    head = "".join(f"{key}: {value}\n" for key, value in SETTINGS.items())
    yield "A config of three keys", "a.yaml", head, 0
    paths = {f"key_{index:06}": "/data/shard_00000.bin" for index in range(SIZE // 39)}
    yield "JSON, 3.9 MiB of keys", "a.json", json.dumps({**SETTINGS, **paths}), 0
    yield "YAML, the same keys", "a.yaml", head + "".join(f"{k}: {v}\n" for k, v in paths.items()), 2
    yield "YAML, 3.9 MiB of list items", "a.yaml", head + "data:\n" + "- 1\n" * (SIZE // 4), 2
    for count in (10_000, 20_000, 40_000):
        yield (
            f"A script of {count:,} assignments",
            "a.sh",
            "".join(f"V{n}=${{W:-{n}}}\n" for n in range(count)) + LAUNCH,
            0,
        )


def main():
    header("Input", "Outcome", "Wall (s)", "Memory (MiB)")
    with tempfile.TemporaryDirectory() as folder:
        for label, name, text, status in inputs():
            (path := Path(folder, name)).write_text(text)
            cost = process([*LRSHIM, "inspect", "--config", path, "--step", 1], status=status)
            row(label, "refused" if status else "read", f"{cost.wall:.2f}", f"{cost.mib:.0f}")
