"""Classes of problems as users would bring them. The last three were not used in development."""

import pyro
import pyro.distributions as dist
import torch
from torch.nn.functional import softplus

import markov_l2o as ml


def fixed(seed, *shape):
    return torch.randn(*shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def normal(name, *shape):
    return pyro.sample(name, dist.Normal(torch.zeros(shape, dtype=torch.float64), 1.0).to_event())


def uniform(name, low, high, *shape):
    return pyro.sample(name, dist.Uniform(torch.full(shape, float(low), dtype=torch.float64), high).to_event())


def problem(name, theta, loss, start, **options):
    options = {"stop": ml.stop.gradient_below(1e-6), "t_max": 500} | options
    return ml.Problem(theta, loss, start=start, name=name, **options)


def ridge():
    """The README's example."""
    matrix = fixed(0, 60, 30) * torch.logspace(0, -1, 30)
    return problem(
        "ridge",
        lambda: {"b": normal("b", 60), "lam": uniform("lam", 1e-4, 1e-3)},
        lambda x, theta: 0.5 * (matrix @ x - theta["b"]).square().sum() + theta["lam"] * x.square().sum(),
        torch.zeros(30),
    )


def _classification(rows, dimension):
    mixing = (torch.eye(dimension) + 0.2 * fixed(1, dimension, dimension)) * torch.logspace(0.5, -0.5, dimension)

    def theta():
        features = normal("features", rows, dimension) @ mixing
        margins = features @ normal("truth", dimension) / 6 + normal("noise", rows)
        return {"signed": features * margins.sign()[:, None]}

    return theta


def logistic():
    """Logistic regression, with new correlated features and labels in every instance."""

    def loss(x, theta):
        return softplus(-theta["signed"] @ x).mean() + 5e-4 * x.square().sum()

    return problem("logistic", _classification(200, 20), loss, torch.zeros(20))


def sparse_logistic():
    """The same with an l1 penalty."""

    def loss(x, theta):
        return softplus(-theta["signed"] @ x).mean()

    return problem("sparse-logistic", _classification(200, 20), loss, torch.zeros(20), penalty=ml.penalties.l1(0.005))


def _cart(steps):
    """Maps from accelerations to the velocities and positions of a point mass."""
    integrate = torch.ones(steps, steps, dtype=torch.float64).tril() * 0.1
    return integrate, integrate @ integrate


def steering():
    """Steering a point mass in the plane to a goal, past a soft obstacle."""
    velocity, position = _cart(30)

    def loss(u, theta):
        path = position @ u
        obstacle = 3 * (-(path - theta["obstacle"]).square().sum(1)).exp().sum()
        arrival = 10 * (velocity[-1] @ u).square().sum() + (path - theta["goal"]).square().sum()
        return arrival + obstacle + 0.05 * u.square().sum()

    return problem(
        "steering",
        lambda: {"goal": 3 + normal("goal", 2), "obstacle": 1 + normal("obstacle", 2) / 2},
        loss,
        torch.zeros(30, 2),
    )


def bounded_control():
    """Tracking a reference with limited force: a box-constrained quadratic programme."""
    _, position = _cart(40)
    waves = torch.outer(torch.linspace(0, 1, 40), torch.arange(1.0, 5)).mul(3).sin().double()

    def loss(u, theta):
        return 0.5 * (position @ u - theta["reference"]).square().sum() + 0.005 * u.square().sum()

    theta = lambda: {"reference": waves @ normal("reference", 4) / 2}  # noqa: E731
    return problem("bounded-control", theta, loss, torch.zeros(40), penalty=ml.penalties.box(-2.0, 2.0), t_max=2000)


def peaks():
    """A non-convex fit of three Gaussian peaks to a noisy spectrum."""
    grid = torch.linspace(0, 10, 80, dtype=torch.float64)
    typical = torch.tensor([[5.0, 2.0, 8.0], [2.5, 5.0, 7.5], [-0.7, -0.3, -0.5]], dtype=torch.float64)

    def spectrum(x):
        return (x[0] * (-0.5 * ((grid[:, None] - x[1]) / x[2].exp()).square()).exp()).sum(1)

    def theta():
        truth = typical + normal("truth", 3, 3) * torch.tensor([[0.6], [0.25], [0.15]])
        return {"y": spectrum(truth) + 0.1 * normal("noise", 80)}

    return problem("peaks", theta, lambda x, theta: (spectrum(x) - theta["y"]).square().mean(), typical)


def poisson_deconvolution():
    """Log-intensities of a signal from blurred counts, with a smoothness prior."""
    places = torch.arange(48, dtype=torch.float64)
    blur = (-0.5 * ((places[:, None] - places) / 1.5).square()).softmax(1)
    smooth = (-0.5 * ((places[:, None] - places) / 4).square()).exp() / 5

    def theta():
        mean = blur @ (3 + smooth @ normal("signal", 48)).exp()
        return {"counts": (mean + mean.sqrt() * normal("noise", 48)).round().clamp_min(0)}

    def loss(x, theta):
        mean = blur @ x.exp()
        return (mean - theta["counts"] * mean.log()).sum() + 0.5 * x.diff().square().sum()

    return problem("poisson-deconvolution", theta, loss, torch.full((48,), 3.0), stop=ml.stop.gradient_below(1e-5))


def robust_group_lasso():
    """Huber regression with a group penalty on correlated features."""
    matrix = fixed(2, 80, 48) + 0.8 * fixed(3, 80, 12).repeat_interleave(4, 1) + 0.5 * fixed(4, 80, 1)

    def theta():
        truth = normal("truth", 48) * (uniform("active", 0, 1, 12) < 0.4).repeat_interleave(4)
        return {"b": matrix @ truth + normal("noise", 80) / uniform("tails", 0.3, 2, 80), "mu": uniform("mu", 2, 6)}

    def loss(x, theta):
        return (1 + (matrix @ x - theta["b"]).square()).sqrt().sum()

    penalty = ml.penalties.group("mu", torch.arange(48) // 4)
    return problem("robust-group-lasso", theta, loss, torch.zeros(48), penalty=penalty, t_max=1000)


def random_least_squares():
    """A new random matrix in every instance, so that the instances share nothing to learn."""
    return problem(
        "random-least-squares",
        lambda: {"A": normal("A", 40, 25), "b": normal("b", 40)},
        lambda x, theta: 0.5 * (theta["A"] @ x - theta["b"]).square().sum(),
        torch.zeros(25),
    )


def phase_retrieval():
    """A signal from the squares of its measurements. The curvature at the solution varies much between instances."""
    matrix = fixed(0, 120, 20)
    return problem(
        "phase-retrieval",
        lambda: {"y": (matrix @ (1 + 0.5 * normal("x", 20))).square()},
        lambda x, theta: ((matrix @ x).square() - theta["y"]).square().mean(),
        torch.ones(20),
    )


def large_lasso():
    """A 250 × 500 lasso with a fixed Gaussian matrix, whose right-hand sides come from sparse signals."""
    matrix = fixed(5, 250, 500)
    matrix = matrix / matrix.norm(dim=0)
    return problem(
        "lasso-250x500",
        lambda: {"b": matrix @ (normal("z", 500) * (uniform("kept", 0, 1, 500) < 0.1)), "mu": 0.1},
        lambda x, theta: 0.5 * (matrix @ x - theta["b"]).square().sum(),
        torch.zeros(500),
        penalty=ml.penalties.l1("mu"),
    )


def huber_tracking():
    """Smoothing a noisy track with outliers: a Huber fit with a penalty on its acceleration."""
    waves = torch.outer(torch.linspace(0, 1, 60), torch.arange(1.0, 5)).mul(3).sin().double()

    def theta():
        return {"y": waves @ normal("track", 4) + 0.1 * normal("noise", 60) / uniform("tails", 0.2, 2, 60)}

    def loss(x, theta):
        return (0.04 + (x - theta["y"]).square()).sqrt().sum() + 100 * x.diff(n=2).square().sum()

    return problem("huber-tracking", theta, loss, torch.zeros(60))


def unmixing():
    """Non-negative abundances of twelve overlapping spectra."""
    bands = torch.linspace(0, 1, 64, dtype=torch.float64)[:, None]
    spectra = (-0.5 * ((bands - torch.linspace(0.1, 0.9, 12)) / 0.07).square()).exp()
    return problem(
        "unmixing",
        lambda: {"y": spectra @ normal("amounts", 12).relu() + 0.02 * normal("noise", 64)},
        lambda x, theta: 0.5 * (spectra @ x - theta["y"]).square().sum(),
        torch.zeros(12),
        penalty=ml.penalties.non_negative(),
        t_max=2000,
    )


def inverse_kinematics():
    """The joint angles, near a rest pose, that bring a planar arm of seven links to a target."""

    def loss(angles, theta):
        directions = angles.cumsum(0)
        tip = torch.stack([directions.cos().sum(), directions.sin().sum()])
        return (tip - theta["target"]).square().sum() + 0.05 * (angles - 0.3).square().sum()

    theta = lambda: {"target": torch.tensor([2.0, 4.0]) + uniform("target", -1.5, 1.5, 2)}  # noqa: E731
    return problem("inverse-kinematics", theta, loss, torch.full((7,), 0.3))


def optimal_transport():
    """The semi-dual of entropic transport between two histograms of 24 bins."""
    places = torch.linspace(0, 1, 24, dtype=torch.float64)
    costs = (places[:, None] - places).square() / 0.02

    def theta():
        return {name: (0.5 * normal(name, 24)).softmax(0) for name in ("source", "target")}

    def loss(u, theta):
        return theta["target"] @ (u[:, None] - costs).logsumexp(0) - theta["source"] @ u + 1e-3 * u.mean().square()

    return problem("optimal-transport", theta, loss, torch.zeros(24))


def membrane():
    """A stiffening membrane of 12 × 12 nodes under a smooth load, above an obstacle."""
    modes = torch.outer(torch.linspace(0, 1, 12), torch.arange(1.0, 4)).mul(torch.pi).sin().double()

    def loss(u, theta):
        padded = torch.nn.functional.pad(u, (1, 1, 1, 1))
        slopes = torch.cat([padded.diff(dim=0).flatten(), padded.diff(dim=1).flatten()])
        return (slopes**2 / 2 + slopes**4).sum() - 0.02 * (modes @ theta["load"] @ modes.T * u).sum()

    theta = lambda: {"load": normal("load", 3, 3)}  # noqa: E731
    return problem("membrane", theta, loss, torch.zeros(12, 12), penalty=ml.penalties.box(-0.05), t_max=2000)


def localisation():
    """A receiver's place and clock offset from noisy ranges to eight beacons."""
    beacons = fixed(7, 8, 3) * torch.tensor([100.0, 100.0, 15.0]) + torch.tensor([0.0, 0.0, 40.0])

    def ranges(x):
        return (beacons - x[:3]).norm(dim=1) + x[3]

    def theta():
        return {"ranges": ranges(normal("truth", 4) * torch.tensor([20.0, 20.0, 2.0, 10.0])) + 0.3 * normal("noise", 8)}

    return problem("localisation", theta, lambda x, theta: (ranges(x) - theta["ranges"]).square().sum(), torch.zeros(4))


ALL = [ridge, logistic, sparse_logistic, steering, bounded_control, peaks, poisson_deconvolution, robust_group_lasso]
ALL += [phase_retrieval, random_least_squares, huber_tracking, unmixing, inverse_kinematics]
ALL += [optimal_transport, membrane, localisation]
