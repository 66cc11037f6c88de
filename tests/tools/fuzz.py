"""Fuzzes one of lrshim's readers. It needs `pip install atheris`, and is not part of CI.

    python tests/tools/fuzz.py READER CORPUS -max_total_time=300 -timeout=10 -rss_limit_mb=1024

READER is one of file, pickle, state, config, script, log, table and weights.
Every input must give a result or an LrshimError, without importing anything. CORPUS starts as a folder of samples.
"""

import io
import json
import pkgutil
import sys
import tempfile
import warnings
from contextlib import redirect_stdout, suppress
from importlib import import_module
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["lrshim"]):
    import lrshim

    for package in ("formats", "frameworks", "logs", "optimizer", "reading", "run", "schedule"):
        for found in pkgutil.walk_packages(import_module(f"lrshim.{package}").__path__, f"lrshim.{package}."):
            import_module(found.name)
    from lrshim.cli import curve_text
    from lrshim.formats import weights
    from lrshim.formats.content import to_bytes
    from lrshim.formats.torchfile import archive
    from lrshim.logs import parse

# What lrshim imports only when it needs it.
for name in ("hjson", "numpy.ma", "tomli", "yaml"):
    import_module(name)

FOLDER = tempfile.TemporaryDirectory()
PATH = Path(FOLDER.name) / "input"
FACTS = {"batch_size": 8, "steps_per_epoch": 4}


def use(source, **facts):
    state = lrshim.read(source, **facts)
    state.at(state.step + 3).lr(state.step + 5)
    state.to_json()
    with redirect_stdout(io.StringIO()):
        curve_text.show(state)
    return state.horizon


def read_file(data):
    PATH.write_bytes(data)
    use(PATH, **FACTS)


def read_pickle(data):
    PATH.write_bytes(to_bytes(archive.new_content({b"a/data.pkl": data, b"a/data/0": bytes(8)})))
    use(PATH, **FACTS)


def read_state(data):
    try:
        state, facts = json.loads(data)
        facts = {name: facts[name] for name in ("scheduler", "settings", "lr", "step") if name in dict(facts)}
    except (ValueError, TypeError, RecursionError):
        return
    use(state if isinstance(state, dict) else None, **FACTS, **facts)


def read_config(data):
    PATH.write_bytes(data)
    use(None, config=PATH, step=3, steps_per_epoch=4)


def read_script(data):
    PATH.with_suffix(".sh").write_bytes(data)
    use(None, config=PATH.with_suffix(".sh"), step=3, steps_per_epoch=4)


def read_log(data):
    PATH.write_bytes(data)
    log = parse.read(PATH)
    return log.slack(log.whole().rates)


def read_table(data):
    PATH.with_suffix(".csv").write_bytes(data)
    use(PATH.with_suffix(".csv"), step=1)


def read_weights(data):
    PATH.with_suffix(".safetensors").write_bytes(data)
    return [tensor.size for tensor in weights.at(PATH.with_suffix(".safetensors")).tensors.values()]


def main():
    warnings.simplefilter("ignore")
    reader = globals()[f"read_{sys.argv.pop(1)}"]

    def one(data):
        known = set(sys.modules)
        with suppress(lrshim.LrshimError):
            reader(data)
        imported = {name for name in sys.modules.keys() - known if not name.startswith(("lrshim", "encodings"))}
        assert not imported, imported

    atheris.Setup(sys.argv, one)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
