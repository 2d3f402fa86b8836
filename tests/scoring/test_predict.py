"""`predict`, on classic Spark and Connect, by an Arrow UDF and by the way of Spark before 4.1."""

import pytest

SETUP = """
from unittest import mock
from pyspark.sql import functions as F
def scored(*args, **options):
    return [row.prediction for row in predict(*args, **options).orderBy("id").collect()]
df = spark.range(0, 6, 1, 3).selectExpr("id", "array(id * 1.0D, 1.0D) as x", "id % 2 = 0 as even", "string(id) as text")
"""
OLD_SPARK = "older = mock.patch('spark_torch_magic.placement.spark.session.Session.version', return_value=(4, 0))"


@pytest.fixture
def kernel(spark_place):
    spark_place.kernel.run(SETUP)
    return spark_place.kernel


@pytest.fixture(params=["udf", "map"])
def either_way(request, kernel):
    kernel.run(f"{OLD_SPARK}\nif {request.param == 'map'}: older.start()")
    yield kernel
    kernel.run("older.stop()")


@pytest.mark.long
@pytest.mark.repeat("connect-direct")
def test_a_notebook_model_is_sent_as_it_was_and_loaded_once_for_each_worker(kernel):
    results = []
    for shift in (10, 20):
        (kernel.folder / "shifts.py").write_text(f"def shift(): return {shift}\n")
        kernel.run("""
            import shifts
            class Net(nn.Module):
                def __init__(self):
                    super().__init__()
                    self.layer, self.drop, self.calls = nn.Linear(2, 1, bias=False), nn.Dropout(0.9), 0
                    self.layer.weight.data.fill_(1)
                    self.register_buffer("ballast", torch.ones(1 << 20))
                def __setstate__(self, state):
                    super().__setstate__({**state, "load": os.urandom(4).hex()})
                def forward(self, x):
                    self.calls += 1
                    assert not torch.is_grad_enabled() and len(x) <= 2
                    y = self.drop(self.layer(x))[:, 0] * SCALE + shifts.shift()
                    return {"y": y, "load": [self.load] * len(x), "pid": [os.getpid()] * len(x)}
            model, SCALE = Net(), 2
            frame = predict(model, spark.range(0, 40, 1, 8).selectExpr("id", "array(id, 1.0) as x"), "x", batch_size=2)
            model.layer.weight.data.zero_(); SCALE = 0
            rows = frame.orderBy("id").select("prediction.*").collect()
        """)
        results.append(kernel.value("[row.y for row in rows]"))
        assert kernel.value("len({(row.pid, row.load) for row in rows}) == len({row.pid for row in rows}) < 8")
        assert kernel.value("model.training, model.drop.training, model.calls") == (True, True, 0)
    assert results == [[(n + 1) * 2 + shift for n in range(40)] for shift in (10, 20)]


@pytest.mark.repeat("connect-direct")
def test_it_draws_no_warning_from_pyspark(either_way):
    either_way.run("import warnings\nwith warnings.catch_warnings(record=True) as caught: predict(abs, df, 'id')")
    assert either_way.value("[str(each.message) for each in caught if each.category is UserWarning]") == []


@pytest.mark.repeat("connect-direct")
def test_a_model_that_squeezes_can_end_on_a_lone_row(kernel):
    kernel.run("lone = df.where('id < 3').coalesce(1)")
    assert kernel.value("scored(lambda x: x[:, :1].squeeze(), lone, 'x', batch_size=2)") == [0, 1, 2]
    assert kernel.value("scored(lambda x: x.squeeze(), lone, 'x', batch_size=2)") == [[0, 1], [1, 1], [2, 1]]


def test_with_no_row_to_try_the_type_is_said_to_be_a_guess(kernel):
    assert "array of floats" in kernel.run("count = predict(abs, df.where('id < 0'), 'id').count()").stderr
    assert kernel.value("count") == 0


@pytest.mark.repeat("connect-direct")
def test_a_loop_of_calls_shows_a_notice_once(kernel):
    kernel.run("scale = torch.ones(1, requires_grad=True); scale.register_hook(abs)")
    for _ in range(2):
        reply = kernel.run("for _ in range(2): predict(lambda x: x * scale, df, 'x')")
        assert reply.stderr.count("Hooks from `register_hook` are not sent") == 1


