"""ColossalAI's schedulers, and the optimizer that its Booster saves in shards or as safetensors."""
