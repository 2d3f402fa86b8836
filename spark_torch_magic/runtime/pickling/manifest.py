"""The last entry of a payload."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from ..system.reporting import LoggerSpec, WarningFilter

MANIFEST = "<manifest>"  # No variable can have this name.


@dataclass
class Manifest:
    """What a rank needs to know about the variables that it was sent, and about the notebook that they came from."""

    # Notebook classes and functions that travelled by value. They go back by their index here.
    originals: list[Any] = field(default_factory=list)
    qualified_names: list[str] = field(default_factory=list)
    submodules: list[str] = field(default_factory=list)
    sources: dict[str, tuple[str, str]] = field(default_factory=dict)  # File name to text and label.
    class_sources: dict[str, str] = field(default_factory=dict)
    # The state of the notebook's process. Each setting is pickled apart, since loading it may need its library.
    settings: dict[str, bytes] = field(default_factory=dict)
    loggers: list[LoggerSpec] = field(default_factory=list)
    warning_filters: list[WarningFilter] = field(default_factory=list)
