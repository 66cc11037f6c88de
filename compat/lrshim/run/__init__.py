"""The types that pass between the stages: a saved run, its facts, the user's overrides, and the resolved run."""
