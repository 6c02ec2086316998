"""`ml.sample` against the two loops that a PyTorch user would write, on gradient descent with momentum."""

from typing import NamedTuple

import baselines
import classes
import torch
from timing import best_time, header, row

import markov_l2o as ml


class State(NamedTuple):
    x: torch.Tensor
    velocity: torch.Tensor


class Momentum(ml.Algorithm):
    def __init__(self, rate):
        self.rate = rate

    def init(self, alpha, oracle, x):
        return State(x, torch.zeros_like(x))

    def step(self, alpha, oracle, state, eta):
        velocity = 0.8 * state.velocity - self.rate * oracle.gradient(state.x)
        return State(oracle.prox(state.x + velocity, self.rate), velocity)


def by_hand(problem, loss, rate, theta, x, events=False):
    """The same method, stopping rule and record of losses, for one instance or for a batch that drops finished runs."""
    velocity, steps, losses, start, previous = torch.zeros_like(x), 0, [], x.detach()[:1], x.detach()

    def prox(z, step):
        return z if problem.penalty is None else z.sign() * (z.abs() - step * theta["mu"][..., None]).clamp_min(0)

    for _ in range(problem.t_max):
        value = loss(x.requires_grad_(), theta)
        (gradient,), x, value = torch.autograd.grad(value.sum(), x), x.detach(), value.detach()
        if problem.penalty is None:
            residual = value if problem.rule.quantity == "loss" else gradient.norm(dim=-1)
        else:
            residual = (x - prox(x - gradient / problem.smoothness, 1 / problem.smoothness)).norm(dim=-1)
            value = value + theta["mu"] * x.abs().sum(-1)
        losses.append(value)
        if events:  # The three norms behind A_desc, A_rerr and A_bd, which ml.sample always folds.
            mu = theta["mu"][:, None] if problem.penalty else None
            least = gradient if mu is None else torch.where(x == 0, prox(gradient, 1), gradient + mu * x.sign())
            losses.append(torch.stack([v.norm(dim=1) for v in (x - previous, x - start, least)]))
        running = residual >= problem.rule.tolerance
        if not running.any():
            break
        if not running.all():
            x, velocity, gradient, theta = (
                x[running],
                velocity[running],
                gradient[running],
                baselines.instance(theta, running),
            )
        velocity = 0.8 * velocity - rate * gradient
        previous, x, steps = x, prox(x + velocity, rate), steps + int(running.sum())
    return steps


def cases():
    """Each class with its loss written for a batch, a rate, and the number of runs."""
    ridge = classes.fixed(0, 60, 30) * torch.logspace(0, -1, 30)
    lasso, network = ml.problems.lasso(), ml.problems.network()
    zero = torch.zeros(70).double()
    matrix = torch.func.jacrev(lambda b: -torch.func.grad(lasso.loss)(zero, {"b": b}))(zero[:35]).contiguous()

    def network_loss(x, theta):
        w = network.unflatten(x)
        hidden = torch.relu(theta["features"] @ w["hidden"] + w["hidden_bias"][:, None])
        return ((hidden @ w["output"][..., None])[..., 0] + w["output_bias"] - theta["targets"]).square().mean(1)

    yield (
        classes.ridge(),
        lambda x, t: 0.5 * (x @ ridge.T - t["b"]).square().sum(1) + t["lam"] * x.square().sum(1),
        0.02,
        4096,
    )
    yield ml.problems.quadratics(), lambda x, t: 0.5 * (t["diagonal"] * x - t["b"]).square().sum(1), 0.003, 2048
    yield lasso, lambda x, t: 0.5 * (x @ matrix - t["b"]).square().sum(1), 0.04, 4096
    yield network, network_loss, 1e-4, 512


def compare(problem, batched_loss, rate, n):
    seconds, runs = best_time(lambda: ml.sample(problem, Momentum(rate), n), 2)
    ours, start = int(runs.steps.sum()) / seconds, problem.initial_point({})

    def one_at_a_time():
        return sum(
            by_hand(problem, problem.value, rate, baselines.instance(runs.theta, i), start.clone()) for i in range(8)
        )

    def batched(size, events):
        parts = [baselines.instance(runs.theta, slice(i, i + size)) for i in range(0, n, size)]
        seconds, steps = best_time(
            lambda: sum(by_hand(problem, batched_loss, rate, part, start.repeat(size, 1), events) for part in parts), 1
        )
        return steps / seconds

    seconds, steps = best_time(one_at_a_time, 2)
    row(
        problem.name,
        n,
        f"{ours:,.0f}",
        ours / (steps / seconds),
        *(ours / max(batched(n, events), batched(n // 4, events)) for events in (False, True)),
    )


if __name__ == "__main__":
    header("Class", "Runs", "Steps a second", "Times one at a time", "Times hand-batched", "The same, with events")
    for case in cases():
        compare(*case)
