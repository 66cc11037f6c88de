"""A command whose help has its options in groups, and examples."""

from __future__ import annotations

import click

#: The options under each heading of the help. Any other option is listed first, under "Options".
_GROUPS = {
    "The model": ("model", "attribute", "expert_parallel", "layout", "into"),
    "The optimizer's state": ("optimizer", "model_order", "names", "to_names", "b_names", "from_optimizer"),
    "The order of the samples": ("data_order", "dataset_length"),
    "If the target's scheduler cannot follow the schedule": ("carry", "tolerance", "fresh"),
    "A new plan for the learning rate": ("end", "decay", "floor", "rewarm", "peak"),
    "Settings that the source does not record (lrshim asks for those that it needs)": (
        *("scheduler", "settings", "config", "env", "batch_size", "batch_ramp", "processes"),
        *("steps_per_epoch", "step", "lr", "until", "from_version", "b_scheduler", "b_set", "b_config"),
    ),
    "How the run goes on": ("to_batch_size", "to_processes", "to_version", "groups", "weight_decay", "interval"),
    "Other options": ("ignore", "link", "as_json", "quiet", "help"),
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
