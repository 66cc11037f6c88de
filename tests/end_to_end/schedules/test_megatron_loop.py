"""Megatron's own `pretrain()` as the source of checkpoints, and as the judge of what lrshim makes of them."""

from itertools import product

import pytest

import lrshim
from support import loops
from support.checkpoints import train
from support.commands import as_json, finding_codes, lrshim_cli, refusal
from support.loops import LATEST, LaunchError
from support.megatron import (
    BY_SAMPLES,
    DECOUPLED,
    DISTRIBUTED,
    FP16,
    PER_RANK,
    RAMPUP,
    STEPPED,
    USE_CHECKPOINT,
    WSD,
    on,
    saved,
)
from support.schedules import assert_same_rates, rates_of

OLDEST, BETWEEN = "0.17.1", "0.20.1"
FORMATS = {"torch": PER_RANK, "torch_dist": "--ckpt-format torch_dist"}
OPTIMIZERS = {"plain": "", "distributed": "--use-distributed-optimizer"}
PRECISIONS = {"fp32": "", "bf16": "--bf16", "fp16": FP16}
SPLITS = {"dp": "", "tp": "--tensor-model-parallel-size 2", "pp": "--pipeline-model-parallel-size 2 --num-layers 2"}
#: Every pair of a format and an optimizer, and each precision and split.
SOME = [
    ("torch", "plain", "fp16", "pp"),
    ("torch", "distributed", "bf16", "dp"),
    ("torch_dist", "plain", "fp32", "tp"),
    ("torch_dist", "distributed", "fp16", "dp"),
]
MATRIX = [(LATEST, *case) for case in product(FORMATS, OPTIMIZERS, PRECISIONS, SPLITS)]
MATRIX += [(release, *case) for release in (OLDEST, BETWEEN) for case in SOME]
#: Another schedule than the usual source's, in every setting that a checkpoint holds.
SHORT = {"--lr": 5e-4, "--min-lr": 2e-5, "--lr-warmup-iters": 2, "--train-iters": 7, "--weight-decay": 0.01}


def assert_is_read(run, *facts):
    out = as_json("inspect", run.folder, *facts)
    state = lrshim.read(out["state"])
    assert_same_rates(rates_of(state, state.horizon - state.step), run.rest)


def printed(run, *flags):
    return as_json("convert", run.folder, "--to", "megatron", *flags)


@pytest.mark.parametrize(("release", "form", "optimizer", "precision", "split"), [on(*case) for case in MATRIX])
def test_as_a_source_and_as_a_target(release, form, optimizer, precision, split, tmp_path):
    setup = " ".join((FORMATS[form], OPTIMIZERS[optimizer], PRECISIONS[precision], SPLITS[split]))
    run = saved(SHORT, setup + " --micro-batch-size 8" * (split != "dp"), release, ranks=2, at=5)
    assert (len(run.unbroken.rates()) < 7) == (precision == "fp16")
    assert_is_read(run)
    assert as_json("inspect", run.folder)["from_version"] == release[:4]
    assert finding_codes(run.folder, "--config", run.script(run.schedule, tmp_path)) == []

    source = saved(at=19)
    resumed = run.take(source.folder, tmp_path)
    assert_same_rates(resumed.of("lr")[:1], source.rest[:1])
    assert_same_rates(resumed.rates(), source.rest[: len(resumed.rates())])
    assert resumed.of("weight_decay") == source.unbroken.of("weight_decay", 19)


OWN_LAUNCHES = {
    "a length that is no multiple of the batch": (LATEST, BY_SAMPLES, PER_RANK),
    "a fractional warm-up": (LATEST, {"--lr-warmup-iters": None, "--lr-warmup-fraction": 0.13}, PER_RANK),
    "decoupled": (LATEST, DECOUPLED, ""),
    "decoupled, distributed": (LATEST, DECOUPLED, DISTRIBUTED),
    "decoupled, with experts": (LATEST, DECOUPLED, f"{DISTRIBUTED} --num-experts 2 --disable-bias-linear"),
    "skipped steps": (LATEST, {}, f"{FP16} {PER_RANK}"),
    "a moving weight decay": (
        LATEST,
        {"--start-weight-decay": 0.01, "--end-weight-decay": 0.1, "--weight-decay-incr-style": "cosine"},
        PER_RANK,
    ),
    "a rescaled learning rate, with checksums": (
        LATEST,
        {"--step-lr-rescale-schedule": "0:0.5,120:1.0"},
        "--verify-integrity",
    ),
    "a step schedule by iterations": (LATEST, {**STEPPED, **WSD}, PER_RANK),
    "a step schedule after skipped steps": (LATEST, STEPPED, f"{FP16} {PER_RANK}"),
    "a step schedule that is multiplied": (BETWEEN, {**STEPPED, **WSD}, PER_RANK),
    "a step schedule by samples": (BETWEEN, {**STEPPED, **BY_SAMPLES}, PER_RANK),
    "a ramp": (OLDEST, RAMPUP, PER_RANK),
    "a ramp that is ignored": (LATEST, RAMPUP, PER_RANK),
    "a decreased batch": (
        LATEST,
        {"--decrease-batch-size-if-needed": True},
        f"{PER_RANK} --micro-batch-size 3 --eval-global-batch-size 3",
    ),
    "muon": (OLDEST, {}, f"{PER_RANK} --bf16 --optimizer dist_muon"),
}


