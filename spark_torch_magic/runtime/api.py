"""The place where pickles of release 6ce21e2 look for these functions. A checkpoint may hold one as a callback."""

from .rank.training_api import load_checkpoint, report, save_checkpoint

__all__ = ["load_checkpoint", "report", "save_checkpoint"]
