"""What real optimizers save in torch's state dict, and what they make of the state that lrshim writes."""

import json
import os
import shutil
from types import SimpleNamespace

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict

from support.commands import as_json, finding_codes, refusal
from support.optimizer_files import adam_of, edit

pytestmark = pytest.mark.xdist_group("saved optimizers")
STEPS = 4
SETTINGS = {"lr": 0.05, "betas": (0.8, 0.95), "eps": 1e-6, "weight_decay": 0.1}


class Job:
    """A script's own loop. Every parameter has a shape of its own, so no order has to be given."""

    def __init__(self, make=torch.optim.AdamW, steps=STEPS, widths=(2, 3, 4, 5, 6, 7), **settings):
        torch.manual_seed(0)
        self.model = torch.nn.Sequential(*map(torch.nn.Linear, widths, widths[1:]))
        self.optimizer = make(self.model.parameters(), **{**SETTINGS, **settings})
        self.scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, 20)
        self.train(steps)

    def train(self, steps, idle=()):
        for _ in range(steps):
            self.model.zero_grad()
            self.model(torch.ones(self.model[0].in_features)).square().sum().backward()
            for name in idle:
                self.model.get_parameter(name).grad = None
            self.optimizer.step()
            self.scheduler.step()
        return torch.nn.utils.parameters_to_vector(self.model.parameters())

    def save(self, folder, **others):
        folder.mkdir()
        for name, part in {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}.items():
            torch.save(part.state_dict(), folder / f"{name}.pt")
        for name, part in others.items():
            torch.save(part.state_dict(), folder / f"{name}.pt")
        return folder

    def load(self, folder):
        for name, part in {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}.items():
            part.load_state_dict(torch.load(folder / f"{name}.pt"))
        return self

    def weights(self, folder):
        folder.mkdir()
        torch.save(self.model.state_dict(), folder / "model.pt")
        return folder


def moving(source, into, out):
    words = ["convert", source, "--to", "torch", "--optimizer", "--from-optimizer", "adamw"]
    return [*words, "--into", into, "-o", out]


def moved(job, source, folder):
    as_json(*moving(source, job.weights(folder / "weights"), folder / "out"))
    return folder / "out"


def assert_goes_on(job, resumed):
    torch.testing.assert_close(resumed.train(3), job.train(3), rtol=0, atol=1e-6)


@torch.no_grad()
def adamw_kernel(chunk, overflow, lists, lr, beta1, beta2, eps, step, is_adamw, corrects, decay, *others):
    """In place of the CUDA kernel that the fused Adams of DeepSpeed and ColossalAI call."""
    for grad, weight, mean, square in zip(*lists, strict=True):
        mean.lerp_(grad, 1 - beta1)
        square.lerp_(grad.square(), 1 - beta2)
        spread = (square / (1 - beta2 ** float(step))).sqrt() + eps
        weight.mul_(1 - lr * decay).addcdiv_(mean, spread, value=-lr / (1 - beta1 ** float(step)))


def with_the_kernel_replaced(kind):
    """The real class, with a constructor that compiles nothing."""

    class OnTheCpu(kind):
        multi_tensor_adam, _dummy_overflow_buf, adam_w_mode, adamw_mode = staticmethod(adamw_kernel), None, 1, 1

        def __init__(self, parameters, **settings):
            torch.optim.Optimizer.__init__(self, parameters, {**settings, "bias_correction": True})

    return OnTheCpu


@pytest.fixture(params=["deepspeed", "colossalai"])
def fused_adam(request, monkeypatch):
    """DeepSpeed's counts in the last parameter of a group. ColossalAI's counts in the group, as Apex's does."""
    if request.param == "deepspeed":
        from deepspeed.ops.adam import fused_adam as module
    else:
        from colossalai.nn.optimizer import fused_adam as module
    monkeypatch.setattr(module, "multi_tensor_applier", lambda kernel, *arguments: kernel(0, *arguments))
    return with_the_kernel_replaced(module.FusedAdam)


