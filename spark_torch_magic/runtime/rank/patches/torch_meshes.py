"""torch's `DeviceMesh`: note when one is made, since only then need the ranks look for sharded results together."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

from .applying import when_imported

has_mesh = False


def install() -> None:
    when_imported("torch.distributed.device_mesh", _watch, otherwise="sharded models cannot come back whole")


def _watch(module: ModuleType) -> None:
    real = module.DeviceMesh.__init__

    @functools.wraps(real)
    def init(*args: Any, **kwargs: Any) -> None:
        global has_mesh
        has_mesh = True
        real(*args, **kwargs)

    module.DeviceMesh.__init__ = init
