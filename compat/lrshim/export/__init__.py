"""Turns a State into the settings and the state of a target's scheduler."""
