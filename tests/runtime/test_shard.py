"""Dealing rows to ranks and loading them, without Spark."""

import errno
import os
import pickle
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
import torch
from helpers.support import require
from hypothesis import given, settings
from hypothesis import strategies as st

from spark_torch_magic.runtime.data import order
from spark_torch_magic.runtime.data import shard_writer as shard_writer_module
from spark_torch_magic.runtime.data.files import shard_path
from spark_torch_magic.runtime.data.shard import forget_passes, open_shards
from spark_torch_magic.runtime.data.shard_writer import ShardWriter
from spark_torch_magic.runtime.protocol.frame_spec import FRAME, ColumnSpec, DataError, FrameSpec

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=40)
VECTOR = pa.struct(
    {"type": pa.int8(), "size": pa.int32(), "indices": pa.list_(pa.int32()), "values": pa.list_(pa.float64())}
)


def dense(*values):
    return {"type": 1, "values": values}


def sparse(size, entries):
    return {"type": 0, "size": size, "indices": list(entries), "values": list(entries.values())}


def in_transit(columns, left_out=None):
    table = pa.table(columns)
    specs = [
        ColumnSpec(field.name, f"c{at}", str(field.type), field.type == VECTOR) for at, field in enumerate(table.schema)
    ]
    table = table.rename_columns([spec.key for spec in specs])
    return FrameSpec("df", tuple(specs), left_out or {}), table.append_column(FRAME, [np.zeros(len(table), "i2")])


def run_nodes(folder, specs, nodes, notices=None, traffic=None):
    """`nodes` has each node's number of ranks and its batches. Gives a future of each node's shards."""
    barrier, board = threading.Barrier(len(nodes), timeout=30), [None] * len(nodes)

    def run(node):
        def all_gather(value):
            board[node] = pickle.dumps(value)
            barrier.wait()
            values = list(map(pickle.loads, board))
            if traffic is not None and node == 0:
                traffic.append(max(map(len, board)))
            barrier.wait()
            return values

        first = sum(count for count, _ in nodes[:node])
        ranks, home = range(first, first + nodes[node][0]), os.path.join(folder, str(node))
        shard_writer = ShardWriter(home, specs, ranks)
        try:
            for batch in nodes[node][1]:
                shard_writer.add(batch)
            shard_writer.finish(all_gather)
        finally:
            shard_writer.close()
        shards = [open_shards(home, specs, rank, ([] if notices is None else notices).append) for rank in ranks]
        assert shard_writer.rows == {
            rank: {name: len(shard) for name, shard in own.items()} for rank, own in zip(ranks, shards, strict=True)
        }
        return shards

    with ThreadPoolExecutor(len(nodes)) as pool:
        return [pool.submit(run, node) for node in range(len(nodes))]


def deal(folder, columns, ranks=1, chunk=3, notices=None, left_out=None):
    spec, table = in_transit(columns, left_out)
    (node,) = run_nodes(folder, [spec], [(ranks, table.to_batches(chunk))], notices)
    return [shards["df"] for shards in node.result()]


def ids(loader):
    return [value for batch in loader for value in batch["id"].tolist()]


def with_noise(samples):
    return {"id": torch.stack([each["id"] for each in samples]) + torch.rand(())}


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"num_workers": 1, "collate_fn": with_noise}], ids=len)
@pytest.mark.parametrize("served", [0, 2, 4])
def test_a_loaders_state_gives_the_batches_that_were_due(tmp_path, options, served):
    (shard,) = deal(tmp_path, {"id": range(11)})
    first, second = (shard.loader(3, shuffle=True, **options) for _ in range(2))
    ids(first)
    torch.manual_seed(0)
    batches = iter(first)
    ids(next(batches) for _ in range(served))
    state, expected = first.state_dict(), ids(batches) or ids(first)
    second.load_state_dict(pickle.loads(pickle.dumps(state)))
    assert second.state_dict() == state
    if served < 4:
        torch.manual_seed(0)
    assert [*map(int, found := ids(second))] == [*map(int, expected)]
    assert found == expected or served == 4
    assert [*map(int, ids(second))] == [*map(int, ids(first))]