def test_every_row_comes_once_with_its_other_columns_and_a_null_gives_a_null(either_way):
    either_way.run("""
        from pyspark.ml.linalg import Vectors
        rows = [(0, [1.0, 2.0]), (1, None), (2, [None, 1.0]), (3, [float("nan"), 0.0]), (4, [1.0, 2.0, 4.0]), (5, [])]
        odd = spark.createDataFrame([(*row, Vectors.dense([1.0])) for row in rows], ["id", "a.b`", "v"]).selectExpr(
            "*", "9007199254740993 + nullif(id, 1) as big", "map('k', id) as m", "timestamp'2020-01-01 01:02:03' as t"
        ).withMetadata("big", {"note": "kept"})
        frame = predict(lambda x: x.sum(1), odd, "a.b`", "total")
        got = frame.orderBy("id").collect()
    """)
    assert either_way.value("[str(row.total) for row in got]") == ["3.0", "None", "None", "nan", "7.0", "0.0"]
    assert either_way.value("str([row[:-1] for row in got]) == str([row[:] for row in odd.orderBy('id').collect()])")
    assert either_way.value("frame.schema.fields[:-1] == odd.schema.fields, frame.dtypes[-1]") == (
        True,
        ("total", "float"),
    )


@pytest.mark.long
@pytest.mark.repeat("connect-direct", "map")
def test_several_inputs_and_outputs(either_way):
    value = either_way.value
    either_way.run("""
        from pyspark.ml.linalg import Vectors
        class Two(nn.Module):
            def forward(self, x, even, text=None):
                return x.repeat(1, 2).view(-1, 2, 2).bfloat16(), {"kinds": [f"{x.dtype} {even.dtype} {text}"] * len(x)}
        class One(nn.Module):
            def forward(self, x): return x
        vectors = [(0, Vectors.sparse(3, [2], [5.0])), (1, Vectors.dense([1.0, 2, 3])), (2, None)]
        vectors = spark.createDataFrame(vectors, ["id", "v"])
    """)
    two = "scored(Two(), df, {'even': 'even', 'x': 'x', 'text': 'text'}, batch_size=1, dtypes={'x': torch.float64})"
    assert value(f"{two}[3].asDict(True)") == {"_1": [[3, 1]] * 2, "_2": {"kinds": "torch.float64 torch.bool ['3']"}}
    assert value("scored(One(), df, ['id', 'even', 'x'])[2]") == [2, 1, 2, 1]
    assert value("scored(One(), vectors, [['id', 'v']])") == [[0, 0, 0, 5], [1, 1, 2, 3], None]
    assert value("scored(lambda batch: batch['id'] * batch['even'], df, ['id', 'even'])") == [0, 0, 2, 0, 4, 0]
    assert value("scored(One(), df.where('id < 0'), 'x')") == []


@pytest.mark.long
@pytest.mark.repeat("connect-direct", "map")
def test_no_value_is_dropped_or_rounded_in_silence(either_way):
    kernel = either_way
    kernel.run("""
        many = spark.range(0, 1200, 1, 1).selectExpr("id", "if(id < 1100, null, 0.5D) as a", "1.7e9 + id as time")
        def late(ids, start): return [[{"word": "hit"}] if each >= start else [] for each in ids]
        def keyed(ids): return [{"ham": 1.0} if each < 40 else {"spam": 0.9} for each in ids]
    """)
    assert kernel.value("[len(each) for each in scored(lambda ids: late(ids, 900), many, 'id')[899:901]]") == [0, 1]
    assert (
        'output_type="array<string>"'
        in kernel.fail("predict(lambda i: late(i, 1100), many, 'id')", "LaunchError").message
    )
    assert "struct<ham:double,spam:double>" in kernel.finish(kernel.start("scored(keyed, many, 'id')")).message
    as_map = "scored(keyed, many, 'id', output_type='map<string,double>')[39:41]"
    assert kernel.value(as_map) == [{"ham": 1}, {"spam": 0.9}]
    assert kernel.value("scored(lambda x: x.sum(1), many, [['a', 'id']])[1099:1101]") == [None, 1100.5]
    assert "dtypes={'time': torch.float64}" in kernel.run("predict(abs, many, 'time')").stderr


