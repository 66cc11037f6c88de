"""H2O LLM Studio."""
