"""A checkpoint is saved, or the user hears that it is not."""

import errno
import os
import signal
import zipfile
from unittest import mock

import pytest
from helpers.kernels import Kernel
from helpers.places import Place
from helpers.sparks import connect_kernel
from helpers.support import assert_gone, runtime_processes, wait_until

from spark_torch_magic import LaunchError
from spark_torch_magic.job.runner.checkpoints import make_folder
from spark_torch_magic.settings import Settings

ON_SIGTERM = """
    %%torch_distribute --background --job job --checkpoint-dir last --grace 60
    def save_and_leave(*_):
        time.sleep({delay})
        try:
            save_checkpoint("last words")
        except RuntimeError as error:
            open(f"{{HERE}}/refused", "w").write(str(error))
        os._exit(0)
    signal.signal(signal.SIGTERM, save_and_leave)
    check_in(f"rank{{rank}}")
    time.sleep(600)
"""


def test_checkpoints_with_no_folder_say_so_at_the_first_call(kernel):
    for call in ("save_checkpoint(1)", "load_checkpoint()"):
        assert "--checkpoint-dir" in kernel.fail(f"%%torch_distribute\n{call}", "RankError").message


def folder_of(path, keep):
    return make_folder(Settings(checkpoint_dir=str(path), keep_checkpoints=keep).checkpoint_policy)


def add(folder, tmp_path, text):
    with zipfile.ZipFile(source := tmp_path / "incoming", "w") as archive:
        archive.comment = text.encode()
    try:
        folder.add(source)
    finally:
        source.unlink()


def test_only_the_newest_checkpoints_are_kept_and_other_files_are_never_touched(tmp_path):
    folder = folder_of(tmp_path / "kept", keep=2)
    theirs = ["checkpoint-000001.pt", "checkpoint-000000.stm-v1.pt.bak", "notes.partial"]
    for name in theirs:
        (folder.storage.path / name).write_text("theirs")
    (folder.storage.path / ".checkpoint-99999999-ab.stm-v1.partial").write_text("from a killed kernel")
    for text in "abcd":
        add(folder, tmp_path, text)
    # These names are a released format.
    assert set(os.listdir(folder.storage.path)) == {
        *theirs,
        "checkpoint-000003.stm-v1.pt",
        "checkpoint-000004.stm-v1.pt",
    }
    assert folder.storage.read(folder.choose()[0].name).endswith(b"d")


def test_a_full_disk_leaves_the_last_good_checkpoint(tmp_path):
    folder = folder_of(tmp_path / "kept", keep=1)
    add(folder, tmp_path, "good")
    with mock.patch("os.fsync", side_effect=OSError(errno.ENOSPC, "No space")), pytest.raises(OSError, match="space"):
        add(folder, tmp_path, "torn")
    assert [file.read_bytes()[-4:] for file in folder.storage.path.iterdir()] == [b"good"]


def test_a_folder_that_cannot_be_written_is_refused_unless_it_has_something_to_load(tmp_path):
    add(folder_of(tmp_path / "kept", keep=1), tmp_path, "good")
    with mock.patch("os.fsync", side_effect=OSError(errno.EROFS, "Read-only")):
        assert "(Read-only), so this job can only load" in folder_of(tmp_path / "kept", keep=1).write_problem
        with pytest.raises(LaunchError, match="Read-only"):
            folder_of(tmp_path / "empty", keep=1)


def test_a_job_that_only_reads_leaves_the_partial_file_of_a_writer_on_another_host(tmp_path):
    (partial := tmp_path / ".checkpoint-99999999-ab.stm-v1.partial").touch()
    folder_of(tmp_path, keep=1).choose()
    assert list(tmp_path.iterdir()) == [partial]


def test_a_trainers_checkpoint_does_not_stand_in_for_the_users_own(tmp_path):
    def add_trainers():
        folder.storage.write(f"{(name := folder.next_subfolder())}/last.ckpt", lambda file: file.write(b"."))
        folder.commit(name, "lightning 0", {"last.ckpt": 1}, None, kind="lightning")

    folder = folder_of(tmp_path / "kept", keep=2)
    add_trainers()
    assert (folder.choose()[0].series, folder.choose(trainers=False)[0]) == ("lightning 0", None)
    add(folder, tmp_path, "own")
    add_trainers()
    assert folder.choose()[0].is_file


def test_a_truncated_checkpoint_is_named_and_the_last_whole_one_is_used(kernel, tmp_path):
    line = f"%%torch_distribute --job job --checkpoint-dir {tmp_path}"
    kernel.run(f"{line}\nsave_checkpoint('whole'); save_checkpoint('cut short')")
    older, newer = sorted(tmp_path.iterdir())
    os.truncate(newer, newer.stat().st_size - 30)
    kernel.run(f"{line} --gather got\ngot = load_checkpoint()")
    assert kernel.value("got") == ["whole"] * 2
    skipped, resumed = kernel.value("job.notices")
    assert (newer.name in skipped, older.name in resumed) == (True, True)
    os.truncate(older, 0)
    assert f"damaged: {newer.name}, {older.name}" in kernel.fail(f"{line}\nload_checkpoint()", "RankError").message


