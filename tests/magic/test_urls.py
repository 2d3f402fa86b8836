"""Wherever a path is taken, a file:// URL is one, and any other URL is refused, but for a store's folder."""

import pytest

from spark_torch_magic.errors import LaunchError
from spark_torch_magic.paths import local_path, path_or_url

# Each is a cell, in which `url` is the path.
TAKERS = [
    *(f"%%torch_distribute --{flag} {{url}}\npass" for flag in ("files", "save-script")),
    "%torch_distribute --log-dir logs {url}",
    "TorchDistributor(1, use_gpu=False).run(url)",
    "TorchDistributor(1, use_gpu=False, files=[url]).keep()",
    "DeepspeedTorchDistributor(useGpu=False, deepspeedConfig=url).run(print)",
]
STORE_TAKERS = [
    *(f"%%torch_distribute --{flag} {{url}}\npass" for flag in ("checkpoint-dir", "log-dir")),
    "%%torch_distribute --on urls --checkpoint-dir {url}\npass",
    "%torch_doctor --checkpoint-dir {url}",
    "TorchDistributor(1, use_gpu=False, checkpoint_dir=url).run(print)",
    "TorchDistributor(1, use_gpu=False, log_dir=url).submit(print)",
    "MirroredStrategyRunner(num_slots=1, local_mode=True, use_gpu=False, log_dir=url)",
]


@pytest.fixture
def kernel(local, tmp_path):
    local.kernel.run(f"from pathlib import Path; os.chdir({str(tmp_path)!r})")
    yield local.kernel
    local.kernel.run("os.chdir(HERE)")


@pytest.mark.parametrize(
    ("given", "path"),
    [
        ("file:///a/caf%C3%A9%20b", "/a/café b"),
        ("FILE://localhost/a", "/a"),
        ("file:/a#1", "/a#1"),
        *((path, path) for path in ("a%20b", "run:1/a", "./s3:/b", "/dbfs/a", "a/b://c", "~/a")),
    ],
)
def test_what_is_a_path(given, path):
    assert local_path(given, "--log-dir") == path


@pytest.mark.parametrize(
    "url", ["s3://key:hunter2@b/run", "dbfs:/a", " gs://b", "simplecache::s3://b", "zip::file:///a", "file://host/a"]
)
def test_what_is_refused(url):
    with pytest.raises(LaunchError, match=r"^--log-dir .* URL") as caught:
        local_path(url, "--log-dir")
    assert "hunter2" not in str(caught.value)


def test_a_folder_that_was_named_after_a_url_is_not_passed_over(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file:" / "run").mkdir(parents=True)
    with pytest.raises(LaunchError, match=r"put \./ in front"):
        local_path("file:///run", "--checkpoint-dir")


@pytest.mark.parametrize("url", ["'s3://bucket/run'", "Path('s3://bucket/run')"])
def test_other_urls_are_refused_before_anything_starts(kernel, tmp_path, url):
    kernel.run(f"url = {url}")
    for cell in TAKERS:
        assert "cannot use s3: URLs" in kernel.fail(cell, "LaunchError").message, cell
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("given", "url"),
    [
        (" S3A://b/My Runs//[1]*/ ", "s3://b/My Runs/[1]*"),
        ("gcs://b/", "gs://b"),
        ("hdfs:///", "hdfs:///"),
        *((url, url) for url in ("abfss://c@a.dfs.core.windows.net/x", "hdfs://me@host:8020/a@b", "hdfs://h:1/a@b")),
    ],
)
def test_a_store_has_one_spelling(given, url):
    assert path_or_url(given, "--log-dir") == url


@pytest.mark.parametrize(
    ("url", "words"),
    [
        *((url, "AWS_SECRET_ACCESS_KEY") for url in ("s3://k:hunter2@b", "s3a://k:a/hunter2@b/x", "s3://hunter2@b")),
        ("s3:/k:hunter2@b", "password"),
        ("s3://k:12/hunter2@b/x", "password"),
        ("abfss://c@a.dfs.core.windows.net/x?sig=hunter2", "AZURE_STORAGE_SAS_TOKEN"),
        ("dbfs:/hunter2", "/dbfs/folder"),
        ("s3:/b/hunter2", "Write s3://"),
        ("s3:///hunter2", "no bucket"),
        *((url, "another name") for url in ("s3://b/a#hunter2", "s3://b/../hunter2")),
        *((f"{scheme}://hunter2", "would not last") for scheme in ("memory", "HTTPS", "simplecache::s3")),
    ],
)
def test_what_is_no_store(url, words):
    with pytest.raises(LaunchError, match=rf"^--log-dir .*{words}") as caught:
        path_or_url(url, "--log-dir")
    assert "hunter2" not in str(caught.value)


def test_a_url_with_a_secret_is_refused_and_not_shown(kernel, tmp_path):
    kernel.run("url = 's3://key:hunter2@bucket/run'")
    for cell in [*STORE_TAKERS, STORE_TAKERS[0].format(url="s3://key:hunter2@bucket/run")]:
        reply = kernel.fail(cell, "LaunchError")
        assert "with a password" in reply.message, cell
        assert "hunter2" not in reply.message + reply.traceback + reply.text + reply.stderr, cell
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(("name", "value"), [("checkpoint_dir", "'memory://b'"), ("files", "['memory://b']")])
def test_a_url_in_the_config_is_refused(kernel, name, value):
    kernel.run(f"%config TorchDistribute.{name} = {value}")
    try:
        assert "cannot use memory: URLs" in kernel.fail("%%torch_distribute\npass", "LaunchError").message
    finally:
        kernel.run(f"%config TorchDistribute.{name} = {[] if name == 'files' else None}")


def test_file_urls_are_paths(kernel, tmp_path):
    (folder := tmp_path / "a b").mkdir()
    (folder / "config.json").write_text("{}")
    (folder / "train.py").write_text("import sys; print(open(sys.argv[-1]).read() * 2)")
    url = folder.as_uri()
    kernel.run(f"""
        %%torch_distribute -n 1 --checkpoint-dir {url}/saved --log-dir {url}/logs --save-script {url}/script
        save_checkpoint(7)
    """)
    kernel.run(f"""
        loaded = TorchDistributor(1, use_gpu=False, checkpoint_dir=Path("{url}/saved")).run(lambda: load_checkpoint())
        job = DeepspeedTorchDistributor(useGpu=False, deepspeedConfig="{url}/config.json").submit("{url}/train.py")
        job.result()
    """)
    assert kernel.value("loaded, job.logs(0)") == (7, "{}{}\n")
    assert list(tmp_path.iterdir()) == [folder]
    assert {"saved", "logs", "script"} < {path.name for path in folder.iterdir()}


@pytest.mark.places("spark-cluster")
@pytest.mark.long
def test_a_file_url_reaches_the_executors(place, tmp_path):
    (file := tmp_path / "a b.txt").write_text("given")
    place.kernel.run(f"%%torch_distribute -n 1 --files {file.as_uri()} --out text\ntext = open('a b.txt').read()")
    assert place.kernel.value("text") == "given"
