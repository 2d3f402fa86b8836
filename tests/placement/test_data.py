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
    assert "1 row" in reply.text
    assert kernel.value("sorted(rank.rows['train_df'] for rank in job._state.ranks)") == [50, 51]


def test_refusals_name_the_remedy(kernel):
    assert "add --data train_df" in kernel.fail("%%torch_distribute\nlen(train_df)", "LaunchError").message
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
