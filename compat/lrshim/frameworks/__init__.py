"""All that is known of each framework. `run/registry.py` lists them."""
