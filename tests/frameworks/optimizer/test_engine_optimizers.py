"""What bmtrain, DeepSpeed and Megatron save of their optimizers: loss scales, settings, and older forms."""

import shutil
import tarfile

import pytest
import torch
import torch.distributed.checkpoint as dcp

from support import loops, megatron_moves, moves
from support.commands import as_json, finding_codes, refusal
from support.moves import AT
from support.optimizer_files import adam_of, edit
from support.schedules import DATA

pytestmark = pytest.mark.xdist_group("moves")
COSINE = ("bmtrain.Cosine", {"start_lr": 0.02, "warmup_iter": 2, "end_iter": 10})
MIXED = {"dtype": "float16", "bias_dtype": "float32", "optimizer": "AdamOptimizer", "loss_scale": 65536}


def bmtrain_run(**options):
    return loops.once(lambda to: loops.bmtrain(*COSINE, 9, save=to, save_at=5, **options), "small bmtrain", options)


def to_bmtrain(source, into, out):
    return ["convert", source, "--scheduler", COSINE[0], "--to", "bmtrain", "--optimizer", "--into", into, "-o", out]


def weights_alone(source, folder):
    folder.mkdir()
    shutil.copy(source / "model.pt", folder)
    return folder


def test_only_fp16_parameters_have_scaled_moments_in_bmtrain(tmp_path):
    options = {**MIXED, "ranks": 2, "exempts_biases": True}
    source, unbroken = bmtrain_run(**options)
    as_json(*to_bmtrain(source, source, tmp_path / "once"))
    as_json(*to_bmtrain(tmp_path / "once", source, tmp_path / "twice"))
    for name in ("once", "twice"):
        assert loops.bmtrain(*COSINE, 9, load=tmp_path / name, **options).of("loss") == unbroken.of("loss")[-4:]


def test_bmtrains_two_kinds_of_decay_in_one_run_are_refused(tmp_path):
    (mixed, _), (half, _) = bmtrain_run(**MIXED), bmtrain_run(dtype="float16", loss_scale=None)
    assert "one kind" in refusal(*to_bmtrain(mixed, weights_alone(mixed, tmp_path / "a"), tmp_path / "out"))
    into = weights_alone(half, tmp_path / "b")
    edit(into / "model.pt", lambda weights: weights.update({"1.bias": weights["1.bias"].float()}))
    assert "1.bias is in float32" in refusal(*to_bmtrain(half, into, tmp_path / "out"))


@pytest.mark.parametrize("is_in_place", [False, True])
def test_a_source_without_a_loss_scale_leaves_bmtrains_on(is_in_place, tmp_path):
    source, _ = bmtrain_run(dtype="float16", loss_scale=None)
    into = shutil.copytree(source, tmp_path / "in") if is_in_place else weights_alone(source, tmp_path / "in")
    if is_in_place:
        edit(into / "model.rank-0.opt", lambda manager: manager.update(loss_scale=256, loss_scale_enabled=True))
    as_json(*to_bmtrain(source, into, tmp_path / "out"))
    resumed = loops.bmtrain(*COSINE, 6, load=tmp_path / "out", dtype="float16")
    assert resumed[0]["loss_scale"] == (256 if is_in_place else 65536)


def test_bmtrains_precision_is_that_of_its_weights():
    adam = adam_of(bmtrain_run(dtype="bfloat16", loss_scale=64)[0])
    assert (adam.precision, adam.loss_scale.scale) == ("bf16", 64)


def to_engine(source, out, *flags):
    return source.convert("deepspeed", source.weights, out, *flags)


@pytest.mark.parametrize(
    ("fp16", "scaler"),
    [
        ({"initial_scale_power": 7, "loss_scale_window": 50}, (128, 2, 0.5, 50, AT)),
        ({"loss_scale": 32}, (32, 1, 1, 2000, 0)),
    ],
)
def test_all_of_zeros_loss_scale_moves(fp16, scaler, tmp_path):
    source = moves.saved("engine", 1, stage=1, launch={"fp16": {"enabled": True, **fp16}})
    source.convert("transformers", source.weights, tmp_path / "trainer", "--optimizer")
    assert tuple(torch.load(tmp_path / "trainer/scaler.pt").values()) == scaler
    out = to_engine(source, tmp_path / "out")
    source.assert_goes_on(moves.resumed("engine", tmp_path / "out", out, stage=2, save=tmp_path / "later", save_at=AT))
    assert adam_of(tmp_path / "later").loss_scale == adam_of(source.folder).loss_scale


@pytest.mark.parametrize(("release", "clipping", "is_decoupled"), [("0.18.9", 0, None), ("0.20.3", 1, True)])
def test_the_engines_defaults_are_those_of_its_release(release, clipping, is_decoupled, tmp_path):
    copy = shutil.copytree(moves.saved("engine", 1, stage=0).folder, tmp_path / "copy")

    def with_defaults(state):
        del state["ds_config"]["gradient_clipping"]
        state["ds_config"]["optimizer"]["type"], state["ds_version"] = "Adam", release
        for group in state["optimizer"]["param_groups"]:
            del group["decoupled_weight_decay"]  # as in FusedAdam's groups

    edit(next(copy.glob("*/*model_states.pt")), with_defaults)
    adam = adam_of(copy)
    assert (adam.clipping, adam.is_decoupled, adam.precision) == (clipping, is_decoupled, "fp32")


