"""Spark across separate hosts, which have only torch, pandas and pyarrow, and reach no index or notebook's folder."""

import contextlib
import os
import signal
import subprocess
import time

import psutil
import pytest
from helpers.hosts import network
from helpers.places import SPARK_SLACK, Place
from helpers.sparks import ConnectServer, connect_kernel
from helpers.standalone import await_executors, hiding, standalone_cluster
from helpers.support import assert_gone, marked_processes, runtime_processes, wait_until

pytestmark = [pytest.mark.spark, pytest.mark.namespaces, pytest.mark.long]
TRAIN = """
    %%torch_distribute --out model --gather seen --job job
    import importlib.util, own_module
    model = DDP(nn.Linear(2, 1))
    model(torch.ones(2) * rank).backward()
    hidden = not os.path.exists(own_module.NOTEBOOK), "runtime-" in importlib.util.find_spec("spark_torch_magic").origin
    seen = os.environ["GLOO_SOCKET_IFNAME"], model.module.weight.grad.tolist(), hidden
"""
COUNT = """
    %%torch_distribute --background --job job --gather count
    check_in(f"rank{rank}")
    count = 0
    while not os.path.exists(f"{HERE}/enough.pids"):
        print(count); count += 1
        time.sleep(0.01)
    dist.barrier()
    check_in(f"done{rank}")
"""
NO_DIALLING_IN = "tcp flags & (syn | ack) == syn drop"
RESIST = "%%torch_distribute --background --job job --grace 0.5\nresist(f'rank{rank}')"


class Remote(Place):
    """Ranks check in through a folder that the test watches, since they cannot see the notebook's."""

    def reset(self):
        super().reset()
        self.kernel.run(f"HERE = {str(self.meeting_point)!r}")

    @property
    def meeting_point(self):
        return self.kernel.folder.parent

    def assert_trains(self):
        (self.kernel.folder / "own_module.py").write_text(f"NOTEBOOK = {str(self.kernel.folder / 'own_module.py')!r}")
        self.kernel.run(TRAIN)
        assert self.kernel.value("seen") == [(self.interface, [[0.5, 0.5]], (True, True))] * 2

    def assert_no_line_lost(self):
        assert self.kernel.value("str(job.wait())") == "succeeded"
        for rank, count in enumerate(self.kernel.value("count")):
            # These hosts have no DNS, which torch's store mentions.
            lines = [line for line in self.kernel.value(f"job.logs({rank})").splitlines() if "[c10d]" not in line]
            assert lines == [str(number) for number in range(count)]


@pytest.fixture(scope="module")
def _standalone(tmp_path_factory):
    """A master and the notebook on one host, and two workers on hosts of their own."""
    with standalone_cluster(tmp_path_factory.mktemp("standalone"), 2) as (kernel, hosts, workers):
        place = Remote("standalone", kernel)
        place.interface, place.hosts, place.workers = "net0", hosts, workers
        yield place


@pytest.fixture
def standalone(_standalone):
    yield from _standalone.lend()
    for host in _standalone.hosts:
        host.filter()
    for worker in _standalone.workers:
        wait_until(lambda marker=worker.marker: not runtime_processes(marker), SPARK_SLACK)


def cut_the_link(place):
    driver = place.hosts[0]
    lines = subprocess.run(
        [*driver.prefix, "ss", "-Hltnp"], capture_output=True, text=True, check=True
    ).stdout.splitlines()
    (ours,) = [line.split()[3] for line in lines if f"pid={place.kernel.pid}," in line and driver.address in line]
    driver.filter(f"tcp dport {ours.rpartition(':')[2]} drop")


def test_executors_train_without_this_package_or_the_notebooks_folder(standalone):
    standalone.assert_trains()


def test_parts_go_through_the_notebook_from_hosts_that_cannot_reach_its_folder(standalone):
    kernel = standalone.kernel
    kernel.run("""
        %%torch_distribute -n 2 --job job --restarts 1 --checkpoint-dir parts --gather got
        from torch.distributed.tensor import Shard, zeros
        split, own = zeros(2 << 20, device_mesh=dist.init_device_mesh("cpu", (2,)), placements=[Shard(0)]), []
        for turn in resumable(range(4), split=split, own=own, every=2):
            split.to_local().add_(torch.arange(1 << 20) + rank); own.append(rank)
            assert turn < 3 or os.environ["TORCHELASTIC_RESTART_COUNT"] == "1"
        got = split.to_local()[-1].item(), own
    """)
    assert kernel.value("got") == [(4 * ((1 << 20) - 1 + rank), [rank] * 4) for rank in range(2)]
    assert kernel.value("job.notices[1:]") == ["Resuming from parts/checkpoint-000001.stm-v2, at iteration 3 of 4."]
    whole = "4.0 * torch.cat([torch.arange(1 << 20) + each for each in range(2)])"
    assert kernel.value(f"torch.equal(load_checkpoint('parts')['split'], {whole})")


def test_packages_that_only_the_notebook_has_are_named_and_then_sent(standalone):
    kernel = standalone.kernel
    kernel.run("import tqdm, xxhash")
    cell = "%%torch_distribute --gather got {}\ncheck_in('began'); tqdm.trange(1)\nimport xxhash\n"
    cell += "got = tqdm.__version__, xxhash.xxh32_hexdigest(b''), subprocess.check_output(['tqdm', '--version'])"
    message, versions = (
        kernel.fail(cell.format(""), "LaunchError").message,
        kernel.value("tqdm.__version__, xxhash.VERSION"),
    )
    assert "The notebook has tqdm {}, xxhash {}, and the Python on".format(*versions) in message
    assert message.endswith("Add --pip tqdm --pip xxhash, or --pip auto.")
    assert not (standalone.meeting_point / "began.pids").exists()
    kernel.run(cell.format("--pip auto"))
    assert kernel.value("got") == [(versions[0], "02cc5d05", f"{versions[0]}\n".encode())] * 2
    assert not list(standalone.meeting_point.glob("python/lib/*/site-packages/tqdm*"))


