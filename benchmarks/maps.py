"""The map's time and memory for as many rows as large Llamas have. The rows are narrow, and held in memory."""

import time
import tracemalloc

import numpy as np
from measure import header, row

from lrshim.formats import tensors
from lrshim.formats.weights import Weights
from lrshim.optimizer import mapping
from lrshim.optimizer.kinds import Hyperparameters
from lrshim.optimizer.naming import Model
from lrshim.optimizer.state import OptimizerState, ParameterGroup, ParameterState

WIDTH, VOCABULARY = 4, 32_000
#: Layers, the hidden size, the rows of the keys, and the MLP's size.
MODELS = {"7B": (32, 4096, 4096, 11_008), "70B": (80, 8192, 1024, 28_672)}


def lazy(values):
    flat = values.reshape(-1).view(tensors.CODES["float32"])
    return tensors.in_memory("float32", values.shape, flat)


def both_sides(layers, hidden, keys, mlp):
    """The source's tensors, and the target's, in which each group of them is joined."""
    rng, source, target = np.random.default_rng(0), {}, {}
    groups = [(VOCABULARY,), (VOCABULARY,), *[(hidden, keys, keys), (hidden,), (mlp, mlp), (hidden,)] * layers]
    for number, group in enumerate(groups):
        joined = rng.standard_normal((sum(group), WIDTH), np.float32)
        target[f"joined.{number}.weight"] = lazy(joined)
        for index, part in enumerate(np.split(joined, np.cumsum(group)[:-1])):
            source[f"part.{number}.{index}.weight"] = lazy(part)
    return source, target


def main():
    header("Rows as in", "Rows", "Finding the map (s)", "Its memory (MiB)", "Bytes a row")
    for name, sizes in MODELS.items():
        source, target = both_sides(*sizes)
        parameters = tuple(
            ParameterState(key, {"exp_avg": tensor, "exp_avg_sq": tensor}, tensor, 1) for key, tensor in source.items()
        )
        adam, weights = (
            OptimizerState("source", (ParameterGroup(Hyperparameters(0.9, 0.95, 1e-8, 0.0), parameters),)),
            Weights("target", target),
        )
        tracemalloc.start()
        start = time.perf_counter()
        mapping.by_values(adam, Weights("source", {}), weights, Model.of(weights))
        seconds, peak = time.perf_counter() - start, tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        rows = sum(tensor.shape[0] for tensor in source.values())
        row(f"Llama 2 {name}", f"{rows:,}", f"{seconds:.1f}", f"{peak / 2**20:.0f}", f"{peak / rows:.0f}")
