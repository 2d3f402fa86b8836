"""Who waits for whom, which GPUs a job gets, and what waiting costs."""

import re

import psutil
import pytest
from helpers.support import wait_until

from spark_torch_magic.job.scheduler import Lease, Scheduler
from spark_torch_magic.placement.local import LocalPlacement
from spark_torch_magic.runtime.protocol.messages import Phase
from spark_torch_magic.runtime.system import devices
from spark_torch_magic.settings import Settings

GATE = "def gated():\n    while not os.path.exists(f'{HERE}/go.pids'): time.sleep(0.01)"
ON_GPUS = "%%torch_distribute --background --backend none --job {} -n {} --env CUDA_VISIBLE_DEVICES={}\n"


class Client:
    """Submits a local job to a scheduler, and notes what it is told."""

    def __init__(self, scheduler, ranks, gpus="0123", **lease):
        self.behind = self.notices = None
        placement = lease.pop("placement", None) or LocalPlacement(Settings(ranks), list(gpus))
        self.lease = Lease(len(scheduler._leases) + 1, placement, **lease)
        scheduler.submit(self.lease, self)

    @property
    def gpus(self):
        assert self.notices is not None, "it has not launched"
        return self.lease.placement.env["CUDA_VISIBLE_DEVICES"]

    def wait_behind(self, job, phase):
        self.behind = job, phase

    def launch(self, notices):
        self.notices = notices


def test_jobs_take_free_gpus_and_then_share_the_least_used():
    scheduler = Scheduler()
    first, second, third, fourth = (Client(scheduler, ranks) for ranks in (1, 2, 2, 2))
    assert [each.gpus for each in (first, second, third, fourth)] == ["0", "1,2", "0,3", "1,2"]
    assert first.notices == second.notices == []
    assert "shares with job 1." in third.notices[0]
    for each in (second, fourth):
        scheduler.release(each.lease)
    assert (fifth := Client(scheduler, 2)).gpus == "1,2"
    assert fifth.notices == []


def test_a_gpu_is_the_same_by_index_and_by_uuid(monkeypatch):
    monkeypatch.setattr(devices, "machine_gpus", lambda: ("GPU-aa11", "GPU-bb22"))
    scheduler = Scheduler()
    assert [Client(scheduler, 1, gpus).gpus for gpus in (["GPU-aa"], "01")] == ["GPU-aa", "1"]


def test_a_failed_jobs_gpus_are_avoided_or_else_waited_for():
    scheduler = Scheduler()
    failed = Client(scheduler, 2)
    scheduler.update(failed.lease, is_shutting_down=True)
    assert Client(scheduler, 2).gpus == "2,3"
    waiting = Client(scheduler, 2)
    assert (waiting.behind, waiting.notices) == ((1, Phase.WAITING_FOR_ANOTHER_JOB), None)
    scheduler.release(failed.lease)
    assert (waiting.gpus, waiting.notices) == ("0,1", [])


def test_a_queue_closes_up_around_a_job_that_leaves_it():
    scheduler = Scheduler()
    head = Client(scheduler, 1, kept_as="k")
    middle, last = (Client(scheduler, 1, placement=head.lease.placement, kept_as="k") for _ in range(2))
    assert (middle.behind, last.behind) == ((1, Phase.QUEUED), (2, Phase.QUEUED))
    assert (scheduler.withdraw(head.lease), scheduler.withdraw(middle.lease)) == (False, True)
    scheduler.release(middle.lease)
    assert (last.behind, last.notices) == ((1, Phase.QUEUED), None)
    scheduler.release(head.lease)
    assert (middle.notices, last.notices) == (None, [])


@pytest.mark.slow
def test_real_jobs_and_kept_ranks_get_their_own_gpus_within_those_that_were_named(kernel):
    kernel.run(GATE)
    shown = "print(os.environ['CUDA_VISIBLE_DEVICES'], __import__('psutil').Process().parents()[2].pid)"
    kernel.run(ON_GPUS.format("kept --on held", 1, "7,5,3") + shown)
    try:
        for name, ranks, visible in (("a", 1, "7,5,3"), ("b", 1, "7,5,3"), ("c", 1, "5"), ("d", 2, "3,7")):
            kernel.run(ON_GPUS.format(name, ranks, visible) + f"{shown}; gated()")
        kernel.run("open('go.pids', 'w').close(); jobs = kept, a, b, c, d; [job.result() for job in jobs]")
        assert kernel.value("[job.logs(0).split()[0] for job in jobs]") == ["7", "5", "3", "5", "3,7"]
        notices, (a, b) = kernel.value("[' '.join(job.notices) for job in jobs]"), kernel.value("a.id, b.id")
        assert notices[:3] == ["", "", ""]
        assert f"shares with job {a}." in notices[3]
        assert re.search(f"`held` hold memory.*shares with job {b}.", notices[4])
        assert len(set(kernel.value("[job.logs(0).split()[1] for job in (a, b, c)]"))) == 1  # One warm process.
        assert "on GPUs 5," in kernel.run(ON_GPUS.format("e --dry-run", 1, "7,5") + "pass").text
    finally:
        kernel.run("%torch_ranks stop --all")


