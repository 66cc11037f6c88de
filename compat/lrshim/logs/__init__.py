"""Reads the learning rates that a run logged, and matches them with a curve."""
