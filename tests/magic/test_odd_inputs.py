"""Options that cannot take effect, waits without end, and a working folder that has gone."""

import select

import pytest

from spark_torch_magic.placement.local import LocalPlacement
from spark_torch_magic.placement.planning import Cluster, ignored_option_notices, plan_spark
from spark_torch_magic.runtime.system.durations import parse_duration
from spark_torch_magic.settings import OPTIONS, Settings


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"env": {"RANK": "5", "MASTER_PORT": "1", "SEED": "2"}}, "--env RANK, MASTER_PORT is ignored"),
        ({"env": {"TF_CONFIG": "{}"}}, None),
        ({"env": {"TF_CONFIG": "{}"}, "framework": "tensorflow"}, "--env TF_CONFIG is ignored"),
        ({"backend": "gloo", "framework": "tensorflow"}, "--backend is ignored"),
        ({"files": ("/nope", __file__)}, "--files /nope: there is no such file"),
        ({"cpus_per_task": 2}, "--cpus-per-task 2 is for Spark's tasks"),
    ],
)
def test_an_option_with_no_effect_draws_a_notice_and_stops_no_job(given, expected):
    notices = LocalPlacement(Settings(use_gpu=False, **given)).notices
    assert [notice.startswith(expected) for notice in notices] == [True] * bool(expected)


@pytest.mark.parametrize(("cluster", "count"), [(Cluster(False, "1"), 1), (Cluster(True, driver_gpus=("3",)), 0)])
def test_choosing_gpus_draws_a_notice_only_where_spark_assigns_them(cluster, count):
    settings = Settings(1, on_spark=True, env={"CUDA_VISIBLE_DEVICES": "3"})
    assert len(ignored_option_notices(plan_spark(settings, cluster), settings)) == count


def test_a_huge_wait_fits_the_systems_calls_and_a_jobs_timeout_stays_whole(tmp_path):
    durations = [name for name, option in OPTIONS.items() if option.kind == "duration"]
    settings = Settings(**dict.fromkeys(durations, 1e12))
    with (tmp_path / "ready").open("w") as file:
        (poll := select.poll()).register(file)
        for name in set(durations) - {"timeout", "kept_idle_timeout"}:
            assert poll.poll(getattr(settings, name) * 1000)
    assert settings.timeout == settings.kept_idle_timeout == 1e12
    with pytest.raises(ValueError, match="not a duration"):
        parse_duration(10**400)


def test_a_deleted_working_folder_is_named_and_another_works(kernel):
    kernel.run("os.mkdir('gone'); os.chdir('gone'); os.rmdir('../gone')")
    try:
        for cell in (
            "%%torch_distribute\npass",
            "%%torch_distribute --spark\npass",
            "TorchDistributor(1, use_gpu=False).run(print)",
        ):
            assert "working folder has been deleted" in kernel.fail(cell, "LaunchError").message
    finally:
        kernel.run("os.chdir(HERE)")
    kernel.run("%%torch_distribute -n 1\npass")


def test_a_working_folder_that_is_deleted_before_a_restart_is_named(kernel):
    kernel.run("os.mkdir('going'); os.chdir('going')")
    try:
        reply = kernel.fail("%%torch_distribute -n 1 --restarts 1\nos.rmdir(os.getcwd()); 1 / 0", "LaunchError")
    finally:
        kernel.run("os.chdir(HERE)")
    assert "going, has been deleted" in reply.message
