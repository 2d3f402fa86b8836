"""`--out-table` on real ranks and Spark. Most use local ranks beside a session, which start sooner."""

import os

import pytest
from pyarrow import parquet

ONCE = pytest.mark.repeat("connect-direct")
IDS = "sorted(row.id for row in {}.collect())"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "a [table] é"


@pytest.mark.places("spark-cluster", "connect-direct", "connect-spark", "connect-none")
def test_only_the_successful_attempts_rows_become_a_dataframe(place, folder):
    kernel = place.kernel
    kernel.run(f"""
        %%torch_distribute -n 2 --restarts 1 --job job --out-table small --out-table 'stored={folder}'
        is_first = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
        ids = torch.arange(3) + 10 * rank + 100 * is_first
        for table in (small, stored):
            columns = {{"id": ids, "a b.c": ids[:, None].bfloat16(), "text": ["x" if rank else None] * 3}}
            table.write(columns | {{"holes": [None, 2**60 + 1, 0]}}, mask=torch.tensor([True, True, False]))
        if is_first:
            stored.hand_in()  # So that its files are staged.
            dist.barrier()
            raise ValueError
    """)
    for name in ("small", "stored", "job.result()['stored']"):
        assert kernel.value(f"{name}.dtypes, sorted(map(tuple, {name}.collect()))") == (
            [("id", "bigint"), ("a b.c", "array<float>"), ("text", "string"), ("holes", "bigint")],
            [(0, [0], None, None), (1, [1], None, 2**60 + 1), (10, [10], "x", None), (11, [11], "x", 2**60 + 1)],
        )
    assert sorted(name[:10] for name in os.listdir(folder)) == ["_SUCCESS", "part-00000", "part-00001"]


@ONCE
def test_kept_ranks_write_a_table_in_each_cell_and_a_stale_writer_is_refused(spark_place, folder):
    kernel = spark_place.kernel
    try:
        for number, where in enumerate([f"={folder}", ""]):  # They hold every slot, and no cell may wait for one.
            kernel.run(f"""
                %%torch_distribute -n 2 --on kept --out-table 't{where}'
                old = t
                if rank:
                    t.write({{"id": [{number}]}})
            """)
            kernel.run(f"t{number} = t")
        assert (
            "job that has ended"
            in kernel.fail("%%torch_distribute --on kept\nold.write({'id': [9]})", "RankError").message
        )
        kernel.run("%%torch_distribute --on kept\nassert 't' not in globals()")
        kernel.fail("%%torch_distribute --on kept\n1 / 0", "RankError")
        debugging = kernel.start("%debug", in_browser=True)  # Its task must not ask for the first cell's table.
        kernel.converse(debugging, "q")
        assert not debugging.error
    finally:
        kernel.run("%torch_ranks stop --all")
    assert kernel.value(f"{IDS.format('t0')}, {IDS.format('t1')}") == ([0], [1])


@ONCE
@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("t.write({'x': torch.ones(1) if rank else torch.ones(1).long()})", "another rank has"),
        ("t.write({'x': torch.ones(1, 17 << 20)})", "128.0 MiB from all ranks. Give it a folder or a URL"),
        ("write = t.write\nfor _ in resumable(range(2)): write({'x': [1]})", "inside a resumable loop"),
    ],
)
def test_a_rank_is_refused_at_the_write(spark_place, tmp_path, code, words):
    line = f"%%torch_distribute --local -n 2 --out-table t --checkpoint-dir {tmp_path}"
    assert words in spark_place.kernel.fail(f"{line}\n{code}\ndist.barrier()\n1 / 0", "RankError").message


@ONCE
def test_a_table_after_a_resumable_loop_works_and_one_that_a_resume_skips_costs_no_model(spark_place, tmp_path):
    kernel = spark_place.kernel
    cell = f"""
        %%torch_distribute --local -n 1 --job job --out model --out-table t --checkpoint-dir {tmp_path}
        model = torch.zeros(1)
        for _ in resumable(range(3), model=model):
            model += 1
            is_trained = True
        if "is_trained" in dir():
            t.write({{"id": model.long()}})
    """
    kernel.run(cell)
    assert kernel.value(f"{IDS.format('t')}, job.notices") == ([3], [])
    kernel.run("del t, model")
    assert "no rank called t.write. If a resumed loop" in kernel.fail(cell, "DistributeError").message
    assert kernel.value("model.item(), 't' in dir(), 'tables begin empty' in job.notices[0]") == (3, False, True)


