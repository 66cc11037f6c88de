"""The samples that remain, against the frameworks' own samplers, and what `check` says of them."""

import json
import random
import shutil
from itertools import islice

import pytest
from accelerate.data_loader import BatchSamplerShard, SeedableRandomSampler
from torch.utils.data import BatchSampler, DistributedSampler

import lrshim
from lrshim.frameworks.transformers import records
from lrshim.run.launch_record import LaunchRecord
from lrshim.run.sample_order import ONE_PASS, SEEDED, SEQUENTIAL, TO_BATCHES, TO_RANKS, SampleOrder
from lrshim.samples.batches import split
from lrshim.samples.remaining import RemainingSamples
from support import architectures, loops
from support.architectures import convert
from support.commands import ROOT, refusal

pytestmark = pytest.mark.xdist_group("moves")


def real_micro_batches(order, length, epoch):
    """Return each micro-batch of one epoch, with all ranks' samples together."""
    by_rank = []
    for rank in range(order.ranks):
        if order.padding == TO_RANKS:
            sampler = DistributedSampler(range(length), order.ranks, rank, seed=order.seed)
        else:
            sampler = SeedableRandomSampler(range(length), data_seed=order.seed)
        sampler.set_epoch(epoch if order.reshuffles else 0)
        batches = BatchSampler(sampler, order.micro_batch_size, order.drop_last)
        is_dealt = order.padding == TO_BATCHES and order.ranks > 1
        by_rank.append(list(BatchSamplerShard(batches, order.ranks, rank) if is_dealt else batches))
    return [[index for batch in batches for index in batch] for batches in zip(*by_rank, strict=True)]


def real_steps(order, length):
    count, pending = order.batch_size // order.samples_at_once, []
    for epoch in range(1000):
        for batch in real_micro_batches(order, length, epoch):
            pending.append(batch)
            if len(pending) == count:
                yield sorted(index for batch in pending for index in batch)
                pending = []
        if pending and not order.steps_span_epochs:
            yield sorted(index for batch in pending for index in batch)
            pending = []


def random_order(draw, batch_size=None):
    ranks, micro = draw.randint(1, 3), draw.randint(1, 4)
    switches = {name: draw.random() < 0.5 for name in ("reshuffles", "drop_last", "steps_span_epochs")}
    padding, size = draw.choice([TO_RANKS, TO_BATCHES]), batch_size or ranks * micro * draw.randint(1, 3)
    return SampleOrder(SEEDED, padding, ranks, micro, size, seed=3, **switches, until=30)


@pytest.mark.parametrize("seed", range(60))
def test_each_step_has_the_real_samplers_indexes(seed):
    draw = random.Random(seed)
    order, length, done = random_order(draw), draw.randint(13, 60), draw.randint(0, 15)
    samples = RemainingSamples(order.after(done), length)
    steps = [samples.step(step) for step in range(done, 30)]
    assert list(map(sorted, steps)) == list(islice(real_steps(order, length), done, 30))
    flat = [index for step in steps for index in step]
    assert list(samples) == flat and len(samples) == len(flat)
    assert (samples[-1], samples[3:9], samples[::7]) == (flat[-1], flat[3:9], flat[::7])


def test_loaders_that_are_said_to_draw_alike_do():
    draw, alike = random.Random(0), 0
    for _ in range(3000):
        length = draw.randint(25, 80)
        one, other = (random_order(draw, 24).after(5)._replace(dataset_length=length) for _ in range(2))
        if 24 % one.samples_at_once == 24 % other.samples_at_once == 0 and one.draws_like(other):
            alike += 1
            assert list(islice(real_steps(one, length), 5, 12)) == list(islice(real_steps(other, length), 5, 12))
    assert alike > 50


def test_a_new_batch_size_goes_on_from_the_same_sample():
    order = SampleOrder(SEEDED, TO_BATCHES, 1, 4, 4, steps_span_epochs=False, until=40).after(3)
    larger = RemainingSamples(order._replace(batch_size=8, until=10), 30)
    assert list(larger) == RemainingSamples(order, 30)[: len(larger)]
    assert [len(larger.step(step)) for step in range(3, 7)] == [8, 8, 2, 8]


def test_a_billion_samples_are_not_listed():
    order = SampleOrder(SEQUENTIAL, ONE_PASS, 1, 1, 1000, steps_span_epochs=True, until=10**6).after(10)
    samples = RemainingSamples(order, 10**9)
    assert (len(samples), samples[0], samples[-1]) == (10**9 - 10**4, 10**4, 10**9 - 1)
    shuffled = RemainingSamples(
        SampleOrder(SEEDED, TO_RANKS, 1, 1000, 1000, steps_span_epochs=False, until=10**6), 10**4
    )
    assert len(shuffled) == 10**9 and shuffled[-1] == list(DistributedSampler(range(10**4), 1, 0, seed=10**5 - 1))[-1]


@pytest.mark.parametrize("length", range(1, 13))
@pytest.mark.parametrize(("count", "most"), [(1, 12), (4, 3), (6, 2), (12, 1)])
def test_a_short_steps_micro_batches_keep_its_mean(length, count, most):
    batches = split(list(range(length)), count, most)
    assert len(batches) == count and all(0 < len(batch.indexes) <= most for batch in batches)
    for index in range(length):
        share = sum(b.loss_weight * b.indexes.count(index) / len(b.indexes) for b in batches) / count
        assert share == pytest.approx(1 / length)


