"""torch's own schedulers, the state that all their subclasses save, and the files of a script's own."""
