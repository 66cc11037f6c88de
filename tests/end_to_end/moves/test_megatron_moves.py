"""Adam's state goes to and from Megatron's own loop, by the map that the weights show."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from support import loops, moves
from support.commands import as_json, finding_codes, refusal
from support.megatron_moves import BUCKETS, FLAT, MODELS, PP, SETUP, TORCH, TP, converted, in_megatron, saved
from support.moves import AT, resumed

pytestmark = pytest.mark.xdist_group("moves")


@pytest.mark.parametrize(
    ("model", "flags", "ranks"),
    [
        ("llama", "", 1),
        ("gpt2", "", 1),
        ("llama", f"{BUCKETS} {TP}", 4),
        ("gpt2", f"{BUCKETS} {PP}", 4),
        ("gpt2", f"{FLAT} {TP} --dist-ckpt-optim-fully-reshardable", 2),
        ("gpt2", f"{TORCH} {TP} {PP}", 4),
        ("llama", f"{TORCH} {BUCKETS} {TP}", 4),
        ("gpt2", f"{TORCH} {BUCKETS}", 2),
    ],
)
def test_to_trainer(model, flags, ranks, tmp_path):
    source, built = saved(model, flags, ranks), {"model": f"as megatron's {model}"}
    assert finding_codes(source.folder) == []
    assert as_json("inspect", source.folder)["optimizer"]["moments"]
    out = source.convert("transformers", source.weights, tmp_path / "out", "--optimizer")
    source.assert_goes_on(resumed("trainer", tmp_path / "out", out, **built))
    if not flags:
        out = source.convert("transformers", source.weights, tmp_path / "reset", "--no-optimizer")
        assert source.gap(resumed("trainer", tmp_path / "reset", out, **built)) > 1e-3


@pytest.mark.parametrize(("model", "flags", "ranks"), [("llama", TP, 4), ("gpt2", PP, 2), ("gpt2", "", 1)])
def test_from_trainer(model, flags, ranks, tmp_path):
    source = moves.saved("trainer", model=f"as megatron's {model}")
    out = source.convert("megatron", converted(model, source.weights, tmp_path / "in"), tmp_path / "out", "--optimizer")
    launch = [
        "torchrun",
        "pretrain_gpt.py",
        *loops.words(SETUP, MODELS[model], out["launch"], "--load", tmp_path / "out"),
    ]
    assert as_json("inspect", tmp_path / "out")["optimizer"]["step"] == AT
    assert finding_codes_of(tmp_path / "out", launch) == []
    source.assert_goes_on(in_megatron(model, tmp_path / "out", out, flags, ranks=ranks))


def finding_codes_of(folder, launch):
    script = folder.with_suffix(".sh")
    script.write_text(" ".join(launch))
    return finding_codes(folder, "--config", script)


def test_into_a_release_folder(tmp_path):
    source = moves.saved("trainer", model="as megatron's llama")
    into = converted("llama", source.weights, tmp_path / "in")
    (into / "iter_0000001").rename(into / "release")
    (into / "latest_checkpointed_iteration.txt").write_text("release")
    (into / "latest_train_state.pt").unlink()
    out = source.convert("megatron", into, tmp_path / "out", "--optimizer")
    source.assert_goes_on(in_megatron("llama", tmp_path / "out", out))


def test_there_and_back_on_an_older_release(tmp_path):
    older, release = "--vocab-size 39", "0.17.1"  # its tokenizer adds a token
    source = saved("llama", f"{FLAT} {older}", 2, release)
    source.convert("transformers", source.weights, tmp_path / "there", "--optimizer")
    into = converted("llama", tmp_path / "there", tmp_path / "in", older, release)
    out = as_json(
        "convert", tmp_path / "there", "--to", "megatron", "--optimizer", "--into", into, "-o", tmp_path / "out"
    )
    source.assert_goes_on(in_megatron("llama", tmp_path / "out", out, older, release=release))


def test_to_another_parallelism(tmp_path):
    source = saved("llama", f"{BUCKETS} {TP}", 4)
    out = source.convert("megatron", source.folder, tmp_path / "out")
    source.assert_goes_on(in_megatron("llama", tmp_path / "out", out, PP, ranks=2))
    assert finding_codes(tmp_path / "out") == []


def test_to_deepspeed(tmp_path):
    source = saved("llama", f"{BUCKETS} {TP}", 4)
    out = source.convert("deepspeed", source.weights, tmp_path / "out", "--optimizer")
    source.assert_goes_on(resumed("engine", tmp_path / "out", out, 3, stage=3, model="as megatron's llama"))


def test_from_bmtrain(tmp_path):
    source = moves.saved("bmt", 2, model="as megatron's llama", decay=0.0)
    into = converted("llama", source.weights, tmp_path / "in")
    out = source.convert("megatron", into, tmp_path / "out", "--model-order", "--batch-size", 12)
    source.assert_goes_on(in_megatron("llama", tmp_path / "out", out))


@pytest.mark.parametrize(("flags", "ranks"), [(f"{BUCKETS} {TP}", 4), (f"{TORCH} {TP}", 2)])
def test_from_bf16_there_and_back_bit_for_bit(flags, ranks, tmp_path):
    source = saved("llama", f"--bf16 {flags}", ranks)
    source.convert("transformers", source.weights, tmp_path / "there", "--optimizer")
    masters, weights = (load_file(folder / "model.safetensors") for folder in (tmp_path / "there", source.weights))
    assert all(
        masters[name].dtype == torch.float32 and masters[name].bfloat16().equal(weights[name]) for name in weights
    )
    into = converted("llama", source.weights, tmp_path / "in", "--bf16")
    out = as_json(
        "convert", tmp_path / "there", "--to", "megatron", "--optimizer", "--into", into, "-o", tmp_path / "out"
    )
    again = in_megatron("llama", tmp_path / "out", out, flags.replace(TORCH, ""), ranks=ranks)
    assert source.gap(again) < (1e-5 if TORCH in flags else 1e-12)


def test_padded_rows_are_refused_with_the_flag_that_avoids_them(tmp_path):
    padded, accepted = "--make-vocab-size-divisible-by 64", ["--ignore", "padded-vocabulary"]
    source = saved("llama", padded)
    said = refusal("convert", source.folder, "--to", "hf", "--into", source.weights, "-o", tmp_path / "there")
    assert "last 24 rows" in said and "--make-vocab-size-divisible-by 1" in said and " ".join(accepted) in said
    out = source.convert("transformers", source.weights, tmp_path / "there", *accepted)
    assert source.gap(resumed("trainer", tmp_path / "there", out, model="as megatron's llama")) > 1e-3
    into = converted("llama", source.weights, tmp_path / "in", padded)
    back = ["convert", tmp_path / "there", "--to", "megatron", "--into", into, "-o", tmp_path / "out"]
    assert "24 rows of padding" in refusal(*back) and "softmax" in refusal(*back)
    out = as_json(*back, *accepted)
    assert len(in_megatron("llama", tmp_path / "out", out, padded)) == 8


def test_what_cannot_be_moved_is_named(tmp_path):
    source, moving = saved("llama", f"{TORCH} {BUCKETS} {TP}", 4), ["--optimizer", "-o", tmp_path / "out", "--into"]
    other = moves.saved("trainer", model="as megatron's llama")
    assert "lm_head.weight is not the source's" in refusal(
        "convert", source.folder, "--to", "hf", *moving, other.weights
    )
    assert "torch_dist" in refusal("convert", other.folder, "--to", "megatron", *moving, source.folder)
    assert "torch_dist" in refusal("convert", other.folder, "--to", "megatron", *moving, other.weights)
    copy = shutil.copytree(source.folder, tmp_path / "copy")
    (copy / "iter_0000006/mp_rank_01/distrib_optim.pt").unlink()
    assert "mp_rank_01/distrib_optim.pt" in refusal("convert", copy, "--to", "hf", *moving, source.weights)
    assert finding_codes(copy) == ["optimizer-incomplete"]
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("model", ["neox", "experts"])
def test_a_model_whose_file_has_other_keys_than_its_parameters(model, tmp_path):
    source = moves.saved("engine", 2, stage=2, model=model)
    out = source.convert("transformers", source.weights, tmp_path / "there", "--optimizer")
    source.assert_goes_on(resumed("trainer", tmp_path / "there", out, model=model))
    source.assert_goes_on(resumed("trainer", tmp_path / "there", out, model=model, weights=tmp_path / "there"))
    source = moves.saved("trainer", model=model)
    out = source.convert("deepspeed", source.weights, tmp_path / "out", "--optimizer")
    source.assert_goes_on(resumed("engine", tmp_path / "out", out, stage=1, model=model))


def test_from_lightning_and_back(tmp_path):
    built = {"model": "as megatron's llama"}
    source = moves.saved("lit", **built)
    into = converted("llama", source.weights, tmp_path / "in")
    out = source.convert("megatron", into, tmp_path / "out", "--model-order", "--batch-size", 12)
    source.assert_goes_on(in_megatron("llama", tmp_path / "out", out, "--clip-grad 0"))

    source, target = saved("llama"), tmp_path / "target"
    loops.whole_run("lit", weights=source.weights, save=target, save_at=1, until=1, **built)
    out = source.convert("lightning", target / "last.ckpt", tmp_path / "out.ckpt", "--model-order")
    source.assert_goes_on(resumed("lit", tmp_path / "out.ckpt", out, **built))