def test_a_fused_adams_step_reaches_every_parameter(fused_adam, tmp_path):
    job = Job(fused_adam)
    source = job.save(tmp_path / "source")
    assert as_json("inspect", source)["optimizer"]["step"] == STEPS
    assert_goes_on(job, Job(steps=0).load(moved(job, source, tmp_path)))


def test_a_fused_adam_goes_on_from_new_files_and_is_a_source_again(fused_adam, tmp_path):
    job = Job()
    fused = Job(fused_adam, steps=0).load(moved(job, job.save(tmp_path / "source"), tmp_path))
    assert_goes_on(job, fused)
    # Its state now has stale counts too, from the file that it loaded.
    (later := tmp_path / "later").mkdir()
    assert_goes_on(job, Job(steps=0).load(moved(fused, fused.save(later / "source"), later)))


def test_a_fused_adam_as_the_target_keeps_the_form_of_its_state(fused_adam, tmp_path):
    job, own = Job(), Job(fused_adam, steps=1)
    own.model.load_state_dict(job.model.state_dict())
    as_json(*moving(job.save(tmp_path / "source"), own.save(tmp_path / "target"), tmp_path / "out"))
    before, after = (torch.load(tmp_path / name / "optimizer.pt")["state"][0] for name in ("target", "out"))
    assert {slot: type(value) for slot, value in after.items()} == {slot: type(v) for slot, v in before.items()}
    assert_goes_on(job, Job(fused_adam, steps=0).load(tmp_path / "out"))


def test_steps_that_rightly_differ_are_kept_or_refused(fused_adam, tmp_path):
    job, own = Job(steps=1), Job(fused_adam, steps=1)
    job.train(STEPS - 1, idle=["0.bias", "2.weight"])
    source = job.save(tmp_path / "source")
    own.model.load_state_dict(job.model.state_dict())
    assert "0.bias has had 1 of" in refusal(*moving(source, own.save(tmp_path / "target"), tmp_path / "no"))
    assert_goes_on(job, Job(steps=0).load(moved(job, source, tmp_path)))


def test_torchs_adam_ignores_the_step_that_new_files_have_in_the_group(tmp_path):
    first = Job()
    job = Job(steps=0).load(moved(first, first.save(tmp_path / "source"), tmp_path))
    job.train(2, idle=["1.bias"])
    steps = {parameter.name: parameter.step for parameter in adam_of(job.save(tmp_path / "later")).parameters}
    assert (steps["1.bias"], steps["1.weight"]) == (STEPS, STEPS + 2)


def test_a_fused_adam_that_miscounts_is_refused(tmp_path, monkeypatch):
    from deepspeed.ops.adam import fused_adam as module

    monkeypatch.setattr(module, "multi_tensor_applier", lambda kernel, *arguments: kernel(0, *arguments))
    job = Job(with_the_kernel_replaced(module.FusedAdam))
    job.train(1, idle=["4.bias"])
    source = job.save(tmp_path / "source")
    assert "miscounted" in refusal(*moving(source, job.weights(tmp_path / "weights"), tmp_path / "out"))


def test_moments_whose_step_never_advanced_are_refused(tmp_path):
    job = Job()
    for entry in job.optimizer.state.values():
        entry["step"].zero_()
    source = job.save(tmp_path / "source")
    assert "moments at step 0" in refusal(*moving(source, job.weights(tmp_path / "weights"), tmp_path / "out"))


@pytest.mark.parametrize("is_in_place", [False, True])
def test_the_order_is_recorded_as_torch_records_it(is_in_place, tmp_path):
    job = Job(fused=True)
    source = job.save(tmp_path / "source")
    as_json(*moving(source, source if is_in_place else job.weights(tmp_path / "weights"), tmp_path / "out"))
    resumed = Job(steps=0).load(tmp_path / "out")
    named = torch.optim.AdamW(job.model.named_parameters())
    assert resumed.optimizer.state_dict()["param_groups"][0]["param_names"] == named.param_groups[0]["param_names"]
    assert_goes_on(job, resumed)


