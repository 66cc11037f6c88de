"""Resolves a saved run and the user's overrides into a State."""