@pytest.mark.parametrize(("release", "changes", "setup"), [on(*case, id=name) for name, case in OWN_LAUNCHES.items()])
def test_a_run_goes_on_with_the_printed_flags(release, changes, setup, tmp_path):
    run = saved(changes, setup, release)
    assert_is_read(run)
    assert run.advised(printed(run)["launch"], tmp_path) == run.unbroken[10:]
    assert run.take(run.folder, tmp_path) == run.unbroken[10:]


def test_a_length_in_samples_is_printed_as_it_was():
    launch = printed(saved(BY_SAMPLES))["launch"]
    assert (launch["--train-samples"], USE_CHECKPOINT in launch) == (196, False)


@pytest.mark.parametrize("setup", ["", PER_RANK, DISTRIBUTED])
def test_one_curve_into_a_decoupled_checkpoint(setup, tmp_path):
    source = saved()
    resumed = saved(DECOUPLED, setup).take(source.folder, tmp_path)
    assert_same_rates(resumed.rates(), [rates[:1] * 3 for rates in source.rest])


def test_two_curves_into_a_decoupled_checkpoint(tmp_path):
    source = saved(DECOUPLED, "")
    target = saved({**SHORT, "--decoupled-lr": 1e-4}, f"{PER_RANK} --untie-embeddings-and-output-weights", at=5)
    assert_same_rates(target.take(source.folder, tmp_path).rates(), source.rest)


def test_two_curves_do_not_fit_one_rate(tmp_path):
    source, plain = saved({**DECOUPLED, "--decoupled-min-lr": 3e-4}), saved()
    for target in ("transformers", "deepspeed", "bmtrain"):
        assert not as_json("convert", source.folder, "--to", target, status=1)["exact"]
    fit = as_json("convert", source.folder, "--to", "transformers", "--tolerance", 1)
    assert (fit["exact"], fit["launch"]["learning_rate"]) == (False, 1e-3)
    own = as_json("convert", source.folder, "--to", "transformers", "--groups", "0,1,2")
    assert (own["exact"], own["base_lrs"]) == (True, [1e-3, 3e-3, 1e-3])
    into = ["convert", source.folder, "--to", "megatron", "--into", plain.folder, "-o", tmp_path / "out"]
    assert "--groups" in refusal(*into)
    assert "--groups" in refusal(*into, "--groups", "0,1")
    assert_same_rates(plain.take(source.folder, tmp_path, "--groups", "0,2").rates(), plain.rest)


def test_a_script_alone_shows_the_embeddings_rate(tmp_path):
    run = saved(DECOUPLED, "")
    state = lrshim.read(None, config=run.script(run.schedule, tmp_path), step=10)
    assert_same_rates(rates_of(state, 14), [rates[:2] for rates in run.rest])


@pytest.mark.xdist_group(OLDEST)
def test_releases_that_confuse_the_embeddings_group_are_refused(tmp_path):
    run = saved(DECOUPLED, DISTRIBUTED, OLDEST)
    assert run.launch(run.schedule).rates()[0] != run.rest[0]
    assert finding_codes(run.folder) == ["group-bounds"]
    assert "--to-version 0.19" in refusal("convert", run.folder, "--to", "megatron")
    # 0.21 does not find 0.17's random state in this format.
    launch = {**printed(run, "--to-version", LATEST)["launch"], "--no-load-rng": True}
    assert_same_rates(run.advised(launch, tmp_path, None, "--to-version", LATEST, release=LATEST).rates(), run.rest)


@pytest.mark.xdist_group(OLDEST)
def test_a_ramp_moves_to_a_release_that_ignores_its_flag(tmp_path):
    run, newer = saved(RAMPUP, release=OLDEST), ["--to-version", LATEST]
    assert "0.17 and earlier" in " ".join(printed(run)["notes"])
    assert finding_codes(run.folder, "--config", run.script(run.schedule, tmp_path), *newer) == ["curve-changes"]
    assert run.launch(run.schedule, release=LATEST).rates() != run.rest
    resumed = run.advised(printed(run, *newer)["launch"], tmp_path, None, *newer, release=LATEST)
    assert_same_rates(resumed.rates(), run.rest)


@pytest.mark.parametrize(("release", "changes"), [on(OLDEST, RAMPUP), on(LATEST, RAMPUP), on(LATEST, STEPPED | WSD)])
def test_a_script_needs_its_release_where_that_matters(release, changes, tmp_path):
    run = saved(changes, release=release)
    facts = {"config": run.script(run.schedule, tmp_path), "step": 10}
    with pytest.raises(lrshim.MissingFactError, match="--from-version"):
        lrshim.read(None, **facts)
    state = lrshim.read(None, from_version=release, **facts)
    assert_same_rates(rates_of(state, state.horizon - 10), [rates[:1] for rates in run.rest])


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--from-version", "0.17.1"], "args has '0.21'"),
        (["--to-version", "0.22"], "its latest is 0.21"),
        (["--to-version", "newest"], '"0.17.1"'),
    ],
)
def test_a_release_that_cannot_be(flags, cause):
    assert cause in refusal("convert", saved().folder, "--to", "megatron", *flags)


