"""Logs that are longer than one block, and TensorBoard's event files."""

import gzip
import random
import sys
from unittest import mock

import pytest
import torch
from torch.utils.tensorboard import SummaryWriter

from support.checkpoints import source_rates, train
from support.commands import as_json, finding_codes, lrshim_cli, refusal
from support.megatron import saved
from support.runs import BATCH, MEGATRON, Run, megatron_settings, stock

LENGTH = 20_000


def line(step, rate, skipped=0):
    fields = f"consumed samples: {step * BATCH:12d} | elapsed time per iteration (ms): 12.3 | learning rate: {rate:.6E}"
    return (
        f" iteration {step:8d}/{LENGTH:8d} | {fields} | lm loss: 2.0 | number of skipped iterations: {skipped:3d} |\n"
    )


@pytest.fixture(scope="module")
def long_run(tmp_path_factory):
    """A state, and the lines of a run that skipped some updates."""
    settings = megatron_settings(lr_warmup_steps=0, lr_decay_steps=LENGTH * BATCH, lr_decay_style="linear")
    run, rng, lines = Run(MEGATRON, settings, stock), random.Random(0), []
    torch.save(run.scheduler.state_dict(), state := tmp_path_factory.mktemp("long") / "state.pt")
    for step in range(1, LENGTH):
        is_skipped = rng.random() < 0.002
        lines.append(line(step, run.after(not is_skipped).values()[0], is_skipped))
    return [state, "--batch-size", BATCH, "--log"], lines


def overwritten(lines):
    """A launch on the wrong rate, whose updates were made again."""
    return [*lines[:5000], *(line(step, 1.0) for step in range(5001, 15_000)), "restart\n", *lines[5000:]]


ORDERS = {"plain": list, "restarted": overwritten, "reversed": reversed, "each line twice": lambda lines: lines * 2}


@pytest.mark.parametrize("order", ORDERS)
def test_a_long_log(order, long_run, tmp_path):
    command, lines = long_run
    (log := tmp_path / "log").write_text("".join(ORDERS[order](lines)))
    assert f"{LENGTH - 1} logged rates are on the curve" in as_json("check", *command, log)["notes"][-1]
    log.write_text("".join([*ORDERS[order](lines), line(17_000, 1e-3)]))
    assert "At step 17000" in as_json("check", *command, log, status=1)["findings"][0]["cause"]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-8-sig"])
def test_a_long_log_as_another_system_saved_it(encoding, long_run, tmp_path):
    command, lines = long_run
    (log := tmp_path / "log.gz").write_bytes(gzip.compress("".join(lines).replace("\n", "\r\n").encode(encoding), 1))
    assert f"{LENGTH - 1} logged rates" in as_json("check", *command, log)["notes"][-1]


def test_the_events_that_trainer_writes(tmp_path):
    for name, peak in (("run", 5e-4), ("other", 4e-4)):
        train(tmp_path / name, learning_rate=peak, warmup_steps=2, max_steps=20, report_to=["tensorboard"])
    checkpoint, (events,) = tmp_path / "run/checkpoint-10", (tmp_path / "run").rglob("*tfevents*")
    for log in (tmp_path / "run", events):
        assert "20 logged rates are on the curve" in as_json("check", checkpoint, "--log", log)["notes"][-1]
    assert finding_codes(checkpoint, "--log", tmp_path / "other") == ["log-mismatch"]
    assert "o logged" in lrshim_cli("plot", checkpoint, "--log", events).stdout


def written(folder, tags, **options):
    """`tags` has each one's multiple of the step and of the rate."""
    with SummaryWriter(folder) as writer:
        for step, rates in enumerate(source_rates(0)):
            for tag, (stride, share) in tags.items():
                writer.add_scalar(tag, rates[0] * share, step * stride, **options)
    return folder


@pytest.mark.parametrize("options", [{}, {"new_style": True}, {"new_style": True, "double_precision": True}])
@pytest.mark.parametrize(
    "tags",
    [
        {"learning-rate": (1, 1), "learning-rate vs samples": (BATCH, 1), "lm loss": (1, 9)},
        {"Train/Samples/lr": (BATCH, 1), "Train/Samples/train_loss": (BATCH, 9)},
        {"lr-AdamW/pg1": (1, 1), "lr-AdamW/pg2": (1, 1), "lr-AdamW/pg1-momentum": (1, 9)},
    ],
)
def test_each_frameworks_tags(tags, options, tmp_path):
    notes = as_json("check", saved().folder, "--log", written(tmp_path, tags, **options))["notes"]
    assert "24 logged rates are on the curve" in notes[-1]


def test_one_of_several_rates_is_picked_by_its_tag(tmp_path):
    log = written(tmp_path, {"actor/lr": (1, 1), "critic/lr": (1, 10)})
    assert "actor/lr, critic/lr" in refusal("check", saved().folder, "--log", log)
    assert finding_codes(saved().folder, "--log", f"{log}#actor/lr") == []
    assert finding_codes(saved().folder, "--log", f"{log}#critic/lr") == ["log-mismatch"]
    assert "no numbers under" in refusal("check", saved().folder, "--log", f"{log}#lr")


def test_events_that_are_torn_damaged_or_cannot_be_read(tmp_path):
    (events,) = written(tmp_path, {"lr": (1, 1)}).iterdir()
    whole, command = events.read_bytes(), ["check", saved().folder, "--log", events]
    events.write_bytes(whole[:-7])
    assert "23 logged rates" in as_json(*command)["notes"][-1]
    for place in range(500, 545):
        events.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        assert "damaged" in refusal(*command)
    with mock.patch.dict(sys.modules, {"tensorboard.compat.proto.event_pb2": None}):
        assert "tensorboard package" in refusal(*command)
