"""What each command does."""

import itertools
import json
import sys
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np

import markov_l2o as ml

from .. import instances
from ..algorithm import as_algorithm
from ..files import replacing
from ..problems.catalogue import CATALOGUE
from ..process.kernel import Kernel
from ..solution import solve as solve_with
from . import names

_RESULTS = ("solver.safetensors", "certificate.json", "summary.png")


@contextmanager
def running(scheduler: str | None) -> Iterator[Executor | None]:
    """Yield the cluster's executor, if any. What users' code prints meanwhile goes to standard error."""
    with redirect_stdout(sys.stderr):
        if scheduler is None:
            yield None
            return
        try:
            from distributed import Client
        except ImportError as error:
            raise ValueError('--scheduler needs Dask; install it with pip install ".[cluster]"') from error
        with Client(scheduler, timeout=10) as client:
            yield client.get_executor()


def show(certificate: ml.Certificate, as_json: bool) -> None:
    print(_json(certificate) if as_json else certificate)


def _json(certificate: ml.Certificate) -> str:
    return json.dumps(certificate.to_dict(), indent=2, allow_nan=False)


def _sizes(spec: str, problem: ml.Problem, options: dict[str, Any]) -> dict[str, Any]:
    """A built-in class that draws its own problems uses the papers' numbers of them."""
    entry = CATALOGUE[spec]._asdict() if spec in CATALOGUE and callable(problem.theta) else {}
    return options | {key: entry.get(key) for key in ("n", "n_prior") if options.get(key, 0) is None}


def _prepare(out: Path, folder: bool = False) -> None:
    """Fail now, not after the work, if `out` cannot be written."""
    if out.exists() and out.is_dir() != folder:
        raise ValueError(f"--out must be a {'folder' if folder else 'file'}, but {out} is not")
    with replacing(probe := (out if folder else out.parent) / ".markov-l2o-probe") as temporary:
        temporary.touch()
    probe.unlink(missing_ok=True)


def _set_aside(paths: list[Path]) -> None:
    """Rename earlier results to NAME.1.EXT, or the next free number."""
    existing = [path for path in paths if path.exists()]
    for number in itertools.count(1):
        if not any(path.with_suffix(f".{number}{path.suffix}").exists() for path in paths):
            break
    for path in existing:
        kept = path.rename(path.with_suffix(f".{number}{path.suffix}"))
        print(f"The earlier {path.name} is kept as {kept}", file=sys.stderr)


def learn(spec: str, algorithm: str | None, data: Path | None, out: Path | None, **options: Any) -> ml.Certificate:
    problem = names.problem(spec, data)
    chosen = None if algorithm is None else names.algorithm(algorithm, problem)
    if out is not None:
        _prepare(out, folder=True)
    solver = ml.learn(problem, chosen, checkpoint=out, progress=True, **_sizes(spec, problem, options))
    if out is not None:
        paths = [out / name for name in _RESULTS]
        _set_aside(paths)
        solver.save(paths[0])
        with replacing(paths[1]) as temporary:
            temporary.write_text(_json(solver.certificate) + "\n", encoding="utf-8")
        with replacing(paths[2]) as temporary:
            _figure(solver, options["seed"], options["device"]).savefig(temporary, dpi=120)
        print(f"Wrote {', '.join(_RESULTS)} to {out}", file=sys.stderr)
    return solver.certificate


def _figure(solver: ml.Solver, seed: int, device: str) -> Any:
    """The solver beside a classical method, on as many sampled problems as take a second or two."""
    from matplotlib.figure import Figure

    problem, classical = solver.problem, ml.algorithms

    def sampled(algorithm: ml.Algorithm, steps: float) -> ml.Runs:
        n = int(0.5 / (steps * Kernel(problem, algorithm, detailed=False).seconds_per_run))
        return ml.sample(problem, algorithm, min(max(n, 16), 1000), seed=seed, keep=["residual"], device=device)

    typical = solver.certificate["stopping_time"].bound if "stopping_time" in solver.certificate else problem.t_max
    baseline = classical.FISTA() if problem.penalty else classical.Adam() if problem.rows else classical.LBFGS()
    baselines = {baseline.label(): sampled(baseline, problem.t_max / 2)} if problem.differentiable else {}
    return ml.plot.summary(sampled(solver.deployed, typical), solver.certificate, baselines, figure=Figure())


def certify(
    spec: str, algorithm: str, own: str | None, data: Path | None, baseline: str | None, **options: Any
) -> ml.Certificate:
    problem = names.problem(spec, data)
    rival = None if baseline is None else names.algorithm(baseline, problem)
    return ml.certify(
        problem,
        names.algorithm(algorithm, problem, own),
        baseline=rival,
        progress=True,
        **_sizes(spec, problem, options),
    )


def sample(spec: str, algorithm: str, own: str | None, data: Path | None, out: Path, **options: Any) -> ml.Runs:
    problem = names.problem(spec, data)
    chosen = names.algorithm(algorithm, problem, own)
    _prepare(out)
    runs = ml.sample(problem, chosen, progress=True, **options)
    with replacing(out) as temporary:
        runs.to_arviz().to_netcdf(str(temporary))
        _set_aside([out])
    return runs


def solve(spec: str, algorithm: str, own: str | None, data: Path, out: Path, seed: int, device: str) -> ml.Solution:
    problem = names.problem(spec)
    chosen, theta = names.algorithm(algorithm, problem, own), instances.read(data)
    _prepare(out)
    kernel = Kernel(problem, as_algorithm(chosen), detailed=False, device=device)
    solution = solve_with(kernel, theta, seed, getattr(chosen, "certificate", None))
    points = (
        {f"x.{key}": part for key, part in solution.x.items()} if isinstance(solution.x, dict) else {"x": solution.x}
    )
    fields = points | {name: getattr(solution, name) for name in ("loss", "steps", "solved", "status")}
    with replacing(out) as temporary:
        with temporary.open("wb") as file:
            np.savez(file, **fields)
        _set_aside([out])
    return solution
