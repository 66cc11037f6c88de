"""SGD, AMSGrad, Lion, Adafactor and bitsandbytes' optimizers go on in another real loop."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from loops.shared_job import model_for
from support import loops, megatron_moves, moves
from support.commands import as_json, finding_codes, lrshim_cli, refusal
from support.moves import resumed

pytestmark = pytest.mark.xdist_group("moves")
SGD = {"optimizer": "SGD", "options": {"momentum": 0.8, "nesterov": True}}
AMSGRAD = {"optimizer": "AdamW", "options": {"amsgrad": True, "betas": (0.8, 0.5)}}
LION = {"optimizer": "lion_pytorch.Lion", "options": {"betas": (0.8, 0.95)}}
ADAFACTOR = {"optimizer": "transformers.Adafactor", "always": {"relative_step": False}}
TORCH_ADAFACTOR = {"optimizer": "Adafactor", "options": {"d": 1.5}}
#: Large enough for bitsandbytes to quantise the MLP's matrices, with a last block that is not full.
WIDE = {"hidden_size": 48, "intermediate_size": 101, "num_key_value_heads": 1}
TO = {"trainer": "transformers", "engine": "deepspeed", "accelerated": "accelerate", "own_file": "torch"}


def by_trainer(optim, **others):
    return "trainer", {"launch": {"optim": optim, **others}}


def by_the_engine(stage, name, **params):
    launch = {"optimizer": {"type": name, "params": {"lr": 2e-2, **params}}, "zero_allow_untested_optimizer": True}
    return "engine", {"stage": stage, "ranks": 2, "launch": launch}


def convert(source, to, out, *flags):
    model = ["--model", source.weights, "--model-order", "--batch-size", 12]
    facts = [] if any(source.folder.glob("iter_*")) else [*model, *source.facts]
    return as_json("convert", source.folder, "--to", to, "-o", out, *facts, *flags)


def same_class(options):
    return {key: value for key, value in options.items() if key != "options"}


@pytest.mark.parametrize(
    ("source", "loop", "options"),
    [
        (("own_file", SGD), "trainer", {}),
        (("own_file", SGD), "engine", {"stage": 2, "ranks": 2}),
        (by_the_engine(2, "SGD", **SGD["options"]), "own_file", same_class(SGD)),
        (by_trainer("sgd"), "accelerated", same_class(SGD)),
        (by_trainer("sgd", optim_args="momentum=0.9,dampening=0.1"), "own_file", same_class(SGD)),
        (("own_file", AMSGRAD), "trainer", {}),
        (("own_file", AMSGRAD), "engine", {"stage": 1, "ranks": 2}),
        (by_the_engine(3, "AdamW", torch_adam=True, **AMSGRAD["options"]), "trainer", {}),
        (("distributed", {**AMSGRAD, "ranks": 2}), "trainer", {}),
        (("own_file", LION), "trainer", {}),
        (("own_file", LION), "engine", {"stage": 2, **same_class(LION)}),
        (by_trainer("lion_32bit"), "own_file", same_class(LION)),
        (by_trainer("adafactor"), "own_file", ADAFACTOR),
        (("own_file", {**ADAFACTOR, "options": {"beta1": 0.7, "scale_parameter": True}}), "trainer", {}),
        (("own_file", TORCH_ADAFACTOR), "accelerated", same_class(TORCH_ADAFACTOR)),
        (by_trainer("paged_adamw_32bit"), "trainer", {}),
        (by_trainer("paged_adamw_32bit"), "engine", {"stage": 2}),
    ],
)
def test_the_run_goes_on(source, loop, options, tmp_path):
    source = moves.saved(source[0], **source[1])
    assert finding_codes(source.folder, *source.facts) == []
    out = convert(source, TO[loop], tmp_path / "out", "--ignore", "lion-decay")
    assert out["optimizer_state"] == "moved"
    source.assert_goes_on(resumed(loop, tmp_path / "out", out, **options))
    assert finding_codes(tmp_path / "out") == []
    lrshim_cli(
        "diff", source.folder, tmp_path / "out", "--tensors", "--model-order", "--model", source.weights, *source.facts
    )


def test_sgd_leaves_megatron_and_cannot_come_back(tmp_path):
    source = megatron_moves.saved("llama", "--optimizer sgd --sgd-momentum 0.8")
    out = convert(source, "transformers", tmp_path / "hf")
    source.assert_goes_on(resumed("trainer", tmp_path / "hf", out, pretrained=tmp_path / "hf"))
    assert "SGD, which lrshim does not write" in refusal(
        "convert", tmp_path / "hf", "--to", "megatron", "-o", tmp_path / "no"
    )
    with pytest.raises(loops.LaunchError, match="'NoneType' object is not callable"):  # not even its own
        own = f"{megatron_moves.RUN} --optimizer sgd --sgd-momentum 0.8 --make-vocab-size-divisible-by 1"
        megatron_moves.in_megatron("llama", source.folder, {"launch": {}}, own)


def test_eight_bits_are_dequantised_as_bitsandbytes_does(tmp_path):
    from bitsandbytes.functional import dequantize_blockwise

    source = moves.saved("trainer", sizes=WIDE, launch={"optim": "adamw_8bit"})
    assert as_json("inspect", source.folder)["optimizer"]["kind"] == "bitsandbytes' 8-bit AdamW"
    out = as_json("convert", source.folder, "--to", "transformers", "-o", tmp_path / "out")
    moved, quantised = torch.load(tmp_path / "out/optimizer.pt")["state"], 0
    for index, entry in torch.load(source.folder / "optimizer.pt")["state"].items():
        saved = entry["__bnb_optimizer_quant_state__"]
        for number, slot in ((1, "exp_avg"), (2, "exp_avg_sq")):
            expected = saved[f"state{number}"]
            if expected.dtype == torch.uint8:
                scales, table = saved[f"absmax{number}"], saved[f"qmap{number}"]
                expected, quantised = (
                    dequantize_blockwise(expected, absmax=scales, code=table, blocksize=256),
                    quantised + 1,
                )
            assert torch.equal(moved[index][slot], expected)
    assert quantised == 12
    # The unbroken run rounds its state to 8 bits after every step, and the moved run does not.
    gap = source.gap(resumed("trainer", tmp_path / "out", out, sizes=WIDE))
    without = as_json("convert", source.folder, "--to", "transformers", "--no-optimizer", "-o", tmp_path / "without")
    assert gap < 5e-3 and source.gap(resumed("trainer", tmp_path / "without", without, sizes=WIDE)) > 5e-2


@pytest.mark.parametrize("flags", [[], ["--into", "source"]])
@pytest.mark.parametrize("to", ["transformers", "torch"])
def test_float32_moments_beside_bf16_weights_are_not_rounded(to, flags, tmp_path, monkeypatch):
    import bitsandbytes
    import transformers

    monkeypatch.chdir(tmp_path)
    model = model_for({}).to(torch.bfloat16)
    optimizer = bitsandbytes.optim.AdamW32bit(model.parameters(), weight_decay=0)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, 10)
    tokens = torch.arange(8)[None]
    model(tokens, labels=tokens).loss.backward()
    optimizer.step(), scheduler.step()
    model.save_pretrained("source")
    shutil.copytree("source", "run")
    torch.save(optimizer.state_dict(), "run/optimizer.pt"), torch.save(scheduler.state_dict(), "run/scheduler.pt")
    words = ["convert", "run", "--to", to, "--model-order", "--batch-size", 1, "--until", 10, *flags, "-o", "out"]
    assert "Build the model in float32" in lrshim_cli(*words).stdout
    moved = transformers.AutoModelForCausalLM.from_pretrained("out")
    assert all(own.equal(moved.get_parameter(name)) for name, own in model.named_parameters())
    groups = json.loads((tmp_path / "out/lrshim-launch.json").read_text())["groups"]
    plain = torch.optim.AdamW([{"params": list(map(moved.get_parameter, group["parameters"]))} for group in groups])
    plain.load_state_dict(torch.load("out/optimizer.pt"))
    for name, own in model.named_parameters():
        assert plain.state[moved.get_parameter(name)]["exp_avg_sq"].equal(optimizer.state[own]["state2"])


def test_lions_that_decay_or_step_in_another_way_are_named(tmp_path):
    loop, options = by_trainer("lion_32bit")
    words = ["convert", moves.saved(loop, **options).folder, "--to", "torch", "-o", tmp_path / "no"]
    assert "--ignore lion-decay" in refusal(*words)
    source = moves.saved("own_file", **LION)
    assert "bitsandbytes 0.50.2 or later" in " ".join(convert(source, "transformers", tmp_path / "hf")["notes"])
    convert(source, "deepspeed", tmp_path / "engine")
    assert "optimizer" not in json.loads((tmp_path / "engine/lrshim-ds-config.json").read_text())
    printed = lrshim_cli(
        "convert", tmp_path / "hf", "--to", "deepspeed", "--ignore", "lion-decay", "-o", tmp_path / "o"
    )
    assert "optimizer = lion_pytorch.Lion(groups)" in printed.stdout


def test_a_new_plan_keeps_the_runs_own_optimizer(tmp_path):
    source = moves.saved("trainer", sizes=WIDE, launch={"optim": "adamw_8bit"})
    out = as_json("replan", source.folder, "--interval", "save=50", "-o", tmp_path / "out")
    assert (out["optimizer_state"], out["launch"]["optim"]) == ("kept", "adamw_8bit")
    source.assert_goes_on(resumed("trainer", tmp_path / "out", out, sizes=WIDE))


def test_check_holds_a_launch_to_the_moved_optimizer(tmp_path):
    out = convert(moves.saved("own_file", **SGD), "transformers", tmp_path / "out")
    launch = {**out["launch"], "per_device_train_batch_size": 12, "resume_from_checkpoint": str(tmp_path / "out")}
    for optim, codes in (("sgd", []), ("adamw_torch", ["load-fails"])):
        (tmp_path / "args.json").write_text(json.dumps({**launch, "optim": optim, "max_grad_norm": 0.0}))
        assert finding_codes(tmp_path / "out", "--config", tmp_path / "args.json", "--to-processes", 1) == codes


def test_adafactors_state_follows_a_new_name_and_no_fusion(tmp_path):
    source = moves.saved("trainer", launch={"optim": "adafactor"})
    assert "cannot be split or fused" in refusal("convert", source.folder, "--to", "megatron", "-o", tmp_path / "out")
    held = {name.replace("layers", "blocks"): t for name, t in load_file(source.weights / "model.safetensors").items()}
    (tmp_path / "names.txt").write_text("\n".join(held))
    (tmp_path / "weights").mkdir()
    save_file(held, tmp_path / "weights/model.safetensors")
    words = [
        "convert",
        source.folder,
        "--to",
        "torch",
        "--into",
        tmp_path / "weights",
        "--to-names",
        tmp_path / "names.txt",
    ]
    lrshim_cli(*words, "-o", tmp_path / "renamed")
    state = torch.load(tmp_path / "renamed/optimizer.pt")["state"].values()
    before = torch.load(source.folder / "optimizer.pt")["state"].values()
    sums = [sorted(float(e["exp_avg_sq_row"].sum()) for e in own if "exp_avg_sq_row" in e) for own in (state, before)]
    assert sums[0] == sums[1] != []
    gate, up = (f"model.blocks.0.mlp.{name}_proj.weight" for name in ("gate", "up"))
    held[gate] = torch.cat([held[gate], held.pop(up)])
    save_file(held, tmp_path / "weights/model.safetensors")
    assert "Adafactor keeps only the means" in refusal(*words, "-o", tmp_path / "fused")


@pytest.mark.parametrize(
    "name", ["RMSprop", "Adagrad", "NAdam", "bitsandbytes.optim.AdEMAMix", "bitsandbytes.optim.RMSprop"]
)
def test_check_says_what_it_could_not_check_of_another_optimizer(name):
    source = moves.saved("own_file", optimizer=name, options={})
    assert name.rpartition(".")[2] in as_json("inspect", source.folder, *source.facts)["optimizer"]["kind"]
    report = as_json("check", source.folder, *source.facts)
    assert report["healthy"] and "could not check" in " ".join(report["notes"])


def test_a_target_with_another_optimizer_is_refused(tmp_path):
    source = moves.saved("own_file", **SGD)
    stub = shutil.copytree(moves.saved("own_file").folder, tmp_path / "stub")
    saved = torch.load(stub / "last.pt")
    torch.save({**saved, "model": torch.load(source.folder / "last.pt")["model"]}, stub / "last.pt")
    words = ["--to", "transformers", "--into", stub, "--optimizer", "--model-order", *source.facts]
    assert "with SGD, and the target with Adam" in refusal("convert", source.folder, *words, "-o", tmp_path / "out")
