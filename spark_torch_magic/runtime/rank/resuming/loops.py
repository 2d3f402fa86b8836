"""One `resumable` loop: its place among its items, and how it gets back to a place that was saved."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import numbers
import pickle
from collections.abc import Iterator, Mapping
from typing import Any

from ...system.imports import is_a
from ..results import sharded
from . import pieces
from .restoring import Mismatch
from .state import is_loader, is_parquet_loader, is_tensor
from .streams import Captured, Streams

# A loop's place in a checkpoint. The keys are those of `Loop.place`.
Place = dict[str, Any]
END = object()
_DIGEST = "#"
_OUR_LOADERS = "spark_torch_magic.runtime.data.stateful_loader"
_MOST_PARTS_SHOWN, _MOST_PARTS_HASHED = 16, 1000


def label(item: Any) -> str:
    """Text by which to know an item again: numbers and strings themselves, and otherwise a digest of its contents."""
    parts = item.values() if type(item) is dict else item if type(item) is tuple else None
    if (
        parts is not None
        and len(parts) <= _MOST_PARTS_SHOWN
        and all(isinstance(each, numbers.Real | str) for each in parts)
    ):
        return f"({', '.join(map(label, parts))})"
    if isinstance(item, numbers.Real | str):
        return repr(item) if isinstance(item, str) else str(item)
    contents = "\n".join(itertools.islice(_contents(item, depth=0), _MOST_PARTS_HASHED))
    return _DIGEST + hashlib.sha1(contents.encode(errors="replace"), usedforsecurity=False).hexdigest()


def _contents(item: Any, depth: int) -> Iterator[str]:
    import torch

    if is_tensor(item):
        if item.layout == torch.strided and not (item.is_meta or item.is_nested or sharded.is_sharded(item)):
            yield pieces.digest(item.detach().cpu().contiguous())
    elif is_a(item, "numpy", "ndarray") and not item.dtype.hasobject:
        yield hashlib.sha1(item.tobytes(), usedforsecurity=False).hexdigest()
    elif isinstance(item, numbers.Real | str):
        yield str(item)
    elif isinstance(item, Mapping | list | tuple) and depth < 8:
        for part in item.values() if isinstance(item, Mapping) else item:
            yield from _contents(part, depth + 1)


def is_digest(text: str | None) -> bool:
    return text is not None and text.startswith(_DIGEST)


def describe(places: list[Place]) -> str:
    """Such as "at iteration 3 of 10, and inside it at iteration 41 of 100"."""
    iterations = (
        f"at iteration {each['done'] + 1:,}" + (f" of {each['length']:,}" if each["length"] else "") for each in places
    )
    return ", and inside it ".join(iterations)


def _parquet_loader_within(iterable: Any) -> Any:
    """The loader that `enumerate` or tqdm reads from, if it is a ParquetData's. Neither looks at the items."""
    while not is_parquet_loader(iterable):
        if type(iterable) is enumerate:
            iterable = iterable.__reduce__()[1][0]
        elif is_a(iterable, "tqdm.std", "tqdm"):
            iterable = iterable.iterable
        elif is_a(iterable, _OUR_LOADERS, "LoaderIterator"):
            iterable = iterable._loader
        elif (frame := getattr(iterable, "gi_frame", None)) and is_a(frame.f_locals.get("self"), "tqdm.std", "tqdm"):
            iterable = frame.f_locals["self"]
        else:
            return None
    return iterable


