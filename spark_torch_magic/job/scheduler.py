"""Decides when each of this kernel's jobs may launch, and leases it Spark slots and local GPUs.

A job waits for an earlier one that has the same kept ranks, that is still to get slots on the same cluster, or that is
shutting down and has the same GPUs or checkpoint folder. A lease is not exclusive: running jobs may share a GPU.

A waiting job has no thread, and nothing polls for it. It waits for one earlier job, and is looked at again only when
that job's lease changes.
"""

from __future__ import annotations

import math
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Protocol

from ..errors import LaunchError
from ..placement.gang import Placement
from ..runtime.protocol.messages import Phase
from ..runtime.system import devices


@dataclass(eq=False)
class Lease:
    """The GPUs, Spark slots and checkpoint folder that one job uses, from its submission until its ranks are gone."""

    job: int
    placement: Placement
    kept_as: str = ""  # The label of its ranks, if they are kept.
    checkpoints: str | None = None
    deadline: float = math.inf  # When its timeout passes, on the monotonic clock.
    is_queued: bool = False  # Behind another job on the same kept ranks.
    holds_slots: bool = False
    is_stalled: bool = False  # Spark has left it without slots for a while, so it may never fit.
    is_shutting_down: bool = False  # The job has failed, and its other ranks are using their grace period.
    followers: list[Lease] = field(default_factory=list)  # The leases that wait for this one.

    @property
    def is_next_for_slots(self) -> bool:
        """Whether later jobs on its cluster must let it get its slots first.

        Otherwise Spark would start the stages in any order. Later jobs may overtake a stalled barrier stage, but not a
        stalled non-barrier stage: that takes its slots one by one, so two jobs could each hold some and deadlock.
        """
        may_never_fit = self.is_stalled and self.placement.plan.is_barrier
        return not (self.holds_slots or self.is_shutting_down or self.is_queued or may_never_fit)


class Client(Protocol):
    """What the scheduler tells a job that has not launched. Each call returns at once."""

    def wait_behind(self, job: int, phase: Phase) -> None: ...

    def launch(self, notices: list[str]) -> None: ...

    def time_out(self) -> None: ...


