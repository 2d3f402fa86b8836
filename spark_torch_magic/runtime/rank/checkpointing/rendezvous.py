"""Waits for the ranks that must save a sharded checkpoint together, and gives up when one of them cannot come.

Each rank has a key in the agent's store, where it puts an `_Arrival`. Rank 0 replaces them all with one `_Decision`.
"""

from __future__ import annotations

import contextlib
import math
import os
import pickle
import queue
import time
import traceback
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

from ...protocol.checkpoint_requests import AwaitRanks
from ...system.torch_versions import read_without_waiting
from ...torch_internals import core
from ..groups import groups
from ..patches import torch_collectives, torch_meshes
from ..uplink import current, uplink

_TRANSFER_TIMEOUT = timedelta(minutes=30)
_LONGEST_PAUSE = 0.02
_ASKING_INTERVAL = 0.25
_ANSWER_TIMEOUT = 5.0
# How long to wait with no kernel to say whether the others will come. If it has died, they come from their SIGTERM
# handlers.
_TIMEOUT_WITHOUT_KERNEL = 60.0


class _Arrival(NamedTuple):
    """Says that a rank is in `save_checkpoint`, and after how many optimizer steps."""

    steps: int
    is_updating: bool


class _Decision(NamedTuple):
    """Rank 0's answer: the reason why nothing is saved, or else the store prefix and members of the group to make."""

    refusal: str
    prefix: str = ""
    members: tuple[int, ...] = ()


def wait_for_members(connection: uplink.Uplink, members: list[int], calls: int) -> Any:
    """Wait for the members, and return a gloo group of them. Raises if one cannot come.

    Returns None if rank 0 has saved without this rank. `calls` counts this rank's calls of `save_checkpoint`.
    """
    from torch.distributed import PrefixStore

    if groups.store_address is None:
        raise RuntimeError("These ranks do not use the job's store. Save `full_tensor()` of each DTensor.")
    store = groups.connect_to_store(groups.store_address, f"checkpoints/{current.task.id}", _TRANSFER_TIMEOUT)
    try:
        store.set(
            str(connection.rank), pickle.dumps(_Arrival(torch_meshes.sharded_steps[current.task.id], _is_updating()))
        )
        decision = (
            _follow(store, connection, members, calls) if connection.rank else _lead(store, connection, members, calls)
        )
    finally:
        with contextlib.suppress(RuntimeError):  # An Interrupt may have cut the connection.
            store.set(str(connection.rank), "")
    if decision is None:
        return None
    if decision.refusal:
        raise RuntimeError(decision.refusal)
    place, size = decision.members.index(connection.rank), len(decision.members)
    return groups.side_group(PrefixStore(decision.prefix, store), place, size, _TRANSFER_TIMEOUT)


def _read(store: Any, rank: int) -> Any:
    data = read_without_waiting(store, str(rank))
    return pickle.loads(data) if data else None


def _lead(store: Any, connection: uplink.Uplink, members: list[int], calls: int) -> _Decision:
    """On rank 0: wait for all members to arrive, and post the decision to each."""

    def present() -> dict[int, _Arrival]:
        return {rank: slot for rank in members if isinstance(slot := _read(store, rank), _Arrival)}

    def absent() -> list[int]:
        return sorted(members - present().keys())

    refusal = _wait(connection, calls, lambda: not absent(), absent)
    here = present()
    decision = _Decision(refusal or _check_same_step(here), os.urandom(8).hex(), tuple(members))
    for rank, arrival in here.items():
        store.compare_set(str(rank), pickle.dumps(arrival), pickle.dumps(decision))
    return decision


def _follow(store: Any, connection: uplink.Uplink, members: list[int], calls: int) -> _Decision | None:
    """On any other rank: wait for rank 0's decision."""

    def decided() -> _Decision | None:
        return slot if isinstance(slot := _read(store, connection.rank), _Decision) else None

    refusal = _wait(connection, calls, decided, lambda: [rank for rank in members if _read(store, rank) is None])
    return decided() or (_Decision(refusal) if refusal else None)


def _wait(connection: uplink.Uplink, calls: int, is_over: Callable[[], object], absent: Callable[[], list[int]]) -> str:
    """Wait until `is_over`, and meanwhile ask the kernel whether the absent ranks can still come.

    Returns the reason to give up, or "" if there is nothing more to wait for. It polls, so that signal handlers can
    run.
    """
    began = asked_at = time.monotonic()
    alone_since = math.inf
    while not is_over():
        now = time.monotonic()
        time.sleep(min((now - began) / 10, _LONGEST_PAUSE))
        if now < asked_at + _ASKING_INTERVAL:
            continue
        request = AwaitRanks(tuple(absent()), torch_collectives.group_uses()[0], calls, now - began)
        try:
            answer = connection.ask(request, min(now - began, _ANSWER_TIMEOUT)).value
        except queue.Empty:
            answer = None
        except RuntimeError as error:
            alone_since = min(alone_since, now)
            answer = str(error) if now > alone_since + _TIMEOUT_WITHOUT_KERNEL else None
        if answer is not None:
            return str(answer)
        asked_at = time.monotonic()
    return ""


def _is_updating() -> bool:
    """Whether we are in a signal handler that has interrupted one of torch's optimizers as it changes the weights."""
    codes = (frame.f_code for frame, _ in traceback.walk_stack(None))
    prefixes = core.WEIGHT_UPDATE_PREFIXES
    return any("torch/optim/" in code.co_filename and code.co_name.startswith(prefixes) for code in codes)


def _check_same_step(here: dict[int, _Arrival]) -> str:
    """The reason not to save if the ranks' shards are from different optimizer steps, and otherwise ""."""
    remedy = "Save at the same point of the loop on every rank. A signal handler can set a flag for that."
    for rank, arrival in here.items():
        if arrival.is_updating:
            return f"Nothing was saved: rank {rank} is halfway through an optimizer step. {remedy}"
        if arrival.steps != here[0].steps:
            return (
                f"Nothing was saved: the shards are from different optimizer steps. Rank 0 has taken {here[0].steps}, "
                f"and rank {rank} has taken {arrival.steps}. {remedy}"
            )
    return ""
