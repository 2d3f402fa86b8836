"""What a cell, a function and a file all become."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import IO

from ..runtime.pickling.payload import Context
from ..runtime.protocol.messages import Task


@dataclass(frozen=True)
class Submission:
    """A task and its payload, with what the notebook keeps in order to describe them and understand the answers."""

    task: Task
    payload: IO[bytes]  # An unlinked file, which the job closes.
    context: Context = field(default_factory=Context)
    labels: dict[str, str] = field(default_factory=dict)  # File name to "Cell In[3]".
    texts: dict[str, str] = field(default_factory=dict)  # File name to source.
    sizes: dict[str, int] = field(default_factory=dict)  # Of each variable in the payload.
    unsent_names: frozenset[str] = frozenset()  # What `--in` could add.
    notices: list[str] = field(default_factory=list)
