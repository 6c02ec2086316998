"""Oracle calls are counted truly, and are certified only where they have a known limit."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from toys import Schedule, scalar, scalar_steps

import markov_l2o as ml
from markov_l2o.algorithms import GradientDescent

pytestmark = pytest.mark.filterwarnings("ignore::markov_l2o.SlowPathWarning", "ignore:No run met")


def late_probes(x, t, oracle):
    probes = sum(oracle.when(t > 5).loss(x + shift) for shift in range(1, 21))
    return x - oracle.gradient(x) + 0 * probes


def backtracking(x, t, oracle):
    rate = 64.0
    while oracle.loss(x - rate * oracle.gradient(x)) > oracle.loss(x) / 4:
        rate /= 2
    return x - rate * oracle.gradient(x)


HALVING = scalar(lambda: {"c": pyro.sample("c", dist.Uniform(0.5, 0.5001))})


@pytest.mark.parametrize(
    ("update", "calls", "limit"),
    [
        (late_probes, 10 + 5 * 20, 50 * 21),
        (
            lambda x, t, oracle: x - oracle.gradient(x) + 0 * torch.vmap(oracle.loss)(x + torch.ones(7, 1)).sum(),
            80,
            400,
        ),
    ],
)
def test_calls_are_counted_and_their_limit_is_true(update, calls, limit):
    certificate = ml.certify(HALVING, Schedule(update), 200, claims="oracle_calls", baseline=GradientDescent(1.0))
    assert certificate["oracle_calls"].empirical == pytest.approx(calls)
    assert certificate["oracle_calls"].details["range"] == [0, limit] and certificate["speed_up"].bound < 10 / calls


@pytest.mark.parametrize(
    "update",
    [
        backtracking,
        lambda x, t, oracle: x - oracle.problem.loss(x + 1, oracle.theta) + oracle.problem.loss(x, oracle.theta),
        lambda x, t, oracle: x - oracle.gradient(x) / torch.func.hessian(oracle.loss)(x)[0],
    ],
)
def test_calls_with_no_known_limit_are_not_certified(update):
    with pytest.raises(ValueError, match="no known limit"):
        ml.certify(HALVING, Schedule(update), 20, claims="oracle_calls")


def test_a_baseline_counts_the_calls_that_it_made():
    def baseline_calls(baseline):
        certificate = ml.certify(HALVING, GradientDescent(1.0), 20, claims="solved", baseline=baseline)
        return certificate["speed_up"].details["baseline_calls"]

    assert (
        baseline_calls(Schedule(backtracking))
        == ml.functionals.oracle_calls(ml.sample(HALVING, Schedule(backtracking), 5)).mean()
    )
    assert baseline_calls(Schedule(lambda x, t, oracle: math.inf * oracle.gradient(x))) == 1


def test_a_loss_that_runs_as_written_still_has_a_limit_on_calls():
    problem = HALVING.replace(loss=lambda x, theta: theta["c"] * x.square().sum() / 2 if x[0] > -5 else x.sum())
    claim = ml.certify(problem, GradientDescent(1.0), 10, claims="oracle_calls")["oracle_calls"]
    assert claim.details["range"] == [0, 50] and claim.empirical == pytest.approx(
        float(scalar_steps(torch.tensor(0.5)))
    )
