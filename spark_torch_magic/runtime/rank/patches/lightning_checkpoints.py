"""Lightning: what a `ModelCheckpoint` saves is copied to the job's checkpoint folder, and `fit` resumes from there.

Left alone it would stay on an executor's disk, and a restart would train from the beginning.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from ...system.storage import is_url
from ..uplink import current, uplink
from . import trainer_files
from .patching import expect_parameters, when_imported
from .trainer_series import START_AFRESH, Series, Training, following, wrapping

_HOW_TO_SAVE = "Give it a ModelCheckpoint with a local `dirpath` or none, and without save_weights_only."


@dataclass
class _Fit:
    """A call of `fit` whose checkpoints are copied."""

    trainer: Any
    series: Series
    last_saved: object = None  # By which callback, and where in the loop.


_fit: _Fit | None = None


def install() -> None:
    for package in ("lightning.pytorch", "pytorch_lightning"):
        when_imported(package, _patch, otherwise="a Trainer's checkpoints do not reach --checkpoint-dir")


def _patch(module: ModuleType) -> None:
    trainer_class, saver_class = module.Trainer, module.callbacks.ModelCheckpoint
    real_fit, real_run = trainer_class.fit, trainer_class._run_stage
    real_save, real_load = saver_class._save_checkpoint, saver_class.load_state_dict
    expect_parameters(real_fit, "model", "ckpt_path")
    expect_parameters(real_save, "trainer", "filepath")

    def savers(trainer: Any) -> list[Any]:
        return [each for each in trainer.callbacks if isinstance(each, saver_class)]

    @functools.wraps(real_fit)
    def fit(self: Any, *args: Any, **kwargs: Any) -> Any:
        global _fit
        # The tuner's own calls of `fit` train nothing that lasts.
        is_trial = self.fast_dev_run or any(getattr(each, "_early_exit", False) for each in self.callbacks)
        if current.task.checkpoints is None or is_trial or _fit is not None:
            return real_fit(self, *args, **kwargs)
        call = inspect.signature(real_fit).bind(self, *args, **kwargs)
        model, given = call.arguments["model"], call.arguments.get("ckpt_path")
        training = Training(
            "lightning",
            model,
            self.world_size,
            dict(getattr(model, "hparams", {})),
            step=lambda: self.global_step,
            # "last" means the newest, and an executor's disk may not have that.
            has_own_start=given not in (None, "last") or self._checkpoint_connector._user_managed,
            asks_for_newest=given == "last",
            how_to_save="" if any(map(_saves_whole, savers(self))) else _HOW_TO_SAVE,
        )
        with following(training) as series, contextlib.ExitStack() as stack:
            if series and series.resumed:
                call.arguments["ckpt_path"] = series.resume_path
                load = functools.partial(_load_own_copy, self.strategy, series.resume_path)
                stack.enter_context(wrapping(self.strategy, "load_checkpoint", load))
            _fit = _Fit(self, series) if series else None
            try:
                return real_fit(*call.args, **call.kwargs)
            finally:
                _fit = None

    @functools.wraps(real_run)
    def run_stage(self: Any) -> Any:
        if _fit and _fit.trainer is self and self.training and _fit.series.resumed:
            _complete_resume(self, _fit.series, savers(self))
        return real_run(self)

    @functools.wraps(real_save)
    def save_checkpoint(self: Any, trainer: Any, filepath: str) -> None:
        # After an exception, the ranks may be anywhere in a step.
        if _fit is None or _fit.trainer is not trainer or trainer.interrupted or is_url(str(filepath)):
            real_save(self, trainer, filepath)
        else:
            _save_and_copy(_fit, self, filepath, lambda: real_save(self, trainer, filepath))

    @functools.wraps(real_load)
    def load_state_dict(self: Any, state_dict: dict[str, Any]) -> None:
        is_ours = _fit and _fit.series.resumed and self in _fit.trainer.callbacks
        real_load(self, _moved(state_dict, self.dirpath) if is_ours else state_dict)

    trainer_class.fit, trainer_class._run_stage = fit, run_stage
    saver_class._save_checkpoint, saver_class.load_state_dict = save_checkpoint, load_state_dict


def _load_own_copy(strategy: Any, copy: str, real: Any, path: Any, *args: Any, **options: Any) -> Any:
    """Have a strategy load this rank's copy. The sharding ones would broadcast rank 0's path, on another disk."""
    if path != copy:
        return real(path, *args, **options)
    if options.get("weights_only", False) is None:
        options["weights_only"] = False  # Or any object among the hyperparameters would stop a restart.

    def broadcast(send: Any, obj: Any, *args: Any, **kwargs: Any) -> Any:
        return obj if obj is path else send(obj, *args, **kwargs)

    with wrapping(strategy, "broadcast", broadcast):
        return real(path, *args, **options)


def _saves_whole(saver: Any) -> bool:
    return bool(saver.save_top_k or saver.save_last) and not (saver.save_weights_only or is_url(str(saver.dirpath)))


def _key(saver: Any, path: str) -> str:
    return f"{saver.state_key} {os.path.relpath(path, saver.dirpath)}"


def _best_paths(saver: Any) -> list[str]:
    """The files that a callback will still name when training has ended."""
    paths = [saver.best_model_path, *(saver.best_k_models if saver.save_top_k > 0 else ())]
    return [path for path in dict.fromkeys(paths) if path and not is_url(path)]


def _save_and_copy(fit: _Fit, saver: Any, filepath: str, save: Callable[[], None]) -> None:
    trainer = fit.trainer
    position = saver, trainer.global_step, trainer.fit_loop.epoch_progress.total.processed, trainer.state.stage
    if position == fit.last_saved and filepath == saver.last_model_path:  # A duplicate of the file just before it.
        save()
        return
    fit.last_saved = position
    path = Path(fit.series.from_rank_0(filepath))  # A metric in the name may differ between ranks.
    before = trainer_files.stamps(path)
    save()
    if writer := getattr(trainer.strategy.checkpoint_io, "_executor", None):  # AsyncCheckpointIO's one thread.
        writer.submit(lambda: None).result()
    savers = (each for each in trainer.checkpoint_callbacks if hasattr(each, "best_k_models"))
    fit.series.copy(
        path,
        before,
        _key(saver, filepath),
        needs=[_key(each, best) for each in savers for best in _best_paths(each)],
        is_resumable=not saver.save_weights_only,
        stops=bool(trainer.should_stop),
    )


def _moved(state: dict[str, Any], dirpath: str) -> dict[str, Any]:
    """A callback's state, with its paths in `dirpath`. Lightning forgets the best score if the folder has changed.

    It does change, with each executor's working folder and with each of a logger's versions.
    """
    if (old := state.get("dirpath")) is None or is_url(str(old)) or is_url(str(dirpath)):
        return state

    def move(path: str) -> str:
        return path and os.path.join(dirpath, os.path.relpath(path, old))

    paths = {name: move(state[name]) for name in ("best_model_path", "kth_best_model_path", "last_model_path")}
    scores = {move(path): score for path, score in state["best_k_models"].items()}
    return {**state, **paths, "dirpath": dirpath, "best_k_models": scores}


def _complete_resume(trainer: Any, series: Series, savers: list[Any]) -> None:
    """Check what Lightning has restored, and add what it has not: the best files, and a decision to stop early."""
    assert series.resumed is not None
    if trainer.global_step != (step := series.resumed.manifest["step"]):
        raise RuntimeError(
            f"{series.label} is of step {step}, but Lightning would go on from step {trainer.global_step}. "
            f"LearningRateFinder and BatchSizeFinder cause that: call a Tuner before `fit` instead. {START_AFRESH}"
        )
    trainer.should_stop = trainer.should_stop or series.had_stopped
    for key, path in series.from_rank_0([(_key(each, path), path) for each in savers for path in _best_paths(each)]):
        is_restored = series.restore(key, Path(path), on_every_node=False)
        if trainer.is_global_zero and not (is_restored or os.path.exists(path)):
            uplink.notify(f"ModelCheckpoint names {path}, which is not among the checkpoints that were copied.")
