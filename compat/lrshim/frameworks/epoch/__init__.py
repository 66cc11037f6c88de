"""MAE-style scripts, which compute the learning rate from the fractional epoch."""
