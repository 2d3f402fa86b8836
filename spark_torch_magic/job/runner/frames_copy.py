"""Holds a copy of the variables of the rank that failed last, on disk, until `%debug` asks for it."""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass
from io import BufferedReader

from ...runtime.pickling.payload import Context
from ...runtime.protocol.prompts import FramesCopy
from ...runtime.system import disk


@dataclass
class HeldCopy:
    """A failed rank's copied frames, with what is needed to load them."""

    job: int
    index: FramesCopy
    file: BufferedReader  # Open, since its name goes with the gang's folder.
    context: Context
    labels: dict[str, str]


latest: HeldCopy | None = None


def hold(job: int, index: FramesCopy, folder: str, context: Context, labels: dict[str, str]) -> None:
    global latest
    with contextlib.suppress(FileNotFoundError):  # There was no room for it.
        file = open(os.path.join(folder, index.file), "rb")  # noqa: SIM115
        drop()
        latest = HeldCopy(job, index, file, context, labels)


def drop(unless_of: int = 0) -> bool:
    """Delete the copy unless it is of this job, and return whether there was one."""
    global latest
    if (held := latest) is None or held.job == unless_of:
        return False
    latest = None
    held.file.close()
    return True


disk.reclaimers.append(drop)
