"""A run that is large enough for its files to be written in parts, and commands that convert it."""

import os
import subprocess
import sys

from support import moves

SIZES = {"num_attention_heads": 4, "num_key_value_heads": 2, "hidden_size": 128, "intermediate_size": 384}
SIZES |= {"vocab_size": 2000}
#: A process runs this at its start. It kills itself once it has finished some items.
_DIES = """
import itertools, os
if os.environ.get("RANK", "1") == "1":
    from lrshim.writing.disk_stage import DiskStage

    record, count = DiskStage.record, itertools.count(1)

    def dying(*arguments):
        record(*arguments)
        if next(count) == 6 and "{only}" in os.environ:
            os.kill(os.getpid(), {signal})

    DiskStage.record = dying
"""


def saved():
    return moves.saved("engine", 2, stage=2, sizes=SIZES)


def to_trainer(source, out, folder=None):
    return ["convert", folder or source.folder, "--model", source.weights, "--to", "transformers", "-o", out]


def dying(folder, signal, only="PATH"):
    """The environment in which a process that has the variable `only` dies midway. Under torchrun, rank 1 does."""
    (folder / "site").mkdir()
    (folder / "site/sitecustomize.py").write_text(_DIES.format(signal=int(signal), only=only))
    return {"PYTHONPATH": os.pathsep.join([str(folder / "site"), *filter(None, [os.environ.get("PYTHONPATH")])])}


def command(*words, ranks=None, env=None):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", ranks]
    return subprocess.run(
        [sys.executable, *map(str, [*(launcher if ranks else []), "-m", "lrshim", *words])],
        capture_output=True,
        text=True,
        timeout=180,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | (env or {}),
    )
