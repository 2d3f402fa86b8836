"""Describes this Python's platform and installed packages."""

from __future__ import annotations

import contextlib
import os
import pkgutil
import platform
import re
import socket
import sys
import sysconfig
from importlib import metadata

from ..protocol.packages import ExecutorPython


def normalise(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def distributions(path: list[str]) -> dict[str, metadata.Distribution]:
    """Return the packages on a search path, by normalised name. Of two with one name, the first is imported."""
    found: dict[str, metadata.Distribution] = {}
    for each in metadata.distributions(path=path):
        if names := each.metadata.get_all("Name"):  # An interrupted install leaves a folder without one.
            found.setdefault(normalise(names[0]), each)
    return found


def version_of(name: str) -> str | None:
    if name == "pyspark" and name in sys.modules:  # Spark's workers import it from a zip, which has no metadata.
        return str(sys.modules[name].__version__)
    with contextlib.suppress(metadata.PackageNotFoundError):
        return metadata.version(name)
    return None


def glibc() -> tuple[int, ...]:
    with contextlib.suppress(OSError, ValueError):
        return tuple(map(int, re.findall(r"\d+", os.confstr("CS_GNU_LIBC_VERSION") or "")[:2]))
    return ()


def describe_python() -> ExecutorPython:
    found = distributions(sys.path)
    versions = {name: each.version for name, each in found.items()}
    return ExecutorPython(
        host=socket.gethostname(),
        platform=sysconfig.get_platform(),
        glibc=glibc(),
        markers={
            "os_name": os.name,
            "sys_platform": sys.platform,
            "platform_system": platform.system(),
            "platform_machine": platform.machine(),
            "python_full_version": platform.python_version(),
        },
        versions=versions | ({"pyspark": spark} if (spark := version_of("pyspark")) else {}),
        modules=frozenset(each.name for each in pkgutil.iter_modules()),
        torch_requires=tuple(found["torch"].requires or ()) if "torch" in found else (),
    )
