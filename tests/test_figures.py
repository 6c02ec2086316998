"""Plots and ArviZ data."""

import arviz
import matplotlib
import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from toys import ridge, scalar

import markov_l2o as ml
from markov_l2o.algorithms import GradientDescent

matplotlib.use("agg")


@pytest.fixture
def ax():
    ax = Figure().subplots()
    yield ax
    ax.figure.draw_without_rendering()


@pytest.fixture(scope="module")
def mixed():
    """Runs of which some are solved, some time out and some diverge."""
    return ml.sample(scalar(t_max=900), GradientDescent(3.0), 300)


def labels(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_the_stopping_time_shows_its_bound_and_the_failed_runs(ax, mixed):
    certificate = ml.certify(scalar(t_max=900), GradientDescent(3.0), 300)
    assert ml.plot.stopping_time(mixed, certificate, ax=ax) is ax
    assert sum(bar.get_height() for bar in ax.patches) == 300 and ax.patches[-1].get_height() == mixed.failed.sum()
    assert ax.lines[-1].get_xdata()[0] == certificate["stopping_time"].bound


def test_loss_bands_show_the_median_and_keep_users_text(ax, mixed):
    runs = ml.sample(scalar(), GradientDescent(1.0), 101)
    ml.plot.loss(runs, {r"_cost in $\oops$": mixed}, ax=ax)
    np.testing.assert_allclose(ax.lines[0].get_ydata()[:5], runs.loss.median(0).values[:5])
    assert len(labels(ax)) == 2 and "fail" in labels(ax)[1]


def test_the_budget_shows_the_band_and_the_quantiles(ax):
    certificate = ml.certify(scalar(), GradientDescent(1.0), claims=["band", ml.claims.Quantile(0.9)])
    ml.plot.budget(ml.sample(scalar(), GradientDescent(1.0)), certificate, ax=ax)
    assert len(labels(ax)) == 3


def test_events_and_svi(ax, momentum_solver):
    assert len(ml.plot.events(momentum_solver.certificate, ax=ax).patches) == 6
    assert tuple(ml.plot.svi(momentum_solver).lines[0].get_ydata()) == momentum_solver.history


def test_trajectories_over_contours(ax):
    problem = scalar(start=torch.ones(2), stop=ml.stop.loss_below(1e-3))
    runs = ml.sample(problem, GradientDescent(1.0), 3, keep=["iterates", "theta"])
    np.testing.assert_allclose(ml.plot.trajectories(problem, runs, ax=ax).lines[1].get_xydata(), runs[1].iterates)


@pytest.mark.parametrize("rate", [0.0, 1e200])
def test_a_summary_of_runs_that_all_fail(rate):
    figure = ml.plot.summary(ml.sample(scalar(), GradientDescent(rate), 5), figure=Figure())
    figure.draw_without_rendering()
    assert len(figure.axes) == 4


def test_arviz_summarises_plots_and_stores_the_runs(momentum_solver, tmp_path):
    runs = ml.sample(ridge(), momentum_solver.posterior, 30, keep=["loss", "iterates", "alpha", "theta"])
    data = runs.to_arviz()
    assert data.posterior_predictive["iterates"].dims == ("chain", "draw", "step", "iterates_dim_0")
    summary = arviz.summary(data, kind="stats", round_to=6)
    assert float(summary.loc["stopping_time", "mean"]) == pytest.approx(float(runs.stopping_time.mean()), rel=1e-4)
    assert arviz.plot_trace(data, var_names=["alpha.rate"]) is not None
    data.to_netcdf(str(tmp_path / "runs.nc"))
    np.testing.assert_array_equal(arviz.from_netcdf(tmp_path / "runs.nc").posterior_predictive["loss"][0], runs.loss)


def test_arviz_has_the_prior_and_the_posterior_of_alpha(momentum_solver):
    data = momentum_solver.to_arviz(200)
    assert float(np.log(data.prior["rate"]).mean()) == pytest.approx(-4, abs=0.3)
    assert data.posterior["beta"].std() < data.prior["beta"].std() / 2


def test_a_key_that_is_named_like_a_dimension_is_kept():
    theta = {"c": [0.5, 0.7], "draw": [7.0, 8], "draw_": [1.0, 2], "chain": [3.0, 4]}
    problems = ml.sample(scalar(theta), GradientDescent(1.0)).to_arviz()["problems"]
    assert [problems[key].values.tolist() for key in ("draw__", "draw_", "chain_")] == [[[7, 8]], [[1, 2]], [[3, 4]]]


def test_failed_runs_stand_at_the_value_that_they_count_as():
    runs = ml.sample(scalar({"c": [0.5] * 30 + [1e-3]}, t_max=500), GradientDescent(1.0))
    ax = ml.plot.stopping_time(runs, ax=Figure().subplots())
    assert (
        ax.patches[-1].get_center()[0] == pytest.approx(ax.get_xticks()[-1])
        and ax.get_xticklabels()[-1].get_text() == "500"
    )
