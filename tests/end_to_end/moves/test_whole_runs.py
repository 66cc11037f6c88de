"""One command moves any model between the loops that train a script's module, with no --into and no stub."""

import json
import shutil

import pytest

import lrshim
from loops.shared_job import groups_of, model_for
from support import loops, moves
from support.architectures import convert, resume_in_trainer

pytestmark = pytest.mark.xdist_group("moves")


def moved(source, to, out, *flags):
    has_a_config = (source.folder / "config.json").exists()
    model = [] if has_a_config or to is None else ["--model", source.weights]
    return convert(source.folder, to, out, "--model-order", *model, *source.facts, *flags)


def trained_names(model, folder):
    """Nothing in an indexed optimizer shows which of two equal layers is frozen."""
    built = model_for({"model": model})
    names = {parameter: name for name, parameter in built.named_parameters()}
    (folder / "names.txt").write_text("\n".join(names[p] for group in groups_of(built, {}) for p in group["params"]))
    return ["--names", folder / "names.txt"]


def groups_in(folder):
    return json.loads((folder / "lrshim-launch.json").read_text())["groups"]


SOURCES = {
    "ZeRO-2": lambda **model: moves.saved("engine", 2, stage=2, **model),
    "ZeRO-3": lambda **model: moves.saved("engine", 2, stage=3, **model),
    "Accelerate": lambda **model: moves.saved("accelerated", **model),
    "FSDP": lambda **model: moves.saved("fsdp", 2, form="SHARDED_STATE_DICT", **model),
    "ColossalAI": lambda **model: moves.saved("booster", **model),
    "Lightning": lambda **model: moves.saved("lit", **model),
    "a script": lambda **model: moves.saved("own_file", **model),
}


@pytest.mark.parametrize("model", ["tied", "neox"])
@pytest.mark.parametrize("name", SOURCES)
def test_to_trainer(name, model, tmp_path):
    source = SOURCES[name](model=model)
    moved(source, "transformers", tmp_path / "out", "--until", 14)
    source.assert_goes_on(resume_in_trainer(tmp_path / "out", launch={"max_grad_norm": 0.0}))


@pytest.mark.parametrize("model", ["tied", "neox", "experts", "frozen"])
@pytest.mark.parametrize(("to", "loop"), [("accelerate", "accelerated"), ("lightning", "lit"), ("torch", "own_file")])
def test_from_trainer_to_a_script(to, loop, model, tmp_path):
    source, out = moves.saved("trainer", model=model), tmp_path / "out"
    conversion = moved(source, to, out, *(trained_names(model, tmp_path) if model == "frozen" else []))
    loaded = out / "last.ckpt" if to == "lightning" else out
    options = {"model": model, "groups": groups_in(out), "attribute": "model"}
    source.assert_goes_on(moves.resumed(loop, loaded, conversion, **options))


@pytest.mark.parametrize("stage", [2, 3])
def test_from_trainer_to_deepspeed_with_the_written_config(stage, tmp_path):
    source, out = moves.saved("trainer", model="tied"), tmp_path / "out"
    moved(source, "deepspeed", out)
    config = json.loads((out / "lrshim-ds-config.json").read_text())
    config["zero_optimization"]["stage"] = stage
    resumed = loops.whole_run(
        "engine", 2, load=out, stage=stage, config_file=config, model="tied", groups=groups_in(out)
    )
    source.assert_goes_on(resumed)


def test_from_trainer_to_fsdp(tmp_path):
    source, out = moves.saved("trainer", model="tied"), tmp_path / "out"
    conversion = moved(source, "torch", out, "--layout", "fsdp")
    source.assert_goes_on(moves.resumed("fsdp", out, conversion, 2, form="SHARDED_STATE_DICT", model="tied"))


def test_between_trainer_and_bmtrain(tmp_path):
    source, out = moves.saved("trainer", decay=0.0), tmp_path / "out"
    source.assert_goes_on(moves.resumed("bmt", out, moved(source, "bmtrain", out), 2, decay=0.0))
    source = moves.saved("bmt", 2, decay=0.0)
    moved(source, "transformers", tmp_path / "trainer")
    source.assert_goes_on(resume_in_trainer(tmp_path / "trainer", launch={"max_grad_norm": 0.0}))
    conversion = moved(source, None, tmp_path / "same")
    source.assert_goes_on(moves.resumed("bmt", tmp_path / "same", conversion, 3, decay=0.0))


def test_without_a_target_zeros_shards_load_on_other_ranks(tmp_path):
    source = SOURCES["ZeRO-3"](model="tied")
    conversion = moved(source, None, tmp_path / "out")
    source.assert_goes_on(moves.resumed("engine", tmp_path / "out", conversion, 3, stage=2, model="tied"))
    assert lrshim.diff(source.folder, tmp_path / "out", tensors=True).tensors.cause is None


@pytest.mark.parametrize("stage", [2, 3])
def test_frozen_weights_come_out_of_zeros_shards(stage, tmp_path):
    source, out = moves.saved("engine", 2, stage=stage, model="frozen"), tmp_path / "out"
    moved(source, "transformers", out, "--until", 14)
    source.assert_goes_on(resume_in_trainer(out, model="frozen"))


def test_plain_trainer_can_be_named_as_the_layout(tmp_path):
    source = moves.saved("trainer", model="tied")
    moved(source, "transformers", tmp_path / "zero", "--layout", "deepspeed")
    convert(tmp_path / "zero", None, tmp_path / "plain", "--layout", "plain")
    assert (tmp_path / "plain/optimizer.pt").exists() and not any((tmp_path / "plain").glob("global_step*"))
    source.assert_goes_on(resume_in_trainer(tmp_path / "plain"))


def test_a_lora_adapter_goes_to_a_script_with_its_base_and_back(tmp_path):
    source = moves.saved("trainer", model="lora")
    run = shutil.copytree(source.folder, tmp_path / "run")
    model_for({}).save_pretrained(tmp_path / "base")
    adapter = json.loads((run / "adapter_config.json").read_text())
    (run / "adapter_config.json").write_text(json.dumps({**adapter, "base_model_name_or_path": str(tmp_path / "base")}))
    conversion = convert(run, "lightning", tmp_path / "lit.ckpt", "--attribute", "net")
    source.assert_goes_on(moves.resumed("lit", tmp_path / "lit.ckpt", conversion, model="lora"))
    conversion = convert(run, "accelerate", tmp_path / "accelerate")
    convert(tmp_path / "accelerate", "transformers", tmp_path / "back")
    assert sorted(path.name for path in (tmp_path / "back").glob("*.safetensors")) == ["adapter_model.safetensors"]
    arguments = tmp_path / "back/lrshim-trainer-args.json"
    source.assert_goes_on(loops.whole_run("trainer", load=tmp_path / "back", model="lora", arguments_file=arguments))
