"""Every export that is called exact is proved on the stock target."""

import itertools
import random
import re

import pytest
import torch

import lrshim
from support import zoo
from support.runs import Run, adapter, exported, saved_and_loaded, stock
from support.schedules import (
    BATCH,
    CLOCKS,
    DATA,
    HF_COSINE,
    HF_LINEAR,
    MEGATRON,
    assert_same_rates,
    in_groups,
    largest_error,
    lengths,
    megatron_settings,
    quietly,
)

pytestmark = pytest.mark.filterwarnings("ignore::lrshim.LrshimWarning")

TARGETS = ["bmtrain", "megatron", "colossalai", "transformers", "diffusers", "deepspeed", "cpm", "neox"]
TARGETS += ["llm_studio", "pixart", "epoch"]
#: For each source, the targets that some of its cases reach exactly. An export that is lost shows here.
REACHED = dict(line.split(":") for line in (DATA / "exact-targets.txt").read_text().splitlines())
BMTRAIN = {"start_lr": 1e-3, "warmup_iter": 100, "end_iter": 1000}
ANNEALING = {"max_lr": 1e-3, "min_lr": 0.0, "warmup_steps": 100, "decay_steps": 1000}
FLOORED = megatron_settings(min_lr=1e-4)


def wsd(style):
    return {**FLOORED, "lr_decay_style": "WSD", "wsd_decay_steps": 300 * BATCH, "lr_wsd_decay_style": style}


def exact_export(state, to, **options):
    """The export if it is exact. It is asked for through the search alone, which skips fitting the others."""
    from lrshim.export.search import Search
    from lrshim.export.stock import targets

    found = Search(state, targets(to), options.get("fresh", False), launchable=False).exact()
    return found and lrshim.convert(state, to, **options)


@pytest.mark.parametrize("source", [*zoo.ADAPTED, *zoo.TORCH])
def test_whatever_is_called_exact_is_exact_on_the_real_target(source):
    proved = set()
    for seed in range(4):
        case = zoo.draw(source, seed, uniform=seed > 0)
        rng, until = random.Random(seed), case.length if seed < 3 else case.span
        step = [
            case.warmup + 1,
            case.warmup // 2,
            rng.choice([case.warmup, case.length - 1]),
            min(until - 1, case.length + 2),
        ][seed]
        expected = zoo.stock_run(case).take(until)[step:]
        run = (case.run(stock) if source in zoo.TORCH else case.run()).after(step)
        state = lrshim.read(run.scheduler, until=until, **CLOCKS)
        for target in TARGETS:
            for fresh in (False, True):
                if out := exact_export(state, target, fresh=fresh):
                    assert largest_error(exported(out).take(until - step), expected, case.peak) <= 1e-12, (seed, out)
                    proved.add(target)
    assert proved == set(REACHED[source].split())


_SHAPES = {
    "bmtrain": lambda shape: (f"bmtrain.{shape.title()}", BMTRAIN),
    "megatron": lambda shape: (MEGATRON, megatron_settings(lr_decay_style=shape)),
    "colossalai.AnnealingLR": lambda shape: ("colossalai.AnnealingLR", {**ANNEALING, "decay_style": shape}),
    "transformers": lambda shape: ({"linear": HF_LINEAR, "cosine": HF_COSINE}[shape], lengths(100, 1000)),
}


@pytest.mark.parametrize("source", _SHAPES)
@pytest.mark.parametrize("target", _SHAPES)
@pytest.mark.parametrize("shape", ["linear", "cosine"])
def test_every_pair_from_every_part_of_the_run(source, target, shape):
    name, settings = _SHAPES[source](shape)
    expected, run = Run(name, settings, stock).take(1300), Run(name, settings, stock)
    climbs = {side: shape == "cosine" and side in ("bmtrain", "transformers") for side in (source, target)}
    for step in (0, 50, 99, 100, 101, 400, 999, 1000, 1001, 1200):
        state = run.after(step - run.done).scheduler.state_dict()
        facts = {"scheduler": name, "settings": settings, "batch_size": BATCH, "groups": 2}
        stop = 1001 if step < 1000 else 1300
        try:
            out = lrshim.convert(state, target, **facts)
        except lrshim.InexactError:
            assert step >= 1000 and climbs[source] and not climbs[target]
        else:
            assert_same_rates(exported(out).take(stop - step), expected[step:stop], 1e-3)


