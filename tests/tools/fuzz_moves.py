"""Damages real checkpoints and moves them: `PYTHONPATH=tests python tests/tools/fuzz_moves.py SECONDS [SEED]`.

Each try changes a few bytes of what describes the tensors in one file, of the source or of the target. The command must
end with one of its statuses, within the time limit, and with a whole output or none. It is not part of CI.
"""

import os
import random
import shutil
import signal
import sys
import tempfile
import time
import traceback
import zipfile
from collections import Counter
from pathlib import Path

from click.testing import CliRunner

from lrshim.cli import main as lrshim
from support import megatron_moves, moves
from support.commands import MANIFEST
from support.megatron_moves import BUCKETS, TORCH, TP

COSINE = "--scheduler transformers.cosine --set num_warmup_steps=3 --set num_training_steps=14"
MOST_SECONDS = 20


def pairs(folder):
    """Each source, its target, and the flags."""
    trainer = moves.saved("trainer", model="as megatron's llama")
    for source, flags in (
        (moves.saved("engine", 2, stage=2), "--to hf"),
        (moves.saved("engine", 2, stage=3), "--to deepspeed"),
        (moves.saved("bmt", 2, decay=0.0), "--to hf --layout fsdp --scheduler bmtrain.Cosine"),
        (moves.saved("booster"), f"--to deepspeed {COSINE}"),
        (moves.saved("distributed", 2), f"--to hf --layout accelerate {COSINE}"),
        (megatron_moves.saved("llama", f"{BUCKETS} {TP}", 4), "--to hf"),
        (megatron_moves.saved("gpt2", f"{TORCH} {BUCKETS}", 2), "--to deepspeed"),
    ):
        yield source.folder, source.weights, flags
    yield trainer.folder, megatron_moves.converted("llama", trainer.weights, folder / "weights"), "--to megatron"
    for source in (moves.saved("own_file"), moves.saved("lit"), moves.saved("fsdp", 2, form="SHARDED_STATE_DICT")):
        yield source.folder, source.folder, f"--to hf {COSINE}"


def changed(data, rng, stop=None):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        place = rng.randrange(stop or len(data))
        data[place] = rng.choice([data[place] + 1, data[place] - 1, 0, 255, rng.randrange(256), rng.choice(data)]) % 256
    return bytes(data)


def damage(path, rng):
    data = path.read_bytes()
    if rng.random() < 0.05:
        path.write_bytes(data[: rng.randrange(len(data))])
    elif path.suffix != ".distcp" and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            records = {name: archive.read(name) for name in archive.namelist()}
        with zipfile.ZipFile(path, "w") as archive:
            for name, record in records.items():
                archive.writestr(name, changed(record, rng) if name.endswith("data.pkl") else record)
    else:
        header = 8 + int.from_bytes(data[:8], "little") if path.suffix == ".safetensors" else None
        path.write_bytes(changed(data, rng, header))


def too_slow(*_):
    raise RuntimeError(f"It took over {MOST_SECONDS} s")


def main(seconds, seed=0):
    signal.signal(signal.SIGALRM, too_slow)
    with tempfile.TemporaryDirectory() as name:
        os.environ.setdefault("LRSHIM_TEST_RUNS", name)
        cases, outcomes, place = list(pairs(Path(name))), Counter(), Path(name, "place")
        stop = time.monotonic() + seconds
        while time.monotonic() < stop:
            rng, seed = random.Random(seed), seed + 1
            source, target, flags = rng.choice(cases)
            sides = [shutil.copytree(source, place / "source"), shutil.copytree(target, place / "target")]
            path = rng.choice(sorted(p for p in place.rglob("*") if p.is_file() and p.stat().st_size))
            damage(path, rng)
            move = ["convert", sides[0], "--into", sides[1], "--optimizer", "-o", place / "out", *flags.split()]
            signal.alarm(MOST_SECONDS)
            results = [CliRunner().invoke(lrshim, list(map(str, words))) for words in (["check", sides[0]], move)]
            signal.alarm(0)
            left = {entry.name for entry in place.iterdir()} - {"source", "target"}
            is_whole = (place / "out" / MANIFEST).exists() if results[1].exit_code == 0 else not left
            crash = next((r.exc_info for r in results if not isinstance(r.exception, SystemExit | None)), None)
            outcomes["fault" if crash or not is_whole else results[1].exit_code] += 1
            if crash or not is_whole:
                cause = "".join(traceback.format_exception(*crash)[-3:]) if crash else f"It left {left}"
                print(f"Seed {seed - 1}, {path.relative_to(place)}:\n{cause}", flush=True)
            shutil.rmtree(place)
    print(dict(outcomes))
    return "fault" in outcomes


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
