"""Stores the notebook's classes and functions for a detached job, whose results refer to them only by their index.

Another kernel uses its own definition of that name, if it and its helpers have the same code, and otherwise a copy.
"""

from __future__ import annotations

import enum
import hashlib
import sys
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ..runtime.pickling import payload
from ..runtime.system import log
from ..runtime.system.sizes import format_size
from .bytecode import references

_LARGEST_GLOBAL = 16 << 20
_SIMPLE = (bool, int, float, complex, str, bytes, type(None), type(...))
_DEEPEST = 12
_LONGEST_CONSTANT = 1500
# Python and pickle add these to a class as it is used, or they say only where it was written.
_INCIDENTAL = {"__dict__", "__weakref__", "__slotnames__", "__annotations__", "__firstlineno__", "__doc__"}


def store(folder: Path, originals: Sequence[Any], first: int, namespace: dict[str, Any]) -> None:
    """Write the definitions from index `first` on. Earlier kernels have written those before it."""
    own, path = list(originals[first:]), folder / f"definitions-{first}.bin"
    listed = [(name, digest) for name, digest, _ in describe(own, namespace)]
    draft = path.with_name(f".{path.name}")
    for copies in (own, None):
        with log.ignoring(payload.Unsendable, doing="copying the notebook's classes"), draft.open("wb") as file:
            writer = _CopyWriter(file, namespace, originals)
            writer.add("listed", listed)
            writer.add("copies", copies)
            writer.add("left out", sorted(writer.left_out))
            writer.finish()
            break
    draft.replace(path)


def describe(originals: Sequence[Any], namespace: dict[str, Any]) -> tuple[tuple[str, str, bool], ...]:
    """Return each definition's name, the hash of its code, and whether it is a class."""
    return tuple(
        (each.__qualname__, _digest_with_helpers(each, namespace), isinstance(each, type)) for each in originals
    )


def value_digest(value: object, namespace: dict[str, Any]) -> str:
    """Hash a value's contents, and the code of the notebook's definitions in it, in the same way in every kernel."""
    writer = _HashingWriter(digest := hashlib.sha256(), namespace)
    writer.add("", value)
    writer.finish()
    return digest.hexdigest()[:32]


class _HashingWriter(payload.Writer):
    """Pickles into a hash. A function's pickle would have its cell's number, and a class's a random id."""

    def __init__(self, digest: Any, namespace: dict[str, Any]) -> None:
        super().__init__(types.SimpleNamespace(write=digest.update), payload.Context(namespace))
        self._namespace, self._seen = namespace, set[int]()

    def reducer_override(self, item: Any) -> Any:
        if not payload.is_definition(item) or item.__module__ != "__main__":
            return super().reducer_override(item)
        cells = () if id(item) in self._seen else getattr(item, "__closure__", None) or ()  # It may be in its own.
        self._seen.add(id(item))
        held = [cell.cell_contents for cell in cells], getattr(item, "__defaults__", None)
        return max, (item.__qualname__, _digest_with_helpers(item, self._namespace), held)  # It is never loaded.


class StoredDefinitions(Sequence[Any]):
    """The definitions in a detached process's folder, by index. From `first` on, they are this kernel's `own`."""

    def __init__(
        self,
        folder: Path,
        namespace: dict[str, Any],
        notify: Callable[[str], None],
        own: Sequence[Any] = (),
        first: int = 0,
    ) -> None:
        self._folder, self._namespace, self._notify, self._own, self._first = folder, namespace, notify, own, first
        self._listed: dict[int, list[tuple[str, str]]] = {}  # Both by the first index in their file.
        self._copies: dict[int, tuple[list[Any] | None, list[str]]] = {}

    def __len__(self) -> int:
        return max((first + len(self._list(first)) for first in self._firsts()), default=0)

    def __getitem__(self, index: Any) -> Any:
        if self._first <= index < len(self._own):
            return self._own[index]
        first = max(each for each in self._firsts() if each <= index)
        name, digest = self._list(first)[index - first]
        if (same := self._find_same(name, digest)) is not None:
            return same
        copies, left_out = self._load_copies(first)
        if copies is None:
            raise LookupError(f"`{name}` could not be stored with the job. Run the cell that defines it")
        if isinstance(copies[index - first], type):
            why = "has other code for it, or for what it uses" if name in self._namespace else "has not defined it"
            self._notify(
                f"`{name}` came as a copy of the class that the job had, since this kernel {why}. torch.save takes the "
                "state_dict() of such a model, but not the model."
            )
        if left_out:
            self._notify(
                f"Copies lack the globals `{'`, `'.join(left_out)}`, which were over {format_size(_LARGEST_GLOBAL)} or "
                "could not be pickled. If the results use them, define them here, and attach again."
            )
        return copies[index - first]

    def _firsts(self) -> list[int]:
        return [int(file.stem.partition("-")[2]) for file in self._folder.glob("definitions-*.bin")]

    def _list(self, first: int) -> list[tuple[str, str]]:
        if first not in self._listed:
            with (self._folder / f"definitions-{first}.bin").open("rb") as file:
                self._listed[first] = next(payload.load(file, payload.Context()))[1]
        return self._listed[first]

    def _find_same(self, name: str, digest: str) -> Any:
        head, *rest = name.split(".")
        found = self._namespace.get(head)
        for part in rest:
            found = getattr(found, part, None)
        is_same = payload.is_definition(found) and _digest_with_helpers(found, self._namespace) == digest
        return found if is_same else None

    def _load_copies(self, first: int) -> tuple[list[Any] | None, list[str]]:
        if first not in self._copies:
            their_globals: dict[str, Any] = {"__name__": "__main__"}
            with (self._folder / f"definitions-{first}.bin").open("rb") as file:
                entries = dict(payload.load(file, payload.Context(their_globals)))
            # So that a copy's `isinstance(layer, Block)` holds for a layer that has this kernel's class.
            for name, digest in entries["listed"]:
                if name in their_globals and (same := self._find_same(name, digest)) is not None:
                    their_globals[name] = same
            their_globals |= {name: self._namespace[name] for name in entries["left out"] if name in self._namespace}
            self._copies[first] = entries["copies"], [name for name in entries["left out"] if name not in their_globals]
        return self._copies[first]


