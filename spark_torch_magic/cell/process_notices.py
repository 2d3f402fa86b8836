"""Warns when the notebook's process has state that the ranks will not have: seeds, patched modules, variables."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import types
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from pathlib import Path

from ..runtime.protocol.messages import Limits
from ..runtime.protocol.plan import Plan
from ..runtime.system import environment, process_settings
from ..runtime.torch_internals import core
from ..settings import Settings
from . import history, own_modules, replaced_packages, seeding
from .bytecode import references
from .namespace_diff import NamespaceDiff
from .notebook import Notebook
from .submission import WatchedVariable

# Assignments to these need no notice: they are copied to the ranks, or only concern the kernel.
_NEEDS_NO_NOTICE = re.compile(
    r"(torch\.backends\.(cudnn\.(enabled|benchmark|deterministic|allow_tf32)|cuda\.matmul\.allow_tf32)"
    r"|pandas\.options\..*|matplotlib\..*rcParams|os\.environ|sys\.(?!argv).*|(IPython|spark_torch_magic)\..*)"
)
# Prefixes of environment variables that libraries read, with the packages that read them.
_LIBRARY_VARIABLES = {
    "HF_|TRANSFORMERS_|TOKENIZERS_|ACCELERATE_": {"transformers", "datasets", "huggingface_hub", "accelerate", "peft"},
    "WANDB_": {"wandb", "transformers", "lightning"},
    "MLFLOW_": {"mlflow", "transformers", "lightning"},
    "TF_|KERAS_": {"tensorflow", "keras", "tf_keras"},
    "NCCL_|GLOO_|TORCH_|PYTORCH_|CUBLAS_|CUDA_LAUNCH": None,  # Every job.
}
_SET_BY_US = {*environment.RANK_VARIABLES, "CUDA_VISIBLE_DEVICES", "MPLBACKEND", "OMP_NUM_THREADS", "PYTHONUNBUFFERED"}


class ProcessInspection:
    """Compares what a job's code mentions with the state of the notebook's process."""

    def __init__(
        self,
        notebook: Notebook,
        codes: Iterable[types.CodeType],
        modules: Iterable[str],
        text: str,
        diff: NamespaceDiff | None,
    ) -> None:
        """`text` is the source of the job's cell or file. `diff` is given on kept ranks."""
        self._notebook = notebook
        self._diff = diff
        self._text = text
        # What an earlier cell has set on kept ranks is still set.
        self._earlier_text = "\n".join(diff.mirror.texts.values()) if diff else ""
        self._codes = list(codes)
        self._effects = history.read_effects(notebook.cells())
        self._own = own_modules.loaded_for(packages := {name.partition(".")[0] for name in modules if name})
        self._packages = packages | {name.partition(".")[0] for name in self._own}
        self._words = _words_in(self._codes).union(*map(own_modules.words_of, self._own.values()))

    def notices(self, plan: Plan, settings: Settings) -> list[str]:
        """List the notices for a cell or a function. A file gets none: it does not expect the notebook's state."""
        diff, found = self._diff, [*self._module_notices(), *self._torch_notices()]
        found += replaced_packages.notices(self._packages)
        has_earlier_cells = bool(diff and diff.mirror.names)
        if settings.seed is None and not has_earlier_cells and (unseeded := self._left_unseeded()):
            found.append(
                f"The notebook is seeded and this job is not ({', '.join(unseeded)}), so each rank and run draws other "
                "random numbers. Pass --seed N (seed=N), or seed in the code that the ranks run."
            )
        if not plan.shares_files and self._has_called("setrlimit") and "setrlimit" not in self._words:
            found.append("The notebook's resource limits do not reach the executors. Call setrlimit in the cell.")
        found = list(filter(self._is_news, found))
        if diff and has_earlier_cells and not plan.on_spark:
            found += self._environment_notices(diff.mirror.environment)
        return found

    def may_pause(self) -> bool:
        """Whether the code may stop at a breakpoint or ask for input."""
        words = _words_in(self._codes, with_text=False).union(*map(own_modules.words_of, self._own.values()))
        asks = not words.isdisjoint({"breakpoint", "set_trace", "getpass"})
        return asks or any("input" in references(code).reads for code in self._codes)

    def limits(self, plan: Plan) -> Limits:
        """Return the umask and resource limits for the ranks. Executors keep theirs, unless a cell has set them."""
        if not plan.on_spark or (plan.shares_files and self._has_called("setrlimit")):
            return process_settings.read_limits()
        return Limits(process_settings.read_umask() if self._has_called("umask") else None)

    def watched_variables(self, plan: Plan, settings: Settings, open_runs: Iterable[str]) -> dict[str, WatchedVariable]:
        """Find the notebook's environment variables that the job may read, but that are not sent to the executors."""
        if not plan.on_spark:
            return {}
        cells, inherited = "\n".join(self._notebook.cells()), _inherited_environment()
        prefixes = self._library_prefixes()
        sent = {
            *settings.env,
            *_SET_BY_US,
            *environment.FORWARDED_VARIABLES,
            *environment.assigned_in(f"{self._earlier_text}\n{self._text}"),
        }
        # The kernel calls open trackers itself, so the ranks do not need their variables.
        tracker_prefixes = tuple(f"{library.upper()}_" for library in open_runs)
        read = [
            name
            for name in os.environ.keys() - sent
            if (name in self._words and name != "_")
            or (re.match(prefixes, name) and name in cells and not name.startswith(tracker_prefixes))
        ]
        return {
            name: WatchedVariable(digest, is_changed=os.fsencode(f"{name}={os.environ[name]}") not in inherited)
            for name, digest in environment.digests(read).items()
            if self._is_news((name, digest))
        }

    def _is_news(self, fact: Hashable) -> bool:
        return self._diff is None or self._diff.is_news(fact)

    def _library_prefixes(self) -> str:
        return "|".join(key for key, users in _LIBRARY_VARIABLES.items() if users is None or users & self._packages)

    def _environment_notices(self, at_start: Mapping[str, str]) -> Iterator[str]:
        """Yield a notice for each environment variable that the job may read, and that changed after ranks started."""
        cells = "\n".join(self._notebook.cells())
        for name in sorted({name for name, _ in os.environ.items() ^ at_start.items()}):
            # One that no cell names was set by a library, which does the same on the ranks as they import it.
            is_read = name in self._words or (re.match(self._library_prefixes(), name) and name in cells)
            is_set = name in environment.assigned_in(self._text)
            if (is_read or is_set) and self._is_news((name, os.environ.get(name))) and not is_set:
                yield f"The notebook changed {name} after these ranks had started. Set it in os.environ in the cell."

    def _has_called(self, function: str) -> bool:
        return any(call.rpartition(".")[2] == function for call in self._effects.calls)

    def _left_unseeded(self) -> list[str]:
        if any(seeding.mentions_seeding(own_modules.words_of(module)) for module in self._own.values()):
            return []
        return seeding.left_unseeded(self._effects.calls, self._codes, self._words, self._packages)

    def _module_notices(self) -> Iterator[str]:
        """Yield a notice for each module that the notebook has patched, or whose file has changed since its import."""
        reassigned = set()
        for target in sorted(self._effects.assigned):
            first, _, rest = target.partition(".")
            root = self._notebook.namespace.get(first)
            job_assigns_it = rf"\b{re.escape(target)}\b[^=\n]*=[^=]"
            is_repeated = re.search(job_assigns_it, f"{self._earlier_text}\n{self._text}")
            if is_repeated or not issubclass(type(root), types.ModuleType | type):
                continue
            module = root.__name__ if isinstance(root, types.ModuleType) else root.__module__
            is_used = module.partition(".")[0] in self._packages
            if module == "sys":
                is_used = len(sys.argv) > 1 and not self._words.isdisjoint({"argv", "parse_args", "parse_known_args"})
            if is_used and module != "__main__" and not _NEEDS_NO_NOTICE.fullmatch(f"{module}.{rest}"):
                reassigned.add(module)
                yield f"Ranks import {module} afresh, without the notebook's change to `{target}`. Make it in the cell."
        for name, loaded in self._own.items():
            # Kept ranks that have imported it already do not run the file as it is now, and say so themselves.
            if self._is_news(("imported", name)) and name not in reassigned and own_modules.is_outdated(loaded):
                yield (
                    f"The ranks run {name} as its file is now, but the notebook still has an older version. Use "
                    f"importlib.reload({name}) or %autoreload, so that both run the same code."
                )

    def _torch_notices(self) -> Iterator[str]:
        """Warn of grad mode and the default device. Copying them would stop training, or put all ranks on one GPU."""
        if (torch := sys.modules.get("torch")) is None:
            return
        words = self._words | {
            each for each in ("set_grad_enabled", "set_default_device") if each in self._earlier_text
        }
        if not torch.is_grad_enabled() and words.isdisjoint({"set_grad_enabled", "no_grad", "inference_mode"}):
            yield "Gradients are off in the notebook, and on in this job. Call torch.set_grad_enabled in the cell."
        if (default := core.default_device(torch)) != "cpu" and "set_default_device" not in words:
            yield f"Ranks do not get the notebook's default device, {default}. Call set_default_device in the cell."


def _words_in(codes: Iterable[types.CodeType], *, with_text: bool = True) -> set[str]:
    """Collect the names in some code and, with `with_text`, its strings."""
    pending: list[object] = list(codes)
    words: set[str] = set()
    for item in pending:
        if isinstance(item, types.CodeType):
            words.update(item.co_names)
            pending += item.co_consts
        elif isinstance(item, tuple | frozenset):
            pending += item
        elif with_text and isinstance(item, str):
            words.update([item, *re.findall(r"\$\{?(\w+)", item)])
    return words


def _inherited_environment() -> Collection[bytes]:
    """Return the `NAME=value` entries that the kernel was started with."""
    with contextlib.suppress(OSError):  # Only Linux keeps it.
        return set(Path("/proc/self/environ").read_bytes().split(b"\0"))
    return ()