def test_a_loaders_state_for_other_ranks_begins_its_epoch_again(tmp_path):
    (whole,), (half, _) = (
        deal(tmp_path / "1", {"id": range(12)}),
        deal(tmp_path / "2", {"id": range(12)}, 2, 3, said := []),
    )
    first, second, expected = (each.loader(2, shuffle=True) for each in (whole, half, half))
    ids(first), ids(expected), next(iter(first))
    second.load_state_dict(first.state_dict())
    assert ids(second) == ids(expected)
    assert said[0] == "A loader begins its epoch again, since its state is for other ranks and rows."


@seeded
@given(st.lists(st.tuples(st.integers(1, 3), st.lists(st.integers(0, 30), max_size=3)), min_size=1, max_size=4))
def test_each_row_lands_once_and_shards_are_even(layout):
    layout[-1][1].append(12)
    total = sum(sum(sizes) for _, sizes in layout)
    spec, table = in_transit(
        {"id": range(total), "pair": [[i, -i] for i in range(total)], "s": list(map(str, range(total)))}
    )
    (whole,), nodes, at = table.to_batches(), [], 0
    for ranks, sizes in layout:
        nodes.append((ranks, [whole.slice((at := at + size) - size, size) for size in sizes]))
    with tempfile.TemporaryDirectory() as folder:
        shards = [own["df"] for node in run_nodes(folder, [spec], nodes) for own in node.result()]
        assert max(map(len, shards)) - min(map(len, shards)) <= 1
        assert sorted(i for shard in shards for i in shard.to_arrow()["id"].to_pylist()) == list(range(total))
        batches = [batch for shard in shards for batch in shard.loader(7, shuffle=True, even=False)]
    assert sorted(ids(batches)) == list(range(total))
    for batch in batches:
        assert batch["pair"].tolist() == [[i, -i] for i in batch["id"].tolist()]
        assert batch["s"] == list(map(str, batch["id"].tolist()))


def test_frames_in_one_batch_are_told_apart(tmp_path):
    specs = [FrameSpec(name, (ColumnSpec("id", key, "bigint"),)) for name, key in zip("abc", "xyx", strict=True)]
    batch = pa.record_batch({FRAME: [0, 1, -1, 0, 2], "x": [1, None, None, 2, None], "y": [None, 9, None, None, None]})
    (shards,) = run_nodes(tmp_path, specs, [(1, [batch])])[0].result()
    assert [ids(shards[name].loader(5)) for name in "ab"] == [[1, 2], [9]]
    assert shards["c"].to_arrow().to_pydict() == {"id": [None]}


def test_a_large_surplus_moves_in_bounded_rounds(tmp_path, monkeypatch):
    monkeypatch.setattr(shard_writer_module, "_BYTES_PER_ROUND", 4000)
    spec, table = in_transit({"id": range(5000)})
    traffic = []
    nodes = run_nodes(tmp_path, [spec], [(1, table.to_batches()), (1, [])], traffic=traffic)
    shards = [node.result()[0]["df"] for node in nodes]
    assert list(map(len, shards)) == [2500, 2500]
    assert sorted(i for shard in shards for i in ids(shard.loader(500))) == list(range(5000))
    assert max(traffic) < 6000


def test_where_a_row_lands_does_not_depend_on_the_size_of_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(shard_writer_module, "_BYTES_PER_ROUND", 1000)
    spec, table = in_transit({"id": range(2000)})
    runs = []
    for size in (70, 1000):
        givers = [(2, table.slice(start, 1000).to_batches(size)) for start in (0, 1000)]
        nodes = run_nodes(tmp_path / str(size), [spec], [*givers, (2, [])])
        runs.append([own["df"].to_arrow()["id"].to_pylist() for node in nodes for own in node.result()])
    assert runs[0] == runs[1]


def test_even_nodes_exchange_only_their_counts(tmp_path):
    spec, table = in_transit({"id": range(9)})
    traffic = []
    nodes = run_nodes(tmp_path, [spec], [(1, [batch]) for batch in table.to_batches(5)[::-1]], traffic=traffic)
    assert [len(node.result()[0]["df"]) for node in nodes] == [4, 5]
    assert len(traffic) == 1


