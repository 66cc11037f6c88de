"""Runs that leave one framework's own loop and go on in another's."""

import json

import pytest

import lrshim
from support import loops
from support.checkpoints import tiny_model, train
from support.commands import as_json, finding_codes, refusal
from support.megatron import FP16, PER_RANK, saved
from support.schedules import assert_same_rates, rates_of

COSINE = {"start_lr": 5e-3, "warmup_iter": 3, "end_iter": 16}
#: A floorless cosine, which stock bmtrain can follow.
TO_ZERO = {"--min-lr": 0.0}


def bmtrain_run(dtype="half", ranks=2):
    """Saved after 6 updates. In fp16 the loss scaler has skipped one before that."""
    options = {"dtype": dtype, "ranks": ranks, "save_at": 6, "overflow": [2] * (dtype == "half")}
    folder, run = loops.once(lambda folder: loops.bmtrain("Cosine", COSINE, 16, save=folder, **options), options)
    return folder, run.rates()[6:], run


@pytest.mark.parametrize("setup", [PER_RANK, "--bf16 --use-distributed-optimizer"])
def test_from_trainer_to_megatron(setup, tmp_path):
    arguments = {"learning_rate": 5e-4, "warmup_steps": 3, "lr_scheduler_type": "cosine", "weight_decay": 0.05}
    used = train(tmp_path / "hf", max_steps=22, **arguments)
    resumed = saved(setup=setup).take(tmp_path / "hf/checkpoint-10", tmp_path)
    assert_same_rates(resumed.rates(), used[10:])
    assert resumed.of("weight_decay") == [[0.05, 0.0]] * 12


@pytest.mark.parametrize("setup", [PER_RANK, f"{FP16} {PER_RANK}"])
def test_from_megatron_to_trainer(setup, tmp_path):
    source = saved(setup=setup)
    tiny_model().save_pretrained(tmp_path / "weights")
    out = as_json(
        "convert",
        source.folder,
        "--to",
        "transformers",
        "--into",
        tmp_path / "weights",
        "--no-optimizer",
        "-o",
        tmp_path / "o",
    )
    progress = tmp_path / "o/trainer_state.json"
    progress.write_text(json.dumps({**json.loads(progress.read_text()), "save_steps": 10}))
    assert_same_rates(train(tmp_path / "hf", tmp_path / "o", **out["launch"]), source.rest)
    assert finding_codes(tmp_path / "hf/checkpoint-20") == []
    # And back, with the skipped updates still among the run's iterations.
    assert_same_rates(source.take(tmp_path / "hf/checkpoint-20", tmp_path).rates(), source.unbroken.rates(20))


@pytest.mark.xdist_group("bmtrain")
class TestBmtrain:
    @pytest.mark.parametrize(("dtype", "ranks"), [("float32", 1), ("bfloat16", 2), ("half", 2)])
    def test_as_a_source_and_as_a_target(self, dtype, ranks, tmp_path):
        folder, rest, run = bmtrain_run(dtype, ranks)
        assert (len(run) > len(run.rates())) == (dtype == "half")
        assert "the saved learning rate agrees with bmtrain.Cosine" in refusal("inspect", folder)
        assert "is not what the run used" in refusal("inspect", folder, "--scheduler", "bmtrain.Noam")
        assert_same_rates(rates_of(lrshim.read(folder, scheduler="bmtrain.Cosine"), 10), rest)

        into = ["--scheduler", "bmtrain.Cosine", "--into", folder, "-o", tmp_path / "out"]
        out = as_json("convert", folder, "--to", "bmtrain", *into)
        options = {"load": tmp_path / "out", "dtype": dtype, "ranks": ranks}
        assert loops.bmtrain(out["scheduler"], out["settings"], 16, **options) == run[-10:]

    def test_to_megatron(self, tmp_path):
        folder, rest, _ = bmtrain_run()
        resumed = saved().take(folder, tmp_path, "--scheduler", "bmtrain.Cosine")
        assert_same_rates(resumed.rates(), [rates * 2 for rates in rest])

    @pytest.mark.parametrize(("changes", "carry"), [(TO_ZERO, []), ({}, ["--carry"])])
    def test_from_megatron(self, changes, carry, tmp_path):
        source, into = saved(changes), ["--into", bmtrain_run()[0], "-o", tmp_path / "out"]
        out = as_json("convert", source.folder, "--to", "bmtrain", *carry, *into)
        options = {"load": tmp_path / "out", "dtype": "half", "ranks": 2, "drop_in": bool(carry)}
        resumed = loops.bmtrain(
            out["scheduler"], out["settings"], 24 if carry else out["settings"]["end_iter"], **options
        )
        assert_same_rates(resumed.rates(), [rates[:1] for rates in source.rest])
