"""The options of sbatch, srun and mpirun, and the variables that sbatch gives a job."""

from __future__ import annotations

import re
from collections.abc import Sequence

MPI_RUNNERS = ("mpirun", "mpiexec", "mpiexec.hydra", "orterun")
#: Options that take no value, and options that take two values. Any other option takes one value.
_NO_VALUE = re.compile(
    r"[lukKvQOsWH]|v+|label|unbuffered|verbose|quiet|exclusive|overlap|overcommit|oversubscribe|exact|pty|parsable|wait"
    r"|requeue|no-.*|kill-on-bad-exit|contiguous|preserve-env|allow-run-as-root|tag-output|report-bindings|genvall"
    r"|container-(writable|remap-root|mount-home)"
)
_TWO_VALUES = ("mca", "gmca", "genv", "env")
_LONG_NAMES = {"N": "nodes", "n": "ntasks", "tasks-per-node": "ntasks-per-node"}
_VARIABLES = {
    "nodes": ("SLURM_JOB_NUM_NODES", "SLURM_NNODES"),
    "ntasks": ("SLURM_NTASKS", "SLURM_NPROCS"),
    "ntasks-per-node": ("SLURM_NTASKS_PER_NODE",),
    "ntasks-per-gpu": ("SLURM_NTASKS_PER_GPU",),
    "gpus-per-node": ("SLURM_GPUS_PER_NODE",),
}


def options(words: Sequence[str]) -> tuple[dict[str, str], int]:
    """Return the options at the start of `words` by their long names, and the index of the first word after them."""
    found: dict[str, str] = {}
    index = 0
    while index < len(words) and words[index].startswith("-"):
        word = words[index]
        index += 1
        name, equals, value = word.lstrip("-").partition("=")
        if attached := re.fullmatch(r"-([Nnc])([^a-z=].*)", word):
            name, value = attached[1], attached[2]
        elif not (equals or _NO_VALUE.fullmatch(name)) and index < len(words) and not words[index].startswith("-"):
            value = words[index]
            index += 2 if name in _TWO_VALUES else 1
        found[_LONG_NAMES.get(name, name)] = value
    return found, min(index, len(words))


def job_variables(script: str, command_options: dict[str, str]) -> dict[str, str]:
    """Return the counts that sbatch exports to this script. Options on its command line outrank `#SBATCH` lines."""
    asked: dict[str, str] = {}
    for line in map(str.strip, script[:100_000].splitlines()):
        if line and not line.startswith("#"):
            break  # sbatch reads no directive after the first command
        if line.startswith("#SBATCH"):
            asked |= options(line.removeprefix("#SBATCH").partition("#")[0].split())[0]
    asked |= command_options
    if re.fullmatch(r"\d+-\d+", asked.get("nodes", "")):
        del asked["nodes"]  # the cluster chooses from the range
    return {variable: asked[name] for name, variables in _VARIABLES.items() if name in asked for variable in variables}
