"""Checkpoints that Megatron's own loop saved, and launches that resume them."""

import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest

from lrshim.formats.content import to_bytes
from lrshim.formats.torchfile.file import TorchFile
from lrshim.formats.torchfile.nodes import view
from support import loops
from support.commands import as_json, finding_codes
from support.loops import LATEST, Trained

#: A floored cosine over 24 updates, which most tests convert from update 10.
SCHEDULE = {
    "--lr": 1e-3,
    "--min-lr": 1e-4,
    "--lr-decay-style": "cosine",
    "--lr-warmup-iters": 4,
    "--train-iters": 24,
    "--global-batch-size": 8,
    "--weight-decay": 0.1,
}
BY_SAMPLES = {"--train-iters": None, "--lr-warmup-iters": None, "--train-samples": 196, "--lr-warmup-samples": 30}
DECOUPLED = {"--decoupled-lr": 3e-3, "--decoupled-min-lr": 2e-4}
WSD = {"--lr-decay-style": "WSD", "--lr-wsd-decay-iters": 15, "--lr-wsd-decay-style": "linear"}
#: The batch doubles at sample 96, which is iteration 12. A sample has 8 tokens.
STEPPED = {"--global-batch-size": None, "--step-batch-size-schedule": "0:8 768:16", "--seq-length": 8}
RAMPUP = {**BY_SAMPLES, "--train-samples": 300, "--global-batch-size": 16, "--rampup-batch-size": [8, 8, 96]}
OVERRIDE, USE_CHECKPOINT = "--override-opt_param-scheduler", "--use-checkpoint-opt_param-scheduler"

PER_RANK = "--ckpt-format torch"
#: The loss scale starts too high, so the first updates are skipped.
FP16 = "--fp16 --initial-loss-scale 524288 --hysteresis 1"
FOUR_RANKS = (
    f"{PER_RANK} --micro-batch-size 8 --num-layers 2 --tensor-model-parallel-size 2 --pipeline-model-parallel-size 2"
)
DISTRIBUTED = "--bf16 --use-distributed-optimizer"


def on(release, *values, **options):
    """A test's parameters, in a group that keeps one release's launches with one worker."""
    marks = [] if release == LATEST else [pytest.mark.xdist_group(release)]
    return pytest.param(release, *values, marks=marks, **options)


@dataclass(frozen=True)
class Saved:
    """A run that saved at iteration `at`, and went on to its end. No test may change its folder."""

    folder: Path
    unbroken: Trained
    at: int
    schedule: dict
    #: The flags that are not the schedule's.
    setup: str
    release: str
    ranks: int

    @property
    def rest(self):
        return self.unbroken.rates(self.at)

    def launch(self, schedule, folder=None, **options):
        options = {"release": self.release, "ranks": self.ranks, **options}
        return loops.megatron(self.setup, schedule, "--load", folder or self.folder, **options)

    def script(self, schedule, folder, loads=None):
        path, words = folder / "launch.sh", loops.words(self.setup, schedule, "--load", loads or self.folder)
        path.write_text(shlex.join(["torchrun", "pretrain_gpt.py", *words]))
        return path

    def advised(self, launch, scratch, folder=None, *facts, **options):
        """Launch with flags that lrshim printed, which `check` has to pass."""
        assert finding_codes(folder or self.folder, "--config", self.script(launch, scratch, folder), *facts) == []
        return self.launch(launch, folder, **options)

    def take(self, source, scratch, *flags):
        """Put a source's schedule into this checkpoint, and resume that with the printed flags."""
        out = as_json("convert", source, "--to", "megatron", *flags, "--into", self.folder, "-o", scratch / "out")
        assert out["exact"]
        return self.advised(out["launch"], scratch, scratch / "out")

    def copy(self, to):
        return shutil.copytree(self.folder, to, dirs_exist_ok=True)


def saved(changes=(), setup=PER_RANK, release=LATEST, ranks=1, at=10):
    schedule = {**SCHEDULE, **dict(changes)}
    if "--micro-batch-size" not in setup:
        setup += f" --micro-batch-size {8 // ranks}"

    def train(folder):
        options = {"release": release, "ranks": ranks}
        trained = loops.megatron(setup, schedule, "--save", folder, f"--save-interval {at}", save_at=at, **options)
        # From 0.20, a run that saves also exits when its batch changes.
        return loops.megatron(setup, schedule, **options) if "--step-batch-size-schedule" in schedule else trained

    return Saved(*loops.once(train, schedule, setup, release, ranks, at), at, schedule, setup, release, ranks)


def damage(path, place, **values):
    """Set entries of the dict or object that some keys lead to, in a rank's file."""
    document = TorchFile(path)
    node = document.root
    for key in place:
        node = node[key] if isinstance(node, list) else view(node)[key]
    for key, value in values.items():
        document.set(node, key, value)
    path.write_bytes(to_bytes(document.content()))
