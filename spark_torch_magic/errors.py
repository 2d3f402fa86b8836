"""The errors that users catch."""

from __future__ import annotations

from typing import Any


class DistributeError(RuntimeError):
    """A job did not succeed. This is the base of the other errors, and itself means a lost agent or executor.

    Attributes:
        job: The `Job`, or None if the job was refused before there was one.

    Example:
        ```python
        from spark_torch_magic import DistributeError, TorchDistributor

        try:
            TorchDistributor(2, use_gpu=False).run(lambda: 1 / 0)
        except DistributeError as error:
            print("The job has", error.job.status)
        ```
        ```text
        The job has failed
        ```
    """

    job: Any = None

    def _render_traceback_(self) -> list[str]:
        # IPython shows these lines in place of our frames, which say nothing about the user's fault.
        return [f"\x1b[31m{type(self).__name__}\x1b[0m: {self}"]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args, {name: value for name, value in vars(self).items() if name != "job"}


class LaunchError(DistributeError):
    """The job was refused or could not start: none of your code ran on a rank.

    `predict` also raises it if the model fails on the first rows, which it tries before it returns.

    Example:
        ```python
        %%torch_distribute -n 2 --out modle
        model = "trained"
        ```
        ```text
        LaunchError: `modle` is in --out or --gather, but the cell never sets it. Did you mean `model`?
        ```
    """


class RankError(DistributeError):
    """A rank raised an exception, died, or could not return a value.

    The rank's own exception is `__cause__`, where that can be rebuilt in the notebook.

    Attributes:
        rank: The rank that failed first.
        host: The machine that it ran on.
        exit_code: The exit code of its process.

    Example:
        ```python
        import os
        from spark_torch_magic import RankError, TorchDistributor

        try:
            TorchDistributor(2, use_gpu=False).run(lambda: 1 / int(os.environ["RANK"]))
        except RankError as error:
            print("It was rank", error.rank, "with", repr(error.__cause__))
        ```
        ```text
        It was rank 0 with ZeroDivisionError('division by zero')
        ```
    """

    def __init__(self, message: str, rank: int = 0, host: str = "", exit_code: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank
        self.host = host
        self.exit_code = exit_code
        self._rendered: list[str] = []

    def _render_traceback_(self) -> list[str]:
        return self._rendered or super()._render_traceback_()


class JobCancelled(DistributeError):
    """The job was ended by Cancel, Interrupt, a cancel in Spark or a sweep's pruning.

    An interrupted `run()` raises `KeyboardInterrupt` instead.

    Example:
        ```python
        import time
        from spark_torch_magic import TorchDistributor

        job = TorchDistributor(2, use_gpu=False).submit(time.sleep, 600)
        job.cancel()
        job.result()
        ```
        ```text
        JobCancelled: ...
        ```
    """


class TrialPruned(JobCancelled):
    """A sweep stopped this trial, which had fallen behind. Users catch it as JobCancelled."""


class JobTimeout(DistributeError):
    """The job ran past its timeout. The message says where each rank was.

    Example:
        ```python
        %%torch_distribute -n 2 --timeout 1s
        import time
        time.sleep(600)
        ```
        ```text
        JobTimeout: ...
        ```
    """
