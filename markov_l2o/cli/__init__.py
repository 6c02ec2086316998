"""The command line. Nothing heavy is imported until a command runs, so `--help` is quick."""

import io
import sys
import warnings
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

app = typer.Typer(
    help="Learn an optimization algorithm for a class of problems, and certify it.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

_USAGE_ERROR: Any = typer.BadParameter.__base__
"""Its home is Click or Typer itself, by Typer's version."""

Problem = Annotated[str, typer.Argument(help="A name from `list`, or file.py:name.", show_default=False)]
Algorithm = Annotated[str, typer.Option(help="A name from `list`, file.py:name, or a saved solver.")]
Own = Annotated[
    str | None, typer.Option("--class", help="file.py:name of the algorithm inside a saved solver, if it is yours.")
]
Data = Annotated[
    Path | None, typer.Option(help="Instances in an .npz, .npy or CSV file, or pictures for the imaging problems.")
]
Ids = Annotated[
    list[str] | None, typer.Option("--id", help="A column of a table that is no data. Repeat it for several.")
]
Count = Annotated[int | None, typer.Option("--n", help="The number of problems.")]
Delta = Annotated[float, typer.Option(help="The certificate may be wrong with this probability.")]
Seed = Annotated[int, typer.Option(help="The same seed gives the same result.")]
Json = Annotated[bool, typer.Option("--json", help="Print the certificate as JSON and nothing else.")]
Device = Annotated[str, typer.Option(help="cpu or cuda.")]
Engine = Annotated[str | None, typer.Option(help="native or torch. By default, the quicker for the problem.")]
Scheduler = Annotated[str | None, typer.Option(help="The address of a Dask scheduler to run on.")]
Claims = Annotated[
    list[str] | None,
    typer.Option(
        "--claim",
        help="Certify these in place of the defaults: default, stopping_time, solved, rate, convergence_conditions, "
        "budget, quality, oracle_calls, band, quantile:P, error_quantile:P, or file.py:name. Repeat it for several.",
    ),
]
Baseline = Annotated[str | None, typer.Option(help="Also certify the speed-up over this algorithm.")]
Quantiles = Annotated[
    list[float] | None, typer.Option("--quantile", help="Also certify a budget for this share of problems.")
]


@app.command("list")
def list_names() -> None:
    """List the built-in problems and algorithms."""
    from .names import listing

    print(listing())


@app.command()
def learn(
    problem: Problem,
    algorithm: Annotated[
        str | None, typer.Option(help="A name from `list`, or file.py:name. By default it is chosen.")
    ] = None,
    data: Data = None,
    ids: Ids = None,
    out: Annotated[Path | None, typer.Option(help="A folder for the solver, its certificate and a figure.")] = None,
    effort: Annotated[float, typer.Option(help="So many times the default work.")] = 1.0,
    baseline: Baseline = None,
    n: Count = None,
    n_prior: Annotated[int | None, typer.Option(help="The number of problems for the prior.")] = None,
    delta: Delta = 0.05,
    seed: Seed = 0,
    claim: Claims = None,
    quantile: Quantiles = None,
    objective: Annotated[
        str | None, typer.Option(help="stopping-time-theorem, rate-theorem or convergence-theorem.")
    ] = None,
    json: Json = False,
    device: Device = "cpu",
    engine: Engine = None,
    scheduler: Scheduler = None,
) -> None:
    """Learn a solver and print its certificate. With --out, running an interrupted command again resumes it."""
    from . import commands, names

    options = {"n": n, "n_prior": n_prior, "delta": delta, "seed": seed, "device": device, "engine": engine}
    asked = {"claims": names.claims(claim, quantile), "objective": names.objective(objective)}
    show = partial(commands.show, sys.stdout, json)
    with commands.running(scheduler) as executor:
        commands.learn(
            problem,
            algorithm,
            baseline,
            names.Data(data, ids or ()),
            out,
            show,
            effort=effort,
            executor=executor,
            **options,
            **asked,
        )


@app.command()
def certify(
    problem: Problem,
    algorithm: Algorithm,
    own: Own = None,
    data: Data = None,
    ids: Ids = None,
    n: Count = None,
    delta: Delta = 0.05,
    seed: Seed = 0,
    claim: Claims = None,
    quantile: Quantiles = None,
    baseline: Baseline = None,
    json: Json = False,
    device: Device = "cpu",
    engine: Engine = None,
    scheduler: Scheduler = None,
) -> None:
    """Certify a fixed algorithm on fresh problems, or on held-out instances."""
    from . import commands, names

    options: dict[str, Any] = {"n": n, "delta": delta, "seed": seed, "device": device, "engine": engine}
    options["claims"] = names.claims(claim, quantile)
    with commands.running(scheduler) as executor:
        certificate = commands.certify(
            problem, algorithm, own, names.Data(data, ids or ()), baseline, executor=executor, **options
        )
    commands.show(sys.stdout, json, certificate)


@app.command()
def sample(
    problem: Problem,
    algorithm: Algorithm,
    out: Annotated[Path, typer.Option(help="A NetCDF file for ArviZ.")],
    own: Own = None,
    data: Data = None,
    ids: Ids = None,
    n: Count = None,
    seed: Seed = 0,
    device: Device = "cpu",
    engine: Engine = None,
    scheduler: Scheduler = None,
) -> None:
    """Sample trajectories."""
    from . import commands, names

    with commands.running(scheduler) as executor:
        runs = commands.sample(
            problem,
            algorithm,
            own,
            names.Data(data, ids or ()),
            out,
            n=n,
            seed=seed,
            device=device,
            engine=engine,
            executor=executor,
        )
    print(runs)


@app.command()
def solve(
    problem: Problem,
    algorithm: Algorithm,
    data: Annotated[Path, typer.Option(help="Instances in an .npz, .npy or CSV file.")],
    out: Annotated[Path, typer.Option(help="An .npz, .npy or .csv file for the solutions.")],
    own: Own = None,
    ids: Ids = None,
    max_steps: Annotated[int | None, typer.Option(help="A step limit in place of t_max.")] = None,
    seed: Seed = 0,
    device: Device = "cpu",
    engine: Engine = None,
) -> None:
    """Solve instances."""
    from . import commands, names

    with commands.running(None):
        solution = commands.solve(
            problem, algorithm, own, names.Data(data, ids or ()), out, seed, max_steps, device=device, engine=engine
        )
    print(solution)


@app.command()
def export(
    problem: Problem,
    algorithm: Annotated[str, typer.Option(help="A saved solver, or the folder that holds it.")],
    out: Annotated[Path, typer.Option(help="A folder for NAME.h, NAME.c and certificate.json.")],
    own: Own = None,
    data: Data = None,
    ids: Ids = None,
    name: Annotated[
        str | None, typer.Option(help="It starts the C function's name. By default, the problem's.")
    ] = None,
) -> None:
    """Write a solver as C99 that runs without Python."""
    from . import commands, names

    with commands.running(None):
        paths = commands.export(problem, algorithm, own, names.Data(data, ids or ()), out, name)
    print(f"Wrote {', '.join(path.name for path in paths)} to {out}")


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # A Windows pipe cannot encode Greek letters.
            stream.reconfigure(errors="backslashreplace")
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        status = app(sys.argv[1:] or ["--help"], prog_name="markov-l2o", standalone_mode=False)
    except _USAGE_ERROR as error:
        _fail(f"{error.format_message()} See markov-l2o --help.", 2)
    except (ValueError, OSError, MemoryError) as error:
        _fail(str(error) or type(error).__name__, 1)
    sys.exit(status or 0)


def _fail(message: str, status: int) -> NoReturn:
    print("error:", *message.split(), file=sys.stderr)
    sys.exit(status)