KNOWN_EXACT = [
    ("bmtrain.Noam", {**BMTRAIN, "start_lr": 0.01}, "megatron", MEGATRON),
    ("bmtrain.Noam", {**BMTRAIN, "start_lr": 0.01}, "transformers", "transformers.get_inverse_sqrt_schedule"),
    (MEGATRON, FLOORED, "transformers", "transformers.get_cosine_with_min_lr_schedule_with_warmup"),
    (MEGATRON, FLOORED, "transformers.wsd", "transformers.get_wsd_schedule"),
    (
        MEGATRON,
        {**FLOORED, "lr_decay_style": "linear"},
        "transformers",
        "transformers.get_polynomial_decay_schedule_with_warmup",
    ),
    (MEGATRON, {**FLOORED, "lr_decay_style": "linear"}, "bmtrain", "bmtrain.Linear"),
    *(
        (MEGATRON, wsd(style), "transformers", "transformers.get_wsd_schedule")
        for style in ("linear", "cosine", "minus_sqrt")
    ),
    (MEGATRON, wsd("exponential"), "megatron", MEGATRON),
    ("cpm.Cosine", BMTRAIN, "megatron", MEGATRON),
    ("cpm.WarmupStableDrop", {**BMTRAIN, "drop_iter": 200}, "megatron", MEGATRON),
    (
        "cpm.WarmupStableExp",
        {"start_lr": 1e-3, "warmup_iter": 20, "drop_begin": 40, "drop_iter": 150},
        "bmtrain",
        "bmtrain.Exponential",
    ),
    ("pixart.get_cosine_decay_to_constant_with_warmup", lengths(100, 1000, final_lr=0.25), "megatron", MEGATRON),
    (
        "llm_studio.get_linear_schedule_with_warmup",
        lengths(100, 1000, min_learning_rate_ratio=0.15),
        "megatron",
        MEGATRON,
    ),
    (
        "deepspeed.WarmupDecayLR",
        {"total_num_steps": 1000, "warmup_num_steps": 100, "warmup_type": "linear"},
        "transformers",
        HF_LINEAR,
    ),
    ("colossalai.LinearWarmupLR", {"total_steps": 1000, "warmup_steps": 100}, "transformers", HF_LINEAR),
    (HF_LINEAR, lengths(100, 1000), "deepspeed", "deepspeed.WarmupDecayLR"),
    (HF_LINEAR, lengths(100, 1000), "epoch", "epoch.LinearScheduler"),
    (HF_LINEAR, lengths(100, 1000), "neox", "neox.AnnealingLR"),
    (
        "transformers.get_cosine_with_hard_restarts_schedule_with_warmup",
        lengths(100, 1000, num_cycles=3),
        "diffusers",
        "diffusers.get_cosine_with_hard_restarts_schedule_with_warmup",
    ),
    (
        "colossalai.MultiStepLR",
        {"total_steps": 1000, "milestones": [500, 800]},
        "diffusers",
        "diffusers.get_piecewise_constant_schedule",
    ),
]


@pytest.mark.parametrize(("source", "settings", "to", "chosen"), KNOWN_EXACT)
@pytest.mark.parametrize("step", [50, 100, 400])
def test_exports_known_to_be_exact(source, settings, to, chosen, step):
    if step < 100 and "wsd" in to + chosen:
        step = 101  # transformers' WSD warms up from its floor
    out = lrshim.convert(Run(source, settings).after(step).scheduler, to, **CLOCKS)
    assert (out.scheduler, out.exact) == (chosen, True)
    assert_same_rates(exported(out).take(1001 - step), Run(source, settings, stock).take(1001)[step:], 1e-3)


@pytest.mark.parametrize(
    ("source", "settings", "to", "good"),
    [
        (MEGATRON, FLOORED, "bmtrain", 0.04),
        (
            "llm_studio.get_cosine_schedule_with_warmup",
            lengths(100, 1000, min_learning_rate_ratio=0.1),
            "megatron",
            0.03,
        ),
        ("bmtrain.Noam", BMTRAIN, "colossalai", 0.02),
        (MEGATRON, wsd("exponential"), "transformers", 0.04),
    ],
)
def test_an_inexact_export_is_refused_and_reports_its_true_error(source, settings, to, good):
    live = Run(source, settings).after(400).scheduler
    with pytest.raises(lrshim.InexactError, match=r"at step \d+.*lrshim\.resume.*--tolerance") as refusal:
        lrshim.convert(live, to, batch_size=BATCH)
    with pytest.raises(lrshim.InexactError):
        lrshim.convert(live, to, tolerance=refusal.value.max_error / 2, batch_size=BATCH)
    out = lrshim.convert(live, to, tolerance=good, batch_size=BATCH)
    whole = Run(source, settings, stock).take(1001)
    assert not out.exact
    assert largest_error(exported(out).take(601), whole[400:], max(max(whole))) == pytest.approx(
        out.max_error, rel=1e-6
    )


