"""What the tests of detached jobs share."""

import contextlib
import json
import os
import subprocess
import sys

import psutil

from helpers.kernels import Kernel
from helpers.support import marked_processes, wait_until

# Ranks wait at a gate until the test opens it, so that a kernel can be ended at a known point of the job.
GATE = """
import os, time
HERE = os.getcwd()
def gate(name):
    open(f"{HERE}/{name}.reached", "w").close()
    while not os.path.exists(f"{HERE}/{name}.open"):
        time.sleep(0.01)
"""
NO_WARM_UP = "%config TorchDistribute.warm_on_load = False\n%load_ext spark_torch_magic"


def reach(kernel, gate):
    wait_until((kernel.folder / f"{gate}.reached").exists, 120, f"the ranks' arrival at {gate}")


def open_gate(kernel, gate):
    (kernel.folder / f"{gate}.open").touch()


def restart(kernel, *, kill=False):
    """Return what `%load_ext` then prints. The new kernel starts no warm process, which would only cost time."""
    kernel.restart(kill=kill, load=False)
    return kernel.run(NO_WARM_UP).text


@contextlib.contextmanager
def second_kernel(kernel):
    with Kernel(kernel.folder, load=False) as other:
        other.run(NO_WARM_UP)
        yield other


def command(kernel, *words, **options):
    """Start `torch-distribute` on a kernel's home."""
    env = {**os.environ, "SPARK_TORCH_MAGIC_HOME": str(kernel.folder / ".home")}
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-m", "spark_torch_magic", *words], env=env, **streams | options)


def terminal(kernel, *words, code=0):
    output, errors = (process := command(kernel, *words)).communicate(timeout=120)
    assert process.returncode == code, errors
    return output + errors


def listed(kernel, name):
    return [job for job in json.loads(terminal(kernel, "list", "--json"))["jobs"] if job["name"] == name][-1]


def detached_processes(kernel):
    found = []
    for process in marked_processes(kernel.marker):
        with contextlib.suppress(psutil.Error):
            found += [process] * (process.name() == "stm-detached")
    return found
