from lrshim.run.registry import scheduler_named as _by_name

__all__ = ["_by_name"]
