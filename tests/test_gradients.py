"""The gradient that judges a run is that of the loss as written, at the point where the run really is."""

import numpy as np
import pytest
import torch
from toys import Simple, ridge, row, scalar

import markov_l2o as ml
from markov_l2o.algorithms import LBFGS, GradientDescent

pytestmark = pytest.mark.filterwarnings("ignore::markov_l2o.SlowPathWarning", "ignore:No run met")


class Sorter(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return torch.tensor(np.argsort(x.detach().numpy()))


def test_a_result_from_numpy_is_not_frozen():
    weights = torch.linspace(3, 1, 30).double()

    def loss(x, theta):
        squares = (x - theta["b"][:30]).square()
        return (weights * squares[Sorter.apply(squares)]).sum() / 2 + x.square().sum() / 2

    runs = ml.sample(ridge(loss=loss, t_max=5), GradientDescent(0.1), 4)
    x = runs.x[3].clone().requires_grad_()
    assert torch.autograd.grad(loss(x, row(runs.theta, 3)), x)[0].norm() == pytest.approx(runs.stats["residual"][3])


def moved_in_place(x, oracle):
    y = x + 0
    y -= oracle.gradient(y)
    return y


def moved_through_data(x, oracle):
    y = x + 0
    y.data -= oracle.gradient(y)
    return y


def moved_through_numpy(x, oracle):
    y = x + 0
    gradient = oracle.gradient(y)
    y.numpy()[:] -= gradient.numpy()
    return y


def spoiling_the_gradient(x, oracle):
    y = x - oracle.gradient(x)
    oracle.gradient(y).zero_()
    return y


@pytest.mark.parametrize("update", [moved_in_place, moved_through_data, moved_through_numpy, spoiling_the_gradient])
def test_a_step_in_place_gives_the_result_out_of_place(update):
    problem = scalar(stop=ml.stop.gradient_below(1e-3))
    ours, theirs = (ml.sample(problem, algorithm, 20) for algorithm in (Simple(update), GradientDescent(1.0)))
    torch.testing.assert_close((ours.steps, ours.x), (theirs.steps, theirs.x))


def without_grad(x):
    with torch.no_grad():
        return x.square().sum()


class WrongSquare(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x.square().sum()

    @staticmethod
    def backward(context, gradient):
        return gradient * context.saved_tensors[0]


@pytest.mark.parametrize(
    "hidden",
    [
        lambda x: 100 * x.detach().square().sum(),
        lambda x: 1e-3 * x.data.sum(),
        lambda x: 0.01 * x.square().sum().item(),
        lambda x: 0.01 * np.abs(x.detach().numpy()).sum(),
        without_grad,
        WrongSquare.apply,
    ],
)
def test_a_part_of_the_loss_that_autograd_misses_is_refused(hidden):
    loss = ridge().loss
    with pytest.raises(ValueError, match="gradient disagrees"):
        ml.sample(ridge(loss=lambda x, theta: loss(x, theta) + hidden(x)), LBFGS(), 2)


def test_a_part_that_is_hidden_only_near_the_solution_does_not_pass():
    def problem(hide):
        def loss(x, theta):
            return (x - 100).square().sum() / 2 + hide((x - 90).relu().square().sum()) / 2

        return scalar(stop=ml.stop.gradient_below(1e-6)).replace(loss=loss)

    assert ml.sample(problem(torch.detach), GradientDescent(0.5), 1).x == pytest.approx(95)
    with pytest.raises(ValueError, match="gradient disagrees"):
        ml.sample(problem(lambda part: part.item()), GradientDescent(0.5), 1)
    with pytest.raises(ValueError, match="gradient disagrees"):
        ml.certify(problem(lambda part: part.item()).replace(stop=ml.stop.never()), GradientDescent(0.5), 2)


def test_a_harmless_detach_is_compiled():
    def loss(x, theta):
        top = x.max().detach()
        return top + (x - top).exp().sum().log() + (x - theta["b"][:30]).square().sum()

    exact = ridge(loss=lambda x, theta: x.logsumexp(0) + (x - theta["b"][:30]).square().sum())
    ours, theirs = (ml.sample(problem, LBFGS(), 5, engine="native") for problem in (ridge(loss=loss), exact))
    assert ours.solved.all() and torch.allclose(ours.x, theirs.x, atol=1e-6)
