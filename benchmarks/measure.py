"""Times whole processes, and prints Markdown tables."""

import json
import os
import shutil
import statistics
import subprocess
import sys
from typing import NamedTuple

LRSHIM = [sys.executable, "-m", "lrshim"]

# Linux counts a parent's memory at the fork towards its child's peak, so a small process does the starting.
_STARTER = """
import json, os, subprocess, sys, time
start = time.perf_counter()
child = subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
_, status, usage = os.wait4(child.pid, 0)
print(json.dumps([status, time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024]))
"""


class Cost(NamedTuple):
    wall: float
    cpu: float
    mib: float


def once(command, status=0):
    started = subprocess.run(
        [sys.executable, "-S", "-c", _STARTER, *map(str, command)], capture_output=True, check=True
    )
    ended, *cost = json.loads(started.stdout)
    if ended >> 8 != status:
        raise RuntimeError(f"{command} ended with status {ended >> 8}")
    return Cost(*cost)


def median(costs):
    return Cost(*(statistics.median(column) for column in zip(*costs, strict=True)))


def process(command, repeats=5, status=0):
    return median([once(command, status) for _ in range(repeats)])


def in_turn(commands, repeats, out=None):
    """Each command's median. What they write to `out` is removed, and the disk is at rest before each."""
    costs = [[] for _ in commands]
    for _ in range(repeats):
        for command, own in zip(commands, costs, strict=True):
            os.sync()
            own.append(once(command))
            if out:
                shutil.rmtree(out)
    return [median(own) for own in costs]


def copying(folder, out):
    return ["sh", "-c", 'cp -r "$0" "$1" && find "$1" -exec sync {} +', folder, out]


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*cells):
    row(*cells)
    print("|" + "---|" * len(cells))
