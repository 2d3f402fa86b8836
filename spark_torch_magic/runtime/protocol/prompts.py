"""The messages of the debugger, and of `input()` on a rank."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from .messages import Event, Request


@dataclass(frozen=True)
class Prompt(Request):
    """A rank waits for a line from the user. The reply may take hours, and is an error if nobody is there."""

    subject = "Prompts"

    kind: Literal["debugger", "input", "password"]
    text: str  # What the debugger has printed since its last line, or the question.
    where: str


@dataclass(frozen=True)
class OfferCopy(Request):
    """A rank has failed. The reply is how many bytes of its variables the kernel wants, for `%debug`."""


class CopiedVariable(NamedTuple):
    """One variable of a failed rank."""

    description: str
    extent: tuple[int, int] | None = None  # Of its own payload, in the file.
    why_not: str = ""


class CopiedFrame(NamedTuple):
    """One frame of a failed rank's traceback."""

    filename: str
    line: int
    function: str
    first_line: int
    module: str
    variables: dict[str, CopiedVariable] | None  # None at the top level, where they are the globals.


@dataclass(frozen=True)
class FramesCopy(Event):
    """A failed rank's frames, outermost first, with the globals of its `__main__` and the text of their files."""

    rank: int
    file: str
    frames: list[CopiedFrame] = field(repr=False)
    main: dict[str, CopiedVariable] = field(repr=False)
    sources: dict[str, str] = field(repr=False)
