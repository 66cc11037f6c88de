"""On-disk layouts, over a small reader and writer for torch files."""
