"""Curve fits, against SciPy and against NIST's certified values."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import scipy.optimize
import torch
from hypothesis import given
from hypothesis import strategies as st

import markov_l2o as ml
from markov_l2o.engine.kernel import Kernel
from markov_l2o.engine.native import compiler, runner
from markov_l2o.engine.rollout import Batch, rollout
from markov_l2o.problems import curve_fit
from markov_l2o.utils.symmetric import Factorised

T = np.linspace(0, 4, 30)
RNG = np.random.default_rng(0)
DECAYS = RNG.uniform(2, 4, (40, 1)) * np.exp(-RNG.uniform(0.5, 2, (40, 1)) * T) + RNG.normal(0.5, 0.05, (40, 30))


def decay(t, p):
    return p[0] * (-p[1] * t).exp() + p[2]


def scipy_fit(t, y, **options):
    tight = {"ftol": 1e-14, "xtol": 1e-14, "gtol": 1e-14, "method": "trf", "jac": "3-point"}
    return scipy.optimize.curve_fit(lambda t, a, k, c: a * np.exp(-k * t) + c, t, y, [3, 1, 0.7], **tight, **options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"sigma": 0.02 + T / 50},
        {"sigma": 0.02 + T / 50, "absolute_sigma": True},
        {"bounds": ([0, 0, 0.6], [9, 9, 9])},
        *({"loss": loss, "f_scale": 0.1} for loss in ("soft_l1", "huber", "cauchy", "arctan")),
    ],
)
def test_parameters_and_covariance_are_scipys(options):
    y = DECAYS[:3] + ("loss" in options) * (np.arange(30) == 7)
    solution = ml.solve(curve_fit(decay, T, y, [3, 1, 0.7], **options))
    for i in range(3):
        x, covariance = scipy_fit(T, y[i], **options)
        assert (np.abs(solution.x[i].numpy() - x) < 1e-3 * np.sqrt(covariance.diagonal())).all()
        np.testing.assert_allclose(solution.covariance[i], covariance, rtol=2e-3, atol=1e-8)
    assert solution.at_bound.tolist() == [[False, False, "bounds" in options]] * 3


def test_poisson_counts_get_the_maximum_likelihood_and_fishers_errors():
    counts = np.random.default_rng(1).poisson(20 * np.exp(-T) + 0.7, (2, 30))
    solution = ml.solve(curve_fit(decay, T, counts, [10, 2, 1], loss="poisson"))

    def cost(p):
        return np.sum((mean := p[0] * np.exp(-p[1] * T) + p[2]) - counts[0] * np.log(mean))

    best = scipy.optimize.minimize(cost, [20, 1, 1], method="Nelder-Mead", options={"xatol": 1e-9, "fatol": 1e-12}).x
    np.testing.assert_allclose(solution.x[0], best, rtol=2e-4)
    jacobian = np.stack([fall := np.exp(-best[1] * T), -best[0] * T * fall, np.ones(30)])
    fisher = jacobian / (best[0] * fall + best[2]) @ jacobian.T
    np.testing.assert_allclose(solution.covariance[0], np.linalg.inv(fisher), rtol=1e-3)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "function",
    [
        lambda w, p: torch.exp(-1j * p[0] * w),
        lambda w, p: (1j * w * p[0]) ** 2.5,  # At w = 0 its logarithm is infinite.
        lambda w, p: 1 + 2 / (1 + (1j * (w + 1) * p[0]) ** 0.8),
        lambda w, p: torch.sqrt(p[0] + 1j * w).tanh() * torch.polar(p[0], w).conj() - (p[0] * (1 + 1j)).sin(),
    ],
)
def test_complex_curves_are_fitted_in_c(function):
    w = torch.linspace(0, np.pi, 9).double()
    y = function(w, torch.tensor([0.8], dtype=torch.float64)).numpy()
    assert ml.solve(curve_fit(function, w, y, [1.0]), {"y": y}, engine="native").x.item() == pytest.approx(
        0.8, abs=1e-9
    )


def test_gaps_lengths_and_own_abscissas():
    t = np.arange(100.0)
    y = np.where((t >= 40) & (t < 60), np.nan, 3 * t)
    for curve in (y, np.ma.masked_invalid(y), np.ma.array(3 * t + 9 * np.isnan(y), mask=np.isnan(y)), pd.Series(y)):
        assert ml.solve(curve_fit(lambda t, p: p[0] * t, t, y, [1]), {"y": curve}).x == pytest.approx(3)
    lines = {"x": [t[:40], t[:55] / 2], "y": [2 * t[:40] + 1, t[:55] + 1]}
    problem = curve_fit(lambda t, p: p["slope"] * t + p["offset"], lines["x"], lines["y"], {"slope": 1, "offset": 0})
    solution = ml.solve(problem, lines)
    np.testing.assert_allclose([solution.x["slope"], solution.x["offset"]], [[2, 2], [1, 1]])


def test_a_gap_is_the_same_as_a_point_left_out():
    y = np.where(np.arange(30) % 4, DECAYS[0], np.nan)
    solution = ml.solve(curve_fit(decay, T, DECAYS, [1, 1, 0]), {"y": y})
    covariance = scipy_fit(T[np.isfinite(y)], y[np.isfinite(y)])[1]
    np.testing.assert_allclose(solution.standard_errors, np.sqrt(covariance.diagonal()), rtol=1e-3)


@pytest.fixture(scope="module")
def solver():
    return ml.learn(curve_fit(decay, T, DECAYS.reshape(5, 8, 30), [1, 1, 0], bounds=(-9, 9)))


def test_a_volume_gives_maps_and_a_hopeless_curve_fails_alone(solver, tmp_path):
    y = DECAYS[:24].reshape(2, 3, 4, 30).copy()
    y[0, 0, 0], y[0, 0, 1, 2:], y[0, 0, 2, 5] = np.nan, np.nan, np.inf
    solver.save(tmp_path / "solver")
    maps = ml.load(tmp_path / "solver", solver.problem).solve({"y": y})
    assert maps.x.shape == maps.standard_errors.shape == (2, 3, 4, 3) and maps.covariance.shape == (2, 3, 4, 3, 3)
    assert maps.solved.flatten().tolist() == [False] * 3 + [True] * 21 and maps.standard_errors[0, 0, :3].isnan().all()
    alone = solver.solve({"y": y[1, 2, 3]})
    assert torch.equal(alone.x, maps.x[1, 2, 3]) and torch.equal(alone.covariance, maps.covariance[1, 2, 3])
    assert "quality" in solver.certificate


@pytest.mark.parametrize(
    ("theta", "message"),
    [
        ({"y": DECAYS[0], "x": 2 * T}, "one x for all"),
        ({"y": DECAYS.T}, "40 points"),
        ({"y": DECAYS[:, :9]}, "9 points"),
    ],
)
def test_curves_that_do_not_match_are_refused(solver, theta, message):
    with pytest.raises(ValueError, match=message):
        solver.solve(theta)


def test_parameters_that_act_only_together_are_undetermined():
    problem = curve_fit(lambda t, p: p[0] * p[1] * (-p[2] * t).exp() + p[3], T, DECAYS, [1, 2, 1, 0])
    solution = ml.solve(problem, {"y": DECAYS[0]})
    assert solution.solved and solution.undetermined.tolist() == [True, True, False, False]
    assert solution.x[2] == pytest.approx(scipy_fit(T, DECAYS[0])[0][1], rel=1e-4)


@pytest.mark.parametrize("units", [[1e-9, 1e7, 1], [1e12, 1e-5, 1e-20]])
def test_units_change_no_step(units):
    units = torch.tensor(units, dtype=torch.float64)
    plain = ml.solve(curve_fit(decay, T, DECAYS, [1, 1, 0]))
    scaled = ml.solve(
        curve_fit(lambda t, p: 1e6 * decay(t, p / units), T, 1e6 * DECAYS, units * torch.tensor([1, 1, 0]))
    )
    assert torch.equal(plain.steps, scaled.steps) and torch.allclose(plain.x, scaled.x / units)


# From NIST's Statistical Reference Datasets: model, x, y, the harder start, and the certified values and deviations.
NIST = {
    "BoxBOD": (
        lambda x, b: b[0] * (1 - (-b[1] * x).exp()),
        *([1, 2, 3, 5, 7, 10], [109, 149, 149, 191, 213, 224], [1, 1]),
        *([213.80940889, 0.54723748542], [12.354515176, 0.10455993237]),
    ),
    "MGH10": (
        lambda x, b: b[0] * (b[1] / (x + b[2])).exp(),
        list(range(50, 130, 5)),
        [34780, 28610, 23650, 19630, 16370, 13720, 11540, 9744, 8261, 7030, 6005, 5147, 4427, 3820, 3307, 2872],
        *(
            [2, 400000, 25000],
            [5.6096364710e-3, 6181.3463463, 345.22363462],
            [1.5687892471e-4, 23.309021107, 0.78486103508],
        ),
    ),
}


@pytest.mark.parametrize("name", NIST)
def test_nists_hardest(name):
    model, x, y, start, values, deviations = NIST[name]
    solution = ml.solve(curve_fit(model, x, y, start), {"y": y})
    np.testing.assert_allclose([solution.x, solution.standard_errors], [values, deviations], rtol=1e-4)


@pytest.mark.parametrize("rate", [30.0, 300.0, 1e5])
def test_a_plateau_is_never_called_solved(rate):
    model, x, y, *_ = NIST["BoxBOD"]
    problem = curve_fit(model, x, y, [np.mean(y), rate])
    assert not ml.solve(problem, {"y": y}, ml.algorithms.GradientDescent(0.0), max_steps=1).solved


def test_a_plain_loss_with_a_plateau_gets_the_best_fit_and_a_certificate_that_tells():
    t = torch.tensor([1.0, 2, 3, 5, 8, 12], dtype=torch.float64)

    def theta():
        return {"y": 300 * (1 - (-t / 2).exp()) + pyro.sample("e", dist.Normal(torch.zeros(6), 2.0).to_event(1))}

    def loss(p, theta):
        return (p[0] * (1 - (-p[1] * t).exp()) - theta["y"]).square().sum()

    problem = ml.Problem(theta, loss, start=[120.0, 0.8], stop=ml.stop.gradient_below(1e-4), t_max=300)
    classical = ml.certify(problem, ml.algorithms.LBFGS(), 200, claims=["solved", "quality"])
    solver = ml.learn(problem, n=1000)
    assert classical["solved"].bound > 0.95 and classical["quality"].bound < 0.1
    assert solver.certificate["quality"].bound > 0.98 and ml.sample(problem, solver).final_loss.median() < 20


def test_a_peak_that_may_lie_anywhere_is_found_more_often_than_from_a_fixed_start():
    x, rng = np.linspace(0, 50, 40), np.random.default_rng(0)
    places = rng.uniform(3, 47, (900, 1))
    y = 5 * np.exp(-((x - places) ** 2) / 6) + rng.normal(0, 0.1, (900, 40))
    problem = curve_fit(lambda x, p: p[0] * (-((x - p[1]) ** 2) / 6).exp(), x, y, [4, 25], ([0, 0], [20, 50]))
    found = [
        np.mean(np.abs(s.x[:, 1].numpy() - places[:, 0]) < 0.5)
        for s in (ml.solve(problem), ml.learn(problem).solve({"y": y}))
    ]
    assert found[0] < 0.6 and found[1] > 0.995


@pytest.mark.parametrize("size", [3, 14])
def test_the_jacobian_is_autograds_and_costs_a_call_for_each_parameter(size):
    matrix = torch.randn(20, size, dtype=torch.float64, generator=torch.Generator().manual_seed(0))

    def residuals(x, theta):
        return torch.cat(
            [(matrix @ x).tanh().cumsum(0) * x[0] - theta["c"], x.sort().values.softmax(0), x.where(x > 0, 0)]
        )

    class Newton(ml.algorithms.GradientDescent):
        def step(self, alpha, oracle, state, eta):
            return state._replace(x=state.x - oracle.jacobian(state.x).T @ oracle.residuals(state.x) / 100)

    problem = ml.Problem({"c": [1.0]}, ml.least_squares(residuals), start=matrix[0], stop=ml.stop.never(), t_max=1)
    runs = ml.sample(problem, Newton(1.0), engine="native")
    gradient = torch.func.grad(problem.loss)(matrix[0], {"c": 1.0})
    assert torch.allclose(runs.x[0], matrix[0] - gradient / 100) and runs.oracle_calls == size


@pytest.mark.parametrize("make", [ml.problems.spots, ml.problems.diffusion])
def test_runs_abreast_give_the_same_bits_and_the_torch_engine_the_same_steps(make):
    problem, algorithm = make(), ml.algorithms.LevenbergMarquardt()
    y = ml.sample(problem, algorithm, 203, keep=["theta"]).theta["y"]
    y[3], y[11, ::3] = torch.nan, torch.nan
    kernel = Kernel(problem, algorithm, detailed=False)
    alone = rollout(kernel, Batch({"y": y}, 203), ["x", "loss"])
    kernel.build_ahead(for_batches=True)
    assert compiler.is_ready(runner.library_text(kernel.runner._source_abreast), 60)
    assert kernel.runner.for_batch(10**6) is not kernel.runner
    abreast = rollout(kernel, Batch({"y": y}, 203), ["x"])
    torch.testing.assert_close(
        (abreast.stats, abreast.kept["x"]), (alone.stats, alone.kept["x"]), rtol=0, atol=0, equal_nan=True
    )
    assert torch.equal(ml.solve(problem, {"y": y[:20]}, engine="torch").steps, alone.stats["steps"][:20])


@given(st.integers(1, 10), st.integers(0, 99))
def test_a_factorised_matrix_solves_as_numpy_does(size, seed):
    rng = np.random.default_rng(seed)
    root, ridge, b = rng.normal(size=(size, size)), rng.uniform(0.1, 1, size), rng.normal(size=size)
    factors, truth = (
        Factorised(torch.tensor(root @ root.T), torch.tensor(ridge)),
        np.linalg.solve(root @ root.T + np.diag(ridge), b),
    )
    np.testing.assert_allclose(
        [*factors.solve(torch.tensor(b)), factors.inverse_form(torch.tensor(b))], [*truth, b @ truth]
    )
