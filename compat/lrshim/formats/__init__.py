"""Readers and writers of file formats, and safe output. Nothing here depends on a particular framework."""
