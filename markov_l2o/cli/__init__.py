"""The command line. Nothing heavy is imported until a command runs, so `--help` is quick."""

import io
import sys
import warnings
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from .options import (
    AlgorithmOption,
    BaselineOption,
    ClaimsOption,
    CountOption,
    DataOption,
    DeltaOption,
    DeviceOption,
    EngineOption,
    IdsOption,
    JsonOption,
    OwnOption,
    ProblemArgument,
    QuantilesOption,
    SchedulerOption,
    SeedOption,
)

app = typer.Typer(
    help="Learn an optimization algorithm for a class of problems, and certify it.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

_USAGE_ERROR: Any = typer.BadParameter.__base__
"""Its home is Click or Typer itself, by Typer's version."""


@app.command("list")
def list_names() -> None:
    """List the built-in problems and algorithms."""
    from .names import listing

    print(listing())


@app.command()
def learn(
    problem: ProblemArgument,
    algorithm: Annotated[
        str | None, typer.Option(help="A name from `list`, or file.py:name. By default it is chosen.")
    ] = None,
    data: DataOption = None,
    ids: IdsOption = None,
    out: Annotated[Path | None, typer.Option(help="A folder for the solver, its certificate and a figure.")] = None,
    effort: Annotated[float, typer.Option(help="So many times the default work.")] = 1.0,
    baseline: BaselineOption = None,
    n: CountOption = None,
    n_prior: Annotated[int | None, typer.Option(help="The number of problems for the prior.")] = None,
    delta: DeltaOption = 0.05,
    seed: SeedOption = 0,
    claim: ClaimsOption = None,
    quantile: QuantilesOption = None,
    objective: Annotated[
        str | None, typer.Option(help="stopping-time-theorem, rate-theorem or convergence-theorem.")
    ] = None,
    json: JsonOption = False,
    device: DeviceOption = "cpu",
    engine: EngineOption = None,
    scheduler: SchedulerOption = None,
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
    problem: ProblemArgument,
    algorithm: AlgorithmOption,
    own: OwnOption = None,
    data: DataOption = None,
    ids: IdsOption = None,
    n: CountOption = None,
    delta: DeltaOption = 0.05,
    seed: SeedOption = 0,
    claim: ClaimsOption = None,
    quantile: QuantilesOption = None,
    baseline: BaselineOption = None,
    json: JsonOption = False,
    device: DeviceOption = "cpu",
    engine: EngineOption = None,
    scheduler: SchedulerOption = None,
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
    problem: ProblemArgument,
    algorithm: AlgorithmOption,
    out: Annotated[Path, typer.Option(help="A NetCDF file for ArviZ.")],
    own: OwnOption = None,
    data: DataOption = None,
    ids: IdsOption = None,
    n: CountOption = None,
    seed: SeedOption = 0,
    device: DeviceOption = "cpu",
    engine: EngineOption = None,
    scheduler: SchedulerOption = None,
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
    problem: ProblemArgument,
    algorithm: AlgorithmOption,
    data: Annotated[Path, typer.Option(help="Instances in an .npz, .npy or CSV file.")],
    out: Annotated[Path, typer.Option(help="An .npz, .npy or .csv file for the solutions.")],
    own: OwnOption = None,
    ids: IdsOption = None,
    max_steps: Annotated[int | None, typer.Option(help="A step limit in place of t_max.")] = None,
    seed: SeedOption = 0,
    device: DeviceOption = "cpu",
    engine: EngineOption = None,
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
    problem: ProblemArgument,
    algorithm: Annotated[str, typer.Option(help="A saved solver, or the folder that holds it.")],
    out: Annotated[Path, typer.Option(help="A folder for NAME.h, NAME.c and certificate.json.")],
    own: OwnOption = None,
    data: DataOption = None,
    ids: IdsOption = None,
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
    """Run a command. An error becomes one line on standard error, and a status other than 0."""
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