@pytest.mark.slow
def test_a_job_avoids_the_gpus_of_a_detached_one_or_else_says_so(kernel):
    kernel.run(GATE)
    for name, ranks in (("a --detach", 1), ("b --detach", 1), ("c", 1), ("d", 3)):
        kernel.run(ON_GPUS.format(name, ranks, "7,5,3") + "print(os.environ['CUDA_VISIBLE_DEVICES']); gated()")
    kernel.run("open('go.pids', 'w').close(); jobs = a, b, c, d; [job.result() for job in jobs]")
    assert kernel.value("[job.logs(0).strip() for job in jobs]") == ["7", "5", "3", "7,5,3"]
    assert kernel.value("['shares GPUs with a detached' in str(job.notices) for job in jobs]") == [0, 0, 0, 1]


@pytest.mark.parametrize("display", ["text", "widgets"])
@pytest.mark.slow
def test_waiting_jobs_take_no_threads_or_files_and_run_in_order(kernel, display):
    kernel.run(GATE)
    kernel.run(f"""
        ranks = TorchDistributor(1, use_gpu=False, display={display!r}, log_dir="queued-{display}").keep()
        jobs = [ranks.submit(gated), *(ranks.submit(time.time) for _ in range(10))]
    """)
    try:
        wait_until(lambda: kernel.value("str(jobs[0].status)") == "running")
        ours = "sorted(each.name for each in __import__('threading').enumerate() if 'Thread-' not in each.name)"
        threads, files = kernel.value(ours), (process := psutil.Process(kernel.pid)).num_fds()
        kernel.run("jobs += [ranks.submit(time.time) for _ in range(60)]")
        assert set(kernel.value(ours)) <= set(threads)
        assert process.num_fds() < files + 20
        kernel.run("cancelled = [jobs.pop(number) for number in (50, 3)]; [job.cancel() for job in cancelled]")
        assert kernel.value("[str(job.status) for job in cancelled]") == ["cancelled"] * 2
        (kernel.folder / "go.pids").touch()
        times = kernel.value("[job.result() for job in jobs[1:]]")
        assert times == sorted(times)
    finally:
        kernel.run("ranks.close()")


def test_a_waiting_job_times_out_and_its_view_says_so(kernel):
    kernel.run(GATE)
    kernel.run("%%torch_distribute -n 1 --on queue --background\ngated()")
    try:
        kernel.run("%%torch_distribute --on queue --background --timeout 1h --job patient\npass")
        kernel.run("%%torch_distribute --on queue --background --timeout 0.3 --job hasty\npass")
        assert "it was still queued" in kernel.fail("hasty.result()", "JobTimeout").message
        kernel.until(
            lambda: "its timeout of 0.3 s" in str([each.displays for each in kernel._replies.values()][-9:]), 20
        )
        assert (
            "it was still queued"
            in kernel.fail("%%torch_distribute --on queue --timeout 0.1\npass", "JobTimeout").message
        )
        (kernel.folder / "go.pids").touch()
        assert kernel.value("str(patient.wait())") == "succeeded"
        assert "scheduler" not in kernel.value("[each.name for each in __import__('threading').enumerate()]")
    finally:
        kernel.run("%torch_ranks stop --all")


def test_a_job_that_leaves_the_queue_holds_up_no_cell_while_another_that_waited_runs(kernel):
    kernel.run(GATE)
    kernel.run("ranks = TorchDistributor(1, use_gpu=False).keep()")
    kernel.run("first, second, third = ranks.submit(gated), ranks.submit(time.sleep, 600), ranks.submit(int)")
    try:
        (kernel.folder / "go.pids").touch()
        wait_until(lambda: kernel.value("str(second.status)") == "running")
        kernel.run("time.sleep(0.5); third.cancel()")  # The views' poller has had a round since the launch.
        assert kernel.value("str(second.status), str(third.status)") == ("running", "cancelled")
    finally:
        kernel.run("ranks.close()")


def test_a_job_that_can_get_no_thread_is_refused_and_the_one_before_it_succeeds(kernel):
    kernel.run(GATE)
    kernel.run("""
        import threading; from unittest import mock
        def start(thread, real=threading.Thread.start):
            if thread.name == f"job {second.id}": raise RuntimeError("can't start new thread")
            real(thread)
        with TorchDistributor(1, use_gpu=False).keep() as ranks:
            first, second, third = ranks.submit(gated), ranks.submit(int), ranks.submit(int)
            with mock.patch.object(threading.Thread, "start", start):
                open("go.pids", "w").close()
                third.wait(60)
    """)
    assert kernel.value("[str(each.status) for each in (first, second, third)]") == ["succeeded", "failed", "succeeded"]
    assert "thread" in kernel.fail("second.result()", "LaunchError").message
