import collections
import contextlib
import os
import random
import shutil
import tempfile
import threading

import pytest
from helpers.faults import COUNTS
from helpers.kernels import Kernel
from helpers.notebook_campaign import Stage, summary
from helpers.places import MASTERS, open_place
from helpers.s3 import Proxy, S3Server
from helpers.sparks import ConnectServer
from helpers.support import wait_until
from helpers.tiers import assign_tiers

# Spaces and accents, as in many users' home folders.
FOLDER_NAME = "café notebooks"
PLACES = [
    "local",
    *(pytest.param(name, marks=pytest.mark.slow) for name in ("cold", "torchrun")),
    *(pytest.param(name, marks=pytest.mark.spark) for name in MASTERS),
    *(
        pytest.param(f"connect-{link}", marks=[pytest.mark.spark, pytest.mark.connect])
        for link in ("direct", "spark", "none")
    ),
]
DATA_PLACES = ("spark-cluster", "connect-direct")
OUTCOMES = {
    "killed run": "killed runs ended with the right weights",
    "struck kernel": "detached jobs lost nothing",
    "struck sweep": "struck sweeps ended as single jobs do",
}


def _folder(factory):
    folder = factory.mktemp("place") / FOLDER_NAME
    folder.mkdir()
    return folder


@pytest.fixture(scope="session")
def _local(tmp_path_factory):
    with open_place("local", _folder(tmp_path_factory)) as place:
        yield place


@pytest.fixture(scope="session")
def connect_server(tmp_path_factory):
    with ConnectServer(tmp_path_factory.mktemp("connect")) as server:
        yield server


@pytest.fixture(scope="session", params=PLACES)
def _any_place(request, tmp_path_factory):
    if request.param == "local":
        yield request.getfixturevalue("_local")
    else:
        server = request.getfixturevalue("connect_server") if request.param.startswith("connect-") else None
        with open_place(request.param, _folder(tmp_path_factory), server) as place:
            yield place


@pytest.fixture
def place(_any_place):
    """Each place in turn, with a clean namespace. Afterwards no process of a job may be left."""
    yield from _any_place.lend()


@pytest.fixture
def live_place(place):
    """The places that have a live route."""
    return place


@pytest.fixture
def spark_place(place):
    """Classic Spark with real executors, and Connect."""
    return place


def pytest_configure(config):
    os.environ["SPARK_TORCH_MAGIC_HOME"] = home = tempfile.mkdtemp(prefix="stm-test-home-")
    config.add_cleanup(lambda: shutil.rmtree(home, ignore_errors=True))
    os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", WANDB_MODE="disabled", WANDB_ERROR_REPORTING="false")
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"


def _place_of(item):
    return item.callspec.params.get("_any_place") if hasattr(item, "callspec") else None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    def applies(item):
        if only := item.get_closest_marker("places"):
            return _place_of(item) in only.args
        if "spark_place" in item.fixturenames:
            return _place_of(item) in DATA_PLACES
        return not ("live_place" in item.fixturenames and _place_of(item) == "connect-none")

    collected, items[:] = list(items), filter(applies, items)
    left_out = assign_tiers(collected, items)
    if left_out and not any("[" in argument for argument in config.args):  # Unless single cases were asked for.
        raise pytest.UsageError(f"CI would run no case of these tests: {', '.join(left_out)}")
    for item in items:
        # Tests that share a kernel or a server go to the same xdist worker.
        shares_server = "connect_server" in item.fixturenames or str(_place_of(item)).startswith("connect-")
        # Those across hosts share nothing, are the longest and come last, so they must not queue on one worker.
        own = item.path.stem
        if item.get_closest_marker("namespaces"):
            own = next((name for name in ("standalone", "small_disks") if name in item.fixturenames), item.name)
        if "lab" in item.fixturenames:
            own = "lab"
        if part := item.get_closest_marker("part"):
            own = part.args[0]
        if "package_set" in item.fixturenames:
            own = item.callspec.params["package_set"]
        item.add_marker(pytest.mark.xdist_group("connect" if shares_server else _place_of(item) or own))


def pytest_terminal_summary(terminalreporter):
    """Print the figures of a campaign."""
    reports = [report for outcome in ("passed", "failed") for report in terminalreporter.stats.get(outcome, ())]
    struck = [value for report in reports for name, value in report.user_properties if name == "fault"]
    for name in sorted({place for place, *_ in struck}):
        endings = collections.Counter(ending for place, ending, _ in struck if place == name)
        counts = {each: sum(place == name and each in problems for place, _, problems in struck) for each in COUNTS}
        terminalreporter.write_line(f"{endings.total()} {name} jobs ended as {dict(endings)}, with {counts}")
    for kind, outcome in OUTCOMES.items():
        if runs := [value for report in reports for name, value in report.user_properties if name == kind]:
            counts = sum(map(collections.Counter, runs), collections.Counter())
            terminalreporter.write_line(f"{len(runs)} {outcome}: {dict(counts)}")
    for line in summary([value for report in reports for name, value in report.user_properties if name == "notebook"]):
        terminalreporter.write_line(line)


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    with contextlib.closing(Stage(tmp_path_factory.mktemp)) as stage:
        yield stage


@pytest.fixture
def local(_local):
    yield from _local.lend()


@pytest.fixture
def kernel(local):
    return local.kernel


@pytest.fixture
def fresh_kernel(tmp_path):
    """For tests that kill or reconfigure it. The extension is not loaded yet."""
    with Kernel(tmp_path, load=False) as kernel:
        yield kernel


@pytest.fixture(scope="session")
def s3():
    with S3Server() as server:
        yield server


@pytest.fixture
def s3_proxy(s3, monkeypatch):
    """A proxy in front of the S3 server, to which this process's environment leads."""
    with Proxy(s3) as proxy:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            monkeypatch.delenv(name)
        for name, value in proxy.env.items():
            monkeypatch.setenv(name, value)
        yield proxy


@pytest.fixture
def run(tmp_path):
    """Calls a function as one rank's task would, in a new process's random state, and leaves no thread behind."""
    import numpy as np
    import torch

    from spark_torch_magic.runtime.rank.uplink import current
    from spark_torch_magic.settings import Settings

    def run(function, *arguments, folder="run", seed=0, **settings):
        policy = Settings(checkpoint_dir=str(tmp_path / folder), **settings).checkpoint_policy if folder else None
        current.task = current.RunningTask(checkpoints=policy)
        for seeder in (random.seed, np.random.seed, torch.manual_seed):
            seeder(seed)
        try:
            return function(*arguments)
        finally:
            task, current.task = current.task, current.RunningTask()
            task.end_loops()

    yield run
    wait_until(lambda: not {"checkpoint", "save requests"} & {each.name for each in threading.enumerate()}, 10)
