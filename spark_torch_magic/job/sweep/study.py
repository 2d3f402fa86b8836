"""Has an Optuna study sample a sweep's values, and judge which trials to prune."""

from __future__ import annotations

import secrets
from collections.abc import Collection, Iterable
from typing import Any

import optuna
from optuna.distributions import CategoricalDistribution
from optuna.trial import TrialState

from ...cell.sweep_plan import Params, SweepPlan
from ..record.trials import SweepRecord, Trial
from .trial_folders import StoredTrial

_STATES = {"succeeded": TrialState.COMPLETE, "pruned": TrialState.PRUNED}
_KEY = "spark_torch_magic.trial"  # A user attribute, by which a resumed sweep knows the trials that a study has.
_STARTUP_TRIALS = 3
_KEPT_PERCENT = 25  # The median lets most trials through once the sampler has found a good region.
_WARM_UP_SHARE = 0.1  # Of a whole trial's steps. The first values say more about the start than about the settings.


class Study:
    """The user's study, or one of our own. Only the sweep's thread uses it."""

    def __init__(self, plan: SweepPlan, sweep: SweepRecord, seed: int | None) -> None:
        self.is_exhausted = False  # Its sampler has nothing more to try.
        self._sweep, self._prunes = sweep, plan.prunes
        self._study = plan.study or _create(sweep.maximize, seed)
        listed = {name: CategoricalDistribution(list(dict.fromkeys(each))) for name, each in plan.choices.items()}
        self._space = {name: (listed | plan.distributions)[name] for name in plan.names}
        self._running: dict[int, Any] = {}
        self._has_warm_up, self._last_step = plan.study is None, 0

    def could_sample(self, params: Params) -> bool:
        """Whether these values lie in the search space."""
        try:
            self._frozen(params, TrialState.FAIL)
        except (KeyError, TypeError, ValueError):
            return False
        return params.keys() == self._space.keys()

    def add_finished(self, finished: Iterable[StoredTrial]) -> None:
        """Add an earlier run's trials, unless the study has them."""
        known = {each.user_attrs.get(_KEY) for each in self._study.get_trials(False, tuple(_STATES.values()))}
        for trial, key, steps, _ in finished:
            self._last_step = max([self._last_step, *steps])
            if key not in known:
                details = {"value": self._sweep.value(trial), "intermediate_values": steps, "user_attrs": {_KEY: key}}
                self._study.add_trial(self._frozen(trial.params, _STATES[trial.status], **details))

    def close_abandoned(self, keys: Collection[str]) -> None:
        """Fail the study's trials with these keys that a killed run has left running."""
        for each in self._study.get_trials(False, (TrialState.RUNNING,)):
            if each.user_attrs.get(_KEY) in keys:
                self._study.tell(each.number, state=TrialState.FAIL)

    def begin(self, number: int, key: str, params: Params | None) -> Params:
        """Start a trial with these values, or with sampled ones, and return them."""
        if params is None:
            trial = self._study.ask(self._space)
        else:  # Not through the study's queue, where the user may have put trials ahead of it.
            self._study.add_trial(self._frozen(params, TrialState.RUNNING, user_attrs={_KEY: (mark := _new_mark())}))
            running = self._study.get_trials(False, (TrialState.RUNNING,))
            trial = optuna.Trial(
                self._study, next(each._trial_id for each in running if mark in each.user_attrs.values())
            )
        trial.set_user_attr(_KEY, key)
        self._running[number] = trial
        return params or {name: trial.params[name] for name in self._space}

    def should_prune(self, number: int, step: int, value: float) -> bool:
        """Report a trial's value at one step, and return whether it has fallen behind."""
        self._running[number].report(value, step)
        self._last_step = max(self._last_step, step)
        is_warming_up = self._has_warm_up and step < _WARM_UP_SHARE * self._last_step
        return self._prunes and not is_warming_up and bool(self._running[number].should_prune())

    def end(self, trial: Trial) -> None:
        value = self._sweep.value(trial) if trial.status == "succeeded" else None
        try:
            self._study.tell(self._running.pop(trial.number), value, _STATES.get(trial.status, TrialState.FAIL))
        except RuntimeError as error:
            # So a grid or brute-force sampler says that it is done, outside of `optimize`. The trial is recorded.
            if "Study.stop" not in str(error):
                raise
            self.is_exhausted = True

    def _frozen(self, params: Params, state: Any, **details: Any) -> Any:
        distributions = {name: self._space[name] for name in params}
        return optuna.trial.create_trial(state=state, params=params, distributions=distributions, **details)


def _new_mark() -> str:
    return secrets.token_hex(8)


def _create(maximize: bool, seed: int | None) -> Any:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(max(verbosity, optuna.logging.WARNING))  # It would announce the study from a thread.
    try:
        return optuna.create_study(
            direction="maximize" if maximize else "minimize",
            sampler=optuna.samplers.TPESampler(seed=seed),
            pruner=optuna.pruners.PercentilePruner(_KEPT_PERCENT, n_startup_trials=_STARTUP_TRIALS),
        )
    finally:
        optuna.logging.set_verbosity(verbosity)
