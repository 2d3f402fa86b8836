"""Tells whether an installed package can run on the executors' platform, and has pip fetch one that can."""

from __future__ import annotations

import os
import re
import subprocess
import sys
import sysconfig
import tempfile
import threading
from importlib import metadata, util

from packaging import tags

from ...errors import JobCancelled
from ...runtime.protocol.packages import ExecutorPython
from ...runtime.system import installed, log

_OLD_MANYLINUX = {17: "manylinux2014", 12: "manylinux2010", 5: "manylinux1"}  # By glibc's minor version.
_CANCEL_CHECK_SECONDS = 0.1
_UNREACHABLE = re.compile(r"Retrying \(Retry|Could not fetch URL|HTTP error|User for |\b40[13]\b")


def platform_tags(executors: ExecutorPython) -> list[str]:
    """List the platforms whose wheels the executors can run, the best first."""
    same_system = executors.platform == sysconfig.get_platform()
    if same_system and executors.glibc == installed.glibc():
        return list(tags.platform_tags())
    plain = re.sub(r"[-.]", "_", executors.platform)
    if not plain.startswith("linux_"):
        return [plain]
    machine = plain.removeprefix("linux_")
    if not executors.glibc:
        return [f"musllinux_1_{minor}_{machine}" for minor in (2, 1)]
    found = []
    for minor in range(executors.glibc[1], 4, -1):
        found += [f"{each}_{machine}" for each in (f"manylinux_2_{minor}", _OLD_MANYLINUX.get(minor)) if each]
    # What was compiled on this machine needs its glibc, or a later one.
    return found + [plain] * (same_system and executors.glibc >= installed.glibc() > ())


def runs_on(distribution: metadata.Distribution, executors: ExecutorPython) -> bool:
    """Whether the notebook's own files of a package work there. What conda compiles links to its other packages."""
    listed = re.findall(r"^Tag: *(\S+)", distribution.read_text("WHEEL") or "", re.MULTILINE)
    platforms = {tag.platform for each in listed for tag in tags.parse_tag(each)}
    is_from_conda = (distribution.read_text("INSTALLER") or "").strip() == "conda"
    return "any" in platforms or (not is_from_conda and not platforms.isdisjoint(platform_tags(executors)))


def describe_platform(executors: ExecutorPython) -> str:
    glibc = f" with glibc {'.'.join(map(str, executors.glibc))}" if executors.glibc else ""
    return f"Python {sysconfig.get_python_version()} on {executors.platform}{glibc}"


class NoWheel(Exception):
    """pip could not fetch a package for the executors."""


def fetch(requirement: str, executors: ExecutorPython, scratch: str, cancel: threading.Event) -> metadata.Distribution:
    """Have pip unpack one package for the executors' platform into a new folder in `scratch`.

    pip runs here with the user's own settings, so their index is used and its credentials stay here.
    """
    if util.find_spec("pip") is None:
        raise NoWheel(f"Fetching {requirement} for the executors needs pip in the notebook. Run `python -m ensurepip`.")
    target = tempfile.mkdtemp(dir=scratch)
    command = [sys.executable, "-m", "pip", "install", "--no-input", "--disable-pip-version-check", "--no-color"]
    command += ["--no-deps", "--no-compile", "--no-user", "--only-binary", ":all:", "--target", target]
    command += [f"--platform={each}" for each in platform_tags(executors)]
    env = {**os.environ, "TMPDIR": scratch}  # So that a cancel leaves none of its files.
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL}
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        with subprocess.Popen([*command, requirement], env=env, stderr=output, **pipes) as pip:  # type: ignore[call-overload]
            while pip.poll() is None:
                if cancel.wait(_CANCEL_CHECK_SECONDS):
                    pip.kill()
                    raise JobCancelled("Fetching packages was cancelled.")
        output.seek(0)
        printed = log.hide(output.read(), ())
    if not pip.returncode:
        return next(iter(metadata.distributions(path=[target])))
    lines = [line for line in printed.splitlines() if line.strip()] or [f"it exited with code {pip.returncode}."]
    if cause := next(filter(_UNREACHABLE.search, lines), None):
        raise NoWheel(
            f"pip could not reach its index for {requirement}. Check its settings here. It said: {cause:.400}"
        )
    if "No matching distribution" not in printed:
        raise NoWheel(f"pip could not fetch {requirement}: {lines[-1]:.400}")
    raise NoWheel(
        f"pip found no wheel of {requirement} for the executors, which have {describe_platform(executors)}. Check the "
        "name, choose a version that has one, or build a wheel there and add its folder to PIP_FIND_LINKS. A package "
        "with no compiled code needs none once the notebook has it: run %pip install first."
    )
