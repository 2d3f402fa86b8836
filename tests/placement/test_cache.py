"""The cache by content: a rerun sends only what has changed, and never gets anything stale."""

import os
import random
import re
from pathlib import Path

import psutil
import pytest
from helpers.support import wait_until, warm_processes

from spark_torch_magic.placement.cache import segments
from spark_torch_magic.placement.cache.outgoing import OutgoingFile
from spark_torch_magic.runtime.system import wire
from spark_torch_magic.settings import Settings

MIB = 1 << 20
CELL = "%%torch_distribute --gather sums {}\nsums = big.double().sum().item(), view[0].item(); big += 1"


def transfer(reply):
    """Whole MiB sent and reused."""
    found = re.search(r"Variables and files: ([\d.]+) (\w+) sent, ([\d.]+) (\w+) reused", reply.text)
    return tuple(round(float(found[at])) if found[at + 1] == "MiB" else 0 for at in (1, 3))


def rerun(kernel, options=""):
    reply = kernel.run(CELL.format(options))
    assert kernel.value("sums == [(big.double().sum().item(), view[0].item())] * 2")
    return transfer(reply)


@pytest.fixture
def with_data(place):
    place.kernel.run("big = torch.randint(1000, (3 << 20,)).int(); view = big.numpy()[5:]")
    return place.kernel


@pytest.mark.places("local", "spark-cluster")
@pytest.mark.long("spark-cluster")
def test_a_rerun_sends_only_the_pieces_that_changed_and_once_for_each_host(with_data, place):
    assert rerun(with_data) == (12, 0)
    assert rerun(with_data) == (0, 12)
    for write in ("big.numpy()[0] += 1", "big.data[-1] += 1", "view[1 << 20] += 1"):
        with_data.run(write)
        assert rerun(with_data) == (4, 8)
    assert "To reuse from an earlier job" in with_data.run(CELL.format("--dry-run")).text


@pytest.mark.places("connect-direct", "connect-spark")
@pytest.mark.long
@pytest.mark.repeat("connect-spark")
def test_sessions_share_nothing_and_kept_ranks_use_the_cache_too(with_data):
    assert [rerun(with_data), rerun(with_data)] == [(12, 0), (0, 12)]
    try:
        with_data.run("%%torch_distribute --on cached\npass")
        assert rerun(with_data, "--on cached") == (0, 12)
        with_data.run("big[5] += 1")
        assert rerun(with_data, "--on cached") == (4, 8)
    finally:
        with_data.run("%torch_ranks stop --all")
    with_data.run("""
        other = type(spark).builder.remote(f"sc://{spark.client._builder.endpoint}").create()
        def total(): return big.sum().item()
    """)
    reply = with_data.run("TorchDistributor(2, False, False, spark=other).run(total); other.stop()")
    with_data.run("type(spark)._set_default_and_active_session(spark)")
    assert transfer(reply) == (12, 0)


@pytest.mark.places("spark-cluster")
@pytest.mark.long
def test_executors_caches_are_mended_bounded_private_and_go_with_their_warm_processes(with_data, place):
    def roots():
        return {
            Path(word) for each in warm_processes(with_data.marker) for word in each.cmdline() if "stm-cache" in word
        }

    def pieces():
        return [file for root in roots() for file in root.glob("*/*")]

    with_data.run("%config TorchDistribute.max_cache_bytes = 13 << 20")
    try:
        rerun(with_data)
        assert {root.stat().st_mode & 0o777 for root in roots()} == {0o700}
        damaged, missing, *_ = sorted({file.name for file in pieces() if file.stat().st_size == 4 * MIB})
        for file in pieces():
            if file.name == damaged:
                file.write_bytes(bytes(4 * MIB))
            elif file.name == missing:
                file.unlink()
        assert rerun(with_data) == (8, 4)
        with_data.run("big += 1")
        rerun(with_data)
        assert all(sum(file.stat().st_size for file in root.glob("*/*")) <= 13 * MIB for root in roots())
        assert rerun(with_data) == (0, 12)
    finally:
        with_data.run("%config TorchDistribute.max_cache_bytes = 8 << 30")
    before = roots()
    with_data.run("TorchDistributor(2, False, False, warm_idle_timeout=3).run(int)")
    wait_until(lambda: not any(root.exists() for root in before))


