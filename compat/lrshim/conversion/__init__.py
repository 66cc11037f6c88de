"""Plans a conversion that writes a whole checkpoint. `planning.plan` is the place to start reading."""
