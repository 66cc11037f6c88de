"""The findings of `check`, and what a launch will do."""
