"""Each algorithm against an outside implementation or solver."""

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse.linalg
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyro import poutine
from sklearn.linear_model import Lasso
from toys import Rate, Simple, ridge, row, scalar

import markov_l2o as ml
from markov_l2o import algorithms as a
from markov_l2o.algorithms.catalogue import LEARNED


def path(problem, algorithm):
    run = ml.sample(problem, algorithm, 1, keep=["iterates", "theta"])[0]
    return run.iterates, run.theta


def torch_path(problem, theta, make, steps):
    x = problem.start.clone().requires_grad_()
    optimizer, points = make([x]), [problem.start]

    def closure():
        optimizer.zero_grad()
        loss = problem.loss(x, theta)
        loss.backward()
        return loss

    for _ in range(steps):
        optimizer.step(closure)
        points.append(x.detach().clone())
    return torch.stack(points)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (a.GradientDescent(0.01), lambda x: torch.optim.SGD(x, 0.01)),
        (a.HeavyBall(0.01, 0.8), lambda x: torch.optim.SGD(x, 0.01, momentum=0.8)),
        (a.SGD(0.01, 0.5), lambda x: torch.optim.SGD(x, 0.01, momentum=0.5)),
        (a.Adam(0.05), lambda x: torch.optim.Adam(x, 0.05)),
    ],
)
def test_first_order_methods_match_torch(ours, theirs):
    iterates, theta = path(ridge(t_max=30), ours)
    torch.testing.assert_close(iterates, torch_path(ridge(), theta, theirs, 30))


def test_nesterov_matches_torch_which_stores_the_extrapolated_point():
    x, theta = path(ridge(t_max=30), a.Nesterov(0.005, 0.8))
    theirs = torch_path(ridge(), theta, lambda x: torch.optim.SGD(x, 0.005, momentum=0.8, nesterov=True), 30)
    torch.testing.assert_close(x[1:] + 0.8 * x.diff(dim=0), theirs[1:])


def test_lbfgs_matches_torch_while_unit_steps_are_accepted():
    weights = torch.linspace(1, 2, 6).double()
    problem = scalar(start=torch.ones(6), t_max=7).replace(loss=lambda x, theta: (weights * x.cosh()).sum())
    iterates, theta = path(problem.replace(stop=ml.stop.never()), a.LBFGS(3))
    gradient = torch.func.grad(problem.loss)(problem.start, theta)

    def make(x):
        optimizer = torch.optim.LBFGS(x, gradient.abs().sum() / gradient.norm(), 1, history_size=3, tolerance_change=0)
        optimizer.register_step_post_hook(lambda *_: optimizer.param_groups[0].update(lr=1.0))
        return optimizer

    torch.testing.assert_close(iterates, torch_path(problem, theta, make, 7))


