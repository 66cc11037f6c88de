"""File formats and safe output. Nothing here knows of a framework."""
