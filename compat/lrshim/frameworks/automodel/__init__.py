"""NeMo Automodel, which steps Megatron's scheduler by 1 for each optimizer step."""
