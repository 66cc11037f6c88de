"""Reading a scheduler object in a running program."""

from __future__ import annotations

from typing import Any, ClassVar

from lrshim.scheduler.formula import Formula


class LiveObject:
    """Recognises an instance of a stock scheduler, and reads its settings from its attributes."""

    #: True if `read_settings` proves the curve, by calling the live scheduler's own function and comparing values.
    verifies_curve: ClassVar[bool] = False

    def __init__(self, formula: Formula, modules: tuple[str, ...] = (), class_name: str = "") -> None:
        self.formula = formula
        #: Prefixes of the module that defines the stock class. Empty if no package ships the class.
        self.modules = modules
        #: The name of the stock class or factory. By default it is the last part of the scheduler's name.
        self.class_name = class_name or formula.name.partition(".")[2]

    def is_stock_class(self, kind: type) -> bool:
        """Return True if `kind` is the stock scheduler's class itself, and False for a subclass."""
        is_in_its_package = not self.modules or kind.__module__.startswith(self.modules)
        return is_in_its_package and kind.__name__ == self.class_name

    def read_settings(self, live: Any) -> dict[str, Any] | None:
        """Return the settings in a scheduler object's attributes, or None if the object is another scheduler."""
        return self.read_attributes(live)

    def read_attributes(self, live: Any) -> dict[str, Any]:
        """Return the settings that a scheduler object keeps in attributes of the same name."""
        names = self.formula.setting_names
        return self.formula.normalise({name: getattr(live, name) for name in names if hasattr(live, name)})

    def read_groups(self, live: Any) -> list[dict[str, Any]]:
        """Return the values that a scheduler object holds for each parameter group and leaves out of its state dict."""
        return []
