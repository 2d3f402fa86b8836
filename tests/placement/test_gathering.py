"""What `--pip` chooses, packs and unpacks, with the real pip and no Spark."""

import base64
import contextlib
import dataclasses
import functools
import gzip
import http.server
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from helpers.packages import install, wheel

from spark_torch_magic import LaunchError
from spark_torch_magic.placement import bundle
from spark_torch_magic.placement.cache import segments
from spark_torch_magic.placement.packages import gathering
from spark_torch_magic.runtime.protocol.messages import Task
from spark_torch_magic.runtime.system import disk, executor_cache, installed, package_folders
from spark_torch_magic.settings import Settings

PYTHON = "cp{}{}".format(*sys.version_info)
HERE = f"{PYTHON}-{PYTHON}-linux_{os.uname().machine}"
OTHER_MACHINE = {"platform": "linux-s390x", "glibc": (2, 28)}
THERE = f"{PYTHON}-{PYTHON}-manylinux2014_s390x"


class Notebook:
    """A folder of installed packages, and an index that is a folder."""

    def __init__(self, folder):
        self.folder, self.site, self.index = folder, folder / "site-packages", folder / "index"
        self.install = functools.partial(install, self.site)
        self.index.mkdir()

    def gather(self, *words, has=None, imports=None, running=False, **differences):
        python = dataclasses.replace(this_python(), versions=has or {}, modules=frozenset(), torch_requires=())
        python = dataclasses.replace(python, **differences)
        if python.platform != this_python().platform:
            python = dataclasses.replace(python, markers={**python.markers, "platform_machine": "s390x"})
        path = [str(self.site)]
        return gathering.gather(words, imports or {}, path, python, Settings(), threading.Event(), are_running=running)

    def unpack(self, gathered, name="scratch"):
        packages = dataclasses.replace(gathered.packages, platform=this_python().platform, relies_on={})
        folder = package_folders.PackageFolder(str(self.folder / name), "session", packages)
        with contextlib.closing(folder), open(self.folder / "archive", "w+b") as file:
            file.write(gathered.file.read_all())
            folder.unpack(file)
        return folder

    def run(self, gathered, *command):
        package_folders.add_to_environment(env := {"PATH": "/bin"}, self.unpack(gathered).path)
        return subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout.strip()


this_python = functools.cache(installed.describe_python)


