"""Parses stack dumps, describes frames as cells and lines, and registers the cells' source on a rank."""

from __future__ import annotations

import functools
import itertools
import linecache
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..torch_internals import core
from . import imports

# The file name under which generated lines are compiled.
HIDDEN = "<spark_torch_magic>"
# The notebook's label for each cell's file name, such as "Cell In[3]".
cell_labels: dict[str, str] = {}
_DUMPED_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_ESCAPE = re.compile(r"\\(x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})")


class StackFrame(NamedTuple):
    """One frame of a traceback or a stack dump."""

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


def without_ours(frames: Sequence[StackFrame]) -> list[StackFrame]:
    return [
        frame for frame in frames if not is_ours(frame.filename) and not frame.filename.startswith("<frozen importlib")
    ]


def parse_dump(dump: str) -> list[StackFrame]:
    """Parse the newest dump in faulthandler's output into frames, outermost first, without this package's."""
    crashed = re.search(r"^Current thread .*\n((  .*\n)*)", dump, re.MULTILINE)
    # After a crash on a native thread no thread is current, and the main thread is listed last.
    newest = crashed[1] if crashed else dump.rpartition("(most recent call first):")[2]
    found = _DUMPED_FRAME.findall(_ESCAPE.sub(lambda escape: chr(int(escape[1][1:], 16)), newest))
    return without_ours([StackFrame(filename, int(line), name) for filename, line, name in reversed(found)])


def locate(frames: Sequence[StackFrame], labels: Mapping[str, str], *, with_caller: bool = False) -> str:
    """Say where the user's code is: "in all_reduce at Cell In[5], line 12", or just "at Cell In[5], line 9".

    `with_caller` adds the user's outermost line, since ranks on different paths may wait in the same helper function.
    """
    users = [frame for frame in frames if frame.is_users]
    if not users:
        return ""
    caller = f", called from {users[0].place(labels)}" if with_caller and users[0][:2] != users[-1][:2] else ""
    return (f"in {call} " if (call := collective_in(frames)) else "") + f"at {users[-1].place(labels)}{caller}"


def collective_in(frames: Sequence[StackFrame]) -> str:
    """Name the collective that the user's innermost frame has called, or "backward". Returns "" if it is neither."""
    inner = list(itertools.takewhile(lambda frame: not frame.is_users, reversed(frames)))[::-1]
    calls = [frame.function for frame in inner if frame.filename.endswith("distributed_c10d.py")]
    return next(iter(calls + ["backward" for frame in inner if frame.function == core.BACKWARD_FUNCTION]), "")


@functools.lru_cache(maxsize=4096)
def is_users_file(filename: str) -> bool:
    return StackFrame(filename, 0, "").is_users and not is_ours(filename)


def innermost_of_users(stack: list[Any], default: int) -> int:
    """Return the index of the innermost frame of the user's own code, in pdb's list of frames and line numbers."""
    return max((at for at, (frame, _) in enumerate(stack) if is_users_file(frame.f_code.co_filename)), default=default)


def is_ours(filename: str) -> bool:
    return filename in (HIDDEN, "<string>") or "spark_torch_magic/runtime/" in filename


def register_source(filename: str, text: str, label: str = "") -> None:
    """Put a cell's source in `linecache`, where tracebacks and `inspect` find it."""
    # With no modification time, linecache never looks for the file.
    lines = [line + "\n" for line in text.removesuffix("\n").split("\n")]
    linecache.cache[filename] = (len(text), None, lines, filename)
    if label:
        cell_labels[filename] = label


def register_classes(texts: Mapping[str, str]) -> None:
    """Append the source of earlier cells' classes to the script's cached text, where `inspect` looks for them."""
    main = sys.modules["__main__"]
    if not texts or not main.__file__:
        return
    text = "".join(linecache.getlines(main.__file__))
    for name, source in texts.items():
        cls: Any = vars(main).get(name, object)
        if "__firstlineno__" in vars(cls):
            cls.__firstlineno__ = text.count("\n") + 1
        text += source + "\n"
    register_source(main.__file__, text)
