"""Carries out a plan: on this machine's cores or on several ranks, to a disk or to object storage."""
