"""DeepSpeed's schedulers, its config and its checkpoints."""
