"""ParquetData in `resumable` loops, on real ranks, from S3, and on what Spark writes."""

import itertools
import pickle

import pytest
import torch
from helpers.tables import as_rank, ids_of, recording_reads, small_windows, write_ids
from tqdm import tqdm

from spark_torch_magic import ParquetData, resumable
from spark_torch_magic.runtime.protocol.frame_spec import DataError

WRAPPERS = {
    "bare": lambda loader: loader,
    "tqdm": lambda loader: tqdm(loader, disable=True),
    "enumerate": enumerate,
    "both": lambda loader: enumerate(tqdm(loader, disable=True)),
}


def train(table, wrap, fails_at=None):
    loader, seen = table.loader(10, shuffle=True), []
    for epoch in resumable(range(2), seen=seen, every=1):
        for item in resumable(wrap(loader)):
            index, batch = item if isinstance(item, tuple) else (None, item)
            assert len(seen) != fails_at
            seen.append((epoch, index, ids_of([batch])))
            if epoch == 0 and len(seen) == 3:
                break
    return seen


@pytest.mark.parametrize("fails_at", [3, 21])
@pytest.mark.parametrize("wrap", WRAPPERS)
def test_a_loop_goes_on_without_reading_the_served_files(run, tmp_path, wrap, fails_at, capsys):
    table = small_windows(write_ids(tmp_path / "t", [[5]] * 40), 20)
    expected = run(train, table, WRAPPERS[wrap], folder=None)
    with pytest.raises(AssertionError):
        run(train, table, WRAPPERS[wrap], fails_at)
    with recording_reads() as reads:
        assert run(train, table, WRAPPERS[wrap]) == expected
    left = {f"part-{row // 5:05}.parquet" for *_, rows in expected[fails_at:] for row in rows}
    assert {name for name, _ in reads if name.endswith(".parquet")} == left
    assert "not the one that was due" not in capsys.readouterr().err


def test_other_files_are_refused_between_epochs_too(run, tmp_path):
    def train(table, epochs):
        weights = torch.zeros(1)
        for _ in resumable(range(epochs), weights=weights):
            weights += sum(ids_of(table.loader(10)))

    run(train, ParquetData(write_ids(tmp_path / "t", [[5]])), 1)
    with pytest.raises(DataError, match="have changed since"):
        run(train, ParquetData(write_ids(tmp_path / "t", [[5]], start=1)), 2)


ELASTIC = """
    %%torch_distribute -n {ranks} --checkpoint-dir {folder} --job job --gather got
    from torch.distributed.fsdp import fully_shard
    model, got = fully_shard(nn.Linear(2, 3), mesh=dist.init_device_mesh("cpu", (world_size,))), []
    optimizer, loader = torch.optim.SGD(model.parameters(), 0.0), table.loader({size}, shuffle=True, pad=True)
    for epoch in resumable(range(2), model=model, optimizer=optimizer, every=1):
        for index, batch in resumable(enumerate(loader)):
            if len(got) == {stop}:
                while not os.path.exists("{folder}/checkpoint-{saves:06}.stm-v2/checkpoint.json"):
                    time.sleep(0.01)
                dist.barrier()
                raise RuntimeError("stopped")
            model(batch["x"]).sum().backward(); optimizer.step()
            got.append((epoch, index))
            with open(f"{{HERE}}/epoch{{epoch}}", "a") as file:
                file.write("".join(f"{{each}} " for each in batch["id"][batch["_valid"]].tolist()))
"""


@pytest.mark.slow
def test_other_numbers_of_ranks_finish_an_epoch_with_exactly_its_rows(local, tmp_path):
    kernel, folder = local.kernel, tmp_path / "run"
    write_ids(tmp_path / "t", [[3, 1]] * 50 + [[1]])
    kernel.run(f"from spark_torch_magic import ParquetData; table = ParquetData({str(tmp_path / 't')!r})")
    kernel.fail(ELASTIC.format(ranks=2, folder=folder, size=10, stop=3, saves=3), "RankError")
    kernel.fail(ELASTIC.format(ranks=3, folder=folder, size=10, stop=2, saves=5), "RankError")
    kernel.run(ELASTIC.format(ranks=2, folder=folder, size=20, stop=None, saves=0))
    assert kernel.value("got") == [[(0, 3), (0, 4), (0, 5), *((1, each) for each in range(6))]] * 2
    assert kernel.value("job.notices[1]") == "The checkpoint is from 3 ranks, and this job has 2."
    for epoch in (0, 1):
        assert sorted(map(int, (local.meeting_point / f"epoch{epoch}").read_text().split())) == list(range(201))


@pytest.mark.slow
def test_ranks_that_would_deal_differently_are_stopped(kernel, tmp_path):
    kernel.run(f"from spark_torch_magic import ParquetData; table = ParquetData({str(write_ids(tmp_path, [[40]]))!r})")
    message = kernel.fail("%%torch_distribute\nlist(table.loader(4, shuffle=True, seed=rank))", "RankError").message
    assert "their rows would overlap" in message


