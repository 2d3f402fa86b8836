"""Tracks which notebook variables kept ranks have, and which side has changed each since they were last in sync.

For each name, the kernel keeps a `Baseline`: a fingerprint of the notebook's value at the moment when it was sent to
the ranks, bound by the ranks, or fetched from them. If the notebook variable has not changed since, the ranks keep
their copy.
"""

from __future__ import annotations

import copy
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass, field
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ..paths import working_folder
from ..runtime.protocol.control import Holdings
from ..runtime.rank.kept import training_state
from ..runtime.system.imports import is_a
from . import definitions, fingerprint, forward_writes, history
from .fingerprint import Fingerprint
from .function_reads import FunctionReads
from .notebook import Notebook

if TYPE_CHECKING:
    from .namespace_diff import NamespaceDiff

# No value has this fingerprint.
_NEVER_SENT = Fingerprint(b"")
# What another kernel takes over with detached ranks.
_SETS = ("names", "trained", "globals_read", "classes")
_PLAIN = ("labels", "texts", "cwd", "may_pause")


@dataclass(eq=False)
class Baseline:
    """A notebook variable as it was when the ranks' copy was last up to date. It holds models only weakly."""

    is_same_object: Callable[[object], bool]
    trainable_parts: list[weakref.ref[Any]]
    fingerprint: Fingerprint
    is_copy: bool  # The ranks' value is a copy of this object, so variables that contain it can share it there.
    is_from_ranks: bool = False  # The ranks' own code bound the name.
    is_fetched: bool = False  # The notebook got this value through `--out`.
    is_inherited: bool = False  # The ranks' value is from an earlier kernel, may differ, and has won over this one.
    differs_from_ranks: bool = False  # It is known to.
    portable_digest: str = ""  # Of a definition or constant that detached ranks have too.
    is_void: bool = False  # A queued cell was expected to send or bind the name, and did not.
    edited: set[str] = field(default_factory=set)  # Attributes that both a forward pass and a cell write.

    @staticmethod
    def of(value: object, taken: Fingerprint, *, is_copy: bool, is_from_ranks: bool = False) -> Baseline:
        parts = list(map(weakref.ref, _trainable_parts(value)))
        return Baseline(_identity_test(value), parts, taken, is_copy, is_from_ranks)

    def is_same_model_as(self, value: object) -> bool:
        """Whether a value is this one, a wrapper around it such as `torch.compile(model)`, or a part of it."""
        ours, theirs = {id(each()) for each in self.trainable_parts}, set(map(id, _trainable_parts(value)))
        return self.is_same_object(value) or bool(ours and theirs and (ours <= theirs or theirs <= ours))


def _trainable_parts(value: object) -> list[Any]:
    """List the layers, optimizers and the like in a value.

    Layers stand for their parameters, because torch cannot swap a parameter that has a weak reference.
    """
    parts = []
    for each in training_state.objects_in(value):
        parts += (
            [layer for layer in each.modules() if list(layer.parameters(recurse=False))]
            if is_a(each, "torch.nn", "Module")
            else [each]
        )
    return parts


def _identity_test(value: object) -> Callable[[object], bool]:
    """Return a test for "is this the same object", which does not keep the object alive."""
    try:
        reference = weakref.ref(value)
    except TypeError:
        address = id(value)
        return lambda other: id(other) == address
    return lambda other: reference() is other


