"""The samples that a run has still to draw, and the batches in which a training loop takes them."""
