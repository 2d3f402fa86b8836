"""Advice for error messages: how to fix a rank's exception, and the commands that reach a job again."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Collection

from ...cell.notebook import current_shell
from ...runtime.protocol.messages import Raised
from ...runtime.protocol.plan import Plan
from ...runtime.system import address_space

# A name that was not found by code, by pickle, by a config library such as Hydra, or through `globals()`.
_MISSING_NAME = re.compile(
    r"(?:name|variable|get attribute) '(\w+)' (?:is not defined|on <module '__main__')"
    r"|__main__(?:[.:]|' has no attribute ')(\w+)|---> .*globals\(\).*\s+KeyError: '(\w+)'"
)
_OUT_OF_ADDRESSES = re.compile(
    r"(?i)out of memory|allocate memory|unable to allocate|memory allocation|MemoryError|bad_alloc|failed to map"
    r"|unable to mmap|start new thread|pthread_create|thread creation failed|Resource temporarily unavailable"
    r"|could not start an agent"
)
_REMEDIES = {
    "invalid device ordinal": (
        "A rank's GPU need not be number `local_rank`: ranks may share one. In a cell, use `device`."
    ),
    r"(?is)server socket has failed to listen.*address already in use": (
        "That port is taken. Code that starts its own processes, as mp.spawn does, runs once on every rank. Pass -n 1, "
        "or call its function directly with `rank` and `world_size`."
    ),
    r"(?i)expected (scalar type|target dtype to be|.*scalar types?:) Long": (
        "Classes and ids must be integers. A table's column of doubles, such as a StringIndexer's labels, loads as "
        "floats unless you pass dtypes={'COLUMN': torch.int64} to its loader."
    ),
}


def for_error(cause: object, fault: Raised, host: str, unsent: Collection[str], plan: Plan) -> str:
    """Return advice to add to a rank's traceback, or "". `unsent` are the notebook variables that were not sent."""
    if hint := missing_module(cause, host, on_spark=plan.on_spark) or memory_limit(fault.summary, plan):
        return hint
    if plan.on_spark and isinstance(cause, ImportError) and "install" in fault.summary.lower():
        return "\nTo give the executors a package that a library asks for, install it here and add --pip with its name."
    path = cause.filename if isinstance(cause, FileNotFoundError) else None
    if plan.on_spark and isinstance(path, str) and not os.path.isabs(path) and os.path.exists(path):
        return f"\nThe notebook's folder has {path}. To have it on Spark, add --files {shlex.quote(path)}."
    for name in map("".join, _MISSING_NAME.findall(fault.traceback)):
        if name in unsent:
            return f"\nThe notebook has `{name}`, but the cell's code does not name it. Add --in {name}."
    return next((f"\n{remedy}" for pattern, remedy in _REMEDIES.items() if re.search(pattern, fault.summary)), "")


def memory_limit(error: str, plan: Plan) -> str:
    """Name Spark's limit on its Python workers if there is one, and this error may be its doing. Otherwise ""."""
    if not (plan.memory_limit and _OUT_OF_ADDRESSES.search(error)) or address_space.SETTING in error:
        return ""
    return (
        f"\n{address_space.SETTING} is {plan.memory_limit}. Each rank's address space is limited to one core's share "
        f"of that, and torch and CUDA reserve much more than they use. {address_space.REMEDY}"
    )


def missing_module(cause: object, host: str, *, on_spark: bool, as_keyword: bool = False) -> str:
    """Say which `--pip`, or which `pip` keyword, gives executors the modules that they could not find."""
    if not (on_spark and isinstance(cause, ModuleNotFoundError) and cause.name) or "." in cause.name:
        return ""
    from ...placement.packages import notebook_packages, resolver

    notebook, modules = notebook_packages.current(), vars(cause).get("names", [cause.name])
    names = list(dict.fromkeys(name for module in modules for name in notebook.providers_of(module)))
    hint = ""
    if own := [name for name in names if resolver.is_executors_own(name)]:
        return f"\nThe Python on {host} has no {own[0]}, and --pip never sends that. Use a cluster that has it."
    if names:
        versions = ", ".join(f"{name} {notebook.versions[name]}" for name in names)
        option = (
            f"Pass pip={names!r}, or pip='auto'" if as_keyword else f"Add --pip {' --pip '.join(names)}, or --pip auto"
        )
        hint = f"\nThe notebook has {versions}, and the Python on {host} has none. {option}."
    if unknown := [module for module in modules if not notebook.providers_of(module)]:
        hint += (
            f"\nNo package in the notebook has `{'`, `'.join(unknown)}` either. Check the name, or %pip install its "
            f"package and {'pass pip=' + repr('auto') if as_keyword else 'add --pip auto'}."
        )
    return hint


def how_to_reach(job: int, member: str = "") -> str:
    """Say what to run to show a job, or to get its `member`, such as "logs()". The code works when pasted."""
    if (shell := current_shell()) is None:
        return f"use the {member} of the Job that submit() returns"
    steps = [] if shell.find_line_magic("torch_job") else ["%load_ext spark_torch_magic"]
    if member:
        use = f"job{job}.{member}"
        steps += [
            f"job{job} = %torch_job {job}",
            f'open("job{job}.log", "w").write({use})' if member.startswith("logs") else use,
        ]
    else:
        steps.append(f"%torch_job {job}")
    return "run " + ", then ".join(f"`{step}`" for step in steps)


def how_to_attach(address: str) -> str:
    return f"`%torch_attach {address}` shows it in any kernel."


def how_to_show_or_cancel(job: int) -> str:
    if current_shell() is None:
        return "Its cancel() ends it."
    return f"To see it, {how_to_reach(job)}. `%torch_cancel {job}` ends it."
