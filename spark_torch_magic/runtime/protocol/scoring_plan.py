"""What the kernel tells the Python workers that score a DataFrame."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

MODEL_NAME = "<model>"
LAYERS_NAME = "<layers>"  # Every module in it, or that it reads.


class Cargo(NamedTuple):
    """Bytes for executors: here, if they are few, or else in the Spark file of this name."""

    name: str  # After the content.
    data: bytes | None


class Source(NamedTuple):
    """One of the columns that the scoring function is given."""

    title: str  # For messages.
    is_vector: bool = False


class Input(NamedTuple):
    """One of the model's arguments."""

    name: str
    sources: tuple[int, ...]
    is_stacked: bool
    dtype: str | None  # A torch dtype's name, "list", or None for the loader's default.


@dataclass(frozen=True)
class ScoringPlan:
    """The model, and how rows become its arguments."""

    model: Cargo = field(repr=False)
    modules: Cargo = field(repr=False)  # An archive of the user's own.
    sources: tuple[Source, ...]
    inputs: tuple[Input, ...]
    call: str  # "positional", "keywords", or "dict" for one argument with them all.
    batch_size: int
    float_dtype: str
    use_gpu: bool | None
