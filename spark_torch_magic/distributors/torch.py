"""The replacement for `pyspark.ml.torch.distributor.TorchDistributor`."""

from __future__ import annotations

from typing import Any

from .. import launch, view
from ..job import Job
from ..settings import Settings
from . import base


class TorchDistributor:
    """Runs a function or a Python file on `num_processes` ranks, which make their own process group.

    `options` are those of the magic, as keywords: `timeout`, `grace`, `env`, `display` and so on.
    """

    def __init__(
        self,
        num_processes: int = 1,
        local_mode: bool = True,
        use_gpu: bool = True,
        spark: Any = None,
        **options: Any,
    ) -> None:
        self.num_processes = num_processes
        self.local_mode = local_mode
        self.use_gpu = use_gpu
        self.spark = spark
        chosen = base.read_options(type(self).__name__, options)
        self._settings = Settings(num_processes, on_spark=not local_mode, use_gpu=use_gpu, **chosen)

    def run(self, train_object: base.Trainable, *args: Any, **kwargs: Any) -> Any:
        """Show the ranks' output, and return rank 0's value, which is None for a file."""
        job = base.start(train_object, args, kwargs, launch.place(self._settings), self._settings, every_rank=False)
        return base.finish(job, self._settings)

    def submit(self, train_object: base.Trainable, *args: Any, **kwargs: Any) -> Job:
        """Like `run`, but returns the job at once."""
        job = base.start(train_object, args, kwargs, launch.place(self._settings), self._settings, every_rank=True)
        view.watch_in_background(job, self._settings.display)
        return job
