"""Each kind of text log is compared with the curve of a real Megatron run."""

import gzip
import json

import pytest
import torch

from support.checkpoints import save_megatron, source_rates
from support.commands import as_json, finding_codes, refusal
from support.megatron import saved

LOGS = {
    "trainer, next learning rate": lambda rates: json.dumps(
        {"log_history": [{"step": k, "learning_rate": r} for k, r in enumerate(rates)]}
    ),
    "trainer, used learning rate": lambda rates: json.dumps(
        {
            "log_history": [{"step": k + 1, "learning_rate": r} for k, r in enumerate(rates)]
            + [{"step": 3, "eval_loss": 1}]
        }
    ),
    "megatron": lambda rates: (
        "setup\n"
        + "\n".join(
            f"{k % 2}:  [2024-01-01 00:00:00] iteration {k:8d}/ 24 | consumed samples: {k * 8} | learning rate: "
            f"{r:.3E} | number of skipped iterations:   0 |"
            for k, r in enumerate(rates)
        )
    ),
    "tensorboard": lambda rates: (
        "Wall time,Step,Value\n" + "\n".join(f"1.7e9,{k},{torch.tensor(r).item()!r}" for k, r in enumerate(rates))
    ),
    "wandb": lambda rates: (
        '"Step","train/global_step","run - train/learning_rate","run - train/learning_rate__MIN"\n'
        + "\n".join(f'"{3 * k}","{k}","{r}","0"\n"{3 * k + 1}","{k}","",""' for k, r in enumerate(rates))
    ),
    "json lines, torn": lambda rates: (
        "".join(json.dumps({"current_steps": k, "lr": r}) + "\n" for k, r in enumerate(rates)) + '{"current_steps": 2'
    ),
    "coloured, after a config": lambda rates: (
        '{"a": 1}\n'
        + "".join(f" iteration {k}/ 24 | learning rate: \x1b[32m{r:.3E}\x1b[0m |\n" for k, r in enumerate(rates))
        + " iteration 24/ 24 | learning rate: 1.0"
    ),
    "with totals": lambda rates: "step,lr\n" + "".join(f"{k},{r}\n" for k, r in enumerate(rates)) + "Total,0.01\n",
    "spreadsheet": lambda rates: (
        "\ufeffMy run\r\n\r\nStep;Learning rate\r\n"
        + "\r\n".join(f"{k};{r:.9f}".replace(".", ",") for k, r in enumerate(rates))
    ),
}


@pytest.mark.parametrize("kind", LOGS)
def test_logs_as_evidence(kind, tmp_path):
    run, rates = save_megatron(tmp_path / "run"), [rates[0] for rates in source_rates(0)]
    (tmp_path / "log").write_text(LOGS[kind](rates))
    assert "24 logged learning rates are on the curve" in as_json("check", run, "--log", tmp_path / "log")["notes"][-1]
    (tmp_path / "log").write_text(LOGS[kind]([*rates[:15], *(rate * 1.005 for rate in rates[15:])]))
    assert finding_codes(run, "--log", tmp_path / "log") == ["log-mismatch"]


def test_a_gzipped_log(tmp_path):
    (tmp_path / "log.gz").write_bytes(gzip.compress(LOGS["megatron"]([r[0] for r in source_rates(0)]).encode()))
    assert "24 logged learning rates" in as_json("check", saved().folder, "--log", tmp_path / "log.gz")["notes"][-1]


def test_a_restarted_warm_up_is_not_taken_for_skipped_updates(tmp_path):
    rates = [rates[0] for rates in source_rates(0)]
    (tmp_path / "log").write_text(LOGS["tensorboard"](rates[:8] + rates[:8]))
    assert finding_codes(save_megatron(tmp_path / "run"), "--log", tmp_path / "log") == ["log-mismatch"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("Step,loss\n1,2\n", "no learning rates"),
        ("step,lr\n1,fast\n", "Line 2"),
        ("step,a lr,b lr\n1,0.1,0.2\n", "several"),
    ],
)
def test_a_log_that_cannot_be_read(text, cause, tmp_path):
    (tmp_path / "log.csv").write_text(text)
    assert cause in refusal("check", save_megatron(tmp_path / "run"), "--log", tmp_path / "log.csv")
