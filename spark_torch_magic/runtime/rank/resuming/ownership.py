"""Decides for how long each value that was given to a loop of a nest is part of its checkpoints."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from ..uplink import uplink
from . import state as kinds
from .streams import is_generator


class Ownership:
    """An inner loop's value lasts for one iteration of its outer loop, unless a variable held it before the nest began.

    Then the nest adopts it, since a finished run must restore it without starting that inner loop.
    """

    def __init__(self, state: kinds.State, variables: dict[str, Any]) -> None:
        self.owners: dict[str, list[int]] = {}  # For each value, the ordinals of the inner loops that it came with.
        self.adopted: dict[str, str] = {}  # The variable of each adopted value.
        self._state = state
        self._older = {name: _reference(each) for name, each in variables.items() if kinds.can_restore_in_place(each)}
        self._dropped: list[Callable[[], Any]] = []

    def add(self, given: dict[str, Any], ordinals: list[int]) -> list[str]:
        """Take the values of the loop with these ordinals, and return the names of those that are not adopted."""
        names = []
        for keyword, value in given.items():
            if is_generator(value) or any(value is each for each in self._state.values.values()):
                continue
            variable = next((name for name, get in self._older.items() if ordinals and get() is value), None)
            name = self._state.add(keyword, value)
            self.owners[name] = [] if variable else ordinals
            if variable:
                self.adopted[name] = variable
                continue
            names.append(name)
            if any(get() is value for get in self._dropped):
                uplink.notify_or_print(
                    f"`{keyword}` outlives the inner loop that it is given to, so a finished run will not restore it. "
                    "Give it to the outermost resumable."
                )
        return names

    def older_values(self) -> list[tuple[str, Any]]:
        """The variables from before the nest began, with what they held then if that is still alive."""
        return [(name, get()) for name, get in self._older.items()]

    def adopt_again(self, adopted: dict[str, str]) -> list[str]:
        """Take the values that a checkpoint's nest had adopted, and return the names of those that were found."""
        for name, variable in adopted.items():
            if (value := self._older.get(variable, lambda: None)()) is not None and name not in self._state.values:
                self.adopted[self._state.add(name, value)], self.owners[name] = variable, []
        return list(self.adopted)

    def drop(self, names: list[str]) -> bool:
        """Forget these values, and return whether there was a model among them."""
        values = [self._state.values[name] for name in names]
        self._dropped = [_reference(each) for each in values if kinds.is_stateful(each)]
        self._state.drop(names)
        return any(map(kinds.is_model, values))


def _reference(value: Any) -> Callable[[], Any]:
    """A weak reference if there can be one, so that a model which the user replaces is freed."""
    return weakref.ref(value) if hasattr(type(value), "__weakref__") else lambda: value
