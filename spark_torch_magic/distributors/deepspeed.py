"""The replacement for `pyspark.ml.deepspeed.deepspeed_distributor.DeepspeedTorchDistributor`."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Mapping
from typing import Any

from ..errors import LaunchError
from ..paths import local_path
from ..runtime.protocol.messages import Task
from ..settings import Settings
from .torch import TorchDistributor


class DeepspeedTorchDistributor(TorchDistributor):
    """Runs a DeepSpeed function or file on several ranks. It replaces pyspark's class of the same name.

    Ranks find `--deepspeed` and `--deepspeed_config PATH` in `sys.argv`. The methods are those of `TorchDistributor`.

    Args:
        numGpus: The number of ranks on each node.
        nnodes: The number of nodes.
        localMode: True runs the ranks on this machine, and False in Spark tasks.
        useGpu: Whether each rank gets a GPU.
        deepspeedConfig: DeepSpeed's configuration, as a dict or the path of a JSON file.
        options: The options of `TorchDistributor`.

    Example:
        ```python
        import sys
        from spark_torch_magic import DeepspeedTorchDistributor

        config = {"train_micro_batch_size_per_gpu": 8, "zero_optimization": {"stage": 2}}
        DeepspeedTorchDistributor(numGpus=2, useGpu=False, deepspeedConfig=config).run(lambda: sys.argv[1:3])
        ```
        ```text
        ['--deepspeed', '--deepspeed_config']
        ```
    """

    _ssl_override = "deepspeed.spark.distributor.ignoreSsl"

    def __init__(
        self,
        numGpus: int = 1,
        nnodes: int = 1,
        localMode: bool = True,
        useGpu: bool = True,
        deepspeedConfig: str | os.PathLike[str] | Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        for name, count in {"numGpus": numGpus, "nnodes": nnodes}.items():
            if not hasattr(count, "__index__") or count < 1:
                raise ValueError(f"{name} must be a positive whole number, not {count!r}.")
        if not isinstance(deepspeedConfig, str | os.PathLike | Mapping | None):
            raise TypeError(f"deepspeedConfig must be a dict or a path, not a {type(deepspeedConfig).__name__}.")
        super().__init__(numGpus * nnodes, localMode, useGpu, **options)
        self.deepspeed_config = deepspeedConfig
        self._own_files = self._settings.files

    def _current_settings(self) -> Settings:
        """Have the config's file sent along, if the ranks need that."""
        path = self._config_path()
        travels = not self.local_mode and os.path.isfile(path)
        self._settings = dataclasses.replace(self._settings, files=self._own_files + (path,) * travels)
        return self._settings

    def _config_path(self) -> str:
        config = self.deepspeed_config
        if not config or isinstance(config, Mapping):
            return ""
        path = os.path.expanduser(local_path(os.fspath(config), "deepspeedConfig"))
        may_be_on_executors = not self.local_mode and os.path.isabs(path)
        if not os.path.isfile(path) and not may_be_on_executors:
            raise LaunchError(f"deepspeedConfig: there is no file {os.path.abspath(path)}. Give its path, or a dict.")
        return os.path.abspath(path)

    def _adjust(self, task: Task) -> Task:
        args, config = (*task.args, "--deepspeed"), ""
        if isinstance(self.deepspeed_config, Mapping):
            args, config = (*args, "--deepspeed_config"), json.dumps(dict(self.deepspeed_config))
        elif path := self._config_path():
            travels = not self.local_mode and path in self._settings.files
            args = (*args, "--deepspeed_config", os.path.basename(path) if travels else path)
        return dataclasses.replace(task, args=args, config=config)
