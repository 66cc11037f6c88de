"""The types of what the factories return, under the names that pickles know them by. Build them with a factory."""

from lrshim._adapter.lambda_lr import Factor, LambdaSchedule

__all__ = ["Factor", "LambdaSchedule"]
