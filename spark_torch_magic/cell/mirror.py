"""What kept ranks have of the notebook's names, so that the latest write to each wins.

For each name, the kernel remembers the notebook's value at the moment when the ranks' became the latest: when it was
sent, bound there, or brought back. While the notebook's is still that value, the ranks' stands.
"""

from __future__ import annotations

import dataclasses
import itertools
import os
import threading
import types
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from ..runtime.pickling.manifest import Part
from ..runtime.protocol.control import Holdings
from ..runtime.rank.notebook_objects import own_object
from ..runtime.system.imports import is_a
from . import bytecode, fingerprint, history
from .fingerprint import Fingerprint
from .notebook import Notebook

_NEVER_SHARED = (types.ModuleType, int, float, complex, str, bytes, type(None))
_RUN_AT_ONCE = ("<listcomp>", "<dictcomp>", "<setcomp>")


@dataclass(eq=False)
class _Baseline:
    """The notebook's value of one name, when the ranks' was last up to date."""

    is_same_object: Callable[[object], bool]
    fingerprint: Fingerprint
    is_copy: bool  # The ranks' value stands for this very object, so others that refer to it can share it there.
    is_ranks_write: bool = False
    is_void: bool = False  # Its cell was queued, and then did not send or bind the name after all.


def _identity(value: object) -> Callable[[object], bool]:
    """Recognise an object without keeping it alive: it may be a model that the user deletes."""
    try:
        reference = weakref.ref(value)
    except TypeError:
        address = id(value)
        return lambda other: id(other) == address
    return lambda other: reference() is other


@dataclass(eq=False)
class _OnRanks:
    """Is loaded as the object that a rank has already."""

    name: str
    path: str | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return own_object, (self.name, self.path)


class Mirror:
    """The kernel's record of one set of kept ranks' namespace."""

    def __init__(self, notebook: Notebook, shares_files: bool) -> None:
        self.notebook = notebook
        self.shares_files = shares_files
        self.names: set[str] = set()  # On any rank, or about to be bound there by a queued cell.
        self.baselines: dict[str, _Baseline] = {}
        self.read_by_functions: set[str] = set()
        self.classes: set[str] = set()  # Those that the ranks' own cells have defined.
        self.originals: list[Any] = []
        self.first_lines: dict[str, set[int]] = {}  # Of the functions sent so far, by their cell's file name.
        self.labels: dict[str, str] = {}
        self.texts: dict[str, str] = {}
        self.environment, self.cwd = dict(os.environ), os.getcwd()
        self.may_pause = False
        self.pending: list[Delivery] = []
        self.lock = threading.RLock()
        self._set_in_this_cell: set[str] = set()
        self._stop_watching: Callable[[], None] = lambda: None

    def watch_cells(self) -> None:
        self._stop_watching = self.notebook.after_each_cell(self._after_cell)

    def close(self) -> None:
        self._stop_watching()

    def title_for(self, source: str, cell: str) -> str:
        """Name a cell's code apart from earlier code. One cell may run several jobs, and nbval numbers all alike."""
        titles = (cell if number == 1 else f"{cell} #{number}" for number in itertools.count(1))
        return next(title for title in titles if self.texts.get(title, source) == source)

    def baseline_of(self, value: object, *, is_copy: bool) -> _Baseline:
        return _Baseline(_identity(value), fingerprint.take(value, self.shares_files)[0], is_copy, is_ranks_write=True)

    def set(self, name: str, baseline: _Baseline | None) -> None:
        with self.lock:
            if baseline is None:
                self.baselines.pop(name, None)
            else:
                self.baselines[name] = baseline
                self._set_in_this_cell.add(name)

    def note_brought_back(self, copies: Iterable[str], lists: Iterable[str]) -> None:
        """Say that `--out` and `--gather` have just bound these names, which is no change of the notebook's."""
        for name, is_copy in {**dict.fromkeys(copies, True), **dict.fromkeys(lists, False)}.items():
            self.set(name, self.baseline_of(self.notebook.namespace.get(name), is_copy=is_copy))

    def _after_cell(self, source: str, failed_line: int | None) -> None:
        """Only a cell's text shows a name being bound to the object that it had, as `step = 0` is when run again."""
        with self.lock:
            own, self._set_in_this_cell = self._set_in_this_cell, set()
            for name in history.surely_bound(source, failed_line) - own if source and self.baselines else ():
                self.baselines.pop(name, None)


