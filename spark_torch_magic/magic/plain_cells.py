"""Lets `resumable` and `load_checkpoint` in a plain cell use the checkpoint folder of `%config`."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from typing import Any

from ..runtime.protocol.messages import CheckpointPolicy
from ..runtime.rank.uplink import current
from ..runtime.system import log


def install(shell: Any, find_policy: Callable[[], CheckpointPolicy | None]) -> None:
    current.configured_checkpoints = find_policy
    shell.events.register("post_run_cell", _end_cell)


def uninstall(shell: Any) -> None:
    current.configured_checkpoints = None
    with contextlib.suppress(ValueError):
        shell.events.unregister("post_run_cell", _end_cell)


def _end_cell(_: object) -> None:
    """Treat each cell as a job of its own, which numbers its loops from the first."""
    try:
        current.task.end_loops()
    except (Exception, KeyboardInterrupt) as error:
        print(log.describe(error), file=sys.stderr)
    current.task = current.RunningTask()
