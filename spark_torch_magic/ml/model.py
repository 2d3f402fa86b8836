"""`TorchModel`: `predict` as a stage of Spark ML."""

from __future__ import annotations

import secrets
from collections.abc import Callable
from typing import Any

from pyspark.ml import Model
from pyspark.ml.functions import array_to_vector
from pyspark.sql import functions as F

from ..runtime.protocol.scoring_plan import WEIGHTS_NAME
from ..scoring import model_transfer, prediction
from ..scoring.model_transfer import Packed
from . import persistence
from .params import ScoringParams


class TorchModel(Model, ScoringParams, persistence.Persistent):
    """A stage of Spark ML that scores rows with a torch module, or with a function of a batch.

    The model is copied at each `transform`. Each param has a getter and a setter, such as `setBatchSize`.

    Args:
        model: A module, or a function of a batch.
        inputs: The model's columns, in any form that `predict` takes. Default: "features".
        outputCol: The new column. Default: "prediction".
        task: "classification" or "regression". Default: None, with which the column has the model's output as it is.
        scores: What a classifier gives: "logits", the default, or "probabilities" if it ends in a softmax or a sigmoid.
            Logits that look like probabilities draw a notice.
        probabilityCol: A classifier's column of probabilities, or "" for none. Default: "probability".
        rawPredictionCol: A classifier's column of raw scores, or "" for none. Default: "rawPrediction".
        params: `outputType`, `batchSize`, `dtypes`, `useGpu` and `pip`, which mean what `predict`'s arguments do.

    Example:
        ```python
        from pyspark.sql import SparkSession
        from spark_torch_magic.ml import TorchModel

        numbers = SparkSession.builder.getOrCreate().range(3)
        stage = TorchModel(lambda x: 10 * x - 15.0, inputs="id", task="classification")
        [row.prediction for row in stage.transform(numbers).collect()]
        ```
        ```text
        [0.0, 0.0, 1.0]
        ```
    """

    def __init__(self, model: Callable[..., Any] | None = None, inputs: Any = None, **params: Any) -> None:
        super().__init__()
        self._model: Any = None  # A loaded stage has it `Packed`, so that only executors run its code.
        self._seen_type: str | None = None  # Of its last output with no task. A stream has no rows to tell it by.
        self.setParams(**params, **{} if inputs is None else {"inputs": inputs})
        if model is not None:
            self.setModel(model)

    def getModel(self) -> Any:
        """Return the module or function. A loaded stage unpickles a new copy, which `setModel` can put in its place."""
        return persistence.unpickle(self._model) if isinstance(self._model, Packed) else self._model

    def setModel(self, model: Callable[..., Any]) -> TorchModel:
        """Replace the stage's model, and return the stage.

        Args:
            model: A module, or a function of a batch.
        """
        prediction.check_model(model)
        self._model, self._seen_type = model, None
        return self

    @staticmethod
    def loadWeights(path: str) -> dict[str, Any]:
        """Return the `state_dict` of a saved stage. Unlike `load`, it works on any version of Python.

        Args:
            path: The stage's folder, such as `pipeline/stages/2_TorchModel_...`.
        """
        weights: dict[str, Any] = persistence.read_first(path, WEIGHTS_NAME)
        return weights

    def _transform(self, dataset: Any) -> Any:
        head, added, get = self._head(), self._added_columns(), self.getOrDefault
        prediction.check_rows(
            dataset, list(added.values()), get("batchSize"), "outputCol, probabilityCol or rawPredictionCol"
        )
        is_classifier = head in ("logits", "probabilities")
        column = f"scores_{secrets.token_hex(4)}" if is_classifier else added["prediction"]
        scored = prediction.score(
            self._require_model(),
            dataset,
            get("inputs"),
            column,
            batch_size=get("batchSize"),
            dtypes=get("dtypes"),
            use_gpu=get("useGpu"),
            output_type=None if head else get("outputType") or (self._seen_type if dataset.isStreaming else None),
            pip=get("pip"),
            head=head,
        )
        if not is_classifier:
            self._seen_type = scored.schema.fields[-1].dataType.json()
            return scored
        parts = {name: F.col(column)[field] for field, name in added.items()}
        vectors = {name: F.when(part.isNotNull(), array_to_vector(part)) for name, part in parts.items()}
        columns = vectors | {added["prediction"]: parts[added["prediction"]]}
        return scored.select("*", *(each.alias(name) for name, each in columns.items())).drop(column)

    def _require_model(self) -> Any:
        if self._model is None:
            raise ValueError("This TorchModel has no model. Pass model=, or call setModel().")
        return self._model

    def _to_store(self) -> persistence.Stored:
        model = self._require_model()
        packed = model if isinstance(model, Packed) else model_transfer.pack(model, with_weights=True)
        return persistence.Stored(packed, self._param_values(), {"seenType": self._seen_type})

    @classmethod
    def _from_store(cls, stored: persistence.Stored) -> TorchModel:
        stage = cls(**stored.params)
        stage._model, stage._seen_type = stored.packed, stored.details["seenType"]
        return stage
