"""Curves, clocks and states: pure data and arithmetic."""
