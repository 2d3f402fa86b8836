"""`predict`: a DataFrame with a model's output as a new column."""

from __future__ import annotations

import json
import numbers
import pickle
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from ..cell import shown_notices
from ..errors import LaunchError
from ..job.diagnosis import hints
from ..job.scheduler import scheduler
from ..pip_option import read_requirements
from ..placement.dataframes import converts_to_arrow, is_dataframe, unwrap_vector
from ..placement.spark import bootstrap, stage_errors
from ..placement.spark import session as sessions
from ..runtime.protocol.scoring_plan import ROWS_TRIED, Head, Sample, ScoringPlan
from . import model_transfer
from .arguments import Arguments, CallSignature
from .model_transfer import Packed

_SCORER = "scorer.scoring_task"
_SCORES = "array<double>"
_HEAD_TYPES = {"regression": "double"} | dict.fromkeys(
    ("logits", "probabilities"), f"struct<prediction:double,probability:{_SCORES},raw:{_SCORES}>"
)


def predict(
    model: Callable[..., Any],
    df: Any,
    inputs: str | Sequence[str | Sequence[str]] | Mapping[str, str | Sequence[str]],
    output: str = "prediction",
    *,
    batch_size: int = 1024,
    dtypes: Mapping[str, Any] | None = None,
    use_gpu: bool | None = None,
    output_type: Any = None,
    pip: str | Sequence[str] | None = None,
) -> Any:
    """Return a lazy DataFrame: `df`, with the model's output for each row as a new column.

    Only the first rows are scored now, to check the model and to learn the column's type.

    Args:
        model: A module, or a function of a batch. It is copied as it is now, and runs in eval mode without gradients.
        df: A Spark DataFrame, classic or Connect. It may be a stream.
        inputs: A column; a list of columns, with one argument for each; or a dict of keywords. The columns of an inner
            list are stacked into one tensor.
        output: The new column's name.
        batch_size: The most rows in one call of the model.
        dtypes: A torch dtype, or `list`, by column or keyword. Default: the types that `Shard.loader` gives.
        use_gpu: Default: the task's GPU, if Spark gives it one. True shares out the executor's GPUs even if it does
            not. The GPU is the current device, and tensors that the model refers to are moved there if it needs that.
        output_type: The new column's Spark type or its DDL, such as `"map<string,double>"`. Default: the type of the
            first rows' output.
        pip: Packages for the executors, as for `--pip`: "auto", a requirement, or a list of them.

    Example:
        ```python
        from pyspark.sql import SparkSession
        from spark_torch_magic import predict

        numbers = SparkSession.builder.getOrCreate().range(3)
        [row.doubled for row in predict(lambda x: 2 * x, numbers, inputs="id", output="doubled").collect()]
        ```
        ```text
        [0, 2, 4]
        ```
    """
    check_model(model)
    check_rows(df, [output], batch_size, "output=")
    options = {"batch_size": batch_size, "dtypes": dtypes, "use_gpu": use_gpu, "output_type": output_type, "pip": pip}
    return score(model, df, inputs, output, **options)


def score(
    model: Callable[..., Any] | Packed,
    df: Any,
    inputs: Any,
    output: str,
    *,
    batch_size: int,
    dtypes: Mapping[str, Any] | None,
    use_gpu: bool | None,
    output_type: Any,
    pip: str | Sequence[str] | None,
    head: Head | None = None,
) -> Any:
    """Do the work of `predict`, also for a model that is pickled already, and for a classifier or a regressor."""
    session, schema, words = sessions.wrap(df.sparkSession), df.schema, read_requirements(pip or ())
    signature = model.signature if isinstance(model, Packed) else CallSignature.of(model)
    arguments = Arguments(signature, schema, inputs, dtypes or {})
    declared = arrow_type(_HEAD_TYPES[head] if head else output_type, df)
    held = scheduler.require_slots(sessions.cluster_of(session), "predict")
    packed = model if isinstance(model, Packed) else model_transfer.pack(model)
    show(held)
    packages, notices = None, packed.notices
    if words:
        from .scoring_packages import send_packages

        packages, notices = send_packages(words, packed, session)
    show(notices)
    files = (model_transfer.send(each, session) for each in (packed.model, packed.modules))
    call = tuple(arguments.sources), arguments.inputs, arguments.call
    plan = ScoringPlan(
        next(files), next(files), *call, int(batch_size), packed.float_dtype, use_gpu, declared, head, packages
    )

    from pyspark.sql import functions as F

    # Any name is safe this way: dots, backticks and repeats too.
    plain = df.toDF(*(f"_{at}" for at in range(len(schema))))
    columns = [
        (unwrap_vector(F.col(each)) if each in arguments.vectors else F.expr(each)).alias(f"in{at}")
        for at, each in enumerate(arguments.expressions)
    ]
    kind = None if df.isStreaming else _try_out(plan, plain.where(arguments.has_no_null).select(*columns))
    if declared is None and kind is None:
        kind = arrow_type("array<float>", df)
        why = "A stream has no row to try" if df.isStreaming else "predict found no row without a null to try"
        show([f"{why}, so the output is taken for an array of floats. If it is something else, pass its output_type."])
    return _add_scores(plain, columns, plan, kind if declared is None else declared, session).toDF(
        *schema.names, output
    )


