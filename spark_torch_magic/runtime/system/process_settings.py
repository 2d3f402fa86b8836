"""Reads the settings of the notebook's process, and writes them on ranks. `docs/reference/variables.md` lists them.

A setting is read only if its library is loaded, so reading imports nothing. It is sent only if it has been changed.
"""

from __future__ import annotations

import functools
import operator
import os
import resource
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..protocol.messages import Limits
from ..torch_internals import core
from . import log

_LEVEL_NAMES = ("NOTSET", "DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL")


class Setting(NamedTuple):
    """How to read and write one setting. Both functions take the module."""

    module: str
    default: Any
    read: Callable[[Any], Any]
    write: Callable[[Any, Any], object]


def _changed(now: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    return {name: now[name] for name in defaults if name in now and repr(now[name]) != repr(defaults[name])}


def _attribute(module: str, path: str, default: Any) -> Setting:
    """A setting that is an attribute, at a dotted path from its module."""
    owner, _, name = path.rpartition(".")
    get_owner = operator.attrgetter(owner)
    return Setting(
        module, default, operator.attrgetter(path), lambda root, value: setattr(get_owner(root), name, value)
    )


def _getter_and_setter(module: str, getter: str, setter: str, default: Any) -> Setting:
    """A setting that has a getter and a setter function."""
    get, put = operator.attrgetter(getter), operator.attrgetter(setter)
    return Setting(module, default, lambda root: get(root)(), lambda root, value: put(root)(value))


def _keywords(module: str, read: Callable[[Any], Any], setter: str, **defaults: Any) -> Setting:
    """A group of options that one function sets by keyword.

    The setting's value is those that are not at their defaults.
    """
    return Setting(
        module,
        {},
        lambda root: _changed(read(root), defaults),
        lambda root, values: getattr(root, setter)(**defaults | values),
    )


def _read_pandas(pandas: Any) -> dict[str, Any]:
    config = sys.modules["pandas._config.config"]  # `get_option` warns about the deprecated ones.
    defaults = {key: option.defval for key, option in config._registered_options.items()}
    return _changed(
        {key: functools.reduce(operator.getitem, key.split("."), config._global_config) for key in defaults}, defaults
    )


def _read_matplotlib(matplotlib: Any) -> dict[str, Any]:
    # As plain dicts, since asking these for the backend imports pyplot.
    now, defaults = (dict(dict.items(each)) for each in (matplotlib.rcParams, matplotlib.rcParamsDefault))
    return {
        name: value
        for name, value in _changed(now, defaults).items()
        if not name.startswith(("backend", "interactive"))
    }


def _read_locale(locale: Any) -> dict[str, str]:
    names = ("LC_NUMERIC", "LC_TIME", "LC_MONETARY", "LC_COLLATE")
    return _changed({name: locale.setlocale(getattr(locale, name)) for name in names}, dict.fromkeys(names, "C"))


def _write_locale(locale: Any, values: Mapping[str, str]) -> None:
    for name, value in values.items():
        try:
            locale.setlocale(getattr(locale, name), value)
        except locale.Error:
            raise ValueError(f"this machine has no locale {value}") from None


def _write_start_method(multiprocessing: Any, method: str) -> None:
    # Change the default context. After `set_start_method`, the cell's own call of it would raise.
    multiprocessing.context._default_context._default_context = multiprocessing.get_context(method)


SETTINGS = {
    "torch's default dtype": Setting(
        "torch",
        "float32",
        lambda torch: str(torch.get_default_dtype()).removeprefix("torch."),
        lambda torch, name: torch.set_default_dtype(getattr(torch, name)),
    ),
    "torch's deterministic mode": _getter_and_setter(
        "torch", "get_deterministic_debug_mode", "set_deterministic_debug_mode", 0
    ),
    "torch's anomaly detection": _getter_and_setter("torch", "is_anomaly_enabled", "set_anomaly_enabled", False),
    "torch's matmul precision": _getter_and_setter(
        "torch", "get_float32_matmul_precision", "set_float32_matmul_precision", "highest"
    ),
    "torch's sharing strategy": _getter_and_setter(
        "torch.multiprocessing", "get_sharing_strategy", "set_sharing_strategy", "file_descriptor"
    ),
    "torch's print options": _keywords(
        "torch",
        core.print_options,
        "set_printoptions",
        precision=4,
        threshold=1000,
        edgeitems=3,
        linewidth=80,
        sci_mode=None,
    ),
    **{
        f"cudnn.{name}": _attribute("torch", f"backends.cudnn.{name}", default)
        for name, default in {"enabled": True, "benchmark": False, "deterministic": False, "allow_tf32": True}.items()
    },
    "numpy's print options": _keywords(
        "numpy",
        lambda numpy: numpy.get_printoptions(),
        "set_printoptions",
        precision=8,
        threshold=1000,
        edgeitems=3,
        linewidth=75,
        suppress=False,
        nanstr="nan",
        infstr="inf",
        sign="-",
        formatter=None,
        floatmode="maxprec",
        legacy=False,
    ),
    "numpy's seterr": _keywords(
        "numpy", lambda numpy: numpy.geterr(), "seterr", divide="warn", over="warn", under="ignore", invalid="warn"
    ),
    "pandas' options": Setting(
        "pandas", {}, _read_pandas, lambda pandas, values: [pandas.set_option(*item) for item in values.items()]
    ),
    "rcParams": Setting(
        "matplotlib", {}, _read_matplotlib, lambda matplotlib, values: matplotlib.rcParams.update(values)
    ),
    "scikit-learn's config": Setting(
        "sklearn",
        {},
        lambda sklearn: _changed(sklearn.get_config(), sklearn._config._global_config),
        lambda sklearn, values: sklearn.set_config(**values),
    ),
    "datasets' progress bars": Setting(
        "datasets.utils.tqdm",
        False,
        lambda bars: bars.are_progress_bars_disabled(),
        lambda bars, is_off: bars.disable_progress_bars() if is_off else bars.enable_progress_bars(),
    ),
    "the decimal context": Setting(
        "decimal",
        (28, "ROUND_HALF_EVEN"),
        lambda decimal: (decimal.getcontext().prec, decimal.getcontext().rounding),
        lambda decimal, values: decimal.setcontext(decimal.Context(*values)),
    ),
    "logging.disable": Setting(
        "logging", 0, lambda logging: logging.root.manager.disable, lambda logging, level: logging.disable(level)
    ),
    "logging's level names": Setting(
        "logging",
        {},
        lambda logging: {level: name for level, name in logging._levelToName.items() if name not in _LEVEL_NAMES},
        lambda logging, names: [logging.addLevelName(*each) for each in names.items()],
    ),
    "logging.captureWarnings": Setting(
        "logging",
        False,
        lambda logging: logging._warnings_showwarning is not None,
        lambda logging, is_on: logging.captureWarnings(is_on),
    ),
    "the locale": Setting("locale", {}, _read_locale, _write_locale),
    "the recursion limit": _getter_and_setter("sys", "getrecursionlimit", "setrecursionlimit", 1000),
    "the start method": Setting(
        "multiprocessing",
        "fork",
        lambda module: module.get_start_method(allow_none=True) or "fork",
        _write_start_method,
    ),
}


def read_changed() -> dict[str, Any]:
    """Return the settings that are not at their defaults, by name."""
    changed = {}
    for name, setting in SETTINGS.items():
        if (module := sys.modules.get(setting.module)) is not None:
            # torch raises if the user has mixed its old and new ways to set precision. The new way gets a notice
            # elsewhere.
            with log.ignoring(AttributeError, KeyError, RuntimeError, doing=f"reading {name}"):
                if (value := setting.read(module)) != setting.default:
                    changed[name] = value
    return changed


def read_umask() -> int:
    os.umask(umask := os.umask(0o077))  # There is no other portable way to ask.
    return umask


def read_limits() -> Limits:
    kinds = {value for name, value in vars(resource).items() if name.startswith("RLIMIT_")}
    cores = tuple(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else ()
    return Limits(read_umask(), {kind: resource.getrlimit(kind) for kind in kinds}, cores, os.nice(0))


def write_limits(limits: Limits) -> None:
    """Give this process what a new child of the kernel would inherit."""
    if limits.umask is not None:
        os.umask(limits.umask)
    for kind, pair in limits.resources.items():
        with log.ignoring(ValueError, OSError, doing="setting a resource limit"):  # Only root can raise a hard one.
            resource.setrlimit(kind, pair)
    if limits.cores:
        os.sched_setaffinity(0, limits.cores)
    os.nice(max(0, limits.niceness - os.nice(0)))
