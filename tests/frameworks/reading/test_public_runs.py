"""Public Megatron runs, as the real scheduler and torch save them; tests/data/public-runs.json credits each."""

import pytest
import torch

import lrshim
from support.commands import as_json, finding_codes
from support.runs import Run, exported, stock
from support.schedules import MEGATRON, megatron_settings, public_runs

RUNS = public_runs()


def bloom_state():
    run = RUNS["meg-tr11-176B"]
    source = Run(MEGATRON, megatron_settings(**run["params"]), stock, batch=2048)
    source.scheduler.step(run["points"][0][1])
    return source


@pytest.mark.parametrize("facts", [{}, {"step": 12695}])
def test_bloom_goes_on_in_transformers(facts):
    source = bloom_state()
    out = lrshim.convert(source.scheduler.state_dict(), "transformers", batch_size=2048, **facts)
    rates, expected = exported(out).take(45_001 - 12_695), source.take(45_001 - 12_695)
    assert f"{rates[-1][0]:.3e}" == "4.298e-05"
    assert max(abs(a[0] - b[0]) for a, b in zip(rates, expected, strict=True)) <= 1e-12 * 6e-5


@pytest.mark.parametrize("name", ["meg-tr11-176B", "meg-gpt2-fp16-skips"])
def test_a_megatron_log_agrees_with_its_checkpoint_and_not_with_another(name, tmp_path):
    run = RUNS[name]
    iteration, samples, _ = run["points"][-1]
    batch_size = run["launch_args"]["--global-batch-size"]
    position = next((run[key][-1] for key in run if key.startswith("scheduler_s")), samples)
    lines = (
        f"[default7]: iteration {i:8d}/  115311 | consumed samples: {s:12d} | learning rate: {r:.3E} | lm loss: 2.0 |"
        for i, s, r in run["points"]
    )
    (tmp_path / "log.txt").write_text("\n".join(lines))
    for peak, codes in ((1, []), (1.01, ["log-mismatch"])):
        state = {**run["params"], "max_lr": run["params"]["max_lr"] * peak, "num_steps": position}
        args = {"consumed_train_samples": samples, "global_batch_size": batch_size, "fp16": True}
        torch.save(
            {"opt_param_scheduler": state, "iteration": iteration, "args": args}, tmp_path / "model_optim_rng.pt"
        )
        assert finding_codes(tmp_path / "model_optim_rng.pt", "--log", tmp_path / "log.txt") == codes
    assert as_json("inspect", tmp_path / "model_optim_rng.pt")["step"] == iteration - (samples - position) // batch_size
