"""Refuses a loop that trains a model which its checkpoints do not hold, and points out what else they lack."""

from __future__ import annotations

import contextlib
import itertools
import types
from collections.abc import Iterator
from typing import Any

from ...system.imports import is_a
from ...torch_internals import core
from ..patches import torch_optimizers
from ..uplink import current, uplink
from . import call_sites
from . import state as kinds
from .ownership import Ownership


class UnsavedValues:
    """Compares the variables of an outermost loop's frame with what they were as the loop began."""

    def __init__(
        self, frame: types.FrameType, iterable: Any, given: dict[str, Any], state: kinds.State, ownership: Ownership
    ) -> None:
        self._frame, self._state, self._ownership = frame, state, ownership
        self._checked_optimizers: set[int] = set()
        variables, self._sums = self._variables(), call_sites.incremented_names(frame.f_code)
        # Where a namespace lasts, a float may be left over from an earlier run of the loop.
        is_fresh = frame.f_locals is not frame.f_globals or (uplink.current is not None and not current.task.is_kept)
        self._numbers = {
            name: value
            for name, value in variables.items()
            if (type(value) is int and name in self._sums)
            or (type(value) is float and is_fresh and name not in self._sums)
        }
        self._signs = {name: _sign(value) for name, value in variables.items() if _may_change_in_training(value)}
        self._given = {name: given[name] for name in given if variables.get(name) is given[name]}
        is_cared_for = any(map(kinds.is_loader, given.values()))
        self._iterators = [
            name
            for name, value in variables.items()
            if _is_iterator(value) and not (is_cared_for or call_sites.reads_from(iterable, value))
        ]
        torch_optimizers.listeners.append(self)

    def close(self) -> None:
        with contextlib.suppress(ValueError):
            torch_optimizers.listeners.remove(self)

    def before_step(self, optimizer: Any) -> None:
        """Raise at an optimizer's first step if a model from before the loop has its parameters, and is not saved."""
        if id(optimizer) in self._checked_optimizers:
            return
        self._checked_optimizers.add(id(optimizer))
        unsaved = set(map(id, kinds.parameters_of(optimizer))) - self._saved_tensors()
        for name, value in self._ownership.older_values() if unsaved else ():
            if kinds.is_model(value) and not unsaved.isdisjoint(map(id, value.parameters())):
                raise ValueError(
                    f"This loop trains `{name}`, which resumable does not save, so a rerun would lose its training. "
                    "Pass the model itself, and its optimizer: resumable(..., model=model, optimizer=optimizer)."
                )

    def after_step(self, _: object) -> None:
        pass

    def _saved_tensors(self) -> set[int]:
        return {*map(id, self._state.parameters().values()), *map(id, self._state.pinned.values())}

    def _variables(self) -> dict[str, Any]:
        code, scope = self._frame.f_code, {**self._frame.f_globals, **self._frame.f_locals}
        return {name: scope[name] for name in (*code.co_names, *code.co_varnames, *code.co_cellvars) if name in scope}

    def notices(self, iterations: int) -> Iterator[str]:
        """Each notice is given once. `iterations` have been taken since the loop began."""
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
        for name, first in list(self._numbers.items()):
            now = variables.get(name, first)
            is_count = type(first) is int and type(now) is int and iterations > 1 and now == first + iterations
            if is_count or (type(first) is float and type(now) is float and repr(now) != repr(first)):
                del self._numbers[name]
                yield f"`{name}` changes in the loop and is not saved, so a resume sets it back. Pass it in a dict."
        for name, sign in list(self._signs.items()):
            if (
                _may_change_in_training(value := variables.get(name))
                and not self._is_saved(value)
                and _sign(value) != sign
            ):
                del self._signs[name]
                yield f"`{name}` changes in the loop and is not saved, so a resume sets it back. Pass {name}={name}."

    def _is_saved(self, value: Any) -> bool:
        if kinds.is_model(value):
            return self._saved_tensors() >= set(map(id, value.parameters()))
        return any(value is each or id(value) in map(id, _parts(each)) for each in self._state.pinned.values())

    def notices_at_resume(self) -> Iterator[str]:
        """Call when the state has been restored."""
        variables = self._variables()
        if totals := sorted(name for name in self._sums if type(variables.get(name)) in (int, float)):
            yield (
                f"These sums are not saved, so they lack the iterations before the resume: `{'`, `'.join(totals)}`. To "
                "save one, keep it in a dict, and pass that to resumable."
            )


def _may_change_in_training(value: Any) -> bool:
    return kinds.is_stateful(value) and not kinds.is_loader(value)


def _parts(value: Any) -> list[Any]:
    """What a wrapper or a chain of schedulers holds, and so saves."""
    held = getattr(value, "__dict__", {}).values() if kinds.is_stateful(value) and not kinds.is_model(value) else ()
    parts = [part for each in held for part in (each if type(each) is list else [each]) if kinds.is_stateful(part)]
    return [each for each in parts if kinds.is_optimizer(each) == kinds.is_optimizer(value)]


def _sign(value: Any) -> object:
    """Something cheap that changes when training changes an object's state."""
    if kinds.is_model(value):
        return sum(core.write_count(each) for each in value.parameters() if not kinds.is_lazy(each))
    if kinds.is_optimizer(value):
        states = (each for state in value.state.values() for each in state.values() if kinds.is_tensor(each))
        return sum(1 + core.write_count(each) for each in states)
    attributes = getattr(value, "__dict__", {}).values()
    numbers = [repr(each) for each in attributes if type(each) in (int, float)]
    return numbers, [core.write_count(each) for each in attributes if kinds.is_tensor(each)]


def _is_iterator(value: Any) -> bool:
    if type(value) is types.GeneratorType:
        return not value.gi_running and value.gi_frame is not None
    is_shards = is_a(value, "spark_torch_magic.runtime.data.stateful_loader", "LoaderIterator")
    return is_shards or issubclass(type(value), (itertools.cycle, core.loader_iterator_class()))