@pytest.mark.slow
def test_from_s3_through_an_outage(s3, s3_proxy, tmp_path, capsys):
    url = f"{s3.new_bucket()}/t"
    s3.files.put(f"{write_ids(tmp_path, [[3000]] * 4)}/", f"{url}/k=1/", recursive=True)
    assert len(ParquetData(f"{url}/k=1/part-00001.parquet")) == 3000
    with pytest.raises(FileNotFoundError, match="no file or folder"):
        ParquetData(f"{url}x")
    table = pickle.loads(pickle.dumps(small_windows(url.replace("s3", "s3a", 1), 500)))
    with as_rank(1, 2):
        expected = ids_of(loader := table.loader(100, shuffle=True))
        loader.sampler.set_epoch(0)
        table._passes.clear()
        s3_proxy.answer(503, "SlowDown")
        # The store comes back once the loader has said that it is waiting.
        table_notice = "spark_torch_magic.runtime.rank.uplink.uplink.notify_or_print"
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(table_notice, lambda text: (print(text), s3_proxy.open()))
            assert ids_of(loader) == expected
    assert "is unavailable" in capsys.readouterr().out
    s3.files.pipe(f"{url}/_delta_log/0.json", b"{}")
    with pytest.raises(DataError, match="is a Delta table"):
        ParquetData(f"{url}/k=1")


SPARK_TABLE = """
    import datetime, decimal
    from pyspark.ml.linalg import Vectors
    from spark_torch_magic import ParquetData
    def row(id):
        vector = Vectors.sparse(3, {1: id}) if id % 2 else Vectors.dense(id, 0.5, 1)
        moment = datetime.datetime(2300, 1, 1, 0, 0, id, 7, datetime.timezone.utc)
        plain = moment, moment.date(), decimal.Decimal(id) / 4, [[id], [1]], [1.0] * id, {"k": id}, (id, "s")
        return id, id % 3, f"a/b {id % 2}", vector, Vectors.dense([1.0] * (1 + id // 8)), *plain
    names = "id part word vector uneven moment day price grid ragged map pair".split()
    spark.createDataFrame(map(row, range(9)), names).write.partitionBy("part", "word").parquet(f"{HERE}/table")
    table, df = ParquetData(f"{HERE}/table"), spark.read.parquet(f"{HERE}/table")
"""


@pytest.mark.long
@pytest.mark.repeat("connect-direct")
def test_what_spark_writes_loads_as_its_shards_do(spark_place):
    kernel = spark_place.kernel
    kernel.run(SPARK_TABLE)
    kernel.run("""
        %%torch_distribute --data df --gather streamed,sharded --job job
        def rows(source):
            loader = source.loader(2, names, shuffle=True, pad=True, stack={"x": ["id", "vector", "grid"]})
            kinds = [{name: str(getattr(each, "dtype", list)) for name, each in batch.items()} for batch in loader]
            return kinds, [{name: as_plain(each[at]) for name, each in batch.items()}
                           for batch in loader for at in range(len(batch["id"]))]
        as_plain = lambda value: value.tolist() if torch.is_tensor(value) else value
        streamed, sharded = rows(table), rows(df)
    """)
    streamed, sharded = kernel.value("streamed"), kernel.value("sharded")
    assert [kinds for kinds, _ in streamed] == [kinds for kinds, _ in sharded]
    ours, theirs = (
        sorted(
            (row for row in itertools.chain(*(rows for _, rows in each)) if row["_valid"]), key=lambda row: row["id"]
        )
        for each in (streamed, sharded)
    )
    assert ours == theirs
    assert [row["id"] for row in ours] == list(range(9))
    assert (ours[1]["x"], ours[1]["moment"], ours[8]["uneven"]) == ([1, 0, 1, 0, 1, 1], 10413792001000007, [1, 1])
    assert kernel.value("job.notices") == []


@pytest.mark.parametrize(("wrap", "fails_at"), [("bare", 3), ("tqdm", 6), ("enumerate", 8)])
def test_a_look_at_a_batch_and_another_batch_size_change_no_epochs_rows(run, tmp_path, wrap, fails_at, capsys):
    def train(size, fails_at=None):
        loader, seen = table.loader(size, shuffle=True), [[], []]
        for epoch in resumable(range(2), seen=seen, every=1):
            for item in resumable(WRAPPERS[wrap](loader)):
                assert sum(map(len, seen)) != 10 * (fails_at or -1)
                seen[epoch] += ids_of([item[1] if isinstance(item, tuple) else item])
                next(iter(loader))
        return list(map(sorted, seen))

    table = ParquetData(write_ids(tmp_path / "t", [[60]]))
    with pytest.raises(AssertionError):
        run(train, 10, fails_at)
    assert run(train, 7) == [list(range(60))] * 2
    assert "may repeat" not in capsys.readouterr().err
