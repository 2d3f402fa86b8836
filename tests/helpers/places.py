"""Kernels that are set up for each place, so that the same cell runs there unchanged."""

import contextlib
import textwrap
from dataclasses import dataclass

from helpers.kernels import Kernel
from helpers.sparks import classic_kernel, connect_kernel
from helpers.support import wait_until

MASTERS = {"spark-local": "local[2]", **dict.fromkeys(["spark-cluster", "spark-elastic"], "local-cluster[2,1,1024]")}
ELASTIC = {
    "spark.dynamicAllocation.enabled": "true",
    "spark.dynamicAllocation.shuffleTracking.enabled": "true",
    "spark.dynamicAllocation.executorIdleTimeout": "1h",
    "spark.executor.cores": "1",
}
SPARK_SLACK = 15
NOTEBOOK = """
import os, signal, subprocess, sys, time
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from spark_torch_magic import *
HERE = os.getcwd()
# What earlier tests did would draw notices.
torch.seed()
get_ipython().history_manager.input_hist_parsed[:] = [""] * len(get_ipython().history_manager.input_hist_parsed)

def check_in(name, *pids):
    with open(f"{HERE}/{name}.part", "w") as file:
        file.write(" ".join(map(str, (os.getpid(), *pids))))
    os.rename(f"{HERE}/{name}.part", f"{HERE}/{name}.pids")

def resist(name):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    daemon = subprocess.run("setsid sleep 600 >/dev/null 2>&1 & echo $!", shell=True, capture_output=True)
    check_in(name, subprocess.Popen(["sleep", "600"], start_new_session=True).pid, int(daemon.stdout))
    time.sleep(600)
"""


@dataclass
class Place:
    name: str
    kernel: Kernel
    is_live: bool = True
    # How long processes may outlast a cancelled cell. Local ones are gone when it ends.
    slack: float = 0
    executor_marker: str | None = None

    @property
    def meeting_point(self):
        return self.kernel.folder

    def reset(self):
        for file in self.meeting_point.glob("*.pids"):
            file.unlink()
        self.kernel.run("%reset_selective -f ^(?!spark$)[A-Za-z](?!n$|ut$)\n" + textwrap.dedent(NOTEBOOK))

    def pids(self, *names):
        """Waits until these have checked in."""
        files = [self.meeting_point / f"{name}.pids" for name in names]
        wait_until(lambda: all(file.exists() for file in files), 120, f"check-ins of {names}")
        return [int(word) for file in files for word in file.read_text().split()]

    def assert_idle(self):
        self.kernel.assert_no_job_is_left(20, self.executor_marker)

    def lend(self):
        """The body of a fixture: a clean namespace before the test, and no process of a job after it."""
        self.reset()
        yield self
        try:
            self.assert_idle()
        except AssertionError:
            # So that one failure does not hold the kernel, and fail the tests after it.
            self.kernel.interrupt()
            self.kernel.run("%torch_cancel --all")
            raise


@contextlib.contextmanager
def open_place(name, folder, connect_server=None):
    if name.startswith("connect-"):
        link = name.removeprefix("connect-")
        with connect_kernel(folder, connect_server.url) as kernel:
            kernel.run(f"%config TorchDistribute.link = {link!r}")
            yield Place(name, kernel, link != "none", SPARK_SLACK, connect_server.marker)
    elif name in MASTERS:
        with classic_kernel(folder, MASTERS[name], ELASTIC if name == "spark-elastic" else None) as kernel:
            yield Place(name, kernel, slack=SPARK_SLACK)
    else:
        with Kernel(folder) as kernel:
            kernel.run(f"%config TorchDistribute.cold = {name == 'cold'}")
            kernel.run(f"%config TorchDistribute.launcher = {'torchrun' if name == 'torchrun' else 'builtin'!r}")
            yield Place(name, kernel)