@pytest.mark.places("spark-cluster")
@pytest.mark.long
def test_files_are_reused_and_a_rank_that_writes_to_its_copy_changes_no_other(place):
    (place.kernel.folder / "table.bin").write_bytes(data := random.Random(0).randbytes(9 * MIB))
    cell = "%%torch_distribute --files table.bin --gather start\n"
    cell += "with open('table.bin', 'r+b') as file: start = file.read(4); file.seek(0); file.write(b'mine')"
    assert [transfer(place.kernel.run(cell)) for _ in range(2)] == [(9, 0), (0, 9)]
    assert place.kernel.value("start") == [data[:4]] * 2


@pytest.mark.places("local")
def test_many_small_tensors_are_reused_beside_a_setting_that_changes(place):
    place.kernel.run("samples = [torch.rand(4096) for _ in range(500)]")
    cell = "%%torch_distribute --out total\ntotal = len(label), sum(each.sum().item() for each in samples)"
    for label, expected in (("a", (8, 0)), ("longer", (0, 8))):
        place.kernel.run(f"label = {label!r}")
        assert transfer(place.kernel.run(cell)) == expected
        assert place.kernel.value("total == (len(label), sum(each.sum().item() for each in samples))")


@pytest.fixture
def store():
    def store(data, **settings):
        file = OutgoingFile(Settings(**settings))
        file.write(data)
        file.flush()
        assert file.read_all() == data
        return file

    yield store
    segments.drop_all()


def test_the_kernels_cache_drops_the_oldest_mends_itself_and_gives_way(store, monkeypatch):
    one, two, three = (random.Random(seed).randbytes(2 * MIB) for seed in range(3))
    descriptors = psutil.Process().num_fds()
    held = store(two)
    reused = [store(data, max_cache_bytes=4 * MIB).reused >> 20 for data in (one, two, one, three, one, two)]
    assert reused == [0, 2, 2, 0, 2, 0]
    assert held.read_all() == two
    os.pwrite(store(one).descriptors[1], b"damage", 5)
    assert [store(one).reused >> 20 for _ in range(2)] == [0, 2]
    store(one, warm_idle_timeout=0.01)
    wait_until(lambda: not segments.by_piece())
    monkeypatch.setattr(segments.disk, "shortfall", lambda _: 1 << 40)
    assert [store(one).reused for _ in range(2)] == [0, 0]
    held.close()
    assert psutil.Process().num_fds() == descriptors


def test_any_writes_and_cuts_read_back_whole():
    for seed in range(40):
        chance, file, parts = random.Random(seed), OutgoingFile(Settings()), []
        for _ in range(chance.randrange(1, 9)):
            size = chance.choice([0, 7, 4096, 65536, 900_000, MIB, 4 * MIB, 5 * MIB]) + chance.choice([0, 0, 3])
            parts.append(chance.choice([random.Random(size).randbytes(size), bytes(size)]))
            file.write(parts[-1])
            if chance.random() < 0.3:
                file.cut()
        file.flush()
        assert file.read_all() == b"".join(parts), seed
        file.close()
    segments.drop_all()


def test_a_smaller_value_is_cached_after_many_larger_ones(store):
    for seed in range(100):
        store(seed.to_bytes(2, "big") * (MIB // 2 + 64)).close()
    assert [store(bytes(MIB)).reused for _ in range(2)] == [0, MIB]


def test_a_job_just_over_the_limit_reuses_what_fits(store):
    data = random.Random(0).randbytes(36 * MIB)
    assert [store(data, max_cache_bytes=32 * MIB).reused >> 20 for _ in range(3)] == [0, 32, 32]


def test_a_job_that_draws_on_many_earlier_ones_can_pass_its_descriptors_on(store):
    parts = [number.to_bytes(2, "big") * (MIB // 2) for number in range(80)]
    for part in parts:
        store(part).close()
    file = OutgoingFile(Settings())
    for part in parts:
        file.write(part)
    file.flush()
    ours, theirs = wire.pair()
    with ours, theirs:
        wire.send_descriptors(ours, file.descriptors)
        received = OutgoingFile.received(wire.receive_descriptors(theirs), file.size, file.reused, file.pieces)
    assert received.read_all() == b"".join(parts)
    assert file.reused >= 32 * MIB
    file.close()
    received.close()
