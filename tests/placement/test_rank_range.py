"""`-n MIN:MAX`: each attempt takes as many ranks as there is room for."""

import contextlib
import json
import os
import signal

import psutil
import pytest
from helpers.support import assert_gone, executor_of, marked_processes, wait_until

from spark_torch_magic import LaunchError, TorchDistributor
from spark_torch_magic.job.storage import folder_reader
from spark_torch_magic.magic import options
from spark_torch_magic.placement.planning import Cluster, plan_local, plan_spark
from spark_torch_magic.runtime.system import devices
from spark_torch_magic.settings import Settings

FOUR = ("0", "1", "2", "3")
EXECUTORS = "spark.sparkContext._jsc.sc().getExecutorMemoryStatus().size() - 1"


@pytest.mark.parametrize(
    ("text", "remedy"),
    [("4:2", "first: 2:4"), ("0:3", "write 1:3"), *((text, "such as 2:4") for text in (":4", "2:", "2:3:4", "a:b"))],
)
def test_a_bad_range_is_refused_with_the_remedy(text, remedy):
    with pytest.raises(LaunchError, match=remedy):
        options.parse(f"-n {text}", {}, cell=True)
    with pytest.raises(ValueError, match=remedy):
        TorchDistributor(text, use_gpu=False)


@pytest.mark.parametrize(
    ("wanted", "gpus", "cores", "ranks"),
    [("1:8", FOUR, 2, 4), ("1:3", FOUR, 2, 3), ("6:8", FOUR, 64, 6), ("1:8", (), 3, 3), ("4:8", (), 2, 4)],
)
def test_this_machines_room_is_its_gpus_or_else_its_cores(wanted, gpus, cores, ranks):
    assert plan_local(Settings(wanted), gpus, cores).world_size == ranks


def test_sizes_are_whole_tasks():
    cluster = Cluster(False, task_gpu_amount="2")
    largest = plan_spark(Settings("3:9", on_spark=True), cluster)
    assert [largest.within(slots).gpus_per_node for slots in (0, 3, 9)] == [(2, 2), (2, 2, 2), (2, 2, 2, 2)]
    with pytest.raises(LaunchError, match="must be a multiple"):
        plan_spark(Settings("5:7", on_spark=True), Cluster(False, task_gpu_amount="4"))
    shared = Cluster(False, task_gpu_amount="0.25", gpus_per_executor=1, executors=3)
    assert plan_spark(Settings("1:9", on_spark=True), shared).within(12).world_size == 3


def test_a_range_as_a_default_in_a_dry_run_and_in_a_saved_script(kernel):
    with contextlib.ExitStack() as stack:
        stack.callback(kernel.run, "%config TorchDistribute.num_processes = None")
        kernel.run("magics = get_ipython().magics_manager.registry['TorchDistribute']")
        assert "first: 2:4" in kernel.fail("magics.num_processes = '4:2'", "TraitError").message
        kernel.run("%config TorchDistribute.num_processes = '1:64'")
        text = kernel.run("%%torch_distribute --dry-run --save-script ranged\npass").text
    cores = min(64, devices.usable_cores())
    assert f"Plan: {cores} rank" in text
    assert "within 1:64" in text
    assert f"--nproc-per-node {cores} " in (kernel.folder / "ranged" / "train.py").read_text()


@pytest.mark.places("spark-cluster", "connect-direct", "connect-spark", "spark-elastic")
@pytest.mark.long
def test_a_job_takes_the_slots_that_there_are(place):
    kernel = place.kernel
    kernel.run("df = spark.range(11)")
    kernel.run("""
        %%torch_distribute -n 1:5 --data df --gather rows --job job --profile
        dist.barrier(); rows = df.to_arrow()["id"].to_pylist()
    """)
    assert kernel.value("len(rows), sorted(sum(rows, []))") == (2, list(range(11)))
    assert "This job has 2 ranks, which is what there is room for within -n 1:5." in kernel.value("job.notices")
    assert "rank 2" not in kernel.value("job.logs()")


@pytest.mark.spark
@pytest.mark.repeat("connect-direct")
@pytest.mark.long
def test_kept_ranks_are_sized_once_and_other_jobs_take_what_is_left(spark_place):
    kernel = spark_place.kernel
    try:
        kernel.run("%%torch_distribute -n 1:2 --on both --background\nmine = rank")
        kernel.run("%%torch_distribute -n 2:9 --on both --gather mine\ndist.barrier()")
        assert kernel.value("mine") == [0, 1]
        assert "-n 3:4" in kernel.fail("%%torch_distribute -n 3:4 --on both\npass", "LaunchError").message
        kernel.run("%torch_ranks stop both")
        kernel.run("%%torch_distribute -n 1 --on one\npass")
        kernel.run("%%torch_distribute -n 1:2 --gather size\nsize = world_size")
        assert kernel.value("size") == [1]
    finally:
        kernel.run("%torch_ranks stop --all")


