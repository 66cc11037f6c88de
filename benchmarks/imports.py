"""The time to start Python and import one scheduler."""

import sys

from measure import header, process, row


def main():
    header("Adapter", "Original (s)", "lrshim (s)", "Times faster")
    for ours, theirs in (("bmtrain", "bmtrain.lr_scheduler"), ("megatron", "megatron.core.optimizer_param_scheduler")):
        original, adapter = (process([sys.executable, "-c", f"import {name}"]) for name in (theirs, f"lrshim.{ours}"))
        row(f"`lrshim.{ours}`", f"{original.wall:.2f}", f"{adapter.wall:.3f}", f"{original.wall / adapter.wall:.0f}")
