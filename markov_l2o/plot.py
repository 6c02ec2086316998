"""Figures. Each function draws on the axes it is given, or on new ones, and returns them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from matplotlib.ticker import MaxNLocator, PercentFormatter

from .certificates.certificate import Certificate, Claim, outwards, percent
from .interface.oracle import Oracle
from .interface.problem import Problem
from .problems.fitting import Curves
from .process import functionals
from .process.events import Event
from .process.runs import Runs
from .solution import Solution
from .solver import Solver
from .utils import trees
from .utils.precision import Promote

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

__all__ = ["budget", "events", "fits", "loss", "rate", "residual", "stopping_time", "summary", "svi", "trajectories"]

_BOUND, _FAILED = "black", "firebrick"


def _pyplot() -> Any:
    import matplotlib.pyplot

    return matplotlib.pyplot


def _axes(ax: Axes | None) -> Axes:
    return _pyplot().subplots(layout="constrained")[1] if ax is None else ax


def _plain(text: str) -> str:
    """Users' text, kept from being read as mathematics or, after an underscore, hidden from the legend."""
    return ("\u200b" if text.startswith("_") else "") + text.replace("$", r"\$")


def _claim(certificate: Certificate | None, name: str) -> Claim | None:
    return None if certificate is None else certificate.get(name)


def loss(runs: Runs, baselines: Mapping[str, Runs] | None = None, *, ax: Axes | None = None) -> Axes:
    """The median and the 5% to 95% band of the loss over steps. A run that diverged counts as infinite from then on."""
    return _bands(_axes(ax), runs, baselines, "loss", lambda part: part.loss)


def residual(runs: Runs, baselines: Mapping[str, Runs] | None = None, *, ax: Axes | None = None) -> Axes:
    """Like `loss`, for the quantity that the stopping rule watches."""
    ax = _bands(_axes(ax), runs, baselines, runs.setting.quantity, lambda part: part.residual)
    if np.isfinite(runs.setting.tolerance):
        ax.axhline(runs.setting.tolerance, color=_BOUND, linestyle=":", linewidth=1)
    return ax


def _bands(
    ax: Axes, runs: Runs, baselines: Mapping[str, Runs] | None, label: str, curve: Callable[[Runs], Any]
) -> Axes:
    shown, ends, tops = [], [1], []
    for name, part in [(runs.setting.algorithm, runs), *(baselines or {}).items()]:
        values = curve(part).double()
        lost = part.diverged[:, None] & (torch.arange(values.shape[1]) >= part.steps[:, None])
        bands = np.quantile(
            values.masked_fill(lost | values.isnan(), np.inf), [0.05, 0.5, 0.95], 0, method="inverted_cdf"
        )
        end = int(np.quantile(part.steps, 0.95, method="inverted_cdf"))
        low, median, high = bands[:, : end + 1]
        finite = bands[np.isfinite(bands)]
        failed = part.scores_worst()
        failures = f" ({failed.double().mean():.1%} fail)" if failed.any() else ""
        (line,) = ax.plot(median, label=_plain(name) + failures)
        ax.fill_between(
            range(end + 1), low, np.minimum(high, finite.max(initial=0)), color=line.get_color(), alpha=0.2, lw=0
        )
        shown.append(finite)
        ends.append(end)
        tops.append(high[0])
    values = np.concatenate(shown)
    if values.size and values.min() >= 0 and values.max() > 0:
        ax.set_yscale("log")
        tolerance = runs.setting.tolerance if label == runs.setting.quantity else np.nan
        least = np.fmax(values[values > 0].min() / 1.5, tolerance / 1e3)
        ax.set_ylim(least, 2 * min(values.max(), 1e3 * max(max(tops), least)))
    if max(ends) > 10 * max(ends[1], 1):
        ax.set_xscale("symlog", linthresh=10)
        ax.xaxis.set_major_formatter("{x:g}")
    ax.set(xlabel="step", ylabel=f"{label} (median, 5% to 95%)", xlim=(0, max(ends)))
    ax.legend(fontsize="small")
    return ax


def _histogram(ax: Axes, runs: Runs, failed: Any, values: Any, bins: Any, claim: Claim | None, label: str) -> Axes:
    label_of_good = "finished" if runs.setting.proves or not runs.setting.stops else "solved"
    ax.hist(values[~failed], bins=bins, color="C0", label=label_of_good)
    ticks = [t for t in MaxNLocator(5, integer=bins[-1] > 2).tick_values(bins[0], bins[-1]) if bins[0] <= t <= bins[-1]]
    names = [f"{tick:g}" for tick in ticks]
    if failed.any():
        # They all sit at the worst value, which would squeeze the others out of sight. So the axis breaks.
        span, causes = bins[-1] - bins[0], ("timed_out", "diverged", "infeasible", "unbounded")
        counts = {cause.replace("_", " "): int((getattr(runs, cause) & failed).sum()) for cause in causes}
        text = ", ".join(f"{count} {cause}" for cause, count in counts.items() if count)
        ax.bar(place := bins[-1] + 0.14 * span, int(failed.sum()), 0.04 * span, color=_FAILED, label=text)
        ax.axvline(bins[-1] + 0.06 * span, color="0.6", linestyle=":", linewidth=1)
        ticks, names = [*ticks, place], [*names, f"{values[failed].max():g}"]
    ax.axvline(float(values.mean()), color="C1", label=f"mean {values.mean():.4g}")
    if claim is not None:
        ax.axvline(
            claim.bound, color=_BOUND, linestyle="--", label=f"certified mean ≤ {outwards(claim.bound, upper=True)}"
        )
    ax.set_xticks(ticks, names)
    ax.set(xlabel=label, ylabel="runs", ylim=(0, 1.4 * ax.get_ylim()[1]))  # Room for the legend.
    ax.legend(fontsize="small")
    return ax


