"""Stands in for a task's `NamespaceDiff` in a detached process, which has no notebook to compare the ranks with."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from ..runtime.protocol.control import Holdings
from .mirror import Mirror
from .namespace_diff import NamespaceDiff, Outline

last_holdings: list[Holdings] = []
_outcomes: dict[str, tuple[bool, set[str]]] = {}  # Whether each task's variables arrived, and the names that it bound.


class OutlinedDiff(NamespaceDiff):
    """Keeps what the ranks report for the kernel to settle, and refuses a task whose variables never came."""

    def __init__(self, mirror: Mirror, outline: Outline) -> None:
        super().__init__(mirror)
        self.holdings: Collection[Holdings] = ()
        self.is_whole = False
        self._outline = outline

    def commit(self, classes: Iterable[str]) -> None:
        self.mirror.pending.append(self)

    def missing(self) -> list[str]:
        missing = list(self._outline.missing)
        for each in self._outline.expected:
            has_loaded, bound = _outcomes.get(each.task, (False, set()))
            if each.name not in bound and (each.needs_binding if has_loaded else each.needs_loading):
                missing.append(each.name)
        return sorted(missing)

    def settle(self, holdings: Collection[Holdings], *, is_whole: bool) -> None:
        self.mirror.pending.remove(self)
        self.holdings, self.is_whole = list(holdings), is_whole
        last_holdings[:] = holdings or last_holdings
        self._surely_binds = self._outline.surely_binds
        _outcomes[self._outline.task] = self._outcome(holdings, is_whole)