def test_lbfgs_solves_rosenbrock_about_as_quickly_as_scipy():
    problem = ml.Problem(
        {"c": [100.0]},
        lambda x, theta: (theta["c"] * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum(),
        start=torch.zeros(10),
        stop=ml.stop.gradient_below(1e-6),
        t_max=500,
    )
    run = ml.sample(problem, a.LBFGS())[0]
    options = {"gtol": 1e-6, "ftol": 0}
    theirs = scipy.optimize.minimize(
        scipy.optimize.rosen, np.zeros(10), jac=scipy.optimize.rosen_der, method="L-BFGS-B", options=options
    )
    np.testing.assert_allclose(run.x, theirs.x, atol=1e-5)
    assert run.steps <= 1.3 * theirs.nfev


def test_conjugate_gradients_match_scipy():
    iterates, theta = path(ridge(t_max=10), a.ConjugateGradients())
    hessian, b = (
        torch.func.hessian(ridge().loss)(iterates[0], theta),
        -torch.func.grad(ridge().loss)(iterates[0], theta),
    )
    theirs = []
    scipy.sparse.linalg.cg(hessian.numpy(), b.numpy(), maxiter=10, callback=lambda x: theirs.append(x.copy()))
    np.testing.assert_allclose(iterates[1:], theirs, atol=1e-8)


@pytest.mark.parametrize(
    "algorithm", [a.ISTA(), a.FISTA(), a.DouglasRachford(), a.ProximalNewton(), a.CoordinatewiseNetwork()]
)
def test_proximal_methods_reach_scikit_learns_lasso_solution(algorithm):
    problem = ml.problems.lasso(rows=12, dimension=8).replace(t_max=3000)
    run = ml.sample(problem, algorithm, 1)[0]
    zero, theta = torch.zeros(8).double(), run.theta
    matrix = torch.func.jacrev(lambda b: -torch.func.grad(problem.loss)(zero, {"b": b}))(theta["b"]).T
    theirs = Lasso(float(theta["mu"]) / 12, fit_intercept=False, tol=1e-14, max_iter=10**5).fit(matrix, theta["b"])
    assert run.solved
    np.testing.assert_allclose(run.x, theirs.coef_, atol=1e-4)


def test_restart_speeds_up_fista():
    restarted, plain = (
        ml.sample(ml.problems.lasso(), method, 30).stopping_time.mean() for method in (a.FISTA(), a.Nesterov())
    )
    assert 200 < restarted < 260 < plain


def test_mini_batches_are_the_models_noise():
    problem = ml.problems.network_minibatch().replace(t_max=3)
    trace = poutine.trace(ml.model(problem, a.SGD(1e-5))).get_trace(2)
    runs, weights = trace.nodes["_RETURN"]["value"], problem.start
    for t in range(3):
        rows = trace.nodes[f"eta/{t}/rows"]["value"][1]
        gradient = torch.func.grad(problem.loss)(weights, row(row(runs.theta, 1), rows))
        weights = {key: weights[key] - 1e-5 * gradient[key] for key in weights}
    torch.testing.assert_close(row(runs.x, 1), weights)


@pytest.mark.parametrize(("count", "size"), [(10, 4), (40, 3)])
def test_rows_are_uniform_and_without_replacement(count, size):
    torch.manual_seed(0)
    rows = poutine.trace(ml.Rows("y", count, size).sample).get_trace().nodes["rows"]["fn"].sample((20_000,))
    assert (rows.sort().values.diff() > 0).all()
    assert scipy.stats.chisquare(rows.flatten().bincount(minlength=count)).pvalue > 1e-3


PENALTIES = [
    ml.penalties.l1(0.7),
    ml.penalties.box(-1, 0.5),
    ml.penalties.non_negative(),
    ml.penalties.group(0.9, [4, 4, 7]),
]
vectors = st.lists(st.floats(-3, 3), min_size=3, max_size=3).map(lambda v: torch.tensor(v).double().round(decimals=3))


@pytest.mark.parametrize("penalty", PENALTIES)
@given(x=vectors, other=vectors, step=st.floats(0.1, 3))
def test_a_prox_minimises_and_its_result_is_stationary(penalty, x, other, step):
    step = torch.tensor(step).double()
    point = penalty.prox(x, step, {})
    rival = penalty.prox(other, step, {})
    ours, theirs = (penalty.value(u, {}) + (u - x).square().sum() / (2 * step) for u in (point, rival))
    assert ours <= theirs + 1e-12
    assert penalty.subgradient(point, (point - x) / step, {}).norm() < 1e-9
    approximate = ml.penalties.Penalty(penalty.value, penalty.prox).subgradient(point, other, {})
    assert float(approximate.norm()) == pytest.approx(float(penalty.subgradient(point, other, {}).norm()), abs=0.05)


@pytest.mark.parametrize("name", [name for name in LEARNED if name != "message-passing"])
def test_every_learned_algorithm_improves_on_its_prior(name):
    problem = ml.problems.lasso(12, 8) if "proximal" in name else ridge(stop=ml.stop.gradient_below(1e-2), t_max=60)
    problem = ml.problems.diffusion() if "levenberg" in name else problem
    problem = ml.problems.masses(3).replace(t_max=50) if name in ("active-set", "interior-point") else problem
    solver = ml.learn(problem, LEARNED[name](), n_prior=40, n=100, effort=0.3)
    assert solver.certificate["stopping_time"].empirical < ml.sample(problem, LEARNED[name](), 100).stopping_time.mean()


def test_the_safeguard_rescues_a_solver_far_outside_its_class_and_is_nearly_free_inside():
    solver = ml.learn(scalar(), Rate(), n_prior=100, n=100)
    far = scalar({"c": torch.logspace(-6, 6, 25)}, t_max=300)
    assert ml.sample(far, solver).solved.sum() < 8
    assert ml.sample(far, a.Safeguard(solver)).solved.all()
    plain, guarded = (
        ml.functionals.oracle_calls(ml.sample(scalar(), method, 300)) for method in (solver, a.Safeguard(solver))
    )
    assert plain.mean() <= guarded.mean() <= 1.1 * plain.mean()


@pytest.mark.parametrize("update", [lambda x: x, lambda x: x * torch.nan, lambda x: -x, lambda x: 1.5 * x + 1])
def test_the_safeguard_converges_whatever_it_wraps(update):
    problem = ml.problems.lasso(12, 8).replace(t_max=1500)
    runs = ml.sample(problem, a.Safeguard(Simple(lambda x, oracle: update(x))), 10)
    assert runs.solved.all()
    torch.testing.assert_close(runs.x, ml.sample(problem, a.FISTA(), 10).x, atol=1e-3, rtol=0)


def test_the_safeguard_costs_the_default_solver_no_calls(ridge_solver):
    plain, guarded = (ml.sample(ridge(), method, 100) for method in (ridge_solver, a.Safeguard(ridge_solver)))
    assert torch.equal(ml.functionals.oracle_calls(plain), ml.functionals.oracle_calls(guarded))


@pytest.mark.parametrize("coupled", [True, False])
def test_the_low_rank_basis_is_orthonormal_and_begins_with_the_most_curved_eigenvectors(coupled):
    factors = torch.randn(20, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    hessian = torch.linspace(2, 1, 20).double().diag() + coupled * factors @ factors.T
    ends, identity = torch.ones(4, 20).double(), torch.eye(20).double()
    problem = ml.Problem(
        {"c": torch.arange(4.0)}, lambda x, _: x @ hessian @ x / 2, start=ends[0], stop=ml.stop.never(), t_max=1
    )
    examples = ml.Examples(start=0 * ends, end=ends, gradients=lambda x: x @ hessian)
    alpha = (basis := ml.algorithms.LowRank(rank=3)).calibrate(problem, examples)
    q = basis.rotated(alpha, problem, identity)
    torch.testing.assert_close(basis.unrotated(alpha, problem, q), identity)
    torch.testing.assert_close(alpha["curvature"], (q.T @ hessian @ q).diagonal())
    torch.testing.assert_close(alpha["curvature"][:3], torch.linalg.eigvalsh(hessian).flip(0)[:3])
