"""Accelerate has no schedulers of its own. It wraps other schedulers, and steps them once for each process."""
