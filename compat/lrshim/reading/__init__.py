"""From a snapshot and the facts given to a State."""
