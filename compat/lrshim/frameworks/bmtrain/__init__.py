"""bmtrain's schedulers, and its optimizers' files."""
