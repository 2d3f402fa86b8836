"""Transformers: a `Trainer`'s checkpoints are copied to the job's checkpoint folder, and `train` resumes from there.

Left alone they would stay on the executors' disks, each with its part, and a restart would train from the beginning.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import json
from pathlib import Path
from types import ModuleType
from typing import Any

from ..uplink import current, uplink
from . import trainer_files
from .patching import expect_parameters, when_imported
from .trainer_series import Series, Training, following, wrapping

_HOW_TO_SAVE = 'Set save_strategy to "steps" or "epoch", without save_only_model.'
_SETTINGS = ("learning_rate", "weight_decay", "per_device_train_batch_size", "gradient_accumulation_steps", "seed")


def install() -> None:
    when_imported("transformers.trainer", _patch, otherwise="a Trainer's checkpoints do not reach --checkpoint-dir")


def _patch(module: ModuleType) -> None:
    real = module.Trainer.train
    expect_parameters(real, "resume_from_checkpoint", "trial")
    expect_parameters(module.Trainer._save_checkpoint, "model")

    @functools.wraps(real)
    def train(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (policy := current.task.checkpoints) is None:
            return real(self, *args, **kwargs)
        call, options = inspect.signature(real).bind(self, *args, **kwargs), self.args
        if call.arguments.get("trial") is not None:  # A restart would draw other values for each.
            uplink.notify(f"The trials of a hyperparameter search keep no checkpoints in {policy.given}.")
            return real(self, *args, **kwargs)
        training = Training(
            "transformers",
            self.model,
            options.world_size,
            {name: getattr(options, name) for name in _SETTINGS},
            step=lambda: 0 if self.state is earlier_state else self.state.global_step,
            # True means the newest, and an executor's disk may not have that.
            has_own_start=call.arguments.get("resume_from_checkpoint") not in (None, True),
            asks_for_newest=call.arguments.get("resume_from_checkpoint") is True,
            how_to_save=_HOW_TO_SAVE if options.save_strategy == "no" or options.save_only_model else "",
        )
        earlier_state = self.state  # Each call makes a new one.
        with following(training) as series, contextlib.ExitStack() as stack:
            if series:
                if options.save_total_limit and Path(options.output_dir).resolve() == Path(policy.location).resolve():
                    raise ValueError(
                        f"save_total_limit would delete the job's checkpoints, since output_dir is {policy.given} "
                        "too. Choose another output_dir."
                    )
                if series.resumed:
                    call.arguments["resume_from_checkpoint"] = series.resume_path
                    _restore_best_so_far(self, series)
                _follow(self, series, stack)
            return real(*call.args, **call.kwargs)

    module.Trainer.train = train


def _path(trainer: Any, step: int) -> Path:
    return Path(trainer.args.output_dir, f"checkpoint-{step}")


def _best(trainer: Any) -> Path | None:
    """The folder of the best evaluation. `best_model_checkpoint` lags on a rank that has a disk of its own."""
    state = trainer.state
    if step := getattr(state, "best_global_step", None):
        return _path(trainer, step)
    return Path(state.best_model_checkpoint) if state.best_model_checkpoint else None


def _follow(trainer: Any, series: Series, stack: contextlib.ExitStack) -> None:
    """Wrap a trainer's methods until `stack` closes."""
    before: trainer_files.Stamps = {}

    def save(real: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal before
        before = trainer_files.stamps(_path(trainer, trainer.state.global_step))
        return real(*args, **kwargs)

    def on_save(real: Any, *args: Any, **kwargs: Any) -> Any:
        """Copy after the callbacks, which may add files. A save on SIGTERM, which ranks time apart, has none."""
        control, state = real(*args, **kwargs), trainer.state
        path, best = _path(trainer, state.global_step), (_best(trainer), state.best_model_checkpoint)
        series.copy(
            path,
            before,
            path.name,
            needs=[Path(each).name for each in best if each],
            is_resumable=not trainer.args.save_only_model,
            stops=control.should_training_stop and state.global_step < state.max_steps,
        )
        return control

    def start(real: Any, *args: Any, **kwargs: Any) -> Any:
        """Skip all epochs of a run that had ended. Within an epoch, the Trainer would take one step too many."""
        position, state = real(*args, **kwargs), trainer.state
        has_ended = series.resumed and (series.had_stopped or state.global_step >= state.max_steps)
        return (state.num_train_epochs, 0) if has_ended else position

    def finalize(real: Any, *args: Any, **kwargs: Any) -> Any:
        """Give each node the best model. One with a disk of its own would only warn, and keep the last weights."""
        if trainer.args.load_best_model_at_end and (best := series.from_rank_0(trainer.state.best_model_checkpoint)):
            path = Path(trainer.args.output_dir, Path(best).name)
            if series.restore(path.name, path, on_every_node=True):
                trainer.state.best_model_checkpoint = str(path)
        return real(*args, **kwargs)

    stack.enter_context(wrapping(trainer, "_save_checkpoint", save))
    stack.enter_context(wrapping(trainer.callback_handler, "on_save", on_save))
    stack.enter_context(wrapping(trainer, "_init_training_state", start))
    stack.enter_context(wrapping(trainer, "_finalize_training", finalize))
    if series.resumed and not hasattr(trainer, "_init_training_state"):
        uplink.notify("This version of Transformers may take one more step if it resumes a run that had ended.")


def _restore_best_so_far(trainer: Any, series: Series) -> None:
    """Put the best checkpoint back in `output_dir`, and name it there. The Trainer would drop one that has gone."""
    file = Path(series.resume_path, "trainer_state.json")
    state = json.loads(file.read_text())
    if not (best := series.from_rank_0(state.get("best_model_checkpoint"))):
        return
    path = Path(trainer.args.output_dir, Path(best).name)
    if not series.restore(path.name, path, on_every_node=True):
        uplink.notify(f"The best checkpoint so far, {path.name}, is not among those that were copied.")
        return
    file.unlink()  # It may be a link to the stored one.
    file.write_text(json.dumps(state | {"best_model_checkpoint": str(path)}))
