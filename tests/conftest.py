import os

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
