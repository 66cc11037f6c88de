"""lrshim diff."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from lrshim.cli import options, terminal
from lrshim.cli.command import Command
from lrshim.cli.inspect import name_of, place
from lrshim.commands import diff as comparing


@click.command(cls=Command, epilog="lrshim diff run resumed --tensors", short_help="Find where two checkpoints differ.")
@click.argument("a", type=options.PATH)
@click.argument("b", type=options.PATH)
@click.option("--tensors", is_flag=True, help="Also compare every weight and all of the optimizer's state.")
@click.option("--model-order", is_flag=True, help="With --tensors: both optimizers follow the model's order.")
@click.option("--names", type=options.PATH, help="With --tensors: the parameter names of A's optimizer.")
@click.option("--b-names", type=options.PATH, help="With --tensors: the parameter names of B's optimizer.")
@click.option("--model", type=options.PATH, help="With --tensors: the folder with the model's config.json.")
@options.facts
@click.option("--b-scheduler", metavar="NAME", help="As --scheduler, for B alone.")
@click.option("--b-set", metavar="KEY=VALUE", multiple=True, help="As --set, for B alone.")
@click.option("--b-config", metavar="FILE", help="As --config, for B alone.")
@options.as_json
@options.quiet
@terminal.refusing
def diff(
    a: Path,
    b: Path,
    b_scheduler: str | None,
    b_set: tuple[str, ...],
    b_config: str | None,
    as_json: bool,
    **facts: Any,
) -> int:
    """Say whether two checkpoints go on with the same learning rates, and with the same tensors.

    A setting such as --scheduler applies to whichever checkpoint does not record it.
    """
    for_tensors = comparing.TensorOptions(*map(facts.pop, comparing.TensorOptions._fields))
    own = {"scheduler": b_scheduler, "settings": b_set, "config": b_config}
    b_facts = options.to_facts({**facts, **own} if any(own.values()) else facts)
    difference = comparing.diff(a, b, options.to_facts(facts), b_facts, for_tensors)
    first, second, found = difference.a, difference.b, difference.comparison
    gap, start, count, notes = found.gap, found.start, found.count, found.notes
    if as_json:
        where = {name: getattr(difference, name) for name in ("first_update", "max_gap", "max_gap_update")}
        sides = {
            name: {"scheduler": s.scheduler, "step": s.step, "next_lr": s.next_rates}
            for name, s in (("a", first), ("b", second))
        }
        compared = {"compared": [start, start + count], "by": found.by}
        tensors = {"tensors": difference.tensors._asdict()} if difference.tensors else {}
        terminal.print_json({"same": difference.same, **where, **compared, **sides, **tensors, "notes": notes})
        return 0 if difference.same else terminal.FINDING
    terminal.table({name: f"{name_of(s)}, at step {place(s)}" for name, s in (("A", first), ("B", second))})
    terminal.say()
    if gap.exact or gap.update is None:
        terminal.say(f"The curves are the same, from step {start} through {start + count - 1}.")
    else:
        values = ""
        if gap.quantity == "rate" and gap.error < float("inf"):
            one, other = found.rates
            values = f": A has {one:.6g} and B {other:.6g}"
        terminal.say(f"The curves part at step {gap.parts_at}.")
        terminal.say(
            f"The largest gap in the {gap.quantity} is {gap.error:.3g} of the peak, at step {gap.update}{values}."
        )
    if difference.tensors:
        count, _, cause = difference.tensors
        terminal.say(cause or f"All {count:,} tensors of the weights and the optimizer's state are equal.")
    terminal.notes(notes)
    return 0 if difference.same else terminal.FINDING
