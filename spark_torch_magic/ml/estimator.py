"""`TorchEstimator`: distributed training as a stage of Spark ML."""

from __future__ import annotations

import dataclasses
import inspect
import secrets
from collections.abc import Callable, Mapping
from typing import Any

from pyspark.ml import Estimator
from pyspark.ml.param import Param, TypeConverters

from ..cell import prepare
from ..cell.call_label import describe_call
from ..cell.notebook import Notebook, current_shell
from ..cell.submission import Submission
from ..distributors import common
from ..errors import DistributeError, LaunchError
from ..placement.choice import place
from ..placement.gang import Placement
from ..runtime.data.table import no_such_column
from ..runtime.rank import estimator_fit
from ..scoring import model_transfer, prediction
from ..scoring.arguments import Arguments, CallSignature, columns_in
from ..settings import Settings
from . import persistence, pool_threads
from .model import TorchModel
from .params import ScoringParams, declare, with_accessors

_NOT_FOR_A_FIT = ("data", "out_table", "detach")


@with_accessors
class TorchEstimator(Estimator, ScoringParams, persistence.Persistent):
    """A stage of Spark ML that runs `train(shard, **params)` on ranks, and gives a `TorchModel` of what it returns.

    Each param has a getter and a setter, such as `setNumProcesses`.

    Args:
        train: The training function. It receives the rank's `Shard` with the process group ready, and returns a module
            or a function of a batch.
        inputs: The model's columns, in any form that `predict` takes. Default: "features".
        params: Keywords for `train`. Each becomes a `Param` that can be tuned: `estimator.getParam("lr")`.
        numProcesses: The number of ranks. Default: 1.
        localMode: Whether to train on the driver's machine. Default: False.
        columns: The columns that a shard has. The others do not travel. Default: all.
        keywords: `TorchModel`'s params, which are checked before training and handed on to the model. Also
            `TorchDistributor`'s options, such as `seed` and `restarts`, but not `data`, `out_table` or `detach`.

    Example:
        ```python
        import torch
        from pyspark.sql import SparkSession
        from spark_torch_magic.ml import TorchEstimator


        def train(shard, lr):
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
            optimizer = torch.optim.SGD(model.parameters(), lr)
            for batch in shard.loader(10):
                optimizer.zero_grad()
                torch.nn.functional.mse_loss(model(batch["x"])[:, 0], batch["y"]).backward()
                optimizer.step()
            return model


        df = SparkSession.builder.getOrCreate().range(2000).selectExpr("array(cos(id)) as x", "3 * cos(id) as y")
        estimator = TorchEstimator(train, inputs="x", params={"lr": 0.3}, numProcesses=2, task="regression")
        round(estimator.fit(df).transform(df).first().prediction, 1)
        ```
        ```text
        3.0
        ```
    """

    numProcesses = declare("numProcesses", "the number of ranks.", TypeConverters.toInt)
    localMode = declare("localMode", "whether to train on the driver's machine.", TypeConverters.toBoolean)
    columns = declare("columns", "the columns that a shard has. By default, all.", TypeConverters.toListString)

    def __init__(
        self,
        train: Callable[..., Any] | None = None,
        inputs: Any = None,
        params: Mapping[str, Any] | None = None,
        **keywords: Any,
    ) -> None:
        super().__init__()
        self._setDefault(numProcesses=1, localMode=False, columns=None)
        self._train, self._train_params = train, tuple(params or ())
        self._options = {name: keywords.pop(name) for name in common.OPTION_NAMES & keywords.keys() - {"pip"}}
        for name in self._options.keys() & _NOT_FOR_A_FIT:
            raise TypeError(f"TorchEstimator takes no {name}: fit() gives it its rows, and waits for its model.")
        self.setParams(**keywords, **{} if inputs is None else {"inputs": inputs})
        for name in self._train_params:
            if not (isinstance(name, str) and name.isidentifier()) or hasattr(self, name):
                raise ValueError(
                    f"{name!r} cannot be a key of params, which are the estimator's attributes. Rename it."
                )
            setattr(self, name, Param(self, name, "a keyword of the train function."))
        self._params = None  # Spark's cached list of them.
        self._set(**params or {})
        self._settings({})
        pool_threads.watch(current_shell())

    def _settings(self, frames: Mapping[str, Any]) -> Settings:
        get, options = self.getOrDefault, common.read_options(type(self).__name__, self._options)
        if folder := options.get("checkpoint_dir"):  # Or one fold would go on from another's weights.
            options["checkpoint_dir"] = f"{folder.rstrip('/')}/fit-{secrets.token_hex(8)}"
        return Settings(
            get("numProcesses"), not get("localMode"), get("useGpu"), pip=get("pip") or (), data=frames, **options
        )

    def _fit(self, dataset: Any) -> TorchModel:
        train, values = self._train, {name: self.getOrDefault(name) for name in self._train_params}
        if not callable(train):
            raise TypeError(f"train is a function of a shard that returns the model, not {train!r:.60}.")
        _check_call(train, values)
        stage, rows = self._checked_stage(dataset), self._training_rows(dataset)
        settings, given = self._settings({"shard": rows}), self.getOrDefault("dtypes") or {}

        def make() -> tuple[Submission, Placement]:
            placement, dtypes = place(settings), {name: given[name] for name in given if name in rows.columns}
            arguments, notebook = (train, values, dtypes, placement.plan.backend), Notebook(current_shell())
            submission = prepare.from_function(
                estimator_fit.fit, arguments, {}, notebook, placement.plan, settings, False
            )
            label = describe_call(train, (), values)
            return dataclasses.replace(submission, label=label), placement

        with pool_threads.cancelled_with_cell() as on_start:
            job = common.launch(make, settings, in_background=False, on_start=on_start)
        if not callable(model := job.result()) or isinstance(model, type):
            returned = "None" if model is None else f"a value of type {type(model).__name__}"
            error = DistributeError(
                f"train must return the model, or a function of a batch, and on rank 0 it returned {returned}. "
                "That value is in this error's job.result()."
            )
            error.job = job
            raise error
        return stage.setModel(model)

    def _checked_stage(self, dataset: Any) -> TorchModel:
        """Make the fit's `TorchModel`, and check now what would otherwise fail only after the training."""
        stage: TorchModel = self._copyValues(TorchModel())
        get, added = self.getOrDefault, list(self._added_columns().values())
        prediction.check_rows(dataset, added, get("batchSize"), "outputCol, probabilityCol or rawPredictionCol")
        prediction.arrow_type(get("outputType"), dataset)
        scored, dtypes = columns_in(get("inputs")), get("dtypes") or {}
        for name in dtypes.keys() - {*scored, *dataset.columns}:
            raise LaunchError(f"dtypes: {no_such_column('The DataFrame', name, dataset.columns)}")
        stage.setParams(dtypes={name: kind for name, kind in dtypes.items() if name in scored})
        Arguments(CallSignature(None, False), dataset.schema, get("inputs"), stage.getOrDefault("dtypes"))
        return stage

    def _training_rows(self, dataset: Any) -> Any:
        if (wanted := self.getOrDefault("columns")) is None:
            return dataset
        for name in set(wanted) - set(dataset.columns):
            raise LaunchError(f"columns: {no_such_column('The DataFrame', name, dataset.columns)}")
        return dataset.select([f"`{name.replace('`', '``')}`" for name in wanted])

    def _to_store(self) -> persistence.Stored:
        params = self._param_values()
        values = {name: params.pop(name) for name in self._train_params}
        options = {name: value for name, value in self._options.items() if name != "env"}  # That may hold secrets.
        return persistence.Stored(model_transfer.pack((self._train, values, options), shown_as="train"), params, {})

    @classmethod
    def _from_store(cls, stored: persistence.Stored) -> TorchEstimator:
        train, values, options = persistence.unpickle(stored.packed)
        return cls(train, params=values, **stored.params, **options)


def _check_call(train: Callable[..., Any], values: Mapping[str, Any]) -> None:
    try:
        inspect.signature(train).bind(None, **values)
    except TypeError as error:
        raise LaunchError(f"train is called with a shard, and then params ({', '.join(values)}): {error}.") from None
    except ValueError:  # Some callables have no signature.
        pass
