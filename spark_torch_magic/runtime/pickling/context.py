"""The context that a payload is written and loaded in, and the variable through which rebuild functions find it."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple


@dataclass(frozen=True)
class Context:
    """What the writing and the loading process both have, so that a payload can refer to it instead of copying it."""

    # Functions whose globals are this dict get the other side's, so that all code shares one namespace.
    namespace: dict[str, Any] | None = None
    # Notebook classes and functions. Loading a copy of a class would overwrite the original's methods.
    originals: Sequence[Any] = ()
    device: str = "cpu"
    shares_files: bool = False  # A path surely means the same file on both sides.
    is_code_wanted: bool = True  # If not, only plain values are loaded, which any version of Python can.
    notify: Callable[[str], None] = print  # Shows a notice to the user.


class Piece(NamedTuple):
    """The loaded memory of one array or storage."""

    owner: Any  # A buffer, or a torch storage that holds only this piece.
    offset: int
    is_packed: bool = False  # An array's elements in C order, without the gaps that it had.
    is_frozen: bool = False  # It is a copy of a mapped file, so it is read-only: writes would be lost.
    path: str = ""  # The path of the file that `owner` maps, if any.
    file_offset: int = 0


# While a value is being loaded: its context, and the pieces by their numbers.
loading: contextvars.ContextVar[tuple[Context, Sequence[Piece]]] = contextvars.ContextVar("loading")
