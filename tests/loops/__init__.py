"""Megatron's and bmtrain's own training loops, on a CPU. Tests reach them through `support.loops`."""
