"""`--data`, from a DataFrame in the notebook to batches on the ranks."""

import pytest


@pytest.fixture
def kernel(spark_place):
    spark_place.kernel.run("""
        from pyspark.sql import functions as F
        # All rows but one are in one partition.
        rows = spark.range(0, 100, 1, 1).union(spark.range(100, 101, 1, 3))
        features = F.array(F.col("id") / 100, F.lit(1.0)).alias("x é.y")
        train_df = rows.select("id", features, F.lit("unused").alias("note"))
        val_df = spark.range(0, 1000, 1, 4).where(F.rand() < 0.5)
    """)
    return spark_place.kernel


@pytest.mark.parametrize("where", ["--spark", "--local"])
def test_each_row_lands_once_and_ddp_takes_equal_steps(kernel, where):
    reply = kernel.run(f"""
        %%torch_distribute {where} --data train_df,val_df --gather steps,train,val --job job
        model, steps = DDP(nn.Linear(2, 1)), 0
        for batch in train_df.loader(10, ["x é.y"], shuffle=True):
            model(batch["x é.y"]).sum().backward()
            steps += 1
        train = [i for batch in train_df.loader(7, ["id"], even=False) for i in batch["id"].tolist()]
        val = val_df.to_arrow()["id"].to_pylist()
        assert isinstance(val_df, Shard) and len(val_df) == len(val)
    """)
    steps, train, val = kernel.value("steps, train, val")
    assert steps[0] == steps[1]
    assert sorted(train[0] + train[1]) == list(range(101))
    assert len({*val[0], *val[1]}) == len(val[0] + val[1]) > 300
    assert abs(len(val[0]) - len(val[1])) <= 1
    assert "repeats" not in reply.text  # A shuffled loader is for training, which can bear one row twice.
    assert kernel.value("sorted(rank.rows['train_df'] for rank in job._record.ranks)") == [50, 51]


@pytest.mark.parametrize("where", ["--spark", "--local"])
@pytest.mark.repeat("connect-direct")
def test_a_seeded_loader_repeats_whatever_order_the_rows_come_in(kernel, where):
    runs = []
    for partitions in (4, 3):
        kernel.run(f"df = spark.range(0, 200, 1, {partitions}).sortWithinPartitions(F.rand())")
        kernel.run(f"""
            %%torch_distribute {where} --data df --gather batches
            loader = df.loader(6, shuffle=True, seed=0)
            loader.sampler.set_epoch(2)
            batches = [batch["id"].tolist() for batch in loader]
        """)
        runs.append(kernel.value("batches"))
    assert runs[0] == runs[1]
    assert sorted(row for batches in runs[0] for batch in batches for row in batch) == list(range(200))


@pytest.mark.repeat("connect-direct")
def test_refusals_name_the_remedy(kernel):
    assert "add --data train_df" in kernel.fail("%%torch_distribute\nlen(train_df)", "LaunchError").message
    kernel.run("from pyspark.ml.feature import Binarizer; stage = Binarizer()")
    if kernel.value("'connect' not in type(spark).__module__"):  # On Connect it is plain data, and can be sent.
        refusal = kernel.fail("%%torch_distribute --dry-run\nstage.uid", "LaunchError")
        assert "Do the Spark work in an ordinary cell" in refusal.message
    assert "Did you mean `val_df`" in kernel.fail("%%torch_distribute --data val_fd\npass", "LaunchError").message
    kernel.run("WHY = 'bad row. Consider\\ndropping it'")
    kernel.run("tiny = spark.range(1); broken = spark.range(4).select(F.raise_error(WHY).cast('int').alias('x'))")
    assert "fewer than the 2 ranks" in kernel.fail("%%torch_distribute --data tiny\npass", "LaunchError").message
    message = kernel.fail("%%torch_distribute --data broken\npass", "LaunchError").message
    assert "bad row. Consider dropping it" in message
    assert "org.apache" not in message
    cell = "%%torch_distribute --data val_df\nnext(iter(torch.utils.data.DataLoader(val_df)))"
    assert "Iterate over val_df.loader(" in kernel.fail(cell, "RankError").message


def test_functions_get_shards_as_keywords(kernel):
    kernel.run("""
        link = get_ipython().magics_manager.registry["TorchDistribute"].link
        distributor = TorchDistributor(2, local_mode=False, use_gpu=False, link=link, data={"rows": train_df})
        sizes = distributor.submit(lambda rows: len(rows)).results
    """)
    assert sorted(kernel.value("sizes")) == [50, 51]


@pytest.mark.parametrize("where", ["--spark", "--local"])
def test_cancel_works_while_loading(kernel, where):
    kernel.run("endless = spark.range(0, 1 << 60, 1, 2).where('xxhash64(id) = 0')")
    reply = kernel.start(f"%%torch_distribute {where} --data endless\npass")
    kernel.until_printed(reply, "loading data")
    kernel.interrupt()
    assert kernel.finish(reply).error == "JobCancelled"
    assert kernel.value("spark.range(0, 10, 1, 2).count()") == 10


def test_ids_that_collide_and_labels_that_are_doubles_point_to_dtypes(kernel):
    kernel.run("""
        columns = "cast(id + 1e9 as decimal(18, 0)) as key", "id + 1e9 + 0.5d as amount", "id % 2d as label"
        ids = spark.range(1000).selectExpr(*columns)
    """)
    cell = """
        %%torch_distribute --data ids --job job
        ids.loader(10, dtypes={"key": torch.int64})
        nn.functional.cross_entropy(torch.ones(10, 2), next(iter(ids.loader(10)))["label"])
    """
    assert "dtypes={'COLUMN': torch.int64} to its loader" in kernel.fail(cell, "RankError").traceback
    (notice,) = kernel.value("job.notices")
    assert "pass dtypes={'key': torch.int64}" in notice


@pytest.mark.repeat("connect-direct")
def test_an_idle_cluster_that_is_slow_to_plan_is_not_said_to_lack_slots(kernel):
    kernel.run("""
        from spark_torch_magic.placement import dataframes
        from unittest import mock
        def planning(*arguments, real=dataframes.barrier_input):
            time.sleep(2.5)
            return real(*arguments)
        (patch := mock.patch.object(dataframes, "barrier_input", planning)).start()
    """)
    try:
        text = kernel.run("%%torch_distribute --data val_df\npass").text
    finally:
        kernel.run("patch.stop()")
    assert ("loading data" in text, "slots" in text) == (True, False)
