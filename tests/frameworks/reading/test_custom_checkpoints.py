"""What a script saves by itself, under its own names: found, paired with its optimizer, and rewritten in place."""

import re
import shlex
from dataclasses import FrozenInstanceError
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict

import lrshim
from lrshim.conversion.request import TargetRequest
from lrshim.conversion.template import open_template
from support.checkpoints import source_rates, updates
from support.commands import as_json, refusal, sets
from support.megatron import saved
from support.plans import plan_of
from support.runs import Run, stock
from support.schedules import DATA, HF_LINEAR, assert_same_rates, lengths, rates_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch")

LINEAR = ["--scheduler", HF_LINEAR, *sets(lengths(2, 30))]
BMTRAIN = {"start_lr": 1e-3, "warmup_iter": 3, "end_iter": 30}


def linear(base=1e-3, done=5):
    return Run(HF_LINEAR, lengths(2, 30), stock, (base, base)).after(done)


def convert(into, output):
    return as_json("convert", saved().folder, "--to", "transformers", "--into", into, "-o", output)


def resumed(out, optimizer, scheduler):
    run = Run(out["scheduler"], out["settings"], stock, out["base_lrs"])
    run.optimizer.load_state_dict(optimizer)
    run.scheduler.load_state_dict(scheduler)
    return run.take(14)


@pytest.mark.parametrize("decoy", [{"num_iter": 5}, {"greedy": True}, {"last_epoch": 1}, BMTRAIN | {"num_iter": 5}])
def test_a_scripts_own_keys_do_not_make_the_file_a_state(decoy, tmp_path):
    run, net = linear(), torch.nn.Linear(2, 2).state_dict()
    held = {"net": net, "optim": run.optimizer.state_dict(), "sched": run.scheduler.state_dict(), **decoy}
    torch.save(held, tmp_path / "run.pt")
    assert_same_rates([as_json("inspect", tmp_path / "run.pt", *LINEAR)["next_lr"]], run.take(1))
    out = convert(tmp_path / "run.pt", tmp_path / "out.pt")
    written = torch.load(tmp_path / "out.pt")
    assert list(written) == list(held) and {key: written[key] for key in decoy} == decoy
    torch.testing.assert_close(written["net"], net, rtol=0, atol=0)
    assert_same_rates(resumed(out, written["optim"], written["sched"]), source_rates())


def test_a_state_spread_among_the_weights_is_rewritten_among_them(tmp_path):
    state, net = Run("bmtrain.Linear", BMTRAIN, stock).after(5).scheduler.state_dict(), torch.nn.Linear(2, 2)
    torch.save({"net": net.state_dict(), **state}, tmp_path / "run.pt")
    source = linear(done=12)
    (tmp_path / "source.json").write_text(lrshim.read(source.scheduler).to_json())
    command = ["convert", tmp_path / "source.json", "--to", "bmtrain", "--into", tmp_path / "run.pt"]
    out, written = as_json(*command, "-o", tmp_path / "out.pt"), torch.load(tmp_path / "out.pt")
    torch.testing.assert_close(written["net"], net.state_dict(), rtol=0, atol=0)
    run = Run(out["scheduler"], out["settings"], stock)
    run.scheduler.load_state_dict(written)
    assert_same_rates(run.take(18), source.take(18))


@pytest.mark.parametrize("names", [("scheduler_{}", "optimizer_{}"), ("{}_sched", "opt{}")])
@pytest.mark.parametrize("other_base", [1e-3, 4e-4])
def test_only_the_chosen_schedulers_optimizer_changes(names, other_base, tmp_path):
    scheduler, optimizer = (name.format for name in names)
    runs = {"d": linear(other_base), "g": linear()}
    held = {optimizer(key): run.optimizer.state_dict() for key, run in runs.items()}
    held |= {scheduler(key): run.scheduler.state_dict() for key, run in runs.items()}
    torch.save(held, tmp_path / "gan.pt")
    out = convert(f"{tmp_path}/gan.pt#{scheduler('g')}", tmp_path / "out.pt")
    written = torch.load(tmp_path / "out.pt")
    assert (written[optimizer("d")], written[scheduler("d")]) == (held[optimizer("d")], held[scheduler("d")])
    assert_same_rates(resumed(out, written[optimizer("g")], written[scheduler("g")]), source_rates())


