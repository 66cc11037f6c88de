"""The public functions keep their names when the modules behind them are imported."""

import subprocess
import sys

PROGRAM = """
import lrshim, lrshim.checking.health, lrshim.cli.check, lrshim.cli.diff, lrshim.cli.convert
assert all(map(callable, (lrshim.check, lrshim.diff, lrshim.convert)))
"""


def test_no_module_takes_the_name_of_a_public_function():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True)
