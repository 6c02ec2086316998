"""What each command does."""

import itertools
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any, TextIO

import markov_l2o as ml

from ..algorithms.catalogue import classical_algorithm
from ..certificates.certificate import printable
from ..engine.kernel import Kernel
from ..inference.checkpoint import checkpoints_kept
from ..interface.algorithm import as_algorithm
from ..problems.catalogue import CATALOGUE
from ..solving import Solving
from ..utils.files import replacing, write_all
from . import data_files, names
from .names import Data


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


def show(stream: TextIO, as_json: bool, certificate: ml.Certificate) -> None:
    """Print the certificate, in words or as JSON."""
    print(certificate.to_json() if as_json else printable(certificate.text(), stream), file=stream, flush=True)


def _prepare(out: Path, folder: bool = False) -> None:
    """Fail now, not after the work, if `out` cannot be written."""
    if out.exists() and out.is_dir() != folder:
        raise ValueError(f"--out must be a {'folder' if folder else 'file'}, but {out} is not")
    with replacing(probe := (out if folder else out.parent) / ".markov-l2o-probe") as temporary:
        temporary.touch()
    probe.unlink(missing_ok=True)


def _keeping_earlier(out: Path, write: Callable[[Path], Any]) -> list[Path]:
    """Move the files that `write` puts in a folder to `out`, once all are whole.

    Earlier results of the same names become NAME.1.EXT, or take the next free number.
    """
    with tempfile.TemporaryDirectory(prefix=".", dir=out) as scratch:
        write(Path(scratch))
        moves = {new: out / new.name for new in sorted(Path(scratch).iterdir())}
        earlier = [path for path in moves.values() if path.exists()]
        for number in itertools.count(1):
            if not any(path.with_suffix(f".{number}{path.suffix}").exists() for path in moves.values()):
                break
        for path in earlier:
            kept = path.rename(path.with_suffix(f".{number}{path.suffix}"))
            print(f"The earlier {path.name} is kept as {kept}", file=sys.stderr)
        return [new.replace(path) for new, path in moves.items()]


def _write_one(out: Path, write: Callable[[Path], Any]) -> None:
    def into(folder: Path) -> None:
        with replacing(folder / out.name) as temporary:
            write(temporary)

    _keeping_earlier(out.parent, into)


def learn(
    spec: str,
    algorithm: str | None,
    baseline: str | None,
    data: Data,
    out: Path | None,
    show: Callable[[ml.Certificate], None],
    **options: Any,
) -> None:
    """The certificate is shown before anything is written, and the checkpoint stays until the results are whole."""
    problem = names.problem(spec, data)
    options["algorithm"], options["baseline"] = (
        name and names.algorithm(name, problem) for name in (algorithm, baseline)
    )
    defaults = CATALOGUE[spec].options if spec in CATALOGUE else {}
    options |= {key: value for key, value in defaults.items() if options[key] is None}
    if out is not None:
        _prepare(out, folder=True)
    with checkpoints_kept():
        solver = ml.learn(problem, checkpoint=out, progress=True, **options)
        show(solver.certificate)
        if solver.timing or (problem.differentiable and not problem.rule.is_never):
            print(printable(str(solver.timing or solver.time()), sys.stderr), file=sys.stderr)
        if out is not None:
            where = {key: options[key] for key in ("seed", "device", "engine")}
            paths = _keeping_earlier(out, partial(_write_results, solver, **where))
            print(f"Wrote {', '.join(path.name for path in paths)} to {out}", file=sys.stderr)


def _write_results(solver: ml.Solver, folder: Path, **where: Any) -> None:
    solver.save(folder / "solver.safetensors")
    write_all(folder, {"certificate.json": f"{solver.certificate.to_json()}\n".encode()})
    with replacing(folder / "summary.png") as temporary:
        _figure(solver, **where).savefig(temporary, dpi=120)


def _figure(solver: ml.Solver, seed: int, **where: Any) -> Any:
    """The solver beside a classical method, on as many sampled problems as take a second or two."""
    from matplotlib.figure import Figure

    problem, baseline = solver.problem, classical_algorithm(solver.problem)

    def sampled(algorithm: ml.Algorithm, steps: float) -> ml.Runs:
        n = int(1 / Kernel(problem, algorithm, detailed=False).run_time.of(steps))
        return ml.sample(problem, algorithm, min(max(n, 16), 1000), seed=seed, keep=["residual"], **where)

    typical = solver.certificate["stopping_time"].bound if "stopping_time" in solver.certificate else problem.t_max
    baselines = {baseline.label(): sampled(baseline, problem.t_max / 2)} if problem.differentiable else {}
    return ml.plot.summary(sampled(solver.deployed, typical), solver.certificate, baselines, figure=Figure())


def certify(
    spec: str, algorithm: str, own: str | None, data: Data, baseline: str | None, **options: Any
) -> ml.Certificate:
    """`ml.certify`, for a problem and algorithms that are given by name."""
    problem = names.problem(spec, data)
    rival = None if baseline is None else names.algorithm(baseline, problem)
    return ml.certify(
        problem,
        names.algorithm(algorithm, problem, own),
        baseline=rival,
        progress=True,
        **options,
    )


def sample(spec: str, algorithm: str, own: str | None, data: Data, out: Path, **options: Any) -> ml.Runs:
    """`ml.sample`, with the runs written to `out` for ArviZ."""
    problem = names.problem(spec, data)
    chosen = names.algorithm(algorithm, problem, own)
    _prepare(out)
    runs = ml.sample(problem, chosen, progress=True, **options)
    _write_one(out, lambda path: runs.to_arviz().to_netcdf(str(path)))
    return runs


def solve(
    spec: str, algorithm: str, own: str | None, data: Data, out: Path, seed: int, max_steps: int | None, **where: Any
) -> ml.Solution:
    """Solve the instances in one file, and write their solutions to another."""
    problem = names.problem(spec)
    assert data.path is not None
    chosen, (theta, carried) = names.algorithm(algorithm, problem, own), data_files.read(data.path, problem, data.ids)
    _prepare(out)
    kernel = Kernel(problem, as_algorithm(chosen), detailed=False, **where)
    solution = Solving(kernel, getattr(chosen, "certificate", None))(theta, seed, max_steps=max_steps)
    _write_one(out, partial(data_files.write, solution=solution, carried=carried))
    return solution


def export(spec: str, algorithm: str, own: str | None, data: Data, out: Path, name: str | None) -> list[Path]:
    """Write a saved solver as C, and return the paths."""
    solver = names.algorithm(algorithm, names.problem(spec, data), own)
    if not isinstance(solver, ml.Solver):
        raise ValueError(f"{algorithm} has no certificate; export a solver that `markov-l2o learn --out` saved")
    _prepare(out, folder=True)
    return _keeping_earlier(out, lambda folder: solver.export(folder, name))