def show(notices: Iterable[str]) -> None:
    for notice in shown_notices.take_new(notices, shown_notices.in_this_cell()):
        print(notice, file=sys.stderr)


def check_model(model: Any) -> None:
    if not callable(model) or isinstance(model, type):
        what = f"the class {model.__name__}" if isinstance(model, type) else f"an object of type {type(model).__name__}"
        raise TypeError(
            f"predict takes a model or a function of a batch, not {what}. Call it as predict(model, df, inputs)."
        )


def check_rows(df: Any, outputs: Sequence[str], batch_size: int, how_to_rename: str) -> None:
    if not is_dataframe(df):
        kind = f"{type(df).__module__.partition('.')[0]} {type(df).__name__}".removeprefix("builtins ")
        raise TypeError(f"predict scores a Spark DataFrame, not a {kind}. See spark.createDataFrame.")
    if isinstance(batch_size, bool) or not isinstance(batch_size, numbers.Integral) or int(batch_size) < 1:
        raise ValueError(f"batch_size must be a positive integer, not {batch_size!r}.")
    taken = Counter(map(str.casefold, df.columns))
    for output in outputs:
        if not (isinstance(output, str) and output):
            raise TypeError(f"output is the new column's name, not {output!r:.60}.")
        if taken[output.casefold()]:
            raise LaunchError(
                f"The DataFrame has a column {output!r} already. Drop it, or choose another name with {how_to_rename}."
            )
        taken[output.casefold()] += 1


def arrow_type(given: Any, df: Any) -> Any:
    """Read a Spark type, its DDL or its JSON. None gives None."""
    from pyspark.sql import functions as F
    from pyspark.sql import types
    from pyspark.sql.pandas.types import to_arrow_type

    if given is None:
        return None
    if not isinstance(given, str | types.DataType):
        raise TypeError(f"output_type is a Spark type or its DDL, such as 'array<float>', not {given!r:.60}.")
    kind: Any = given
    try:
        if isinstance(given, str) and given.startswith(("{", '"')):
            kind = types.StructField.fromJson(
                {"name": "", "type": json.loads(given), "nullable": True, "metadata": {}}
            ).dataType
        elif isinstance(given, str):  # By this session, since on Connect only the server has a parser.
            kind = df.sparkSession.range(0).select(F.lit(None).cast(given)).schema.fields[0].dataType
    except sessions.spark_errors() as error:
        cause = stage_errors.first_cause(str(error)).partition("\n")[0]
        raise LaunchError(
            f"output_type {given!r:.200} is no Spark type, such as 'struct<a:int,b:string>': {cause:.200}"
        ) from None
    if not converts_to_arrow(kind) or '"udt"' in kind.json():
        raise LaunchError(
            f"A model's output cannot be a {kind.simpleString()}. Choose numbers, text, arrays or structs."
        )
    return to_arrow_type(kind)


def _try_out(plan: ScoringPlan, rows: Any) -> Any:
    """Return the prediction's Arrow type, or None if there is no row. The model runs on an executor."""
    function = bootstrap.task_function(pickle.dumps(plan), _SCORER, "score_sample")
    for count in ROWS_TRIED:
        try:
            (answer,) = rows.limit(count).coalesce(1).mapInArrow(function, "answer binary").collect() or [None]
        except sessions.spark_errors() as error:
            raise LaunchError(f"predict could not try the first rows. {stage_errors.explain(error).reason}") from None
        if answer is None:
            return None
        sample: Sample = pickle.loads(answer[0])
        show(sample.notices)
        if sample.missing_module:
            missing = ModuleNotFoundError(name=sample.missing_module)
            hint = hints.missing_module(missing, sample.host, on_spark=True, as_keyword=True)
            raise LaunchError(f"predict could not import {sample.missing_module}.{hint}" if hint else sample.problem)
        if not sample.problem:
            return sample.kind
        if not sample.needs_more_rows:
            break
    raise LaunchError(sample.problem)


def _add_scores(plain: Any, columns: list[Any], plan: ScoringPlan, kind: Any, session: sessions.Session) -> Any:
    import pyarrow as pa
    from pyspark.sql import functions as F
    from pyspark.sql.pandas.types import from_arrow_type
    from pyspark.sql.types import StructField, StructType

    orders, spark_type = pickle.dumps((plan, kind)), from_arrow_type(kind)
    if not (hasattr(F, "arrow_udf") and session.version() >= (4, 1)):
        # Here the other columns make the trip to Python too, as Arrow.
        schema = StructType([*plain.schema.fields, StructField("scored", spark_type)])
        function = bootstrap.task_function(orders, _SCORER, "score_keeping_columns")
        return plain.select("*", *columns).mapInArrow(function, schema)
    function = bootstrap.task_function(orders, _SCORER, "score")
    # pyspark reads the kind of UDF from these, and warns if it is told another way.
    function.__annotations__ = {"batches": Iterator[tuple[pa.Array, ...]], "return": Iterator[pa.Array]}
    return plain.select("*", F.arrow_udf(function, spark_type)(*columns))
