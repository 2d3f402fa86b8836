"""Metrics, silence, checkpoints and restarts, beyond what the contract covers."""

import errno
import os
import shutil
from unittest import mock

import pytest
from helpers.kernels import Kernel
from helpers.support import require, wait_until

from spark_torch_magic import report
from spark_torch_magic.job.checkpoints import CheckpointFolder
from spark_torch_magic.job.diagnosis import name_ranks
from spark_torch_magic.runtime.agent.usage import parse_gpu_memory


def test_report_is_quiet_outside_a_job_and_strict_inside(kernel):
    assert report(step=1, loss=0.5) is None
    message = kernel.fail("%%torch_distribute\nreport(loss=torch.ones(2))", "RankError").message
    assert "`loss` is a Tensor of shape (2,)" in message
    assert "is a str" in kernel.fail("%%torch_distribute\nreport(loss='1')", "RankError").message


def test_silent_ranks_are_described_and_left_alive(local):
    kernel = local.kernel
    kernel.run("%config TorchDistribute.silence_timeout = 1")
    try:
        reply = kernel.start("""
            %%torch_distribute -n 3 --job job
            while rank == 1 and not os.path.exists("go.pids"): time.sleep(0.01)
            dist.all_reduce(torch.ones(1))
        """)
        kernel.until_printed(reply, "ranks 0 and 2 wait in all_reduce at")
        (kernel.folder / "go.pids").touch()
        assert not kernel.finish(reply).error
    finally:
        kernel.run("%config TorchDistribute.silence_timeout = 60")
    assert f"Cell In[{reply.count}], line 3; rank 1 is at Cell In[{reply.count}], line 2" in reply.text


def test_each_ranks_cpu_and_memory_are_measured(kernel):
    kernel.run("%%torch_distribute --background --job job\nwhile rank == 0: pass\ntime.sleep(600)")
    usage = "[(rank.cpu_percent or 0, rank.memory_bytes or 0) for rank in job._state.ranks]"
    wait_until(lambda: (u := kernel.value(usage)) and u[0][0] > 10 > u[1][0] and u[1][1] > 50e6)
    kernel.run("%torch_cancel")
    assert parse_gpu_memory("7, 100\n7, 24\n8, [N/A]\n") == {7: 124 << 20}


def test_restarts_keep_each_attempts_logs_and_cause(kernel):
    cell = """
        %%torch_distribute --restarts 2 --job job
        attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
        print("this is", attempt)
        dist.barrier()
        if rank: raise ValueError(f"broke in {attempt}")
    """
    assert "broke in 2" in kernel.fail(cell, "RankError").message
    log = kernel.value("job.logs(1)")
    for attempt in range(3):
        assert f"this is {attempt}" in log
        assert f"ValueError: broke in {attempt}" in log


def test_nothing_restarts_after_a_cancel_a_timeout_or_a_launch_error(local):
    kernel = local.kernel
    kernel.run("%%torch_distribute --restarts 2 --background --job cancelled\ncheck_in(f'rank{rank}'); time.sleep(600)")
    local.pids("rank0", "rank1")
    kernel.run("%torch_cancel")
    kernel.fail("%%torch_distribute --restarts 2 --timeout 1 --job late\ntime.sleep(600)", "JobTimeout")
    kernel.fail("%%torch_distribute --restarts 2 --backend nonsense --job refused\npass", "LaunchError")
    assert kernel.value("[job._state.notices for job in (cancelled, late, refused)]") == [[], [], []]


def test_checkpoints_with_no_folder_say_so_at_the_first_call(kernel):
    for call in ("save_checkpoint(1)", "load_checkpoint()"):
        assert "--checkpoint-dir" in kernel.fail(f"%%torch_distribute\n{call}", "RankError").message


def _add(folder, tmp_path, text):
    (source := tmp_path / "incoming").write_text(text)
    folder.add(source)


def test_only_the_newest_checkpoints_are_kept_and_other_files_are_never_touched(tmp_path):
    folder = CheckpointFolder(tmp_path / "kept", keep=2)
    theirs = ["checkpoint-000001.pt", "checkpoint-000000.stm-v1.pt.bak", "notes.partial"]
    for name in theirs:
        (folder.path / name).write_text("theirs")
    (folder.path / ".checkpoint-99999999-ab.stm-v1.partial").write_text("from a killed kernel")
    for text in "abcd":
        _add(folder, tmp_path, text)
    # These names are a released format.
    assert set(os.listdir(folder.path)) == {*theirs, "checkpoint-000003.stm-v1.pt", "checkpoint-000004.stm-v1.pt"}
    assert folder.newest().read_text() == "d"


def test_a_full_disk_leaves_the_last_good_checkpoint(tmp_path):
    folder = CheckpointFolder(tmp_path / "kept", keep=1)
    _add(folder, tmp_path, "good")
    with mock.patch("os.fsync", side_effect=OSError(errno.ENOSPC, "No space")), pytest.raises(OSError, match="space"):
        _add(folder, tmp_path, "torn")
    assert [file.read_text() for file in folder.path.iterdir()] == ["good"]


@pytest.mark.slow
@pytest.mark.namespaces
def test_a_disk_that_really_fills_up_tells_the_rank_and_loses_nothing(tmp_path):
    require(os.geteuid() == 0 and shutil.which("unshare"), "root and unshare")
    (disk := tmp_path / "disk").mkdir()
    small_disk = ("unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=1m small "$0" && exec "$@"', str(disk))
    with Kernel(tmp_path, prefix=small_disk) as kernel:
        kernel.run("from spark_torch_magic import load_checkpoint, save_checkpoint")
        line = "%%torch_distribute --checkpoint-dir disk"
        reply = kernel.fail(f"{line}\nsave_checkpoint('good')\nsave_checkpoint(bytes(2 << 20))", "RankError")
        assert "No space left" in reply.message
        kernel.run(f"{line} --out saved\nsaved = load_checkpoint()")
        assert kernel.value("saved, __import__('os').listdir('disk')") == ("good", ["checkpoint-000001.stm-v1.pt"])
        kernel.assert_no_job_is_left()


def test_ranks_are_named_briefly():
    assert name_ranks([1]) == "rank 1"
    assert name_ranks([9, 7, *range(6)]) == "ranks 0 to 5, 7 and 9"
