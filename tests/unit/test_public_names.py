"""The public functions keep their names when the modules behind them are imported."""

import subprocess
import sys


def test_no_module_takes_the_name_of_a_public_function():
    program = "import lrshim, lrshim.checking.health, lrshim.cli.diff\n"
        "assert callable(lrshim.check) and callable(lrshim.diff)"
    subprocess.run([sys.executable, "-c", program], check=True)
