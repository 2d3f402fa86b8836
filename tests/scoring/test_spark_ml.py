"""`TorchModel` and `TorchEstimator` among Spark's own stages, on classic Spark and Connect."""

import json

import pytest
from helpers.pipelines import ROWS, define_pipeline
from helpers.sparks import connect_kernel
from helpers.support import assert_gone
from helpers.trackers import MLFLOW

pytestmark = pytest.mark.long
IMPORTS = """
from pyspark.ml import PipelineModel
from pyspark.ml.evaluation import *
from pyspark.ml.tuning import *
from spark_torch_magic.ml import *
numbers = spark.range(0, 40, 1, 2).selectExpr("id", "array(id / 10) as x", "3 * id / 10 as label")
"""


@pytest.fixture
def kernel(spark_place):
    spark_place.kernel.run(IMPORTS)
    return spark_place.kernel


@pytest.mark.repeat("spark-cluster")  # The manual's pipeline runs there.
def test_a_pipeline_is_fitted_evaluated_saved_and_loaded_in_a_new_process(kernel, connect_server, tmp_path):
    define_pipeline(kernel)
    assert "train(lr=0.05) succeeded" in kernel.run("fitted = pipeline.fit(rows); scored = fitted.transform(rows)").text
    assert kernel.value("scored.dtypes[-3:]") == [
        ("rawPrediction", "vector"),
        ("probability", "vector"),
        ("prediction", "double"),
    ]
    assert kernel.value("MulticlassClassificationEvaluator(metricName='accuracy').evaluate(scored)") > 0.95
    assert kernel.value("BinaryClassificationEvaluator().evaluate(scored)") > 0.99
    kernel.run("""
        table, net = scored.orderBy("id").collect(), fitted.stages[-1].getModel()
        inputs = torch.tensor([int(row.colour) for row in table]), torch.tensor([[*row.features] for row in table])
        plain = net(inputs[0], inputs[1].float()).softmax(1)[:, 1].tolist()
    """)
    expected = kernel.value("[row.probability[1].item() for row in table]")
    assert (kernel.value("type(net) is Net"), expected) == (True, pytest.approx(kernel.value("plain"), abs=1e-5))
    kernel.run(f"fitted.save({str(tmp_path / 'saved')!r})")
    (kernel.folder / "own_layers.py").unlink()
    (tmp_path / "job").mkdir()
    with connect_kernel(tmp_path / "job", connect_server.url, load=False) as other:
        other.run(f"from pyspark.ml import PipelineModel{ROWS}loaded = PipelineModel.load('{tmp_path}/saved')")
        assert other.value("chances(loaded), 'torch' in __import__('sys').modules") == (expected, False)
        assert other.value("type(loaded.stages[-1].getModel().dense).__name__") == "Doubling"


@pytest.mark.repeat("connect-direct")
def test_cross_validation_in_parallel_leaks_no_weights_and_is_saved(kernel, tmp_path):
    kernel.run(f"""
        shared = nn.Linear(1, 1, bias=False); shared.weight.data.zero_()
        def train(shard, step, layer):
            for _ in resumable(range(1), model=shared):
                shared.weight.data += step  # A fit that began with another's weights would end elsewhere.
            return shared
        estimator = TorchEstimator(
            train, "x", {{"step": 0, "layer": nn.ReLU}}, task="regression", checkpoint_dir="{tmp_path}/run"
        )
        grid = ParamGridBuilder().addGrid(estimator.getParam("step"), [1, 3]).build()
        options = dict(estimator=estimator, estimatorParamMaps=grid, evaluator=RegressionEvaluator(), seed=1)
        tuned = CrossValidator(**options, numFolds=2, parallelism=2, collectSubModels=True).fit(numbers)
    """)
    assert (
        kernel.value("[[each.getModel().weight.item() for each in fold] for fold in tuned.subModels]") == [[1, 3]] * 2
    )
    assert kernel.value("shared.weight.item(), bool(tuned.avgMetrics[1] < 1e-5 < tuned.avgMetrics[0])") == (0, True)
    kernel.run(f"""
        tuned.write().option("persistSubModels", "false").save("{tmp_path}/tuned")
        loaded = CrossValidatorModel.load("{tmp_path}/tuned")
        again = loaded.getEstimator().fit(numbers, loaded.getEstimatorParamMaps()[0])
    """)
    assert kernel.value("loaded.transform(numbers).where('id = 10').first().prediction") == 3
    assert kernel.value("again.getModel().weight.item(), loaded.getEstimator().getOrDefault('layer') is nn.ReLU") == (
        (1, True)
    )


