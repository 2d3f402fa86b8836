"""The warm process learns the libraries that ranks import, where a fork cannot tell the difference.

A scout, which is a throwaway fork, imports them first. Only what it found harmless is imported for good.
"""

from __future__ import annotations

import logging
import os
import pickle
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection

from ..rank.patches.lightning import RANK_READERS
from ..system import log, preload, process_settings, processes, wire
from ..system.environment import RANK_VARIABLES

# These probe accelerators or hold native state in ways that a scout cannot see.
_NEVER = {"deepspeed", "jax", "jaxlib", "keras", "tensorflow", "tf_keras", "mpi4py", "pyspark", "grpc"}
# What these draw names a session in telemetry or a link in a terminal, makes an example for a docstring, is replaced
# by a seed at once, or is a key that a fork must share.
_HARMLESS_DRAWS = {"diffusers", "huggingface_hub", "transformers", "rich", "scipy", "sklearn"}
_HARMLESS_DRAWS |= {"multiprocess", "multiprocessing"}
_DRAW_FOR_OTHERS = ("random", "secrets", "uuid", "importlib", "_frozen_importlib", "_frozen_importlib_external")


def _package(module: str) -> str:
    return module.partition(".")[0]


def _load(module: str) -> None:
    """Hides from `preload` those reads of a rank's variables that each rank corrects after the fork."""
    real_get = os.environ.get

    def get(key: str, default: object = None) -> object:
        is_corrected = key in RANK_VARIABLES and sys._getframe(1).f_globals.get("__name__") in RANK_READERS
        return default if is_corrected else real_get(key, default)

    vars(os.environ)["get"] = get
    try:
        preload.load(module)
    finally:
        del vars(os.environ)["get"]


def _count_draws() -> list[str]:
    """Return a list that gets the name of each package that uses `random` or the system's source. For a scout only."""
    packages: list[str] = []

    def counted(real: Callable[..., object]) -> Callable[..., object]:
        def draw(*args: object, **kwargs: object) -> object:
            frame = sys._getframe(1)
            while frame.f_back and _package(frame.f_globals.get("__name__", "")) in _DRAW_FOR_OTHERS:
                frame = frame.f_back
            if (package := _package(frame.f_globals.get("__name__", ""))) not in _HARMLESS_DRAWS:
                packages.append(package)
            return real(*args, **kwargs)

        return draw

    for name, function in list(vars(random).items()):
        if isinstance(getattr(function, "__self__", None), random.Random) and name != "getstate":
            setattr(random, name, counted(function))
    vars(os)["urandom"] = vars(random)["_urandom"] = counted(os.urandom)  # numpy seeds through the second.
    return packages


def _process_state() -> object:
    """What an import may change for the whole process."""
    streams = []
    if numpy_random := sys.modules.get("numpy.random"):
        streams.append(pickle.dumps(numpy_random.get_state()))
    if torch := sys.modules.get("torch"):
        streams.append(torch.get_rng_state().tolist())
    settings = repr(process_settings.read_changed()), process_settings.read_limits(), os.getcwd()
    return streams, settings, logging.root.level, list(logging.root.handlers)


class Learner:
    """Takes the modules that ranks had to import, has a scout try them, and imports those that it approves."""

    def __init__(self, in_scout: Callable[[], None]) -> None:
        self._in_scout = in_scout
        self._refused = set(_NEVER)
        self._wanted: list[str] = []
        self._approved: deque[str] = deque()
        self.connections: list[Connection] = []  # To the scout, while there is one.

    @property
    def has_work(self) -> bool:
        return bool(self._approved or (self._wanted and not self.connections))

    def want(self, modules: Iterable[str]) -> None:
        self._wanted = list(dict.fromkeys([*self._wanted, *modules]))

    def step(self, scout_answered: bool) -> None:
        """Do one short piece of work, so that a job never waits for more than one import."""
        if scout_answered:
            self._hear_scout()
        elif self._approved:
            _load(self._approved.popleft())
        elif self.has_work:
            self._send_scout()

    def _send_scout(self) -> None:
        self._wanted = [
            name for name in self._wanted if name not in sys.modules and _package(name) not in self._refused
        ]
        if self._wanted:
            ours, theirs = wire.pair()
            with theirs:
                processes.fork(lambda: self._scout(theirs))
            self.connections = [ours]

    def _hear_scout(self) -> None:
        with self.connections.pop() as scout:
            try:
                approved, offender, harm = scout.recv()
            except (EOFError, OSError):
                approved, offender, harm = [], None, ""
                self._refused.update(map(_package, self._wanted))  # One of them crashed it.
        log.debug(f"learning {len(approved)} modules" + (f", but never {offender}: {harm}" if offender else ""))
        self._approved.extend(approved)
        self._wanted = [name for name in self._wanted if name not in set(approved)]
        if offender:
            self._refused.add(offender)

    def _scout(self, report: Connection) -> None:
        processes.die_with_parent()
        processes.take_name("scout")
        os.nice(10)
        self._in_scout()
        files, printed, draws = preload.open_files(), os.fstat(2).st_size, _count_draws()
        for position, name in enumerate(self._wanted):
            if name in sys.modules:
                continue
            loaded, before = set(sys.modules), _process_state()
            _load(name)
            harms = {
                "starts a thread or CUDA": not preload.is_safe_to_fork(),
                "opens a file or socket, which every rank would share": preload.open_files() - files,
                "prints, which a warm run would not show": os.fstat(2).st_size != printed,
                "depends on the rank": preload.reads_rank_variables(),
                f"draws random numbers, which every rank would share, in {sorted(set(draws))}": draws,
                "changes the process, also for jobs that never import it": _process_state() != before,
                "imports a refused package": self._refused.intersection(map(_package, sys.modules.keys() - loaded)),
            }
            if harm := next(filter(harms.get, harms), None):
                approved = [each for each in self._wanted[:position] if _package(each) != _package(name)]
                report.send((approved, _package(name), f"{name} {harm}"))
                return
        report.send((self._wanted, None, ""))