def test_a_universal_checkpoint_is_accounted_for(tmp_path):
    to_engine(moves.saved("engine", 1, stage=0), tmp_path / "out", "--model-order")
    zero = tmp_path / f"out/global_step{AT}/zero"
    assert all("param_names" not in group for group in torch.load(zero / "optimizer_state.pt")["param_groups"])
    assert (adam_of(tmp_path / "out").unread, adam_of(tmp_path / "out").clipping) == ((), 0)
    shutil.copy(zero / "lm_head.weight/fp32.pt", zero / "lm_head.weight/ema.pt")
    (zero / "other").mkdir()
    shutil.copy(zero / "lm_head.weight/fp32.pt", zero / "other")
    assert adam_of(tmp_path / "out").unread == ("zero/lm_head.weight/ema.pt", "zero/other/fp32.pt")


def test_stage_3_is_refused_for_groups_with_their_own_learning_rates(tmp_path):
    source = moves.saved("engine", 1, stage=3)
    copy = shutil.copytree(source.folder, tmp_path / "copy")

    def halve(state):
        state["optimizer_state_dict"]["optimizer_state_dict"]["param_groups"][1]["lr"] /= 2

    edit(next(copy.glob("*/*optim_states.pt")), halve)
    move = ["convert", copy, "--lr", "0.02,0.01", "--to", "deepspeed", "--optimizer", "-o", tmp_path / "out", "--into"]
    assert "stage 1 or 2" in refusal(*move, source.folder)
    assert len(set(as_json(*move, source.weights)["base_lrs"])) == 2


def tensors_in(folder):
    """By torch's own loader."""
    index = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    held = {k: torch.empty(v.size, dtype=v.properties.dtype) for k, v in index.items() if hasattr(v, "size")}
    dcp.load(held, checkpoint_id=folder)
    return held


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(
    "name", ["0.10.0-fully_sharded_model_space", "0.13.1-fully_sharded_model_space", "0.10.0-dp_zero_gather_scatter"]
)
def test_every_parameter_of_an_older_megatron_moves(name, tmp_path):
    """tests/tools/record_old_megatron.py saved these with the real releases, at TP=2 and DP=2."""
    with tarfile.open(DATA / f"old-megatron/{name}.tar.xz") as archive:
        archive.extractall(source := tmp_path / "source", filter="data")
    assert finding_codes(source, "--batch-size", 12) == []
    assert (adam_of(source).step, adam_of(source).unread) == (3, ())
    into = ["--into", source, "-o", tmp_path / "out", "--batch-size", 12]
    as_json("convert", source, "--to", "megatron", "--optimizer", *into)
    held = tensors_in(tmp_path / "out/iter_0000003")
    weights = {name: tensor for name, tensor in held.items() if not name.startswith("optimizer.")}
    assert len(weights) == 12
    for name, weight in weights.items():
        first, second, master = (held[f"optimizer.state.{slot}.{name}"] for slot in ("exp_avg", "exp_avg_sq", "param"))
        assert master.bfloat16().equal(weight) and not master.equal(weight.float())
        assert first.equal(2 * master) and second.equal(master.square())
    # The earlier items are still in the copy's index, and are not state that was left unread.
    assert adam_of(tmp_path / "out").unread == ()


def test_a_bf16_run_goes_on_in_bf16_from_megatrons_float32_weights(tmp_path):
    source = megatron_moves.saved("llama", "--bf16")
    source.convert("transformers", source.weights, tmp_path / "masters", "--optimizer")
    into = megatron_moves.converted("llama", tmp_path / "masters", tmp_path / "in")
    out = source.convert("megatron", into, tmp_path / "out", "--optimizer")
    assert source.gap(megatron_moves.in_megatron("llama", tmp_path / "out", out)) < 1e-5


def test_a_megatron_checkpoint_without_moments():
    held = as_json("inspect", DATA / "megatron-0.21-torch-dist")["optimizer"]
    assert (held["moments"], held["masters"]) == (False, False)


@pytest.mark.parametrize(
    ("flags", "launch", "lists_members"),
    [
        (f"{megatron_moves.FLAT} --initial-loss-scale 64 --loss-scale-window 40", {"--loss-scale-window": 40}, True),
        ("--loss-scale 64", {"--loss-scale": 64}, False),
    ],
)
def test_all_of_megatrons_loss_scale_moves(flags, launch, lists_members, tmp_path):
    source = megatron_moves.saved("llama", f"--fp16 {flags}")
    adam = adam_of(source.folder)
    assert (adam.precision, adam.loss_scale.scale, adam.lists_members) == ("fp16", 64, lists_members)
    assert adam.loss_scale.steps_since_overflow == AT * adam.loss_scale.is_dynamic
    out = source.convert("megatron", source.folder, tmp_path / "out", "--optimizer")
    assert launch.items() <= out["launch"].items()
    saving = f"--save {tmp_path}/later --save-interval {AT + 1}"
    resumed = megatron_moves.in_megatron("llama", tmp_path / "out", out, saving, save_at=AT + 1)
    assert source.gap(resumed) < 1e-3
    later = adam.loss_scale._replace(steps_since_overflow=(AT + 1) * adam.loss_scale.is_dynamic)
    assert adam_of(tmp_path / "later").loss_scale == later
