"""Runs inside a test's kernel: puts its process back as it was, so that tests can share it."""

import copy
import logging
import os
import resource
import sys
import warnings

import torch

from spark_torch_magic.runtime.system import imports, process_settings

_RESETS = {
    "torch's print options": lambda torch: torch.set_printoptions(profile="default"),
    "numpy's print options": lambda numpy: numpy.set_printoptions(precision=8, suppress=False, linewidth=75),
    "numpy's seterr": lambda numpy: numpy.seterr(all="warn", under="ignore"),
    "pandas' options": lambda pandas: pandas.reset_option("^display.(max_rows|precision|float_format)"),
    "rcParams": lambda matplotlib: matplotlib.rcdefaults(),
    "scikit-learn's config": lambda sklearn: sklearn.set_config(assume_finite=False, transform_output="default"),
    "logging's level names": lambda logging: logging._levelToName.pop(25, None),
    "the locale": lambda locale: locale.setlocale(locale.LC_TIME, "C"),
    "the start method": lambda multiprocessing: multiprocessing.set_start_method(None, force=True),
}


class Snapshot:
    def __init__(self):
        self.environ, self.path, self.argv, self.cwd = dict(os.environ), sys.path[:], sys.argv[:], os.getcwd()
        self.modules, self.filters = set(sys.modules), copy.copy(warnings.filters)
        self.limits, self.settings = process_settings.read_limits(), process_settings.read_changed()
        self.level, self.handlers = logging.root.level, logging.root.handlers[:]

    def restore(self):
        os.chdir(self.cwd)
        os.environ.clear()
        os.environ.update(self.environ)
        os.umask(self.limits.umask)
        resource.setrlimit(resource.RLIMIT_CORE, self.limits.resources[resource.RLIMIT_CORE])
        sys.path[:], sys.argv[:] = self.path, self.argv
        sys.path_importer_cache.pop("", None)
        for name in set(sys.modules) - self.modules:
            file = imports.file_of(sys.modules[name])
            if os.path.isabs(file) and not imports.is_installed(file) and not name.startswith("spark_torch_magic"):
                del sys.modules[name]
        for name, value in process_settings.read_changed().items():
            setting = process_settings.SETTINGS[name]
            if name in _RESETS:
                _RESETS[name](sys.modules[setting.module])
            elif value != self.settings.get(name):
                setting.write(sys.modules[setting.module], self.settings.get(name, setting.default))
        warnings.resetwarnings()
        warnings.filters[:] = self.filters
        logging.root.setLevel(self.level)
        logging.root.handlers[:] = self.handlers
        for name in [name for name in logging.root.manager.loggerDict if name.startswith("train")]:
            del logging.root.manager.loggerDict[name]
        torch.set_grad_enabled(True)


def describe(value):
    """A literal that is equal for equal values. Floats are rounded, since the number of threads may differ."""
    if isinstance(value, torch.nn.Module):
        return type(value).__name__, value.training, describe(value.state_dict())
    if isinstance(value, torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler):
        return type(value).__name__, describe(value.state_dict())
    if hasattr(value, "to_csv"):
        return value.to_csv(float_format="%.4f"), str(value.dtypes)
    if hasattr(value, "tolist"):
        return type(value).__name__, str(value.dtype), describe(value.tolist())
    if isinstance(value, dict):
        return type(value).__name__, [(repr(key), describe(part)) for key, part in value.items()]
    if isinstance(value, list | tuple):
        return type(value).__name__, list(map(describe, value))
    if isinstance(value, float):
        return f"{value + 0:.4f}"
    if type(value).__repr__ is object.__repr__:
        return type(value).__name__, describe(vars(value))
    return repr(value)
