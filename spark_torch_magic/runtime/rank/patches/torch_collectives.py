"""torch's collectives: remember those that nobody has waited for, so that a rank can finish them before it leaves.

Under torchrun, freeing the process group at exit does that. Our ranks never free theirs: see `exiting.leave`.
"""

from __future__ import annotations

import functools
import gc
import os
import re
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .. import uplink
from .applying import when_imported

# Not send and recv, which gloo drops under torchrun too unless they are waited for.
_COLLECTIVE = re.compile(r"_?(all_?(gather|reduce|to_?all)|reduce|broadcast|gather|scatter|barrier)\w*")
_unfinished: dict[int, Any] = {}  # gloo's `Work` objects, by id.


def install() -> None:
    when_imported("torch.distributed", _patch, otherwise="a rank may leave before its async collectives finish")


def _patch(dist: ModuleType) -> None:
    """Wraps the group's methods. The functions of `torch.distributed` must stay as they are for torch.compile."""
    if not dist.is_available():
        return
    dist.ProcessGroup._get_backend_name, dist.ProcessGroup.allreduce  # noqa: B018  Raises if one has gone.
    for name in filter(_COLLECTIVE.fullmatch, dir(dist.ProcessGroup)):
        setattr(dist.ProcessGroup, name, _recording(getattr(dist.ProcessGroup, name)))
    work_class = dist.distributed_c10d.Work
    real_wait = work_class.wait

    @functools.wraps(real_wait)
    def wait(work: Any, *args: Any, **kwargs: Any) -> Any:
        _unfinished.pop(id(work), None)
        return real_wait(work, *args, **kwargs)

    work_class.wait = wait


def _recording(collective: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(collective)
    def start(group: Any, *args: Any, **kwargs: Any) -> Any:
        work = collective(group, *args, **kwargs)
        if work is not None and _runs_on_gloo(group, args):
            # A work keeps its tensors alive, so those that ended with nobody waiting are let go.
            for key, older in list(_unfinished.items()):
                if not older.is_completed():
                    break
                _unfinished.pop(key, None)
            _unfinished[id(work)] = work
        return work

    return start


def _runs_on_gloo(group: Any, first: Any) -> bool:
    while isinstance(first, list | tuple) and first:
        first = first[0]
    name = group._get_backend_name()
    return bool(name == "gloo" or (name in ("nccl", "undefined") and getattr(first, "is_cpu", False)))


def drain() -> None:
    """Wait for the async collectives that this rank started."""
    # Functional collectives, which DTensor uses, bypass those methods. Their results wait only when first used.
    lazy = getattr(sys.modules.get("torch.distributed._functional_collectives"), "AsyncCollectiveTensor", None)
    for work in [*_unfinished.values(), *(each for each in (gc.get_objects() if lazy else ()) if type(each) is lazy)]:
        try:
            work.wait()
        except RuntimeError:  # As under torchrun, that is no failure: nobody asked for its result.
            uplink.notify(f"Rank {os.environ['RANK']} ended on an async collective that the other ranks never joined.")


os.register_at_fork(after_in_child=_unfinished.clear)
