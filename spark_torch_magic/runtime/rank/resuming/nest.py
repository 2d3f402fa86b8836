"""An outermost `resumable` loop with the loops inside it: counts their turns, and takes their checkpoints."""

from __future__ import annotations

import hashlib
import math
import os
import pickle
import time
import weakref
from collections.abc import Callable
from typing import Any

from ...protocol.messages import CheckpointPolicy
from ..groups.peers import PeerGone, Peers
from ..uplink import current, uplink
from . import loops
from . import state as kinds
from .loops import END, Loop
from .restoring import Mismatch
from .resumption import Resumption
from .saver import Saver
from .stops import StopHandler
from .streams import Streams, is_generator
from .timing import AccumulationWatch, ScoreWatch, warn_of_long_wait
from .writing import Snapshot

KIND = "resumable"
_DEFAULT_INTERVAL = 600.0
_WAIT_AFTER_AN_ERROR = 30.0  # For the checkpoint that is being written.


class Nest:
    """The loops that are running, outermost first. Checkpoints are taken once a new turn's item is fetched."""

    def __init__(self, policy: CheckpointPolicy, variables: dict[str, Any]) -> None:
        task = current.task
        self.loops: list[Loop] = []
        self.is_open = True
        self._has_nothing_left = False
        self._number = next(task.counters["resumable"])
        self._follows, task.last_finished_loop = task.last_finished_loop, None
        self._peers = Peers(f"{KIND}/{self._number}/{next(task.counters['peers'])}")
        self._state = kinds.State(self._peers.size)
        self._owners: dict[str, list[int]] = {}  # For each value, the ordinals of the inner loops that it came with.
        self._adopted: dict[
            str, str
        ] = {}  # Values that an inner loop brought and that outlive it, and their variables.
        self._streams = Streams(variables)
        self._older = {name: _reference(each) for name, each in variables.items() if kinds.can_restore_in_place(each)}
        self._dropped: list[Callable[[], Any]] = []
        self._checked_lengths: set[tuple[int, ...]] = set()
        self._turns = self._saved_turns = 0
        self._turns_between_saves = math.inf
        self._run_id = os.urandom(4).hex()
        self._policy = policy
        self._resumption: Resumption | None = None
        self._scores: ScoreWatch | None = None
        self._stops: StopHandler | None = None
        self._accumulation = AccumulationWatch()
        self._saver: Saver | None = None

    def enter(self, iterable: Any, every: int | float | None, given: dict[str, Any]) -> tuple[Loop, Any]:
        """Start a loop, or resume it. Returns it and its first item, or END."""
        outer = self.loops[-1] if self.loops else None
        own = {f"loop {len(self.loops)}": iterable} | {f"loop {len(self.loops)} {k}": v for k, v in given.items()}
        streams = Streams(own, outer.streams if outer else self._streams)
        loop = Loop(iterable, outer.inner_loops if outer else 0, streams, every or (outer.every if outer else None))
        self.loops.append(loop)
        if outer:
            outer.inner_loops, outer.has_inner_loop = outer.inner_loops + 1, True
            outer.item_label  # noqa: B018  Taken now, before the turn can change the item.
        names = self._add_state(given, outer)
        self._check_lengths(loop)
        if outer is None:
            names += self._start()
        assert self._stops is not None
        self._accumulation.watch(self._state.optimizers)
        self._set_pace(loop.every)
        if (resumption := self._resumption) is None:
            loop.begin()
            return loop, self.next_item(loop)
        item = resumption.enter(self.loops, names)
        if resumption.is_over:
            self._resumption, self._has_nothing_left = None, resumption.has_nothing_left
            current.take_score()  # The code that ran again has reported it with other weights.
        self._accumulation.begin_turn()
        return loop, item

    def _start(self) -> list[str]:
        """Open the folder, and find the checkpoint to resume from. Returns the names of the values that it adopted."""
        saver = self._saver = Saver(self._policy, f"{KIND} {self._number}", self._peers)
        checkpoint, best = saver.find_start()
        self._stops = StopHandler(self._peers, saver)
        if self._policy.metric:
            self._scores = ScoreWatch(self._peers, best, maximize=self._policy.maximize)
        if checkpoint is None:
            return []
        shared = self._find_shared_streams() if checkpoint.manifest["ranks"] < self._peers.size else set()
        resumption = self._resumption = Resumption(saver.folder, checkpoint, self._state, self._peers, shared)
        if self._follows != checkpoint.manifest["follows"] and self._peers.rank == 0:
            raise Mismatch(resumption.label, "the resumable loop before this one has trained differently since")
        self._run_id, self._turns = checkpoint.manifest["run"], resumption.record["turns"]
        self._saved_turns = self._turns
        for name, variable in resumption.record["adopted"].items():
            if (value := self._older.get(variable, lambda: None)()) is not None and name not in self._state.values:
                self._adopted[self._state.add(name, value)], self._owners[name] = variable, []
        return list(self._adopted)

    def _find_shared_streams(self) -> set[str]:
        states = self.loops[0].streams.capture().items()
        digests = {(name, hashlib.sha256(pickle.dumps(each)).digest()) for name, each in states}
        return {name for name, _ in set.intersection(*self._peers.agree("streams", digests))}

    def _add_state(self, given: dict[str, Any], outer: Loop | None) -> list[str]:
        """Take a loop's values, and return the names of those that last only for this turn of its outer loop."""
        names = []
        for keyword, value in given.items():
            if is_generator(value) or any(value is each for each in self._state.values.values()):
                continue
            variable = next((name for name, get in self._older.items() if outer and get() is value), None)
            name = self._state.add(keyword, value)
            self._owners[name] = [] if variable else [each.ordinal for each in self.loops[1:]]
            if variable and self._resumption:
                raise Mismatch(self._resumption.label, f"only this code's loop has `{keyword}`")
            if variable:
                self._adopted[name] = variable
                continue
            names.append(name)
            if any(get() is value for get in self._dropped):
                uplink.notify_or_print(
                    f"`{keyword}` outlives the inner loop that it is given to, so a finished run will not restore it. "
                    "Give it to the outermost resumable."
                )
        if outer:
            outer.inner_names += names
        return names

    def _check_lengths(self, loop: Loop) -> None:
        if (site := tuple(each.ordinal for each in self.loops)) not in self._checked_lengths:
            self._checked_lengths.add(site)
            lengths = self._peers.agree("lengths", loop.length, while_waiting=warn_of_long_wait)
            if (other := next((rank for rank, each in enumerate(lengths) if each != lengths[0]), None)) is not None:
                raise ValueError(
                    f"Ranks save together, so resumable needs the same number of turns on each, and rank 0 has "
                    f"{lengths[0]} where rank {other} has {lengths[other]}. Even them out, as a shard's loader does."
                )

    def _set_pace(self, every: int | float | None) -> None:
        assert self._stops is not None
        if every is not None or len(self.loops) == 1:
            self._turns_between_saves = every if type(every) is int else math.inf
            self._stops.interval = math.inf if type(every) is int else every or _DEFAULT_INTERVAL

    def end_turn(self, loop: Loop) -> None:
        del self.loops[self.loops.index(loop) + 1 :]  # Inner loops whose iterators are still held.
        if self._resumption is not None:
            self._resumption.refuse_missing_loop()
        loop.done += 1
        if not loop.inner_loops:
            self._turns += 1
            self._accumulation.end_turn()
        if self._state.gradient_orders:
            self._state.stop_recording()

    def next_item(self, loop: Loop) -> Any:
        """Fetch a loop's next item, or END, and take a checkpoint if one is due."""
        stops, scores = self._stops, self._scores
        assert stops is not None
        is_due = stops.requests.pass_boundary() or self._turns - self._saved_turns >= self._turns_between_saves
        # An outer loop leaves it to the next inner one, whose state and first item are then in the checkpoint.
        can_save = not (self._accumulation.is_accumulating or loop.inner_loops)
        if loop.inner_names:
            self._drop_inner_state(loop)
        if scores is not None:
            is_due = scores.pass_boundary(stops.requests.boundaries) or is_due
        item = loop.fetch(is_noted=(is_due and can_save) or loop.has_inner_loop or not loop.done)
        if item is not END:
            if can_save:
                stops.note_chance_to_save()
            if is_due and can_save:
                self._save_between_turns(stops)
            if scores is not None:
                scores.begin_turn()
            self._accumulation.begin_turn()
        return item

    def _drop_inner_state(self, loop: Loop) -> None:
        values = (self._state.values[name] for name in loop.inner_names)
        self._dropped = [_reference(each) for each in values if kinds.is_stateful(each)]
        self._state.drop(loop.inner_names)
        loop.inner_names = []
        if self._scores is not None and any(kinds.is_model(get()) for get in self._dropped):
            self._scores.take()  # It was that model's.

    def leave(self, loop: Loop) -> None:
        """End an inner loop. Its state stays until its outer loop's turn ends."""
        if loop in self.loops[1:]:
            del self.loops[self.loops.index(loop) :]
            if loop.inner_names:
                self._drop_inner_state(loop)

    def _save_between_turns(self, stops: StopHandler) -> None:
        assert self._saver is not None
        saver, reasons = self._saver, stops.requests.take_reasons() - {"", "timer"}
        if reasons:
            stops.begin_last_save()
        places = [each.place() for each in self.loops]
        self._save(places, loops.describe(places), ending=None)
        if reasons:
            saver.wait()
            if saver.error is None and self._peers.rank == 0:
                uplink.notify_or_print(
                    f"Saved {saver.newest} before stopping, {loops.describe(places)}. A rerun goes on from there."
                )
            stops.carry_out(reasons)

    def _save(self, places: list[loops.Place], where: str, ending: str | None) -> None:
        assert self._saver is not None
        self._saver.make_way()
        self._saved_turns = self._turns
        pickles, traits, tensors = self._state.capture(self._state.values)
        record = {
            "state": pickles,
            "traits": traits,
            "owners": {name: self._owners[name] for name in pickles},
            "adopted": dict(self._adopted),
            "places": places,
            "turns": self._turns,
            "ending": ending,
        }
        details = {
            "kind": KIND,
            "ranks": self._peers.size,
            "place": where,
            "run": self._run_id,
            "follows": self._follows,
        }
        self._saver.start(Snapshot(tensors, record, where, self._scores.take() if self._scores else None, details))

    def finish(self, ending: str) -> None:
        """Save the checkpoint of an outermost loop that has ended, by "break" or at its "end"."""
        loop, saver, stops = self.loops[0], self._saver, self._stops
        assert saver is not None
        assert stops is not None
        if ending == "break" and stops.was_terminated:  # For the user's SIGTERM handler, so there is more to do.
            return
        if not self._has_nothing_left:
            if ending == "break":
                self.end_turn(loop)
            if loop.inner_names:
                self._drop_inner_state(loop)
            stops.begin_last_save()
            self._save([loop.final_place()], "finished", ending)
            saver.wait()
            if (error := saver.error) is not None:
                failure = f"The loop has ended, but its last checkpoint was not saved: {str(error).rstrip('.')}."
                if not current.task.returns_values:  # Otherwise an error would lose the trained model as well.
                    raise (PeerGone if isinstance(error, PeerGone) else OSError)(f"{failure} {saver.last_good}")
                uplink.notify_or_print(f"{failure} Keep what the job brings back.")
        current.task.last_finished_loop = f"{self._run_id} {self._turns}"

    def stop(self, why: str) -> bool:
        """Ask for a last checkpoint, from another thread. Returns whether the kernel will hear of the outcome."""
        if (stops := self._stops) is not None:
            stops.stop(why)
        return stops is not None

    def forget_in_child(self) -> None:
        """In a forked child, which must neither save nor outlive SIGTERM."""
        self.is_open = False
        if self._stops is not None:
            self._stops.restore_handler()

    def close(self) -> None:
        """Let a checkpoint that is being written finish, and release everything. Nothing new is saved."""
        if not self.is_open:
            return
        self.is_open, current.task.loop = False, None
        try:
            if (saver := self._saver) is not None:
                saver.outage_patience, deadline = 0, time.monotonic() + _WAIT_AFTER_AN_ERROR
                saver.wait(lambda: time.monotonic() > deadline)
        finally:
            self._accumulation.close()
            self._state.drop(list(self._state.values))
            self._peers.leave()
            if self._saver is not None:
                self._saver.folder.close()
            if self._stops is not None:
                self._stops.requests.close()
                self._stops.close()


def _reference(value: Any) -> Callable[[], Any]:
    """A weak reference if there can be one, so that a model which the user replaces is freed."""
    return weakref.ref(value) if hasattr(type(value), "__weakref__") else lambda: value
