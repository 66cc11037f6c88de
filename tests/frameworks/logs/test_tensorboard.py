"""TensorBoard's event files, as Trainer and torch write them."""

import sys
from unittest import mock

import pytest
from torch.utils.tensorboard import SummaryWriter

from support.checkpoints import source_rates, train
from support.commands import as_json, finding_codes, lrshim_cli, refusal
from support.megatron import saved
from support.schedules import BATCH


def test_the_events_that_trainer_writes(tmp_path):
    for name, peak in (("run", 5e-4), ("other", 4e-4)):
        train(tmp_path / name, learning_rate=peak, warmup_steps=2, max_steps=20, report_to=["tensorboard"])
    checkpoint, (events,) = tmp_path / "run/checkpoint-10", (tmp_path / "run").rglob("*tfevents*")
    for log in (tmp_path / "run", events):
        assert "20 logged learning rates are on the curve" in as_json("check", checkpoint, "--log", log)["notes"][-1]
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
    assert "24 logged learning rates are on the curve" in notes[-1]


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
    assert "23 logged learning rates" in as_json(*command)["notes"][-1]
    for place in range(500, 545):
        events.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        assert "damaged" in refusal(*command)
    with mock.patch.dict(sys.modules, {"tensorboard.compat.proto.event_pb2": None}):
        assert "tensorboard package" in refusal(*command)
