"""A run moves into Lightning's own loop, where the scheduler steps once an epoch."""

import pytest

from support import loops
from support.commands import as_json
from support.schedules import assert_same_rates


@pytest.mark.xdist_group("moves")
@pytest.mark.parametrize(("at", "every"), [(6, 0), (7, 1)])
def test_lightning_by_epochs_as_a_target(at, every, tmp_path):
    job = {"interval": "epoch", "per_epoch": 3, "epochs": 6, "every": every or None}
    cosine = {"scheduler": "torch.CosineAnnealingLR", "settings": {"T_max": 6, "eta_min": 1e-3}}
    unbroken = loops.whole_run("lit", save=tmp_path / "source", save_at=at, **job, **cosine)
    steps = {"scheduler": "torch.StepLR", "settings": {"step_size": 2}, "base_lrs": [0.0, 0.0]}
    loops.whole_run(
        "lit", weights=tmp_path / "source.weights", save=tmp_path / "target", save_at=at - 3, **job, **steps
    )
    into = ["--into", tmp_path / "target/last.ckpt", "-o", tmp_path / "out.ckpt", "--optimizer"]
    out = as_json("convert", tmp_path / "source/last.ckpt", "--to", "lightning", *into, "--model-order")
    built = {key: out[key] for key in ("scheduler", "settings", "base_lrs")}
    again = loops.whole_run("lit", load=tmp_path / "out.ckpt", **job, **built)
    assert_same_rates(again.rates(), unbroken.rates(at))
    assert again.of("loss") == pytest.approx(unbroken.of("loss", at), abs=1e-5)
    smooth = ["--scheduler", "torch.CosineAnnealingLR", "--set", "T_max=18", "--step", at, "--lr", 0.02]
    assert (
        "within an epoch" in as_json("convert", *smooth, "--to", "lightning", *into[:4], "--force", status=2)["error"]
    )
