"""Counts the processes that a command starts, by the rules of torchrun, accelerate, deepspeed, srun and mpirun."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

from lrshim.errors import MissingFactError, missing
from lrshim.launch.arguments import Arguments

_PYTHON = re.compile(r"python[\d.]*|\$\w*PY\w*")
#: These run the command that follows them exactly once.
_WRAPPERS = re.compile(
    r"bash|sh|zsh|dash|sbatch|env|time|timeout|nice|nohup|stdbuf|taskset|numactl|uv|poetry|pixi|conda|mamba|micromamba"
    r"|docker|podman|singularity|apptainer"
)
#: A script with one of these settings probably starts its own workers.
_SPAWNS = (
    *("num_gpus", "n_gpus", "gpus", "devices", "num_nodes", "num_cores"),
    *("nproc_per_node", "num_processes", "world_size", "use_ray"),
)
_NODES = ("nnodes", "nnode", "PET_NNODES")
_PER_NODE = ("nproc_per_node", "nproc", "PET_NPROC_PER_NODE")
_DISTRIBUTED = ("multi_gpu", "use_deepspeed", "use_fsdp", "use_megatron_lm", "tpu", "cpu")


def started(args: Arguments, reads_variables: bool = False) -> int | None:
    """Return the number of processes on all nodes, or None if the launch does not say.

    `reads_variables` is for a command that starts torchrun itself, with NPROC_PER_NODE and NNODES.
    """
    return counted(args, lambda: _of_command(args, reads_variables))


def counted(args: Arguments, count: Callable[[], int | None]) -> int | None:
    """Return --to-processes or else `count()`, and ask for that flag if a value in the count is unknown."""
    if args.overrides.to_processes:
        return args.overrides.to_processes
    try:
        return count()
    except MissingFactError as error:
        asked = missing("to_processes", str(error).rstrip("."), "the processes of the next launch, on all nodes")
        asked.variables = error.variables or ()
        raise asked from None


def _of_command(args: Arguments, reads_variables: bool) -> int | None:
    launch, runner = args.program, args.runner()
    if launch is None or not launch.starters:
        return None
    names = [word.rpartition("/")[2] for word in launch.starters]
    # Without a Python file in the command, the runner's flags cannot be told from the program's.
    flags = runner if _runner_among(runner.program_name.split()) else args
    if rule := _runner_among(names):
        flags.require_all_seen()
        return rule(flags, runner)
    if reads_variables and not launch.name.split()[0].endswith(".py"):
        if not runner.has("NPROC_PER_NODE"):
            return None
        return whole(runner, "NPROC_PER_NODE") * whole(runner, "NNODES", default=1)
    if launch.tasks is not None:
        tasks = Arguments(launch.tasks)
        return _srun(tasks, runner) if "srun" in names else whole(tasks, "np", "ntasks", "c") or None
    if runner.has("WORLD_SIZE", "RANK"):  # one rank of a job that is started by hand on each node
        return whole(runner, "WORLD_SIZE") or None
    return 1 if _runs_python_once(names, launch.parents) and not args.has(*_SPAWNS) else None


def _runs_python_once(names: Sequence[str], parents: Sequence[str]) -> bool:
    """True if nothing between the user and the one Python script can start that script more than once."""
    is_script = names[0].endswith(".py")
    runs_python = is_script or any(map(_PYTHON.fullmatch, names))
    starts_plainly = is_script or bool(_PYTHON.fullmatch(names[0]) or _WRAPPERS.fullmatch(names[0]))
    has_plain_parents = all(_WRAPPERS.fullmatch(name) or name.endswith(".sh") for name in parents)
    has_other_script = sum(name.endswith(".py") for name in names) > 1
    return runs_python and starts_plainly and has_plain_parents and not has_other_script


def _runner_among(words: Sequence[str]) -> Callable[[Arguments, Arguments], int | None] | None:
    """Return the rule of the runner that is nearest to the program. It takes the runner's flags and its variables."""
    rules = {
        **dict.fromkeys(("torchrun", "torch.distributed.run", "torch.distributed.launch"), torchrun),
        **dict.fromkeys(("accelerate", "accelerate-launch", "accelerate.commands.launch"), accelerate),
        **dict.fromkeys(("deepspeed", "ds", "deepspeed.launcher.runner"), _deepspeed),
        "colossalai": _colossalai,
    }
    runs_any_program = "--no-python" in words or "--no_python" in words
    for name in (word.rpartition("/")[2] for word in reversed(words)):
        if name in rules:
            return rules[name]
        if _PYTHON.fullmatch(name) and not runs_any_program:
            break  # an earlier word is something else, such as the environment in `conda run -n deepspeed python`
    return None


