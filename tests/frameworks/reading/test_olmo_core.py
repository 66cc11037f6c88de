"""Checkpoints that OLMo-core's own Trainer has saved."""

import json

import pytest
import torch
from safetensors.torch import load_file

import lrshim
from loops.shared_job import BATCH, LENGTH, PEAK
from support import trainers
from support.commands import as_json, finding_codes, refusal
from support.schedules import assert_same_rates, rates_of

pytestmark = pytest.mark.xdist_group("olmo")
DONE, TOTAL, TOKENS = 3, 24, BATCH * LENGTH
EMBEDDINGS_APART = {"group_overrides": [{"params": ["embeddings.weight"], "opts": {"weight_decay": 0.0, "lr": 1e-2}}]}
STAGES = [
    {"duration": 4, "start_lr": 1e-4, "end_lr_fraction": 1.0},
    {"duration": 5, "shape": "cosine", "end_lr_fraction": 0.4},
    {"duration": 4, "shape": "cosine", "end_lr": 1.5e-2},
    {"duration": 6, "start_lr_fraction": 0.3, "end_lr": 1e-3},
]
SEQUENCE = [
    {"type": "linear_with_warmup", "warmup_steps": 3, "alpha_f": 0.5},
    {"type": "cos_with_warmup", "warmup_fraction": 0.25, "t_max": 12},
    {"type": "wsd", "warmup": 2, "decay_fraction": 0.5},
]
SCHEDULERS = [
    {"type": "exponential", "lr_min": 1e-6},
    {"type": "wsds", "period_lengths": [9, 7, 6], "warmup": 5, "decay": 3, "decay_min_lr": 1e-4},
    {
        "type": "wsds",
        "units": "tokens",
        "period_lengths": [10 * TOKENS, 1100],
        "period_lr_multipliers": [0.8, 0.5],
        "warmup_fraction": 0.5,
        "decay_fraction": 0.3,
    },
    {"type": "composable", "stages": STAGES},
    {"type": "composable", "stages": STAGES, "override_decay": {"start": 11, "duration": 6, "end_lr_fraction": 0.1}},
    {"type": "sequential", "schedulers": SEQUENCE, "schedulers_max": [7, 8]},
    {"type": "sequential", "schedulers": SEQUENCE, "schedulers_max": [7, 30, 5]},
    {
        "type": "sequential",
        "units": "tokens",
        "schedulers": [{"type": "composable", "stages": [{"duration": 900, "end_lr": 1e-2}]}, SEQUENCE[2]],
        "schedulers_max": [8 * TOKENS],
        "override_decay": {"start": 1000, "duration": 500, "shape": "cosine", "end_lr": 1e-4},
    },
]


def saved(folder, scheduler, **options):
    return trainers.olmo(save=folder, save_at=DONE, scheduler=scheduler, **{"steps": TOTAL, **options})


@pytest.mark.parametrize("scheduler", SCHEDULERS, ids=lambda scheduler: scheduler["type"])
def test_the_rest_of_the_curve(scheduler, tmp_path):
    run = saved(tmp_path / "run", scheduler, optim=EMBEDDINGS_APART)
    state = lrshim.read(tmp_path / "run")
    assert (state.step, state.batch_size, state.until) == (DONE, BATCH, TOTAL)
    assert_same_rates(rates_of(state, TOTAL - DONE, groups=2), run.rates(DONE), PEAK)
    stored = lrshim.State.from_json(state.to_json())
    assert_same_rates(rates_of(stored, TOTAL - DONE, groups=2), run.rates(DONE), PEAK)
    assert finding_codes(tmp_path / "run", "--config", tmp_path / f"run/step{DONE}/config.json") == []


@pytest.mark.parametrize(("kind", "clipping"), [("adamw", 0.5), ("skip_step_adamw", None)])
def test_the_weights_and_the_moments_move(kind, clipping, tmp_path):
    optim = {"type": kind, **EMBEDDINGS_APART}
    saved(tmp_path / "run", {"type": "constant"}, optim=optim, clipping=clipping, steps=DONE + 1)
    expected = torch.load(tmp_path / "run.state")
    (names := tmp_path / "names.txt").write_text("\n".join(expected))
    conversion = as_json("convert", tmp_path / "run", "--to", "torch", "-o", tmp_path / "out", "--names", names)
    assert conversion["requires"]["clipping"] == (clipping or 0)
    assert not (tmp_path / "out/config.json").exists()
    moved, weights = torch.load(tmp_path / "out/optimizer.pt"), load_file(tmp_path / "out/model.safetensors")
    found = {
        n: i for group in moved["param_groups"] for n, i in zip(group["param_names"], group["params"], strict=True)
    }
    assert found.keys() == weights.keys() == expected.keys()
    assert [(group["lr"], group["weight_decay"]) for group in moved["param_groups"]] == [(1e-2, 0.0), (PEAK, 0.01)]
    for name, own in expected.items():
        ours = {"weight": weights[name], **moved["state"][found[name]]}
        assert all(ours[key].equal(own[key]) for key in ("weight", "step", "exp_avg", "exp_avg_sq"))


@pytest.mark.parametrize(
    ("scheduler", "named"),
    [
        ({"_CLASS_": "mine.Cyclic"}, "mine.Cyclic"),
        ({"type": "sequential", "schedulers": [{"_CLASS_": "mine.Cyclic"}], "schedulers_max": []}, "mine.Cyclic"),
        ({"type": "sequential", "schedulers": SEQUENCE, "schedulers_max": []}, "schedulers_max"),
        ({"type": "composable", "stages": [{"duration": "long", "end_lr": 0}]}, "duration"),
        ({"type": "composable", "stages": 3}, "stages"),
        ({"type": "wsds", "warmup": 1, "decay": 1}, "period_lengths"),
    ],
)
def test_a_scheduler_that_cannot_be_read(scheduler, named, tmp_path):
    config = {
        "train_module": {"optim": {"lr": PEAK}, "scheduler": scheduler},
        "trainer": {"max_duration": {"unit": "steps", "value": TOTAL}},
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert named in refusal("inspect", "--config", tmp_path / "config.json", "--step", 3)
