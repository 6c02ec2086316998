"""Mistakes get a message that names the cause."""

import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from toys import Moving, Rate, Simple, ridge, scalar

import markov_l2o as ml
from markov_l2o.algorithms import LBFGS, Dense, GradientDescent, QuasiNewton
from markov_l2o.algorithms.catalogue import default_search_space


class Unused(Rate):
    def prior(self, problem):
        return super().prior(problem) | {"spare": pyro.sample("spare", dist.Normal(0.0, 1.0))}


class Growing(Simple):
    def init(self, alpha, oracle, x):
        return Moving(x, x[0])

    def step(self, alpha, oracle, state, eta):
        return Moving(state.x, state.x)


class Tuple(Simple):
    def init(self, alpha, oracle, x):
        return (x,)


def with_loss(loss):
    return lambda: ml.learn(ridge(loss=loss))


HUGE = {"start": torch.ones(50_000), "stop": ml.stop.loss_below(1e-3)}
MISTAKES = {
    "must be a scalar.*sum": with_loss(lambda x, theta: x**2),
    "is nan at the start": with_loss(lambda x, theta: (x - 1).sqrt().sum()),
    r"\(60,\).*must match.*test_mistakes.py, line \d+": with_loss(lambda x, theta: (x - theta["b"]).sum()),
    r"'mu'.*has the keys \['b', 'lam'\]": with_loss(lambda x, theta: theta["mu"] * x.sum()),
    "loss is random": with_loss(lambda x, theta: x.sum() + torch.rand(())),
    "autograd cannot follow": with_loss(lambda x, theta: (x.detach() - 1).square().sum()),
    "gradient disagrees": with_loss(lambda x, theta: x.square().sum() + torch.tensor([x[0].item()]).sum() * 9),
    "'weight'": lambda: ml.learn(ridge(penalty=ml.penalties.l1("weight"))),
    r"NaN at index \[2\]": lambda: scalar({"c": [0.1, 0.2, math.nan]}),
    "differ in shape": lambda: scalar({"c": [[1.0], [1.0, 2.0]]}),
    "not real numbers": lambda: scalar({"c": ["1", "2"]}),
    "first axis": lambda: scalar({"c": np.ones(3), "d": np.ones(4)}),
    "too few instances": lambda: ml.learn(scalar({"c": [0.2, 0.3, 0.4]})),
    "only 30 instances": lambda: ml.certify(scalar({"c": np.linspace(0.1, 1, 30)}), LBFGS(), 31),
    "between 0 and 1, not 95": lambda: ml.learn(scalar(), delta=95),
    "between 0 and 1, not nan": lambda: ml.certify(scalar(), LBFGS(), delta=math.nan),
    "n must be a whole number": lambda: ml.sample(scalar(), LBFGS(), 0),
    "t_max must be a whole number": lambda: scalar(t_max=2.5),
    "tolerance must be positive": lambda: ml.stop.gradient_below(0),
    "True or False": lambda: ml.learn(scalar(stop=lambda x, theta: x.abs())),
    r"\['spare'\], which init and step never use": lambda: ml.learn(scalar(), Unused()),
    "in place": lambda: ml.sample(scalar(), Simple(lambda x, oracle: x.mul_(0.5))),
    "make them agree": lambda: ml.sample(scalar(), Growing()),
    "NamedTuple": lambda: ml.sample(scalar(), Tuple()),
    "instance of ml.Algorithm": lambda: ml.sample(scalar(), LBFGS),
    "cannot handle a penalty": lambda: ml.sample(ml.problems.lasso(), LBFGS()),
    "not a claim": lambda: ml.certify(scalar(), LBFGS(), claims=["speed"]),
    r"outside \[0, 1\]": lambda: ml.certify(
        scalar(), GradientDescent(1.0), claims=ml.functional(0, 1)(lambda run: run.steps)
    ),
    "device 'tpu' is not available": lambda: ml.sample(scalar(), LBFGS(), device="tpu"),
    r"needs up to [\d,.]+ GB.*keep less": lambda: ml.sample(ridge(), LBFGS(), 10**8, keep=["iterates"]),
    "above the limit of 100,000,000": lambda: ml.certify(scalar(), LBFGS(), 10**12),
    "dense 50,000 × 50,000": lambda: ml.sample(scalar(**HUGE), QuasiNewton(Dense())),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_the_message_names_the_cause(message):
    with pytest.raises(ValueError, match=message):
        MISTAKES[message]()


def test_a_tolerance_that_no_run_reaches_is_diagnosed():
    with pytest.warns(UserWarning, match="No run met the stopping rule.*least gradient norm.*Loosen"):
        certificate = ml.certify(ridge(stop=ml.stop.gradient_below(1e-30), t_max=100), LBFGS(), 10)
    assert "No run met" in str(certificate)


def test_no_dense_preconditioner_is_offered_where_it_cannot_fit():
    start = torch.ones(2, (problem := scalar(**HUGE)).dimension, dtype=torch.float64)
    candidates = default_search_space(problem).candidates(ml.Examples(start, 0 * start, lambda points: points))
    assert candidates and not any(isinstance(candidate.basis, Dense) for candidate in candidates)
