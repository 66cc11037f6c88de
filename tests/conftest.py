import os
from pathlib import Path

import pytest

os.environ.setdefault("DS_ACCELERATOR", "cpu")
os.environ.setdefault("HF_HUB_OFFLINE", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")
pytest.register_assert_rewrite("support")


@pytest.fixture(scope="session", autouse=True)
def shared_runs(tmp_path_factory):
    """Where `support.loops.once` keeps real runs. The parent of a worker's folder is the session's."""
    own = tmp_path_factory.getbasetemp()
    folder = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "runs"
    folder.mkdir(exist_ok=True)
    os.environ["LRSHIM_TEST_RUNS"] = str(folder)


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Change to an empty folder, and return a function that writes a text file there and gives its relative path."""
    monkeypatch.chdir(tmp_path)

    def written(name, text):
        path = Path(name)
        path.parent.mkdir(exist_ok=True, parents=True)
        path.write_text(text)
        return path

    return written
