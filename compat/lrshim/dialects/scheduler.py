from lrshim.scheduler.lookup import by_full_name as _by_name

__all__ = ["_by_name"]
