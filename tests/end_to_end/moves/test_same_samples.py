"""With shuffling on, and across an epoch's short last batch, a moved run draws the unbroken run's samples."""

import json

import pytest

import lrshim
from loops.shared_job import ADAM, PEAK
from support import architectures, loops
from support.architectures import convert
from support.commands import refusal

pytestmark = pytest.mark.xdist_group("moves")
AT, COSINE = 6, ["--scheduler", "transformers.cosine", "--set", "num_warmup_steps=3", "--set", "num_training_steps=14"]


def saved(loop, ranks, **options):
    return loops.once(
        lambda to: loops.whole_run(f"{loop}_with_samples", ranks, save=to, save_at=AT, **options),
        "samples",
        loop,
        ranks,
        options,
    )


def in_trainer(ranks=1, length=56, micro=6, **launch):
    batch = {"per_device_train_batch_size": micro, "gradient_accumulation_steps": 12 // (micro * ranks)}
    folder, unbroken = saved("trainer", ranks, length=length, launch={"seed": 7, **batch, **launch})
    return folder / f"checkpoint-{AT}", unbroken


def in_lightning():
    folder, unbroken = saved("lightning", 2, length=55, micro=6)
    return folder / "last.ckpt", unbroken


def assert_same(resumed, unbroken, start=AT):
    assert resumed.of("indexes") == unbroken.of("indexes", start)
    assert resumed.of("loss") == pytest.approx(unbroken.of("loss", start), abs=1e-5)
    assert len({len(indexes) for indexes in resumed.of("indexes")}) > 1, "no step was short"


def resumed(loop, ranks, out, conversion=None, length=56, load=None, **options):
    settings = {"settings": conversion["settings"]} if conversion else {}
    return loops.whole_run(
        f"{loop}_with_samples", ranks, load=load or out, samples=out, length=length, **settings, **options
    )


@pytest.mark.parametrize(("ranks", "micro", "accumulation"), [(1, 3, 4), (2, 6, 1)])
def test_trainer_to_accelerate(ranks, micro, accumulation, tmp_path):
    source, unbroken = in_trainer()
    conversion = convert(source, "accelerate", tmp_path / "out", "--to-processes", ranks)
    assert "remaining_samples" in " ".join(conversion["notes"])
    assert_same(
        resumed("accelerate", ranks, tmp_path / "out", conversion, micro=micro, accumulation=accumulation), unbroken
    )


def test_trainer_to_deepspeed_on_two_ranks_and_a_requeue(tmp_path):
    (source, unbroken), out = in_trainer(length=55), tmp_path / "out"
    convert(source, "deepspeed", out)
    config = json.loads((out / "lrshim-ds-config.json").read_text())
    options = {"length": 55, "micro": 3, "engine": config}
    assert_same(resumed("engine", 2, out, **options, save=out, save_at=8), unbroken)
    del config["checkpoint"]
    (out / "latest_universal").unlink()
    assert_same(resumed("engine", 2, out, **options), unbroken, start=8)
    # The later checkpoint moves on with the order that the earlier output has recorded.
    later = lrshim.remaining_samples(out, 55, data_order=out)
    assert [sorted(later.step(step)) for step in range(8, 14)] == unbroken.of("indexes", 8)


def test_lightning_on_two_ranks_to_trainer_on_one_and_a_requeue(tmp_path):
    (source, unbroken), out = in_lightning(), tmp_path / "out"
    facts = [*COSINE, "--model-order", "--batch-size", 12, "--to-processes", 1, "--interval", "save=4"]
    said = refusal("convert", source, "--to", "transformers", "-o", out, *facts, "--data-order", "distributed")
    assert "ranks=N,micro_batch_size=N,seed=N" in said
    order = ["--data-order", "distributed,seed=11,ranks=2,micro_batch_size=6"]
    conversion = convert(source, "transformers", out, *facts, *order)
    assert "use_samples" in " ".join(conversion["notes"])
    options = {"length": 55, "launch": conversion["launch"]}
    assert_same(resumed("trainer", 1, out, **options, save=tmp_path / "next", save_at=4), unbroken)
    later = tmp_path / "next/checkpoint-8"
    assert_same(resumed("trainer", 1, out, load=later, **options), unbroken, start=8)
    assert sorted(lrshim.remaining_samples(later, 55).step(9)) == unbroken.of("indexes")[9]
    stock = loops.whole_run("trainer_with_samples", 1, load=out, **options)
    assert stock.of("indexes") != unbroken.of("indexes", AT)


def test_settings_alone_do_where_trainers_loader_can_draw_the_same(tmp_path):
    folder, unbroken = saved("lightning", 2, length=56, micro=6)
    facts = [*COSINE, "--model-order", "--batch-size", 12, "--to-processes", 1, "--dataset-length", 56]
    order = ["--data-order", "Distributed, seed=11, ranks=2, micro-batch-size=6"]
    conversion = convert(folder / "last.ckpt", "transformers", tmp_path / "out", *facts, *order)
    assert conversion["launch"]["data_seed"] == 11 and "goes on where the source left it" in " ".join(
        conversion["notes"]
    )
    assert_same(
        loops.whole_run("trainer_with_samples", 1, load=tmp_path / "out", length=56, launch=conversion["launch"]),
        unbroken,
    )


def test_trainer_on_one_rank_to_trainer_on_two(tmp_path):
    source, unbroken = in_trainer()
    conversion = convert(source, None, tmp_path / "out", "--to-processes", 2)
    assert "use_samples" in " ".join(conversion["notes"])  # on two ranks, its own loader would pad the last batch
    assert_same(resumed("trainer", 2, tmp_path / "out", launch=conversion["launch"]), unbroken)


def test_trainer_to_lightning_on_two_ranks_and_a_requeue(tmp_path):
    (source, unbroken), out = in_trainer(), tmp_path / "out"
    conversion = convert(source, "lightning", out)
    options = {"micro": 2, "accumulation": 3}
    first = resumed(
        "lightning", 2, out, conversion, load=out / "last.ckpt", **options, save=tmp_path / "later", save_at=8
    )
    assert first.of("indexes") == unbroken.of("indexes", AT)
    options = {"micro": 3, "accumulation": 2}
    assert_same(
        resumed("lightning", 2, out, conversion, load=out / "last.ckpt", **options, save=tmp_path / "even", save_at=8),
        unbroken,
    )
    assert_same(
        resumed("lightning", 2, out, conversion, load=tmp_path / "even/last.ckpt", **options), unbroken, start=8
    )


@pytest.mark.parametrize("micro", [4, 1])
def test_trainer_to_a_loop_of_ones_own_with_an_uneven_last_step(micro, tmp_path):
    source, unbroken = in_trainer(length=55)
    conversion = convert(source, "transformers", tmp_path / "plain", "--layout", "plain")
    assert_same(resumed("script", 1, tmp_path / "plain", conversion, length=55, micro=micro), unbroken)


def test_deepspeeds_steps_go_on_into_the_next_epoch():
    schedule = {"total_num_steps": 14, "warmup_num_steps": 3}
    config = {
        "train_batch_size": 12,
        "optimizer": {"type": "AdamW", "params": {"lr": PEAK, "torch_adam": True, **ADAM}},
    }
    config |= {"scheduler": {"type": "WarmupCosineLR", "params": schedule}, "zero_optimization": {"stage": 1}}
    folder, unbroken = saved("engine", 2, length=51, micro=2, engine=config)
    samples = lrshim.remaining_samples(folder, 51, data_order="distributed,seed=5")
    assert [sorted(set(samples.step(step))) for step in range(AT, 14)] == unbroken.of("indexes", AT)


@pytest.mark.xdist_group("megatron")
@pytest.mark.parametrize("flags", ["", "--dataloader-type cyclic", "--dataloader-type cyclic --no-data-sharding"])
def test_megatron_to_trainer(flags, tmp_path):
    length = 55 if flags else 200
    source = architectures.in_megatron("mistral", f"--micro-batch-size 3 {flags}", ranks=2, length=length)
    conversion = convert(source.folder, "transformers", tmp_path / "out", "--to-processes", 1)
    run = resumed(
        "trainer", 1, tmp_path / "out", length=length, launch=conversion["launch"], pretrained=tmp_path / "out"
    )
    # Each sample has a loss of its own, so equal losses show equal samples. A step that draws one twice is left out.
    pairs = [
        (step["loss"], loss)
        for step, loss in zip(run, source.unbroken.of("loss", AT), strict=True)
        if len(step["indexes"]) == 12
    ]
    assert len(pairs) >= 6 and max(abs(ours - theirs) for ours, theirs in pairs) < 1e-5
