"""Runs with random groups, frozen and tied parameters, wrappers, dtypes and key orders, across the layouts.

Each move gives every parameter exactly its own state, or is refused.
"""

import copy
import os
import random

import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import save_file

from lrshim.cli import main
from support.own_script import Script, assert_same_moments, fsdp_moments, record_of, universal_moments, weights_in

#: For a longer search: LRSHIM_MOVES=2000
COUNT = int(os.environ.get("LRSHIM_MOVES", "60"))
TARGETS = {
    "universal": ["--to", "deepspeed", "--tolerance", "1"],
    "accelerate": ["--to", "accelerate"],
    "fsdp": ["--to", "torch", "--layout", "fsdp"],
    "own files": ["--to", "torch"],
    "in place": ["--to", "torch"],
}


class Net(torch.nn.Module):
    """Most of its parameters have the shape of several others."""

    def __init__(self, rng):
        super().__init__()
        self.embed = torch.nn.Embedding(7, 4)
        block = lambda: torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.LayerNorm(4), torch.nn.Linear(4, 4))  # noqa: E731
        self.blocks = torch.nn.Sequential(*(block() for _ in range(rng.choice([1, 2, 3, 11]))))
        self.head = torch.nn.Linear(4, 7, bias=False)
        if rng.random() < 0.4:
            self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.blocks(self.embed(tokens)))


def random_groups(rng, model):
    """The groups, and whether each lists its parameters in the model's order."""
    with_frozen = rng.random() < 0.3
    names = [name for name, p in model.named_parameters() if p.requires_grad or with_frozen]
    count = rng.choice([1, 1, 2, 3])
    homes = {name: rng.randrange(count) for name in names} if rng.random() < 0.5 else {n: "bias" in n for n in names}
    groups = [[name for name in names if homes[name] == home] for home in sorted(set(homes.values()))]
    reorder = rng.choice([list, list, sorted, lambda own: own[::-1], lambda own: rng.sample(own, len(own))])
    reordered = [reorder(group) for group in groups]
    return reordered, reordered == groups


def wrapped(rng, model):
    for wrap in rng.sample([torch.compile, torch.nn.DataParallel], rng.choice([0, 0, 1, 2])):
        model = wrap(model)
    return model


def converted_weights(rng, model, folder):
    """As a converter may write them: in any order, in either file type, and perhaps rounded."""
    folder.mkdir()
    state, dtype = model.state_dict(), rng.choice([None, None, torch.bfloat16])
    keys = rng.choice([list, sorted, lambda own: rng.sample(list(own), len(own))])(state)
    held = {key: state[key].to(dtype).clone() for key in keys}
    if rng.random() < 0.5:
        torch.save(held, folder / "pytorch_model.bin")
    else:
        save_file(held, folder / "model.safetensors")
    return folder


def moved(seed, says, folder):
    """False if it was refused."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    model = Net(rng).to(rng.choice([torch.float32, torch.float32, torch.bfloat16]))
    for parameter in rng.sample(list(model.parameters()), rng.choice([0, 0, 1, 3])):
        parameter.requires_grad_(False)
    groups, is_in_model_order = random_groups(rng, model)
    script = Script.of(model, groups, lr=rng.choice([1e-2, 1e-4]), named=rng.random() < 0.15).train()
    save, outer = rng.choice([script.save, script.save_parts, script.save_distributed]), wrapped(rng, model)
    source, kind = save(folder / "source", outer), rng.choice(list(TARGETS))

    flags = ["--names", script.write_names(folder / "names", rng.choice(["", "module."]))] if says == "names" else []
    if kind == "in place":
        twin = copy.deepcopy(model)
        other_groups, is_too = random_groups(rng, twin)
        stub, is_in_model_order = Script.of(twin, other_groups, lr=0.0).train(1), is_in_model_order and is_too
        into = stub.save(folder / "stub", wrapped(rng, twin))
        flags += ["--to-names", stub.write_names(folder / "to-names")] if says == "names" else []
    else:
        into = converted_weights(rng, model, folder / "weights")
    flags += ["--model-order"] if says == "model order" and is_in_model_order else []

    out = folder / "out"
    words = ["convert", source, *TARGETS[kind], "--into", into, "-o", out, *flags]
    result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
    if result.exit_code:
        assert result.exit_code == 2 and "--no-optimizer" in result.stderr and not out.exists(), result.output
        return False

    if kind == "in place":
        found = stub.load_optimizer(torch.load(out / "last.pt")["optimizer"]).moments
    elif kind in ("universal", "fsdp"):
        found = (universal_moments if kind == "universal" else fsdp_moments)(out)
    else:
        built = Script.of(copy.deepcopy(model), [group["parameters"] for group in record_of(out)["groups"]])
        found = built.load_optimizer(torch.load(next(out.glob("optimizer.*")))).moments
        (weights,) = weights_in(out).values()
        for name, parameter in model.named_parameters(remove_duplicate=False):
            # A frozen weight stays as the converter wrote it.
            dtype = parameter.dtype if parameter.requires_grad else weights[name].dtype
            assert torch.equal(weights[name].to(dtype), parameter.to(dtype)), name
    assert_same_moments(found, script.moments)
    return True


@pytest.mark.parametrize(("says", "least"), [("nothing", 0.1), ("model order", 0.15), ("names", 0.9)])
def test_each_parameter_gets_its_own_state_or_the_move_is_refused(says, least, tmp_path):
    outcomes = []
    for seed in range(COUNT):
        (tmp_path / str(seed)).mkdir()
        try:
            outcomes.append(moved(seed, says, tmp_path / str(seed)))
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    assert sum(outcomes) >= least * COUNT, f"refused: {[seed for seed, done in enumerate(outcomes) if not done]}"
