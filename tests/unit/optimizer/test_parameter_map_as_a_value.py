"""A parameter map is plain data, and moves whatever slots an optimizer keeps."""

import pickle

import numpy as np
import pytest

from lrshim.formats import tensors
from lrshim.formats.weights import Weights
from lrshim.optimizer import mapping, matching
from lrshim.optimizer.kinds import MUON, MuonSettings
from lrshim.optimizer.naming import Model
from lrshim.optimizer.parameter_map import Copy, ParameterMap
from lrshim.optimizer.state import OptimizerState, ParameterGroup, ParameterState

SLOT = "momentum_buffer"
SHAPES = {"embed.weight": (10, 4), "q.weight": (6, 4), "k.weight": (3, 4), "out.weight": (4, 7), "norm.weight": (4,)}
PADDING = np.full((2, 4), 0.5, np.float32)


def random_arrays(seed):
    rng = np.random.default_rng(seed)
    return {name: rng.standard_normal(shape, np.float32) for name, shape in SHAPES.items()}


def to_tensor(array):
    return tensors.in_memory("float32", array.shape, array.reshape(-1))


def to_array(tensor):
    return tensor.read(0, tensor.size).reshape(tensor.shape)


def to_weights(arrays, dtype="float32"):
    return Weights("weights", {name: to_tensor(array).cast(dtype) for name, array in arrays.items()})


def build_optimizer(masters, momenta, step=5):
    """Return a Muon whose first group has the matrices, and whose second has the norm weight."""
    states = [ParameterState(n, {SLOT: to_tensor(momenta[n])}, to_tensor(masters[n]), step) for n in masters]
    decayed = ParameterGroup(MuonSettings(0.9, 0.1), tuple(states[:-1]))
    exempt = ParameterGroup(MuonSettings(0.9, 0.0), tuple(states[-1:]))
    return OptimizerState("source", (decayed, exempt))


def convert(arrays, padding=PADDING, norm_shift=0):
    """Pad, fuse, transpose and rename the arrays, as a converter of weights does."""
    return {
        "tokens.weight": np.concatenate([arrays["embed.weight"], padding]),
        "qk.weight": np.concatenate([arrays["k.weight"], arrays["q.weight"][::-1]]),
        "proj.weight": arrays["out.weight"].T,
        "final.weight": arrays["norm.weight"] + np.float32(norm_shift),
    }


def infer_by_values(optimizer, target):
    return mapping.infer_map_by_values(optimizer, Weights("source", {}), target, Model.of(target))


def assert_state(optimizer, masters, momenta):
    assert [parameter.name for parameter in optimizer.parameters] == list(masters)
    for parameter in optimizer.parameters:
        assert list(parameter.slots) == [SLOT]
        np.testing.assert_array_equal(to_array(parameter.master), masters[parameter.name])
        np.testing.assert_array_equal(to_array(parameter.slots[SLOT]), momenta[parameter.name])


@pytest.mark.parametrize("norm_shift", [0, -1])
def test_a_map_by_values_survives_pickle_and_moves_a_slot_that_adam_lacks(norm_shift):
    masters, momenta = random_arrays(0), random_arrays(1)
    optimizer, converted = build_optimizer(masters, momenta), convert(masters, norm_shift=norm_shift)
    parameter_map = pickle.loads(pickle.dumps(infer_by_values(optimizer, to_weights(converted))))

    moved = parameter_map.apply(optimizer)

    # The master weights get the target's padding and shift. A slot gets zeros, and no shift.
    assert_state(moved, converted, convert(momenta, padding=0 * PADDING))
    assert [group.keys for group in moved.groups] == [["tokens.weight", "qk.weight", "proj.weight"], ["final.weight"]]
    assert (moved.kind, moved.step) == (MUON, 5)
    assert parameter_map.describe_padding() == ("tokens.weight has 2 rows of padding that the source lacks.",)


def test_a_map_applies_to_a_later_checkpoint_of_the_same_model():
    masters = random_arrays(0)
    parameter_map = infer_by_values(build_optimizer(masters, random_arrays(1)), to_weights(convert(masters)))
    later_masters, later_momenta = random_arrays(2), random_arrays(3)

    moved = parameter_map.apply(build_optimizer(later_masters, later_momenta, step=9))

    assert_state(moved, convert(later_masters), convert(later_momenta, padding=0 * PADDING))
    assert moved.step == 9


@pytest.mark.parametrize(("dtype", "rounded"), [("float32", set()), ("bfloat16", set(SHAPES))])
def test_a_map_by_name_survives_pickle_and_knows_which_weights_are_rounded(dtype, rounded):
    masters, momenta = random_arrays(0), random_arrays(1)
    optimizer = build_optimizer(masters, momenta)
    parameter_map = pickle.loads(pickle.dumps(matching.infer_map_by_name(optimizer, to_weights(masters, dtype))))

    matched = pickle.loads(pickle.dumps(matching.apply_map(parameter_map, optimizer)))

    assert_state(matched.optimizer, masters, momenta)
    assert matched.rounded.keys() == rounded


def test_a_parameter_that_has_had_no_gradient_stays_without_state():
    idle = ParameterState("old", master=tensors.filled((2, 3), 1.5))
    optimizer = OptimizerState("source", (ParameterGroup(MuonSettings(0.9, 0.0), (idle,)),))

    (moved,) = ParameterMap((Copy("new", "old"),)).apply(optimizer).parameters

    assert (moved.name, moved.has_state, moved.master) == ("new", False, idle.master)
