"""How many processes a command starts."""

from __future__ import annotations

import re

from lrshim.errors import MissingFactError, missing
from lrshim.run.arguments import Arguments

#: What gives the processes on a node and the nodes, for each runner and for programs that start their own.
_COUNTS = (
    (("nproc_per_node", "nproc"), ("nnodes",)),
    (("num_processes",), ()),
    (("num_gpus",), ("num_nodes",)),
    (("ntasks", "np", "n"), ()),
)
_EXPORTED = (("NPROC_PER_NODE",), ("NNODES",))
_TORCHRUN = re.compile(r"\btorchrun\b|torch\.distributed\.(run|launch)")


def started(args: Arguments, reads_variables: bool = False) -> int | None:
    """None if the launch does not say. `reads_variables` for a program that starts torchrun itself."""
    if told := args.told.get("to_processes"):
        return int(told)
    runner = args.runner()
    try:
        for on_a_node, nodes in (*_COUNTS, *([_EXPORTED] if reads_variables else [])):
            if name := next(filter(runner.has, on_a_node), None):
                return int(_count(runner, name) * (_count(runner, nodes[0]) if runner.has(*nodes) else 1))
            if on_a_node[0] == "nproc_per_node" and _TORCHRUN.search(runner.program):
                runner.require_all_seen()
                return _count(runner, "nnodes") if runner.has("nnodes") else 1
        if (config := args.runner_config()).has("num_processes"):
            return _count(config, "num_processes")
        if runner.has("include"):
            return _listed(runner.text("include"))
    except MissingFactError as error:
        raise _asked(str(error), error.variables) from None
    return None


def _listed(hosts: str) -> int:
    """As in `a:0,1@b:0,1`."""
    slots = [host.partition(":")[2] for host in hosts.split("@")]
    if not all(slots):
        raise MissingFactError(f"include is {hosts!r:.40}, which depends on the machines")
    return sum(len(some.split(",")) for some in slots)


def _count(runner: Arguments, name: str) -> int:
    value = runner.get(name)
    if not isinstance(value, int) or value < 1:
        raise MissingFactError(f"{name} is {value!r:.40}, which depends on the machines")
    return value


def _asked(cause: str, variables: tuple[str, ...] | None) -> MissingFactError:
    error = missing("to_processes", cause, "the processes of the next launch, on all nodes")
    error.variables = variables or ()
    return error
