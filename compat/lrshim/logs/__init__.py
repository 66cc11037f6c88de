"""The rates that a run logged: parsing them, and matching them with a curve."""