@pytest.mark.parametrize(("rows", "words"), [(0, "df has no rows"), (2, r"2 rows, fewer than the 3 ranks.*-n 2")])
def test_too_few_rows_fail_every_node(tmp_path, rows, words):
    spec, table = in_transit({"id": pa.array(range(rows), pa.int64())})
    for node in run_nodes(tmp_path, [spec], [(2, table.to_batches()), (1, [])]):
        with pytest.raises(DataError, match=words):
            node.result()


@seeded
@given(st.integers(4, 60), st.integers(1, 4), st.integers(1, 9), st.booleans())
def test_padded_loaders_have_equal_batches_and_each_row_once(rows, ranks, batch_size, shuffle):
    notices = []
    with tempfile.TemporaryDirectory() as folder:
        shards = deal(folder, {"id": range(rows)}, ranks, notices=notices)
        epochs = [list(shard.loader(batch_size, shuffle=shuffle, pad=True)) for shard in shards]
    assert len({tuple(len(batch["id"]) for batch in epoch) for epoch in epochs}) == 1
    assert sorted(i for epoch in epochs for batch in epoch for i in batch["id"][batch["_valid"]]) == list(range(rows))
    assert not notices


def test_a_full_disk_is_explained(tmp_path):
    require(os.path.exists("/dev/full"), "/dev/full")
    os.mkdir(tmp_path / "0")
    os.symlink("/dev/full", shard_path(str(tmp_path / "0"), 0, 0))
    with pytest.raises(DataError, match=rf"disk is full.*{os.strerror(errno.ENOSPC)}.*spark\.local\.dir"):
        deal(tmp_path, {"id": range(10)})


@seeded
@given(st.integers(4, 60), st.integers(1, 4), st.integers(1, 9), st.booleans(), st.booleans())
def test_even_loaders_take_equal_steps_and_say_at_what_cost(rows, ranks, batch_size, shuffle, drop_last):
    notices = []
    with tempfile.TemporaryDirectory() as folder:
        shards = deal(folder, {"id": range(rows)}, ranks, notices=notices)
        loaders = [shard.loader(batch_size, shuffle=shuffle, drop_last=drop_last) for shard in shards]
        epochs = list(map(list, loaders))
    assert len({*map(len, loaders), *map(len, epochs)}) == 1
    seen = [i for epoch in epochs for i in ids(epoch)]
    assert len(set(seen)) == (len(seen) if drop_last else rows)
    if not seen:
        assert ["gives no batch" in each for each in notices] == [True] * ranks
    elif len(seen) > rows and not shuffle:
        assert [f"repeats {len(seen) - rows} of {rows} rows" in each for each in notices] == [True] * ranks
    else:
        assert not notices


@seeded
@given(st.integers(1, 70_000) | st.sampled_from([16_384, 16_385, 32_768, 32_769]), st.integers())
def test_the_order_is_a_permutation(rows, seed):
    assert np.array_equal(np.sort(np.concatenate(list(order.shuffled(rows, [seed])))), np.arange(rows))