class Delivery:
    """What one task sends to kept ranks, and what it takes for granted there. `forced` are the names of `--in`."""

    def __init__(self, mirror: Mirror, forced: Collection[str] = ()) -> None:
        self.mirror = mirror
        self.edits: dict[str, dict[Part, Any]] = {}
        self.changed_in_place: list[str] = []
        self.notices: list[str] = []
        self._forced = forced
        self._namespace = mirror.notebook.namespace
        self._taken: dict[str, tuple[Fingerprint, set[int]]] = {}
        self._relied_on: dict[str, _Baseline] = {}
        self._sent: dict[str, _Baseline] = {}
        self._written: dict[str, _Baseline] = {}
        self._previous: dict[str, _Baseline | None] = {}
        self._binds: Collection[str] = ()
        self._surely_binds: Collection[str] = ()
        self._codes: list[types.CodeType] = []
        self._definitions: list[str] = []

    def _take(self, name: str) -> tuple[Fingerprint, set[int]]:
        if name not in self._taken:
            self._taken[name] = fingerprint.take(self._namespace[name], self.mirror.shares_files)
        return self._taken[name]

    def is_on_ranks(self, name: str) -> bool:
        """Whether the ranks' value of one of the notebook's names is the latest."""
        baseline, value = self.mirror.baselines.get(name), self._namespace[name]
        if name in self._forced or baseline is None or not baseline.is_same_object(value):
            return False
        if isinstance(value, types.ModuleType) and not baseline.is_ranks_write:
            return False  # It is only a name, and this code may need further submodules.
        now = self._take(name)[0]
        if now != baseline.fingerprint:
            if now.digest != baseline.fingerprint.digest or not baseline.is_copy:
                return False
            # `model.eval()` or a new learning rate must not cost the ranks their wrapped model, or their momentum.
            before, parts = dict(baseline.fingerprint.parts), fingerprint.parts_of(value)
            changed = [part for part, mark in now.parts if before.get(part) != mark]
            self.edits[name] = {
                part: parts[part].detach() if part.kind == "tensor" else parts[part] for part in changed
            }
            self._sent[name] = dataclasses.replace(baseline, fingerprint=now)
        self._relied_on[name] = baseline
        return True

    def send(self, name: str) -> list[tuple[object, object]]:
        """Note that a name is sent. Returns the objects in it that the ranks have already, each with its stand-in."""
        value, (now, inside) = self._namespace[name], self._take(name)
        earlier = self.mirror.baselines.get(name)
        if earlier and earlier.is_copy and earlier.is_same_object(value) and name not in self._forced:
            self.changed_in_place.append(name)
        self._sent[name] = _Baseline(_identity(value), now, is_copy=True)
        if name in self._forced:
            inside = inside - {id(part) for part, _ in _parts_of(value)}
        shared: dict[int, tuple[object, object]] = {}
        for other, baseline in self.mirror.baselines.copy().items():
            is_model = is_a(self._namespace.get(other), "torch.nn", "Module")
            if other != name and (baseline.is_copy or is_model) and other in self._namespace:
                found = [(part, path) for part, path in _parts_of(self._namespace[other]) if id(part) in inside]
                if found and self.is_on_ranks(other) and baseline.is_copy:
                    shared.update({id(part): (part, _OnRanks(other, path)) for part, path in found})
                elif found and self.is_on_ranks(other):
                    self.notices.append(
                        f"`{name}` holds parts of the notebook's `{other}`, and the ranks have made another `{other}` "
                        f"since. Make `{name}` on the ranks, or first bring theirs back with --out {other}."
                    )
        return list(shared.values())

    def ranks_class(self, kind: type) -> tuple[Any, ...] | None:
        """How to refer to a class that came from the ranks. A copy would overwrite their methods with frozen ones."""
        name = kind.__qualname__
        is_theirs = (
            kind.__module__ == "__main__" and name in self.mirror.classes and self._namespace.get(name) is not kind
        )
        return (own_object, (name, None)) if is_theirs else None

    def also_read(self, reads: Iterable[str]) -> list[str]:
        """The names that code already on the ranks may read, if a task that reads these can reach any such code."""
        reaches_code = any(
            name in self.mirror.names
            and not (name in self._namespace and isinstance(self._namespace[name], _NEVER_SHARED))
            for name in reads
        )
        return sorted(self.mirror.read_by_functions) if reaches_code else []

    def note_code(self, cell: types.CodeType | None, functions: Iterable[types.CodeType], named: Iterable[str]) -> None:
        """Give the task's own code, that of the functions which it sends, and the names of the definitions sent."""
        self._codes = [*(_functions_in(cell) if cell else ()), *functions]
        self._definitions = [name for name in named if name.isidentifier()]

    def note_binds(self, binds: Collection[str], surely: Collection[str]) -> None:
        """Give the names that the task may bind, which then outdate the notebook's values as they are now."""
        self._binds, self._surely_binds = {*binds}.union(*map(bytecode.global_writes, self._codes)), surely
        for name in filter(self.mirror.notebook.has, self._binds):
            value, earlier = self._namespace[name], self._sent.get(name) or self._relied_on.get(name)
            # `model = DDP(model)` is still that model.
            is_copy = bool(earlier and earlier.is_copy and is_a(value, "torch.nn", "Module"))
            self._written[name] = _Baseline(_identity(value), self._take(name)[0], is_copy, is_ranks_write=True)

    def commit(self, classes: Iterable[str]) -> None:
        """Count on this task from now on, as it is about to be queued."""
        mirror = self.mirror
        with mirror.lock:
            for name, baseline in {**self._sent, **self._written}.items():
                self._previous[name] = mirror.baselines.get(name)
                mirror.set(name, baseline)
            mirror.read_by_functions.update(self._definitions, *map(bytecode.global_reads, self._codes))
            mirror.classes.update(classes)
            mirror.names = mirror.names.union(self._sent, self._binds)
            mirror.pending.append(self)
        self._taken.clear()

    def missing(self) -> list[str]:
        """The names that an earlier queued task was to send or bind, and has not."""
        return sorted(name for name, baseline in self._relied_on.items() if baseline.is_void)

    def settle(self, holdings: Collection[Holdings], *, is_whole: bool) -> None:
        """Correct the record by what the ranks report, which is nothing if the task never ran."""
        mirror, bound = self.mirror, set(self._surely_binds if is_whole else ()).union(*(h.rebound for h in holdings))
        has_loaded = bool(holdings) and all(each.has_loaded for each in holdings)
        with mirror.lock:
            mirror.pending.remove(self)
            for name, previous in self._previous.items():
                assumed = self._written.get(name) or self._sent[name]
                actual = assumed if name in bound else self._sent.get(name, previous) if has_loaded else previous
                if actual is not assumed:
                    assumed.is_void = actual is None or actual.fingerprint != assumed.fingerprint
                    if mirror.baselines.get(name) is assumed:
                        mirror.set(name, None if actual is None or actual.is_void else actual)
            if not holdings:
                return
            for name in self._written.keys() & {name for each in holdings for name in each.other_models}:
                self._written[name].is_copy = False
            for name in bound - self._previous.keys() - set(self._binds):  # As through `globals()`.
                if mirror.notebook.has(name):
                    mirror.set(name, mirror.baseline_of(self._namespace.get(name), is_copy=False))
            mirror.names = {name for each in holdings for name in each.names}.union(
                *({*each._sent, *each._binds} for each in mirror.pending)
            )
            for name in mirror.baselines.keys() - mirror.names:
                del mirror.baselines[name]


def _parts_of(value: Any) -> Iterator[tuple[object, str | None]]:
    """What other variables can share of this one: itself and, by their paths, a model's layers and tensors."""
    if is_a(value, "torch.nn", "Module"):
        for listing in (value.named_modules, value.named_parameters, value.named_buffers):
            yield from ((part, path) for path, part in listing())
    elif not issubclass(type(value), _NEVER_SHARED):
        yield value, None


def _functions_in(code: types.CodeType) -> Iterator[types.CodeType]:
    for nested in code.co_consts:
        if isinstance(nested, types.CodeType):
            yield from _functions_in(nested) if nested.co_name in _RUN_AT_ONCE else [nested]
