"""`--checkpoint-dir` and `--log-dir` at a URL, against an S3 server on loopback."""

import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers.fake_jobs import FakeJob
from helpers.kernels import Kernel
from helpers.places import Place
from helpers.s3 import SECRET
from helpers.sparks import connect_kernel
from helpers.support import assert_gone, wait_until

from spark_torch_magic.errors import LaunchError
from spark_torch_magic.job.record.job_record import Status
from spark_torch_magic.job.runner.checkpoints import make_folder
from spark_torch_magic.job.storage import log_dir
from spark_torch_magic.runtime.system import storage, url_drivers, url_storage
from spark_torch_magic.settings import Settings

FIRST, SECOND = (f"checkpoint-00000{number}.stm-v1.pt" for number in (1, 2))
TWO_SAVES = """
    %%torch_distribute -n 1 --background --job job --checkpoint-dir {url} {options}
    save_checkpoint("first")
    check_in("saved")
    while not os.path.exists(f"{{HERE}}/go.pids"):
        time.sleep(0.01)
    save_checkpoint("second")
    assert load_checkpoint() == "second"
"""


@pytest.fixture
def url(s3):
    return f"{s3.new_bucket()}/run"


def status(s3, url):
    return json.loads(s3.files.cat_file(f"{url}/run-0001/status.json"))


def begin_outage_between_saves(place, proxy, url, begin, options=""):
    place.kernel.run(TWO_SAVES.format(url=url, options=options))
    place.pids("saved")
    begin()
    (place.meeting_point / "go.pids").touch()
    wait_until(lambda: proxy.failed)


@pytest.mark.places("local", "spark-cluster")
@pytest.mark.repeat("spark-cluster")
@pytest.mark.long
def test_an_outage_costs_a_notice_and_a_later_job_resumes(place, s3, s3_proxy, url):
    kernel = place.kernel
    with s3.given_to(kernel, s3_proxy.env):  # Executors need no credentials for these.
        begin_outage_between_saves(place, s3_proxy, url.replace("s3:", "S3A:") + "/", s3_proxy.close)
        wait_until(lambda: kernel.value("any('Trying again' in each for each in job.notices)"))
        assert s3.names(url) == [FIRST]
        s3_proxy.open()
        kernel.run("job.result()")
        assert kernel.value("sum('unavailable' in each for each in job.notices)") == 1
        kernel.run(f"%%torch_distribute -n 1 --checkpoint-dir {url} --out loaded\nloaded = load_checkpoint()")
    assert (kernel.value("loaded"), s3.names(url)) == ("second", [FIRST, SECOND])


@pytest.mark.parametrize("outage", ["close", "hang"])
@pytest.mark.repeat("hang")
@pytest.mark.long
def test_cancel_does_not_wait_for_the_end_of_an_outage(local, s3, s3_proxy, url, outage):
    with s3.given_to(local.kernel, s3_proxy.env):
        begin_outage_between_saves(local, s3_proxy, url, getattr(s3_proxy, outage), "--grace 0")
        began = time.monotonic()
        local.kernel.run("job.cancel()")
        wait_until(lambda: local.kernel.value("str(job.status)") == "cancelled")
        assert time.monotonic() - began < 14
    assert s3.names(url) == [FIRST]


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("end", ["sigkill", "shutdown", pytest.param("on Spark", marks=pytest.mark.connect)])
@pytest.mark.repeat("shutdown", "on Spark")
def test_the_last_checkpoint_reaches_the_store_when_the_kernel_is_going(tmp_path, s3, url, end, request):
    # The warm process has started with a profile that is no more, and a name needs a look-up, which an exit forbids.
    endpoint = {"AWS_ENDPOINT_URL": f"http://localhost:{s3.port}"}
    server = request.getfixturevalue("connect_server") if end == "on Spark" else None
    forwarding = " ".join(f"--env {name}" for name in s3.env) + " --link direct" if server else ""
    with connect_kernel(tmp_path, server.url) if server else Kernel(tmp_path) as kernel:
        (place := Place(end, kernel, executor_marker=server and server.marker)).reset()
        kernel.run(f"os.environ.update({s3.env!r}, AWS_PROFILE='removed')")
        kernel.run("%%torch_distribute -n 1\npass")
        kernel.run(f"os.environ.update({endpoint!r}); del os.environ['AWS_PROFILE']")
        kernel.run(f"""
            %%torch_distribute -n 1 --background --checkpoint-dir {url}/saved --log-dir {url} --grace 60 {forwarding}
            signal.signal(signal.SIGTERM, lambda *_: (save_checkpoint("last words"), os._exit(0)))
            check_in("rank")
            time.sleep(600)
        """)
        pids = place.pids("rank")
        kernel.client.shutdown() if end == "shutdown" else os.kill(kernel.pid, signal.SIGKILL)
        assert_gone(pids, 30)
        place.assert_idle()
    assert s3.names(f"{url}/saved")[0] == FIRST
    assert (status(s3, url)["status"] == "cancelled") == (end == "shutdown")


