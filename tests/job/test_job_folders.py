"""Each job's folder under SPARK_TORCH_MAGIC_HOME: who can read it, what bounds it, and homes that do not work."""

import json
import math
import os
import signal
import stat
import subprocess
import sys

import pytest
from helpers.hosts import with_small_disks
from helpers.kernels import Kernel
from helpers.support import wait_until

from spark_torch_magic import DistributeError, RankError
from spark_torch_magic.job.storage import folder_reader

WITHOUT_IPYTHON = """
import os, sys, time
sys.modules.update(dict.fromkeys(["IPython", "ipywidgets", "traitlets", "spark_torch_magic.view"]))
from spark_torch_magic import report
from spark_torch_magic.cell import prepare
from spark_torch_magic.cell.notebook import Notebook
from spark_torch_magic.job import registry
from spark_torch_magic.placement.choice import place
from spark_torch_magic.settings import Settings

def train():
    rank = int(os.environ["RANK"])
    print(f"{rank} é\\n" * 30_000, end="")
    report(step=1, loss=rank / 2, gain=float("inf"))
    while not os.path.exists("go"): time.sleep(0.01)
    if rank: raise KeyError("lost")

settings = Settings(2, use_gpu=False, name="far away", cold=True)
placement = place(settings)
submission = prepare.from_function(train, (), {}, Notebook(None), placement.plan, settings, every_rank=True)
registry.start(submission, placement, settings).wait()
"""
FLOOD = "%%torch_distribute -n 1 {}\nprint('x' * {})"


def folders(home):
    return sorted(path.parent for path in home.glob("jobs/*/*/status.json"))


def test_a_runner_needs_no_ipython_and_another_process_reads_its_job(tmp_path):
    env = {**os.environ, "SPARK_TORCH_MAGIC_HOME": str(home := tmp_path / "home")}
    with subprocess.Popen([sys.executable, "-c", WITHOUT_IPYTHON], cwd=tmp_path, env=env) as process:
        try:
            wait_until(lambda: folders(home) or process.poll() is not None, 60)
            (folder,) = folders(home)
            wait_until(lambda: folder_reader.read(folder).metrics.point_count == 2, 120)
            wait_until(lambda: folder_reader.read(folder).status == "running")
        finally:
            (tmp_path / "go").touch()
    record = folder_reader.read(folder)
    assert (process.returncode, record.title, record.status, record.failed_rank) == (0, "far away", "failed", 1)
    assert (type(record.error), "KeyError: 'lost'" in str(record.error)) == (RankError, True)
    assert [rank.log.text().count(f"{rank.rank} é\n") for rank in record.ranks] == [30_000] * 2
    points = sorted((each["rank"], each["step"], each["loss"], each["gain"]) for each in record.metrics.records())
    assert points == [(0, 1, 0, math.inf), (1, 1, 0.5, math.inf)]
    assert {stat.S_IMODE(each.stat().st_mode) for each in (folder, folder.parent)} == {0o700}

    status = json.loads((folder / "status.json").read_text())
    assert status["format"] == 1
    added = ("rank_details", "stage", "stopping", "start_time", "error_details", "address", "is_detached", "stall")
    (folder / "status.json").write_text(json.dumps({name: status[name] for name in status.keys() - added}))
    assert str(folder_reader.read(folder).error) == str(record.error)  # The first folders of this format lack those.
    (folder / "status.json").write_text(json.dumps(status | {"format": 2}))
    with pytest.raises(DistributeError, match="newer"):
        folder_reader.read(folder)


@pytest.mark.long
def test_the_next_kernel_cleans_up_after_a_dead_one_and_leaves_a_living_one_alone(tmp_path, kernel):
    home, left, own = tmp_path / ".home", tmp_path / "spark_torch_magic-0123", tmp_path / "mine"
    note = "from spark_torch_magic.job.storage import home; home.current().note_temporary({!r})"
    with Kernel(tmp_path) as other:
        other.run(FLOOD.format("", 300_000))
        for folder in (left, own):
            folder.mkdir()
            other.run(note.format(str(folder)))
        other.run("%%torch_distribute -n 1 --background\nimport time; time.sleep(600)")
        wait_until(lambda: [folder_reader.read(each).status for each in folders(home)] == ["succeeded", "running"], 60)
        ended, running = folders(home)

        def run_a_job_in(name, most_bytes):
            """With a spelling of the home that this kernel has not opened yet, and within one round of its poller."""
            (link := tmp_path / name).symlink_to(home)
            kernel.run(f"""
                from unittest import mock
                import threading
                from spark_torch_magic.job.storage.home import poller
                has_ended = threading.Event()
                poller.add(lambda: has_ended.wait(60) and None, now=True)
                with mock.patch.dict(os.environ, SPARK_TORCH_MAGIC_HOME={str(link)!r}):
                    TorchDistributor(1, use_gpu=False, max_history_bytes={most_bytes}).run(int)
                has_ended.set()
                poller.flush(60)
            """)

        (users := home / "jobs" / "my-etl").mkdir()
        (users / "lock").touch()
        run_a_job_in("first", 0)
        assert users.exists()
        assert [each.exists() for each in (ended, running, left)] == [True] * 3
        os.kill(other.pid, signal.SIGKILL)
        wait_until(lambda: not other.manager.is_alive())
    assert "was lost" in folder_reader.read(running).failure
    (running / ".status.json").touch()
    run_a_job_in("second", 200_000)
    assert [each.exists() for each in (ended, running, running / ".status.json", left, own)] == [
        False,
        True,
        False,
        False,
        True,
    ]