@pytest.mark.parametrize("step", [0, 50, 100, 400])
def test_fresh_megatron_needs_no_state(step):
    source = Run(MEGATRON, FLOORED, stock).after(step)
    out = lrshim.convert(source.scheduler, "megatron", fresh=True, batch_size=BATCH)
    assert out.state_dict is None
    assert (out.launch["--lr-warmup-iters"], out.launch["--lr-decay-iters"]) == (100 - step, 1000 - step)
    assert_same_rates(Run(MEGATRON, out.settings, stock).take(1200 - step), source.take(1200 - step))


def test_what_lies_beyond_the_horizon_is_reported_or_counted():
    live = Run(MEGATRON, FLOORED, stock).after(400).scheduler
    assert any(
        "If you train past step" in note for note in lrshim.convert(live, "transformers", batch_size=BATCH).notes
    )
    out = lrshim.convert(live, "transformers", batch_size=BATCH, until=1500)
    assert (out.scheduler, out.launch["max_steps"]) == ("transformers.get_wsd_schedule", 1500)
    assert_same_rates(exported(out).take(1100), Run(MEGATRON, FLOORED, stock).take(1500)[400:])


def test_each_group_keeps_its_own_bounds():
    source = Run(MEGATRON, FLOORED, stock, groups=[{}, {"max_lr": 4e-3, "min_lr": 0.0}]).after(400)
    with pytest.raises(lrshim.InexactError, match="group"):
        lrshim.convert(source.scheduler, "transformers", batch_size=BATCH)
    out = lrshim.convert(source.scheduler, "megatron", batch_size=BATCH)
    assert_same_rates(exported(out).take(600), source.take(600))


def test_one_curve_serves_any_number_of_groups():
    source = Run("bmtrain.Cosine", BMTRAIN, stock).after(400)
    out = lrshim.convert(source.scheduler.state_dict(), "transformers", scheduler="bmtrain.Cosine", groups=3)
    assert_same_rates(exported(out).take(600), in_groups(source.take(600), 3))


def test_weight_decay_is_taken_from_the_groups_or_left_out():
    source = Run(HF_COSINE, lengths(100, 1000), stock, groups=[{"weight_decay": 0.05}, {"weight_decay": 0.0}]).after(
        400
    )
    assert (
        exported(lrshim.convert(source.scheduler, "megatron", batch_size=BATCH)).take(2, "weight_decay")
        == [[0.05, 0.0]] * 2
    )
    with pytest.warns(lrshim.LrshimWarning, match="no weight decay"):
        out = lrshim.convert(
            source.scheduler.state_dict(),
            "megatron",
            batch_size=BATCH,
            scheduler=HF_COSINE,
            settings=lengths(100, 1000),
        )
    assert not {"start_wd", "--weight-decay"} & {*out.state_dict, *out.launch}
    own = Run(MEGATRON, megatron_settings(start_wd=0.07, end_wd=0.07), stock)
    own.scheduler.load_state_dict(out.state_dict)
    assert own.take(2, "weight_decay") == [[0.07, 0.07]] * 2


@pytest.mark.parametrize("style", ["linear", "cosine"])
def test_a_moving_weight_decay_counts_for_exactness(style):
    source = Run(MEGATRON, megatron_settings(start_wd=0.01, wd_incr_style=style), stock).after(400)
    with pytest.raises(lrshim.InexactError, match="weight decay"):
        lrshim.convert(source.scheduler, "transformers", batch_size=BATCH)
    out = lrshim.convert(source.scheduler, "megatron", batch_size=BATCH)
    assert_same_rates(exported(out).take(700, "weight_decay"), source.take(700, "weight_decay"))


@pytest.mark.parametrize(
    "settings", [FLOORED, {**FLOORED, "lr_warmup_steps": 803, "lr_decay_steps": 7777}, wsd("minus_sqrt")]
)
def test_trainer_builds_the_same_schedule_from_the_launch_settings(settings, tmp_path):
    from transformers import TrainingArguments, get_scheduler

    source = Run(MEGATRON, settings, stock).after(400)
    out = lrshim.convert(source.scheduler, "transformers", batch_size=BATCH, until=1000)
    args = TrainingArguments(tmp_path, use_cpu=True, **out.launch)

    def build(optimizer):
        warmup = args.get_warmup_steps(args.max_steps)
        return get_scheduler(args.lr_scheduler_type, optimizer, warmup, args.max_steps, args.lr_scheduler_kwargs)

    target = quietly(Run, "transformers.", {}, lambda name: build, [args.learning_rate])
    assert_same_rates(target.after(out.state_dict["last_epoch"]).take(600), in_groups(source.take(600), 1))


