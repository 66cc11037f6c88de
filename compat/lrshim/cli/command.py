"""A command whose help has its options in groups, and examples."""

from __future__ import annotations

import click

#: The options under each heading of the help. Any other option is listed first, under "Options".
_GROUPS = {
    "The optimizer's state": ("optimizer", "layout", "model_order", "names", "to_names", "from_optimizer"),
    "A new plan": ("end", "decay", "floor", "rewarm", "peak"),
    "Facts about the source, where it does not record them": (
        *("scheduler", "settings", "config", "env", "ignore", "batch_size", "batch_ramp", "processes"),
        *("steps_per_epoch", "step", "lr", "until", "from_version", "b_scheduler", "b_set", "b_config"),
    ),
    "Facts about how the run goes on": (
        "to_batch_size",
        "to_processes",
        "to_version",
        "groups",
        "weight_decay",
        "interval",
    ),
    "Output": ("force", "link", "as_json", "verbose", "quiet", "help"),
}


class Command(click.Command):
    """A command whose `epilog` holds its examples, one on each line."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Examples"):
            for line in (self.epilog or "").splitlines():
                formatter.write(f"  {line}\n")
        sections: dict[str, list[tuple[str, str]]] = {title: [] for title in ("Options", *_GROUPS)}
        for option in self.get_params(ctx):
            if isinstance(option, click.Option) and (record := option.get_help_record(ctx)):
                sections[next((title for title in _GROUPS if option.name in _GROUPS[title]), "Options")].append(record)
        for title in filter(sections.get, sections):
            with formatter.section(title):
                formatter.write_dl(sections[title], col_max=22)

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Print nothing here, since `format_options` prints the examples above the options."""