def test_folders_stay_within_their_bound_but_a_held_job_keeps_its_logs(kernel, tmp_path):
    def size():
        return sum(file.stat().st_size for file in tmp_path.rglob("*") if file.is_file())

    def settle():
        kernel.run("sys.modules['spark_torch_magic.job.storage.home'].poller.flush(60)")

    # A home of its own, since `Out` and the last error may still hold jobs of earlier tests.
    kernel.run(f"%env SPARK_TORCH_MAGIC_HOME={tmp_path}\n%config TorchDistribute.max_history_bytes = 700_000")
    try:
        for flags in ("--job held", "", "", ""):
            kernel.run(FLOOD.format(flags, 300_000))
        settle()
        assert 900_000 < size() < 1_000_000
        assert kernel.value("held.logs(0) == 'x' * 300_000 + '\\n'")
        kernel.run("del held; import gc; gc.collect()")
        kernel.run("%%torch_distribute -n 1\npass")
        settle()
        assert 600_000 < size() < 700_000
    finally:
        kernel.run(f"%env SPARK_TORCH_MAGIC_HOME={kernel.folder / '.home'}")
        kernel.run("%config TorchDistribute.max_history_bytes = 1 << 30")


def test_a_job_that_has_left_memory_is_read_from_its_folder(kernel):
    kernel.run("from spark_torch_magic.job.storage import history, home; from unittest import mock")
    kernel.fail("%%torch_distribute -n 1 --name old\nprint('kept'); report(loss=2); 1 / 0", "RankError")
    kernel.fail("1 / 0", "ZeroDivisionError")
    kernel.run("with mock.patch.object(history, '_MOST_MEMORY_BYTES', 0): TorchDistributor(1, use_gpu=False).run(int)")
    kernel.run("__import__('gc').collect(); home.poller.flush(60); number = history.ids()[-2]")
    assert kernel.value("number in [each.id for each in history.records_in_memory()]") is False
    kernel.run("job = %torch_job {number}")
    assert kernel.value("job.logs(0)[:5], job.metrics[0]['loss'], '1 / 0' in job.script") == ("kept\n", 2, True)
    assert "ZeroDivisionError" in kernel.fail("job.result()", "RankError").message
    assert "old" in kernel.run("job").displays[0]["text/html"]


def notices_of_two_floods(kernel, seconds=1):
    cell = (
        f"%%torch_distribute -n 1 --job job --out x\nimport time; print('x' * 3_000_000); time.sleep({seconds}); x = 1"
    )
    found = []
    for _ in range(2):
        kernel.run(cell)
        assert kernel.value("x, len(job.logs(0))") == (1, 3_000_001)
        found += kernel.value("job.notices")
    kernel.assert_no_job_is_left()
    return found


@pytest.mark.long
@pytest.mark.namespaces
@pytest.mark.parametrize(("state", "why"), [("read-only", "Read-only file system"), ("full", "too little space")])
@pytest.mark.repeat("read-only")
def test_an_unusable_home_costs_one_notice(tmp_path, state, why):
    (home := tmp_path / ".home").mkdir()
    with Kernel(tmp_path, prefix=with_small_disks(home, megabytes=1)) as kernel:
        if state == "read-only":
            kernel.run("import subprocess; subprocess.run(['mount', '-o', 'remount,ro', '.home'], check=True)")
        (notice,) = notices_of_two_floods(kernel)
    assert why in notice
    assert "SPARK_TORCH_MAGIC_HOME" in notice


@pytest.mark.long
@pytest.mark.namespaces
def test_a_running_jobs_own_folder_makes_room_for_its_checkpoint(tmp_path):
    (home := tmp_path / ".home").mkdir()
    with Kernel(tmp_path, prefix=with_small_disks(home, megabytes=16)) as kernel:
        # As under a quota, which the disk's free space does not show.
        kernel.run("from spark_torch_magic.runtime.system import disk; disk.shortfall = lambda _: -1 << 40")
        kernel.run("""
            %%torch_distribute -n 1 --checkpoint-dir .home/saved --job job
            import shutil, time, spark_torch_magic
            print("x" * (10 << 20))
            while shutil.disk_usage(".home").used < 10 << 20: time.sleep(0.01)
            spark_torch_magic.save_checkpoint(bytes(10 << 20))
        """)
        assert kernel.value("len(job.logs(0)), job.notices") == ((10 << 20) + 1, [])
        kernel.assert_no_job_is_left()


@pytest.mark.long
def test_a_home_that_hangs_costs_one_notice(tmp_path):
    (dead := tmp_path / ".home" / "jobs" / "20200101-000000-0123abcd").mkdir(parents=True)
    os.mkfifo(dead / "lock")  # Opening it blocks for good, as on a lost network disk.
    with Kernel(tmp_path) as kernel:
        (notice,) = notices_of_two_floods(kernel, 2)
    assert "is slow" in notice
