"""The classes that the LambdaLR factories return, in the module where pickles find them. Build one with a factory."""

from lrshim._adapter.lambda_lr import Factor, LambdaSchedule

__all__ = ["Factor", "LambdaSchedule"]
