"""Gives a sweep's trial an MLflow run of its own, inside the one that the notebook has open."""

from __future__ import annotations

import pickle
from typing import Any

from ...cell import open_trackers
from ...runtime.rank.tracking.remote_calls import describe_error
from ..record.job_record import JobRecord
from ..record.trials import Trial

_ENDINGS = {"succeeded": "FINISHED", "failed": "FAILED"}


class NestedRun:
    """One trial's run. `open_runs` is the notebook's, with this run in place of its parent."""

    def __init__(self, open_runs: dict[str, dict[str, Any]], record: JobRecord, trial: Trial) -> None:
        self.open_runs, self._record, self._run_id = open_runs, record, ""
        self._values = {name: str(value) for name, value in trial.params.items()}
        if not (parent := open_runs.get("mlflow")) or not parent["id"]:
            return
        # With no run at all if this fails, since the trials' metrics would be mixed up in the parent.
        self.open_runs = {name: facts for name, facts in open_runs.items() if name != "mlflow"}
        try:
            self.open_runs["mlflow"] = parent | self._start(parent, trial)
        except Exception as error:  # Whatever the server or its store raises.
            record.notify(f"MLflow could not start this trial's run, so it logs nothing there: {describe_error(error)}")

    def _start(self, parent: dict[str, Any], trial: Trial) -> dict[str, Any]:
        from mlflow import MlflowClient

        uri = open_trackers.mlflow_places[parent["key"]].uri
        self._client = client = MlflowClient(uri)
        experiment, tags = pickle.loads(parent["run"]).info.experiment_id, {"mlflow.parentRunId": parent["id"]}
        tags |= {f"sweep.{name}": value for name, value in self._values.items()}
        run = client.create_run(experiment, tags=tags, run_name=f"trial {trial.number}")
        self._run_id = run.info.run_id
        return open_trackers.describe_mlflow_run(uri, run)

    def end(self) -> None:
        status = str(self._record.status)
        try:
            if self._run_id:
                # Only now, since MLflow would refuse the code's own parameter of the same name.
                for name in self._values.keys() - self._client.get_run(self._run_id).data.params.keys():
                    self._client.log_param(self._run_id, name, self._values[name])
                self._client.set_tag(self._run_id, "status", status)  # MLflow has no status for a pruned run.
                self._client.set_terminated(self._run_id, _ENDINGS.get(status, "KILLED"))
        except Exception as error:
            self._record.notify(f"MLflow could not end this trial's run: {describe_error(error)}")
