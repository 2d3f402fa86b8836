"""`UrlStorage`, against an S3 server on loopback, with s3fs and with pyarrow's driver."""

import gc
import multiprocessing
import os
import pickle
import socket
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem
from helpers.s3 import SECRET

from spark_torch_magic.runtime.system import url_drivers, url_storage
from spark_torch_magic.runtime.system.storage import StoreUnavailable, open_storage, prove_writable, retrying

BLOCK = 5 << 20  # The least that S3 takes.
with_each_driver = pytest.mark.parametrize("driver", ["s3fs", "pyarrow"], indirect=True)


def uninstall_drivers(monkeypatch):
    def fail(protocol):
        raise ImportError(protocol)

    monkeypatch.setattr(fsspec, "get_filesystem_class", fail)


@pytest.fixture
def driver(request, monkeypatch, s3_proxy):
    monkeypatch.setattr(url_drivers, "_ATTEMPTS", 1)  # Their pauses would only slow the tests.
    monkeypatch.setattr(url_storage, "_BLOCK_BYTES", BLOCK)
    if (name := getattr(request, "param", "s3fs")) == "pyarrow":
        uninstall_drivers(monkeypatch)
    return name


@pytest.fixture
def storage(driver, s3):
    return open_storage(f"{s3.new_bucket()}/my runs/[1]*")


def put(storage, name, data=b"data"):
    storage.write(name, lambda file: file.write(data))


def failure_of(action):
    with pytest.raises(OSError, match=r"\w") as caught:
        action()
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), str(copy)) == (type(caught.value), str(caught.value))
    return copy


def open_uploads(s3, storage):
    return s3.files.call_s3("list_multipart_uploads", Bucket=storage.location.split("/")[2]).get("Uploads", [])