def test_an_uneven_step_warns_unless_its_weights_are_used():
    samples = RemainingSamples(SampleOrder(SEEDED, TO_RANKS, 1, 4, 4, steps_span_epochs=False, until=2), 7)
    sampler = samples.batch_sampler(2, ranks=1, rank=0, step=0)
    with pytest.warns(lrshim.LrshimWarning, match="Step 1"):
        list(sampler)
    assert list(sampler.loss_weights()) == pytest.approx([1, 1, 2 / 3, 4 / 3])
    with pytest.raises(lrshim.LrshimError, match="no step 5"):
        samples.batch_sampler(2, ranks=1, rank=0, step=5)
    with pytest.raises(lrshim.LrshimError, match="no multiple of 3 ranks"):
        samples.batch_sampler(1, ranks=3, rank=0, step=0)


LAUNCH = {"seed": 7, "per_device_train_batch_size": 6, "gradient_accumulation_steps": 2}


@pytest.fixture
def run():
    options = {"length": 56, "launch": LAUNCH}
    folder, _ = loops.once(
        lambda to: loops.whole_run("trainer_with_samples", 1, save=to, save_at=6, **options),
        "samples",
        "trainer",
        1,
        options,
    )
    return folder / "checkpoint-6"


def test_a_length_that_contradicts_the_checkpoint_shows_both_numbers(run, tmp_path):
    with pytest.raises(lrshim.LrshimError, match=r"100 samples has 9 optimizer steps in an epoch.* have 5"):
        lrshim.remaining_samples(run, 100)
    convert(run, "accelerate", tmp_path / "out")
    with pytest.raises(lrshim.LrshimError, match="have 5"):
        lrshim.remaining_samples(tmp_path / "out", 100)
    assert "have 5" in refusal("convert", run, "--to", "accelerate", "-o", tmp_path / "no", "--dataset-length", 100)


def test_a_streamed_run_moves_only_its_count(run, tmp_path):
    run = shutil.copytree(run, tmp_path / "run")
    state = json.loads((run / "trainer_state.json").read_text())
    (run / "trainer_state.json").write_text(json.dumps({**state, "num_train_epochs": 2**63 - 1}))
    assert "Only the count of samples moves" in " ".join(convert(run, "accelerate", tmp_path / "out")["notes"])
    with pytest.raises(lrshim.MissingFactError, match="streams its data"):
        lrshim.remaining_samples(run, 56)


def test_a_stored_order_still_gives_the_samples_that_its_run_drew():
    folder = ROOT / "tests/data/stored/samples-1"
    drawn, callbacks = (json.loads((folder / name).read_text()) for name in ("drawn.json", "callbacks.json"))
    for order, first in ((LaunchRecord.in_folder(folder).sample_order, 6), (records.sample_order(callbacks), 8)):
        samples = RemainingSamples(order, 56)
        assert [sorted(samples.step(step)) for step in range(samples.first_step, samples.until)] == drawn[first:]


def data_findings(folder, launch, runner="python", script="train.py", **facts):
    flags = loops.words(
        {f"--{name}": json.dumps(value) if isinstance(value, dict) else value for name, value in launch.items()}
    )
    report = lrshim.check(folder, [*runner.split(), script, *flags, "--resume_from_checkpoint", folder], **facts)
    return [finding.cause for finding in report.findings if finding.code == "data-changed"]


@pytest.mark.parametrize(
    ("changes", "runner", "said"),
    [
        ({}, "python", None),
        ({"ignore_data_skip": True}, "python", "repeat 12 samples of this epoch"),
        ({"seed": 8}, "python", "about 9 of its 56 samples would come twice"),
        ({"dataloader_drop_last": True}, "python", "skip 2 samples at the end of each epoch"),
        (
            {"gradient_accumulation_steps": 1},
            "torchrun --nproc_per_node 2",
            "repeat 4 samples at the end of each epoch",
        ),
    ],
)
def test_check_says_how_many_samples_a_launch_repeats_or_skips(run, changes, runner, said):
    own = {"learning_rate": 2e-2, "warmup_steps": 3, "max_steps": 14, "lr_scheduler_type": "cosine"}
    found = data_findings(run, {**own, **LAUNCH, **changes}, runner, dataset_length=56)
    assert [said in cause for cause in found] == ([True] if said else [])


def test_check_wants_the_script_to_use_a_recorded_order(tmp_path):
    source, out, script = architectures.in_megatron("mistral").folder, tmp_path / "out", tmp_path / "train.py"
    launch = convert(source, "transformers", out, "--to-processes", 1)["launch"]
    assert "Up to 72 samples" in data_findings(out, launch)[0]
    script.write_text("lrshim.trainer.use_samples(trainer, 'out')\n")
    assert data_findings(out, launch, script=script) == []
    launch = convert(source, "transformers", tmp_path / "stock", "--to-processes", 1, "--dataset-length", 200)["launch"]
    assert launch["train_sampling_strategy"] == "sequential" and data_findings(tmp_path / "stock", launch) == []
