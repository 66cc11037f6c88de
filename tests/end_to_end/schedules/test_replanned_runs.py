"""Moving a cool-down, going on with a finished run, and the place in the data."""

import json

import pytest
import torch
from transformers import TrainerCallback

import lrshim
from lrshim.trainer import CarryCallback
from support import zoo
from support.checkpoints import source_rates, train
from support.commands import as_json, finding_codes, lrshim_cli, refusal
from support.megatron import WSD, saved
from support.runs import Run, exported, stock
from support.schedules import (
    BATCH,
    CLOCKS,
    HF_LINEAR,
    MEGATRON,
    assert_same_rates,
    lengths,
    megatron_settings,
    rates_of,
)

pytestmark = pytest.mark.filterwarnings("ignore::lrshim.LrshimWarning")


def megatron_wsd(style):
    def settings(end, floor=1e-4):
        cool_down = {"wsd_decay_steps": 20 * BATCH, "lr_wsd_decay_style": style}
        own = {"lr_warmup_steps": 10 * BATCH, "lr_decay_steps": end * BATCH, "min_lr": floor}
        return megatron_settings(lr_decay_style="WSD", **own, **cool_down)

    return MEGATRON, settings


def transformers_wsd(kind):
    def settings(end, floor=1e-4):
        return lengths(0, end, num_decay_steps=20, decay_type=kind, min_lr_ratio=floor / 1e-3)

    return "transformers.get_wsd_schedule", settings


PLATEAUS = [
    *map(megatron_wsd, ("linear", "cosine", "exponential", "minus_sqrt")),
    *map(transformers_wsd, ("linear", "cosine", "1-sqrt")),
]


@pytest.mark.parametrize(("name", "settings"), PLATEAUS)
@pytest.mark.parametrize(("step", "end", "floor"), [(4, 150, None), (50, 150, None), (80, 150, 0.0), (30, 60, None)])
def test_wsd_moves_the_cool_down(name, settings, step, end, floor):
    run = lrshim.read(Run(name, settings(100), stock).after(step).scheduler, **CLOCKS)
    plan = lrshim.replan(run, end=end, decay="wsd", floor=floor)
    expected = Run(name, settings(end, 1e-4 if floor is None else floor), stock).take(end + 9)[step:]
    assert_same_rates(rates_of(plan, len(expected), groups=2), expected)
    assert_same_rates(exported(lrshim.convert(plan, name, groups=2)).take(end - step), expected[: end - step])
    assert lrshim.replan(plan, end=end + 5, decay="wsd").lr(end - 10) == pytest.approx(plan.lr(end - 15))


def test_wsd_moves_cpms_drop():
    def cpm(end):
        return Run("cpm.WarmupStableDrop", {"start_lr": 1e-3, "warmup_iter": 5, "end_iter": end, "drop_iter": 20})

    plan = lrshim.replan(lrshim.read(cpm(100).after(30).scheduler), end=150, decay="wsd")
    assert_same_rates(rates_of(plan, 130), cpm(150).take(160)[30:])


def test_a_run_in_its_cool_down_climbs_back_to_the_plateau():
    name, settings = megatron_wsd("linear")
    run = lrshim.read(Run(name, settings(100), stock).after(90).scheduler, **CLOCKS)
    with pytest.raises(lrshim.LrshimError, match=r"began at step 80.*--rewarm"):
        lrshim.replan(run, end=150, decay="wsd")
    with pytest.raises(lrshim.LrshimError, match="end of 115 or more"):
        lrshim.replan(run, end=110, decay="wsd", rewarm=5)
    plan = lrshim.replan(run, end=150, decay="wsd", rewarm=5)
    assert_same_rates(rates_of(plan.at(95), 60, groups=2), Run(name, settings(150), stock).take(155)[95:])


def test_a_longer_wsd_run_in_megatrons_loop(tmp_path):
    run = saved({**WSD, "--lr-wsd-decay-iters": 8})
    longer = saved({**WSD, "--lr-wsd-decay-iters": 8, "--train-iters": 32})
    assert_same_rates(run.take(run.folder, tmp_path, "--end", 32, "--decay", "wsd").rates(), longer.rest)
    assert "no plateau" in refusal("convert", saved().folder, "--to", "megatron", "--decay", "wsd")


@pytest.mark.parametrize("name", [HF_LINEAR, "transformers.get_cosine_schedule_with_warmup"])
def test_a_finished_run_needs_a_rewarm(name):
    run = lrshim.read(Run(name, lengths(2, 20), stock).after(20).scheduler)
    with pytest.raises(lrshim.LrshimError, match="--rewarm"):
        lrshim.replan(run, end=40)
    assert lrshim.replan(run, end=40, rewarm=2).lr(22) == 1e-3


@pytest.mark.parametrize("name", [*zoo.ADAPTED, *zoo.TORCH])
def test_the_peak_is_the_highest_rate_that_is_used(name):
    for seed in range(6):
        case = zoo.draw(name, seed)
        run = (case.run(stock) if name in zoo.TORCH else case.run()).after(seed)
        state = lrshim.read(run.scheduler, until=case.length, **CLOCKS)
        assert state.peak == pytest.approx(max(map(max, zoo.stock_run(case).take(case.length))), rel=1e-12)