@pytest.mark.parametrize("other_base", [1e-3, 4e-4])
def test_where_names_do_not_pair_them_only_rates_may(other_base, tmp_path):
    first, second = linear(other_base), linear()
    held = {"adam": first.optimizer.state_dict(), "sgd": second.optimizer.state_dict()}
    torch.save(held | {"sched": second.scheduler.state_dict()}, tmp_path / "run.pt")
    if other_base == 1e-3:
        command = ["convert", saved().folder, "--to", "transformers", "--into", tmp_path / "run.pt"]
        assert "which of adam, sgd" in refusal(*command, "-o", tmp_path / "out.pt")
    else:
        out, written = convert(tmp_path / "run.pt", tmp_path / "out.pt"), torch.load(tmp_path / "out.pt")
        assert written["adam"] == held["adam"]
        assert_same_rates(resumed(out, written["sgd"], written["sched"]), source_rates())


def test_a_state_nested_deep_in_a_file(tmp_path):
    run = linear()
    parts = {"optimizers": [run.optimizer.state_dict()], "schedulers": [{"inner": run.scheduler.state_dict()}]}
    torch.save({"job": {"loop": {"fit": {"parts": parts}}}}, tmp_path / "run.pt")
    assert_same_rates([as_json("inspect", tmp_path / "run.pt", *LINEAR)["next_lr"]], run.take(1))
    out = convert(tmp_path / "run.pt", tmp_path / "out.pt")
    parts = torch.load(tmp_path / "out.pt")["job"]["loop"]["fit"]["parts"]
    assert_same_rates(resumed(out, parts["optimizers"][0], parts["schedulers"][0]["inner"]), source_rates())


def save_in(folder, **parts):
    for name, held in parts.items():
        (folder / name).mkdir(parents=True)
        torch.save(held, folder / name / "state.pt")


def test_parts_in_subfolders(tmp_path):
    run = linear()
    save_in(tmp_path / "run", lr_scheduler=run.scheduler.state_dict(), optimizer=run.optimizer.state_dict())
    assert_same_rates([as_json("inspect", tmp_path / "run", *LINEAR)["next_lr"]], run.take(1))
    out = convert(tmp_path / "run", tmp_path / "out")
    parts = (torch.load(tmp_path / "out" / name / "state.pt") for name in ("optimizer", "lr_scheduler"))
    assert_same_rates(resumed(out, *parts), source_rates())


def test_each_place_that_a_refusal_offers_works(tmp_path):
    runs = {"actor": linear(), "critic": linear(4e-4)}
    save_in(tmp_path, **{name: {"lr_scheduler": run.scheduler.state_dict()} for name, run in runs.items()})
    places = re.findall(r"\S+#\w+", refusal("inspect", tmp_path, *LINEAR))
    assert_same_rates(
        [as_json("inspect", *shlex.split(place), *LINEAR)["next_lr"] for place in places],
        [run.values() for run in runs.values()],
    )


class Distributed:
    """A model, Adam and a scheduler, saved as torch's own recipe does."""

    def __init__(self, name, settings, lr, flatten):
        self.model, self.options = torch.nn.Linear(2, 1), StateDictOptions(flatten_optimizer_state_dict=flatten)
        self.optimizer = torch.optim.AdamW([{"params": [p]} for p in self.model.parameters()], lr=lr)
        self.scheduler = stock(name)(self.optimizer, **settings)

    def take(self, count):
        return updates(self.model, self.optimizer, lambda: (self.optimizer.step(), self.scheduler.step()), count)

    def state_dict(self):
        optimizer = get_optimizer_state_dict(self.model, self.optimizer, options=self.options)
        return {"model": self.model.state_dict(), "optimizer": optimizer, "scheduler": self.scheduler.state_dict()}

    def load_state_dict(self, state):
        set_optimizer_state_dict(self.model, self.optimizer, state["optimizer"], options=self.options)
        self.scheduler.load_state_dict(state["scheduler"])


