"""The map between two sets of weights is right, or it is refused."""

import operator
import random

import numpy as np
import pytest

from lrshim import CheckpointError
from lrshim.formats import rearranged, tensors
from lrshim.formats.weights import Weights
from lrshim.optimizer import mapping, rows
from lrshim.optimizer.kinds import Hyperparameters
from lrshim.optimizer.naming import Model
from lrshim.optimizer.state import OptimizerState, ParameterGroup, ParameterState


def rounded(values, dtype):
    """Round float32 values to a dtype, and return them as float32. numpy has no bfloat16, which keeps 8 bits."""
    if dtype != "bfloat16":
        return values.astype(dtype).astype("float32")
    fraction, exponent = np.frexp(values)
    return np.ldexp(np.rint(fraction * 256) / 256, exponent)


def lazy(values, dtype="float32"):
    flat = rounded(values, dtype).ravel()
    raw = (flat.view("uint32") >> 16).astype("uint16") if dtype == "bfloat16" else flat.astype(dtype)
    return tensors.in_memory(dtype, values.shape, raw)


def eager(tensor):
    return np.concatenate([tensors.decoded(block, tensor.dtype) for block in tensor.blocks()]).reshape(tensor.shape)


def mapped(source, target, decay=0.0, dtype="float32"):
    """`source` has each parameter's master and moments, one after the other on a first axis."""
    parameters = tuple(
        ParameterState(name, {"exp_avg": lazy(both[1]), "exp_avg_sq": lazy(both[2])}, lazy(both[0]), 5)
        for name, both in source.items()
    )
    adam = OptimizerState("source", (ParameterGroup(Hyperparameters(0.9, 0.95, 1e-8, decay), parameters),))
    held = Weights("target", {name: lazy(weight, dtype) for name, weight in target.items()})
    found = mapping.by_values(adam, Weights("source", {}), held, Model.of(held)).optimizer
    return {
        p.name: np.stack([eager(t) for t in (p.master, p.slots["exp_avg"], p.slots["exp_avg_sq"])])
        for p in found.parameters
    }


def assert_right(source, converted, dtype="float32"):
    found = mapped(source, {name: both[0] for name, both in converted.items()}, dtype=dtype)
    assert found.keys() == converted.keys()
    assert all(np.array_equal(found[name], both) for name, both in converted.items())


def model(generator, width=8, layers=3):
    shapes = {"embed.weight": (21, width), "norm.weight": (width,)}
    for layer in range(layers):
        for name, height in (("q", 2 * width), ("k", width), ("v", width), ("out", 12)):
            shapes |= {f"l.{layer}.{name}.weight": (height, width), f"l.{layer}.{name}.bias": (height,)}
        shapes |= {f"l.{layer}.{name}.weight": (width,) for name in ("norm_a", "norm_b")}
    return {name: generator.standard_normal((3, *shape), "float32") for name, shape in shapes.items()}


def with_ties(source, rng):
    """Only the weights are alike, so a wrong choice shows in the moments."""
    matrices = [both for both in source.values() if both.ndim == 3]
    for _ in range(rng.randrange(4)):
        one, other = rng.choice(matrices), rng.choice(matrices)
        one[0, rng.randrange(one.shape[1])] = other[0, rng.randrange(other.shape[1])]
    for both in (both for name, both in source.items() if "norm" in name and rng.random() < 0.15):
        both[0] = 1
    if rng.random() < 0.3:
        source["embed.weight"][0, -rng.randrange(2, 6) :] = 0


