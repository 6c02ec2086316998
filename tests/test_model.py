"""`ml.model` under Pyro's handlers, and functions of its traces."""

import math

import pyro
import pytest
import torch
from pyro import poutine
from toys import Coin, NoisyMomentum, Rate, Simple, dependent, ridge, row, scalar, scalar_steps, with_a_plate

import markov_l2o as ml
from markov_l2o import events, functionals
from markov_l2o.algorithms import FISTA, LBFGS, GradientDescent, HeavyBall


def traced(model, n=6):
    return poutine.trace(model).get_trace(n)


@pytest.fixture(autouse=True)
def seed():
    pyro.set_rng_seed(0)


def test_sites_have_their_documented_names_shapes_and_densities():
    trace = traced(ml.model(ridge(t_max=12), NoisyMomentum()))
    shapes = {name: tuple(site["value"].shape) for name, site in trace.iter_stochastic_nodes() if name != "problems"}
    noise = {f"eta/{t}/eta": (6, 30) for t in range(12)}
    assert shapes == {"alpha/rate": (), "alpha/beta": (), "theta/b": (6, 60), "theta/lam": (6,)} | noise
    assert trace.nodes["run/iterates"]["value"].shape == (6, 13, 30)
    trace.compute_log_prob()
    b = trace.nodes["theta/b"]
    torch.testing.assert_close(b["log_prob"], -b["value"].square().sum(1) / 2 - 30 * math.log(2 * math.pi))


def test_the_trace_determines_the_trajectory():
    problem = ridge(t_max=5)
    value = {
        name: site["value"]
        for name, site in traced(ml.model(problem, NoisyMomentum())).nodes.items()
        if "value" in site
    }
    theta = {"b": value["theta/b"][2].double(), "lam": value["theta/lam"][2].double()}
    x = velocity = torch.zeros(30).double()
    for t in range(5):
        gradient = torch.func.grad(problem.loss)(x, theta) * (1 + 0.1 * value[f"eta/{t}/eta"][2])
        velocity = value["alpha/beta"].double() * velocity - value["alpha/rate"].double() * gradient
        x = x + velocity
    torch.testing.assert_close(value["run/x"][2], x)


@pytest.mark.parametrize(
    "theta", [None, dependent, with_a_plate, lambda: {"c": torch.rand(())}, {"c": [0.2, 0.5, 0.7]}]
)
@pytest.mark.parametrize("algorithm", [Coin(), Rate()])
def test_replay_repeats_the_runs(theta, algorithm):
    model = ml.model(scalar(theta), algorithm)
    first = traced(model)
    second = traced(poutine.replay(model, first))
    assert torch.equal(first.nodes["run/loss"]["value"], second.nodes["run/loss"]["value"])
    assert first.log_prob_sum().isfinite()


def test_the_same_noise_can_be_replayed_under_another_alpha():
    model = ml.model(ridge(t_max=300), NoisyMomentum())
    quick = traced(poutine.condition(model, {"alpha/rate": torch.tensor(1e3), "alpha/beta": torch.tensor(0.5)}))
    given = {name: site["value"] for name, site in quick.nodes.items() if name.startswith(("eta/", "theta/"))}
    slow = traced(
        poutine.condition(model, given | {"alpha/rate": torch.tensor(0.038), "alpha/beta": torch.tensor(0.835)})
    )
    assert quick.nodes["run/diverged"]["value"].all() and slow.nodes["run/solved"]["value"].all()


def test_conditioning_on_one_value_applies_it_to_all_problems():
    given = {"alpha/rate": torch.tensor(1.0), "theta/c": torch.tensor(0.5)}
    assert functionals.stopping_time(traced(poutine.condition(ml.model(scalar(), Rate()), given))).tolist() == [10] * 6


def test_predictive_runs_given_draws_of_alpha():
    rates = torch.tensor([0.5, 1.0, 1.5])
    draws = pyro.infer.Predictive(ml.model(scalar(), Rate()), {"alpha/rate": rates})(4)
    assert torch.equal(
        draws["run/stopping_time"].reshape(3, 4), scalar_steps(draws["theta/c"], rates[:, None].double())
    )


@ml.functional(0, 100, keep=["iterates"])
def path_length(run):
    return run.iterates.diff(dim=0).norm(dim=1).sum()


@ml.event(keep=["loss"])
def short(run):
    return len(run.loss) < 15


def test_functions_agree_on_a_trace_and_on_samples():
    trace = traced(ml.model(scalar(), GradientDescent(1.9)), 40)
    runs = ml.sample(scalar({"c": trace.nodes["theta/c"]["value"]}), GradientDescent(1.9), keep=["loss", "iterates"])
    combined = (events.descent(0.1) & ~events.bounded(1.2)) | (events.converged(3e-4) & events.relative_error(0.3))
    for function in (
        functionals.stopping_time,
        functionals.rate,
        functionals.oracle_calls,
        path_length,
        short,
        combined,
    ):
        assert torch.equal(function(trace), function(runs))
    assert torch.equal(short(runs), runs.steps < 14) and 0 < combined(runs).sum() < 40


def test_the_rate_has_its_closed_form():
    runs = ml.sample(scalar(optimum=0.0), GradientDescent(1.0), 200)
    torch.testing.assert_close(functionals.rate(runs), torch.where(runs.solved, (1 - runs.theta["c"]) ** 2, 1.0))


@pytest.mark.parametrize(
    ("problem", "algorithm"),
    [(ridge(t_max=40), HeavyBall()), (ridge(t_max=40), LBFGS()), (ml.problems.lasso(), FISTA())],
)
def test_folded_events_match_their_definitions(problem, algorithm):
    runs = ml.sample(problem, algorithm, 3, keep=["iterates", "loss", "theta"])
    for i in range(3):
        x, loss, theta = runs[i].iterates, runs[i].loss, row(runs.theta, i)
        gradient, mu = torch.vmap(torch.func.grad(problem.loss), (0, None))(x, theta), theta.get("mu", 0)
        v = torch.where(x == 0, (gradient.abs() - mu).clamp_min(0), gradient + mu * x.sign()).norm(dim=1)
        d = x.diff(dim=0).norm(dim=1)
        a = float(((16 * 2.0**-52 * loss[:-1].abs() - loss.diff()) / d**2)[d > 0].min())
        assert (
            events.descent(max(0.999 * a, 1e-300))(runs)[i] == (a > 0) and not events.descent(1.001 * abs(a))(runs)[i]
        )
        limits = {events.relative_error: (v[1:] / d)[d > 0].max(), events.bounded: (x - x[0]).norm(dim=1).max()}
        for event, limit in (limits | {events.converged: v[-1]}).items():
            assert event(1.001 * float(limit))(runs)[i] and not event(0.999 * float(limit))(runs)[i]


def test_gradient_descent_meets_the_descent_condition_down_to_rounding():
    runs = ml.sample(ridge(t_max=9000), GradientDescent(), 20)
    assert runs.solved.all() and events.descent(1.0)(runs).all()


def test_a_run_that_ends_stalled_fails_the_relative_error_condition():
    runs = ml.sample(scalar(), Simple(lambda x, oracle: (x / 2).clamp_min(0.1)), 5)
    assert events.descent(1e-3)(runs).all() and not events.relative_error(1e9)(runs).any()
