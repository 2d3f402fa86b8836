"""Reads from the frames around a `resumable` loop what Python does not tell an iterator."""

from __future__ import annotations

import dis
import gc
import hashlib
import inspect
import itertools
import types
from collections.abc import Iterator
from typing import Any

from ...system.imports import is_a

# `break` and `return` drop a loop's iterator with one of these, which cannot raise.
_DROPS_ITERATOR = ("POP_TOP", "POP_ITER")
_COUNTING_ITERATORS = (enumerate, zip, itertools.islice)
_PROGRESS_BARS = ("tqdm", "rich", "fastprogress")
_MOST_ITEMS_SEARCHED = 32
_MOST_OBJECTS_SEARCHED = 2000


def consumers(frame: types.FrameType | None) -> list[types.FrameType]:
    """A generator's frame, those of the generators that it feeds, such as tqdm's, and then the frame with the loop."""
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back if frame.f_code.co_flags & inspect.CO_GENERATOR else None
    return frames


def site_of(frames: list[types.FrameType]) -> tuple[types.CodeType, int]:
    return frames[-1].f_code, frames[-1].f_lineno


def fingerprint(code: types.CodeType) -> str:
    """A digest of the names that code uses, which changing a number leaves alone."""
    return hashlib.sha256(" ".join(sorted({*code.co_names, *code.co_varnames})).encode()).hexdigest()[:12]


def incremented_names(code: types.CodeType) -> set[str]:
    """The variables that code has a `+=` for."""
    pairs = itertools.pairwise(dis.get_instructions(code))
    stores = (store for add, store in pairs if add.opname == "INPLACE_ADD" or add.argrepr == "+=")
    return {each.argval[0] if type(each.argval) is tuple else each.argval for each in stores}


def how_closed(closing: types.FrameType, began_in: set[types.CodeType]) -> str:
    """Why a generator is being closed, which Python does not show it.

    It is "break" for `break` or `return`, "handler" for one of those in an `except` block, and otherwise "exception".
    """
    for frame in consumers(closing)[1:]:
        code, offset = frame.f_code, frame.f_lasti
        if code in began_in and dis.opname[code.co_code[offset]] in _DROPS_ITERATOR:
            line_start = max(start for start, _ in dis.findlinestarts(code) if start <= offset)
            return "handler" if dis.opmap["POP_EXCEPT"] in code.co_code[line_start:offset:2] else "break"
    return "exception"


def unknown_wrappers(frames: list[types.FrameType]) -> list[str]:
    """The generators between ours and the loop, other than progress bars."""
    packages = ((each, str(each.f_globals.get("__name__")).partition(".")[0]) for each in frames[1:-1])
    return [frame.f_code.co_name for frame, package in packages if package not in _PROGRESS_BARS]


def refuse_counting_wrapper(frames: list[types.FrameType]) -> None:
    """Raise if `enumerate` or the like reads from these generators, since it would count from 0 after a resume."""
    for each in gc.get_objects():
        if type(each) in _COUNTING_ITERATORS:
            parts = gc.get_referents(each)
            parts += [item for part in parts if type(part) is tuple for item in part]
            if any(type(part) is types.GeneratorType and part.gi_running and part.gi_frame in frames for part in parts):
                name = type(each).__name__
                raise ValueError(
                    f"{name}(resumable(...)) would start again from its first item after a resume. Put resumable "
                    f"outermost: resumable({name}(...))."
                )


def variables(frames: list[types.FrameType]) -> dict[str, Any]:
    """The loop's variables by name, with the attributes of `self` and the items of small dicts, lists and tuples."""
    scope = {**frames[-1].f_globals, **frames[-1].f_locals}
    named = {name: value for name, value in scope.items() if not name.startswith("_") and name not in ("In", "Out")}
    named |= {f"self.{name}": value for name, value in getattr(scope.get("self"), "__dict__", {}).items()}
    return named | {f"{name}[{key!r}]": item for name, value in named.items() for key, item in _few_items(value)}


def _few_items(value: Any) -> Iterator[tuple[Any, Any]]:
    if type(value) in (dict, list, tuple) and len(value) <= _MOST_ITEMS_SEARCHED:
        items = value.items() if type(value) is dict else enumerate(value)
        yield from ((key, item) for key, item in items if type(key) in (str, int))


def reads_from(iterable: Any, loader: Any) -> bool:
    """Whether an iterable is this loader, or wraps it as `enumerate` and tqdm do."""
    # A DataLoader's iterator refers to its batch sampler, and not to the loader.
    is_torchs = is_a(loader, "torch.utils.data", "DataLoader")
    wanted = {id(loader), id(loader.batch_sampler or loader.dataset) if is_torchs else id(loader)}
    pending = [iterable]
    for each in itertools.islice(pending, _MOST_OBJECTS_SEARCHED):
        if id(each) in wanted:
            return True
        if not isinstance(each, type | types.ModuleType | types.FunctionType):
            pending += gc.get_referents(each)[: 4 * _MOST_ITEMS_SEARCHED]
    return False