def executors(place):
    found = {}
    for process in marked_processes(place.executor_marker or place.kernel.marker):
        with contextlib.suppress(psutil.Error):
            if "org.apache.spark.executor.CoarseGrainedExecutorBackend" in process.cmdline():
                found[process] = process.parent()
    return {process for process, parent in found.items() if parent not in found}  # Not a JVM's fork, before its exec.


@contextlib.contextmanager
def without(place, executor):
    """Kill an executor, and hold back its replacement until the block ends."""
    before = executors(place)
    executor.kill()
    (replacement,) = wait_until(lambda: executors(place) - before)
    replacement.suspend()
    try:
        yield
    finally:
        replacement.resume()
        wait_until(lambda: place.kernel.value(EXECUTORS) == 2, 120)


@pytest.mark.spark
@pytest.mark.long
@pytest.mark.places("spark-cluster")
def test_a_job_goes_on_without_a_lost_executor_and_grows_back(place):
    kernel = place.kernel
    line = "-n 1:2 --restarts 3 --data df --gather rows,done --log-dir sizes --checkpoint-dir turns"
    kernel.run("df = spark.range(10)")
    kernel.run(
        f"        %%torch_distribute {line}"
        + """ --background --job job
        attempt, rows = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), len(df)
        print(f"attempt {attempt}: {rows} rows"); report(size=world_size)
        for turn in resumable(range(3), done=(done := []), every=1):
            done.append(world_size)
            if turn == attempt + 1:
                while load_checkpoint() != {"done": done[:-1]}: time.sleep(0.01)
                dist.barrier(); check_in(f"{attempt}-{rank}")
                time.sleep(600)
    """
    )
    first = place.pids("0-0", "0-1")
    wait_until(lambda: kernel.value("len(job.metrics)") == 2)
    with without(place, executor_of(first[1])):
        (alone,) = place.pids("1-0")
        assert "1 ranks" in kernel.value("repr(job)")
        assert "attempt 0: 5 rows" in kernel.value("job.logs(1)")
        (folder,) = kernel.folder.glob(f".home/jobs/*/{kernel.value('job.id')}")
        wait_until(lambda: folder_reader.read(folder).metrics.point_count == 3)
        stored = folder_reader.read(folder)
        assert ([rank.phase for rank in stored.all_ranks], len(stored.ranks)) == (["running", "stopped"], 1)
        assert stored.metrics.curves(1)[0].latest == [1]
    os.kill(alone, signal.SIGKILL)
    kernel.run("job.result()")
    assert kernel.value("rows, done") == ([5, 5], [[2, 1, 2]] * 2)
    sizes = [notice.partition(",")[0] for notice in kernel.value("job.notices") if "room" in notice]
    assert sizes[-2:] == ["Restart 1 has 1 rank", "Restart 2 has 2 ranks"]
    run = kernel.folder / "sizes" / "run-0001"
    assert "attempt 1: 10 rows" in (run / "rank-0.log").read_text()
    lines = [line for line in (run / "rank-1.log").read_text().splitlines() if "rows" in line or "no part" in line]
    assert lines == ["attempt 0: 5 rows", "This rank has no part in this attempt.", "attempt 2: 5 rows"]
    assert json.loads((run / "status.json").read_text())["ranks"] == ["finished"] * 2
    assert_gone([*first, alone], place.slack)


@pytest.mark.spark
@pytest.mark.long
@pytest.mark.places("spark-cluster")
def test_a_dead_executor_that_is_still_listed_costs_no_restart_and_too_few_are_waited_for(place):
    kernel = place.kernel
    kernel.run("%%torch_distribute -n 2\npass")
    silent = next(iter(executors(place)))
    silent.suspend()
    try:
        kernel.run("%%torch_distribute -n 1:2 --gather size --background --job job\nsize = world_size")
        wait_until(lambda: kernel.value("job._record.route"))  # The other executor's task has come.
    except BaseException:
        silent.resume()
        raise
    with without(place, silent):
        kernel.run("job.result()")
        assert kernel.value("size") == [1]
        cell = "TorchDistributor('2:4', local_mode=False, use_gpu=False, startup_timeout=1).run(print)"
        assert "room for 1 of the 2 tasks that -n 2:4 needs" in kernel.fail(cell, "LaunchError").message


@pytest.mark.spark
@pytest.mark.repeat("connect-direct")
@pytest.mark.long
def test_room_for_fewer_than_the_least_is_an_error(spark_place):
    cell = "TorchDistributor('3:4', local_mode=False, use_gpu=False, startup_timeout=5).run(check_in, 'ran')"
    message = spark_place.kernel.fail(cell, "LaunchError").message
    assert ("needs 3 task slots" if spark_place.name == "spark-cluster" else "of the 3 tasks that -n 3:4") in message
    assert not list(spark_place.meeting_point.glob("*.pids"))