@pytest.mark.repeat("connect-direct")
@pytest.mark.parametrize("how", ["interrupt", "error"])
def test_a_tuning_that_ends_early_leaves_no_fit_running(spark_place, kernel, how):
    kernel.run(f"""
        def train(shard, number):
            check_in(f"fit{{number}}")
            while not (number and {how == "error"} and os.path.exists(f"{{HERE}}/fit0.pids")): time.sleep(0.05)
            raise KeyError("lost")
        estimator = TorchEstimator(train, "x", {{"number": 0}}, task="regression")
        grid = ParamGridBuilder().addGrid(estimator.getParam("number"), range(6)).build()
        split = TrainValidationSplit(
            estimator=estimator, estimatorParamMaps=grid, evaluator=RegressionEvaluator(), parallelism=2
        )
    """)
    reply = kernel.start("split.fit(numbers)")
    pids = spark_place.pids("fit0", "fit1")
    if how == "interrupt":
        kernel.interrupt()
    assert kernel.finish(reply).error == {"interrupt": "KeyboardInterrupt", "error": "RankError"}[how]
    assert how == "interrupt" or "line 4, in train" in reply.traceback
    assert_gone(pids, spark_place.slack)
    kernel.run("from spark_torch_magic.job import registry\nwhile registry.running(): time.sleep(0.05)")
    assert not (spark_place.meeting_point / "fit5.pids").exists()


@pytest.mark.repeat("connect-direct")
def test_a_stream_is_transformed(kernel, tmp_path):
    kernel.run(f"""
        numbers.write.parquet("{tmp_path}/in")
        stream = spark.readStream.schema(numbers.schema).parquet("{tmp_path}/in")
        words = TorchModel(lambda x: [f"{{each:.1f}}" for each in x[:, 0]], "x", outputCol="word")
        words.transform(numbers)  # From which it knows its type.
        stages = PipelineModel([words, TorchModel(lambda x: torch.cat([x * 0, x - 2], 1), "x", task="classification")])
        query = stages.transform(stream).writeStream.format("memory").queryName("out").trigger(availableNow=True)
        query.start().awaitTermination()
    """)
    found = kernel.value(
        "[tuple(row) for row in spark.table('out').orderBy('id').select('word', 'prediction').collect()]"
    )
    assert found == [(f"{number / 10:.1f}", number > 20) for number in range(40)]


@pytest.mark.repeat("connect-direct")
def test_a_saved_stage_is_checked_overwritten_and_gives_its_weights_to_any_python(kernel, tmp_path):
    path = tmp_path / "my model"
    kernel.run(f"""
        class Net(nn.Linear):
            def forward(self, x): return super().forward(x) * SCALE
        path, net, SCALE = {str(path)!r}, Net(1, 1), 2
        net.register_buffer("ballast", torch.rand(9 << 20))
        TorchModel(abs, "x").save(path)
        TorchModel(net, "x", task="regression").write().overwrite().save(path)
        expected, SCALE = net(torch.ones(1)).item(), 5
        loaded = TorchModel.load(path)
        holes = spark.createDataFrame([([1.0],), (None,)], "x array<double>").coalesce(1)
    """)
    assert sum(each.stat().st_size for each in path.glob("data/*.parquet")) < 37 << 20
    assert kernel.value("[row.prediction for row in loaded.transform(holes).collect()] == [expected, None]")
    assert kernel.value("loaded.getModel()(torch.ones(1)).item() == expected != net(torch.ones(1)).item()")
    kernel.fail("TorchModel(lambda x: spark, 'x').write().overwrite().save(path)", "LaunchError")
    assert "exists" in kernel.finish(kernel.start("loaded.save(path)")).message
    assert "not a TorchEstimator" in kernel.fail("TorchEstimator.load(path)", "DistributeError").message

    def edit(**changes):
        for checksum in path.glob("metadata/.*.crc"):
            checksum.unlink()
        metadata = json.loads((file := next(path.glob("metadata/part-*"))).read_text())
        file.write_text(json.dumps(metadata | {"torch": metadata["torch"] | changes}))

    edit(python="3.7")
    assert "TorchModel.loadWeights(" in kernel.fail("TorchModel.load(path)", "DistributeError").message
    kernel.run("""
        with __import__("unittest.mock").mock.patch("spark_torch_magic.runtime.pickling.payload._PYTHON", "3.99"):
            weights = TorchModel.loadWeights(path)
    """)
    assert kernel.value("[torch.equal(weights[name], each) for name, each in net.state_dict().items()]") == [True] * 3
    max(path.glob("data/*.parquet")).unlink()
    assert "damaged or incomplete" in kernel.fail("TorchModel.loadWeights(path)", "DistributeError").message
    edit(format=2)
    assert "Upgrade" in kernel.fail("TorchModel.load(path)", "DistributeError").message