def converted(source, rng):
    """Each move is made on the weights and their moments alike."""
    out, layers = dict(source), range(3)
    heads, splits = rng.choice([0, 1, 2, 4, 8]), rng.choice([1, 2, 3])
    for layer in layers:
        for kind in ("weight", "bias"):
            if heads:
                parts = [np.split(out.pop(f"l.{layer}.{name}.{kind}"), heads, 1) for name in "qkv"]
                out[f"l.{layer}.qkv.{kind}"] = np.concatenate(
                    [part for head in zip(*parts, strict=True) for part in head], 1
                )
            for index, part in enumerate(np.split(out.pop(f"l.{layer}.out.{kind}"), splits, 1)):
                out[f"l.{layer}.out_{'xyz'[index]}.{kind}"] = part
    if rng.random() < 0.5:
        out = {
            name: both.swapaxes(1, 2) if both.ndim == 3 and "embed" not in name else both for name, both in out.items()
        }
    if rng.random() < 0.3:
        for name in [name[4:] for name in out if name.startswith("l.0.")]:
            out[f"stack.{name}"] = np.stack([out.pop(f"l.{layer}.{name}") for layer in layers], 1)
    if rng.random() < 0.5:
        padding = np.zeros((3, rng.randrange(1, 9), 8), "float32")
        noise = np.random.default_rng(rng.getrandbits(32)).standard_normal(padding.shape[1:])
        padding[0] = rng.choice([0, out["embed.weight"][0, -1], noise])
        out["embed.weight"] = np.concatenate([out["embed.weight"], padding], 1)
    names = list(out)
    rng.shuffle(names)
    return {f"target.{name}": out[name].copy() for name in names}


def test_random_conversions():
    refused = {False: 0, True: 0}
    for seed in range(300):
        rng, has_ties = random.Random(seed), seed % 3 > 0
        source = model(np.random.default_rng(seed))
        if has_ties:
            with_ties(source, rng)
        target, dtype = converted(source, rng), rng.choice(["float32", "bfloat16", "float16"])
        if "target.embed.weight" in target:  # padding has no master but the target's own values
            target["target.embed.weight"][0, 21:] = rounded(target["target.embed.weight"][0, 21:], dtype)
        try:
            assert_right(source, target, dtype)
            if not has_ties and target["target.embed.weight"].shape[1] == 21:
                assert_right(target, source, dtype)
        except CheckpointError:
            refused[has_ties] += 1
    assert refused[False] == 0 and refused[True] < 100


@pytest.fixture
def source():
    return model(np.random.default_rng(0))


def test_gains_that_are_stored_minus_1(source):
    gains = [name for name in source if "norm" in name]
    target = {
        f"t.{name}": both - np.float32([[1], [0], [0]]) if name in gains else both for name, both in source.items()
    }
    assert_right(source, target)
    with pytest.raises(CheckpointError, match="differs from the source's by 1"):
        mapped(source, {name: both[0] for name, both in target.items()}, decay=0.1)


def test_equal_gains_go_as_those_of_the_other_layers(source):
    for name in ("l.1.norm_a.weight", "l.1.norm_b.weight", "l.2.norm_a.weight"):
        source[name][0] = 1
    swapped = {name.replace("_a", "_X").replace("_b", "_a").replace("_X", "_b"): both for name, both in source.items()}
    assert_right(source, swapped)


def test_gains_that_are_all_1_are_refused(source):
    for both in (both for name, both in source.items() if "norm" in name):
        both[0] = 1
    with pytest.raises(CheckpointError, match=r"t\.norm\.weight has the same values as several"):
        mapped(source, {f"t.{name}": both[0] for name, both in source.items()})


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda held: operator.imul(held["l.1.k.weight"], 0.5), r"l\.1\.k\.weight is not the source's"),
        (lambda held: operator.iadd(held["embed.weight"][-1], 1e-3), r"embed\.weight is not the source's"),
        (lambda held: held.pop("l.0.norm_a.weight"), r"lacks the source's l\.0\.norm_a\.weight"),
        (lambda held: held.update(head=held["embed.weight"]), "untied"),
    ],
)
def test_a_converter_that_does_more_than_move(change, cause, source):
    held = {name: both[0].copy() for name, both in source.items()}
    change(held)
    with pytest.raises(CheckpointError, match=cause):
        mapped(source, held)


def test_tensors_of_several_blocks(monkeypatch):
    for module in (tensors, rearranged, rows):
        monkeypatch.setattr(module, "BLOCK", 50)
    monkeypatch.setattr(rearranged, "_BAND", 70)
    source = model(np.random.default_rng(1))
    for seed in range(12):
        assert_right(source, converted(source, random.Random(seed)))