def without_class_id(item: object, reduced: Any) -> Any:
    """Take cloudpickle's id out of how a class is pickled. By that, loading would overwrite the original's methods."""
    if not issubclass(type(item), type) or reduced is NotImplemented or len(reduced) < 3:
        return reduced
    make, (*arguments, _, extra), *rest = reduced
    return make, (*arguments, None, extra), *rest


class _CopyWriter(payload.Writer):
    """Pickles definitions with the globals that they read, so that they load as new objects in any process."""

    def __init__(self, file: payload.Sink, namespace: dict[str, Any], originals: Sequence[Any]) -> None:
        super().__init__(file, payload.Context(namespace))
        self.left_out: set[str] = set()
        self._namespace, self._originals = namespace, originals
        self._measured: set[str] = set()

    def reducer_override(self, item: Any) -> Any:
        reduced = super().reducer_override(item)
        if reduced is NotImplemented or not payload.is_definition(item) or len(reduced) < 3:
            return reduced
        if type(item) is not types.FunctionType:
            return without_class_id(item, reduced)
        if item.__globals__ is self._namespace:
            read = reduced[2][1]["__globals__"]
            self.left_out.update(name for name in read.keys() - self._measured if not self._can_copy(read[name]))
            self._measured.update(read)
            for name in self.left_out.intersection(read):
                del read[name]
        return reduced

    def _can_copy(self, value: object) -> bool:
        try:
            payload.Writer(None, payload.Context(self._namespace, self._originals)).add("", value, _LARGEST_GLOBAL)
        except (payload.TooLarge, payload.Unsendable):
            return False
        return True


def portable_digest(value: object) -> str:
    """Hash a definition or a plain constant, in the same way in every kernel. Any other value gives ""."""
    is_short = type(value) in _SIMPLE and sys.getsizeof(value) < _LONGEST_CONSTANT
    return _hash(_outline(value, _DEEPEST, [])) if is_short or payload.is_definition(value) else ""


def _digest_with_helpers(definition: Any, namespace: dict[str, Any]) -> str:
    """Hash a definition with the notebook's classes and functions that it uses, directly or through each other.

    A class that compares with an edited enum would get wrong answers from the members of the old one.
    """
    codes: list[types.CodeType] = []
    outlines = {"": _outline(definition, _DEEPEST, codes)}
    for code in codes:  # `_outline` appends to this list during the loop.
        for name in references(code).reads - outlines.keys():
            if payload.is_definition(helper := namespace.get(name)) and getattr(helper, "__module__", "") == "__main__":
                outlines[name] = _outline(helper, _DEEPEST, codes)
    return _hash(sorted(outlines.items()))


def _hash(outline: object) -> str:
    return hashlib.sha256(repr(outline).encode()).hexdigest()


def _outline(item: Any, depth: int, codes: list[types.CodeType]) -> object:
    """Describe a definition's code and constants, in terms that do not depend on the process or on line numbers.

    The code of each function in it is added to `codes`.
    """
    kind = type(item)
    if kind in _SIMPLE:
        return item
    parts: list[Any]
    if not depth:
        parts = []
    elif kind is types.CodeType:
        parts = [item.co_code, item.co_consts, item.co_names, item.co_varnames, item.co_freevars]
    elif kind is types.FunctionType:
        # A method's `__class__` is the class that is being described.
        cells = zip(item.__code__.co_freevars, item.__closure__ or (), strict=True)
        closed_over = [_contents(cell) for name, cell in cells if name != "__class__"]
        parts = [item.__code__, item.__defaults__, item.__kwdefaults__, closed_over]
        codes.append(item.__code__)
    elif issubclass(kind, type):
        members = {name: value for name, value in vars(item).items() if name not in _INCIDENTAL}
        parts = [item.__qualname__, item.__bases__, members] if item.__module__ == "__main__" else [item.__qualname__]
    elif kind in (staticmethod, classmethod):
        parts = [item.__func__]
    elif kind is property:
        parts = [item.fget, item.fset]
    elif issubclass(kind, enum.Enum):
        parts = [item.name, item.value]
    elif kind in (set, frozenset, dict):
        return sorted(repr(_outline(each, depth - 1, codes)) for each in (item.items() if kind is dict else item))
    else:
        parts = list(item) if kind in (tuple, list) else []
    return kind.__name__, [_outline(each, depth - 1, codes) for each in parts]


def _contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # Its variable is not set.
        return None