def test_a_function_and_the_models_that_it_reads_run_in_eval_mode(kernel):
    kernel.run("drop = nn.Dropout(1.0); got = scored(lambda x: drop(x)[:, 0], df, 'x')")
    assert kernel.value("got, drop.training") == (list(range(6)), True)


def test_what_is_wrong_is_said_at_the_call(kernel):
    for arguments, error, words in [
        ("nn.Linear(2, 1), df, 'X'", "LaunchError", "no column 'X'. Did you mean 'x'?"),
        ("nn.Linear(2, 1), df, 'x', 'ID'", "LaunchError", "has a column 'ID' already"),
        ("nn.Linear(2, 1), df, ['id', 'text']", "LaunchError", "'text' (string) cannot become a tensor"),
        ("lambda a, b, c: a, df, ['id', 'x']", "LaunchError", "takes (a, b, c)"),
        ("nn.Linear(2, 1), df, 'x', dtypes={'y': torch.int64}", "LaunchError", "none of the inputs"),
        ("nn.Linear(2, 1), df, [F.col('x')]", "TypeError", "inputs is a column's name"),
        ("nn.Linear(2, 1), df, F.col('x')", "TypeError", "first add it with withColumn"),
        ("abs, df.toPandas(), 'x'", "TypeError", "not a pandas DataFrame"),
        ("nn.Linear(2, 1).state_dict(), df, 'x'", "TypeError", "not an object of type OrderedDict"),
        ("lambda x: x + 1, df, ['id', 'x']", "LaunchError", "given one dict, with id as int64"),
        ("df, nn.Linear(2, 1), 'x'", "TypeError", "predict(model, df, inputs)"),
        ("lambda x: spark, df, 'x'", "LaunchError", "only works on the Spark driver"),
        ("nn.Linear(5, 1), df, 'x'", "LaunchError", "given x as float32 (2, 2), and raised"),
        ("lambda x: x.sum(), df, 'x'", "LaunchError", "has the shape () for a batch of 2"),
        ("abs, df, 'x', output_type='array<flot>'", "LaunchError", "is no Spark type"),
        ("nn.Linear(2, 1), df, 'x', use_gpu=True", "LaunchError", "finds no GPU"),
    ]:
        message = kernel.fail(f"predict({arguments})", error).message
        assert words in message
        assert "org.apache" not in message


def test_a_wide_table_is_stacked_by_the_loader(kernel):
    kernel.run("""
        from pyspark.ml.linalg import Vectors
        wide = spark.createDataFrame([(n, Vectors.sparse(3, [n % 3], [7.0])) for n in range(6)], ["id", "v"])
        wide = wide.selectExpr("*", "id % 2 = 0 as even", "array(id, id) as pair", "nullif(id, 0) as holed")
        wide = wide.selectExpr("*", *(f"id + {n}.5 as f{n}" for n in range(50)))
        names = [f"f{n}" for n in range(50)]
    """)
    kernel.run("""
        %%torch_distribute --data wide --gather got,refusal
        stack = {"x": [*names, "even", "v", "pair"], "ids": ["id", "pair"]}
        (batch,) = wide.loader(8, ["id"], shuffle=True, stack=stack)
        got = {key: (str(each.dtype), each.tolist()) for key, each in batch.items()}
        try: wide.loader(8, stack={"x": ["f0", "holed"]})
        except ValueError as error: refusal = str(error)
    """)
    for got in kernel.value("got"):
        ids = got["id"][1]
        rows = [
            [*(n + at + 0.5 for at in range(50)), n % 2 == 0, *(7 * (n % 3 == at) for at in range(3)), n, n]
            for n in ids
        ]
        assert (got["x"], got["ids"]) == (("torch.float32", rows), ("torch.int64", [[n] * 3 for n in ids]))
    assert "'holed' of wide (bigint) cannot be stacked into 'x', as it has 1 null" in kernel.value("refusal[0]")


@pytest.mark.places("spark-cluster")
def test_kept_ranks_that_hold_every_slot_are_named(kernel):
    try:
        kernel.run("%%torch_distribute --on full\npass")
        assert "%torch_ranks stop full" in kernel.fail("predict(abs, df, 'id')", "LaunchError").message
    finally:
        kernel.run("%torch_ranks stop --all")
