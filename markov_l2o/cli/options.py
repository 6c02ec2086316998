"""The arguments and options that several commands share, with their help."""

from pathlib import Path
from typing import Annotated

import typer

ProblemArgument = Annotated[str, typer.Argument(help="A name from `list`, or file.py:name.", show_default=False)]
AlgorithmOption = Annotated[str, typer.Option(help="A name from `list`, file.py:name, or a saved solver.")]
OwnOption = Annotated[
    str | None, typer.Option("--class", help="file.py:name of the algorithm inside a saved solver, if it is yours.")
]
DataOption = Annotated[
    Path | None, typer.Option(help="Instances in an .npz, .npy or CSV file, or pictures for the imaging problems.")
]
IdsOption = Annotated[
    list[str] | None, typer.Option("--id", help="A column of a table that is no data. Repeat it for several.")
]
CountOption = Annotated[int | None, typer.Option("--n", help="The number of problems.")]
DeltaOption = Annotated[float, typer.Option(help="The certificate may be wrong with this probability.")]
SeedOption = Annotated[int, typer.Option(help="The same seed gives the same result.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the certificate as JSON and nothing else.")]
DeviceOption = Annotated[str, typer.Option(help="cpu or cuda.")]
EngineOption = Annotated[str | None, typer.Option(help="native or torch. By default, the quicker for the problem.")]
SchedulerOption = Annotated[str | None, typer.Option(help="The address of a Dask scheduler to run on.")]
ClaimsOption = Annotated[
    list[str] | None,
    typer.Option(
        "--claim",
        help="Certify these in place of the defaults: default, stopping_time, solved, rate, convergence_conditions, "
        "budget, quality, oracle_calls, band, quantile:P, error_quantile:P, or file.py:name. Repeat it for several.",
    ),
]
BaselineOption = Annotated[str | None, typer.Option(help="Also certify the speed-up over this algorithm.")]
QuantilesOption = Annotated[
    list[float] | None, typer.Option("--quantile", help="Also certify a budget for this share of problems.")
]
