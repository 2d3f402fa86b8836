"""An outermost `resumable` loop with the loops inside it: counts their iterations, and takes their checkpoints."""

from __future__ import annotations

import hashlib
import itertools
import math
import os
import pickle
import time
import weakref
from types import FrameType
from typing import Any

from ...protocol.messages import CheckpointPolicy
from ...system.checkpoint_folder import FINISHED, RESUMABLE
from ..groups.peers import PeerGone, Peers
from ..uplink import current, uplink
from . import call_sites, loops
from .loops import END, Loop
from .ownership import Ownership
from .restoring import Mismatch
from .resumption import Resumption
from .saver import Saver, warn_of_long_wait
from .state import State, is_model
from .stops import StopHandler
from .streams import Streams
from .timing import AccumulationWatch, ScoreWatch
from .unsaved import UnsavedValues
from .writing import Snapshot

_DEFAULT_INTERVAL = 600.0
_WAIT_AFTER_AN_ERROR = 30.0  # For the checkpoint that is being written.
_ITERATIONS_BEFORE_NOTICES = 8  # The first save may be long in coming.
_FIRST_ITERATIONS_NOTED = 32  # Of the outermost loop, in case an inner loop first comes in one of them.


class Nest:
    """The loops that are running, outermost first. Checkpoints are taken once a new iteration's item is fetched.

    If the state has an optimizer, an inner loop takes checkpoints only once it has made a step. So there is none in a
    validation loop, whose resume would skip the training before it.
    """

    def __init__(self, policy: CheckpointPolicy, frames: list[FrameType], iterable: Any, given: dict[str, Any]) -> None:
        task, variables = current.task, call_sites.variables(frames)
        self.loops: list[Loop] = []
        self.is_open = True
        self._policy = policy
        self._take_number(call_sites.site_of(frames), given)
        self._follows, task.last_finished_loop = task.last_finished_loop, None
        self._code = call_sites.fingerprint(frames[-1].f_code)
        self._peers = Peers(f"{RESUMABLE}/{next(task.counters['peers'])}")
        self._state = State(self._peers.size)
        self._ownership = Ownership(self._state, variables)
        self._training_sites: set[object] = set()
        self._iterations = self._saved_iterations = self._resumed_iterations = 0
        self._iterations_between_saves = math.inf
        self._run_id = os.urandom(4).hex()
        self._has_nothing_left = self._has_half_an_iteration = False
        self._resumption: Resumption | None = None
        self._scores: ScoreWatch | None = None
        self._stops: StopHandler | None = None
        self._saver: Saver | None = None
        self._accumulation = AccumulationWatch()
        self._unsaved: UnsavedValues | None = UnsavedValues(frames[-1], iterable, given, self._state, self._ownership)

    def _take_number(self, site: object, given: dict[str, Any]) -> None:
        """Number the task's outermost loops. One that is tried again after an exception keeps its number."""
        task, models = current.task, [weakref.ref(each) for each in given.values() if is_model(each)]
        last_site, self._number, last_models = task.last_loop or (None, -1, [])
        if site != last_site or task.last_finished_loop is not None:
            self._number += 1
        if (
            site == last_site
            and task.last_finished_loop is not None
            and self._number == 1
            and models == last_models != []
        ):
            uplink.notify_or_print(
                "A resumable loop runs again with the same model, so each pass keeps checkpoints of its own. Wrap "
                "the loop around it in resumable too, and give that one the state."
            )
        task.last_loop = site, self._number, models

    def enter(
        self, iterable: Any, every: int | float | None, given: dict[str, Any], frames: list[FrameType]
    ) -> tuple[Loop, Any]:
        """Start a loop, or resume it. Returns it and its first item, or END."""
        outer, depth = self.loops[-1] if self.loops else None, len(self.loops)
        own = {f"loop {depth}": iterable} | {f"loop {depth} {name}": each for name, each in given.items()}
        streams = Streams(call_sites.variables(frames) | own, outer.streams if outer else None)
        loop = Loop(iterable, outer.inner_loops if outer else 0, streams, every or (outer.every if outer else None))
        loop.site = call_sites.site_of(frames)
        self.loops.append(loop)
        names = self._ownership.add(given, [each.ordinal for each in self.loops[1:]])
        if outer is None:
            names += self._start()
        else:
            outer.inner_loops, outer.inner_names = outer.inner_loops + 1, outer.inner_names + names
            outer.item_label  # noqa: B018  Taken now, before the iteration can change the item.
        self._accumulation.watch(self._state.optimizers)
        if (resumption := self._resumption) is not None and resumption.leads_through(self.loops):
            self._begin_saving(loop)
            item = resumption.enter(self.loops, names)
            if resumption.is_over:
                self._end_resumption(resumption)
            loop.progress = self._accumulation.progress()
            return loop, item
        if outer is None or loop.site in self._training_sites or not self._state.optimizers:
            self._begin_saving_if_possible(loop)
        loop.begin()
        return loop, self.next_item(loop)

    def _end_resumption(self, resumption: Resumption) -> None:
        self._resumption, self._has_nothing_left = None, resumption.has_nothing_left
        current.take_score()  # The code that ran again has reported it with other weights.
        current.task.counters["reports"] = itertools.count(resumption.record["reports"])
        if self._unsaved is not None and self._peers.rank == 0 and self.loops[-1].done and not self._has_nothing_left:
            for notice in self._unsaved.notices_at_resume():
                uplink.notify_or_print(notice)

    def _start(self) -> list[str]:
        """Open the folder, and find the checkpoint to resume from. Returns the names of the values that it adopted."""
        saver = self._saver = Saver(self._policy, f"{RESUMABLE} {self._number}", self._peers)
        checkpoint = saver.find_start()
        self._stops = StopHandler(self._peers, saver)
        if self._policy.metric:
            self._scores = ScoreWatch(self._peers, saver, maximize=self._policy.maximize)
        if checkpoint is None:
            return []
        manifest = checkpoint.manifest
        shared = self._find_shared_streams() if manifest["ranks"] < self._peers.size else set()
        resumption = self._resumption = Resumption(saver.folder, checkpoint, self._state, self._peers, shared)
        if self._follows != manifest["follows"] and self._peers.rank == 0:
            raise Mismatch(resumption.label, "the resumable loop before this one has trained differently since")
        resumption.is_from_other_code = manifest["code"] != self._code
        self._run_id = manifest["run"]
        self._iterations = self._saved_iterations = self._resumed_iterations = resumption.record["turns"]
        return self._ownership.adopt_again(resumption.record["adopted"])

    def _find_shared_streams(self) -> set[str]:
        states = self.loops[0].streams.capture().items()
        digests = {(name, hashlib.sha256(pickle.dumps(each)).digest()) for name, each in states}
        return {name for name, _ in set.intersection(*self._peers.agree("streams", digests))}

    def _begin_saving_if_possible(self, loop: Loop) -> None:
        """A checkpoint must be able to fetch the outer loops' items again, and a resume must have reached its place."""
        for outer in self.loops[:-1]:
            outer.has_inner_loop = True
        if self._resumption is None and all(each.is_noted for each in self.loops[:-1]):
            self._begin_saving(loop)
            self._iterations += loop.done

    def _begin_saving(self, loop: Loop) -> None:
        assert self._stops is not None
        for each in self.loops:
            each.saves, each.has_saving_inner_loop = True, each is not loop
        if (every := loop.every) is not None or len(self.loops) == 1:
            self._iterations_between_saves = every if type(every) is int else math.inf
            self._stops.interval = math.inf if type(every) is int else every or _DEFAULT_INTERVAL
        if loop.site not in self._training_sites:
            self._training_sites.add(loop.site)
            self._require_equal("lengths", loop.length)

    def _require_equal(self, topic: str, iterations: int | None) -> None:
        counts = self._peers.agree(topic, iterations, while_waiting=warn_of_long_wait)
        if (other := next((rank for rank, each in enumerate(counts) if each != counts[0]), None)) is not None:
            raise ValueError(
                f"Ranks save together, so resumable needs the same number of iterations on each, and rank 0 has "
                f"{counts[0]} where rank {other} has {counts[other]}. Even them out, as a shard's loader does."
            )

    def end_iteration(self, loop: Loop) -> None:
        del self.loops[self.loops.index(loop) + 1 :]  # Inner loops whose iterators are still held.
        if self._resumption is not None and loop.saves:
            self._resumption.refuse_missing_loop()
        if not loop.saves and self._accumulation.has_stepped_since(loop.progress):
            self._begin_saving_if_possible(loop)
        loop.done += 1
        if loop.saves and not loop.has_saving_inner_loop:
            self._iterations += 1
            self._accumulation.end_iteration(loop.progress)
            if self._iterations == self._resumed_iterations + _ITERATIONS_BEFORE_NOTICES:
                self._point_out_unsaved()
        if self._state.gradient_orders:
            self._state.stop_recording()

    def next_item(self, loop: Loop) -> Any:
        """Fetch a loop's next item, or END, and take a checkpoint if one is due."""
        self._has_half_an_iteration = self._has_half_an_iteration and loop is not self.loops[0]
        if loop.inner_names:
            self._drop_inner_state(loop)
        first_iterations = _FIRST_ITERATIONS_NOTED if loop is self.loops[0] else 1
        is_noted = loop.has_inner_loop or loop.done < first_iterations
        item = self._pass_boundary(loop, is_noted) if loop.saves else loop.fetch(is_noted=is_noted)
        loop.progress = self._accumulation.progress()
        return item

    def _pass_boundary(self, loop: Loop, is_noted: bool) -> Any:
        stops, scores = self._stops, self._scores
        assert stops is not None
        unsaved_iterations = self._iterations - self._saved_iterations
        is_due = stops.requests.pass_boundary() or unsaved_iterations >= self._iterations_between_saves
        is_best = scores is not None and scores.pass_boundary(stops.requests.boundaries)
        # An outer loop leaves it to the next inner one, whose state and first item are then in the checkpoint.
        is_innermost, is_whole = not loop.has_saving_inner_loop, not self._accumulation.is_accumulating
        is_saved = is_innermost and (is_best or (is_due and is_whole))
        if (item := loop.fetch(is_noted=is_noted or is_saved)) is END:
            if loop.length is None and len(self.loops) > 1:
                self._require_equal("iterations", loop.done)
            return END
        if is_innermost and is_whole:
            stops.note_chance_to_save()
        if is_saved:
            self._save_between_iterations(stops, is_whole=is_whole)
        if scores is not None and is_innermost:
            scores.begin_iteration()
        return item

    def _point_out_unsaved(self) -> None:
        if self._unsaved is not None and self._peers.rank == 0:
            for notice in self._unsaved.notices(self._iterations - self._resumed_iterations):
                uplink.notify_or_print(notice)

    def _drop_inner_state(self, loop: Loop) -> None:
        names, loop.inner_names = loop.inner_names, []
        if self._ownership.drop(names) and self._scores is not None:
            self._scores.take()  # It was that model's.

    def leave(self, loop: Loop, *, is_cut_short: bool) -> None:
        """End an inner loop. Its state stays until its outer loop's iteration ends."""
        self._has_half_an_iteration = self._has_half_an_iteration or (is_cut_short and loop.saves)
        if loop in self.loops[1:]:
            del self.loops[self.loops.index(loop) :]
            if loop.inner_names:
                self._drop_inner_state(loop)

    def _save_between_iterations(self, stops: StopHandler, *, is_whole: bool) -> None:
        """Without `is_whole`, gradients are waiting for a step, so the checkpoint is kept only for its score."""
        assert self._saver is not None
        saver, reasons = self._saver, stops.requests.take_reasons() - {"", "timer"} if is_whole else set()
        if reasons:
            stops.begin_last_save()
        places = [each.place() for each in self.loops]
        self._save(places, loops.describe(places), None, is_for_resuming=is_whole)
        if reasons:
            saver.wait()
            if saver.error is None and self._peers.rank == 0:
                uplink.notify_or_print(
                    f"Saved {saver.newest} before stopping, {loops.describe(places)}. A rerun goes on from there."
                )
            stops.carry_out(reasons)

    def _save(self, places: list[loops.Place], where: str, ending: str | None, *, is_for_resuming: bool = True) -> None:
        assert self._saver is not None
        self._saver.make_way()
        self._saved_iterations = self._iterations if is_for_resuming else self._saved_iterations
        self._point_out_unsaved()
        pickles, traits, tensors = self._state.capture(self._state.values)
        record = {"state": pickles, "traits": traits, "places": places, "turns": self._iterations, "ending": ending}
        record["owners"] = {name: self._ownership.owners[name] for name in pickles}
        record["reports"] = reports = next(current.task.counters["reports"])
        current.task.counters["reports"] = itertools.count(reports)
        record["adopted"] = dict(self._ownership.adopted)
        details = {"kind": RESUMABLE, "ranks": self._peers.size, "place": where, "code": self._code}
        details |= {"run": self._run_id, "follows": self._follows}
        score = self._scores.take() if self._scores else None
        self._saver.start(Snapshot(tensors, record, where, score, details), is_for_resuming=is_for_resuming)

    def finish(self, ending: str) -> None:
        """Save the checkpoint of an outermost loop that has ended, by "break" or at its "end"."""
        loop, saver, stops = self.loops[0], self._saver, self._stops
        assert saver is not None
        assert stops is not None
        if ending == "break" and stops.was_terminated:  # For the user's SIGTERM handler, so there is more to do.
            return None
        if ending == "break" and self._has_half_an_iteration:
            return self.say_unfinished("after an exception")
        if not self._has_nothing_left:
            if ending == "break":
                self.end_iteration(loop)
            if loop.inner_names:
                self._drop_inner_state(loop)
            stops.begin_last_save()
            self._save([loop.final_place()], FINISHED, ending)
            saver.wait()
            if (error := saver.error) is not None:
                failure = f"The loop has ended, but its last checkpoint was not saved: {str(error).rstrip('.')}."
                if not current.task.returns_values:  # Otherwise an error would lose the trained model as well.
                    raise (PeerGone if isinstance(error, PeerGone) else OSError)(f"{failure} {saver.last_good}")
                uplink.notify_or_print(f"{failure} Keep what the job brings back.")
        current.task.last_finished_loop = f"{self._run_id} {self._iterations}"
        return None

    def say_unfinished(self, how: str) -> None:
        uplink.notify_or_print(f"A resumable loop was left {how}, so its end was not saved. A rerun goes on with it.")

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
            if self._unsaved is not None:
                self._unsaved.close()
            self._unsaved = None  # It holds the user's frame.
            self._state.drop(list(self._state.values))
            self._peers.leave()
            if self._saver is not None:
                self._saver.abandon()
                self._saver.folder.close()
            if self._stops is not None:
                self._stops.requests.close()
                self._stops.close()