class Iterations(TrainerCallback):
    def on_train_begin(self, args, state, control, **kwargs):
        self.first = state.global_step


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("target"), max_steps=1)
    return folder / "checkpoint-1"


def into_trainer(source, target, folder, *flags):
    return as_json("convert", source, "--to", "transformers", *flags, "--into", target, "-o", folder / "out")


def test_a_larger_batch_skips_as_many_samples(target, tmp_path):
    out, seen = into_trainer(saved().folder, target, tmp_path, "--to-batch-size", 16), Iterations()
    used = train(tmp_path / "again", tmp_path / "out", [seen], **out["launch"])
    assert seen.first * 16 == 10 * BATCH
    assert_same_rates(used, source_rates()[::2])
    assert "goes on after 80 samples" in out["notes"][-1]
    same = as_json("diff", saved().folder, tmp_path / "again", "--batch-size", 16)
    assert (same["same"], same["by"]) == (True, "samples")


def test_a_place_that_no_whole_batch_reaches_is_told(target, tmp_path):
    assert "NOT kept" in into_trainer(saved().folder, target, tmp_path, "--to-batch-size", 3)["notes"][-1]


@pytest.mark.parametrize("arguments", [{}, {"lr_scheduler_type": "cosine_with_min_lr"}])
def test_a_rewarm_keeps_trainers_global_step(arguments, tmp_path):
    arguments |= {"lr_scheduler_kwargs": {"min_lr_rate": 0.1}} if arguments else {}
    train(tmp_path / "a", max_steps=20, **arguments)
    finished, seen = tmp_path / "a/checkpoint-20", Iterations()
    plan = lrshim.replan(lrshim.read(finished), end=45, rewarm=4)
    out = into_trainer(finished, finished, tmp_path, "--end", 45, "--rewarm", 4)
    assert_same_rates(train(tmp_path / "b", tmp_path / "out", [seen], **out["launch"]), rates_of(plan, 25))
    later = lrshim.read(tmp_path / "b/checkpoint-30")
    assert (seen.first, later.step, later.until) == (20, 30, 45)
    assert_same_rates(rates_of(later, 15), rates_of(plan.at(30), 15))
    assert finding_codes(tmp_path / "out") == finding_codes(tmp_path / "b/checkpoint-30") == []


def test_a_rewarm_keeps_megatrons_samples(tmp_path):
    run = saved()
    plan = lrshim.replan(lrshim.read(run.folder), end=24, rewarm=1, peak=2e-3)
    resumed = run.take(run.folder, tmp_path, "--rewarm", 1, "--peak", 2e-3)
    assert_same_rates(resumed.rates(), rates_of(plan, 14))
    assert resumed[0]["loss"] == run.unbroken[10]["loss"]  # the same batch, on the same weights


def test_a_scripts_own_file_says_that_the_data_is_its_business(tmp_path):
    torch.save({"scheduler": Run(HF_LINEAR, lengths(1, 9), stock).scheduler.state_dict()}, tmp_path / "own.pt")
    for into in ([], ["--into", tmp_path / "own.pt", "-o", tmp_path / "out.pt"]):
        notes = as_json("convert", saved().folder, "--to", "transformers", *into)["notes"]
        assert any("Start your data loader after 80 samples" in note for note in notes)


def test_the_same_updates_of_other_batches_are_not_the_same_run():
    doubled = saved({"--global-batch-size": 16})
    out = as_json("diff", saved().folder, doubled.folder, status=1)
    assert out["by"] == "samples"
    assert "Step for step" in out["notes"][-1]


def test_plot_draws_no_history_that_a_conversion_made_up(target, tmp_path):
    out = into_trainer(saved().folder, target, tmp_path, "--end", 40, "--decay", "linear")
    train(tmp_path / "a", tmp_path / "out", **out["launch"])
    train(tmp_path / "b", max_steps=20)
    train(tmp_path / "c", tmp_path / "b/checkpoint-10", max_steps=40)
    for folder, first in (("out", 10), ("a/checkpoint-20", 10), ("c/checkpoint-20", 11)):
        assert f"before step {first}." in " ".join(lrshim_cli("plot", tmp_path / folder).stdout.split())
    assert "before update" not in lrshim_cli("plot", tmp_path / "b/checkpoint-20").stdout


@pytest.mark.parametrize("only_model", [False, True])
@pytest.mark.parametrize("converted", [False, True])
def test_a_trainer_without_the_callback_leaves_a_trace(only_model, converted, target, tmp_path):
    if converted:
        start, launch = tmp_path / "out", into_trainer(saved().folder, target, tmp_path, "--carry")["launch"]
    else:
        start, launch = tmp_path / "a/checkpoint-10", {"max_steps": 24}
        train(tmp_path / "a", callbacks=[CarryCallback(saved().folder)], save_only_model=only_model, **launch)
    assert finding_codes(start) == []
    train(tmp_path / "b", start, save_only_model=only_model, logging_steps=500, **launch)
    assert "carry-lost" in finding_codes(tmp_path / "b/checkpoint-20")
    with pytest.warns(lrshim.LrshimWarning, match="ran without CarryCallback"):
        train(tmp_path / "c", tmp_path / "b/checkpoint-20", [CarryCallback()], **launch)
    record = json.loads((tmp_path / "c/checkpoint-24/trainer_state.json").read_text())["stateful_callbacks"]["lrshim"]
    assert record["attributes"]["followed_to"] == 24
