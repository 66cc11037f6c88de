"""Text logs that are longer than one block."""

import gzip
import pickle
import random

import pytest

from support.commands import as_json
from support.schedules import BATCH, megatron_settings

LENGTH = 20_000


def line(step, rate, skipped=0):
    fields = f"consumed samples: {step * BATCH:12d} | elapsed time per iteration (ms): 12.3 | learning rate: {rate:.6E}"
    return (
        f" iteration {step:8d}/{LENGTH:8d} | {fields} | lm loss: 2.0 | number of skipped iterations: {skipped:3d} |\n"
    )


@pytest.fixture(scope="module")
def long_run(tmp_path_factory):
    """A Megatron state, and the log of a linear decay that skipped some optimizer steps."""
    settings = megatron_settings(lr_warmup_steps=0, lr_decay_steps=LENGTH * BATCH, lr_decay_style="linear")
    del settings["init_lr"]  # Megatron does not save it
    state = tmp_path_factory.mktemp("long") / "state.pt"
    state.write_bytes(pickle.dumps({**settings, "num_steps": 0}))
    rng, lines, done = random.Random(0), [], 0
    for step in range(1, LENGTH):
        is_skipped = rng.random() < 0.002
        done += not is_skipped
        lines.append(line(step, settings["max_lr"] * (1 - done / LENGTH), is_skipped))
    return [state, "--batch-size", BATCH, "--log"], lines


def overwritten(lines):
    """A launch on the wrong rate, whose updates were made again."""
    return [*lines[:5000], *(line(step, 1.0) for step in range(5001, 15_000)), "restart\n", *lines[5000:]]


ORDERS = {"plain": list, "restarted": overwritten, "reversed": reversed, "each line twice": lambda lines: lines * 2}


@pytest.mark.parametrize("order", ORDERS)
def test_a_long_log(order, long_run, tmp_path):
    command, lines = long_run
    (log := tmp_path / "log").write_text("".join(ORDERS[order](lines)))
    assert f"{LENGTH - 1} logged learning rates are on the curve" in as_json("check", *command, log)["notes"][-1]
    log.write_text("".join([*ORDERS[order](lines), line(17_000, 1e-3)]))
    assert "At step 17000" in as_json("check", *command, log, status=1)["findings"][0]["cause"]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-8-sig"])
def test_a_long_log_as_another_system_saved_it(encoding, long_run, tmp_path):
    command, lines = long_run
    (log := tmp_path / "log.gz").write_bytes(gzip.compress("".join(lines).replace("\n", "\r\n").encode(encoding), 1))
    assert f"{LENGTH - 1} logged learning rates" in as_json("check", *command, log)["notes"][-1]
