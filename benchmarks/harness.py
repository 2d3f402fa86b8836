"""Timing whole cells in real kernels, taking turns, and printing the outcome."""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))


def timed(kernel, code):
    start = time.perf_counter()
    kernel.run(code)
    return time.perf_counter() - start


def with_ray(program, *arguments):
    """Run a program that uses Ray, and return the number that it prints last.

    Ray looks for cloud metadata, so it gets a network namespace that has only loopback. That needs root.
    """
    env = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[1] / ".venv/ray"), "RAY_USAGE_STATS_ENABLED": "0"}
    isolated = ["unshare", "--net", "--pid", "--fork", "--mount-proc", "sh", "-c", 'ip link set lo up && "$@"', "-"]
    command = [*isolated, sys.executable, "-c", program, *map(str, arguments)]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return float(done.stdout.split()[-1])


def take_turns(rounds, **contenders):
    """Each contender is a function that returns a measurement, or a list of them."""
    samples = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, measure in contenders.items():
            value = measure()
            samples[name] += value if isinstance(value, list) else [value]
    return samples


def show(title, samples, unit="s"):
    print(f"\n{title}")
    for name, values in samples.items():
        spread = f"{min(values):.4g} to {max(values):.4g}, n={len(values)}"
        print(f"  {name:<28} {statistics.median(values):>9.4g} {unit}  ({spread})", flush=True)
    return {name: statistics.median(values) for name, values in samples.items()}


def target(what, value, *, at_least=None, at_most=None):
    holds = value >= at_least if at_most is None else value <= at_most
    bound = f"at least {at_least}" if at_most is None else f"at most {at_most}"
    print(f"  {'holds ' if holds else 'MISSED'} {what}: {value:.3g} ({bound})", flush=True)


def main(description, benchmarks):
    by_name = {benchmark.__name__: benchmark for benchmark in benchmarks}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="*", help=f"some of: {', '.join(by_name)}")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    for name in arguments.names or by_name:
        with contextlib.ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            by_name[name](stack, folder, arguments.rounds)
