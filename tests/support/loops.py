"""Launches the frameworks' own training loops, which are in tests/loops."""

import atexit
import hashlib
import json
import os
import shlex
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

from filelock import FileLock

TESTS = Path(__file__).parents[1]
#: scripts/test installs each release of Megatron in a folder of its own here.
RELEASES = Path(os.environ.get("LRSHIM_MEGATRONS", Path(sys.prefix, "megatron")))
LATEST = "0.21.0"


class LaunchError(Exception):
    """The framework stopped with this error."""


class Trained(list):
    """What each iteration used: `lr` and `weight_decay` for each group, the `loss` and the `samples`."""

    def rates(self, start=0):
        """Those of the updates that were really made, from an iteration on."""
        return [update["lr"] for update in self[start:] if update["samples"]]

    def of(self, key, start=0):
        return [update[key] for update in self[start:]]


@cache
def _server(framework, release):
    folders = [TESTS]
    if release:
        assert (RELEASES / release).is_dir(), f"Megatron {release} is not installed: run scripts/test"
        folders.append(RELEASES / release)
    path = os.pathsep.join([*map(str, folders), *filter(None, [os.environ.get("PYTHONPATH")])])
    server = subprocess.Popen(
        [sys.executable, "-m", "loops.server", framework],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": path},
        cwd=tempfile.gettempdir(),
        text=True,
    )
    atexit.register(server.communicate)
    return server


def _launch(framework, release, request):
    server = _server(framework, release)
    print(json.dumps(request, default=str), file=server.stdin, flush=True)
    line = server.stdout.readline()
    assert line, f"{framework} could not be imported: run `python -m loops.server {framework}` to see why"
    answer = json.loads(line)
    if "error" in answer:
        error = LaunchError(answer["error"])
        error.add_note(answer["log"][-3000:])
        raise error
    return Trained(answer["updates"])


def words(*parts):
    """A command line from text, paths, and dicts of flags such as a conversion's `launch`."""
    found = []
    for part in parts:
        if not isinstance(part, dict):
            found += shlex.split(part) if isinstance(part, str) else [str(part)]
            continue
        for flag, value in part.items():
            values = [] if value is True else value if isinstance(value, list) else [value]
            found += [] if value is None else [flag, *map(str, values)]
    return found


def megatron(*flags, release=LATEST, ranks=1, save_at=None, drop_in=False, tokens=97, **others):
    request = {"flags": words(*flags), "ranks": ranks, "save_at": save_at, "drop_in": drop_in, "tokens": tokens}
    return _launch("megatron", release, {**request, **others})


def bmtrain(scheduler, settings, until, ranks=1, **options):
    request = {"scheduler": scheduler, "settings": settings, "until": until, "ranks": ranks, **options}
    return _launch("bmtrain", None, request)


def whole_run(loop, ranks=1, **options):
    """One of the loops of tests/loops/moves_loop.py, which all train one model on the same data."""
    return _launch("moves", None, {"loop": loop, "ranks": ranks, **options})


def once(make, *key):
    """The folder that `make(folder)` filled and the run that it returned, shared by all of pytest's workers."""
    folder = Path(os.environ["LRSHIM_TEST_RUNS"], hashlib.sha256(repr(key).encode()).hexdigest()[:16])
    record = folder.with_suffix(".json")
    with FileLock(folder.with_suffix(".lock")):
        if not record.exists():
            record.write_text(json.dumps(make(folder)))
    return folder, Trained(json.loads(record.read_text()))
