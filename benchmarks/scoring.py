"""`predict` beside pyspark's `predict_batch_udf`, and wide tables beside one array column."""

import contextlib
import re
import tempfile
from pathlib import Path

from harness import main, show, take_turns, target, timed
from launch import FULL_JVM

# isort: split
from helpers.sparks import classic_kernel
from helpers.support import python_workers

ROWS, WIDE_ROWS = 400_000, 100_000
SET_UP = """
import numpy, pyarrow as pa, pyarrow.parquet as pq, time, torch
from pyspark.ml.functions import predict_batch_udf
from spark_torch_magic import predict
from spark_torch_magic.ml import TorchModel

def write(name, rows, width, as_array=True, files=2):
    __import__("os").makedirs(name)
    for file in range(files):
        values = numpy.random.default_rng(file).random((rows // 2, width), "f4")
        array = pa.ListArray.from_arrays(numpy.arange(len(values) + 1, dtype="i4") * width, values.ravel())
        columns = {"x": array} if as_array else {f"f{n}": values[:, n] for n in range(width)}
        pq.write_table(pa.table(columns), f"{name}/{file}.parquet", row_group_size=20_000, use_dictionary=False)
    return spark.read.parquet(name)

def network(width):
    return torch.nn.Sequential(torch.nn.Linear(width, 128), torch.nn.ReLU(), torch.nn.Linear(128, 4))

def consume(frame):
    frame.select("prediction").write.format("noop").mode("overwrite").save()

def peer(model, df):
    def load():
        return lambda x: model(torch.from_numpy(x)).detach().numpy()
    from pyspark.sql.types import ArrayType, FloatType
    udf = predict_batch_udf(load, return_type=ArrayType(FloatType()), batch_size=1024, input_tensor_shapes=[[64]])
    return df.withColumn("prediction", udf("x"))
"""


def spark_kernel(stack, folder, master="local[2]"):
    kernel = stack.enter_context(classic_kernel(folder, master, {**FULL_JVM, "spark.driver.memory": "2g"}))
    kernel.run(SET_UP)
    return kernel


def workers_peak(kernel):
    """In MiB, of the Python worker that has grown the most."""
    workers = python_workers(kernel.marker)
    statuses = [open(f"/proc/{each.pid}/status").read() for each in workers]  # noqa: SIM115
    return max(int(each.split("VmHWM:")[1].split()[0]) for each in statuses) >> 10


def against_pyspark(stack, folder, rounds):
    kernel = spark_kernel(stack, folder)
    kernel.run(f"model, df = network(64), write('small', {ROWS}, 64); large = write('large', {ROWS}, 64, files=20)")
    cells = {"ours": "consume(predict(model, df, 'x'))", "predict_batch_udf": "consume(peer(model, df))"}
    cells["TorchModel"] = "consume(TorchModel(model, 'x').transform(df))"
    kernel.run(cells["ours"])
    peaks = [workers_peak(kernel), timed(kernel, "consume(predict(model, large, 'x'))") and workers_peak(kernel)]
    kernel.run(cells["predict_batch_udf"])
    for frame, rows in (("df", ROWS), ("large", 10 * ROWS)):
        on_frame = {name: re.sub(r"\bdf\b", frame, code) for name, code in cells.items()}
        contenders = {name: lambda at=at, rows=rows: rows / timed(kernel, at) for name, at in on_frame.items()}
        median = show(
            f"Scoring {rows:,} rows of 64 floats, the call included", take_turns(rounds, **contenders), "rows/s"
        )
        target("times predict_batch_udf", median["ours"] / median["predict_batch_udf"], at_least=1.5)
        target("TorchModel.transform, of predict", median["TorchModel"] / median["ours"], at_least=0.95)
    target(f"a worker's peak at ten times the rows, from {peaks[0]} MiB", peaks[1] / peaks[0], at_most=1.1)


def large_model(stack, folder, rounds):
    for master in ("local[2]", "local-cluster[2,1,2048]"):
        with contextlib.ExitStack() as session:
            kernel = spark_kernel(session, Path(tempfile.mkdtemp(dir=folder)), master)
            kernel.run("model, df = network(64), write('t', 4000, 64).repartition(20)")
            samples = {"a small model, new workers": [timed(kernel, "consume(predict(model, df, 'x'))")]}
            kernel.run("model.register_buffer('ballast', torch.ones(1 << 28))")

            def first(kernel=kernel):
                kernel.run("model.ballast += 1")
                return timed(kernel, "frame = predict(model, df, 'x'); consume(frame)")

            samples |= take_turns(rounds, first=first, second=lambda kernel=kernel: timed(kernel, "consume(frame)"))
            median = show(f"A new model of 1 GiB over 20 tasks, on {master}. The first job has the call", samples)
            target("the first job, times the second", median["first"] / median["second"], at_most=3)


def saving(stack, folder, rounds):
    kernel = spark_kernel(stack, folder)
    kernel.run("model = network(64); model.register_buffer('ballast', torch.rand(9 << 26)); df = write('t', 40, 64)")
    cells = {"save": "TorchModel(model, 'x').write().overwrite().save('m')", "load": "loaded = TorchModel.load('m')"}
    show(
        "A stage of 2.25 GiB",
        take_turns(rounds, **{name: lambda at=at: timed(kernel, at) for name, at in cells.items()}),
    )
    assert kernel.value("torch.equal(loaded.getModel().ballast, model.ballast), loaded.transform(df).count()") == (
        True,
        40,
    )


def wide(stack, folder, rounds):
    kernel = spark_kernel(stack, folder)
    kernel.run(f"array, wide = write('array', {WIDE_ROWS}, 1000), write('wide', {WIDE_ROWS}, 1000, False)")
    kernel.run("model, names = network(1000), wide.columns")
    cells = {"array": "consume(predict(model, array, 'x'))", "wide": "consume(predict(model, wide, [names]))"}
    samples = take_turns(rounds + 1, **{name: lambda code=code: timed(kernel, code) for name, code in cells.items()})
    median = show("predict on 1,000 values a row", {name: each[1:] for name, each in samples.items()})
    target("times one array column", median["wide"] / median["array"], at_most=2)

    epochs = {"array": [], "wide": []}

    def load(name, stack):
        body = f"loader = {name}.loader(256, shuffle=True, stack={stack})\nfor _ in range(5): sum(1 for _ in loader)"
        cell = f"start = time.perf_counter()\n{body}\nseconds = time.perf_counter() - start"
        whole = timed(kernel, f"%%torch_distribute --data {name} --out seconds\n{cell}")
        epochs[name].append(kernel.value("seconds"))
        return whole

    samples = take_turns(rounds, array=lambda: load("array", None), wide=lambda: load("wide", "{'x': names}"))
    median = show("Making the loader, and five shuffled epochs", epochs)
    target("times one array column", median["wide"] / median["array"], at_most=2)
    median = show("The whole cell, with Spark's delivery of the shards", samples)
    target("times one array column", median["wide"] / median["array"], at_most=2)


if __name__ == "__main__":
    main(__doc__, [against_pyspark, large_model, saving, wide])
