"""Experiment trackers. Each imports its library when it is built, and needs the extra of the same name."""

from fastexp.loggers.trackers import MLflowLogger, TensorBoardLogger, WandbLogger

__all__ = ["MLflowLogger", "TensorBoardLogger", "WandbLogger"]
