"""The replacement for `pyspark.ml.torch.distributor.TorchDistributor`."""

from __future__ import annotations

import dataclasses
import logging
import typing
from collections.abc import Callable
from typing import Any

from ..cell import sweep_plan
from ..cell.submission import Submission
from ..handles.job import Job
from ..handles.sweep import Sweep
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
    """Runs a function or a Python file on several ranks. It replaces pyspark's class of the same name.

    Unlike a `%%torch_distribute` cell, the function or file makes its own process group.

    Args:
        num_processes: The number of ranks, or a range of them as text, such as "2:4".
        local_mode: True runs the ranks on this machine, and False in Spark tasks.
        use_gpu: Whether each rank gets a GPU.
        spark: The SparkSession. Default: the active one.
        options: The magic's options and `%config` settings, such as `timeout="10m"`, `restarts=2`, `pip="auto"` or
            `env={"SEED": "1"}`. `%torch_distribute --help` lists them. `data` takes a dict of DataFrames and
            `out_table` a dict of URLs, and the function receives each entry as a keyword.

    Example:
        ```python
        import torch
        import torch.distributed as dist
        from spark_torch_magic import TorchDistributor


        def add_up(value):
            dist.init_process_group("gloo")
            total = torch.tensor(value)
            dist.all_reduce(total)
            return total.item()


        TorchDistributor(num_processes=2, use_gpu=False, timeout="10m").run(add_up, 21)
        ```
        ```text
        42
        ```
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
        """Run a function or a file on the ranks, show their output, and return rank 0's value, or None for a file.

        Args:
            train_object: A function, or the path of a Python file.
            args: The function's arguments, or the file's command line.
            kwargs: The function's keywords. A file takes none.

        Example:
            ```python
            from pathlib import Path
            from spark_torch_magic import TorchDistributor

            Path("train.py").write_text("import sys; print(sys.argv[1:])")
            TorchDistributor(2, use_gpu=False).run("train.py", "--lr", "0.1")
            ```
            ```text
            [rank 0] ['--lr', '0.1']
            [rank 1] ['--lr', '0.1']
            ```
        """
        return self._start(train_object, args, kwargs, in_background=False).result()

    def submit(self, train_object: common.Trainable, *args: Any, **kwargs: Any) -> Job:
        """Start a function or a file in the background, and return its `Job` at once.

        Args:
            train_object: A function, or the path of a Python file.
            args: The function's arguments, or the file's command line.
            kwargs: The function's keywords. A file takes none.

        Example:
            ```python
            import os
            from spark_torch_magic import TorchDistributor

            job = TorchDistributor(2, use_gpu=False).submit(lambda: os.environ["RANK"])
            job.results
            ```
            ```text
            ['0', '1']
            ```
        """
        return self._start(train_object, args, kwargs, in_background=True)

    def sweep(
        self,
        fn: Callable[..., Any],
        space: Any,
        *,
        minimize: str | None = None,
        maximize: str | None = None,
        trials: int | None = None,
        parallel: int | None = None,
        prune: bool = False,
        study: Any = None,
    ) -> Sweep:
        """Start a trial of `fn` for each setting of a search space, and return the `Sweep` at once.

        Args:
            fn: The training function. It receives a trial's values as keywords.
            space: A dict of lists, a list of dicts, or a dict with Optuna distributions.
            minimize: The reported metric whose lowest value makes a trial the best.
            maximize: The reported metric whose highest value makes a trial the best.
            trials: How many trials to run in all. Default: the whole grid.
            parallel: How many trials to run at once. Default: as many as fit.
            prune: Whether to stop trials that fall behind. It needs Optuna.
            study: An Optuna study, whose sampler, pruner and storage are used.

        Example:
            ```python
            from spark_torch_magic import TorchDistributor, report


            def train(lr):
                report(loss=(lr - 0.1) ** 2)
                return f"trained with {lr}"


            TorchDistributor(1, use_gpu=False).sweep(train, {"lr": [0.01, 0.1]}, minimize="loss").result()
            ```
            ```text
            'trained with 0.1'
            ```
        """
        settings = self._current_settings()
        if minimize or maximize:
            settings = dataclasses.replace(settings, minimize=minimize, maximize=maximize)
        plan = sweep_plan.read(space, settings, trials=trials, parallel=parallel, prune=prune, study=study)
        sweep_plan.check_keywords(plan, fn, settings)

        def make() -> tuple[Submission, Placement]:
            placement = self._place(settings)
            return common.submission_of(
                fn, (), {}, placement, settings, every_rank=True, adjust=self._adjust, sweep=plan.placed(placement)
            )

        return typing.cast(Sweep, common.launch(make, settings, in_background=True))

    def keep(self) -> KeptDistributor:
        """Return a context manager with `run`, `submit` and `close`, whose ranks last until it closes.

        The ranks' globals last from one call to the next. The end of the block waits for what was submitted.

        Example:
            ```python
            from spark_torch_magic import TorchDistributor

            calls = []


            def count():
                calls.append(1)
                return len(calls)


            with TorchDistributor(2, use_gpu=False).keep() as ranks:
                counts = [ranks.run(count), ranks.run(count)]
            counts
            ```
            ```text
            [1, 2]
            ```
        """
        if self._settings.restarts:
            raise ValueError("keep() cannot be used with restarts: new ranks would lack what these hold.")
        if self._settings.detach:
            raise ValueError(
                "keep() cannot be used with detach: its ranks have no name to find them by. Use --on NAME."
            )
        settings = self._current_settings().for_kept_ranks(is_grace_given=self._is_grace_given)
        return KeptDistributor(self._place(settings), settings, self._adjust)

    def _start(
        self, trainable: common.Trainable, args: tuple[Any, ...], kwargs: dict[str, Any], in_background: bool
    ) -> Job:
        settings = self._current_settings()

        def make() -> tuple[Submission, Placement]:
            placement = self._place(settings)
            return common.submission_of(
                trainable, args, kwargs, placement, settings, every_rank=in_background, adjust=self._adjust
            )

        return common.launch(make, settings, in_background=in_background)

    def _current_settings(self) -> Settings:
        return self._settings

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
