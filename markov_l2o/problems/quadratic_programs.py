"""Quadratic programs that are solved again and again. `seed` draws the parts that a class keeps fixed."""

from typing import NamedTuple

import numpy as np
import scipy.linalg
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..interface import constraints, penalties, stop
from ..interface.instances import Theta
from ..interface.problem import Problem
from .linear import normal, uniform

Matrix = NDArray[np.float64]

T_MAX = 4000
"""It is OSQP's default limit."""


class Plant(NamedTuple):
    """state ← A·state + B·input, at the cost Σ stateᵀ·Q·state + inputᵀ·R·input, with `final` for Q at the horizon.

    The limits are on absolute values, and may be infinite. The first state is uniform within ±`region`.
    """

    A: Matrix
    B: Matrix
    Q: Matrix
    R: Matrix
    final: Matrix
    horizon: int
    input_limits: Matrix
    state_limits: Matrix
    region: Matrix


def predictive_control(plant: Plant, name: str = "predictive-control", description: str = "") -> Problem:
    """Model predictive control in condensed form: x holds the input at each step, and θ["state"] the present state.

    The rows of the constraints are the inputs, and then each later state that has a limit.
    """
    (states, inputs), steps = plant.B.shape, plant.horizon
    powers = [np.linalg.matrix_power(plant.A, k) for k in range(steps + 1)]
    free = np.concatenate(powers[1:])
    forced = np.block(
        [[powers[k - j] @ plant.B if j <= k else 0 * plant.B for j in range(steps)] for k in range(steps)]
    )
    weights = scipy.linalg.block_diag(*[plant.Q] * (steps - 1), plant.final)
    limited = np.isfinite(state_limits := np.tile(plant.state_limits, steps))
    quadratic = torch.from_numpy(forced.T @ weights @ forced + np.kron(np.eye(steps), plant.R))
    quadratic = (quadratic + quadratic.T) / 2  # Exactly symmetric, so that the gradient can share the loss's product.
    cross = torch.from_numpy(2 * free.T @ weights @ forced)
    constant = torch.from_numpy(plant.Q + free.T @ weights @ free)
    limits = torch.from_numpy(np.concatenate([np.tile(plant.input_limits, steps), state_limits[limited]]))
    drift, region = torch.from_numpy(np.pad(free[limited].T, [(0, 0), (steps * inputs, 0)])), torch.tensor(plant.region)

    def loss(x: Tensor, theta: Theta) -> Tensor:
        u, state = x.reshape(-1), theta["state"]
        return u @ (u @ quadratic + state @ cross) + state @ constant @ state

    return Problem(
        lambda: {"state": region * uniform("state", -1, 1, states)},
        loss,
        start=torch.zeros(steps, inputs),
        constraints=constraints.linear(
            np.concatenate([np.eye(steps * inputs), forced[limited]]),
            lambda theta: -limits - theta["state"] @ drift,
            lambda theta: limits - theta["state"] @ drift,
        ),
        stop=stop.kkt_below(stop.KKT_TOLERANCE),
        t_max=T_MAX,
        name=name,
        description=description or "states drawn uniformly from a box",
    )


def masses_plant(horizon: int = 20) -> Plant:
    """Six unit masses in a row, with unit springs between them and to two walls, held for 0.5 s at a time."""
    springs, actuators = np.eye(6, k=1) + np.eye(6, k=-1) - 2 * np.eye(6), np.zeros((6, 3))
    for actuator, pair in enumerate([[0, 1], [2, 4], [3, 5]]):
        actuators[pair, actuator] = 1, -1
    flow = np.zeros((15, 15))
    flow[:6, 6:12], flow[6:12, :6], flow[6:12, 12:] = np.eye(6), springs, actuators
    held, limits = scipy.linalg.expm(0.5 * flow), np.repeat([2.5, np.inf], 6)
    return Plant(
        held[:12, :12], held[:12, 12:], np.eye(12), np.eye(3), np.eye(12), horizon, np.full(3, 0.5), limits, np.ones(12)
    )


def masses(horizon: int = 20) -> Problem:
    """Bringing six masses on springs to rest with three actuators, from a state in [−1, 1]¹²."""
    return predictive_control(masses_plant(horizon), "masses", f"horizon {horizon}, states drawn from [−1, 1]¹²")


def control_plant(states: int = 20, inputs: int = 10, horizon: int = 10, seed: int = 0) -> Plant:
    """A random stable plant, after OSQP's benchmark."""
    rng = np.random.default_rng(seed)
    values, vectors = np.linalg.eig(np.eye(states) + 0.1 * rng.standard_normal((states, states)))
    a = (vectors * (values / np.maximum(np.abs(values) / 0.99, 1)) @ np.linalg.inv(vectors)).real
    b, r = rng.standard_normal((states, inputs)), 0.1 * np.eye(inputs)
    q = np.diag(rng.uniform(0, 1, states) * (rng.uniform(0, 1, states) < 0.7))
    input_limits, state_limits = rng.uniform(0, 1, inputs), rng.uniform(1, 2, states)
    final = scipy.linalg.solve_discrete_are(a, b, q, r)
    return Plant(a, b, q, r, final, horizon, input_limits, state_limits, state_limits / 2)


def control(states: int = 20, inputs: int = 10, horizon: int = 10, seed: int = 0) -> Problem:
    """Predictive control of a random stable plant, from a state in half the box of its limits."""
    description = f"{states} states, {inputs} inputs, horizon {horizon}, class seed {seed}"
    return predictive_control(control_plant(states, inputs, horizon, seed), "control", description)


def equalities(dimension: int = 100, seed: int = 0) -> Problem:
    """½xᵀQx + pᵀx with Ex = θ["b"] and Gx ≤ h, after DC3 (arXiv 2104.12225). E and G have half as many rows as x."""
    rng, rows = np.random.default_rng(seed), dimension // 2
    q, p = torch.from_numpy(rng.uniform(0, 1, (2, dimension)))
    e, g = rng.standard_normal((2, rows, dimension))
    h = torch.from_numpy(np.abs(g @ np.linalg.pinv(e)).sum(1))
    return Problem(
        lambda: {"b": uniform("b", -1, 1, rows)},
        lambda x, theta: x @ (q * x / 2 + p),
        start=torch.zeros(dimension),
        constraints=constraints.linear(
            np.concatenate([e, g]),
            lambda theta: torch.cat([theta["b"], torch.full_like(h, -torch.inf)]),
            lambda theta: torch.cat([theta["b"], h]),
        ),
        stop=stop.kkt_below(stop.KKT_TOLERANCE),
        t_max=T_MAX,
        name="equalities",
        description=f"dimension {dimension}, class seed {seed}",
    )


def portfolio(assets: int = 100, factors: int = 10, seed: int = 0) -> Problem:
    """xᵀ(FFᵀ + D)x − θ["returns"]ᵀx on the simplex, with a factor model of the risk."""
    rng = np.random.default_rng(seed)
    loadings = torch.from_numpy(rng.standard_normal((assets, factors)) * (rng.uniform(0, 1, (assets, factors)) < 0.5))
    own = torch.from_numpy(rng.uniform(0, np.sqrt(factors), assets))
    return Problem(
        lambda: {"returns": normal("returns", assets)},
        lambda x, theta: (x @ loadings).square().sum() + x @ (own * x - theta["returns"]),
        start=torch.full((assets,), 1 / assets, dtype=torch.float64),
        penalty=penalties.simplex(),
        stop=stop.kkt_below(stop.KKT_TOLERANCE),
        t_max=T_MAX,
        name="portfolio",
        description=f"{assets} assets, {factors} factors, class seed {seed}",
    )
