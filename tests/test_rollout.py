"""The rollout against known answers, and its promise that runs stand alone."""

import random

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from toys import (
    COIN_MEAN,
    SCALAR_MEAN,
    SCALAR_TIMEOUTS,
    Coin,
    NoisyMomentum,
    Simple,
    dependent,
    ridge,
    scalar,
    scalar_steps,
    with_a_plate,
)

import markov_l2o as ml
from markov_l2o.algorithms import FISTA, LBFGS, GradientDescent, QuasiNewton
from markov_l2o.engine.tape import record


def test_gradient_descent_has_the_known_stopping_time():
    runs = ml.sample(scalar(), GradientDescent(1.0), 50_000, keep=["theta"])
    assert torch.equal(runs.stopping_time, scalar_steps(runs.theta["c"]))
    assert runs.stopping_time.mean() == pytest.approx(SCALAR_MEAN, abs=0.2)
    assert runs.timed_out.double().mean() == pytest.approx(SCALAR_TIMEOUTS, abs=0.003)
    assert len(runs.theta["c"].unique()) == 50_000


def test_a_known_share_diverges():
    runs = ml.sample(scalar(t_max=5000), GradientDescent(3.0), 4000, keep=["theta"])
    growth = (1 - 3 * runs.theta["c"]).abs()
    assert (growth > 1).double().mean() == pytest.approx(10 / 27, abs=0.03)
    assert runs.diverged[growth > 1.1].all() and runs.solved[growth < 0.99].all()
    assert (runs.stopping_time[runs.diverged] == 5000).all()


def test_every_run_has_its_own_noise_at_every_step():
    times = ml.sample(scalar(), Coin(), 50_000, keep=()).stopping_time
    assert times.mean() == pytest.approx(COIN_MEAN, abs=0.15)
    assert times.std() > 8


@settings(max_examples=8)
@given(st.lists(st.integers(1, 300).map(lambda k: k / 100.37), min_size=1, max_size=40), st.integers(1, 70))
def test_any_batch_gives_each_run_its_closed_form(curvatures, t_max):
    c = torch.tensor(curvatures, dtype=torch.float64)
    runs = ml.sample(scalar({"c": c}, t_max=t_max), GradientDescent(1.0), keep=["iterates", "loss"])
    assert torch.equal(runs.stopping_time, scalar_steps(c, t_max=t_max))
    powers = torch.minimum(torch.arange(runs.loss.shape[1]), runs.steps[:, None])
    torch.testing.assert_close(runs.iterates[..., 0], (1 - c[:, None]) ** powers)
    torch.testing.assert_close(runs.loss, c[:, None] * runs.iterates[..., 0] ** 2 / 2)


@pytest.mark.parametrize("engine", ["native", "torch"])
def test_curves_are_right_across_shards(engine, monkeypatch):
    monkeypatch.setattr("markov_l2o.engine.kernel._NUMBERS_PER_OPERATION", 8)
    monkeypatch.setattr("markov_l2o.engine.native.runner._SECONDS_PER_SHARD", 0)
    runs = ml.sample(scalar(), GradientDescent(1.0), 300, keep=["iterates", "theta"], engine=engine)
    powers = torch.minimum(torch.arange(51), runs.steps[:, None])
    assert torch.equal(runs.stopping_time, scalar_steps(runs.theta["c"]))
    torch.testing.assert_close(runs.iterates[..., 0], (1 - runs.theta["c"][:, None]) ** powers)


@pytest.mark.parametrize("where", ["start", "later"])
def test_a_run_that_raises_fails_alone(where):
    def loss(x, theta):
        breaks = (theta["c"] > 0.8) & ((x[0] < 0.1) | (where == "start"))
        return theta["c"] * x.square().sum() / 2 + 0 * torch.linalg.cholesky(1 - 2.0 * breaks.reshape(1, 1)).sum()

    runs = ml.sample(scalar().replace(loss=loss), GradientDescent(1.0), 60)
    bad = runs.theta["c"] > 0.8
    assert bad.any() and torch.equal(runs.diverged, bad) and "cholesky" in runs.error
    assert torch.equal(runs.stopping_time[~bad], scalar_steps(runs.theta["c"])[~bad])


MATRIX = torch.tensor([[1.0]])


@pytest.mark.parametrize(
    "loss",
    [
        lambda x, theta: theta["c"] * x.square().sum() / 2 if x[0] > -5 else x.sum(),
        lambda x, theta: theta["c"] * torch.sparse.mm(MATRIX.double().to_sparse(), x[:, None]).square().sum() / 2,
        lambda x, theta: theta["c"] * (MATRIX @ x).square().sum() / 2,
    ],
    ids=["python-if", "sparse", "float32"],
)
def test_awkward_losses_give_the_same_runs(loss):
    runs = ml.sample(scalar().replace(loss=loss), GradientDescent(1.0), 20)
    assert torch.equal(runs.stopping_time, scalar_steps(runs.theta["c"]))


