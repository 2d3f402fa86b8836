"""Drives a gang by hand, inside a test's kernel, as a job does for its one task."""

import collections

from spark_torch_magic.cell import prepare
from spark_torch_magic.cell.notebook import Notebook, current_shell
from spark_torch_magic.job.record.job_record import JobRecord, RankState
from spark_torch_magic.job.runner.requests import Dispatcher
from spark_torch_magic.job.runner.returned_values import read_values
from spark_torch_magic.placement.choice import place
from spark_torch_magic.runtime.protocol import messages as m
from spark_torch_magic.runtime.protocol.output_events import Output


class HeldGang:
    def __init__(self):
        self.settings = current_shell().magics_manager.registry["TorchDistribute"].settings({})
        self.placement = place(self.settings)
        self.gang = self.placement.open(0)
        self.dispatcher = Dispatcher(self.gang.send)
        self.events = collections.defaultdict(list)  # By task.
        self._submissions = {}

    def run(self, cell, *gather):
        names, notebook = prepare.Names(gather=gather), Notebook(current_shell())
        submission = prepare.from_cell(cell, notebook, names, self.placement.plan, self.settings)
        task = self.gang.run(submission.task, submission.payload)
        self._submissions[task] = submission
        return task

    def of(self, task, kind):
        return [event for event in self.events[task] if isinstance(event, kind)]

    def wait(self, task):
        """Each rank's values, or the summary of its error."""
        self._follow(lambda: len(self.of(task, m.Returned | m.Raised)) == self.placement.plan.world_size)
        returned = {event.rank: event for event in self.of(task, m.Returned)}
        ranks = [RankState(rank, None) for rank in range(self.placement.plan.world_size)]
        submission = self._submissions[task]
        values, _ = read_values(
            submission.task, submission.context, returned, self.gang.folder, JobRecord(0, "", ranks)
        )
        raised = {event.rank: event.summary for event in self.of(task, m.Raised)}
        return [raised.get(rank, each) for rank, each in enumerate(values)]

    def printed(self, task, rank):
        return b"".join(event.data for event in self.of(task, Output) if event.rank == rank).decode()

    def close(self):
        """Returns the ranks' exit codes."""
        self.gang.close()
        self._follow(lambda: self.of(m.WHOLE_GANG, m.Ended))
        self.dispatcher.close()
        self.gang.dispose()
        for submission in self._submissions.values():
            submission.payload.close()
        return [event.code for task in list(self.events) for event in self.of(task, m.Exited)]

    def _follow(self, is_done):
        while not is_done():
            event = self.gang.events.get(timeout=120)
            assert not isinstance(event, m.Lost), event
            self.events[event.task].append(event)
            if isinstance(event, m.Request):
                self.dispatcher.submit(event)
