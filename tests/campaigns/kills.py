"""`make campaign`: 200 runs that are killed 1 to 5 times each. To replay one, pass `-k "local and seed17-"`."""

import contextlib

import pytest
from helpers.kernels import Kernel
from helpers.killed_runs import play
from helpers.places import SPARK_SLACK, Place
from helpers.sparks import ConnectServer, classic_kernel, connect_kernel

# Each part has a kernel of its own, so that two run at once.
PARTS = [("classic", range(160, 180)), ("connect", range(180, 200))]
PARTS += [("local", range(first, first + 40)) for first in range(0, 160, 40)]


@pytest.fixture(scope="module")
def open_part(tmp_path_factory, s3):
    """Gives a part's place, and closes the one before."""
    opened = {}

    def open_part(name):
        if name not in opened:
            opened.clear()
            stack.close()
            (folder := tmp_path_factory.mktemp(name) / "notebooks").mkdir()
            env = {**s3.env, "OMP_NUM_THREADS": "1"}
            if name == "local":
                opened[name] = Place(name, stack.enter_context(Kernel(folder, env)))
            elif name == "classic":
                kernel = stack.enter_context(classic_kernel(folder, "local-cluster[2,1,1024]", env=env))
                opened[name] = Place(name, kernel, slack=SPARK_SLACK)
            else:  # Its executors have no keys, so the parts go to S3 through the notebook.
                server = stack.enter_context(ConnectServer(folder))
                kernel = stack.enter_context(connect_kernel(folder, server.url))
                kernel.run(f"import os; os.environ.update({s3.env})")
                forwarded = {key: value for key, value in s3.env.items() if "ACCESS_KEY" not in key}
                kernel.run(f"%config TorchDistribute.env = {forwarded}")
                opened[name] = Place(name, kernel, slack=SPARK_SLACK, executor_marker=server.marker)
        return opened[name]

    with contextlib.ExitStack() as stack:
        yield open_part


@pytest.mark.parametrize(
    ("place_name", "seed"),
    [
        pytest.param(place, seed, id=f"{place}-seed{seed}-", marks=pytest.mark.part(f"kills-{place}{seeds.start}"))
        for place, seeds in PARTS
        for seed in seeds
    ],
)
def test_a_killed_run_ends_with_the_undisturbed_runs_weights(open_part, s3, place_name, seed, record_property):
    place = open_part(place_name)
    try:
        record_property("killed run", dict(play(place, seed, s3)))
    finally:
        place.kernel.run("%torch_cancel --all")
