"""Adam's state goes from each framework's own loop to Trainer's, and back. The loss has to go on."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from support import loops
from support.commands import as_json, finding_codes, refusal
from support.moves import AT, resumed, saved

pytestmark = pytest.mark.xdist_group("moves")
FULL, SHARDED = "FULL_STATE_DICT", "SHARDED_STATE_DICT"
ZERO = {"zero_optimization": {"stage": 2}, "train_micro_batch_size_per_gpu": "auto", "gradient_clipping": "auto"}
SOURCES = {
    "trainer": ("trainer", 2, {}),
    "trainer on deepspeed": ("trainer", 2, {"launch": {"deepspeed": ZERO}}),
    "accelerate": ("accelerated", 2, {}),
    "own file": ("own_file", 1, {}),
    "own file, one group": ("own_file", 1, {"one_group": True}),
    "own file, tied": ("own_file", 1, {"model": "tied"}),
    "booster": ("booster", 1, {}),
    "fsdp, full": ("fsdp", 2, {"form": FULL}),
    "fsdp, sharded": ("fsdp", 3, {"form": SHARDED}),
    "distributed": ("distributed", 2, {}),
    "distributed, flattened": ("distributed", 2, {"flatten": True}),
    "zero 0": ("engine", 1, {"stage": 0}),
    "zero 1": ("engine", 3, {"stage": 1}),
    "zero 2, tied": ("engine", 4, {"stage": 2, "model": "tied"}),
    "zero 3": ("engine", 3, {"stage": 3}),
    "zero 2, lora": ("engine", 2, {"stage": 2, "model": "lora"}),
    # In fp32 its weight decay is not AdamW's.
    "bmtrain": ("bmt", 3, {"decay": 0.0}),
    "bmtrain, gathered": ("bmt", 2, {"gathered": True, "decay": 0.0}),
    "bmtrain, on the device": ("bmt", 2, {"optimizer": "AdamOptimizer", "decay": 0.0}),
}


def source_of(name):
    loop, ranks, options = SOURCES[name]
    return saved(loop, ranks, **options), {"model": options.get("model", "llama")}


def order_of(name):
    """Only a script's own indexed optimizer needs the user's word."""
    is_indexed = SOURCES[name][0] in ("accelerated", "own_file", "booster", "bmt") or name == "zero 0"
    return ["--model-order"] if is_indexed else []


def weights_alone(source, folder):
    skipped = shutil.ignore_patterns("*.pt", "*.bin", "*.pth", "trainer_state.json", "global_step*", "latest")
    return shutil.copytree(source.weights, folder / "weights", ignore=skipped)


@pytest.mark.parametrize("name", SOURCES)
def test_to_trainer(name, tmp_path):
    source, model = source_of(name)
    into = weights_alone(source, tmp_path)
    out = source.convert("transformers", into, tmp_path / "out", *order_of(name))
    assert finding_codes(tmp_path / "out") == []
    source.assert_goes_on(resumed("trainer", tmp_path / "out", out, **model))
    if "lora" not in name:
        out = source.convert("transformers", into, tmp_path / "reset", "--no-optimizer")
        assert source.gap(resumed("trainer", tmp_path / "reset", out, **model)) > 1e-3


NEW = {
    "trainer on deepspeed": (["transformers", "--layout", "deepspeed"], "trainer", 3, {}),
    "accelerate": (["transformers", "--layout", "accelerate", "--to-processes", 2], "accelerated", 2, {}),
    "booster": (["colossalai.CosineAnnealingWarmupLR"], "booster", 1, {}),
    "fsdp, full": (["transformers", "--layout", "fsdp"], "fsdp", 2, {"form": FULL}),
    "fsdp, sharded": (["transformers", "--layout", "fsdp"], "fsdp", 3, {"form": SHARDED}),
    "zero 1": (["deepspeed"], "engine", 1, {"stage": 1}),
    "zero 2": (["deepspeed"], "engine", 4, {"stage": 2}),
    "zero 3": (["deepspeed"], "engine", 3, {"stage": 3}),
}


@pytest.mark.parametrize(
    ("name", "model"),
    [
        *((name, "llama") for name in NEW),
        *((name, "tied") for name in ("accelerate", "fsdp, full", "fsdp, sharded", "zero 3")),
        ("trainer on deepspeed", "lora"),
    ],
)
def test_from_trainer_into_its_weights(name, model, tmp_path):
    (to, *flags), loop, ranks, options = NEW[name]
    source, options = saved("trainer", 2, model=model), {**options, "model": model}
    out = source.convert(to, weights_alone(source, tmp_path), tmp_path / "out", "--optimizer", *flags)
    assert finding_codes(tmp_path / "out") == []
    source.assert_goes_on(resumed(loop, tmp_path / "out", out, ranks, **options))
    if "--layout" in flags and model == "llama":
        out = source.convert(to, source.folder, tmp_path / "reset", "--no-optimizer", *flags)
        assert "adam_beta1" not in out["launch"] and out["optimizer"]["adam_beta1"] == 0.8
        again = resumed(loop, tmp_path / "reset", out, ranks, **options)
        assert again.rates()[0] == pytest.approx(source.unbroken.rates(AT)[0]) and source.gap(again) > 1e-3


OWN = {
    "trainer": ("transformers", 1),
    "trainer on deepspeed": ("transformers", 3),
    "accelerate": ("transformers", 2),
    "own file": ("transformers", 1),
    "booster": ("transformers", 1),
    "fsdp, full": ("transformers", 2),
    "fsdp, sharded": ("transformers", 2),
    "distributed": ("transformers", 3),
    "distributed, flattened": ("transformers", 3),
    "zero 0": ("deepspeed", 2),
    "zero 3": ("deepspeed", 2),
    "bmtrain": ("bmtrain", 3),
    "bmtrain, gathered": ("bmtrain", 3),
}


@pytest.mark.parametrize("name", OWN)
def test_from_trainer_into_a_checkpoint_of_the_targets_own(name, tmp_path):
    """The target has loaded the weights and made an update at the rate 0, which leaves it moments of its own."""
    (loop, ranks, options), (to, later_ranks) = SOURCES[name], OWN[name]
    source = saved("trainer", 2, **({"decay": 0.0} if loop == "bmt" else {"model": "llama"}))
    still = {"weights": source.weights, "save": tmp_path / "target", "save_at": 1, "until": 2}
    loops.whole_run(loop, ranks, **options, **still)
    target = tmp_path / "target" / ("checkpoint-1" if loop == "trainer" else "")
    out = source.convert(to, target, tmp_path / "out", *order_of(name))
    options = {key: value for key, value in options.items() if key != "launch"}
    source.assert_goes_on(resumed(loop, tmp_path / "out", out, later_ranks, **options))
    if loop in ("own_file", "distributed", "bmt"):
        out = source.convert(to, target, tmp_path / "reset", "--no-optimizer")
        assert source.gap(resumed(loop, tmp_path / "reset", out, ranks, **options)) > 1e-3


@pytest.mark.parametrize(("name", "ranks", "stage"), [("zero 1", 2, 3), ("zero 3", 4, 2), ("zero 2, tied", 1, 1)])
def test_zero_on_another_number_of_ranks(name, ranks, stage, tmp_path):
    source, model = source_of(name)
    out = source.convert("deepspeed", source.folder, tmp_path / "out")
    source.assert_goes_on(resumed("engine", tmp_path / "out", out, ranks, stage=stage, **model))
    stub = torch.load(tmp_path / f"out/global_step{AT}/mp_rank_00_model_states.pt", weights_only=False)
    assert stub["note"] == "the script's own"
    # What lrshim wrote is a source too.
    into = ["--into", source.weights, "-o", tmp_path / "again", "--optimizer"]
    out = as_json("convert", tmp_path / "out", "--to", "transformers", *into)
    source.assert_goes_on(resumed("trainer", tmp_path / "again", out, **model))


def test_bmtrain_on_another_number_of_ranks(tmp_path):
    source = saved("bmt", 3)
    (tmp_path / "weights").mkdir()
    shutil.copy(source.folder / "model.pt", tmp_path / "weights")
    out = source.convert("bmtrain", tmp_path / "weights", tmp_path / "out", "--model-order")
    source.assert_goes_on(resumed("bmt", tmp_path / "out", out, 2))


def test_coupled_decay_moves_only_to_an_optimizer_that_has_it(tmp_path):
    source, into = saved("bmt", 3), ["--optimizer", "-o", tmp_path / "no", "--into"]
    said = refusal(
        "convert", source.folder, "--scheduler", "bmtrain.Cosine", "--to", "transformers", *into, source.weights
    )
    assert "coupled" in said and "decoupled" in said
    assert "coupled" in refusal(
        "convert", saved("trainer", 2, model="llama").folder, "--to", "bmtrain", *into, source.weights
    )
    out = source.convert("deepspeed", source.weights, tmp_path / "out", "--model-order")
    source.assert_goes_on(resumed("engine", tmp_path / "out", out, 2, stage=2))


@pytest.mark.parametrize("stage", [1, 3])
def test_from_deepspeeds_own_universal_checkpoint(stage, tmp_path):
    source, _ = source_of(f"zero {stage}")
    loops.whole_run("to_universal", source=source.folder / f"global_step{AT}", out=tmp_path / "u" / f"global_step{AT}")
    into = ["--into", source.weights, "-o", tmp_path / "out", "--optimizer"]
    out = as_json("convert", tmp_path / "u", "--to", "transformers", *into)
    source.assert_goes_on(resumed("trainer", tmp_path / "out", out))


@pytest.mark.parametrize(("stage", "ranks"), [(1, 2), (2, 3), (3, 2)])
def test_from_bf16_everything_arrives_bit_for_bit(stage, ranks, tmp_path):
    source = saved("engine", ranks, stage=stage, dump=True, launch={"bf16": {"enabled": True}})
    held = torch.load(f"{source.folder}.state")
    source.convert("transformers", source.weights, tmp_path / "out", "--optimizer")
    state, masters = torch.load(tmp_path / "out/optimizer.pt")["state"], load_file(tmp_path / "out/model.safetensors")
    in_trainers_order = sorted(held, key=lambda name: "norm" in name)
    for index, name in enumerate(in_trainers_order):
        arrived = (state[index]["exp_avg"], state[index]["exp_avg_sq"], masters[name])
        assert all(a.dtype == torch.float32 and torch.equal(a, b) for a, b in zip(arrived, held[name], strict=True))
    assert '"dtype": "float32"' in (tmp_path / "out/config.json").read_text()

    # And back, through a real load.
    out = as_json(
        "convert",
        tmp_path / "out",
        "--to",
        "deepspeed",
        "--optimizer",
        "--into",
        source.weights,
        "-o",
        tmp_path / "back",
    )
    options = {"stage": stage, "dump": True, "save": tmp_path / "again", "save_at": AT}
    again = resumed(
        "engine", tmp_path / "back", out, ranks, launch={**out["launch"], "bf16": {"enabled": True}}, **options
    )
    loaded = torch.load(tmp_path / "again.state")
    assert all(torch.equal(a, b) for name in held for a, b in zip(loaded[name], held[name], strict=True))
    source.assert_goes_on(again)


def test_from_bmtrain_in_bf16_everything_arrives_bit_for_bit(tmp_path):
    source, whole = (saved("bmt", 2, dtype="bfloat16", gathered=gathered) for gathered in (False, True))
    source.convert("transformers", source.weights, tmp_path / "out", "--optimizer")
    state, masters = torch.load(tmp_path / "out/optimizer.pt")["state"], load_file(tmp_path / "out/model.safetensors")
    held = torch.load(whole.folder / "model.opt")["optimizers"][0]["state"]
    for index, name in enumerate(sorted(torch.load(whole.folder / "model.pt"), key=lambda name: "norm" in name)):
        arrived = {**state[index], "_param_fp32": masters[name]}
        assert all(
            torch.equal(arrived[key].flatten(), held[index][key]) for key in ("exp_avg", "exp_avg_sq", "_param_fp32")
        )


def test_from_zero_0_in_bf16(tmp_path):
    source = saved("engine", 1, stage=0, launch={"bf16": {"enabled": True}})
    out = source.convert("deepspeed", source.folder, tmp_path / "out", "--optimizer")
    again = resumed("engine", tmp_path / "out", out, stage=0, launch={**out["launch"], "bf16": {"enabled": True}})
    source.assert_goes_on(again)


def test_the_loss_scale_goes_there_and_back(tmp_path):
    source = saved("engine", 1, stage=1, launch={"fp16": {"enabled": True, "initial_scale_power": 7}})
    out = source.convert("transformers", source.weights, tmp_path / "out", "--optimizer")
    scaler = torch.amp.GradScaler("cpu")
    scaler.load_state_dict(torch.load(tmp_path / "out/scaler.pt"))
    assert (scaler.get_scale(), out["launch"]["fp16"]) == (2**7, True)
    out = as_json(
        "convert",
        tmp_path / "out",
        "--to",
        "deepspeed",
        "--optimizer",
        "--into",
        source.weights,
        "-o",
        tmp_path / "back",
    )
    assert resumed("engine", tmp_path / "back", out, stage=1, until=0) == [{"loss_scale": 2**7}]
    source.assert_goes_on(resumed("engine", tmp_path / "back", out, stage=1))


@pytest.mark.parametrize(("flags", "loop"), [(["deepspeed"], "engine"), (["hf", "--layout", "deepspeed"], "trainer")])
def test_gradient_clipping_is_in_the_launch(flags, loop, tmp_path):
    source = saved("trainer", launch={"max_grad_norm": 0.3})
    out = source.convert(flags[0], source.weights, tmp_path / "out", "--optimizer", *flags[1:])
    source.assert_goes_on(resumed(loop, tmp_path / "out", out, stage=2))


def test_trainer_on_deepspeed_in_bf16_into_its_own_checkpoint(tmp_path):
    source = saved("trainer", 2, launch={"bf16": True, "deepspeed": {**ZERO, "bf16": {"enabled": "auto"}}})
    out = source.convert("transformers", source.folder, tmp_path / "out", "--optimizer")
    source.assert_goes_on(resumed("trainer", tmp_path / "out", out, 2))


def test_frozen_weights_at_stage_3_are_kept_and_named(tmp_path):
    source, name = saved("engine", 3, stage=3, model="frozen"), "model.layers.0.mlp.up_proj.weight"
    out = source.convert("deepspeed", source.folder, tmp_path / "out", "--optimizer")
    assert "frozen" in " ".join(out["notes"])
    module = torch.load(tmp_path / f"out/global_step{AT}/mp_rank_00_model_states.pt", weights_only=False)["module"]
    assert torch.equal(module[name], load_file(source.weights / "model.safetensors")[name])
    source.assert_goes_on(resumed("engine", tmp_path / "out", out, 2, stage=2, model="frozen"))


def test_a_layout_that_the_target_has_already_keeps_its_moments(tmp_path):
    source, _ = source_of("zero 1")
    out = source.convert("deepspeed", source.folder, tmp_path / "out", "--layout", "deepspeed", "--no-optimizer")
    launch = {**out["launch"], "optimizer": {"type": "AdamW", "params": {"lr": out["base_lrs"][0], "torch_adam": True}}}
    source.assert_goes_on(resumed("engine", tmp_path / "out", out, 3, stage=1, launch=launch))


def test_a_tag_of_the_scripts_own_keeps_its_name(tmp_path):
    copy = shutil.copytree(source_of("zero 1")[0].folder, tmp_path / "copy")
    (copy / f"global_step{AT}").rename(copy / "pytorch_model")
    (copy / "latest").write_text("pytorch_model")
    as_json("convert", copy, "--to", "deepspeed", "--optimizer", "--into", copy, "-o", tmp_path / "out")
    assert (tmp_path / "out/latest_universal").read_text() == "pytorch_model"
    assert (tmp_path / "out/pytorch_model/zero").is_dir()
