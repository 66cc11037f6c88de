"""OLMo-core, which saves no scheduler state."""
