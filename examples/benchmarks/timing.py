"""Timing and printing that the benchmarks share."""

import os
import subprocess
import sys
import time


def best_time(function, repeats=3):
    """The least of a few wall-clock times, and the last result."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = function()
        times.append(time.perf_counter() - start)
    return min(times), result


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


def row(*cells):
    print(
        "| "
        + " | ".join(
            f"{cell:.3g}"
            if isinstance(cell, float) and cell < 1000
            else f"{cell:.0f}"
            if isinstance(cell, float)
            else str(cell)
            for cell in cells
        )
        + " |",
        flush=True,
    )