def test_a_gradient_free_method_runs_on_a_numpy_loss():
    problem = scalar(stop=ml.stop.loss_below(1e-3)).replace(loss=lambda x, theta: np.square(x.numpy()).sum())
    runs = ml.sample(problem, Simple(lambda x, oracle: x / 2 + 0 * oracle.loss(x)), 5)
    assert runs.stopping_time.tolist() == ml.functionals.oracle_calls(runs).tolist() == [5] * 5


def normalised():
    b = pyro.sample("b", dist.Normal(torch.zeros(3), 1.0).to_event(1))
    return {"c": (torch.eye(3) @ b / b.norm()).square().sum() / 2, "u": b[0]}


GENERATOR = np.random.default_rng(0)
PROGRAMS = [
    normalised,
    dependent,
    with_a_plate,
    lambda: {"c": 0.5, "u": torch.randn(())},
    lambda: {"c": 0.5, "u": np.random.rand()},
    lambda: {"c": 0.5, "u": random.random()},
    lambda: {"c": 0.5, "u": GENERATOR.random()},
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_program_for_one_instance_means_what_it_says(program):
    theta = ml.sample(scalar(program), GradientDescent(1.0), 50).theta
    torch.testing.assert_close(theta["c"], torch.full((50,), 0.5).double(), atol=1e-6, rtol=0)
    assert len(theta["u"].unique()) == 50


@pytest.mark.parametrize(("algorithm", "extra"), [(GradientDescent(0.01), 0), (LBFGS(), 1), (FISTA(), 19)])
def test_oracle_calls_include_those_of_init(algorithm, extra):
    runs = ml.sample(ridge(t_max=30), algorithm, 4)
    assert torch.equal(ml.functionals.oracle_calls(runs), runs.steps.double() + extra)


@pytest.mark.parametrize("algorithm", [GradientDescent(0.1), LBFGS(), QuasiNewton()])
def test_the_stopping_rule_reuses_the_steps_gradient(algorithm):
    calls = []

    def loss(x, theta):
        calls.append(float(x[0].detach()))  # This also keeps the loss from being vectorised.
        return (theta["c"] * (x + 1) ** 4).sum()

    def count(t_max):
        problem = scalar(stop=ml.stop.gradient_below(1e-99), t_max=t_max).replace(loss=loss)
        calls.clear()
        ml.sample(problem, algorithm, 1)
        return len(calls)

    assert count(20) - count(10) == 10


def test_a_tape_replays_writes_in_place_and_refuses_what_it_would_freeze():
    def accumulate(x):
        total = torch.zeros(3)
        before = total + 1
        total[:2] += x[:2]
        return [total + 1, before]

    tape = record(accumulate, [torch.ones(3)])
    for x in torch.arange(6.0).reshape(2, 3):
        torch.testing.assert_close(tape(x), accumulate(x))
    for frozen in (lambda x: [x * float(x[0])], lambda x: [x + torch.rand(3)], lambda x: [x.add_(1)]):
        assert record(frozen, [torch.ones(3)]) is None


@given(st.lists(st.tuples(st.integers(0, 6), st.integers(0, 99), st.integers(0, 99)), min_size=1, max_size=25))
def test_a_tape_of_any_program_gives_its_result_and_spares_its_inputs(program):
    def function(*inputs):
        values = [*inputs, torch.ones(3, 3)]
        for kind, i, j in program:
            a, b = values[-1 - i % 3], values[j % len(values)]
            values.append([a + b, a * b, a.T, a @ b / 3, a[0].expand(3, 3), a.abs(), torch.minimum(a, b.T)][kind])
        return values[-3:]

    first, second = torch.randn(2, 2, 3, 3, generator=torch.Generator().manual_seed(0))
    given = second.clone()
    torch.testing.assert_close(record(function, list(first))(*given), function(*second), rtol=0, atol=0, equal_nan=True)
    assert torch.equal(given, second)


def test_a_seed_fixes_the_result_and_the_problems():
    first, again, other = (ml.sample(ridge(t_max=20), NoisyMomentum(), 30, seed=seed) for seed in (1, 1, 2))
    assert torch.equal(first.x, again.x) and not torch.equal(first.theta["b"], other.theta["b"])
    assert torch.equal(first.theta["b"], ml.sample(ridge(t_max=20), LBFGS(), 30, seed=1).theta["b"])


def test_single_precision_is_kept():
    assert ml.sample(scalar(dtype=torch.float32), GradientDescent(1.0), 5).x.dtype == torch.float32


def test_a_step_lost_in_rounding_does_not_pass_as_a_solution():
    problem = scalar(stop=ml.stop.residual_below(1e-6)).replace(loss=lambda x, theta: x.sum())
    assert not ml.sample(problem, Simple(lambda x, oracle: x - 1e20), 3).solved.any()
