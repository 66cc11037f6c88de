"""Reading a scheduler object in a running program."""

from __future__ import annotations

from typing import Any, ClassVar

from lrshim.run.scheduler.formula import Formula


class LiveForm(Formula):
    #: Whether `settings_of` proves the curve, by running the live scheduler's own function.
    verified_live: ClassVar[bool] = False
    #: Where the stock class lives; empty if no package ships it.
    modules: ClassVar[tuple[str, ...]] = ()

    def is_class(self, kind: type) -> bool:
        """Whether a class is the stock one itself, not a subclass."""
        home = not self.modules or kind.__module__.startswith(self.modules)
        return home and kind.__name__ == self.class_name

    def settings_of(self, live: Any) -> dict[str, Any] | None:
        """The settings in a live scheduler's attributes; None if it turns out to be another scheduler."""
        return {name: getattr(live, name) for name in self.parameters if hasattr(live, name)}

    def groups_of(self, live: Any) -> list[dict[str, Any]]:
        """What a live scheduler holds for each group and does not save."""
        return []
