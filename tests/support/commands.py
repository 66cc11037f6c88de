"""Runs the `lrshim` command, and programs that need a process of their own."""

import hashlib
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

from click.testing import CliRunner

from lrshim.cli import main

TESTS = Path(__file__).parents[1]
ROOT = TESTS.parent
MANIFEST = ".lrshim-output.json"


def lrshim_cli(*arguments, status=0):
    result = CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)
    assert result.exit_code == status, " ".join(result.output.split())
    return result


def as_json(*arguments, status=0):
    return json.loads(lrshim_cli(*arguments, "--json", status=status).stdout)


def refusal(*arguments):
    return lrshim_cli(*arguments, status=2).stderr


def finding_codes(*arguments):
    result = CliRunner().invoke(main, ["check", "--json", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code in (0, 1), " ".join(result.output.split())
    codes = [finding["code"] for finding in json.loads(result.stdout)["findings"]]
    assert result.exit_code == bool(codes)
    return codes


def sets(settings):
    return [word for name, value in settings.items() for word in ("--set", f"{name}={value}")]


def fingerprint(folder):
    return {
        str(p.relative_to(folder)): hashlib.sha256(p.read_bytes()).hexdigest() for p in folder.rglob("*") if p.is_file()
    }


def run_program(name, folder, processes=1):
    """Run tests/programs/NAME.py as the ranks of one job on this machine, and return what it reports."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": processes, "PYTHONPATH": TESTS}
    shared |= {"LOCAL_WORLD_SIZE": processes, "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    ranks = []
    for rank in range(processes):
        variables = {name: str(value) for name, value in {**shared, "RANK": rank, "LOCAL_RANK": rank}.items()}
        with (folder / f"rank{rank}.log").open("w") as log:
            command = [sys.executable, TESTS / "programs" / f"{name}.py"]
            ranks.append(subprocess.Popen(command, cwd=folder, env=os.environ | variables, stdout=log, stderr=log))
    try:
        for rank, process in enumerate(ranks):
            assert process.wait(timeout=600) == 0, (folder / f"rank{rank}.log").read_text()[-3000:]
    finally:
        for process in ranks:
            process.kill()
    return json.loads((folder / "report.json").read_text())
