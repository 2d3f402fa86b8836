"""How the nodes of a gang get a task's pieces, without Spark."""

import contextlib
import errno
import itertools
import os
import random
import tarfile
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from spark_torch_magic.placement.cache import segments
from spark_torch_magic.placement.cache.outgoing import OutgoingFile
from spark_torch_magic.placement.spark.certificate import make_keys
from spark_torch_magic.runtime.protocol.messages import Run, Task, Transferred, file_name
from spark_torch_magic.runtime.protocol.spark_messages import (
    FILES_INPUT,
    PAYLOAD_INPUT,
    AllFetched,
    FilesSent,
    WantFiles,
    piece_path,
)
from spark_torch_magic.runtime.spark_task import node as node_module
from spark_torch_magic.runtime.spark_task import piece_chain
from spark_torch_magic.runtime.spark_task.input_fetcher import InputFetcher
from spark_torch_magic.runtime.system import disk
from spark_torch_magic.runtime.system.pieced_files import map_file
from spark_torch_magic.runtime.system.stopping import StopRequest
from spark_torch_magic.settings import Settings

MIB = 1 << 20
DATA = random.Random(0).randbytes(8 * MIB)
CONFIG = SimpleNamespace(session_token="session", max_cache_bytes=64 * MIB, keys=make_keys())


@pytest.fixture
def fetch(tmp_path, monkeypatch):
    """Run one task's fetch on nodes given as (machine, executor). Returns each one's requests, and MiB sent."""
    with contextlib.closing(OutgoingFile(Settings())) as payload:
        payload.write(DATA)
        payload.flush()
        files = {
            file_name(1, PAYLOAD_INPUT): os.pread(payload.descriptors[0], MIB, 0),
            file_name(1, FILES_INPUT): bytes(tarfile.RECORDSIZE),
        }
        for piece in payload.pieces.values():
            files[piece_path(1, piece.name)] = os.pread(payload.descriptors[1], piece.size, piece.offset)
        run = Run(1, Task("cell", "", ""), True, {name: piece.size for name, piece in payload.pieces.items()})
    segments.drop_all()
    here, jobs = threading.local(), iter(range(9))
    monkeypatch.setattr(node_module, "machine_identity", lambda: here.machine)
    monkeypatch.setattr(disk, "shortfall", lambda _: 0)

    def fetch(*nodes):
        job, barrier, values = next(jobs), threading.Barrier(len(nodes), timeout=30), {}
        requests, sent = Counter(), Counter()

        def on_node(node):
            here.machine, executor = nodes[node]
            (folder := tmp_path / f"job{job}-{node}").mkdir()

            def all_gather(value):
                values[node] = value
                barrier.wait()
                gathered = [values[each] for each in range(len(nodes))]
                barrier.wait()
                return gathered

            def post(message):
                if isinstance(message, Transferred):
                    sent[node] = message.sent // MIB
                elif isinstance(message, WantFiles):
                    requests[node] += 1
                    for path in message.paths:
                        (folder / path).write_bytes(files[path])

            channel = SimpleNamespace(post=post, failures={}, folder=str(folder))
            answers = itertools.cycle([FilesSent(), AllFetched()])
            fetcher = InputFetcher(CONFIG, node, channel, lambda _: next(answers), all_gather, StopRequest())
            fetcher.cache_root, fetcher.address = str(tmp_path / executor), "127.0.0.1"
            fetcher.fetch(run)
            with open(folder / file_name(1, PAYLOAD_INPUT), "rb") as recipe:
                assert map_file([recipe.fileno()], str(folder / piece_path(1)))[:] == DATA

        with ThreadPoolExecutor(len(nodes)) as pool:
            list(pool.map(on_node, range(len(nodes))))
        return [(requests[node], sent[node]) for node in range(len(nodes))]

    return fetch


def test_the_kernel_sends_a_piece_once_and_each_node_asks_once(fetch):
    nodes = [("one", "a"), ("two", "b"), ("one", "c"), ("two", "d")]
    assert fetch(*nodes) == [(1, 8), (1, 0), (1, 0), (1, 0)]
    assert fetch(*nodes) == [(1, 0)] * 4
    assert fetch(("one", "new"), ("one", "c")) == [(1, 0)] * 2


def test_a_node_that_cannot_read_its_neighbours_pieces_asks_the_kernel(fetch, monkeypatch):
    def refuse(*_):
        raise PermissionError(errno.EACCES, "Permission denied")

    monkeypatch.setattr(os, "link", refuse)
    assert fetch(("one", "a"), ("one", "b")) == [(1, 8), (2, 8)]


def test_new_hosts_get_pieces_from_any_that_has_them(fetch):
    fetch(("old", "old"))
    assert fetch(("a", "a"), ("b", "b"), ("old", "old"), ("c", "c")) == [(1, 0)] * 4


def test_a_host_that_fails_in_the_middle_costs_only_what_it_had_not_sent(fetch, monkeypatch):
    has_arrived, served = piece_chain._has_arrived, itertools.count()

    def fails_once(path, size):
        if (is_there := has_arrived(path, size)) and path.parents[1].name == "job0-1" and next(served):
            raise OSError("lost")
        return is_there

    monkeypatch.setattr(piece_chain, "_has_arrived", fails_once)
    assert fetch(*((name, name) for name in "abcd")) == [(1, 8), (1, 0), (2, 4), (1, 0)]
