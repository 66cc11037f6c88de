"""Adam's state by parameter, whichever framework saved it."""
