"""transformers' schedules, and Trainer with its arguments, its checkpoints and its log."""
