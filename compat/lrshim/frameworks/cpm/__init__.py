"""CPM's training scripts."""
