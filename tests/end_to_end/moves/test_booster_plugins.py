"""Runs move out of ColossalAI's ZeRO, Gemini and hybrid plugins and into them, by the plugins' own saves and loads."""

import json

import pytest

from support import loops, moves
from support.architectures import convert, resume_in_trainer
from support.commands import lrshim_cli, refusal
from support.moves import AT, Saved

pytestmark = pytest.mark.xdist_group("moves")
#: Tensor parallelism needs even sizes.
EVEN, GPT2 = {"sizes": {"intermediate_size": 24, "vocab_size": 40}}, {"model": "as megatron's gpt2"}
FACTS = ("--model-order", "--from-optimizer", "adamw")


def hybrid(ranks, model=EVEN, **options):
    return {"ranks": ranks, "plugin": "hybrid", "options": options, **model}


IN_FLOAT32 = {
    "ZeRO-2": {"ranks": 2, "plugin": "zero", "options": {"stage": 2}, "model": "tied"},
    "hybrid": hybrid(4, tp_size=2, pp_size=2),
    "hybrid, padded": hybrid(1, {}),
    "hybrid, fused": hybrid(2, GPT2, tp_size=2),
    "hybrid, fused, one file": {**hybrid(2, GPT2, tp_size=2), "shard": False},
}
IN_BF16 = {
    "Gemini": {"ranks": 2, "plugin": "gemini", "model": "tied", "strict": False},
    "hybrid with ZeRO": hybrid(4, tp_size=2, zero_stage=1, precision="bf16"),
}


def launch(setup, **options):
    return loops._launch("booster", None, {**setup, **options})


def saved(setup, at=AT, **options):
    folder, run = loops.once(lambda to: launch(setup, save=to, save_at=at, **options), "booster", setup, at, options)
    return Saved(folder, folder.with_suffix(".weights"), run)


def to_trainer(source, out):
    return convert(source.folder, "transformers", out, "--model", source.weights, *FACTS, *source.facts)


def resumed(setup, out, conversion):
    return launch(setup, load=out, start=AT, scheduler=conversion["scheduler"], settings=conversion["settings"])


# ColossalAI 0.5.0 fails as it saves a padded vocabulary, so that one is only a target.
@pytest.mark.parametrize("name", [name for name in IN_FLOAT32 if "padded" not in name])
def test_out_of_a_plugin(name, tmp_path):
    source = saved(IN_FLOAT32[name])
    to_trainer(source, tmp_path / "out")
    source.assert_goes_on(resume_in_trainer(tmp_path / "out", launch={"max_grad_norm": 0.0}))


def in_trainer(setup):
    return moves.saved("trainer", **{key: setup[key] for key in ("model", "sizes") if key in setup})


@pytest.mark.parametrize("name", ["ZeRO-2", "hybrid", "hybrid, padded"])
def test_into_a_plugin(name, tmp_path):
    setup, out = IN_FLOAT32[name], tmp_path / "out"
    source = in_trainer(setup)
    printed = lrshim_cli("convert", source.folder, "--to", "colossalai", "-o", out).output
    assert "booster.load_optimizer(optimizer" in printed
    source.assert_goes_on(resumed(setup, out, json.loads((out / "lrshim-launch.json").read_text())))


def test_fused_moments_go_into_the_order_of_the_targets_ranks(tmp_path):
    setup = IN_FLOAT32["hybrid, fused"]
    source, stub = in_trainer(setup), saved(setup, at=1, until=2)
    assert "tp_size above 1" in refusal("convert", source.folder, "--to", "colossalai", "-o", tmp_path / "new")
    new = convert(source.folder, "colossalai", tmp_path / "new", "--ignore", "fused-order")
    assert source.gap(resumed(setup, tmp_path / "new", new)) > 1e-3
    template = tmp_path / "template"
    template.mkdir()
    for path in stub.folder.iterdir():
        if "model" not in path.name:
            (template / path.name).symlink_to(path)
    for path in (tmp_path / "new/model.safetensors", tmp_path / "new/config.json"):
        (template / path.name).symlink_to(path)
    conversion = source.convert("transformers", template, tmp_path / "out", "--optimizer", "--model-order")
    source.assert_goes_on(resumed(setup, tmp_path / "out", conversion))


@pytest.mark.parametrize("name", IN_BF16)
def test_a_round_trip_in_bf16_resumes_as_the_plugins_own_checkpoint_does(name, tmp_path):
    """No plugin saves its master weights, so its own resume already leaves the unbroken run."""
    setup = IN_BF16[name]
    source, setup = saved(setup, until=AT + 3), {**setup, "until": AT + 3}
    to_trainer(source, tmp_path / "there")
    conversion = convert(tmp_path / "there", "colossalai", tmp_path / "back")
    assert any("strict=False" in note for note in conversion["notes"]) == ("strict" in setup)
    own = launch(setup, load=source.folder, start=AT)
    assert own.of("loss") != source.unbroken.of("loss", AT)
    assert resumed(setup, tmp_path / "back", conversion).of("loss") == pytest.approx(own.of("loss"), abs=1e-5)
