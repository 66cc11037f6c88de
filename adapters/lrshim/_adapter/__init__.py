"""What the drop-in schedulers have in common."""