@pytest.mark.places("spark-cluster")
def test_mlflow_logs_and_loads_a_pipeline(kernel):
    kernel.run(f"{MLFLOW}\nimport mlflow.spark")
    try:
        kernel.run("""
            def triple(x): return 3 * x
            logged = mlflow.spark.log_model(
                PipelineModel([TorchModel(triple, "x", task="regression")]), "model", pip_requirements=[],
                dfs_tmpdir=f"{HERE}/mlflow",
            )
            del triple
            loaded = mlflow.spark.load_model(logged.model_uri, dfs_tmpdir=f"{HERE}/mlflow")
        """)
        assert kernel.value("RegressionEvaluator().evaluate(loaded.transform(numbers))") < 1e-5
    finally:
        kernel.run("mlflow.end_run(); mlflow.set_tracking_uri(None)")


@pytest.mark.repeat("connect-direct")
def test_mistakes_are_named_before_training(kernel):
    kernel.run("def train(shard): check_in('trained')")
    for arguments, error, words in [
        ("train, 'X'", "LaunchError", "no column 'X'. Did you mean 'x'?"),
        ("train, 'x', dtypes={'lable': torch.int64}", "LaunchError", "Did you mean 'label'?"),
        ("train, 'x', columns=['y']", "LaunchError", "no column 'y'"),
        ("train, 'x', outputCol='label'", "LaunchError", "has a column 'label' already"),
        ("train, 'x', outputType='flot'", "LaunchError", "is no Spark type"),
        ("train, 'x', {'lr': 1}", "LaunchError", "unexpected keyword argument 'lr'"),
        ("train, 'x', {'inputs': 1}", "ValueError", "cannot be a key of params"),
        ("train, 'x', probabilityCol='p'", "ValueError", 'task="classification"'),
        ("train, 'x', task='classify'", "TypeError", "'classification' or 'regression'"),
        ("train, 'x', numProcess=2", "TypeError", "Did you mean 'numProcesses'?"),
        ("train, 'x', detach=True", "TypeError", "takes no detach"),
    ]:
        assert words in kernel.fail(f"TorchEstimator({arguments}).fit(numbers)", error).message
    assert not (kernel.folder / "trained.pids").exists()
    failure = kernel.fail("TorchEstimator(train, 'x', dtypes=None).fit(numbers)", "DistributeError")
    assert "it returned None" in failure.message


@pytest.mark.repeat("connect-direct")
def test_a_returned_function_has_the_weights_that_were_trained(kernel):
    kernel.run("""
        shared = nn.Linear(1, 1, bias=False); shared.weight.data.zero_()
        def score(x): return shared(x)
        def train(shard, how):
            (own := shared).weight.data += 3
            return {"closure": lambda x: own(x), "lambda": lambda x: shared(x), "function": score}[how]
        def fit(how): return TorchEstimator(train, "x", {"how": how}, task="regression").fit(numbers)
    """)
    for how in ("closure", "lambda", "function"):
        reply = kernel.finish(
            kernel.start(f"print(fit({how!r}).transform(numbers).where('id = 10').first().prediction)")
        )
        assert reply.text.endswith("3.0\n"), reply