def test_a_release_that_lacks_the_shape_is_not_exact():
    run = saved({"--step-lr-rescale-schedule": "0:0.5,120:1.0"}, "--verify-integrity")
    assert "for Megatron 0.21." in " ".join(printed(run)["notes"])
    lrshim_cli("convert", run.folder, "--to", "megatron", "--to-version", "core_v0.20.1", status=1)


FRESH = {
    "past the warm-up": (LATEST, {}, PER_RANK, 10),
    "in the warm-up": (OLDEST, {}, PER_RANK, 2),
    "a fractional warm-up": (LATEST, {"--lr-warmup-iters": None, "--lr-warmup-fraction": 0.13}, PER_RANK, 10),
    "skipped steps": (LATEST, {}, f"{FP16} {PER_RANK}", 10),
    "decoupled": (LATEST, DECOUPLED, "", 10),
}


@pytest.mark.parametrize(("release", "changes", "setup", "at"), [on(*case, id=name) for name, case in FRESH.items()])
def test_fresh_flags_give_the_rest_of_the_run_from_weights_alone(release, changes, setup, at, tmp_path):
    run, weights = saved(changes, setup, release, at=at), saved(setup=f"{PER_RANK} --no-save-optim", release=release)
    out = printed(run, "--fresh")
    assert out["launch"]["--finetune"] is True
    assert "the data starts over" in " ".join(out["notes"])
    assert finding_codes(run.folder, "--config", run.script(out["launch"], tmp_path)) == []
    assert_same_rates(weights.advised(out["launch"], tmp_path).rates(), run.rest)


def test_no_load_optim_is_no_substitute_for_finetune(tmp_path):
    run = saved()
    launch = {**printed(run, "--fresh")["launch"], "--finetune": None, "--no-load-optim": True}
    (finding,) = as_json("check", run.folder, "--config", run.script(launch, tmp_path), status=1)["findings"]
    assert f"stops after {len(run.launch(launch))} of its 14" in finding["cause"]


def test_weights_alone_take_no_schedule_and_get_the_fresh_flags(tmp_path):
    source, weights = saved(), saved(setup=f"{PER_RANK} --no-save-optim")
    message = refusal(
        "convert", source.folder, "--to", "megatron", "--into", weights.folder, "--no-optimizer", "-o", tmp_path / "out"
    )
    assert " ".join(loops.words(printed(source, "--fresh")["launch"])) in message
    assert "lrshim.resume" in message
    assert "no scheduler state" in refusal("inspect", weights.folder)
    assert finding_codes(weights.folder) == ["scheduler-skipped"]
    restart = weights.script({**weights.schedule, "--finetune": True}, tmp_path)
    assert finding_codes(weights.folder, "--config", restart) == ["scheduler-skipped"]
    with pytest.raises(LaunchError):
        weights.launch(weights.schedule)


@pytest.mark.xdist_group(OLDEST)
def test_muon_loads_its_groups_from_files_of_their_own(tmp_path):
    target = saved(SHORT, f"{PER_RANK} --bf16 --optimizer dist_muon", OLDEST, at=5)
    assert list(target.folder.rglob("layer_wise_optimizer_0.pt"))
    source = saved()
    assert_same_rates(target.take(source.folder, tmp_path).rates(), [rates[:1] * 3 for rates in source.rest])


def test_a_new_plan_and_a_new_batch_size(tmp_path):
    run, flags = saved(), ["--end", 30, "--floor", 2e-5, "--rewarm", 5, "--peak", 2e-3, "--decay", "cosine"]
    plan = lrshim.replan(lrshim.read(run.folder), 30, "cosine", 2e-5, 5, 2e-3)
    assert_same_rates(run.take(run.folder, tmp_path, *flags).rates(), rates_of(plan, 20))
    assert_same_rates(run.take(run.folder, tmp_path, "--to-batch-size", 16, "--force").rates(), run.rest[::2])


def test_a_carried_curve_runs_in_the_drop_in(tmp_path):
    arguments = {"lr_scheduler_type": "polynomial", "lr_scheduler_kwargs": {"power": 2.0}}
    used, target = train(tmp_path / "hf", max_steps=20, **arguments), saved()
    into = ["--into", target.folder, "-o", tmp_path / "out"]
    out = as_json("convert", tmp_path / "hf/checkpoint-10", "--to", "megatron", "--carry", *into)
    assert_same_rates(target.launch(out["launch"], tmp_path / "out", drop_in=True).rates(), used[10:])


def test_a_run_rewritten_with_its_own_schedule_has_the_unbroken_losses(tmp_path):
    run = saved()
    out = as_json("convert", run.folder, "--to", "megatron", "--into", run.folder, "-o", tmp_path / "out")
    assert run.launch(out["launch"], tmp_path / "out").of("loss") == run.unbroken.of("loss", 10)
