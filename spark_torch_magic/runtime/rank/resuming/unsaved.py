"""Points out what a loop carries from turn to turn in variables that its checkpoints do not hold."""

from __future__ import annotations

import itertools
import types
from collections.abc import Iterator
from typing import Any

from ...system.imports import is_a
from ...torch_internals import core
from . import call_sites
from . import state as kinds


class UnsavedValues:
    """Compares the variables of an outermost loop's frame with what they were as the loop began."""

    def __init__(self, frame: types.FrameType, iterable: Any, given: dict[str, Any]) -> None:
        self._frame = frame
        variables, raised = self._variables(), call_sites.incremented_names(frame.f_code)
        self._counters = {name: value for name, value in variables.items() if type(value) is int and name in raised}
        self._given = {name: given[name] for name in given if variables.get(name) is given[name]}
        is_cared_for = any(map(kinds.is_loader, given.values()))
        self._iterators = [
            name
            for name, value in variables.items()
            if _is_iterator(value) and not (is_cared_for or call_sites.reads_from(iterable, value))
        ]

    def _variables(self) -> dict[str, Any]:
        code, scope = self._frame.f_code, {**self._frame.f_globals, **self._frame.f_locals}
        return {name: scope[name] for name in (*code.co_names, *code.co_varnames, *code.co_cellvars) if name in scope}

    def notices(self, turns: int) -> Iterator[str]:
        """Each notice is given once. `turns` have been taken since the loop began."""
        variables = self._variables()
        while self._iterators:
            yield (
                f"resumable does not save the place of the iterator `{self._iterators.pop()}`. If the loop reads from "
                "it, a resume starts its data again. Loop over it instead: resumable(zip(range(steps), batches))."
            )
        for name in [name for name, value in self._given.items() if variables.get(name, value) is not value]:
            del self._given[name]
            yield (
                f"`{name}` is now another object than the one that resumable saves. Change it in place, keep it in a "
                "dict, or give it to an inner loop."
            )
        for name, first in list(self._counters.items()):
            if turns > 1 and type(now := variables.get(name)) is int and now == first + turns:
                del self._counters[name]
                yield f"`{name}` counts the turns and is not saved, so a resume sets it back. Pass it in a dict."


def _is_iterator(value: Any) -> bool:
    if type(value) is types.GeneratorType:
        return not value.gi_running and value.gi_frame is not None
    is_shards = is_a(value, "spark_torch_magic.runtime.data.stateful_loader", "LoaderIterator")
    return is_shards or issubclass(type(value), (itertools.cycle, core.loader_iterator_class()))
