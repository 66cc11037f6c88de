"""A training script of one's own, on torch alone, and what an output holds for each of its parameters."""

import json
from dataclasses import dataclass

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

STEPS = 5


@dataclass
class Script:
    model: torch.nn.Module
    optimizer: torch.optim.Optimizer
    scheduler: torch.optim.lr_scheduler.LRScheduler

    @classmethod
    def of(cls, model, groups, lr=1e-2, named=False, weight_decay=0.0):
        """`groups` has each group's parameter names."""
        parameters = dict(model.named_parameters())
        built = [{"params": [(n, parameters[n]) if named else parameters[n] for n in names]} for names in groups]
        optimizer = torch.optim.AdamW(built, lr=lr, weight_decay=weight_decay)
        return cls(model, optimizer, torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, 20))

    def train(self, steps=STEPS):
        for step in range(steps):
            output = self.model((torch.arange(6)[None] * (step + 2)) % 7)
            getattr(output, "logits", output).float().sin().mean().backward()
            self.optimizer.step()
            self.scheduler.step()
            self.optimizer.zero_grad()
        return self

    @property
    def names(self):
        names = {parameter: name for name, parameter in self.model.named_parameters()}
        return [names[p] for group in self.optimizer.param_groups for p in group["params"]]

    def write_names(self, path, prefix=""):
        path.write_text("".join(f"{prefix}{name}\n" for name in self.names))
        return path

    @property
    def moments(self):
        state = self.optimizer.state
        return {name: state[p]["exp_avg"].float() for name, p in self.model.named_parameters() if state.get(p)}

    def save(self, folder, wrapped=None):
        folder.mkdir()
        parts = {
            "model": self.model if wrapped is None else wrapped,
            "optimizer": self.optimizer,
            "scheduler": self.scheduler,
        }
        torch.save({name: part.state_dict() for name, part in parts.items()}, folder / "last.pt")
        return folder

    def save_parts(self, folder, wrapped=None):
        folder.mkdir()
        for name, part in {
            "model": self.model if wrapped is None else wrapped,
            "optimizer": self.optimizer,
            "scheduler": self.scheduler,
        }.items():
            torch.save(part.state_dict(), folder / f"{name}.pt")
        return folder

    def save_distributed(self, folder, wrapped=None):
        optimizer = get_optimizer_state_dict(self.model, self.optimizer)
        state = {"model": self.model.state_dict(), "optimizer": optimizer, "scheduler": self.scheduler.state_dict()}
        dcp.save(state, checkpoint_id=folder, no_dist=True)
        return folder

    def load_optimizer(self, state):
        self.optimizer.load_state_dict(state)
        return self


def record_of(output):
    return json.loads((output / "lrshim-launch.json").read_text())


def universal_moments(output):
    return {path.parent.name: torch.load(path)["param"] for path in output.glob("*/zero/*/exp_avg.pt")}


def fsdp_moments(output):
    dcp_to_torch_save(output / "optimizer_0", output.with_suffix(".whole"))
    state = torch.load(output.with_suffix(".whole"))["optimizer"]["state"]
    return {name: entry["exp_avg"].float() for name, entry in state.items()}


def trainers_moments(output, model):
    """By loading the file into the optimizer that Trainer builds."""
    from transformers import Trainer, TrainingArguments

    trainer = Trainer(model, TrainingArguments(f"{output}.unused", use_cpu=True, report_to=[]))
    trainer.create_optimizer().load_state_dict(torch.load(output / "optimizer.pt"))
    return Script(model, trainer.optimizer, None).moments


def weights_in(output):
    """Each set of weights in a folder, merged over its shards."""
    sets = {}
    for path in sorted(output.glob("*model*")):
        if path.suffix in (".safetensors", ".bin", ".pt"):
            held = load_file(path) if path.suffix == ".safetensors" else torch.load(path)
            sets.setdefault(path.name.split("-")[0].removesuffix(path.suffix) + path.suffix, {}).update(held)
    return sets


def assert_same_moments(found, wanted):
    """A parameter that has had no gradient has no moments, or moments of 0."""
    assert wanted.keys() <= found.keys()
    for name, moment in found.items():
        assert torch.equal(moment, wanted.get(name, torch.zeros_like(moment))), name
