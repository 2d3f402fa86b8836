"""What this rank was given, and the task that it is on. A saved script under plain torchrun has the defaults."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from ..pickling.manifest import Manifest


@dataclass
class RunningTask:
    """What lasts for one task only."""

    id: int = 0
    payload: int | None = None  # A descriptor. A saved script's payload is a file beside it.
    shares_files: bool = False
    manifest: Manifest = field(default_factory=Manifest)


task = RunningTask()
device: str | None = None
shards: dict[str, Any] = {}
search_path: list[str] = []  # `sys.path` before any of the user's code.
