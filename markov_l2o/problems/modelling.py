"""Problems that are written in CVXPY. Its own reductions bring them to the form of a quadratic program."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from ..interface import constraints, stop
from ..interface.instances import Theta
from ..interface.problem import Problem
from ..interface.shapes import AUXILIARY
from .quadratic_programs import T_MAX

MAX_VARIABLES, MAX_ENTRIES = 2000, 20_000
"""After the reductions, the matrices are held dense. Each entry of a parameter is tried in turn."""


def _reduced(problem: Any) -> tuple[Any, Any, Any]:
    """The parametrised program, and the reductions that lead to it with what each needs to be undone."""
    try:
        import cvxpy
    except ImportError as error:
        raise ValueError('from_cvxpy needs CVXPY; install it with pip install ".[cvxpy]"') from error
    if not isinstance(problem, cvxpy.Problem):
        raise ValueError(f"from_cvxpy takes a cvxpy.Problem, not {type(problem).__name__}")
    leaves = [*problem.variables(), *problem.parameters()]
    reasons = {
        "has integer or Boolean variables": problem.is_mixed_integer,
        "has complex variables or parameters": lambda: any(leaf.is_complex() for leaf in leaves),
        "is not convex by CVXPY's rules (DCP)": lambda: not problem.is_dcp(),
        "has no parameters, so there is only one instance": lambda: not problem.parameters(),
        "has two variables or two parameters of one name": lambda: any(
            len({leaf.name() for leaf in kind}) < len(kind) for kind in (problem.variables(), problem.parameters())
        ),
    }
    for reason in (reason for reason, holds in reasons.items() if holds()):
        raise ValueError(f"this CVXPY problem {reason}")
    try:
        data, chain, inverse = problem.get_problem_data(cvxpy.OSQP, enforce_dpp=True)
    except cvxpy.error.DPPError as error:
        raise ValueError(
            "this CVXPY problem is not affine in its parameters (DPP); give a product of parameters its own parameter"
        ) from error
    except cvxpy.error.SolverError as error:
        raise ValueError(
            "this CVXPY problem does not reduce to a quadratic program: it needs cones other than linear ones"
        ) from error
    return data["param_prob"], chain.reductions[:-1], inverse[:-1]


def _order(problem: Any, program: Any, reductions: Any, inverses: Any) -> np.ndarray:
    """The place in the program's x of each entry of the user's variables, and then of the auxiliary ones."""
    from cvxpy.reductions.solution import Solution

    solution = Solution("optimal", 0.0, {program.x.id: np.arange(1.0, program.x.size + 1)}, {}, {})
    for reduction, inverse in zip(reductions[::-1], inverses[::-1], strict=True):
        solution = reduction.invert(solution, inverse)
    numbers = np.concatenate([np.ravel(solution.primal_vars[variable.id]) for variable in problem.variables()])
    places = numbers.astype(int) - 1
    return np.concatenate([places, np.setdiff1d(np.arange(program.x.size), places)])


def _affine(base: Any, columns: list[Any], shape: tuple[int, ...]) -> Callable[[Tensor], Tensor]:
    """The function of the parameters' entries that is `base` at 0, and `columns[j]` at the j-th unit vector."""
    constant = torch.from_numpy(base.toarray().ravel())
    slopes = scipy.sparse.vstack([column - base for column in columns]).tocoo()
    slopes.eliminate_zeros()
    if not slopes.nnz:
        return lambda values: constant.reshape(shape)
    if 4 * slopes.nnz > np.prod(slopes.shape):
        dense = torch.from_numpy(slopes.toarray())
        return lambda values: (constant + values @ dense).reshape(shape)
    sources, targets, weights = (torch.from_numpy(np.array(part)) for part in (slopes.row, slopes.col, slopes.data))
    return lambda values: constant.index_add(0, targets.long(), weights * values[sources.long()]).reshape(shape)