def test_a_large_shard_is_shuffled_throughout():
    rows = np.concatenate(list(order.shuffled(100_000, [0])))
    assert abs(np.corrcoef(rows, np.arange(100_000))[0, 1]) < 0.02
    assert abs(np.corrcoef(rows[1:], rows[:-1])[0, 1]) < 0.02
    assert np.bincount(rows[:1000] // 10_000).min() > 60


@seeded
@given(st.integers(1, 30), st.integers(1, 12), st.integers(1, 12), st.booleans())
def test_batches_hold_their_own_rows_wherever_chunks_end(rows, chunk, batch_size, shuffle):
    grids = [[[row, row + 0.5], [-row, 7.0]] for row in range(rows)]
    with tempfile.TemporaryDirectory() as folder:
        (shard,) = deal(folder, {"id": range(rows), "grid": grids}, chunk=chunk)
        batches = list(shard.loader(batch_size, shuffle=shuffle))
    assert sorted(row for batch in batches for row in batch["id"].tolist()) == list(range(rows))
    for batch in batches:
        assert batch["grid"].tolist() == [grids[row] for row in batch["id"]]


def test_shuffling_depends_on_seed_epoch_and_rank(tmp_path):
    notices = []
    shard, other = deal(tmp_path, {"id": range(100)}, 2, chunk=100, notices=notices)
    loader = shard.loader(8, shuffle=True)
    first, second = ids(loader), ids(loader)
    assert first != second
    assert ids(shard.loader(8, shuffle=True, seed=1)) not in (first, second)
    assert [i - 1 for i in ids(other.loader(8, shuffle=True))] != first
    loader.sampler.set_epoch(1)
    assert ids(loader) == second
    assert ids(shard.loader(8, shuffle=True)) == first
    assert ids(shard.loader(8)) == list(range(0, 100, 2))
    assert not notices


def test_only_passes_that_do_repeat_an_order_draw_a_notice(tmp_path):
    notices = []
    (shard,) = deal(tmp_path, {"id": range(10)}, notices=notices)
    next(iter(shard.loader(2, shuffle=True)))  # A look at one batch.
    for epoch in range(3):
        (loader := shard.loader(2, shuffle=True)).sampler.set_epoch(epoch)
        ids(loader)
    for _trial in range(2):
        loader = shard.loader(2, shuffle=True)
        ids(loader), ids(loader)
    for _task in range(2):
        ids(shard.loader(2, shuffle=True))
        forget_passes([shard])
    assert not notices
    assert ids(shard.loader(2, shuffle=True)) == ids(shard.loader(2, shuffle=True))
    assert ["seed=epoch" in each for each in notices] == [True]


@pytest.mark.filterwarnings("ignore:.*(pin_memory|worker processes|multi-threaded)")
@pytest.mark.parametrize(
    ("method", "persistent"), [("fork", False), ("fork", True), pytest.param("spawn", True, marks=pytest.mark.slow)]
)
@pytest.mark.repeat("spawn")
def test_workers_give_the_same_epochs(tmp_path, method, persistent):
    vectors = pa.array([sparse(3, {i % 3: i}) for i in range(50)], VECTOR)
    (shard,) = deal(tmp_path, {"id": range(50), "s": list(map(str, range(50))), "v": vectors})
    alone = shard.loader(8, shuffle=True)
    expected = [ids(alone), ids(alone)]
    options = {"multiprocessing_context": method, "persistent_workers": persistent, "pin_memory": True}
    loader = shard.loader(8, shuffle=True, num_workers=2, **options)
    epochs = [list(loader), list(loader)]
    assert list(map(ids, epochs)) == expected
    for batch in epochs[0]:
        assert batch["v"].sum(1).tolist() == list(map(int, batch["s"])) == batch["id"].tolist()


def test_collate_fn_gets_a_list_of_samples(tmp_path):
    (shard,) = deal(tmp_path, {"id": [4, 5], "tokens": [[1], [2, 3]]})
    loader = shard.loader(2, collate_fn=lambda samples: [(int(row["id"]), row["tokens"]) for row in samples])
    assert list(loader) == [[(4, [1]), (5, [2, 3])]]
    assert (len(loader.dataset), loader.batch_size, loader.dataset[-1]["tokens"]) == (2, 2, [2, 3])


@seeded
@given(st.lists(st.dictionaries(st.integers(0, 4), st.integers(-9, 9)), min_size=1, max_size=20), st.randoms())
def test_sparse_and_dense_vectors_mix(entries, random):
    expected = [[float(row.get(i, 0)) for i in range(5)] for row in entries]
    vectors = [random.choice([sparse(5, row), dense(*full)]) for row, full in zip(entries, expected, strict=True)]
    with tempfile.TemporaryDirectory() as folder:
        (shard,) = deal(folder, {"id": range(len(entries)), "v": pa.array(vectors, VECTOR)})
        (batch,) = shard.loader(20, shuffle=True)
        assert batch["v"].tolist() == [expected[i] for i in batch["id"]]
        assert [vector.tolist() for vector in shard.to_pandas()["v"]] == expected


def test_dtypes(tmp_path):
    big = 2**62 + 1
    (shard,) = deal(
        tmp_path,
        {"x": [0.1], "key": [Decimal(big)], "huge": [Decimal(10**30)], "empty": pa.array([[]], pa.list_(pa.int8()))},
    )
    (batch,) = shard.loader(1, dtypes={"x": torch.float64, "key": torch.int64, "huge": list})
    assert (batch["x"].item(), batch["key"].item(), batch["huge"], batch["empty"].shape) == (0.1, big, [10**30], (1, 0))
    with pytest.raises(DataError, match=r"'huge'.*do not fit in int64"):
        shard.loader(1, dtypes={"huge": torch.int64})
    torch.set_default_dtype(torch.float64)
    try:
        assert next(iter(shard.loader(1)))["x"].dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_changing_a_batch_does_not_change_the_shard(tmp_path):
    (shard,) = deal(tmp_path, {"id": [1, 2]})
    next(iter(shard.loader(2)))["id"].zero_()
    assert ids(shard.loader(2)) == [1, 2]


def test_ranks_agree_on_raggedness_and_nulls_that_only_one_node_sees(tmp_path):
    vectors = pa.array([dense(1.0), sparse(2, {1: 5.0})], VECTOR)
    spec, table = in_transit({"tokens": [[1], [2, 3]], "v": vectors, "age": [1, None], "inner": [[1], [None]]})
    nodes = run_nodes(tmp_path, [spec], [(1, [batch]) for batch in table.to_batches(1)])
    shards = [node.result()[0]["df"] for node in nodes]
    assert [list(shard.loader(1, ["tokens", "v"])) for shard in shards] == [
        [{"tokens": [[1]], "v": [[1.0]]}],
        [{"tokens": [[2, 3]], "v": [[0.0, 5.0]]}],
    ]
    for shard in shards:
        for name in ("age", "inner"):
            with pytest.raises(DataError, match=f"'{name}' of df has 1 null,.*dropna"):
                shard.loader(1, name)
    assert list(shards[1].loader(1, "age", dtypes={"age": list})) == [{"age": [None]}]


def test_pandas_keeps_long_integers_beside_nulls(tmp_path):
    (shard,) = deal(tmp_path, {"v": pa.array([None, dense(1.0)], VECTOR), "id": [2**62 + 1, None]})
    frame = shard.to_pandas()
    assert (list(frame), frame["id"].tolist(), frame["v"][0]) == (["v", "id"], [2**62 + 1, None], None)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"columns": ["prix ete"]}, DataError, "no column 'prix ete'. Did you mean 'Prix été'"),
        ({"dtypes": {"txt": list}}, DataError, "Did you mean 'text'"),
        ({"columns": ["span"]}, DataError, "'span' of df has the type interval year.*Cast"),
        ({"columns": []}, DataError, "no column of df to load"),
        ({"dtypes": {"text": torch.int64}}, DataError, "holds no numbers"),
        ({"dtypes": {"tokens": torch.int64}}, DataError, "varies in length"),
        ({"dtypes": {"text": "float32"}}, TypeError, "must be a torch dtype"),
        ({"dtypes": torch.float32}, TypeError, "dtypes maps columns"),
        ({"batch_size": 0}, ValueError, "positive integer"),
        ({"sampler": [0]}, TypeError, "takes no sampler"),
    ],
)
def test_bad_arguments(tmp_path, arguments, error, words):
    columns = {"Prix été": [1, 2], "text": ["a", "b"], "tokens": [[], [1]]}
    (shard,) = deal(tmp_path, columns, left_out={"span": "interval year"})
    with pytest.raises(error, match=words):
        shard.loader(**{"batch_size": 1, **arguments})


def test_a_shard_is_no_dataframe_and_does_not_outlive_its_job(tmp_path):
    (shard,) = deal(tmp_path, {"id": [1]})
    with pytest.raises(AttributeError, match=r"'select'.*loader\(\)"):
        shard.select("id")
    with pytest.raises(TypeError, match="to_pandas"):
        pickle.dumps(shard)


def test_imports_stay_light():
    code = """if True:
        import sys
        import spark_torch_magic.runtime.data.shard
        from spark_torch_magic.placement.dataframes import is_dataframe
        assert not is_dataframe(1) and not {"torch", "pyarrow", "numpy", "pyspark"} & set(sys.modules)
        import spark_torch_magic.runtime.data.shard_writer
        assert "torch" not in sys.modules
    """
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
