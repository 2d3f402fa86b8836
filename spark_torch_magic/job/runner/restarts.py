"""Writes a job's restarts into its record. A cause is told in one notice, and once in the failed rank's log."""

from __future__ import annotations

from collections.abc import Sequence

from ...errors import DistributeError
from ...runtime.protocol.messages import Raised
from ..diagnosis import diagnosis
from ..record.job_record import JobRecord

_MOST_CHARACTERS = 500


class Restarts:
    """Counts one job's restarts, of which `most` are allowed."""

    def __init__(self, record: JobRecord, most: int) -> None:
        self._record, self._most = record, most
        self._count = 0
        self._last_cause = ""

    def note(self, error: DistributeError, faults: Sequence[diagnosis.Fault]) -> None:
        """Mark the end of a failed attempt, and make the record ready for the next."""
        record, cause = self._record, str(error).partition("\n")[0][:_MOST_CHARACTERS]
        failed, self._count = self._count, self._count + 1
        after = " the same failure." if cause == self._last_cause else f": {cause}"
        record.notify(f"Restart {self._count} of {self._most}, after{after}")
        self._last_cause = cause
        for rank in record.all_ranks:
            rank.end_bars()
            text = "\n" * (rank.log.size > rank.attempt_start)  # Its last line may be unfinished.
            if rank.rank == (record.failed_rank or 0):
                text += f"---- attempt {failed} failed{_not_yet_logged(str(error), faults)}\n"
            rank.log.append(f"{text}---- attempt {self._count} ----\n".encode())
            rank.phase, rank.attempt_start = "starting", rank.log.size
        record.failed_rank, record.stall, record.stopping = None, "", None


def _not_yet_logged(message: str, faults: Sequence[diagnosis.Fault]) -> str:
    """Cut from an error's message what the failed rank has just printed itself: its exception, or its last lines."""
    fault = diagnosis.root_cause(faults) if faults else None
    frames = message.partition("\n\n")[2]
    if type(fault) is Raised and not fault.lost_peer and fault.summary in frames:
        before, _, hint = frames.rpartition(fault.summary)
        return f":\n{before.rstrip()}{hint}"
    return ": " + message.partition("\nIts last lines:")[0]
