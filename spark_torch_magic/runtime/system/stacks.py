"""Stack frames in the user's terms: cells and lines."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from . import imports, sources

_DUMPED_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_ESCAPE = re.compile(r"\\(x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})")


class Frame(NamedTuple):
    filename: str
    line: int
    function: str

    @property
    def is_users(self) -> bool:
        return not (imports.is_installed(self.filename) or re.match(r"<frozen |.*/lib/python3", self.filename))

    def place(self, labels: Mapping[str, str]) -> str:
        label = labels.get(self.filename)
        return f"{label}, line {self.line}" if label else f"File {self.filename}:{self.line}"

    def heading(self, labels: Mapping[str, str]) -> str:
        return self.place(labels) + ("" if self.function == "<module>" else f", in {self.function}")


def without_ours(frames: Sequence[Frame]) -> list[Frame]:
    return [
        frame
        for frame in frames
        if not sources.is_ours(frame.filename) and not frame.filename.startswith("<frozen importlib")
    ]


def parse_dump(dump: str) -> list[Frame]:
    """The frames of faulthandler's newest dump, outermost first."""
    newest = dump.rpartition("(most recent call first):")[2]
    found = _DUMPED_FRAME.findall(_ESCAPE.sub(lambda escape: chr(int(escape[1][1:], 16)), newest))
    return without_ours([Frame(filename, int(line), name) for filename, line, name in reversed(found)])


def locate(frames: Sequence[Frame], labels: Mapping[str, str]) -> str:
    """Like "in all_reduce at Cell In[5], line 12", or just "at Cell In[5], line 9"."""
    users = [frame for frame in frames if frame.is_users]
    if not users:
        return ""
    inner = frames[len(frames) - frames[::-1].index(users[-1]) :]
    calls = [frame.function for frame in inner if frame.filename.endswith("distributed_c10d.py")]
    calls += ["backward" for frame in inner if frame.function == "_engine_run_backward"]
    return (f"in {calls[0]} " if calls else "") + "at " + users[-1].place(labels)
