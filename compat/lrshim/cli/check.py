"""lrshim check."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from lrshim.cli import options, terminal
from lrshim.cli.command import Command
from lrshim.cli.inspect import name_of, place

_EXAMPLES = """\
lrshim check run --quiet -- torchrun train.py --lr 3e-4 ...
lrshim check run --config launch.sh --log train.log
"""


class _Check(Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            raise click.UsageError(
                f"{error.format_message()} If it is the launch's, put -- before the launch."
            ) from None


@click.command(cls=_Check, epilog=_EXAMPLES, short_help="Say whether a launch will resume a checkpoint correctly.")
@click.argument("checkpoint", type=options.PATH)
@click.argument("command", nargs=-1, metavar="[-- COMMAND...]")
@click.option("--log", type=options.PATH, help="Compare with the run's log, TensorBoard events or CSV export.")
@options.facts
@options.as_json
@options.quiet
@terminal.refusing
def check(checkpoint: Path, command: tuple[str, ...], log: Path | None, as_json: bool, **facts: Any) -> int:
    """Say whether CHECKPOINT is complete, and will resume on the right learning rate.

    Give a launch too, and lrshim says whether that launch goes on with the same run. Put the launch command after --,
    or name its script or config with --config. lrshim reads the launch, and never runs it.
    """
    from lrshim.checking import health

    report = health.check(checkpoint, options.to_facts(facts), log, command)
    state, findings = report.state, report.findings
    if as_json:
        terminal.print_json(report.as_dict())
    else:
        if state:
            terminal.table(
                {
                    "Scheduler": name_of(state),
                    "Next step": place(state),
                    "Next lr": terminal.rates(state.next_rates),
                }
            )
            terminal.say()
        terminal.say({0: "No findings.", 1: "1 finding."}.get(len(findings), f"{len(findings)} findings."))
        for finding in findings:
            terminal.say()
            terminal.say(finding.code)
            terminal.say(finding.cause, "  Cause: ")
            terminal.say(finding.fix, "  Fix:   ")
        terminal.notes(report.notes)
        # On standard error, which --quiet leaves alone.
        for doubt in report.doubts:
            terminal.say(doubt, "Note: ", err=True)
    return terminal.FINDING if findings else 0