@pytest.mark.parametrize("source", _SHAPES)
@pytest.mark.parametrize("target", _SHAPES)
def test_a_model_ends_with_the_weights_of_the_unbroken_run(source, target):
    def train(model, run, updates):
        run.optimizer.param_groups[0]["params"] = list(model.parameters())
        for update in updates:
            inputs = torch.randn(8, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(update))
            (model(inputs) - inputs.sum(1, keepdim=True).sin()).square().mean().backward()
            for group in run.optimizer.param_groups:
                group["weight_decay"] = 0.0
            run.optimizer.step()
            model.zero_grad()
            run.step()
        return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])

    def new_model():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1)).double()

    name, settings = _SHAPES[source]("cosine")
    unbroken = train(new_model(), Run(name, settings, stock), range(300))
    model, first = new_model(), Run(name, settings, stock)
    halfway = train(model, first, range(150))
    out = lrshim.convert(first.scheduler.state_dict(), target, scheduler=name, settings=settings, batch_size=BATCH)
    assert (unbroken - halfway).abs().max() > 1e-4
    assert (unbroken - train(model, exported(out), range(150, 300))).abs().max() < 1e-13


@pytest.mark.parametrize("seed", range(60))
def test_any_chain_of_carries_and_exact_exports_stays_on_the_curve(seed):
    rng = random.Random(seed)
    case = zoo.draw(rng.choice([name for name in zoo.ADAPTED if name not in zoo.GO_NEGATIVE]), seed, uniform=seed % 2)
    expected, run, used = case.run().take(case.span), case.run(), []
    while len(used) < case.span - 4:
        used += run.take(rng.randint(0, 4))
        saved = saved_and_loaded(run.scheduler.state_dict())
        state = lrshim.read(saved, **CLOCKS)
        state = lrshim.read(lrshim.State.from_json(state.to_json()), until=state.step + case.span - len(used), groups=2)
        if rng.random() < 0.5 and (out := exact_export(state, rng.choice(TARGETS[:-1]))):
            assert_same_rates(exported(out).take(case.span - len(used)), expected[len(used) :], case.peak)
            run = exported(out, make=adapter)
        else:
            run = zoo.draw(rng.choice(list(zoo.ADAPTED)), 0, uniform=True).run()
            run.done = lrshim.resume(run.scheduler, state).step
    assert_same_rates(used, expected[: len(used)], case.peak)


@pytest.mark.parametrize("seed", range(4))
def test_any_cosine_with_restarts_reaches_its_twin(seed):
    rng, name = random.Random(seed), "get_cosine_with_hard_restarts_schedule_with_warmup"
    for _ in range(25):
        end = rng.randint(12, 200)
        settings = lengths(rng.randrange(end // 3), end, num_cycles=rng.choice([2, 2.5, 3, 5, 10]))
        step, (source, to) = rng.randrange(end), rng.sample(["transformers", "diffusers"], 2)
        run = Run(f"{source}.{name}", settings, stock).after(step)
        out = lrshim.convert(run.scheduler, to, until=rng.choice([end, None]))
        assert_same_rates(exported(out).take(end - step), run.take(end - step), 1e-3)


@pytest.mark.parametrize("target", [name for name in zoo.ADAPTED if not re.search("epoch|restarts|piecewise", name)])
def test_the_last_updates_of_a_run_divide_by_no_zero(target):
    proved = 0
    for source, seed in itertools.product((HF_LINEAR, MEGATRON, "colossalai.FlatAnnealingWarmupLR"), range(2)):
        case = zoo.draw(source, seed, uniform=True)
        for step, fresh in itertools.product((0, case.length - 1, case.length), (False, True)):
            run = case.run().after(step)
            state = lrshim.read(run.scheduler, until=step + 1, **CLOCKS)
            if out := exact_export(state, target, fresh=fresh):
                assert_same_rates(exported(out).take(1), run.take(1), case.peak)
                proved += 1
    assert proved


@pytest.mark.parametrize("step", [0, 2])
def test_a_logarithmic_warm_up_that_falls(step):
    settings = {"warmup_min_lr": 2e-3, "warmup_max_lr": 1e-3, "warmup_num_steps": 5}
    run = Run("deepspeed.WarmupLR", settings, stock).after(step)
    assert lrshim.replan(lrshim.read(run.scheduler), end=30).lr(step) == pytest.approx(run.values()[0])
    assert_same_rates(exported(lrshim.convert(run.scheduler, "deepspeed", until=30)).take(20), run.take(20))


@pytest.mark.parametrize("to", ["megatron", "transformers"])
def test_each_of_very_many_groups_keeps_its_own_rate(to):
    bases = [1e-3 * 0.99**index for index in range(300)]
    source = Run(HF_COSINE, lengths(10, 60), stock, bases).after(4)
    out = lrshim.convert(source.scheduler, to, batch_size=BATCH, weight_decay=0)
    assert_same_rates(exported(out).take(56), source.take(56))
