"""What each framework means by its settings, its saved state and its launch arguments."""
