"""The snapshot of a run, its facts, and what a framework implements."""
