"""The replacement for `spark_tensorflow_distributor.MirroredStrategyRunner`."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from ..cell.script import function_script
from ..cell.submission import Submission
from ..errors import LaunchError
from ..placement.gang import Placement
from ..placement.local import LocalPlacement
from ..placement.spark import session as sessions
from ..placement.spark.cluster import SparkPlacement
from ..runtime.protocol.messages import Task
from ..settings import Settings
from . import common


class MirroredStrategyRunner:
    """Runs a TensorFlow function on several workers. It replaces spark-tensorflow-distributor's class of this name.

    Args:
        num_slots: The number of GPUs, or without them of CPU workers. Local mode has only one CPU worker.
        local_mode: True runs the workers on this machine, and False in Spark tasks.
        use_gpu: Whether to use GPUs.
        gpu_resource_name: The name under which Spark schedules GPUs.
        use_custom_strategy: Whether the function makes its own strategy. Otherwise it runs in the scope of a
            `MultiWorkerMirroredStrategy`.
        options: The options of `TorchDistributor`, such as `timeout` and `env`.

    Example:
        ```python
        from spark_torch_magic import MirroredStrategyRunner


        def count_replicas():
            import tensorflow as tf

            return tf.distribute.get_strategy().num_replicas_in_sync


        MirroredStrategyRunner(num_slots=1, local_mode=True, use_gpu=False).run(count_replicas)
        ```
        ```text
        1
        ```
    """

    def __init__(
        self,
        *,
        num_slots: int,
        local_mode: bool = False,
        use_gpu: bool = True,
        gpu_resource_name: str = "gpu",
        use_custom_strategy: bool = False,
        **options: Any,
    ) -> None:
        if num_slots <= 0:
            raise ValueError(f"num_slots must be positive, not {num_slots}.")
        chosen = {**common.read_options(type(self).__name__, options), "framework": "tensorflow"}
        self._settings = Settings(num_slots, on_spark=not local_mode, use_gpu=bool(use_gpu), **chosen)
        self._num_slots = num_slots
        self._gpu_resource = gpu_resource_name
        self._make_strategy = not use_custom_strategy
        if not local_mode:
            self.get_num_tasks()  # As in the original, a GPU set-up that cannot work is refused here.

    def get_num_tasks(self) -> int:
        """Return the number of Spark tasks that hold `num_slots`."""
        if not self._settings.use_gpu:
            return self._num_slots
        key, session = f"spark.task.resource.{self._gpu_resource}.amount", sessions.active()
        if not (amount := session.conf(key) if session else ""):
            raise LaunchError(f"GPUs were asked for, but {key} is unset. Set it, or pass use_gpu=False.")
        if not amount.strip().isdigit() or int(amount) < 1:
            raise ValueError(f"{key} must be a whole number, 1 or more, not {amount}.")
        return math.ceil(self._num_slots / int(amount))

    def run(self, train_fn: Callable[..., Any], **kwargs: Any) -> Any:
        """Run a function on the workers, show their output, and return the chief's value.

        Args:
            train_fn: The training function.
            kwargs: Its keywords.
        """
        if not callable(train_fn):
            raise TypeError(f"Expected a function, not a {type(train_fn).__name__}.")

        def make() -> tuple[Submission, Placement]:
            return common.submission_of(
                train_fn, (), kwargs, self._place(), self._settings, every_rank=False, adjust=self._adjust
            )

        return common.launch(make, self._settings, in_background=False).result()

    def _adjust(self, task: Task) -> Task:
        return dataclasses.replace(task, script=function_script(task.title.removesuffix("()"), self._make_strategy))

    def _place(self) -> Placement:
        settings, slots = self._settings, self._num_slots
        if settings.on_spark:
            return SparkPlacement(settings, sessions.active(), gpu_resource=self._gpu_resource)
        if not settings.use_gpu:
            if slots > 1:
                raise ValueError(f"local_mode on CPUs is one worker, so num_slots must be 1, not {slots}.")
            return LocalPlacement(settings)
        gpus = common.local_gpus(sessions.active(), settings, self._gpu_resource)
        if slots > len(gpus):
            raise ValueError(f"num_slots is {slots}, but there are {len(gpus)} GPUs here. Lower it, or use_gpu=False.")
        return LocalPlacement(settings, gpus)