SEND = "%%torch_distribute --job job --gather total\ntotal = big.sum().item()"


def test_the_kernel_sends_a_piece_once_and_a_lost_host_costs_only_time(standalone):
    kernel, (driver, *executors) = standalone.kernel, standalone.hosts
    kernel.run("big = torch.randint(9, (4 << 20,))")
    before, passed_on = driver.bytes_sent, sum(each.bytes_sent for each in executors)
    kernel.run(SEND)
    assert kernel.value("total == [big.sum().item()] * 2")
    assert 1 < (driver.bytes_sent - before) / (32 << 20) < 1.2
    assert sum(each.bytes_sent for each in executors) - passed_on > 32 << 20

    slowly = [*driver.prefix, "tc", "qdisc", "add", "dev", "net0", "root", "tbf", "rate", "80mbit", "burst", "1mb"]
    subprocess.run([*slowly, "latency", "1s"], check=True)
    kernel.run("big += 1")
    before, reply = driver.bytes_sent, kernel.start(SEND)
    try:
        wait_until(lambda: driver.bytes_sent - before > 10 << 20)
        for process in marked_processes(standalone.workers[1].marker):
            if "CoarseGrainedExecutorBackend" in " ".join(process.cmdline()):
                process.kill()
    finally:
        subprocess.run([*driver.prefix, "tc", "qdisc", "del", "dev", "net0", "root"], check=True)
    assert not kernel.finish(reply).error, reply
    assert kernel.value("total == [big.sum().item()] * 2")
    assert kernel.value("job.notices") == [
        "An executor was lost before any code had run, so the job's tasks are submitted again."
    ]
    await_executors(kernel, 2)


def test_a_job_outlasts_its_link_and_loses_no_line(standalone):
    kernel = standalone.kernel
    kernel.run(COUNT)
    standalone.pids("rank0", "rank1")
    cut_the_link(standalone)
    wait_until(lambda: kernel.value("any('link' in notice for notice in job.notices)"))
    (standalone.meeting_point / "enough.pids").touch()
    standalone.assert_no_line_lost()
    assert kernel.value("len(job.notices)") == 1


@pytest.mark.parametrize("is_cut", [False, True], ids=["over the link", "with the link cut"])
def test_cancel_ends_every_process_on_other_hosts(standalone, is_cut):
    standalone.kernel.run(RESIST)
    pids = standalone.pids("rank0", "rank1")
    if is_cut:
        cut_the_link(standalone)
    assert "cancelled" in standalone.kernel.run("%torch_cancel").text
    assert_gone(pids, SPARK_SLACK)


def test_executors_that_cannot_reach_each_other_are_named_by_address(standalone):
    _, first, second = standalone.hosts
    first.filter(f"ip saddr {second.address} drop")
    run = "TorchDistributor(2, local_mode=False, use_gpu=False).run(print)"
    assert " at 10.77.0." in standalone.kernel.fail(run, "LaunchError").message


@pytest.fixture
def laptop_client(tmp_path):
    """A Connect client on a host that accepts no connection."""
    notebooks = tmp_path / "notebooks"
    notebooks.mkdir()
    with network(2) as (cluster, laptop), contextlib.ExitStack() as stack:
        laptop.filter(NO_DIALLING_IN)
        prefix = (*cluster.prefix, *hiding(notebooks))
        server = stack.enter_context(ConnectServer(tmp_path, cluster.address, prefix=prefix))
        kernel = stack.enter_context(connect_kernel(notebooks, server.url, prefix=laptop.prefix))
        place = Remote("connect", kernel, executor_marker=server.marker)
        place.interface, place.laptop = "lo", laptop
        place.reset()
        yield place
        place.assert_idle()
        assert psutil.Process(server.process.pid).is_running()


@pytest.mark.connect
def test_a_connect_client_that_accepts_no_connection(laptop_client):
    kernel = laptop_client.kernel
    laptop_client.assert_trains()
    assert kernel.value("job._record.route") == "link through Spark"
    refusal = kernel.fail("%%torch_distribute --link direct\npass", "LaunchError")
    assert "could not connect to 10.77.0.2:" in refusal.message


@pytest.mark.connect
def test_such_a_clients_job_outlasts_an_outage_but_not_the_kernel(laptop_client):
    place, kernel = laptop_client, laptop_client.kernel
    kernel.run(COUNT)
    place.pids("rank0", "rank1")
    wait_until(lambda: kernel.value("bool(job.logs(0))"))
    place.laptop.filter("drop")
    time.sleep(20)  # The outage itself.
    place.laptop.filter(NO_DIALLING_IN)
    size = kernel.value("len(job.logs(0))")
    wait_until(lambda: kernel.value("len(job.logs(0))") > size)
    (place.meeting_point / "enough.pids").touch()
    place.assert_no_line_lost()

    place.reset()
    kernel.run(RESIST)
    pids = place.pids("rank0", "rank1")
    os.kill(kernel.pid, signal.SIGKILL)
    assert_gone(pids, 60)