def test_a_store_that_cannot_be_written_refuses_the_job_and_the_doctor_says_why(kernel, s3, s3_proxy, url):
    s3_proxy.answer(403, "AccessDenied", f"Not with {SECRET}.")
    with s3.given_to(kernel, s3_proxy.env):
        for flag in ("--checkpoint-dir", "--log-dir"):
            reply = kernel.fail(f"%%torch_distribute {flag} {url}\npass", "LaunchError")
            assert "Set AWS_ACCESS_KEY_ID" in reply.message
            assert SECRET not in reply.traceback + reply.stderr
        report = kernel.run(f"%torch_doctor -n 1 --checkpoint-dir {url}").text
    assert "FAIL storage" in report
    assert "Remedy: Set AWS_ACCESS_KEY_ID" in report
    assert "ok   all_reduce" in report


def test_a_log_dir_is_complete_when_its_job_has_ended(kernel, s3, url):
    with s3.given_to(kernel) as forwarding:
        cell = f"%%torch_distribute -n 2 --log-dir {url} {forwarding}\nif rank: print('café'); report(7, loss=0.5); 1/0"
        kernel.fail(cell, "RankError")
    files = {name: s3.files.cat_file(f"{url}/{name}").decode() for name in s3.names(url)}
    assert list(files) == [f"run-0001/{name}" for name in ("metrics.jsonl", "rank-0.log", "rank-1.log", "status.json")]
    assert status(s3, url).items() >= {"format": 1, "run": 1, "status": "failed"}.items()
    assert json.loads(files["run-0001/metrics.jsonl"]).items() >= {"run": 1, "rank": 1, "step": 7, "loss": 0.5}.items()
    assert files["run-0001/rank-1.log"].startswith("café\n")
    assert files["run-0001/rank-1.log"].endswith(f"\n{status(s3, url)['error']}\n")
    assert SECRET not in str(files)
    assert not any(SECRET.encode() in file.read_bytes() for file in kernel.folder.glob(".home/jobs/*/*/*"))


@pytest.mark.long
def test_runs_that_begin_at_once_get_folders_of_their_own(s3, s3_proxy, url):
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: log_dir.LogDir(url, FakeJob().record), range(2)))
    assert [name.partition("/")[2] for name in s3.names(url)] == ["status.json"] * 2


def test_a_silent_store_refuses_the_job_soon(s3_proxy, url, monkeypatch):
    monkeypatch.setattr(storage, "_LAUNCH_PATIENCE", 0)
    monkeypatch.setattr(url_storage, "_HURRIED_PATIENCE", 0.1)
    s3_proxy.hang()
    began, policy = time.monotonic(), Settings(checkpoint_dir=url).checkpoint_policy
    for launch in (lambda: make_folder(policy), lambda: log_dir.LogDir(url, FakeJob().record)):
        with pytest.raises(LaunchError, match=r"in time\)\. Check the endpoint"):
            launch()
    assert time.monotonic() - began < 20


@pytest.mark.long
def test_a_long_log_is_not_sent_again_for_each_new_line(s3, s3_proxy, url, monkeypatch):
    monkeypatch.setattr(log_dir, "_UPLOAD_INTERVAL", 0)
    files = log_dir.LogDir(url, (job := FakeJob()).record)
    job.say(0, bytes(4 << 20))
    for _ in range(5):
        job.say(0, "more")
        job.say(1, "short")
        files._update()
    assert 4 << 20 < s3_proxy.uploaded < 5 << 20
    job.end()
    files.write()
    assert s3.files.size(f"{url}/run-0001/rank-0.log") == (4 << 20) + 20


@pytest.mark.long
def test_an_outage_stalls_neither_the_job_nor_local_files_and_is_caught_up(s3, s3_proxy, url, tmp_path, monkeypatch):
    monkeypatch.setattr(log_dir, "_UPLOAD_INTERVAL", 0)
    monkeypatch.setattr(log_dir, "_LATE_WRITE_SECONDS", 0)
    monkeypatch.setattr(url_storage, "_HURRIED_PATIENCE", 0.5)
    monkeypatch.setattr(url_drivers, "_ATTEMPTS", 1)
    job, other = FakeJob(ranks=1), FakeJob(ranks=1)
    remote, nearby = log_dir.LogDir(url, job.record), log_dir.LogDir(str(tmp_path), other.record)
    s3_proxy.hang()
    job.say(0, "during the outage")
    remote.follow("soon")
    wait_until(lambda: s3_proxy.failed)
    other.say(0, "nearby")
    nearby.follow(None)
    wait_until((tmp_path / "run-0001" / "rank-0.log").read_text, 10)
    job.end(Status.SUCCEEDED)
    remote.write()
    s3_proxy.close()
    remote.follow(None)
    failed = s3_proxy.failed
    wait_until(lambda: s3_proxy.failed > failed + 1)
    s3_proxy.open()
    wait_until(lambda: status(s3, url)["status"] == "succeeded")
    assert s3.files.cat_file(f"{url}/run-0001/rank-0.log") == b"during the outage"
    assert len(job.record.notices) == 1
    assert "catch up" in job.record.notices[0]
