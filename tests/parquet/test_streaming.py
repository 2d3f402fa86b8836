"""Which rows a ParquetData's loader serves, in what order, and how it goes on from a state."""

import hashlib
import itertools
import json
import pickle
import random
import tempfile
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from helpers.tables import as_rank, ids_of, on_ranks, recording_reads, small_windows, wait_for_readers, write_ids
from hypothesis import given, settings
from hypothesis import strategies as st

from spark_torch_magic import ParquetData
from spark_torch_magic.runtime.data.parquet import dealing, held_rows, windows
from spark_torch_magic.runtime.protocol.frame_spec import DataError

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=25)
group_sizes = st.one_of(st.integers(1, 6), st.integers(1, 150))
layouts = st.lists(st.lists(group_sizes, max_size=6), min_size=1, max_size=6).filter(lambda f: sum(map(sum, f)) >= 5)


@seeded
@given(layouts, st.integers(1, 5), st.integers(1, 20), st.integers(1, 80), st.booleans())
def test_an_epoch_serves_each_row_once_in_equal_steps(files, ranks, batch_size, window, shuffle):
    with tempfile.TemporaryDirectory() as folder:
        table, rows = small_windows(write_ids(folder, files), window), list(range(sum(map(sum, files))))

        def epoch(size=batch_size, **options):
            loader = table.loader(size, shuffle=shuffle, **options)
            batches = list(loader)
            assert len(batches) == len(loader)
            return batches

        padded = on_ranks(ranks, lambda: epoch(pad=True))
        assert len({tuple(len(batch["id"]) for batch in each) for each in padded}) == 1
        parts = list(map(ids_of, padded))
        assert (sorted if shuffle else list)(itertools.chain(*parts)) == rows
        # Neither the batch size nor the way of evening out changes the order.
        assert on_ranks(ranks, lambda: ids_of(epoch(batch_size + 3, even=False))) == parts
        even = on_ranks(ranks, epoch)
        assert len(set(map(len, even))) == 1
        for batches, part in zip(even, parts, strict=True):
            lacks_a_step = len(part) % batch_size == 0 and len(part) < len(parts[0])
            assert ids_of(batches)[: -1 if lacks_a_step else None] == part
        whole = len(parts[-1]) // batch_size * batch_size
        assert on_ranks(ranks, lambda: ids_of(epoch(drop_last=True))) == [part[:whole] for part in parts]


stretches = st.tuples(st.integers(1, 5), st.integers(1, 12), st.sampled_from([0] * 11 + [2]), st.floats(0, 1))


