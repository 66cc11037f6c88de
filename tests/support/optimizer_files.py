"""Reads and changes a saved optimizer."""

import torch

from lrshim.checkpoint.finding import open_checkpoint
from lrshim.run.overrides import NO_OVERRIDES


def adam_of(path):
    return open_checkpoint(path, NO_OVERRIDES).optimizer


def edit(path, change):
    state = torch.load(path, weights_only=False)
    change(state)
    torch.save(state, path)