class Scheduler:
    """Holds every lease of this process. Any thread may call it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._leases: list[Lease] = []  # In order of submission.
        self._waiting: dict[Lease, Client] = {}
        self._granted: list[Lease] = []
        self._kept: dict[str, Placement] = {}  # Running kept ranks by label. They hold GPUs and slots between jobs.
        self.gpus_used_elsewhere: Callable[[], list[str]] = list  # Lists those of detached processes.
        self._timer: threading.Timer | None = None
        self._timer_due = math.inf

    def submit(self, lease: Lease, client: Client) -> None:
        """Launch a job now, or when its turn comes."""
        with self._lock:
            self._leases.append(lease)
            self._waiting[lease] = client
            self._launch_or_wait(lease)
            if lease in self._waiting and lease.deadline < self._timer_due:
                self._set_timer(lease.deadline)

    def withdraw(self, lease: Lease) -> bool:
        """Keep a waiting job from launching. Returns False if it is not waiting."""
        with self._lock:
            was_waiting = self._waiting.pop(lease, None) is not None
            if not self._waiting:
                self._set_timer(math.inf)
            return was_waiting

    def update(self, lease: Lease, **changes: bool) -> None:
        """Set fields of a lease, and launch the jobs that it no longer holds up."""
        with self._lock:
            vars(lease).update(changes)
            followers, lease.followers = lease.followers, []
            for follower in followers:
                if follower in self._waiting:
                    self._launch_or_wait(follower)

    def release(self, lease: Lease) -> None:
        with self._lock:
            for leases in (self._leases, self._granted):
                if lease in leases:
                    leases.remove(lease)
            self.update(lease)

    def add_kept(self, label: str, placement: Placement) -> None:
        with self._lock:
            self._kept[label] = placement

    def remove_kept(self, label: str) -> None:
        with self._lock:
            self._kept.pop(label, None)

    def choose_gpus(self, placement: Placement) -> None:
        """Give a placement the GPUs that the fewest jobs and kept ranks use. Ties go to the GPUs listed first."""
        choices, plan = placement.gpu_choices, placement.plan
        if not 0 < len(plan.smallest.gpus) < len(choices):
            return
        users = Counter(map(_uuid_of, self.gpus_used_elsewhere()))
        with self._lock:
            in_use = {each.placement for each in self._granted if not each.is_shutting_down} | {*self._kept.values()}
            users.update(gpu for other in in_use for gpu in _gpus_of(other))
            ending = {gpu for each in self._granted if each.is_shutting_down for gpu in _gpus_of(each.placement)}
        ranked = sorted(choices, key=lambda gpu: (users[_uuid_of(gpu)], _uuid_of(gpu) in ending))
        chosen = ranked[: len(plan.gpus)]
        # A plan that is cut down to Spark's free slots keeps its first GPUs.
        placement.use_gpus(chosen if plan.least_nodes else sorted(chosen, key=choices.index))

    def slot_holders(self, lease: Lease) -> tuple[int, ...]:
        """Return the other jobs on a lease's cluster that will give back slots as they end."""
        with self._lock:
            rivals = (other for other in self._granted if _share_cluster(lease, other) and not other.kept_as)
            return tuple(other.job for other in rivals if other.holds_slots)

    def slots_taken(self, lease: Lease) -> int:
        """Count the slots that other jobs and kept ranks hold on a lease's cluster."""
        with self._lock:
            jobs = {other.placement for other in self._granted if _share_cluster(lease, other) and other.holds_slots}
            holders = jobs | {*self._kept_on(lease.placement.cluster).values()}
        return sum(each.plan.nodes for each in holders if each is not lease.placement)

    def describe_kept_slots(self, lease: Lease) -> str:
        """Name the kept ranks that hold slots which a job may be waiting for, and say how to stop them."""
        held = self._kept_on(lease.placement.cluster)
        held.pop(lease.kept_as, None)
        return _describe_kept(held, f"{_slots_of(held)} of Spark's task slots") if held else ""

    def require_slots(self, cluster: object, who: str, needed: int | None = None) -> list[str]:
        """Raise LaunchError if kept ranks leave fewer than `needed` Spark slots free. `who` begins the message.

        Leave `needed` out for a Spark query, which needs one slot. If the slots cannot be counted, a notice is returned
        for a query, and nothing for a job.
        """
        if not (held := self._kept_on(cluster)):
            return []
        taken, slots = _slots_of(held), next(iter(held.values())).slots()
        if slots is not None and slots - taken < (needed or 1):
            raise LaunchError(
                f"{who} needs {needed or 'one'} of Spark's task slots, and there are {slots}. "
                f"{_describe_kept(held, str(taken))}"
            )
        if slots is None and needed is None:
            return [f"{who} may have to wait. " + _describe_kept(held, f"{taken} of Spark's task slots")]
        return []

    def would_fill_cluster(self, placement: Placement) -> bool:
        """Whether these ranks, with those kept already, leave Spark no slot."""
        taken = _slots_of(self._kept_on(placement.cluster))
        return (slots := placement.slots()) is not None and taken + placement.plan.nodes >= slots

    def _launch_or_wait(self, lease: Lease) -> None:
        client = self._waiting[lease]
        obstacle = self._find_obstacle(lease)
        lease.is_queued = obstacle is not None and obstacle[1] is Phase.QUEUED
        if obstacle is not None:
            obstacle[0].followers.append(lease)
            return client.wait_behind(obstacle[0].job, obstacle[1])
        notices = [] if lease.kept_as in self._kept else self.sharing_notices(lease)
        self.withdraw(lease)
        self._granted.append(lease)
        return client.launch(notices)

    def _find_obstacle(self, lease: Lease) -> tuple[Lease, Phase] | None:
        """Return the lease that this one must wait for, and the phase to wait in. It also chooses the lease's GPUs."""
        earlier = self._leases[: self._leases.index(lease)][::-1]
        if lease.kept_as and (ahead := next((each for each in earlier if each.placement is lease.placement), None)):
            return ahead, Phase.QUEUED
        if lease.kept_as in self._kept:
            return None
        if rival := next((each for each in earlier if each.is_next_for_slots and _share_cluster(lease, each)), None):
            return rival, Phase.WAITING_FOR_SLOTS
        self.choose_gpus(lease.placement)
        for other in self._granted:
            shares_folder = lease.checkpoints is not None and other.checkpoints == lease.checkpoints
            if other.is_shutting_down and (shares_folder or _gpus_of(other.placement) & _gpus_of(lease.placement)):
                return other, Phase.WAITING_FOR_ANOTHER_JOB
        return None

    def sharing_notices(self, lease: Lease) -> list[str]:
        """Say with whom a job that is about to launch shares its GPUs."""
        gpus = set(map(_uuid_of, lease.placement.plan.smallest.gpus))
        kept = [label for label, each in self._kept.items() if _gpus_of(each) & gpus]
        notices = [_describe_kept(kept, "memory on this job's GPUs")] if kept else []
        # Spark makes a job wait for the slots of its rivals, so those may be gone by the time it runs.
        others = (each for each in self._granted if each.kept_as not in kept and not _share_cluster(lease, each))
        if jobs := [str(each.job) for each in others if _gpus_of(each.placement) & gpus]:
            notices.append(
                f"Too few GPUs are free, so this job shares with job{'s' * (len(jobs) > 1)} {', '.join(jobs)}. "
                "That is slower, and may run out of memory. To avoid it, wait for those jobs, or pass a lower -n."
            )
        if gpus and gpus & set(map(_uuid_of, self.gpus_used_elsewhere())):
            notices.append(
                "This job shares GPUs with a detached job or detached ranks, and either may run out of memory. "
                "`%torch_attach` lists them."
            )
        return notices

    def _kept_on(self, cluster: object) -> dict[str, Placement]:
        with self._lock:
            return {
                label: each for label, each in self._kept.items() if cluster is not None and each.cluster == cluster
            }

    def _set_timer(self, due: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer, self._timer_due = None, due
        if due < math.inf:
            self._timer = threading.Timer(min(due - time.monotonic(), threading.TIMEOUT_MAX), self._time_out_waiting)
            self._timer.name, self._timer.daemon = "scheduler", True
            self._timer.start()

    def _time_out_waiting(self) -> None:
        with self._lock:
            now = time.monotonic()
            late = [client for lease, client in self._waiting.items() if lease.deadline <= now]
            self._set_timer(min((each.deadline for each in self._waiting if each.deadline > now), default=math.inf))
        for client in reversed(late):
            client.time_out()


def _share_cluster(lease: Lease, other: Lease) -> bool:
    cluster = lease.placement.cluster
    return other is not lease and cluster is not None and other.placement.cluster == cluster


def _uuid_of(gpu: str) -> str:
    """Return one name for a GPU, whether it was given by its index or by the start of its UUID."""
    known = enumerate(devices.machine_gpus())
    return next((uuid for index, uuid in known if gpu == str(index) or uuid.startswith(gpu)), gpu)


def _gpus_of(placement: Placement) -> set[str]:
    return set(map(_uuid_of, placement.plan.gpus))


def _slots_of(held: dict[str, Placement]) -> int:
    return sum(each.plan.nodes for each in held.values())


def _describe_kept(labels: Collection[str], what: str) -> str:
    names = "` and `".join(labels)
    stop = " and ".join(f"`%torch_ranks stop {label}`" for label in labels)
    return f"The kept ranks `{names}` hold {what}. To end them, run {stop}, or close() what keep() gave."


scheduler = Scheduler()
os.register_at_fork(after_in_child=lambda: Scheduler.__init__(scheduler))
