"""The curves reproduce the learning rates that public runs logged; tests/data/public-runs.json credits each."""

import json

import pytest

import lrshim
from support.schedules import MEGATRON, public_runs

RUNS = public_runs()
TRAINER = [name for name, run in RUNS.items() if run["framework"] == "transformers"]


def described(run):
    settings = dict(run["params"])
    lr = settings.pop("learning_rate", None) or settings.pop("lr", None)
    scheduler = MEGATRON if run["framework"] == "megatron" else f"{run['framework']}.{run['schedule']}"
    return lrshim.read(None, scheduler=scheduler, settings=settings, lr=lr, step=0, batch_size=1)


@pytest.mark.parametrize("name", RUNS)
def test_the_logged_rates_are_reproduced(name):
    run = RUNS[name]
    state = described(run)
    ticks = next((run[key] for key in run if key.startswith("scheduler_s")), None) or [
        p[-2] + run["log_offset"] for p in run["points"]
    ]
    for tick, point in zip(ticks, run["points"], strict=True):
        if "significant_digits" in run:
            assert float(f"{state.lr(tick):.3e}") == point[-1]
        else:
            assert abs(state.lr(tick) - point[-1]) <= 1e-12 * state.peak


@pytest.mark.parametrize("fraction", [1, 2 / 3])
@pytest.mark.parametrize("name", TRAINER)
def test_the_schedule_is_recovered_from_the_log_alone(name, fraction, tmp_path):
    run = RUNS[name]
    points = run["points"][: round(len(run["points"]) * fraction)]
    total = run["params"]["num_training_steps"]
    history = [{"step": step, "learning_rate": rate} for step, rate in points]
    path = tmp_path / "trainer_state.json"
    path.write_text(json.dumps({"global_step": points[-1][0], "max_steps": total, "log_history": history}))
    if points[-1][1] == max(rate for _, rate in points):
        with pytest.raises(lrshim.MissingFactError, match=r"no decay yet.*transformers\.cosine"):
            lrshim.read(path)
        return
    state, truth = lrshim.read(path), described(run)
    assert (state.scheduler, state.step) == (
        truth.scheduler,
        run.get("scheduler_steps", [p[0] for p in points])[len(points) - 1],
    )
    assert any("recovered" in note for note in state.notes)
    assert max(abs(state.lr(k) - truth.lr(k)) for k in range(total + 1)) <= 1e-12 * truth.peak
