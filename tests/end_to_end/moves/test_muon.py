"""Muon, with AdamW beside it, among torch's, DeepSpeed's and Megatron's real loops."""

import pytest

from support import megatron_moves, moves
from support.commands import as_json, finding_codes, lrshim_cli, refusal
from support.moves import resumed

pytestmark = pytest.mark.xdist_group("moves")
TORCH = "muon_beside_adamw"
#: Each Muon orthogonalizes in bfloat16, with its own order of operations.
TOLERANCE = 5e-3
#: The release whose Muon the published emerging-optimizers runs.
RELEASE = "0.20.1"
AS_TORCHS = "--optimizer muon --muon-momentum 0.8 --muon-coefficient-type simple --muon-no-split-qkv"
OF_THE_ENGINE = {
    "lr": 2e-2,
    "momentum": 0.8,
    "betas": [0.8, 0.95],
    "eps": 1e-6,
    "ns_method": "standard",
    "torch_adam": True,
}
GPT2 = "as megatron's gpt2"


def words(source, to, out, *flags):
    is_megatrons = any(source.folder.glob("iter_*"))
    facts = [] if is_megatrons else ["--model", source.weights, "--model-order", "--batch-size", 12, *source.facts]
    return ["convert", source.folder, "--to", to, "-o", out, *facts, *flags]


def by_the_engine(stage, ranks, **launch):
    launch["zero_optimization"] = {"stage": stage, "reduce_scatter": False}
    return moves.saved(
        "engine", ranks, stage=stage, launch={"optimizer": {"type": "Muon", "params": OF_THE_ENGINE}, **launch}
    )


def assert_only_the_state_keeps_the_run(source, resume):
    assert source.gap(resume(False)) < TOLERANCE and source.gap(resume(True)) > 10 * TOLERANCE


@pytest.mark.parametrize("ranks", [1, 2])
def test_from_torch_to_deepspeed(ranks, tmp_path):
    source = moves.saved(TORCH, options={"momentum": 0.8})
    assert as_json("inspect", source.folder, *source.facts)["optimizer"]["kind"] == "Muon"
    out = as_json(*words(source, "deepspeed", tmp_path / "out"))
    assert_only_the_state_keeps_the_run(
        source, lambda forget: resumed("engine", tmp_path / "out", out, ranks, stage=0, forget=forget)
    )
    assert finding_codes(tmp_path / "out") == []


@pytest.mark.parametrize(("stage", "ranks"), [(0, 1), (1, 3), (2, 2), (3, 2)])
def test_from_deepspeed_to_torch(stage, ranks, tmp_path):
    source = by_the_engine(stage, ranks)
    assert finding_codes(source.folder) == []
    out = as_json(*words(source, "torch", tmp_path / "out"))
    assert_only_the_state_keeps_the_run(source, lambda forget: resumed(TORCH, tmp_path / "out", out, forget=forget))
    lrshim_cli("diff", source.folder, tmp_path / "out", "--tensors", "--model-order")


@pytest.mark.parametrize("flags", ["--muon-extra-scale-factor 0.2 --muon-nesterov", "--muon-extra-scale-factor 0.1"])
def test_from_megatron_to_torch(flags, tmp_path):
    source = megatron_moves.saved("gpt2", f"{AS_TORCHS} {flags}", release=RELEASE)
    out = as_json(*words(source, "torch", tmp_path / "out"))
    assert_only_the_state_keeps_the_run(
        source, lambda forget: resumed(TORCH, tmp_path / "out", out, model=GPT2, forget=forget)
    )


@pytest.mark.parametrize("options", [{}, {"lr": 6e-2, "weight_decay": 0.1 / 3}])
def test_from_torch_to_megatron(options, tmp_path):
    source = moves.saved(TORCH, model=GPT2, options={"momentum": 0.8, "adjust_lr_fn": "match_rms_adamw", **options})

    def resume(forget):
        folder = tmp_path / str(forget)
        out = as_json(*words(source, "megatron", folder, "--to-version", RELEASE, *["--no-optimizer"] * forget))
        return megatron_moves.in_megatron("gpt2", folder, out, "--clip-grad 0", release=RELEASE)

    if options:  # the two learning rates become one only with the state, which says whose each is
        assert source.gap(resume(False)) < TOLERANCE
    else:
        assert_only_the_state_keeps_the_run(source, resume)


@pytest.mark.parametrize("flags", ["--bf16", f"--bf16 {megatron_moves.FLAT}"])
def test_megatrons_master_weights_and_its_own_rule_come_back(flags, tmp_path):
    source = megatron_moves.saved("gpt2", f"{AS_TORCHS} --muon-extra-scale-factor 0.2 {flags}", release=RELEASE)
    lrshim_cli(*words(source, "torch", tmp_path / "script"))
    out = as_json("convert", tmp_path / "script", "--to", "megatron", "--to-version", RELEASE, "-o", tmp_path / "back")
    lrshim_cli("diff", source.folder, tmp_path / "back", "--tensors")
    assert source.gap(megatron_moves.in_megatron("gpt2", tmp_path / "back", out, release=RELEASE)) < 1e-5


@pytest.mark.parametrize(
    ("make", "to", "codes"),
    [
        (
            lambda: megatron_moves.saved("gpt2", "--optimizer muon", release=RELEASE),
            "torch",
            ["coefficients", "matrices"],
        ),
        (lambda: moves.saved(TORCH, model="as megatron's llama"), "megatron", ["matrices"]),
        (lambda: moves.saved(TORCH, model=GPT2), "megatron", ["scale"]),
        (
            lambda: moves.saved(TORCH, model=GPT2, decay=0.0, options={"adjust_lr_fn": "match_rms_adamw"}),
            "megatron",
            ["weight-decay"],
        ),
        (lambda: moves.saved(TORCH, model=GPT2), "deepspeed", ["parameters"]),
        (lambda: moves.saved(TORCH, options={"nesterov": False, "ns_steps": 3}), "deepspeed", ["nesterov", "steps"]),
        (lambda: by_the_engine(2, 2, gradient_clipping=1.0), "torch", ["clipping"]),
    ],
)
def test_a_difference_is_refused_by_its_code_until_it_is_accepted(make, to, codes, tmp_path):
    command = words(make(), to, tmp_path / "out")
    message = refusal(*command)
    assert message.count("--ignore muon-") == len(codes) and all(f"--ignore muon-{code}" in message for code in codes)
    out = as_json(*command, *(word for code in codes for word in ("--ignore", f"muon-{code}")))
    assert out["optimizer_state"] == "moved" and finding_codes(tmp_path / "out") == []


def test_a_new_plan_goes_to_both_of_torchs_schedulers(tmp_path):
    source = moves.saved(TORCH, options={"lr": 4e-2})
    lrshim_cli(*words(source, "torch", tmp_path / "moved"))
    out = as_json("replan", tmp_path / "moved", "--end", 10, "--decay", "linear", "--floor", 0, "-o", tmp_path / "out")
    rates = resumed(TORCH, tmp_path / "out", out, until=10).rates()
    first = source.unbroken.rates(moves.AT)[0]
    assert rates == [pytest.approx([rate * (4 - step) / 4 for rate in first], rel=1e-12) for step in range(4)]


def test_trainer_has_no_muon(tmp_path):
    assert "--to torch" in refusal(*words(moves.saved(TORCH), "transformers", tmp_path / "out"))