@with_each_driver
def test_files_are_written_listed_read_and_removed_by_their_exact_names(storage, s3, tmp_path):
    s3.files.pipe_file(neighbour := storage.location.replace("[1]*", "1/a/b/c"), b"matches as a glob")
    assert storage.list() == storage.list("a") == {}
    for name, data in {"a/b/c": b"0123456789", "a/empty": b"", "ab": b"old", "a*": b""}.items():
        put(storage, name, data)
    put(storage, "ab")
    assert (storage.list(), storage.list("a")) == ({"a": None, "ab": 4, "a*": 0}, {"b": None, "empty": 0})
    ranges = [(0, None), (0, 3), (8, None), (8, 99), (3, 3), (10, 11)]
    assert [storage.read("a/b/c", *each) for each in ranges] == [b"0123456789"[a:b] for a, b in ranges]
    assert storage.read("a/empty") == storage.read("a/empty", 0, 1) == b""
    storage.fetch("ab", tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == b"data"
    for action in (lambda: storage.read("no"), lambda: storage.read("no", 0, 1)):
        assert type(failure_of(action)) is FileNotFoundError
    for name in ("a*", "a", "no"):
        storage.remove(name)
    assert storage.list() == {"ab": 4}
    assert s3.files.cat_file(neighbour)


@with_each_driver
def test_an_outage_is_never_an_empty_folder_or_a_missing_file(storage, s3_proxy, tmp_path):
    put(storage, "a")
    actions = [
        storage.list,
        lambda: storage.read("a"),
        lambda: storage.read("a", 1, 2),
        lambda: storage.remove("a"),
        lambda: storage.fetch("a", tmp_path / "copy"),
        lambda: put(storage, "a", b"new"),
    ]
    for begin in (s3_proxy.close, lambda: s3_proxy.answer(503, "SlowDown"), lambda: s3_proxy.answer(502, "Gateway")):
        begin()
        with ThreadPoolExecutor(len(actions)) as pool:
            assert [type(each) for each in pool.map(failure_of, actions)] == [StoreUnavailable] * len(actions)
    s3_proxy.open()
    assert (storage.list(), storage.read("a"), os.listdir(tmp_path)) == ({"a": 4}, b"data", [])


def test_a_silent_store_times_out_and_sooner_once_the_caller_gives_up(storage, s3_proxy, monkeypatch):
    s3_proxy.hang()
    monkeypatch.setattr(url_storage, "_HURRIED_PATIENCE", 0.1)
    assert "in time" in str(failure_of(lambda: retrying(storage.list, print, lambda _: True)))
    monkeypatch.setattr(url_storage, "_PATIENCE", 0.1)
    assert "in time" in str(failure_of(storage.list))


@with_each_driver
@pytest.mark.parametrize("cause", ["fill", "outage"])
def test_a_write_that_fails_midway_leaves_the_old_file_and_no_upload(storage, driver, s3, s3_proxy, cause):
    def fill(file):
        try:
            file.write(bytes(4 * BLOCK + 1))
        except OSError:
            raise RuntimeError("as torch.save does") from None
        raise KeyError("our own")

    put(storage, "a")
    if cause == "outage":
        s3_proxy.close(after_bytes=12 << 20)
    with pytest.raises(KeyError if cause == "fill" else StoreUnavailable):
        storage.write("a", fill)
    s3_proxy.open()
    gc.collect()
    put(storage, "b")
    assert (storage.list(), storage.read("a")) == ({"a": 4, "b": 4}, b"data")
    if (driver, cause) != ("pyarrow", "outage"):  # It has no way to abort one.
        assert open_uploads(s3, storage) == []


def test_a_large_buffer_is_not_copied_whole(storage, tmp_path):
    data = os.urandom(1 << 20) * 41

    def fill(file):
        assert file.write(b"x") + file.write(memoryview(data).cast("I")) == file.tell() == len(data) + 1
        file.flush()

    tracemalloc.start()
    try:
        storage.write("a", fill)
        assert tracemalloc.get_traced_memory()[1] < 6 * BLOCK
    finally:
        tracemalloc.stop()
    storage.fetch("a", tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == b"x" + data


def test_a_driver_that_writes_in_place_shows_only_whole_files(tmp_path):
    class InPlace(LocalFileSystem):
        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("inplace://"))

    def fill(file):
        file.write(bytes(3 << 20))
        assert "b" not in storage.list("a")
        raise KeyError

    fsspec.register_implementation("inplace", InPlace, clobber=True)
    storage = open_storage(f"inplace://{tmp_path}/new")
    with pytest.raises(KeyError):
        storage.write("a/b", fill)
    put(storage, "a/c")
    assert os.listdir(tmp_path / "new" / "a") == ["c"]
    storage.remove("a")
    assert storage.list() == {}


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_can_use_its_parents_storage(storage):
    put(storage, "parent")
    (child := multiprocessing.get_context("fork").Process(target=put, args=(storage, "child"))).start()
    child.join(30)
    child.kill()
    assert (child.exitcode, storage.list()) == (0, {"parent": 4, "child": 4})


@with_each_driver
def test_what_will_not_pass_is_named_with_its_remedy_and_no_secret(storage, s3_proxy):
    missing = open_storage("s3://no-such-bucket/run")
    for action in (lambda: prove_writable(missing), missing.list):
        error = failure_of(action)
        assert "does not exist" in str(error)
        assert "create it" in str(error)
        assert not isinstance(error, StoreUnavailable | FileNotFoundError)
    s3_proxy.answer(403, "SignatureDoesNotMatch", f"Signed with {SECRET} for http://127.0.0.1/a?sig=hunter2")
    error = failure_of(storage.list)
    assert type(error) is PermissionError
    assert all(words in str(error) for words in ("[hidden]", "AWS_SECRET_ACCESS_KEY", "--env"))
    assert SECRET not in str(error)
    assert "hunter2" not in str(error)


def test_credentials_that_are_set_later_take_effect(driver, s3, monkeypatch):
    url = s3.new_bucket()
    prove_writable(open_storage(url))
    with monkeypatch.context() as without:
        without.delenv("AWS_ACCESS_KEY_ID")
        storage = open_storage(url)
        assert "Set AWS_ACCESS_KEY_ID" in str(failure_of(storage.list))
    prove_writable(storage)


def test_a_dead_endpoint_is_unavailable(driver, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        assert type(failure_of(open_storage("s3://bucket").list)) is StoreUnavailable


def test_a_missing_driver_is_named(monkeypatch):
    assert "knows no s4: URLs" in str(failure_of(lambda: open_storage("s4://bucket")))
    uninstall_drivers(monkeypatch)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    for url, package in {"s3://b": "s3fs", "gs://b": "gcsfs", "abfss://c@a.dfs.core.windows.net": "adlfs"}.items():
        error = failure_of(lambda url=url: open_storage(url))
        assert str(error).endswith(f"%pip install {package}")
        assert not isinstance(error, StoreUnavailable)
