"""Calls of MLflow, W&B and TensorBoard, which the kernel makes for the ranks."""

from __future__ import annotations

from dataclasses import dataclass, field

from .messages import Event, Request


@dataclass(frozen=True)
class TrackerCall(Event):
    """Call a method of one of the notebook's trackers. `file` is an archive of the files among its arguments."""

    rank: int
    tracker: str
    method: str  # Dotted, if it is an attribute's.
    arguments: bytes = field(repr=False)  # A payload of the positional ones and the keywords.
    digest: bytes = b""  # Equal for calls that log the same thing. Empty for one that only reads.
    file: str = ""


@dataclass(frozen=True)
class TrackerQuestion(Request):
    """A call whose outcome the rank needs. The reply is a payload of its value and its exception."""

    subject = "Trackers"

    call: TrackerCall