class Mirror:
    """The kernel's record of the namespace of one set of kept ranks."""

    def __init__(self, notebook: Notebook, shares_files: bool) -> None:
        self.notebook = notebook
        self.shares_files = shares_files
        self.names: set[str] = set()  # Names on any rank, or about to be bound there by a queued cell.
        self.baselines: dict[str, Baseline] = {}
        self.trained: set[str] = set()  # Models, optimizers and the like that the ranks changed after their baseline.
        self.holds: dict[str, tuple[str, ...]] = {}  # For a wrapper or optimizer on the ranks, the names of its models.
        self.globals_read: set[str] = set()  # By any function on the ranks.
        self.globals_read_by: dict[str, set[str]] = {}  # The same, for each named function or class.
        self.function_reads = FunctionReads()
        self.without_code: set[str] = set()  # Names whose values on the ranks hold no code but their own.
        self.classes: set[str] = set()  # Classes defined by cells that ran on the ranks.
        # Names from an earlier kernel that this notebook has not had yet, and whether each was a copy of that one's.
        self.inherited: dict[str, bool] = {}
        self.originals: list[Any] = []
        self.first_lines: dict[str, set[int]] = {}  # By cell file name, where each function sent so far begins.
        self.labels: dict[str, str] = {}
        self.texts: dict[str, str] = {}
        self.environment, self.cwd = dict(os.environ), working_folder()
        self.may_pause = False
        self.known_facts: set[Hashable] = set()  # See `NamespaceDiff.is_news`.
        self.pending: list[NamespaceDiff] = []  # Of the tasks that are queued or running.
        self.lock = threading.RLock()
        self.is_detached = False
        self._digests: dict[str, str] = {}  # Of the inherited values.
        self._may_have_trained = False  # A task of the earlier kernel was still running.
        self._set_in_this_cell: set[str] = set()
        self._stop_watching: Callable[[], None] = lambda: None

    def watch_cells(self) -> None:
        self._stop_watching = self.notebook.after_each_cell(self._after_cell)

    def close(self) -> None:
        self._stop_watching()

    def export(self) -> dict[str, Any]:
        """Describe the ranks' namespace in JSON's types, for a later kernel to `inherit`."""
        with self.lock:
            copies = {**self.inherited, **{name: each.is_copy for name, each in self.baselines.items()}}
            unsure = {name for each in self.pending for name in each.assumed_names}
            return {
                **{name: sorted(getattr(self, name)) for name in _SETS},
                **{name: copy.copy(getattr(self, name)) for name in _PLAIN},
                "holds": self.holds,
                "globals_read_by": {name: sorted(reads) for name, reads in self.globals_read_by.items()},
                "function_reads": self.function_reads.export(),
                "copies": [name for name, is_copy in copies.items() if is_copy],
                "digests": {name: self._digests.get(name, "") for name in self.inherited}
                | {name: each.portable_digest for name, each in self.baselines.items() if name not in unsure},
            }

    def inherit(self, exported: dict[str, Any], holdings: Collection[Holdings], *, is_busy: bool) -> None:
        """Take over an earlier kernel's account, and correct it by what the ranks last reported."""
        vars(self).update({name: set(exported[name]) for name in _SETS} | {name: exported[name] for name in _PLAIN})
        self.holds = {name: tuple(others) for name, others in exported["holds"].items()}
        self.globals_read_by = {name: set(reads) for name, reads in exported["globals_read_by"].items()}
        self.function_reads = (
            FunctionReads.inherit(exported["function_reads"])
            if "function_reads" in exported
            else FunctionReads(indirect=set(self.globals_read))
        )
        self.names = set(self.names if is_busy else ()).union(*(each.names for each in holdings))
        self.trained = self.trained.union(*(each.trained for each in holdings))
        self.holds |= {name: others for each in holdings for name, others in each.holds.items()}
        self.inherited = {name: name in exported["copies"] for name in self.names}
        self._may_have_trained, self._digests = is_busy, exported["digests"]

    def match_inherited(self) -> None:
        """Let the ranks' values win over the first that this notebook gives the same names, by rerunning its cells."""
        with self.lock:
            for name, is_copy in list(self.inherited.items()):
                if self.notebook.has(name) and not isinstance(value := self.notebook.namespace[name], ModuleType):
                    self.set(name, baseline := self.baseline_of(value, is_copy=is_copy))
                    baseline.portable_digest = theirs = self._digests.pop(name, "")
                    baseline.differs_from_ranks = bool(theirs) and theirs != definitions.portable_digest(value)
                    baseline.is_inherited = not theirs or baseline.differs_from_ranks
                    if self._may_have_trained and baseline.trainable_parts:
                        self.trained.add(name)

    def unique_title(self, source: str, cell: str) -> str:
        """Return the file name for this source in tracebacks: `cell`, or `cell #2` and so on if another source has it.

        Names clash when one cell runs several jobs, and under nbval, which gives every cell the same number.
        """
        titles = (cell if number == 1 else f"{cell} #{number}" for number in itertools.count(1))
        return next(title for title in titles if self.texts.get(title, source) == source)

    def baseline_of(self, value: object, *, is_copy: bool) -> Baseline:
        return Baseline.of(value, fingerprint.take(value, self.shares_files)[0], is_copy=is_copy, is_from_ranks=True)

    def set(self, name: str, baseline: Baseline | None) -> None:
        with self.lock:
            if baseline is None:
                self.baselines.pop(name, None)
            else:
                self.baselines[name] = baseline
                self.inherited.pop(name, None)
                self._set_in_this_cell.add(name)

    def record_fetched(self, copies: Collection[str], lists: Iterable[str]) -> None:
        """Record the names just fetched by `--out` and `--gather`, so that the next cell does not send them back."""
        self.trained.difference_update(copies)
        for name, is_copy in {**dict.fromkeys(copies, True), **dict.fromkeys(lists, False)}.items():
            self.set(name, baseline := self.baseline_of(self.notebook.namespace.get(name), is_copy=is_copy))
            baseline.is_fetched = is_copy

    def record_other_results(self, names: Iterable[str]) -> None:
        """Record that another job has bound these names in the notebook, so they no longer match the ranks' values."""
        for name in filter(self.names.__contains__, names):
            self.set(name, Baseline.of(self.notebook.namespace.get(name), _NEVER_SENT, is_copy=False))

    def _after_cell(self, source: str, failed_line: int | None) -> None:
        """Drop the baselines of the names that an ordinary cell has assigned, so that they are sent again.

        A fingerprint cannot show that a name was assigned the value that it already had, as when `step = 0` is run
        again.
        """
        with self.lock:
            set_by_us, self._set_in_this_cell = self._set_in_this_cell, set()
            if not (source and self.baselines):
                return
            namespace = self.notebook.namespace
            for name in history.surely_bound(source, failed_line) - set_by_us:
                if not training_state.objects_in(namespace.get(name)):  # `model = model.to("cpu")` is no change.
                    self.baselines.pop(name, None)
            for name, baseline in self.baselines.items() if (written := history.attributes_written(source)) else ():
                baseline.edited |= written & forward_writes.written_in_model(namespace.get(name))
