"""The `Param`s that say how a model scores rows. A `TorchEstimator` hands them on to its `TorchModel`."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Mapping
from typing import Any

from pyspark.ml.param import Param, Params, TypeConverters
from pyspark.sql.types import DataType

from ..pip_option import read_requirements
from ..runtime.protocol.scoring_plan import Head
from ..scoring.arguments import dtype_name


def declare(name: str, doc: str, converter: Callable[[Any], Any] | None = None) -> Any:
    return Param(Params._dummy(), name, doc, converter)


def with_accessors(cls: Any) -> Any:
    """Give a class `getName` and `setName` for each `Param` that it declares, as Spark's own stages have."""

    def add(name: str, doc: str) -> None:
        def getter(self: Any) -> Any:
            return self.getOrDefault(name)

        def setter(self: Any, value: Any) -> Any:
            return self._set(**{name: value})

        for verb, method in (("get", getter), ("set", setter)):
            method.__name__, method.__doc__ = f"{verb}{name[0].upper()}{name[1:]}", f"{verb.title()} {name}: {doc}"
            setattr(cls, method.__name__, method)

    for param in [each for each in vars(cls).values() if isinstance(each, Param)]:
        add(param.name, param.doc)
    return cls


def _one_of(*choices: str) -> Callable[[Any], Any]:
    def check(value: Any) -> Any:
        if value not in choices:
            raise TypeError(f"It is {' or '.join(map(repr, choices))}, not {value!r:.60}.")
        return value

    return check


def _dtype_names(dtypes: Any) -> dict[str, str]:
    """Name the dtypes, since Spark saves a `Param` as JSON."""
    if not isinstance(dtypes, Mapping):
        raise TypeError(f"It maps columns to types, such as {{'label': torch.int64}}, and is not {dtypes!r:.60}.")
    return {name: kind for name, dtype in dtypes.items() if (kind := dtype_name(name, dtype))}


def _requirements(given: Any) -> list[str]:
    return list(read_requirements(given))


def _type_text(kind: Any) -> str:
    return str(kind.json() if isinstance(kind, DataType) else TypeConverters.toString(kind))


@with_accessors
class ScoringParams(Params):
    """`predict`'s arguments, and the task."""

    inputs = declare("inputs", "the model's columns, in any form that predict takes.")
    outputCol = declare("outputCol", "the column for the prediction.", TypeConverters.toString)
    task = declare(
        "task",
        '"classification" or "regression", or None for the model\'s output as it is.',
        _one_of("classification", "regression"),
    )
    scores = declare(
        "scores", 'what a classifier gives: "logits" or "probabilities".', _one_of("logits", "probabilities")
    )
    probabilityCol = declare(
        "probabilityCol", 'a classifier\'s column of probabilities, or "".', TypeConverters.toString
    )
    rawPredictionCol = declare(
        "rawPredictionCol", 'a classifier\'s column of raw scores, or "".', TypeConverters.toString
    )
    outputType = declare("outputType", "with no task, the output's Spark type or its DDL.", _type_text)
    batchSize = declare("batchSize", "the most rows in one call of the model.", TypeConverters.toInt)
    dtypes = declare("dtypes", "a torch dtype, or list, by column or keyword.", _dtype_names)
    useGpu = declare("useGpu", "whether to use GPUs. By default, those that Spark gives.", TypeConverters.toBoolean)
    pip = declare("pip", 'packages for the executors: "auto", or requirements.', _requirements)

    def __init__(self) -> None:
        super().__init__()
        self._setDefault(inputs="features", outputCol="prediction", task=None, scores="logits", outputType=None)
        self._setDefault(probabilityCol="probability", rawPredictionCol="rawPrediction")
        self._setDefault(batchSize=1024, dtypes={}, useGpu=None, pip=None)

    def setParams(self, **values: Any) -> Any:
        """Set several params by name, and return this stage."""
        for name in values:
            if not self.hasParam(name):
                close = difflib.get_close_matches(name, [each.name for each in self.params], 1)
                hint = f"Did you mean {close[0]!r}?" if close else "explainParams() lists them."
                raise TypeError(f"{type(self).__name__} has no param {name!r}. {hint}")
        return self._set(**values)

    def _head(self) -> Head | None:
        """Return what is made of the model's output, having checked that the params agree."""
        task = self.getOrDefault("task")
        for name in ("probabilityCol", "rawPredictionCol", "scores"):
            if task != "classification" and self.isSet(name) and self.getOrDefault(name):
                raise ValueError(f'{name} is for a classifier. Pass task="classification", or leave it out.')
        head: Head | None = self.getOrDefault("scores") if task == "classification" else task
        return head

    def _added_columns(self) -> dict[str, str]:
        """Name the columns that `transform` adds, by the field of a classifier's output that each has."""
        names = (
            {"raw": "rawPredictionCol", "probability": "probabilityCol"}
            if self._head() in ("logits", "probabilities")
            else {}
        )
        chosen = {field: self.getOrDefault(name) for field, name in (names | {"prediction": "outputCol"}).items()}
        return {field: column for field, column in chosen.items() if column or field == "prediction"}