@seeded
@given(layouts, st.lists(stretches, min_size=2, max_size=4), st.integers(1, 80), st.booleans())
def test_any_ranks_go_on_with_exactly_the_rows_that_are_left_and_read_no_finished_group(files, runs, window, shuffle):
    with tempfile.TemporaryDirectory() as folder:
        table = small_windows(write_ids(folder, files), window)
        group_of = np.repeat(np.arange(sum(map(len, files))), [*itertools.chain(*files)])
        left, state, real_open = set(range(len(table))), None, windows.RowStream._open
        for number, (ranks, batch_size, workers, share) in enumerate(runs):
            served, states, opened = [], [], set()
            for rank in range(ranks):
                spy = mock.patch.object(
                    windows.RowStream,
                    "_open",
                    lambda self, group, seen=opened: seen.add(group) or real_open(self, group),
                )
                with as_rank(rank, ranks), spy:
                    loader = table.loader(batch_size, shuffle=shuffle, seed=7, even=False, num_workers=workers)
                    loader.load_state_dict(state) if state else loader.sampler.set_epoch(3)
                    most = -(-len(left) // ranks)
                    steps = None if number == len(runs) - 1 else int(share * ((most - 1) // batch_size))
                    served += ids_of(itertools.islice(loader, steps))
                    states.append(json.dumps(loader.state_dict()))
                    wait_for_readers()
            assert len(set(served)) == len(served)
            assert set(served) <= left
            assert opened <= {group_of[row] for row in left}
            assert len(set(states)) == 1
            left, state = left - set(served), json.loads(states[0])
        assert not left
        assert (state["epoch"], state["stages"]) == (4, [])


def noisy(samples):
    return [each["id"].item() for each in samples], torch.rand(1).item(), random.random(), np.random.rand()


@pytest.mark.parametrize("workers", [0, 2])
def test_the_same_ranks_go_on_in_the_same_order(tmp_path, workers):
    table = small_windows(write_ids(tmp_path, [[40, 3], [57]] * 3), 30)

    def make():
        return table.loader(8, shuffle=True, num_workers=workers, collate_fn=noisy)

    def two_epochs(loader):
        return [each if workers else each[0] for _ in range(2) for each in loader]

    with as_rank(1, 2):
        whole, first, second = two_epochs(make()), make(), make()
        assert len(list(itertools.islice(first, 7))) == 7
        second.load_state_dict(first.state_dict())
        assert two_epochs(second) == whole[7:]
    assert not workers or len({each[1] for each in whole}) == len(whole)


def test_the_order_is_new_in_each_epoch_whatever_the_columns_and_workers(tmp_path):
    table = small_windows(write_ids(tmp_path, [[10, 10, 10]] * 4), 16)
    with as_rank(1, 2):
        loader = table.loader(60, shuffle=True, seed=1)
        first, second = ids_of(loader), ids_of(loader)
        assert set(first) != set(second)
        only_ids = small_windows(tmp_path, 16, columns="id").loader(60, shuffle=True, seed=1, num_workers=1)
        assert next(iter(only_ids))["id"].tolist() == first
        assert ids_of(table.loader(60, shuffle=True, seed=2)) != first


@pytest.mark.parametrize(("labels", "groups"), [(4, 1), (10, 8), (30, 8), (30, 200)])
def test_a_sorted_table_gives_mixed_batches_in_bounded_memory(tmp_path, labels, groups, capsys):
    rows = 60_000
    pq.write_table(pa.table({"label": np.arange(rows) * labels // rows}), tmp_path / "a", row_group_size=rows // groups)
    table, held, real = small_windows(tmp_path, 3000, lanes=16), [], held_rows.HeldRows.__init__
    with mock.patch.object(held_rows.HeldRows, "__init__", lambda *given: held.append(given[-1]) or real(*given)):
        counts = torch.stack([each["label"].bincount(minlength=labels) for each in table.loader(3000, shuffle=True)])
    assert counts.min() > 0.4 * 3000 / labels
    assert max(held) <= 3000 + 128
    assert not capsys.readouterr().err


def test_a_table_that_is_sorted_by_too_many_values_draws_a_notice_and_ids_or_noise_do_not(tmp_path, capsys):
    ids, noise = np.arange(50_000), np.random.default_rng(0)
    columns = {"id": ids, "label": ids // 100, "word": np.char.mod("%03d", ids // 200), "few": ids // 10_000}
    columns |= {"random": noise.integers(500, size=len(ids)), "rare": noise.poisson(0.001, len(ids)) * (ids % 700)}
    pq.write_table(pa.table(columns), tmp_path / "a", row_group_size=250)
    table = small_windows(tmp_path, 1000, lanes=16)
    assert table._index.sorted_by == {"label": 500, "word": 250, "few": 5}
    (
        table.loader(8, ["id", "few", "random"], shuffle=True),
        table.loader(8),
        ParquetData(tmp_path).loader(8, shuffle=True),
    )
    assert not capsys.readouterr().err
    table.loader(8, "label", shuffle=True)
    assert "sorted or partitioned by 'label', and this shuffle draws from 128 places" in capsys.readouterr().err


def test_each_rank_reads_only_its_part_and_only_its_columns(tmp_path):
    noise = np.random.default_rng(0).integers(2**62, size=(2, 400_000))
    pq.write_table(pa.table({"a": noise[0], "b": noise[1]}), tmp_path / "one.parquet", row_group_size=10_000)
    table = ParquetData(tmp_path)
    with as_rank(2, 4), recording_reads() as reads:
        assert sum(len(batch["a"]) for batch in table.loader(1000, "a", shuffle=True)) == 100_000
    assert sum(size for _, size in reads) < (tmp_path / "one.parquet").stat().st_size / 7


def test_a_loader_that_was_made_before_it_reached_the_ranks_gives_each_its_part(tmp_path):
    sent = pickle.dumps(ParquetData(write_ids(tmp_path, [[10]])).loader(4))
    assert on_ranks(2, lambda: ids_of(pickle.loads(sent))) == [[0, 1, 2, 3, 4], [5, 6, 7, 8, 9]]


@pytest.mark.parametrize("workers", [0, 1])
def test_an_interrupt_costs_no_row(tmp_path, workers):
    batches = iter(small_windows(write_ids(tmp_path, [[50, 50]]), 16).loader(10, shuffle=True, num_workers=workers))
    seen = ids_of(itertools.islice(batches, 3))
    with mock.patch.object(held_rows.HeldRows, "take", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        next(batches)
    assert sorted(seen + ids_of(batches)) == list(range(100))


def test_a_state_is_refused_by_other_files_or_another_order_but_not_by_a_copy(tmp_path):
    loader = ParquetData(write_ids(tmp_path / "a", [[20]])).loader(5, shuffle=True)
    seen, state = ids_of([next(iter(loader))]), loader.state_dict()
    with pytest.raises(DataError, match="have changed since the state"):
        ParquetData(write_ids(tmp_path / "b", [[20]], start=1)).loader(5, shuffle=True).load_state_dict(state)
    copy = ParquetData(write_ids(tmp_path / "c", [[20]]))
    with pytest.raises(ValueError, match="shuffle=True, seed=0"):
        copy.loader(5, shuffle=True, seed=1).load_state_dict(state)
    (loader := copy.loader(5, shuffle=True)).load_state_dict(state)
    assert sorted(seen + ids_of(loader)) == list(range(20))


def test_notices_and_errors_about_sizes(tmp_path, capsys):
    table = ParquetData(write_ids(tmp_path, [[9]]))
    with as_rank(0, 2):
        table.loader(3), table.loader(4, pad=True), table.loader(4, shuffle=True)
        assert not capsys.readouterr().err
        table.loader(4)
        assert "repeats 1 of 9 rows" in capsys.readouterr().err
        table.loader(5, drop_last=True)
        assert "gives no batch" in capsys.readouterr().err
        for _ in range(2):
            list(table.loader(4, shuffle=True))
        assert "same order as the last" in capsys.readouterr().err
    with as_rank(0, 10), pytest.raises(DataError, match="9 rows, and each of the 10 ranks"):
        table.loader(1)
    with pytest.raises(ValueError, match="only one of them"):
        table.loader(1, pad=True, drop_last=True)


@pytest.mark.parametrize(
    ("groups", "sizes", "digest"),
    [
        ([1000, 10] * 20, (300, 1e7, 0), "f20d3ba8"),
        ([9000], (1e5, 1e7, 0), "fb45bab9"),
        ([700] * 30, (1e6, 3e7, 10), "5f6a2e58"),
    ],
)
def test_a_stored_state_still_means_the_same_rows(groups, sizes, digest):
    """Each case has a table's row groups, and what `choose_mixing` is told of it."""
    stages = [dealing.Stage(2, 1234), dealing.Stage(3, 0)]
    part = dealing.deal(groups, dealing.choose_mixing(*sizes), (7, 3), stages, 1)
    rows = [
        np.concatenate([dealing.as_array(each.rows) + 10_000 * each.group for each in segments])[order].tolist()
        for segments, order in (part.unserved(window, 0) for window in range(part.windows))
        if segments
    ]
    assert hashlib.sha256(repr(rows).encode()).hexdigest()[:8] == digest


@pytest.mark.parametrize("workers", [0, 1])
def test_a_state_outlasts_an_unused_iterator_and_a_look_at_another_pass(tmp_path, workers):
    table = ParquetData(write_ids(tmp_path, [[40]]))
    first, second, third = (table.loader(5, shuffle=True, num_workers=workers) for _ in range(3))
    batches = iter(first)
    seen = ids_of([next(batches)])
    next(iter(first))
    seen += ids_of([next(batches)])
    second.load_state_dict(first.state_dict()), third.load_state_dict(first.state_dict())
    iter(second)
    rebuilt = torch.utils.data.DataLoader(third.dataset, batch_sampler=third.batch_sampler, collate_fn=third.collate_fn)
    rest = ids_of(batches)
    assert ids_of(second) == ids_of(rebuilt) == rest  # Accelerate's `prepare` rebuilds it so.
    assert sorted(seen + rest) == list(range(40))


def test_long_texts_that_repeat_and_a_few_huge_rows_make_windows_small(tmp_path):
    pq.write_table(pa.table({"text": ["a" * 5000, "b" * 5000] * 500}), tmp_path / "repeats")
    assert ParquetData(tmp_path / "repeats")._index.mixing[0] * 5000 <= 64 << 20
    blobs = [random.randbytes(100_000) for _ in range(50)] + [b"x"] * 50_000
    with pq.ParquetWriter(tmp_path / "skewed", (table := pa.table({"blob": blobs})).schema) as writer:
        writer.write_table(table[:50]), writer.write_table(table[50:])
    assert ParquetData(tmp_path / "skewed")._index.mixing[0] * 100_000 <= 256 << 20
