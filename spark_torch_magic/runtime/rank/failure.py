"""Describes a rank's exception the way a notebook would, without our frames."""

from __future__ import annotations

import itertools
import linecache
import pickle
import re
import traceback

from ..pickling import payload
from ..protocol.messages import Raised
from ..system import log, stacks
from ..system.stacks import StackFrame
from . import current, tensorflow_workers

_LOST_PEER = re.compile(
    r"Connection (closed|reset) by (remote )?peer|Connection was likely closed|remote process exited"
    r"|Watchdog caught collective operation timeout"
    r"|(gloo|c10d).*(Broken pipe|Connection refused|Socket closed|(Read|Write) error)"
    r"|Collective ops is aborted|\[/job:worker/replica:0/task:\d+\].*(unavailable|Socket closed)",
    re.IGNORECASE | re.DOTALL,
)
_MOST_PICKLED_BYTES = 16 << 20
_MOST_MESSAGE_CHARACTERS = 20_000
_MOST_CHAINED = 10
_FRAMES_AT_EACH_END = 30


def describe(error: BaseException, rank: int) -> Raised:
    pickled = b""
    with log.ignoring(pickle.PicklingError, payload.TooLarge, doing="pickling an exception"):
        context = payload.Context(originals=current.task.manifest.originals)
        pickled = payload.dumps(error, context, _MOST_PICKLED_BYTES)
    summary = _summary(error)
    text = _format_chain(error, _MOST_CHAINED)
    if tensorflow_workers.is_keras_3_failure(summary, [frame.filename for frame in _frames(error)]):
        summary, text = (f"{each}\n\n{tensorflow_workers.KERAS_3_ADVICE}" for each in (summary, text))
    from_a_collective = isinstance(error, RuntimeError) or type(error).__module__.startswith("tensorflow")
    return Raised(
        rank=rank,
        summary=summary,
        traceback=text,
        where=stacks.locate(_frames(error), stacks.cell_labels),
        pickled=pickled,
        lost_peer=from_a_collective and bool(_LOST_PEER.search(summary[:2000])),
    )


def _summary(error: BaseException) -> str:
    text = "".join(traceback.format_exception_only(error)).rstrip()
    text = re.sub(r"^spark_torch_magic\.[\w.]+\.", "", text)  # Those modules are private.
    if len(text) > _MOST_MESSAGE_CHARACTERS:
        text = text[:_MOST_MESSAGE_CHARACTERS] + " [cut]"
    return text.encode(errors="backslashreplace").decode()


def _frames(error: BaseException) -> list[StackFrame]:
    found = [
        StackFrame(code.co_filename, line or 0, getattr(code, "co_qualname", code.co_name))
        for code, line in ((frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__))
    ]
    return stacks.without_ours(found)


def _format_chain(error: BaseException, depth: int) -> str:
    parts = []
    if depth and error.__cause__ is not None:
        parts.append(_format_chain(error.__cause__, depth - 1))
        parts.append("The above exception was the direct cause of the following exception:")
    elif depth and error.__context__ is not None and not error.__suppress_context__:
        parts.append(_format_chain(error.__context__, depth - 1))
        parts.append("During handling of the above exception, another exception occurred:")
    shown = []
    for frame, repeats in itertools.groupby(_frames(error)):
        more = len(list(repeats)) - 1
        shown.append(_format_frame(frame) + (f"\n[the same frame {more} more times]" if more else ""))
    if (skipped := len(shown) - 2 * _FRAMES_AT_EACH_END) > 0:
        shown[_FRAMES_AT_EACH_END:-_FRAMES_AT_EACH_END] = [f"[{skipped} more frames]"]
    parts += [*shown, _summary(error)]
    if depth and type(error).__name__.endswith("ExceptionGroup"):
        parts += [_format_chain(member, 0) for member in getattr(error, "exceptions", ())[:_MOST_CHAINED]]
    return "\n\n".join(parts)


def _format_frame(frame: StackFrame) -> str:
    lines = [frame.heading(stacks.cell_labels)]
    before = 2 if frame.is_users else 0
    for number in range(max(1, frame.line - before), frame.line + 1):
        if text := linecache.getline(frame.filename, number):
            margin = f"---> {number}" if number == frame.line else str(number)
            lines.append(f"{margin:>9} {text.rstrip():.300}")
    return "\n".join(lines)
