"""The manifest: the last entry of a task's payload, which describes the other entries and the notebook's settings."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from ..system.reporting import LoggerSpec, WarningFilter

# The names of a payload's special entries. No variable can have them.
MANIFEST = "<manifest>"
SWEPT = "<swept>"  # The list that each `SweptObject` of a sweep's trials points into.
SHARED = "<shared>"  # This entry only lets later ones refer to objects that kept ranks already have.


class Part(NamedTuple):
    """Identifies a part that can be edited in place: a model's layer mode or tensor, or an optimizer group's setting.

    `name` is the path within the model, or the setting's key.
    """

    kind: Literal["mode", "tensor", "setting"]
    name: str
    group: int = 0


@dataclass
class Manifest:
    """What a rank needs to know about the variables that it was sent, and about the notebook that they came from."""

    # The notebook's classes and functions that were pickled by value. Results refer to them by index.
    originals: list[Any] = field(default_factory=list)
    numbers: list[int] = field(default_factory=list)  # Each one's index among all that these ranks were sent.
    qualified_names: list[str] = field(default_factory=list)
    submodules: list[str] = field(default_factory=list)
    sources: dict[str, tuple[str, str]] = field(default_factory=dict)  # File name to text and label.
    class_sources: dict[str, str] = field(default_factory=dict)
    replaced: list[str] = field(default_factory=list)  # Variables that kept ranks get whole.
    # The changes to make in place on kept ranks, by variable.
    edits: dict[str, dict[Part, Any]] = field(default_factory=dict)
    # Variables whose new value must also replace the old one wherever kept ranks refer to that.
    changed_in_place: list[str] = field(default_factory=list)
    # The state of the notebook's process. Each setting is pickled apart, since loading it may need its library.
    settings: dict[str, bytes] = field(default_factory=dict)
    loggers: list[LoggerSpec] = field(default_factory=list)
    warning_filters: list[WarningFilter] = field(default_factory=list)
