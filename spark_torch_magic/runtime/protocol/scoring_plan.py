"""What the kernel tells the Python workers that score a DataFrame."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from .packages import PackageSet

MODEL_NAME = "<model>"
LAYERS_NAME = "<layers>"  # The torch modules that the model contains or refers to.
MOVABLE_NAME = "<movable>"  # Its tensors, and its pipelines of Transformers.
WEIGHTS_NAME = "<weights>"  # Only in a saved model: its `state_dict`.
ROWS_TRIED = (32, 1000)  # To learn the output's type. Only as many of them are scored as that takes.
Head = Literal["logits", "probabilities", "regression"]  # What a classifier's or a regressor's model gives.


class PackedFile(NamedTuple):
    """A file for the executors. A small one is in `data`, and a large one is the Spark file called `name`."""

    name: str  # Made from a hash of the content. With a local master, it is a whole path.
    data: bytes | None


class ScoringPackages(NamedTuple):
    """What `pip` adds to the executors' packages."""

    packages: PackageSet
    archive: PackedFile
    editable_modules: PackedFile  # An archive like that of the user's modules.
    session_token: str
    max_cache_bytes: int


class Source(NamedTuple):
    """One of the columns that the scoring function is given."""

    title: str  # For messages.
    is_vector: bool = False


class Input(NamedTuple):
    """One of the model's arguments."""

    name: str
    sources: tuple[int, ...]  # Indexes into the plan's `sources`.
    is_stacked: bool
    dtype: str | None  # A torch dtype's name, "list", or None for the loader's default.


@dataclass(frozen=True)
class ScoringPlan:
    """The model, and how rows become its arguments."""

    model: PackedFile = field(repr=False)
    modules: PackedFile = field(repr=False)  # An archive of the user's own Python modules.
    sources: tuple[Source, ...]
    inputs: tuple[Input, ...]
    call: str  # "positional", "keywords", or "dict" for one argument that holds all inputs.
    batch_size: int
    float_dtype: str
    use_gpu: bool | None
    declared_type: Any = None  # In Arrow, if the output's type was given.
    head: Head | None = None
    pip: ScoringPackages | None = field(default=None, repr=False)


class Sample(NamedTuple):
    """What scoring the first rows has shown."""

    kind: Any  # The output's Arrow type.
    notices: list[str]
    problem: str = ""
    needs_more_rows: bool = False
    missing_module: str = ""
    host: str = ""