@pytest.mark.parametrize(("flatten", "layout"), [(False, None), (True, None), (False, "2_3")])
def test_a_distributed_checkpoint_of_a_plain_script(flatten, layout, tmp_path):
    run = Distributed(HF_LINEAR, lengths(2, 30), 1e-3, flatten)
    run.take(5)
    # torch keeps the way that 2.3 laid out lists, in order to load such checkpoints.
    with mock.patch("torch.distributed.checkpoint._version._derived_version", layout):
        dcp.save({"app": run}, checkpoint_id=tmp_path / "run", no_dist=True)
    items = dcp.FileSystemReader(tmp_path / "run").read_metadata().state_dict_metadata
    assert ("app.optimizer.param_groups" in items) == bool(layout)
    state = lrshim.read(tmp_path / "run", scheduler=HF_LINEAR, settings=lengths(2, 30))
    assert_same_rates(rates_of(state, 20), run.take(20))

    out = convert(tmp_path / "run", tmp_path / "out")
    assert not [note for note in out["notes"] if "Megatron" in note]
    again = Distributed(out["scheduler"], out["settings"], out["base_lrs"][0], flatten)
    with mock.patch("torch.distributed.checkpoint._version._derived_version", None):
        dcp.load({"app": again}, checkpoint_id=tmp_path / "out", no_dist=True)
    assert_same_rates(again.take(14), source_rates())


@pytest.mark.parametrize("target", ["megatron", "transformers"])
def test_a_rewrite_is_a_function_of_the_snapshot_alone(target):
    into = {"megatron": saved().folder, "transformers": DATA / "stored/carried-1.pt"}[target]
    request = TargetRequest(into, target, optimizer=False)
    assert plan_of(saved().folder, request).edits == plan_of(saved().folder, request).edits != ()
    with pytest.raises(FrozenInstanceError):
        open_template(into).root = None


def test_a_lone_optimizer_of_another_name_and_other_rates_is_not_rewritten(tmp_path):
    held = {"optimizer_d": linear(4e-4).optimizer.state_dict(), "scheduler_g": linear().scheduler.state_dict()}
    torch.save(held, tmp_path / "gan.pt")
    command = ["convert", saved().folder, "--to", "transformers", "--into", tmp_path / "gan.pt"]
    assert "Neither names nor learning rates" in refusal(*command, "-o", tmp_path / "out.pt")


def test_a_second_scheduler_under_any_name_can_be_chosen(tmp_path):
    usual, other = linear(), linear(4e-4)
    torch.save({"sched": usual.scheduler.state_dict(), "lrs_d": other.scheduler.state_dict()}, tmp_path / "gan.pt")
    shown = as_json("inspect", tmp_path / "gan.pt", *LINEAR)
    assert "#lrs_d" in " ".join(shown["notes"])
    chosen = as_json("inspect", f"{tmp_path}/gan.pt#lrs_d", *LINEAR)
    assert_same_rates([shown["next_lr"], chosen["next_lr"]], [usual.values(), other.values()])


def test_one_of_two_pairs_of_files(tmp_path):
    folder = tmp_path / "run"
    folder.mkdir()
    for name, run in {"d": linear(4e-4), "g": linear()}.items():
        torch.save(run.optimizer.state_dict(), folder / f"optimizer_{name}.pt")
        torch.save(run.scheduler.state_dict(), folder / f"scheduler_{name}.pt")
    assert f"{folder}#scheduler_g" in refusal("inspect", folder)
    out = convert(f"{folder}#scheduler_g", tmp_path / "out")
    parts = (torch.load(tmp_path / f"out/{name}_g.pt") for name in ("optimizer", "scheduler"))
    assert_same_rates(resumed(out, *parts), source_rates())
    for name in ("optimizer_d.pt", "scheduler_d.pt"):
        assert (tmp_path / "out" / name).read_bytes() == (folder / name).read_bytes()


def test_which_file_of_a_runs_folder_is_taken(tmp_path):
    def save(name, done):
        torch.save({"scheduler": linear(done=done).scheduler.state_dict()}, tmp_path / name)

    save("checkpoint.pth.tar", 3)
    assert as_json("inspect", tmp_path, *LINEAR)["step"] == 3
    for epoch in (9, 10):
        save(f"epoch={epoch}-step={epoch}.ckpt", epoch)
    assert as_json("inspect", tmp_path, *LINEAR)["step"] == 10
    save("last.ckpt", 20)
    assert as_json("inspect", tmp_path, *LINEAR)["step"] == 20
