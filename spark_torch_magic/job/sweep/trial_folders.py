"""A sweep's `--checkpoint-dir`, from which a rerun goes on.

trial-0003/   that trial's own checkpoint folder
              trial.json     its row, and the steps that Optuna was told
              again-ID/      its checkpoint folder instead, once it has had to start afresh
              best/          only for the best trial: results.json, and each rank's values
"""

from __future__ import annotations

import contextlib
import functools
import json
import re
import secrets
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, NamedTuple

from ...cell.sweep_plan import SweepPlan
from ...errors import LaunchError
from ...runtime.system.checkpoint_folder import CheckpointFolder
from ...runtime.system.storage import OUTAGE_PATIENCE, Result, retrying
from ..record.trials import SweepRecord, Trial
from ..runner import stored_results
from .trial_runner import Results

FORMAT = 1
_TRIAL_FOLDER = re.compile(r"trial-(\d{4,9})")
Definitions = Sequence[tuple[str, str, bool]]


class StoredTrial(NamedTuple):
    """A trial as an earlier run left it."""

    row: Trial
    key: str  # The same in each of its runs, and in no other trial's.
    steps: dict[int, float]
    subfolder: str = ""  # Of the trial's folder, for its checkpoints.

    def afresh(self) -> StoredTrial:
        """Return the same trial with nothing done, and a subfolder in which its code finds no checkpoint."""
        return StoredTrial(Trial(self.row.number, self.row.params), self.key, {}, f"again-{secrets.token_hex(4)}")


class TrialFolders:
    """Reads and writes a sweep's progress. A store that is down is waited for, until `is_stopped`."""

    def __init__(
        self,
        folder: CheckpointFolder,
        plan: SweepPlan,
        sweep: SweepRecord,
        notify: Callable[[str], None],
        is_stopped: Callable[[], bool],
    ) -> None:
        self.given, self._storage, self._sweep = folder.policy.given, folder.storage, sweep
        self._plan, self._notify, self._is_stopped = plan, notify, is_stopped
        self.next_number = 0  # Above that of any folder, whatever it holds.

    def checkpoint_location(self, trial: StoredTrial) -> str:
        return f"{self._storage.location.rstrip('/')}/{_name(trial.row.number)}/{trial.subfolder}".rstrip("/")

    def read(self) -> list[StoredTrial]:
        """Return the stored trials, in order of number."""
        names = self._patiently(self._storage.list)
        numbers = sorted(int(match[1]) for name in names if (match := _TRIAL_FOLDER.fullmatch(name)))
        self.next_number = max(numbers, default=-1) + 1
        return [trial for number in numbers if (trial := self._read_trial(number))]

    def _read_trial(self, number: int) -> StoredTrial | None:
        try:
            stored = json.loads(self._patiently(lambda: self._storage.read(f"{_name(number)}/trial.json")))
            if stored["format"] > FORMAT:
                raise LaunchError(f"{self.given} has a sweep of a newer spark_torch_magic. Upgrade to resume it.")
            if (goal := stored["goal"]) != [self._sweep.metric, self._sweep.maximize]:
                was = f"--{'maximize' if goal[1] else 'minimize'} {goal[0]}" if goal[0] else "no metric"
                raise LaunchError(f"{self.given} has a sweep with {was}. Use the same, or another --checkpoint-dir.")
            row = Trial.load(
                stored["trial"] | {"number": number, "job": 0, "params": self._plan.from_stored(stored["values"])}
            )
            return StoredTrial(row, stored["key"], dict(stored["steps"]), stored["subfolder"])
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (KeyError, TypeError, ValueError):
            return self._notify(f"{self.given}/{_name(number)}/trial.json is damaged, so that trial starts afresh.")

    def write(self, trial: StoredTrial) -> None:
        goal, row = [self._sweep.metric, self._sweep.maximize], trial.row
        stored = {
            "format": FORMAT,
            "goal": goal,
            "key": trial.key,
            "values": self._plan.for_storing(row.params),
            "trial": row.export(),
            "steps": [*trial.steps.items()],
            "subfolder": trial.subfolder,
        }
        self._write_json(f"{_name(row.number)}/trial.json", stored)

    def write_results(self, number: int, results: Results, wanted: Sequence[str]) -> None:
        """Store a trial's results. `wanted` describes what was asked for."""

        def copy(source: IO[bytes], target: IO[bytes]) -> None:
            source.seek(0)
            shutil.copyfileobj(source, target, 1 << 20)
            source.seek(0)

        self.remove_results(number)
        for rank, returned in results.by_rank.items():
            if returned.file:
                name = f"{_name(number)}/best/{stored_results.file_of(rank)}"
                fill = functools.partial(copy, results.files[returned.file])
                self._patiently(functools.partial(self._storage.write, name, fill))
        ranks = stored_results.describe_ranks(results.by_rank)
        index = {"format": FORMAT, "wanted": wanted, "definitions": self._plan.definitions, "ranks": ranks}
        self._write_json(f"{_name(number)}/best/results.json", index)

    def read_results(self, number: int, wanted: Sequence[str]) -> Results | None:
        """Fetch a trial's results. None if it has none, or if other names are wanted now, or a class has changed."""
        folder = f"{_name(number)}/best"
        with contextlib.suppress(FileNotFoundError, KeyError, ValueError), tempfile.TemporaryDirectory() as copies:
            index = json.loads(self._patiently(lambda: self._storage.read(f"{folder}/results.json")))
            numbering = _renumber([tuple(each) for each in index["definitions"]], self._plan.definitions)
            if index["wanted"] != list(wanted) or numbering is None:
                return None
            by_rank = stored_results.read_ranks(index["ranks"])
            names = [each.file for each in by_rank.values() if re.fullmatch(r"result-\d+\.bin", each.file)]
            for name in names:
                self._patiently(functools.partial(self._storage.fetch, f"{folder}/{name}", Path(copies, name)))
            return Results(by_rank, {name: Path(copies, name).open("rb") for name in names}, numbering)
        return None

    def remove_results(self, number: int) -> None:
        for name in ("best/results.json", "best"):  # First what makes them count.
            self._patiently(functools.partial(self._storage.remove, f"{_name(number)}/{name}"))

    def _write_json(self, name: str, value: object) -> None:
        self._patiently(lambda: self._storage.write(name, lambda file: file.write(json.dumps(value).encode())))

    def _patiently(self, action: Callable[[], Result]) -> Result:
        return retrying(action, self._notify, lambda seconds: self._is_stopped() or seconds > OUTAGE_PATIENCE)


def _name(number: int) -> str:
    return f"trial-{number:04}"


def _renumber(then: Definitions, now: Definitions) -> list[int | None] | None:
    """Find each stored definition among this run's. A function may have been edited, but a class may not."""
    exact = {each: index for index, each in enumerate(now)}
    if any(each[2] and each not in exact for each in then):
        return None
    names = [name for name, _, _ in now]
    return [exact.get(each, names.index(each[0]) if names.count(each[0]) == 1 else None) for each in then]
