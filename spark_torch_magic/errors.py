"""The errors that users catch."""

from __future__ import annotations

from typing import Any


class DistributeError(RuntimeError):
    """A job did not succeed. `job` is that job, or None if it was refused before there was one."""

    job: Any = None

    def _render_traceback_(self) -> list[str]:
        # IPython shows these lines in place of our frames, which say nothing about the user's fault.
        return [f"\x1b[31m{type(self).__name__}\x1b[0m: {self}"]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args, {name: value for name, value in vars(self).items() if name != "job"}


class LaunchError(DistributeError):
    """The job was refused or could not start: none of the user's code ran."""


class RankError(DistributeError):
    """A rank raised or died. Its own exception is `__cause__` where that can be rebuilt."""

    def __init__(self, message: str, rank: int = 0, host: str = "", exit_code: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank
        self.host = host
        self.exit_code = exit_code
        self._rendered: list[str] = []

    def _render_traceback_(self) -> list[str]:
        return self._rendered or super()._render_traceback_()


class JobCancelled(DistributeError):
    """The job was cancelled or interrupted."""


class TrialPruned(JobCancelled):
    """A sweep stopped this trial, which had fallen behind. Users catch it as JobCancelled."""


class JobTimeout(DistributeError):
    """The job ran past its timeout."""
