"""The object that `resumable` returns, and the generator that a `for` loop gets from it."""

from __future__ import annotations

import contextlib
import numbers
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar

from ...system.durations import parse_duration
from ..uplink import current, uplink
from . import call_sites
from .loops import END
from .nest import Nest
from .state import can_restore_in_place
from .streams import is_generator

Item = TypeVar("Item")
_checked_sites: set[object] = set()


def _parse_every(every: Any) -> int | float | None:
    """Return a number of iterations as an int, and a duration as a float of seconds."""
    if every is None:
        return None
    if isinstance(every, numbers.Integral) and not isinstance(every, bool) and int(every) > 0:
        return int(every)
    is_duration = hasattr(every, "total_seconds") or (isinstance(every, str) and every.strip()[-1:].isalpha())
    with contextlib.suppress(ValueError):
        if is_duration and (seconds := parse_duration(every if isinstance(every, str) else every.total_seconds())) > 0:
            return seconds
    raise ValueError(
        f'every is a number of iterations, such as 500, or a duration, such as "90s" or "10m", not {every!r}.'
    )


class Resumable(Generic[Item]):
    """The items of an iterable that are not done yet. Each `for` loop over it is one resumable loop."""

    def __init__(self, iterable: Iterable[Item], every: Any, state: dict[str, Any]) -> None:
        if not (hasattr(type(iterable), "__iter__") or hasattr(type(iterable), "__getitem__")):
            raise TypeError(f"resumable takes what the loop iterates over, such as range(10), not {iterable!r:.60}.")
        for name, value in state.items():
            if not (can_restore_in_place(value) or is_generator(value)):
                raise TypeError(
                    f"resumable restores its state in place, and cannot do that for `{name}`, of the type "
                    f"{type(value).__name__}. Put it in a dict, and pass that: progress={{{name!r}: ...}}."
                )
        self._iterable, self._every, self._state = iterable, _parse_every(every), state

    def __len__(self) -> int:
        return len(self._iterable)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Item]:
        if (policy := current.checkpoint_policy()) is None:
            if uplink.current is not None:
                uplink.notify("resumable saves nothing, since this job has no --checkpoint-dir.")
            return iter(self._iterable)
        current.task.checkpoints = policy
        return self._run(policy)

    def _run(self, policy: Any) -> Iterator[Item]:
        frames = call_sites.consumers(sys._getframe())
        if is_new_site := (site := call_sites.site_of(frames)) not in _checked_sites:
            call_sites.refuse_counting_wrapper(frames)
            _checked_sites.add(site)
        for name in call_sites.unknown_wrappers(frames) if is_new_site else ():
            uplink.notify_or_print(
                f"The generator `{name}` is between resumable and the loop. If it reads ahead, a resume skips the "
                "items that it held. Put resumable outermost."
            )
        task, began_in = current.task, {frame.f_code for frame in frames[1:]}
        if is_outermost := task.loop is None:
            task.loop = Nest(policy, frames, self._iterable, self._state)
        nest: Nest = task.loop
        loop, ending = None, "exception"
        try:
            loop, item = nest.enter(self._iterable, self._every, self._state, frames)
            del frames
            while item is not END:
                yield item
                if not nest.is_open or loop not in nest.loops:
                    raise RuntimeError("A resumable loop cannot go on after its cell or its outer iteration has ended.")
                nest.end_iteration(loop)
                item = nest.next_item(loop)
            ending = "end"
            if is_outermost:
                nest.finish(ending)
        except GeneratorExit:
            if nest.is_open and loop in nest.loops:
                ending = call_sites.how_closed(sys._getframe(), began_in)
            try:
                if ending == "break" and loop is not None:
                    nest.finish(ending) if is_outermost else nest.end_iteration(loop)
                elif ending == "handler" and is_outermost:
                    nest.say_unfinished("from an `except` block")
            except BaseException as error:  # Python would only print it, so it is raised as the task ends.
                task.loop_error = error
            raise
        finally:
            if is_outermost:
                nest.close()
            elif loop is not None:
                nest.leave(loop, is_cut_short=ending not in ("end", "break"))


def _forget_loop() -> None:
    if current.task.loop is not None:
        current.task.loop.forget_in_child()
        current.task = current.RunningTask()


os.register_at_fork(after_in_child=_forget_loop)