@ONCE
def test_a_cancel_leaves_nothing_and_stop_and_keep_leaves_no_table(spark_place, folder):
    kernel = spark_place.kernel
    cell = f"""
        %%torch_distribute --local -n 1 --background --job job --out model --out-table 't={folder}'
        model = 5
        t.write({{"id": torch.arange(9 << 20).zero_()}})
        check_in(NAME)
        time.sleep(600)
    """
    for stop in ("cancel", "finish"):
        kernel.run(cell.replace("NAME", repr(stop)))
        spark_place.pids(stop)
        assert len(list(folder.glob("_staging/*/*/*.parquet"))) == 1
        assert "another running job" in kernel.fail(cell, "LaunchError").message
        kernel.run(f"job.{stop}(); job.wait()")
        assert os.listdir(folder) == ([] if stop == "cancel" else ["_staging"])
    (staged,) = folder.glob("_staging/*/attempt-0")
    assert kernel.value("model, 't' in dir()") == (5, False)
    assert f"cut it short. The rows that were written are in {staged}," in kernel.value("job.notices[-1]")
    assert parquet.read_metadata(*staged.iterdir()).num_rows == 9 << 20


@ONCE
@pytest.mark.long
def test_a_table_that_spark_cannot_read_is_safe_and_the_model_is_bound(spark_place, s3):
    kernel, url = spark_place.kernel, f"{s3.new_bucket()}/t"
    typed = url.replace("s3:", "s3a:")
    with s3.given_to(kernel):
        cell = f"%%torch_distribute --local -n 1 --out model --out-table t={typed}\nmodel = 5\nt.write({{'id': [1]}})"
        message = kernel.fail(cell, "DistributeError").message
    assert "S3AFileSystem" in message
    assert f"The table is whole, as Parquet, in {typed}." in message
    assert kernel.value("model, 't' in dir()") == (5, False)
    marker, file = s3.names(url)
    with s3.files.open(f"{url}/{file}") as stored:
        assert (marker, parquet.read_table(stored).to_pydict()) == ("_SUCCESS", {"id": [1]})


def test_what_cannot_work_is_refused_before_the_launch(kernel):
    write = "t.write({'x': [1]})"
    for line, body, words in [
        ("t", write, "no SparkSession"),
        ("t", "tt.write({'x': [1]})", "never uses it. Did you mean `tt`?"),
        ("t", "t = 1", "the cell assigns `t`"),
        ("rank", "rank.write()", "ranks have their own `rank`"),
        ("t --checkpoint-dir c", f"for _ in resumable(range(2)): {write}", "after that loop"),
        ("t --save-script s", write, "plain torchrun"),
    ]:
        assert words in kernel.fail(f"%%torch_distribute --out-table {line}\n{body}", "LaunchError").message
    assert "To write: t, to there" in kernel.run(f"%%torch_distribute --dry-run --out-table t=there\n{write}").text
    assert not (kernel.folder / "there").exists()


@ONCE
def test_an_fsdp2_model_embeds_each_row_of_a_dataframe_once(spark_place):
    kernel = spark_place.kernel
    kernel.run("df, net = spark.range(9).selectExpr('id', 'array(float(id), 1F) as x'), nn.Linear(2, 3)")
    kernel.run("""
        %%torch_distribute --local -n 2 --data df --out-table embedded --timeout 2m
        from torch.distributed.fsdp import fully_shard
        sharded = fully_shard(net, mesh=dist.init_device_mesh("cpu", (2,)))
        with torch.no_grad():
            for batch in df.loader(4, pad=True):  # Unpadded, one rank would wait in a second step for ever.
                embedded.write({"id": batch["id"], "vector": sharded(batch["x"])}, mask=batch["_valid"])
    """)
    ids, vectors = zip(*kernel.value("sorted(map(tuple, embedded.collect()))"), strict=True)
    assert ids == tuple(range(9))
    expected = kernel.value("net(torch.tensor([[each, 1.0] for each in range(9)])).tolist()")
    assert list(vectors) == [pytest.approx(each, abs=1e-5) for each in expected]


@pytest.mark.parametrize(("mask", "is_told"), [("", True), (", batch['_valid']", False)])
def test_filler_rows_that_would_be_written_draw_a_notice(kernel, mask, is_told):
    cell = f"for batch in load().loader(2, pad=True): t.write({{'id': batch['id']}}{mask})"
    assert ("filler rows" in kernel.run(f"%%torch_distribute --dry-run --out-table t\n{cell}").text) == is_told
