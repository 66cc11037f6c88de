"""Reads and changes a saved optimizer."""

import torch

from lrshim.reading.layouts import open_checkpoint
from lrshim.run.given import Given
from lrshim.run.store import store_of


def adam_of(path):
    return store_of(open_checkpoint(path, Given())).adam


def edit(path, change):
    state = torch.load(path, weights_only=False)
    change(state)
    torch.save(state, path)