class Loop:
    """One pass over an iterable. `ordinal` counts the earlier loops in the same iteration of the outer loop."""

    def __init__(self, iterable: Any, ordinal: int, streams: Streams, every: int | float | None) -> None:
        self.iterable, self.ordinal, self.streams, self.every = iterable, ordinal, streams, every
        self._loader = iterable if is_loader(iterable) else _parquet_loader_within(iterable)
        self._is_our_loader = is_a(self._loader, _OUR_LOADERS, "StatefulLoader")
        self._progress: Any = None  # Of our pass over it. The loop's code may start others.
        self.length: int | None = None
        with contextlib.suppress(TypeError):
            self.length = len(iterable if self._loader is None else self._loader)
        self.done = 0
        self.inner_loops = 0  # In this iteration.
        self.inner_names: list[str] = []  # The state that those were given.
        self.has_inner_loop = False  # One that trains, in any iteration so far.
        self.saves = False  # Checkpoints are taken in it.
        self.has_saving_inner_loop = False  # In this iteration.
        self.site: object = None
        self.progress: Any = None  # Of the training, as this iteration began.
        self.item: Any = END
        self.first_label: str | None = None
        self._item_label: str | None = None
        self._iterator: Iterator[Any] = iter(())
        self._at_start: Captured = {}
        self._before_item: Captured | None = None
        self._after_item: Captured | None = None
        self._loader_state: bytes | None = None

    def begin(self) -> None:
        self._at_start = self.streams.capture()
        self._iterator = iter(self.iterable)

    def fetch(self, *, is_noted: bool) -> Any:
        """The next item, or END. With `is_noted`, keeps what a checkpoint needs in order to fetch it again."""
        self._before_item = self._after_item = self._loader_state = self._item_label = None
        self.inner_loops, self.has_saving_inner_loop = 0, False
        if is_noted:
            self._before_item = self.streams.capture()
            if self._is_our_loader:
                self._loader_state = pickle.dumps(self._loader._state_of_pass(self._progress))
            elif self._loader is not None:
                with contextlib.suppress(AttributeError):  # Accelerate's loaders have the method, and mostly no state.
                    self._loader_state = pickle.dumps(self._loader.state_dict())
        self.item = next(self._iterator, END)
        if self._is_our_loader:
            self._progress = self._loader._progress
        if is_noted:
            self._after_item = self.streams.capture()
            self.first_label = self.first_label or self.item_label
        return self.item

    @property
    def is_noted(self) -> bool:
        return self._before_item is not None

    @property
    def item_label(self) -> str | None:
        """The item's label when this was first asked, which should be before the loop's body can change the item."""
        if self._item_label is None and self.item is not END:
            self._item_label = label(self.item)
        return self._item_label

    def place(self) -> Place:
        return {
            "ordinal": self.ordinal,
            "length": self.length,
            "done": self.done,
            "has_inner_loop": self.has_inner_loop,
            "first": self.first_label,
            "item": self.item_label,
            "loader_state": self._loader_state,
            "at_start": self._at_start,
            "before_item": self._before_item,
            "after_item": self._after_item,
        }

    def final_place(self) -> Place:
        return self.place() | {
            "item": None,
            "loader_state": None,
            "before_item": self.streams.capture(),
            "after_item": None,
        }

    def begin_again(self, place: Place) -> None:
        """Go to the start of the pass that a place is in."""
        self.streams.restore(place["at_start"])
        self.begin()

    def can_share_out(self, place: Place) -> bool:
        """Whether the rest of a place's pass can be divided among another number of ranks."""
        return place["loader_state"] is not None and is_parquet_loader(self._loader)

    def share_out(self, place: Place, checkpoint: str) -> Any:
        """Go to this rank's first item of that rest. The iterations are counted so that the pass ends at its length."""
        self._loader.load_state_dict(pickle.loads(place["loader_state"]))
        return self.go_to(place | {"done": self._loader._steps_done()}, checkpoint)

    def go_to(self, place: Place, checkpoint: str) -> Any:
        """Go to a place, by the loader's own state or by reading the items before it, and return its item or END."""
        self.streams.restore(place["at_start"])
        skipped = place["done"]
        if place["loader_state"] is not None and self._loader is not None:
            self._loader.load_state_dict(pickle.loads(place["loader_state"]))
            if self._loader is self.iterable:
                skipped = 0
            else:
                self._loader._blanks = skipped
        self.begin()
        found = 0
        for found, item in enumerate(itertools.islice(self._iterator, skipped), 1):
            if found == 1 and not is_digest(place["first"]) and (first := label(item)) != place["first"]:
                self.first_label = first
        if found < skipped:
            raise Mismatch(checkpoint, f"its loop had done {skipped:,} iterations, and this one has only {found:,}")
        self.has_inner_loop = place["has_inner_loop"]
        self.done, self.first_label = place["done"], self.first_label or place["first"]
        self.streams.restore(place["before_item"])
        return self.fetch(is_noted=True)
