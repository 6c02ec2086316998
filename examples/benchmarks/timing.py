"""Timing and printing that the benchmarks share."""

import os
import subprocess
import sys
import time

import numpy as np


def best_time(function, repeats=3):
    """The least of a few wall-clock times, and the last result."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = function()
        times.append(time.perf_counter() - start)
    return min(times), result


def one_by_one(solve, instances):
    """The microseconds of each call, in the quicker of two passes."""

    def microseconds(instance):
        start = time.perf_counter()
        solve(instance)
        return 1e6 * (time.perf_counter() - start)

    return min((np.array([microseconds(instance) for instance in instances]) for _ in range(2)), key=np.sum)


def python(*arguments):
    """Run a fresh interpreter. Return its seconds, its standard output and its peak memory in GB."""
    start = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as process:
        output = process.stdout.read().decode()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{arguments} failed")
    return time.perf_counter() - start, output, usage.ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)


def command(*arguments):
    return python("-m", "markov_l2o", *arguments)


def header(*names):
    print()
    row(*names)
    row(*["---"] * len(names))


def _text(cell):
    if not isinstance(cell, float):
        return str(cell)
    return f"{cell:.3g}" if cell < 1000 else f"{cell:,.0f}"


def row(*cells):
    print(f"| {' | '.join(map(_text, cells))} |", flush=True)
