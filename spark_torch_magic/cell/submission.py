"""`Submission`, the common form of a cell, a function or a file that is ready to run."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ..placement.cache.outgoing import OutgoingFile
from ..runtime.pickling.payload import Context
from ..runtime.protocol.messages import Task
from . import shown_notices
from .namespace_diff import NamespaceDiff
from .sweep_plan import SweepPlan


class WatchedVariable(NamedTuple):
    """A notebook environment variable that a job on Spark may read, to be compared with the executors' value."""

    digest: str
    is_changed: bool  # Changed since the kernel started. Others, such as HOME, are expected to differ on an executor.


@dataclass(frozen=True)
class Submission:
    """A task and its payload, with what the kernel needs to describe them and to load the results."""

    task: Task
    payload: OutgoingFile  # The job closes it.
    context: Context = field(default_factory=Context)
    labels: dict[str, str] = field(default_factory=dict)  # File name to "Cell In[3]".
    texts: dict[str, str] = field(default_factory=dict)  # File name to source.
    sizes: dict[str, int] = field(default_factory=dict)  # Bytes of each variable in the payload.
    unsent_names: frozenset[str] = frozenset()  # Notebook variables that were not sent, for hints about `--in`.
    notices: list[str] = field(default_factory=list)
    shown_in_cell: set[str] = field(default_factory=shown_notices.in_this_cell, repr=False)
    watched_env: dict[str, WatchedVariable] = field(default_factory=dict, repr=False)
    label: str = ""  # The job's name, if it is not the task's title.
    sweep: SweepPlan | None = None  # With one, the task is run once for each trial.
    # Only for kept ranks: the changes to their namespace, a summary of those, and the classes that the cell defines.
    diff: NamespaceDiff | None = None
    sent: str = ""
    classes: tuple[str, ...] = ()

    def not_yet_shown(self, notices: Iterable[str]) -> list[str]:
        """Return the notices that no job from the same run of a cell has shown, and count them as shown."""
        return shown_notices.take_new(notices, self.shown_in_cell)

    def env_notices(self, on_rank: Mapping[str, str]) -> list[str]:
        """Return a notice for each watched variable that a rank lacks or has another value for, judged by hashes."""
        remedy = "Set it in os.environ in the cell, or start new ranks with" if self.diff else "To send it, pass"
        return self.not_yet_shown(
            f"The notebook has the environment variable {name}, and the executors have "
            f"{'another value' if name in on_rank else 'none'}. {remedy} --env {name}."
            for name, (digest, is_changed) in sorted(self.watched_env.items())
            if name not in on_rank or (is_changed and on_rank[name] != digest)
        )
