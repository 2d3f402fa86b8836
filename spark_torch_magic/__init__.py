"""Run a notebook cell as distributed PyTorch: `%load_ext spark_torch_magic`.

Then put `%%torch_distribute -n 2 --out model` on top of a training cell. `%torch_distribute --help` lists its options.

The names in `__all__`, and those of `spark_torch_magic.ml`, are the whole public interface. All else is private.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

if _TYPE_CHECKING:
    from .distributors.deepspeed import DeepspeedTorchDistributor as DeepspeedTorchDistributor
    from .distributors.tensorflow import MirroredStrategyRunner as MirroredStrategyRunner
    from .distributors.torch import TorchDistributor as TorchDistributor
    from .errors import DistributeError as DistributeError
    from .errors import JobCancelled as JobCancelled
    from .errors import JobTimeout as JobTimeout
    from .errors import LaunchError as LaunchError
    from .errors import RankError as RankError
    from .handles.job import Job as Job
    from .handles.lookup import attach as attach
    from .handles.profile import Profile as Profile
    from .handles.sweep import Sweep as Sweep
    from .runtime.data.shard import Shard as Shard
    from .runtime.rank.parquet.parquet_data import ParquetData as ParquetData
    from .runtime.rank.training_api import load_checkpoint as load_checkpoint
    from .runtime.rank.training_api import report as report
    from .runtime.rank.training_api import resumable as resumable
    from .runtime.rank.training_api import save_checkpoint as save_checkpoint
    from .scoring.prediction import predict as predict

# Lazy, because ranks and executors import this file too and have only `runtime`.
_HOMES = {
    "TorchDistributor": "distributors.torch",
    "DeepspeedTorchDistributor": "distributors.deepspeed",
    "MirroredStrategyRunner": "distributors.tensorflow",
    "Job": "handles.job",
    "Sweep": "handles.sweep",
    "attach": "handles.lookup",
    "Profile": "handles.profile",
    "DistributeError": "errors",
    "LaunchError": "errors",
    "RankError": "errors",
    "JobCancelled": "errors",
    "JobTimeout": "errors",
    "predict": "scoring.prediction",
    "Shard": "runtime.data.shard",
    "ParquetData": "runtime.rank.parquet.parquet_data",
    "report": "runtime.rank.training_api",
    "resumable": "runtime.rank.training_api",
    "save_checkpoint": "runtime.rank.training_api",
    "load_checkpoint": "runtime.rank.training_api",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> _Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)


def load_ipython_extension(shell: _Any) -> None:
    _import_module(f"{__name__}.magic.magics").load(shell)


def unload_ipython_extension(shell: _Any) -> None:
    _import_module(f"{__name__}.magic.magics").unload(shell)
