"""Answers other processes' requests about the jobs that this one runs."""

from __future__ import annotations

import concurrent.futures
from collections.abc import Mapping
from multiprocessing.connection import Connection

from ...errors import DistributeError
from ..runner.control import JobControl
from ..runner.runner import Runner
from .job_socket import Message

_END_PATIENCE = 0.05  # So that a job's end, and that its ranks are gone, mostly come in one reply.
_WAIT_WHILE_QUEUED = 1.0
_PROMPT_FIELDS = ("rank", "number", "kind", "question", "where", "printed")


def answer(runners: Mapping[int, JobControl], request: Message, _: Connection) -> Message:
    """Carry out a request. The reply is empty if the job has ended, and nothing holds it any more."""
    if not isinstance(runner := runners.get(request.get("job", 0)), Runner):
        return {}
    match request["do"]:
        case "follow":
            return _follow(runner, request["wait"])
        case "cancel":
            runner.cancel()
        case "interrupt":
            runner.interrupt("")
        case "kill":
            runner.kill()
        case "finish":
            runner.finish()
        case "answer":
            runner.pauses.answer(request["rank"], request["line"])
        case "stacks":
            return {"stacks": list(runner.stacks().items())}
        case "profile":
            return {"profile": runner.profile(request["seconds"]).export()}
        case other:
            raise DistributeError(f"The spark_torch_magic that runs this job does not know the request {other!r:.40}.")
    return {}


def _follow(runner: Runner, seconds: float) -> Message:
    """Wait this long for the job to end, bring its folder up to date, and describe it."""
    if runner.folder is None:
        return {}
    if seconds:
        concurrent.futures.wait([runner.launched], _WAIT_WHILE_QUEUED)
        concurrent.futures.wait([runner.gone], seconds if runner.record.done else _END_PATIENCE * runner.wait(seconds))
    is_gone = runner.gone.done()
    # The prompts of a job that is not detached are for its own kernel.
    prompts = runner.pauses.waiting.values() if runner.record.is_detached else ()
    return {
        "status": runner.folder.write_and_describe(),
        "is_gone": is_gone,
        "prompts": [{name: getattr(each, name) for name in _PROMPT_FIELDS} for each in prompts],
    }
