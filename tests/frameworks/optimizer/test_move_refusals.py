"""What stops a move of Adam's state, and what `inspect` and `check` say of that state."""

import json
import pickle
import shutil
import subprocess
import sys
from collections import namedtuple

import pytest
import torch
from safetensors.torch import load_file, save_file

import lrshim
from lrshim.frameworks.transformers import model as described_model
from support.commands import as_json, finding_codes, fingerprint, lrshim_cli, refusal
from support.moves import AT, saved

pytestmark = pytest.mark.xdist_group("moves")
TAG = f"global_step{AT}"


def refused(source, into, folder, *flags, to="transformers"):
    said = refusal("convert", source, "--to", to, "--optimizer", "--into", into, "-o", folder / "out", *flags)
    assert [path for path in folder.iterdir() if "out" in path.name] == []
    return said


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def own_file(folder, optimizer=torch.optim.AdamW, frozen=(), layers=3, grouped=False, **settings):
    """A script's own checkpoint of layers that all have one shape."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(layers)))
    named = {name: p for name, p in model.named_parameters() if not name.startswith(tuple(frozen))}
    groups = [[named[name] for name in sorted(named) if kind in name] for kind in ("weight", "bias")]
    built = optimizer([{"params": group} for group in groups] if grouped else named.values(), **{"lr": 0.1, **settings})
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(built, 10)
    for _ in range(3):
        model(torch.ones(4)).sum().backward()
        built.step()
        scheduler.step()
    (folder / "weights").mkdir()
    torch.save(model.state_dict(), folder / "weights/model.pt")
    state = {"model": model.state_dict(), "optimizer": built.state_dict(), "scheduler": scheduler.state_dict()}
    torch.save(state, folder / "last.pt")
    return folder / "last.pt", folder / "weights", named, built


@pytest.mark.parametrize(
    ("optimizer", "settings", "name"),
    [
        (torch.optim.NAdam, {}, "NAdam"),
        (torch.optim.RAdam, {}, "RAdam"),
        (torch.optim.Adamax, {}, "Adamax"),
        (torch.optim.RMSprop, {}, "RMSprop"),
        (torch.optim.Adafactor, {}, "torch's Adafactor"),
    ],
)
def test_another_optimizer_is_refused_by_name(optimizer, settings, name, tmp_path):
    file, weights, *_ = own_file(tmp_path, optimizer, **settings)
    assert f"optimizer is {name}" in refused(file, weights, tmp_path, to="deepspeed")
    assert name in as_json("inspect", file)["optimizer"]["kind"]
    assert finding_codes(file) == []


@pytest.mark.parametrize("layout", [{"frozen": ["1."]}, {"layers": 12, "grouped": True}])
@pytest.mark.parametrize("spell", ["\n".join, json.dumps, lambda names: "# trained\r\n\r\n" + ",\r\n".join(names)])
def test_an_owner_is_never_guessed(layout, spell, tmp_path):
    file, weights, named, built = own_file(tmp_path, **layout)
    assert "--names" in refused(file, weights, tmp_path, to="deepspeed")
    (tmp_path / "names.txt").write_text(
        spell(sorted(sorted(named), key=lambda name: "bias" in name) if "grouped" in layout else list(named)), "utf-16"
    )
    into = ["--into", weights, "-o", tmp_path / "out", "--names", tmp_path / "names.txt"]
    as_json("convert", file, "--to", "deepspeed", "--optimizer", *into)
    for name, parameter in named.items():
        held = torch.load(next(tmp_path.glob(f"out/*/zero/{name}/exp_avg.pt")))["param"]
        assert torch.equal(held, built.state[parameter]["exp_avg"])


def test_the_kind_of_decay_is_asked_for_where_nothing_shows_it(tmp_path):
    file, weights, *_ = own_file(tmp_path)
    state = torch.load(file)
    del state["optimizer"]["param_groups"][0]["decoupled_weight_decay"]  # as before torch 2.6
    torch.save(state, file)
    assert "--from-optimizer" in refused(file, weights, tmp_path, to="deepspeed")
    into = ["--into", weights, "-o", tmp_path / "out", "--from-optimizer", "adam", "--model-order"]
    out = as_json("convert", file, "--to", "deepspeed", "--optimizer", *into)
    assert out["launch"]["optimizer"]["params"]["adam_w_mode"] is False


def test_weights_of_another_update(tmp_path):
    source = saved("trainer", 2, model="llama")
    assert "is not the source's" in refused(source.folder, source.folder.with_name("checkpoint-12"), tmp_path)
    copy = shutil.copytree(source.folder, tmp_path / "weights")
    held = load_file(copy / "model.safetensors")
    held["model.layers.1.mlp.up_proj.weight"][-1, -1] += 1e-6
    save_file(held, copy / "model.safetensors")
    assert "model.layers.1.mlp.up_proj.weight" in refused(source.folder, copy, tmp_path, to="deepspeed")


def of_another_run(path):
    shutil.copy(next(saved("engine", 4, stage=2, model="tied").folder.rglob(path.name)), path)


@pytest.mark.parametrize("damage", [cut, of_another_run, lambda path: path.unlink()])
@pytest.mark.parametrize("stage", [1, 3])
def test_a_shard_that_is_missing_short_or_mismatched(damage, stage, tmp_path):
    source = saved("engine", 3, stage=stage)
    copy, name = shutil.copytree(source.folder, tmp_path / "copy"), "zero_pp_rank_1_mp_rank_00_optim_states.pt"
    damage(copy / TAG / name)
    assert name in refused(copy, source.weights, tmp_path)


@pytest.mark.parametrize(
    ("loop", "ranks", "options", "name"),
    [
        ("bmt", 3, {"decay": 0.0}, "model.rank-2.opt"),
        ("booster", 1, {}, "optimizer/pytorch_optim-00002.bin"),
        ("fsdp", 3, {"form": "SHARDED_STATE_DICT"}, "optimizer_0/__2_0.distcp"),
    ],
)
@pytest.mark.parametrize("damage", [cut, lambda path: path.unlink()])
def test_the_same_in_other_layouts(loop, ranks, options, name, damage, tmp_path):
    source = saved(loop, ranks, **options)
    copy = shutil.copytree(source.folder, tmp_path / "copy")
    damage(copy / name)
    with pytest.raises(AssertionError, match=name):
        type(source)(copy, source.weights, None).convert(
            "transformers", source.weights, tmp_path / "out", "--optimizer"
        )
    assert not (tmp_path / "out").exists()


def test_an_index_that_lacks_the_place_of_a_setting(tmp_path):
    source = saved("fsdp", 3, form="SHARDED_STATE_DICT")
    index = shutil.copytree(source.folder, tmp_path / "copy") / "optimizer_0/.metadata"
    metadata = pickle.loads(index.read_bytes())
    metadata.storage_data = {key: place for key, place in metadata.storage_data.items() if "foreach" not in key.fqn}
    index.write_bytes(pickle.dumps(metadata))
    with pytest.raises(AssertionError, match="does not say where an item is"):
        type(source)(tmp_path / "copy", source.weights, None).convert(
            "transformers", source.weights, tmp_path / "out", "--optimizer"
        )


def test_the_free_space_is_checked_first_and_the_inputs_stay(tmp_path, monkeypatch):
    source = saved("engine", 3, stage=1)
    before = fingerprint(source.folder), fingerprint(source.weights)
    source.convert("transformers", source.weights, tmp_path / "linked", "--optimizer", "--link")
    assert (fingerprint(source.folder), fingerprint(source.weights)) == before
    monkeypatch.setattr(shutil, "disk_usage", lambda path: namedtuple("Usage", "free")(1000))
    assert "MB free" in refused(source.folder, source.weights, tmp_path)


def test_a_move_needs_no_framework(tmp_path):
    source = saved("engine", 3, stage=3)
    program = (
        "import sys; sys.modules['torch'] = sys.modules['transformers'] = None; from lrshim.cli import main; main()"
    )
    words = ["convert", source.folder, "--to", "hf", "--optimizer", "--into", source.weights, "-o", tmp_path / "bare"]
    subprocess.run([sys.executable, "-c", program, *words], check=True, capture_output=True)
    source.convert("transformers", source.weights, tmp_path / "out", "--optimizer")
    assert (tmp_path / "bare/optimizer.pt").read_bytes() == (tmp_path / "out/optimizer.pt").read_bytes()


@pytest.mark.parametrize(
    ("to", "spelled"),
    [
        ("transformers", {"adam_beta1": 0.8, "adam_beta2": 0.95, "adam_epsilon": 1e-6, "weight_decay": 0.1}),
        ("megatron", {"--adam-beta1": 0.8, "--adam-beta2": 0.95, "--adam-eps": 1e-6, "--weight-decay": 0.1}),
        ("deepspeed", {"optimizer": {"params": {"betas": [0.8, 0.95], "eps": 1e-6, "weight_decay": 0.1}}}),
        ("bmtrain", {"betas": [0.8, 0.95], "eps": 1e-6, "weight_decay": 0.1}),
    ],
)
def test_every_conversion_has_the_optimizers_settings(to, spelled):
    folder = saved("trainer", 2, model="llama").folder
    out = lrshim.convert(folder, to)
    assert out.optimizer == spelled and out.launch.keys() & spelled.keys() <= {"--weight-decay"}
    assert "beta1 0.8, beta2 0.95, eps 1e-06, weight_decay 0.1" in lrshim_cli("convert", folder, "--to", to).stdout


def test_inspect_says_what_there_is():
    held = as_json("inspect", saved("trainer", 2, model="llama").folder)["optimizer"]
    assert (held["kind"], held["step"], held["moments"], held["masters"]) == ("AdamW", AT, True, False)
    held = as_json("inspect", saved("engine", 3, stage=3).folder)["optimizer"]
    assert (held["step"], held["moments"], held["masters"], "3 ranks" in held["layout"]) == (AT, True, True, True)


@pytest.mark.parametrize(
    ("damage", "code"),
    [
        (lambda state: state.clear(), "optimizer-missing"),
        (lambda state: state.pop(3), "optimizer-incomplete"),
        (lambda state: state[3].pop("exp_avg_sq"), "optimizer-incomplete"),
    ],
)
def test_check_reports_moments_that_are_not_there(damage, code, tmp_path):
    copy = shutil.copytree(saved("trainer", 2, model="llama").folder, tmp_path / "copy")
    state = torch.load(copy / "optimizer.pt")
    damage(state["state"])
    torch.save(state, copy / "optimizer.pt")
    assert finding_codes(copy) == [code]
    assert finding_codes(copy, "--ignore", code) == ([code] if len(state["state"].get(3, "abc")) == 2 else [])


def test_check_reports_a_state_that_the_launch_will_not_load(tmp_path):
    source, config = saved("engine", 3, stage=1), tmp_path / "ds.json"
    launch = source.convert("deepspeed", source.folder, tmp_path / "out", "--optimizer")["launch"]
    for folder, stage, is_universal, codes in [
        (tmp_path / "out", 2, True, []),
        (tmp_path / "out", 2, False, ["load-fails"]),
        (tmp_path / "out", 0, True, ["load-fails"]),
        (source.folder, 2, False, []),
        (source.folder, 3, False, ["load-fails"]),
        (source.folder, 1, True, ["load-fails"]),
    ]:
        sections = {"zero_optimization": {"stage": stage}, "checkpoint": {"load_universal": is_universal}}
        config.write_text(json.dumps({**launch, "train_batch_size": 12, **sections}))
        assert finding_codes(folder, "--config", config, "--to-processes", 3) == codes
    next(tmp_path.glob("out/*/zero/lm_head.weight/exp_avg_sq.pt")).unlink()
    assert finding_codes(tmp_path / "out") == ["optimizer-incomplete"]


def test_a_list_of_names_settles_any_order_of_groups(tmp_path):
    file, weights, named, built = own_file(tmp_path)
    state, order = torch.load(file), [4, 5, 2, 3, 0, 1]
    group = state["optimizer"]["param_groups"][0]
    state["optimizer"]["param_groups"] = [{**group, "params": order[at : at + 2]} for at in (0, 2, 4)]
    state["scheduler"].update({key: state["scheduler"][key] * 3 for key in ("base_lrs", "_last_lr")})
    torch.save(state, file)
    assert "--names" in refused(file, weights, tmp_path, to="deepspeed")
    (tmp_path / "names").write_text("\n".join(list(named)[index] for index in order))
    as_json(
        "convert",
        file,
        "--to",
        "deepspeed",
        "--optimizer",
        "--into",
        weights,
        "-o",
        tmp_path / "out",
        "--names",
        tmp_path / "names",
    )
    for name, parameter in named.items():
        held = torch.load(next(tmp_path.glob(f"out/*/zero/{name}/exp_avg.pt")))["param"]
        assert torch.equal(held, built.state[parameter]["exp_avg"])


def test_a_layout_that_its_loop_cannot_load(tmp_path):
    source = saved("trainer", 2, model="llama").folder
    assert "does not load that layout" in refused(source, source, tmp_path, "--layout", "fsdp", to="deepspeed")


def test_without_torch_the_order_comes_from_a_list(tmp_path, monkeypatch):
    source, names = saved("engine", 2, stage=2, model="as megatron's gpt2"), tmp_path / "names.txt"
    move = ["convert", source.folder, "--to", "hf", "--optimizer", "--into", source.weights]
    as_json(*move, "--layout", "deepspeed", "-o", tmp_path / "universal")
    as_json(*move, "-o", tmp_path / "built")
    order = [name for group in described_model.described(source.weights).groups for name in group]
    weights = shutil.copytree(source.weights, tmp_path / "weights")
    config = (weights / "config.json").read_text()
    (weights / "config.json").write_text(config.replace("GPT2LMHeadModel", "GPT2DoubleHeadsModel"))  # not declared
    (tmp_path / "universal/config.json").unlink()
    monkeypatch.setitem(sys.modules, "torch", None)

    assert "pip install torch transformers" in refused(tmp_path / "universal", weights, tmp_path)
    names.write_text("\n".join(sorted(order)))
    assert "alphabet" in refused(tmp_path / "universal", weights, tmp_path, "--names", names)
    names.write_text("\n".join(order))
    flags = ["--to", "hf", "--optimizer", "--into", weights, "--names", names, "-o", tmp_path / "listed"]
    as_json("convert", tmp_path / "universal", *flags)
    monkeypatch.undo()
    built, listed = (torch.load(tmp_path / name / "optimizer.pt")["state"] for name in ("built", "listed"))
    assert len(built) == len(order) and all(listed[index]["exp_avg"].equal(built[index]["exp_avg"]) for index in built)
