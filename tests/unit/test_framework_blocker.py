"""The unit tier fails when it imports a framework. Each test runs pytest on a small copy of the tiers."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

AT_THE_TOP = "import torch\ndef test_it(): assert torch"
IN_A_TEST = "def test_it():\n    try:\n        import torch\n    except Exception:\n        pass"


@pytest.fixture
def run_pytest(write):
    write("pytest.ini", "[pytest]\npythonpath = .")
    write("torch.py", "")  # an empty stand-in, which is quick to import

    def run(test, *arguments):
        shutil.copy(Path(__file__).with_name("conftest.py"), write("unit/test_it.py", test).parent)
        return subprocess.run([sys.executable, "-m", "pytest", *arguments], capture_output=True, text=True)

    return run


@pytest.mark.parametrize(
    ("test", "arguments"),
    [(AT_THE_TOP, ["unit/test_it.py"]), (IN_A_TEST, ["-o", "testpaths=unit", "-n", "1"])],
    ids=["at the top of one file", "caught, in a worker"],
)
def test_an_import_fails_the_run(test, arguments, run_pytest):
    done = run_pytest(test, *arguments)
    assert done.returncode != 0
    assert "A unit test imported torch" in done.stdout


def test_an_import_before_the_tests_fails_the_run(run_pytest, write):
    write("conftest.py", "import torch")
    done = run_pytest(AT_THE_TOP, "unit")
    assert done.returncode != 0
    assert "imported torch before the unit tests began" in done.stderr


def test_a_run_of_every_tier_may_import_frameworks(run_pytest):
    assert "1 passed" in run_pytest(AT_THE_TOP, ".").stdout
