"""A runner without processes, for the view's tests to fill by hand."""

import threading
import time
from concurrent.futures import Future

from spark_torch_magic.job.record.job_record import JobRecord, RankState, Status
from spark_torch_magic.job.record.logs import RankLog
from spark_torch_magic.job.runner.pauses import Pauses
from spark_torch_magic.runtime.protocol.messages import Phase

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
FIGURE = {"text/plain": "<Figure size 640x480 with 1 Axes>", "image/png": PIXEL}


class FakeJob:
    def __init__(self, ranks=2, obeys_cancel=True, log_limit=1 << 30):
        states = [RankState(rank, RankLog(log_limit), "node", "cpu", phase="running") for rank in range(ranks)]
        self.record = self.state = JobRecord(1, "Cell In[5]", states, status=Status.RUNNING, stage=Phase.RUNNING)
        self.pauses = Pauses(self.record)
        self.calls, self.is_left_running = [], False
        self._obeys_cancel = obeys_cancel
        self.ended, self.launched = threading.Event(), Future()
        self.launched.set_result(None)

    def say(self, rank, text):
        self.state.ranks[rank].log.append(text if isinstance(text, bytes) else text.encode())

    def end(self, status=Status.SUCCEEDED):
        for rank in self.state.ranks:
            if rank.phase == "running":
                rank.phase = "finished" if status is Status.SUCCEEDED else "stopped"
        self.state.ended_at = time.monotonic()
        self.state.status = status
        self.ended.set()

    def fail(self, rank, why):
        self.state.failed_rank, self.state.failure = rank, why
        self.state.ranks[rank].phase = "failed"

    def cancel(self):
        self.calls.append("cancel")
        if self._obeys_cancel:
            self.end(Status.CANCELLED)

    def finish(self):
        self.record.is_finishing = True

    def interrupt(self, acknowledgement):
        self.record.interrupted = acknowledgement
        self.cancel()

    def kill(self):
        self.calls.append("kill")
        self.end(Status.CANCELLED)

    def wait(self, timeout=None):
        return self.ended.wait(timeout)

    def stacks(self):
        return {rank.rank: "in <backward>" if rank.rank == 1 else "in all_reduce" for rank in self.state.ranks}


def until(condition, timeout=20):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)
    return result


class FakeShell:
    """Stands for IPython in a kernel that offers no hook for clicks."""

    def __init__(self):
        self.kernel = object()
        self.display_pub = self
        self.published = []

    def publish(self, data, metadata, transient, update=False):
        self.published.append(data)


class Clock:
    def __init__(self, monkeypatch):
        self.now = time.monotonic()
        monkeypatch.setattr(time, "monotonic", lambda: self.now)

    def sleep(self, seconds):
        self.now += seconds + 1e-6
