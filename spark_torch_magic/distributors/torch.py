"""The replacement for `pyspark.ml.torch.distributor.TorchDistributor`."""

from __future__ import annotations

import dataclasses
import logging
from typing import Any

from ..cell.submission import Submission
from ..handles.job import Job
from ..placement import local
from ..placement.gang import Placement
from ..placement.planning import plan_spark
from ..placement.spark import session as sessions
from ..placement.spark.cluster import SparkPlacement, describe_cluster
from ..rank_range import RankRange
from ..runtime.protocol.messages import Task
from ..settings import Settings
from . import common
from .kept import KeptDistributor


class TorchDistributor:
    """Runs a function or a Python file on `num_processes` ranks, which make their own process group.

    `num_processes` may be a range, such as "2:4". `options` are those of the magic, as keywords: `timeout`,
    `grace`, `env`, `display` and so on.
    """

    _ssl_override: str | None = None  # The framework's own.

    def __init__(
        self,
        num_processes: int | str = 1,
        local_mode: bool = True,
        use_gpu: bool = True,
        spark: Any = None,
        **options: Any,
    ) -> None:
        chosen = common.read_options(type(self).__name__, options)
        ranks: Any = num_processes  # `Settings` reads a range.
        self._settings = Settings(ranks, on_spark=not local_mode, use_gpu=bool(use_gpu), tables_session=spark, **chosen)
        self._is_grace_given = "grace" in chosen
        self.local_mode = local_mode
        self.use_gpu = use_gpu
        self.spark = spark
        self._gpus: list[str] | None = None
        # As in pyspark, a GPU set-up that cannot work is refused here, not at the first run.
        if use_gpu and local_mode:
            self._fit_to_local_gpus()
        elif use_gpu and (session := self._session()) is not None:
            plan_spark(self._settings, describe_cluster(session, self._settings, "gpu"))
        self.num_processes = num_processes if isinstance(num_processes, str) else self._settings.num_processes

    def run(self, train_object: common.Trainable, *args: Any, **kwargs: Any) -> Any:
        """Show the ranks' output, and return rank 0's value, which is None for a file."""
        return self._start(train_object, args, kwargs, in_background=False).result()

    def submit(self, train_object: common.Trainable, *args: Any, **kwargs: Any) -> Job:
        """Like `run`, but returns the job at once."""
        return self._start(train_object, args, kwargs, in_background=True)

    def keep(self) -> KeptDistributor:
        """Return a context manager with `run`, `submit` and `close`, whose ranks last until it closes."""
        if self._settings.restarts:
            raise ValueError("keep() cannot be used with restarts: new ranks would lack what these hold.")
        if self._settings.detach:
            raise ValueError(
                "keep() cannot be used with detach: its ranks have no name to find them by. Use --on NAME."
            )
        settings = self._settings.for_kept_ranks(is_grace_given=self._is_grace_given)
        return KeptDistributor(self._place(settings), settings, self._adjust)

    def _start(
        self, trainable: common.Trainable, args: tuple[Any, ...], kwargs: dict[str, Any], in_background: bool
    ) -> Job:
        def make() -> tuple[Submission, Placement]:
            placement = self._place(self._settings)
            return common.submission_of(
                trainable, args, kwargs, placement, self._settings, every_rank=in_background, adjust=self._adjust
            )

        return common.launch(make, self._settings, in_background=in_background)

    def _adjust(self, task: Task) -> Task:
        return task

    def _session(self) -> sessions.Session | None:
        return sessions.active() if self.spark is None else sessions.wrap(self.spark)

    def _place(self, settings: Settings) -> Placement:
        if self.local_mode:
            return local.LocalPlacement(settings, self._gpus)
        return SparkPlacement(settings, self._session(), self._ssl_override)

    def _fit_to_local_gpus(self) -> None:
        self._gpus = common.local_gpus(self._session(), self._settings, "gpu")
        wanted = self._settings.num_processes
        if 0 < len(self._gpus) < (wanted.least if isinstance(wanted, RankRange) else wanted or 0):
            logging.getLogger(type(self).__name__).warning(
                "num_processes is %s, but there are only %d GPUs here, so it was lowered to that.",
                wanted,
                len(self._gpus),
            )
            self._settings = dataclasses.replace(self._settings, num_processes=len(self._gpus))
        self._place(self._settings)