def stopping_time(runs: Runs, certificate: Certificate | None = None, *, ax: Axes | None = None) -> Axes:
    """A histogram of the stopping time, with its certified mean. Failed runs stand beyond a break in the axis."""
    times, claim = runs.stopping_time, _claim(certificate, "stopping_time")
    failed = runs.scores_worst()
    most = max([*times[~failed].tolist(), float(times.mean()), claim.bound if claim else 1])
    width = np.ceil((most + 1) / 60)
    return _histogram(_axes(ax), runs, failed, times, np.arange(-0.5, most + width, width), claim, "stopping time")


def rate(runs: Runs, certificate: Certificate | None = None, *, ax: Axes | None = None) -> Axes:
    """A histogram of the rate, with its certified mean."""
    rates = functionals.rate(runs)
    low, high = float(rates.min()), max(float(rates.max()), 1e-3)
    bins = np.linspace(max(low - 0.02 * high, 0), high, 50)
    return _histogram(
        _axes(ax), runs, runs.failed, rates, bins, _claim(certificate, "rate"), f"rate of the {runs.setting.gap}"
    )


def budget(runs: Runs, certificate: Certificate | None = None, *, ax: Axes | None = None) -> Axes:
    """The share of problems solved within each budget, with the certified band and quantiles, if any."""
    ax, times = _axes(ax), np.sort(runs.steps[runs.finished].numpy())
    end = max(int(runs.steps.max()), 1)
    shares = np.arange(len(times) + 1) / len(runs)
    ax.step([0, *times, end], [*shares, shares[-1]], where="post", label="sampled")
    for claim in (certificate or {}).values():
        if "shares" in claim.details:
            steps, band = claim.details["steps"], claim.details["shares"]
            ax.step(
                [0, *steps, max(end, steps[-1])],
                [0, *band, band[-1]],
                "--",
                where="post",
                c=_BOUND,
                label="certified band",
            )
        elif claim.details.keys() - {"levels", "budgets"} == {"p"} and np.isfinite(claim.bound):
            ax.plot(
                claim.bound,
                claim.details["p"],
                "o",
                label=f"certified: {percent(claim.details['p'])} in {claim.bound:g}",
            )
    ax.set(
        xlabel="steps allowed",
        ylabel=f"problems {'finished' if runs.setting.proves else 'solved'}",
        ylim=(0, 1.03),
        xlim=(0, None),
    )
    ax.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.legend(fontsize="small", loc="lower right")
    return ax


def events(source: Certificate | Runs, events: Mapping[str, Event] | None = None, *, ax: Axes | None = None) -> Axes:
    """The share of runs in each event: those given, for runs, or the convergence conditions of a certificate."""
    ax, bounds = _axes(ax), {}
    if isinstance(source, Runs):
        shares = {name: float(event(source).double().mean()) for name, event in (events or {}).items()}
        shares = {"solved": float(source.solved.double().mean())} | shares
    else:
        claims = {name: source[name] for name in ("solved", "convergence_conditions") if name in source}
        parts = {name: 1 - share for c in claims.values() for name, share in c.details.get("failures", {}).items()}
        shares = {name: claim.empirical for name, claim in claims.items()} | parts
        shares.pop("finishing", None)
        bounds = {i: claim.bound for i, claim in enumerate(claims.values())}
    labels = [f"{_plain(name).replace('_', ' ')}\n{share:.1%}" for name, share in shares.items()]
    ax.barh(range(len(shares)), list(shares.values()), 0.6, tick_label=labels, label="seen")
    if bounds:
        ax.plot(
            list(bounds.values()), list(bounds), "|", color=_BOUND, markersize=24, mew=2, label="certified at least"
        )
        ax.legend(fontsize="small", loc="lower left", bbox_to_anchor=(0, 1), ncols=2, markerscale=0.4)
    least = min([*shares.values(), *bounds.values(), 0.98])
    ax.set(xlabel="share of runs", xlim=(max(0, 2 * least - 1), 1), ylim=(len(shares) - 0.4, -0.6))
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    return ax


