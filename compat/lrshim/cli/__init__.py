"""The `lrshim` command."""

from __future__ import annotations

import click

from lrshim.cli.check import check
from lrshim.cli.convert import convert
from lrshim.cli.diff import diff
from lrshim.cli.inspect import inspect
from lrshim.cli.plot import plot


@click.group(commands=[inspect, convert, check, diff, plot], context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="lrshim")
def main() -> None:
    """Move a training run's learning-rate schedule between frameworks.

    Exit status: 0 for success; 1 for a finding (inexact, different, unhealthy); 2 for bad input or a missing fact.
    """
