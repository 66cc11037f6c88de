"""Names that released pickles of adapters refer to."""