def torchrun(flags: Arguments, variables: Arguments) -> int:
    nodes, per_node = (flags if flags.has(*names) else variables for names in (_NODES, _PER_NODE))
    is_per_gpu = any(per_node.text(name) in ("gpu", "auto") for name in _PER_NODE if per_node.is_literal(name))
    if is_per_gpu or any(map(per_node.is_automatic, _PER_NODE)):
        if not (gpus := visible_gpus(variables)):
            raise MissingFactError("nproc_per_node asks for a process on each GPU, which depends on the machines")
        return gpus * whole(nodes, *_NODES, default=1)
    return whole(per_node, *_PER_NODE, default=1) * whole(nodes, *_NODES, default=1)


def accelerate(flags: Arguments, variables: Arguments) -> int | None:
    """Without a count or a config file, the count is in the default config of the machine that runs the job."""
    config = flags.open_config("config_file") if flags.names_a_file("config_file") else Arguments({})
    # YAML reads the type NO as false. That type starts one process, whatever num_processes says.
    if config.get("distributed_type") in ("NO", False) and not flags.has(*_DISTRIBUTED):
        return 1
    return whole(flags, "num_processes") or whole(config, "num_processes") or None


def _deepspeed(flags: Arguments, variables: Arguments) -> int | None:
    if included := flags.text("include") or flags.text("i"):
        slots = [host.partition(":")[2] for host in included.split("@")]
        if not all(slots):
            raise MissingFactError(f"include is {included!r:.40}, which depends on the machines")
        return sum(len(some.split(",")) for some in slots)
    per_node, nodes = whole(flags, "num_gpus", "num_accelerators"), whole(flags, "num_nodes")
    if flags.has("hostfile", "H", "exclude", "e") or nodes > 1:
        return per_node * nodes or None
    return per_node or visible_gpus(variables)


def _colossalai(flags: Arguments, variables: Arguments) -> int | None:
    if flags.has("hostfile"):
        return whole(flags, "nproc_per_node") * whole(flags, "num_nodes") or None
    return whole(flags, "nproc_per_node") * len(flags.text("host", "localhost").split(",")) or None


def _srun(options: Arguments, job: Arguments) -> int | None:
    """srun takes what its own options leave out from the variables that sbatch has set."""
    if options.has("ntasks"):
        return whole(options, "ntasks")
    if job.has("SLURM_NTASKS"):
        return None if options.has("nodes", "ntasks_per_node") else whole(job, "SLURM_NTASKS")
    if options.has("ntasks_per_gpu", "gpus_per_task") or job.has("SLURM_NTASKS_PER_GPU"):
        return None
    nodes = whole(options, "nodes") or whole(job, "SLURM_JOB_NUM_NODES", "SLURM_NNODES")
    per_node = whole(options, "ntasks_per_node") or whole(job, "SLURM_NTASKS_PER_NODE", default=1)
    return nodes * per_node or None


def visible_gpus(variables: Arguments) -> int | None:
    listed = variables.text("CUDA_VISIBLE_DEVICES")
    return len(listed.strip(",").split(",")) if listed and not listed.startswith("-") else None


def whole(args: Arguments, *names: str, default: int = 0) -> int:
    """Return the first of these settings that is set, which must be a positive whole number."""
    name = next(filter(args.has, names), None)
    if name is None:
        return default
    value = args.get(name)
    if isinstance(value, str) and (fixed := re.fullmatch(r"(\d+):\1", value)):  # torchrun's MIN:MAX
        value = int(fixed[1])
    if type(value) is not int or value < 1:
        raise MissingFactError(f"{name} is {value!r:.40}, which depends on the machines")
    return value