def svi(solver: Solver, *, ax: Axes | None = None) -> Axes:
    """The loss of SVI at each step of fitting the solver's posterior."""
    ax = _axes(ax)
    ax.plot(solver.history)
    ax.set(xlabel="SVI step", ylabel="−ELBO (a noisy estimate, not the certificate)")
    return ax


def trajectories(problem: Problem, runs: Runs, *, most: int = 12, ax: Axes | None = None) -> Axes:
    """Paths of runs that kept their "iterates" and "theta", over the contours of the first run's loss."""
    if problem.dimension != 2:
        raise ValueError(f"trajectories can be drawn in 2 dimensions, but this problem has {problem.dimension}")
    ax, shown = _axes(ax), [runs[i] for i in range(min(most, len(runs)))]
    paths = [torch.cat([part.reshape(len(part), -1) for part in trees.leaves(run.iterates)], 1) for run in shown]
    points = torch.cat([path[:2] if run.diverged else path for run, path in zip(shown, paths, strict=True)])
    points = points.nan_to_num(0, 0, 0)
    low, high = points.amin(0), points.amax(0)
    margin = 0.15 * (high - low).max() + 1e-9
    grid = [
        torch.linspace(float(a - margin), float(b + margin), 60, dtype=problem.dtype)
        for a, b in zip(low, high, strict=True)
    ]
    with Promote(problem.dtype), torch.no_grad():
        heights = np.array([float(Oracle(problem, shown[0].theta).objective(x)) for x in torch.cartesian_prod(*grid)])
    levels = np.unique(np.quantile(heights[np.isfinite(heights)], np.linspace(0.05, 0.97, 12) ** 2))
    ax.contour(*grid, heights.reshape(60, 60).T, levels=levels, colors="0.75", linewidths=0.8)
    for run, path in zip(shown, paths, strict=True):
        ax.plot(*path.T, ".-", color=_FAILED if run.failed else "C0", markersize=3, linewidth=0.8, alpha=0.7)
    ax.plot(*paths[0][0], "o", color=_BOUND)
    ax.set(xlabel="x₁", ylabel="x₂", xlim=grid[0][[0, -1]].tolist(), ylim=grid[1][[0, -1]].tolist())
    return ax


def fits(problem: Problem, theta: Any, solution: Solution, chosen: Sequence[Any], *, figure: Any = None) -> Any:
    """For each `chosen` index into the curves `theta` of a `curve_fit`: the points, the fit and the residuals."""
    if not isinstance(curves := problem.prepare, Curves):
        raise ValueError("plot.fits needs a problem from ml.problems.curve_fit")
    rows, axes = problem.conform(theta, problem.examples[0])
    figure = _pyplot().figure(figsize=(3.5 * len(chosen), 4), layout="constrained") if figure is None else figure
    grid = figure.subplots(2, len(chosen), sharex="col", squeeze=False, height_ratios=[2, 1])
    for index, (top, bottom) in zip(chosen, grid.T, strict=True):
        one = trees.take(rows, int(np.arange(np.prod(axes, dtype=int)).reshape(axes)[index]))
        x, p = curves.shared.get("x", one.get("x")), trees.take(solution.x, index)
        y = torch.complex(one["y"], one["y_imaginary"]) if curves.is_complex else one["y"]
        is_axis = isinstance(x, torch.Tensor) and x.shape == y.shape
        places = x if is_axis else torch.arange(len(y))
        with Promote(problem.dtype):
            fitted, order = curves.model(x, p), places.argsort()
        for part in (torch.real, torch.imag)[: 1 + curves.is_complex]:
            (points,) = top.plot(places, part(y), "o", markersize=3)
            top.plot(places[order], part(fitted)[order], color=points.get_color(), linewidth=1)
            bottom.plot(places, part(y - fitted), "o", markersize=3)
        bottom.axhline(0, color=_BOUND, linewidth=0.8)
        top.set(title=f"curve {index}: {np.asarray(solution.status)[index]}")
        bottom.set(xlabel="x" if is_axis else "point")
    grid[0, 0].set(ylabel="data and fit")
    grid[1, 0].set(ylabel="residual")
    return figure


def summary(
    runs: Runs,
    certificate: Certificate | None = None,
    baselines: Mapping[str, Runs] | None = None,
    *,
    figure: Figure | None = None,
) -> Figure:
    """The error over steps, the stopping time, the rate and the share solved, in one figure."""
    figure = _pyplot().figure() if figure is None else figure
    figure.set_layout_engine("constrained")
    figure.set_size_inches(10, 7)
    (a, b), (c, d) = figure.subplots(2, 2)
    residual(runs, baselines, ax=a)
    stopping_time(runs, certificate, ax=b)
    rate(runs, certificate, ax=c)
    budget(runs, certificate, ax=d)
    problem = "" if certificate is None else " on " + certificate.about["problem"].split(" (")[0]
    figure.suptitle(_plain(f"{runs.setting.algorithm}{problem}: {len(runs):,} sampled runs"))
    return figure