@pytest.mark.parametrize(
    ("change", "unread"),
    [
        (lambda state: state[1].update(kahan_comp=torch.ones(3)), ("state.1.kahan_comp",)),
        (lambda state: state[1].update(kahan_comp=None), ()),
        (lambda state: state.update({99: {"exp_avg": torch.ones(3)}}), ("state.99.exp_avg",)),
        (lambda state: state.update(ema=torch.ones(3)), ("state.ema",)),
    ],
)
def test_state_that_no_parameter_gets_is_named(change, unread, tmp_path):
    source = Job().save(tmp_path / "source")
    edit(source / "optimizer.pt", lambda saved: change(saved["state"]))
    assert adam_of(source).unread == unread


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_same_in_a_distributed_checkpoint(tmp_path):
    job = Job()
    weights, optimizer = get_state_dict(job.model, job.optimizer)
    optimizer["state"]["0.bias"]["ema"] = torch.ones(3)
    optimizer["state"]["gone"] = {"exp_avg": torch.ones(3)}
    dcp.save(
        {"model": weights, "optimizer": optimizer, "scheduler": job.scheduler.state_dict()}, checkpoint_id=tmp_path
    )
    assert set(adam_of(tmp_path).unread) == {"optimizer.state.0.bias.ema", "optimizer.state.gone.exp_avg"}


def test_master_weights_in_the_state_are_the_masters(tmp_path):
    """As Transformer Engine's FusedAdam keeps them."""
    job = Job()
    for parameter, entry in job.optimizer.state.items():
        entry["master_param"] = parameter.data.clone()
    masters = {name: tensor.clone() for name, tensor in job.model.state_dict().items()}
    job.model.bfloat16()
    source = job.save(tmp_path / "source")
    arrived = torch.load(moved(job, source, tmp_path) / "model.pt")
    assert all(arrived[name].equal(master) for name, master in masters.items())
    edit(source / "optimizer.pt", lambda saved: saved["state"][1].update(master_param=torch.ones(3).short()))
    assert "store_param_remainders" in refusal(*moving(source, tmp_path / "weights", tmp_path / "no"))


@pytest.mark.parametrize(("name", "bits"), [("AdamW8bit", 8), ("PagedAdamW32bit", 32)])
def test_bitsandbytes_is_named_and_healthy(name, bits, tmp_path):
    import bitsandbytes

    job = Job(getattr(bitsandbytes.optim, name), widths=(2, 64, 64))
    source = job.save(tmp_path / "source")
    assert as_json("inspect", source)["optimizer"]["kind"] == f"bitsandbytes' {bits}-bit AdamW"
    assert finding_codes(source) == []


def test_an_unknown_optimizer_with_adams_settings_is_not_called_incomplete(tmp_path):
    job = Job()
    for entry in job.optimizer.state.values():
        entry["curvature"] = entry.pop("exp_avg_sq")
    source = job.save(tmp_path / "source")
    assert "curvature" in as_json("inspect", source)["optimizer"]["kind"]
    assert finding_codes(source) == []


@pytest.mark.parametrize("is_in_place", [False, True])
def test_all_of_a_grad_scaler_moves(is_in_place, tmp_path):
    job, scaler = Job(), torch.amp.GradScaler("cpu", 512.0, 4.0, 0.25, 7)
    scaler.load_state_dict({**scaler.state_dict(), "_growth_tracker": 5})
    source = job.save(tmp_path / "source", scaler=scaler)
    into = (
        job.save(tmp_path / "in", scaler=torch.amp.GradScaler("cpu")) if is_in_place else job.weights(tmp_path / "in")
    )
    as_json(*moving(source, into, tmp_path / "out"))
    assert torch.load(tmp_path / "out/scaler.pt") == scaler.state_dict()