@pytest.fixture
def notebook(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    for name, value in {"CONFIG_FILE": os.devnull, "NO_INDEX": "1", "FIND_LINKS": tmp_path / "index"}.items():
        monkeypatch.setenv(f"PIP_{name}", str(value))
    real = installed.distributions
    monkeypatch.setattr(installed, "distributions", lambda path: real([each for each in path if str(tmp_path) in each]))
    yield Notebook(tmp_path)
    gathering._kept.clear()
    segments.drop_all()


def test_executors_get_what_they_lack_at_the_notebooks_versions(notebook):
    notebook.install(
        "top", "2.0", ["absent", "old>=2", "fine>=1", "torch>=2", "nvidia-nccl-cu12", "more; extra == 'x'"]
    )
    for name in ("absent", "old", "fine", "more", "torch", "nvidia-nccl-cu12"):
        notebook.install(name, "3.0", ["top"])
    has = {"old": "1.0", "fine": "1.5", "torch": "2.2.0+cu121"}
    found = notebook.gather("Top", has={**has, "top": "1.0"})
    assert found.versions == {"absent": "3.0", "old": "3.0", "top": "2.0"}
    assert found.packages.relies_on == {"fine": "1.5", "torch": "2.2.0+cu121"}
    assert notebook.gather("top", has={**has, "top": "2.0"}).packages is None
    assert notebook.gather("top[x]", has={**has, "top": "2.0"}).versions == {"more": "3.0"}
    assert notebook.gather("top; python_version < '3'").packages is None


@pytest.mark.parametrize(
    ("word", "details", "reason"),
    [
        (
            "top",
            {"has": {"numpy": "1.23.5"}},
            "top 2.0 needs numpy>=2, and the executors have numpy 1.23.5, which --pip",
        ),
        ("top", {}, "the executors have none, which --pip never replaces"),
        ("numpy>=2", {"has": {"numpy": "1.23.5"}}, "The job needs numpy>=2, and the executors have numpy 1.23.5"),
        ("sympy[typo]", {}, "sympy has no extra named typo"),
        ("top<2", {}, "--pip top<2 conflicts with the notebook's top 2.0"),
        ("sympy", {"torch_requires": ("sympy==1.13.1",)}, "the executors' torch needs sympy==1.13.1"),
        ("sympy", {"has": {"sympy": "1.0"}, "running": True}, "Running ranks can only gain packages"),
        (
            "fast",
            OTHER_MACHINE,
            "no wheel of fast==1.0 for the executors, which have Python 3.* on linux-s390x with glibc",
        ),
    ],
)
def test_refusals(notebook, word, details, reason):
    notebook.install("top", "2.0", ["numpy>=2"])
    notebook.install("numpy", "2.1")
    notebook.install("sympy", "1.14")
    notebook.install("fast", "1.0", tag=HERE)
    wheel(notebook.index, "fast", "1.1", THERE)
    with pytest.raises(LaunchError, match=reason):
        notebook.gather(word, **details)


def test_a_package_that_only_the_index_has_is_sent_with_a_warning_about_results(notebook):
    wheel(notebook.index, "remote", "1.1")
    found = notebook.gather("remote")
    assert found.versions == {"remote": "1.1"}
    assert found.notices[0].startswith("The notebook has no remote, so no object from there can come back.")


def test_auto_sends_what_is_imported_and_says_what_it_cannot_replace(notebook):
    notebook.install("scikit-thing", "1.0", files={"skthing.py": ""})
    notebook.install("frames", "3.0", ["numpy>=2"])
    for name in ("older", "unused", "numpy", "flow"):
        notebook.install(name, "2.0")
    imports = dict.fromkeys(["skthing", "older", "frames", "numpy", "flow", "json"], True)
    has = {"older": "1.0", "frames": "1.0", "numpy": "1.23", "flow-cpu": "1.0"}
    found = notebook.gather("auto", imports=imports, has=has, modules=frozenset(["flow"]))
    assert found.versions == {"older": "2.0", "scikit-thing": "1.0"}
    assert [each.partition(", and")[0] for each in found.notices] == [
        "The executors do not get the notebook's frames. frames 3.0 needs numpy>=2"
    ]
    assert notebook.gather("skthing>=1").versions == {"scikit-thing": "1.0"}
    with pytest.raises(LaunchError, match="frames 3"):
        notebook.gather("auto", imports={"frames": True}, has={"numpy": "1.23"})


def test_another_platform_gets_its_own_wheels_and_dependencies_and_no_credential(notebook, monkeypatch):
    notebook.install("fast", "1.0", tag=HERE)
    files = {"fast/__init__.py": "import only_there", "fast-1.0.data/scripts/tool": "#!python\nprint('tool')"}
    requires = ["only-there<2; platform_machine == 's390x'", "only-here; platform_machine != 's390x'"]
    wheel(notebook.index / "fast", "fast", "1.0", THERE, requires=requires, files=files)
    for version, tag in (("1.0", THERE), ("1.5", THERE.replace("2014", "_2_34")), ("2.0", THERE)):
        wheel(notebook.index / "only-there", "only-there", version, tag)

    class Index(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            is_known = self.headers["Authorization"] == f"Basic {base64.b64encode(b'me:hunter2').decode()}"
            super().do_GET() if is_known else self.send_error(403)

    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Index, directory=notebook.index)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.delenv("PIP_NO_INDEX")
        try:
            monkeypatch.setenv("PIP_INDEX_URL", f"http://me:hunter3@127.0.0.1:{server.server_port}")
            with pytest.raises(LaunchError, match="fast==1") as refusal:
                notebook.gather("fast", **OTHER_MACHINE)
            monkeypatch.setenv("PIP_INDEX_URL", f"http://me:hunter2@127.0.0.1:{server.server_port}")
            found = notebook.gather("fast", **OTHER_MACHINE)
        finally:
            server.shutdown()
    assert "hunter" not in str(refusal.value)
    assert b"hunter" not in gzip.decompress(found.file.read_all())
    assert notebook.run(found, sys.executable, "-c", "import fast; print(fast.only_there.TAG)") == THERE
    assert (found.versions, notebook.run(found, "tool")) == ({"fast": "1.0", "only-there": "1.0"}, "tool")
    assert notebook.gather("fast", **OTHER_MACHINE) is found


def test_entry_points_metadata_and_programs_work_and_the_origin_stays_behind(notebook):
    files = {
        "plug/__init__.py": "import sys\ndef main(): print(sys.executable)",
        "plug-1.0.dist-info/direct_url.json": json.dumps({"url": "https://hunter2@example.org/plug"}),
        "../bin/native": "#!/bin/sh\necho native",
    }
    notebook.install("plug", "1.0", files=files, entry_points="[console_scripts]\nplug = plug:main\n[demo]\na = plug")
    found = notebook.gather("plug")
    query = "from importlib.metadata import *; print(version('plug'), entry_points(group='demo')['a'].load().__name__)"
    assert notebook.run(found, sys.executable, "-c", query) == "1.0 plug"
    assert (notebook.run(found, "plug"), notebook.run(found, "native")) == (sys.executable, "native")
    assert b"hunter2" not in gzip.decompress(found.file.read_all())


def test_an_editable_package_goes_whole_as_it_is_now_with_its_metadata(notebook):
    (package := notebook.folder / "project/src/my_lib").mkdir(parents=True)
    for name, size in {"__init__.py": 0, "fast.so": 9, "table.bin": 2 << 20}.items():
        (package / name).write_bytes(b" " * size)
    origin = json.dumps({"url": package.parents[1].as_uri(), "dir_info": {"editable": True}})
    files = {"my_lib-0.1.dist-info/direct_url.json": origin, "my_lib.pth": str(package.parent)}
    notebook.install("my-lib", "0.1", ["needed"], files=files, tag=HERE)
    notebook.install("needed", "1.0")
    found = notebook.gather("auto", imports={"my_lib": True})
    query = "import importlib.metadata as m, needed; print(m.version('my-lib'))"
    assert notebook.run(found, sys.executable, "-c", query) == "0.1"
    sent = bundle.own_modules(Task("cell", "", ""), [], pytest.fail, found.editable_modules).files
    assert sorted(sent.values()) == sorted(package.iterdir())
    with pytest.raises(LaunchError, match="my-lib is an editable install that was compiled for this machine"):
        notebook.gather("my-lib", **OTHER_MACHINE)


def test_sets_are_evicted_by_last_use_but_never_while_in_use(notebook, monkeypatch):
    monkeypatch.setattr(disk, "shortfall", lambda _: 0)
    for name in "abc":
        notebook.install(name, "1.0", files={f"{name}.bin": bytes(1 << 20)})
    a, b, c = (notebook.unpack(notebook.gather(name)) for name in "abc")

    def left(limit):
        executor_cache.trim(str(notebook.folder / "scratch"), limit)
        return [Path(each.path).exists() for each in (a, b, c)]

    with contextlib.closing(a):
        assert a.open()
        assert left(5 << 19) == [True, False, True]
        assert left(0) == [True, False, False]
    assert left(0) == [False] * 3
    assert not a.open()


def test_an_executor_that_differs_refuses_the_set(notebook):
    notebook.install("top", "1.0", ["torch"])
    packages = notebook.gather("top", has={"torch": "0.1"}).packages
    with pytest.raises(OSError, match=r"executors where torch is 0\.1, and on .* it is "):
        package_folders.PackageFolder(str(notebook.folder), "session", packages).unpack(None)


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ("peft,transformers", "For several, repeat --pip"),
        ("peft transformers", "For several, repeat --pip"),
        ("", "is not one requirement"),
        ("--index-url=x", "is not one requirement"),
        ("requirements.txt", "not a file or a URL"),
        ("git+https://hunter2@example.org/x", "not a file or a URL"),
        (True, "not True"),
    ],
)
def test_words_that_are_refused(given, said):
    with pytest.raises(LaunchError, match=said) as refusal:
        Settings(pip=given)
    assert "hunter2" not in str(refusal.value)


def test_words_as_people_type_them():
    assert Settings(pip=[" peft >= 0.10 ", "AUTO", "auto", "a[b,c]"]).pip == ("peft >= 0.10", "auto", "a[b,c]")