def _maps(program: Any, parameters: list[Any], order: np.ndarray) -> list[Callable[[Tensor], Tensor]]:
    """P, q, the constant, A and b, as functions of the parameters' entries. The unknowns are put in this `order`."""
    ends = np.cumsum([parameter.size for parameter in parameters])

    def data(entries: np.ndarray) -> list[Any]:
        """The five at these entries, each as one sparse row. The rows of A·x + b are zero, and then not negative."""
        values = {p.id: part.reshape(p.shape) for p, part in zip(parameters, np.split(entries, ends[:-1]), strict=True)}
        quadratic, linear, constant, matrix, offset = program.apply_parameters(values, quad_obj=True)
        quadratic, matrix = scipy.sparse.csr_array(quadratic)[order][:, order], scipy.sparse.csr_array(matrix)[:, order]
        parts = quadratic, linear[None, order], np.atleast_2d(constant), matrix, offset[None]
        return [scipy.sparse.csr_array(scipy.sparse.coo_array(part).reshape(1, -1)) for part in parts]

    n, m, count = program.x.size, program.cone_dims.zero + program.cone_dims.nonneg, int(ends[-1])
    probes = zip(*(data(np.eye(1, count, j)[0]) for j in range(count)), strict=True)
    return [
        _affine(base, list(columns), shape)
        for base, columns, shape in zip(data(np.zeros(count)), probes, [(n, n), (n,), (), (m, n), (m,)], strict=True)
    ]


def from_cvxpy(
    problem: Any, theta: Any, *, tolerance: float = stop.KKT_TOLERANCE, t_max: int = T_MAX, name: str = "cvxpy"
) -> Problem:
    """A parametrised CVXPY problem that reduces to a quadratic program.

    θ's keys are the names of the parameters, and a solution's x is a dict by the names of the variables. Its loss is
    the objective, negated if that is maximised, and its dual belongs to the rows of the reduced program.
    """
    program, reductions, inverses = _reduced(problem)
    parameters, variables = problem.parameters(), problem.variables()
    for leaf in (*parameters, *variables):
        if special := [key for key in ("symmetric", "PSD", "NSD", "diag", "sparsity") if leaf.attributes.get(key)]:
            raise ValueError(f"{leaf.name()} is declared {special[0]}, which is not supported; use a plain matrix")
    if program.x.size > MAX_VARIABLES or sum(parameter.size for parameter in parameters) > MAX_ENTRIES:
        raise ValueError(f"the limits are {MAX_VARIABLES:,} variables after reduction, and {MAX_ENTRIES:,} parameters")
    order = _order(problem, program, reductions, inverses)
    maps = _maps(program, parameters, order)
    n, m = program.x.size, program.cone_dims.zero + program.cone_dims.nonneg
    names, is_equality = [parameter.name() for parameter in parameters], torch.arange(m) < program.cone_dims.zero
    start = {variable.name(): torch.zeros(variable.shape) for variable in variables}
    start |= {AUXILIARY: torch.zeros(extra)} if (extra := n - sum(variable.size for variable in variables)) else {}

    def part(number: int, theta: Theta) -> Tensor:
        return maps[number](torch.cat([theta[key].reshape(-1).double() for key in names]))

    def loss(x: dict[str, Tensor], theta: Theta) -> Tensor:
        flat = torch.cat([entry.reshape(-1) for entry in x.values()])
        return flat @ (flat @ part(0, theta) / 2 + part(1, theta)) + part(2, theta)

    rows = constraints.linear(
        lambda theta: part(3, theta),
        lambda theta: -part(4, theta),
        lambda theta: torch.where(is_equality, -part(4, theta), torch.inf),
    )
    rows = rows if m else constraints.linear(np.zeros(n))
    made = Problem(theta, loss, start=start, constraints=rows, stop=stop.kkt_below(tolerance), t_max=t_max, name=name)
    for parameter in parameters:
        if (key := parameter.name()) not in made.examples[0] or made.examples[0][key].shape != parameter.shape:
            raise ValueError(f"θ must have the key {key!r} with the shape {parameter.shape}, as the parameter has")
    return made.replace(requires=dict(_declared_sign(p) for p in parameters if p.is_nonneg() or p.is_nonpos()))


def _declared_sign(parameter: Any) -> tuple[str, Callable[[Theta], Tensor]]:
    """The condition on θ in words, and its test."""
    key, positive = parameter.name(), parameter.is_nonneg()
    words = f"the parameter {key!r} is declared {'not negative' if positive else 'not positive'}"
    return words, lambda theta: (theta[key] >= 0 if positive else theta[key] <= 0).all()