class Writer:
    """In place of tensornvme's AsyncFileWriter, which has to be compiled."""

    def __init__(self, path, **others):
        self.file = os.open(path, os.O_WRONLY | os.O_CREAT)

    def write(self, data):
        os.write(self.file, data)

    def write_tensor(self, tensor, pinned=None):
        self.write(tensor.numpy().tobytes())

    def register_h2d(self, count):
        pass

    def synchronize(self):
        os.close(self.file)


@pytest.fixture
def booster_files(monkeypatch):
    from colossalai.checkpoint_io import GeneralCheckpointIO, utils
    from colossalai.interface import OptimizerWrapper
    from colossalai.utils import safetensors

    monkeypatch.setattr(safetensors, "AsyncFileWriter", Writer, raising=False)
    monkeypatch.setattr(utils, "_pin_tensor", lambda tensor, empty=True: tensor)
    monkeypatch.setattr(utils, "get_accelerator", lambda: SimpleNamespace(synchronize=lambda: None))

    def save(job, folder, name, **options):
        (job.save(folder) / "optimizer.pt").unlink()
        files = GeneralCheckpointIO()
        files.save_optimizer(OptimizerWrapper(job.optimizer), str(folder / name), size_per_shard=2e-4, **options)
        files._sync_io()
        return folder

    def load(job, folder, name):
        job.model.load_state_dict(torch.load(folder / "model.pt"))
        GeneralCheckpointIO().load_optimizer(job.optimizer, str(folder / name))
        job.scheduler.load_state_dict(torch.load(folder / "scheduler.pt"))
        return job

    return SimpleNamespace(save=save, load=load)


def with_integer_steps(job):
    """As HybridAdam keeps them. An asynchronous save pickles each into a tensor of bytes."""
    for entry in job.optimizer.state.values():
        entry["step"] = int(entry["step"])
    return job


@pytest.mark.parametrize("prepared", [lambda job: job, with_integer_steps])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("optimizer", {"shard": True, "use_async": True}),
        ("optimizer", {"shard": True, "prefix": "actor"}),
        ("optim_state.safetensors", {"use_async": True}),
    ],
)
def test_from_colossalais_other_forms(name, options, prepared, booster_files, tmp_path):
    source = booster_files.save(prepared(Job()), tmp_path / "source", name, **options)
    assert as_json("inspect", source)["optimizer"]["moments"] and finding_codes(source) == []
    assert_goes_on(Job(), booster_files.load(Job(steps=0), moved(Job(), source, tmp_path), "optimizer.pt"))


@pytest.mark.parametrize("prepared", [lambda job: job, with_integer_steps])
def test_into_colossalais_safetensors(prepared, booster_files, tmp_path):
    job, own = Job(), prepared(Job(steps=1))
    own.model.load_state_dict(job.model.state_dict())
    source = job.save(tmp_path / "source")
    whole = booster_files.save(own, tmp_path / "whole", "optimizer.safetensors", use_async=True)
    assert "weights alone" in refusal(*moving(source, whole, tmp_path / "out"))
    target = booster_files.save(own, tmp_path / "target", "optimizer", shard=True, use_async=True)
    as_json(*moving(source, target, tmp_path / "out"))
    resumed = booster_files.load(Job(steps=0), tmp_path / "out", "optimizer")
    for entry, before in zip(resumed.optimizer.state.values(), own.optimizer.state.values(), strict=True):
        assert type(entry["step"]) is type(before["step"])
        entry["step"] = torch.tensor(float(entry["step"]))
    assert_goes_on(job, resumed)

    index = json.loads((target / "optimizer/optimizer.safetensors.index.json").read_text())
    shutil.move(target / "optimizer" / index["weight_map"]["9"], tmp_path / "lost")
    assert finding_codes(target) == ["optimizer-incomplete"]
