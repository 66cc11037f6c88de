"""Megatron's three generations of scheduler, its two token-counting forks, its launcher and its checkpoints."""
