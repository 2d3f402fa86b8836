"""How a rank's process ends."""

from __future__ import annotations

import atexit
import gc
import io
import os
import threading
from typing import NoReturn

from ..system import log, processes
from . import cuda
from .patches import torch_collectives


def join_threads() -> None:
    """Wait for threads that are not daemons, as any exit does."""
    threading._shutdown()  # type: ignore[attr-defined]


def finish_queued_work() -> None:
    """Wait until nothing that this rank started is running. A GPU's late error is raised here."""
    torch_collectives.drain()
    cuda.synchronise()


def leave(code: int) -> NoReturn:
    """Do what the interpreter does at exit, short of freeing objects.

    Freeing a DDP model can deadlock gloo, and takes longer than a whole warm job.
    """
    try:
        atexit._run_exitfuncs()
        _close_files()
        processes.flush_native_streams()
    finally:
        os._exit(code)


def _close_files() -> None:
    # The warm process froze its objects, so only the job's own are listed.
    objects = gc.get_objects()
    file_types = {kind for kind in set(map(type, objects)) if issubclass(kind, io.IOBase)}
    files = [item for item in objects if type(item) in file_types] if file_types else []
    # Outer layers first: text, then compression, then the buffer, and never the descriptor.
    writers = [file for file in files if not isinstance(file, io.RawIOBase)]
    writers.sort(key=lambda file: (not isinstance(file, io.TextIOBase), type(file).__module__ == "_io"))
    for file in writers:
        # The user's own file classes can raise anything.
        with log.ignoring(Exception, doing=f"flushing a {type(file).__name__}"):
            if file.closed:
                continue
            if type(file).__module__ in ("gzip", "bz2", "lzma"):
                file.close()
            else:
                file.flush()
