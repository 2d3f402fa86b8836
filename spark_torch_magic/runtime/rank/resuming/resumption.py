"""Takes a nest of loops back to where a checkpoint was taken, as the user's code starts each of them again."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from ...system.checkpoint_folder import Checkpoint, CheckpointFolder
from ..groups.peers import Peers
from ..uplink import uplink
from . import call_sites, loops
from .loops import END, Loop, Place
from .reading import CheckpointReader
from .restoring import Mismatch, Restorer, list_some, name_difference
from .state import State, is_loader

_STREAM_KEYS = ("at_start", "before_item", "after_item")


class Resumption:
    """One rank's way back to a checkpoint.

    Each outer loop goes to its iteration with the random streams that it began with, so the code up to the inner
    loop does what it did then. The state is restored before that code, and again after it.
    """

    def __init__(
        self, folder: CheckpointFolder, checkpoint: Checkpoint, state: State, peers: Peers, shared_streams: set[str]
    ) -> None:
        self._saved_ranks, self._ranks, self._rank = checkpoint.manifest["ranks"], peers.size, peers.rank
        self._has_same_ranks = self._saved_ranks == peers.size
        self._reader = CheckpointReader(folder, checkpoint, peers.rank if self._has_same_ranks else 0)
        self._restorer = Restorer(self._reader, state, has_same_ranks=self._has_same_ranks)
        self._state = state
        self.label, self.record = self._reader.label, self._restorer.record
        self.is_over = self.has_nothing_left = self.is_from_other_code = False
        self.places: list[Place] = self.record["places"]
        if not self._has_same_ranks and peers.rank < self._saved_ranks:
            self.places = self._reader.record(peers.rank)["places"]
        elif not self._has_same_ranks:  # A new rank keeps its own streams, except those that all ranks share.
            for place in self.places:
                for key in filter(place.get, _STREAM_KEYS):
                    place[key] = {name: each for name, each in place[key].items() if name in shared_streams}

    def refuse_missing_loop(self) -> None:
        raise Mismatch(self.label, f"it is {loops.describe(self.places)}, and this code did not start that inner loop")

    def leads_through(self, nest: list[Loop]) -> bool:
        """Whether the checkpoint is in this loop. An earlier loop of that iteration runs again, like other code."""
        return [each.ordinal for each in nest] == [each["ordinal"] for each in self.places[: len(nest)]]

    def enter(self, nest: list[Loop], names: Collection[str]) -> Any:
        """Take the nest's innermost loop to its place, and return its item there, or END if it is done.

        `names` are those of the state that came with this loop.
        """
        loop, place = nest[-1], self.places[len(nest) - 1]
        saved = [name for name, at in self.record["owners"].items() if at == [each.ordinal for each in nest[1:]]]
        if difference := name_difference(saved, names, "loop"):
            raise Mismatch(self.label, difference)
        others = [name for name in names if not is_loader(self._state.values[name])]
        if len(nest) < len(self.places):
            item = self._go_to(loop, place, is_outermost=len(nest) == 1, must_match=True)
            self._restorer.restore(others, is_last=False)
            loop.streams.restore(place["after_item"])
            return item
        return self._finish(nest, place)

    def _finish(self, nest: list[Loop], place: Place) -> Any:
        loop, ending, is_outermost = nest[-1], self.record["ending"], len(nest) == 1
        is_data, begins_again = loops.is_digest(place["first"]) and not place["has_inner_loop"], False
        if ending == "break" or (ending and is_data and (loop.length == place["done"] or not self._has_same_ranks)):
            item = END
        elif loop.can_share_out(place) and not (self._has_same_ranks and loop.length == place["length"]):
            item = loop.share_out(place, self.label)
        elif not self._has_same_ranks and (is_data or (not is_outermost and loop.length != place["length"])):
            loop.begin_again(place)
            item, begins_again = loop.fetch(is_noted=True), True
        else:
            item = self._go_to(loop, place, is_outermost=is_outermost, must_match=is_outermost and not is_data)
        streams = loop.streams.capture() if item is not END else place["before_item"]
        values = self._state.values
        if difference := name_difference(self.record["state"], values, "loop"):
            raise Mismatch(self.label, difference)
        in_use = [
            name
            for name, value in values.items()
            if is_loader(value) and any(call_sites.reads_from(each.iterable, value) for each in nest)
        ]
        self._restorer.restore([name for name in values if name not in in_use], is_last=True)
        loop.streams.restore(streams | ({} if begins_again else place["after_item"] or {}))
        self.is_over, self.has_nothing_left = True, item is END
        if self._rank == 0:
            self._tell(nest, begins_again)
        return item

    def _go_to(self, loop: Loop, place: Place, *, is_outermost: bool, must_match: bool) -> Any:
        may_grow = is_outermost and (must_match or not loops.is_digest(place["first"]))
        if None not in (loop.length, place["length"]) and loop.length != place["length"] and not may_grow:
            which = "loop" if is_outermost else "inner loop"
            raise Mismatch(
                self.label, f"its {which} had {place['length']:,} iterations, and this one has {loop.length:,}"
            )
        item = loop.go_to(place, self.label)
        if item is END and not self.record["ending"] and not (may_grow and len(self.places) == 1):
            raise Mismatch(self.label, f"it is {loops.describe([place])}, and this loop ends before that iteration")
        for iteration, saved, now in (
            (0, place["first"], loop.first_label),
            (loop.done, place["item"], loop.item_label),
        ):
            if None in (saved, now) or saved == now:
                continue
            if must_match:
                change = "is another one now" if loops.is_digest(saved) else f"was {saved:.60}, and is now {now:.60}"
                raise Mismatch(self.label, f"the item of iteration {iteration + 1:,} {change}")
            uplink.notify_or_print(
                "The first batch after the resume is not the one that was due, so this pass may repeat some rows and "
                "miss others. Either the data or the batch size has changed, or something that orders, splits or "
                "augments it has no seed."
            )
        return item

    def _tell(self, nest: list[Loop], begins_again: bool) -> None:
        if self.has_nothing_left:
            was_cut = self.record["ending"] == "break"
            how = "had ended with a break" if was_cut else "had done all its iterations"
            go_on = " To train on, use a new one too, and first restore load_checkpoint(OLD_FOLDER)." * was_cut
            restored = f"Restored {list_some(self._state.values)} from" if self._state.values else "See"
            uplink.notify_or_print(
                f"Nothing was left to do: the loop {how}. {restored} {self.label}. To start afresh, use a new "
                f"--checkpoint-dir.{go_on}"
            )
        else:
            uplink.notify_or_print(f"Resuming from {self.label}, {loops.describe([each.place() for each in nest])}.")
        if self.record["ending"] and self.is_from_other_code and not self.has_nothing_left:
            uplink.notify_or_print(
                "That run had finished, and its code was different. If this is a new training, stop it, and give it a "
                "new --checkpoint-dir. The finished checkpoint is kept."
            )
        if not self._has_same_ranks:
            again = " The data is divided in another way, so this pass over it begins again." * begins_again
            unequal = self._reader.unequal_tensors
            taken = f" All ranks take rank 0's {list_some(unequal)}, in which they differed." * bool(unequal)
            ranks = f"{self._saved_ranks} rank{'s' * (self._saved_ranks != 1)}"
            uplink.notify_or_print(f"The checkpoint is from {ranks}, and this job has {self._ranks}.{again}{taken}")
