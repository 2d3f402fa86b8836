"""Which GPUs and cores a machine offers, found without initialising CUDA."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path


def parse_visible(value: str) -> list[str]:
    """The devices that CUDA takes from CUDA_VISIBLE_DEVICES: it stops at the first invalid entry."""
    devices: list[str] = []
    for entry in (part.strip() for part in value.split(",")):
        if number := re.match(r"\+?([0-9]{1,9})", entry):
            entry = str(int(number[1]))
        elif not entry.startswith(("GPU-", "MIG-")):
            break
        if devices and _kind(entry) != _kind(devices[0]):
            break
        if entry in devices:
            return []  # A repeated entry hides them all.
        devices.append(entry)
    return devices


def _kind(device: str) -> str:
    return "index" if device.isdigit() else device[:3]


@functools.cache
def machine_gpus() -> tuple[str, ...]:
    """The UUID of each NVIDIA GPU here, in order."""
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ()
    return tuple(re.findall(r"^GPU \d+:.*\(UUID: (\S+)\)", listing, re.MULTILINE))


def visible_gpus(variable: str | None, installed: Sequence[str]) -> list[str]:
    """Entries for CUDA_VISIBLE_DEVICES. Where the machine lists no GPUs, the variable is believed."""
    if variable is None:
        return [str(index) for index in range(len(installed))]
    devices = parse_visible(variable)
    for position, device in enumerate(devices):
        if installed and device.isdigit() and int(device) >= len(installed):
            return devices[:position]
    return devices


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):  # A container's quota; "max" when there is none.
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, max(1, int(quota) // int(period)))
    return cores
