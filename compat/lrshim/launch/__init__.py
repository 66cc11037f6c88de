"""Reads command lines, scripts and config files into a TrainingConfig."""
