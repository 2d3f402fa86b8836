"""What the view layer needs of a job, and what the watcher needs of a view."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Protocol

from ..job.pauses import Pauses
from ..job.profile import Profile
from ..job.state import JobState


class Watched(Protocol):
    """What a view may use of a job."""

    @property
    def _state(self) -> JobState: ...

    @property
    def _pauses(self) -> Pauses: ...

    def cancel(self) -> object: ...

    def finish(self) -> object: ...

    def _kill(self) -> object: ...

    def _wait(self, timeout: float | None = None) -> object: ...

    def profile(self, seconds: float) -> Profile: ...

    def stacks(self) -> Mapping[int, str]: ...


class View(Protocol):
    """A way to show a job. It is ticked and finished on one thread."""

    @property
    def pause(self) -> float:
        """Seconds until the next tick."""

    def tick(self) -> None: ...

    def show_here(self) -> None:
        """Show the job in the running cell too. Any thread may call this."""

    def finish(self) -> None:
        """Leave the final record. The job is done."""

    def repeat(self) -> None:
        """Send the final record again, if the front end may have dropped it."""