def test_a_folder_has_one_writer_and_any_number_of_readers(local, tmp_path):
    kernel, line = local.kernel, f"%%torch_distribute -n 1 --checkpoint-dir {tmp_path}"
    kernel.run(f"{line} --background\nsave_checkpoint('first'); check_in('saved'); time.sleep(600)")
    local.pids("saved")
    assert "another running job" in kernel.fail(f"{line}\nsave_checkpoint('second')", "RankError").message
    kernel.run(f"{line} --out got\ngot = load_checkpoint()")
    assert kernel.value("got") == "first"
    kernel.run("%torch_cancel")
    kernel.run(f"{line}\nsave_checkpoint('second')")


@pytest.mark.parametrize("_any_place", ["local", pytest.param("spark-cluster", marks=pytest.mark.spark)], indirect=True)
@pytest.mark.parametrize("count", [100, 1000])
@pytest.mark.repeat(1000)
def test_saving_and_loading_again_and_again_leaves_no_pile_of_files(place, tmp_path, count):
    place.kernel.run(f"""
        %%torch_distribute --checkpoint-dir {tmp_path} --gather counts --job job
        for step in range({count}):
            save_checkpoint(step)
            dist.barrier()
            assert load_checkpoint() == step
        check_in(f"rank{{rank}}")
        folders = [os.path.dirname(os.path.dirname(__file__)), *__import__("glob").glob(f"{{HERE}}/.tmp/spark_torch_*")]
        counts = [sum("checkpoint" in name for name in os.listdir(folder)) for folder in folders]
    """)
    assert 1 <= max(map(max, place.kernel.value("counts"))) <= 3
    assert place.kernel.value("job.notices") == []


@pytest.mark.spark
@pytest.mark.parametrize("_any_place", ["spark-cluster"], indirect=True)
def test_a_save_that_the_kernel_is_too_busy_for_is_pending_and_then_has_its_outcome(place, tmp_path):
    kernel = place.kernel
    for name in ("kept", "removed"):
        kernel.run(f"""
            %%torch_distribute -n 1 --background --job {name} --checkpoint-dir {tmp_path / name}
            check_in("{name}")
            while not os.path.exists(f"{{HERE}}/busy.pids"): time.sleep(0.01)
            time.sleep(0.2)
            save_checkpoint(1)
            check_in("{name} returned")
        """)
    place.pids("kept", "removed")
    (tmp_path / "removed").rmdir()
    # `PyDLL` keeps the GIL for the whole call.
    wait = "touch busy.pids; until [ -e 'kept returned.pids' -a -e 'removed returned.pids' ]; do sleep 0.05; done"
    kernel.run(f"import ctypes; ctypes.PyDLL(None).system({wait.encode()!r})")
    kernel.run("kept.wait(), removed.wait()")
    kept, removed = ("\n".join(each) for each in kernel.value("kept.notices, removed.notices"))
    assert "so that checkpoint is pending" in kept
    assert f"The pending checkpoint has been saved as {tmp_path}/kept/checkpoint-000001" in kept
    assert "The pending checkpoint was not saved. Could not use the checkpoint folder" in removed


@pytest.mark.slow
@pytest.mark.parametrize(("end", "delay"), [("shutdown", 0), ("sigkill", 0.5)])
@pytest.mark.long
def test_the_last_checkpoint_is_saved_when_the_kernel_is_going(tmp_path, end, delay):
    with Kernel(tmp_path) as kernel:
        (place := Place("local", kernel)).reset()
        kernel.run(ON_SIGTERM.format(delay=delay))
        pids = place.pids("rank0", "rank1")
        if end == "shutdown":
            kernel.client.shutdown()
        else:
            os.kill(kernel.pid, signal.SIGKILL)
        assert_gone(pids, 20)
        place.assert_idle()
    assert os.listdir(tmp_path / "last") == ["checkpoint-000001.stm-v1.pt"]


@pytest.mark.spark
@pytest.mark.connect
@pytest.mark.long
def test_executors_save_the_last_checkpoint_if_they_reach_its_folder_and_otherwise_raise(tmp_path, connect_server):
    with connect_kernel(tmp_path, connect_server.url) as kernel:
        (place := Place("connect", kernel)).reset()
        pids = []
        for folder in ("last", "out-of-reach"):
            kernel.run(ON_SIGTERM.format(delay=0).replace("dir last", f"dir {folder} -n 1 --link direct"))
            pids += place.pids("rank0")
            (tmp_path / "rank0.pids").unlink()
        (tmp_path / "out-of-reach").rmdir()
        os.kill(kernel.pid, signal.SIGKILL)
        assert_gone(pids, 30)
        wait_until(lambda: not runtime_processes(connect_server.marker), 30)
    assert os.listdir(tmp_path / "last") == ["checkpoint-000001.stm-v1.pt"]
    assert "kernel has gone, and this machine cannot store" in (tmp_path / "refused").read_text()
