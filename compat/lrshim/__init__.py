"""Move a half-finished training run between frameworks.

The drop-in schedulers are in a module for each framework: `lrshim.FRAMEWORK`.
"""

from importlib import import_module
from pkgutil import extend_path
from typing import TYPE_CHECKING, Any

from lrshim.errors import CheckpointError, InexactError, LrshimError, LrshimWarning, MissingFactError

# In a checkout, the adapters are in a second source root.
__path__ = extend_path(__path__, __name__)

__all__ = [
    "CheckpointError",
    "Conversion",
    "InexactError",
    "LrshimError",
    "LrshimWarning",
    "MissingFactError",
    "State",
    "check",
    "convert",
    "diff",
    "read",
    "release",
    "remaining_samples",
    "replan",
    "replan_checkpoint",
    "resume",
]

if TYPE_CHECKING:
    from lrshim.api import (
        Conversion,
        State,
        check,
        convert,
        diff,
        read,
        release,
        remaining_samples,
        replan,
        replan_checkpoint,
        resume,
    )
else:

    def __getattr__(name: str) -> Any:
        # Loaded on first use, so that importing one adapter does not import every framework.
        if name in __all__:
            return getattr(import_module("lrshim.api"), name)
        raise AttributeError(f"module 'lrshim' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
