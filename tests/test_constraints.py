"""Linear constraints, against OSQP, DAQP, SciPy and CVXPY."""

import math
from typing import NamedTuple

import cvxpy as cp
import daqp
import numpy as np
import osqp
import pyro
import pyro.distributions as dist
import pytest
import scipy.optimize
import scipy.sparse as sparse
import torch
from hypothesis import given
from hypothesis import strategies as st
from toys import Rate, normal, scalar

import markov_l2o as ml
from markov_l2o.algorithms import ADMM, LBFGS, ActiveSet, InteriorPoint
from markov_l2o.constraints import linear
from markov_l2o.engine.native import branches, source

INF = math.inf
INTERIOR = ml.Fixed(
    InteriorPoint(), dict(zip(["slack", "price", "power", "closeness"], torch.tensor([0.0, 0, 1, 5]), strict=True))
)


def quadratic(x, theta):
    return x @ theta["P"] @ x / 2 + theta["q"] @ x


def random_programs(count, rank, seed=0):
    """Six unknowns. Two equalities and their sum, a repeated row, one-sided rows, a row of zeros, and a box."""
    rng = np.random.default_rng(seed)
    root, rows, inside = (
        rng.normal(size=(count, 6, rank)),
        rng.normal(size=(count, 5, 6)),
        rng.uniform(-1, 1, (count, 6, 1)),
    )
    rest = [rows[:, :1] + rows[:, 1:2], rows[:, 2:], rows[:, 4:], 0 * rows[:, :1], np.tile(np.eye(6), (count, 1, 1))]
    a = np.concatenate([rows[:, :2], *rest], 1) * 10 ** rng.uniform(-1, 1, (count, 14, 1))
    below, above = (np.array([0, 0, 0, *sides, 0.2, 0.2, 1] + [4] * 6) for sides in ((INF, 0.1), (0.1, INF)))
    values = (a @ inside)[..., 0]
    return {"P": root @ root.mT, "q": rng.normal(size=(count, 6)), "A": a, "l": values - below, "u": values + above}


def program(theta, **options):
    return ml.Problem(
        theta,
        quadratic,
        start=torch.zeros(theta["q"].shape[1]),
        constraints=linear("A", "l", "u"),
        **{"t_max": 100} | options,
    )


def by_osqp(p, q, a, lower, upper):
    solver = osqp.OSQP()
    options = {"eps_abs": 1e-9, "eps_rel": 0, "max_iter": 10**5, "verbose": False}
    solver.setup(sparse.csc_matrix(np.triu(p)), q, sparse.csc_matrix(a), lower, upper, **options)
    return solver.solve(raise_error=False)


@pytest.mark.parametrize(("algorithm", "rank"), [(INTERIOR, 0), (INTERIOR, 3), (INTERIOR, 9), (ADMM(), 9)])
def test_matrices_that_change_with_singular_terms_and_redundant_rows(algorithm, rank):
    theta = random_programs(40, rank)
    solution = ml.solve(program(theta), None, algorithm, max_steps=40 if algorithm is INTERIOR else 20_000)
    assert solution.solved.all()
    for i in range(40):
        p, q, a, lower, upper = (values[i] for values in theta.values())
        limits = scipy.optimize.LinearConstraint(a, lower, upper)
        best = (
            by_osqp(p, q, a, lower, upper).info.obj_val
            if rank
            else scipy.optimize.milp(q, constraints=limits, bounds=(-INF, INF)).fun
        )
        assert float(solution.loss[i]) == pytest.approx(best, abs=1e-3)
        x, y = solution.x[i].numpy(), solution.dual[i].numpy()
        assert np.abs(p @ x + q + y @ a).max() < 1e-5 and np.maximum(a @ x - upper, lower - a @ x).max() < 1e-5


@pytest.fixture(scope="module")
def controller():
    return ml.learn(ml.problems.masses(8), n=3000)


def test_a_learned_controller_has_daqps_answers_and_duals(controller, tmp_path):
    problem, states = controller.problem, np.random.default_rng(0).uniform(-1, 1, (50, 12))
    controller.save(tmp_path / "solver")
    solution = ml.load(tmp_path / "solver", ml.problems.masses(8)).solve({"state": states})
    assert isinstance(controller.algorithm, ActiveSet) and list(controller.certificate) == [
        "stopping_time",
        "solved",
        "infeasible",
        "budget",
    ]
    for i, state in enumerate(states):
        oracle, zero = ml.Oracle(problem, {"state": torch.tensor(state)}), torch.zeros(24).double()
        a, lower, upper = (part.numpy().copy() for part in oracle.constraints)
        x, _, _, info = daqp.solve(oracle.hessian(zero).numpy(), oracle.gradient(zero).numpy(), a, upper, lower)
        np.testing.assert_allclose(solution.x[i].flatten(), x, atol=1e-4)
        np.testing.assert_allclose(solution.dual[i], info["lam"], atol=1e-3)
    with pytest.raises(ValueError, match="constraints"):
        ml.load(tmp_path / "solver", problem.replace(constraints=linear(problem.constraints.matrix, -1, 1)))


@pytest.mark.parametrize("name", ["learned", "interior", "admm"])
def test_infeasible_states_are_proved_so_and_only_those(controller, name):
    problem, states = controller.problem, np.random.default_rng(1).uniform(-2.4, 2.4, (60, 12))
    algorithm = {"learned": controller, "interior": INTERIOR, "admm": ADMM()}[name]
    solution = ml.solve(problem, {"state": states}, algorithm)
    assert 10 < solution.infeasible.sum() < 50 and (name == "admm" or solution.steps.max() < 150)
    assert (solution.solved | solution.infeasible).double().mean() >= (0.8 if name == "admm" else 1)
    for i in np.flatnonzero(solution.solved | solution.infeasible):
        a, lower, upper = (part.numpy() for part in ml.Oracle(problem, {"state": torch.tensor(states[i])}).constraints)
        found = scipy.optimize.linprog(
            np.zeros(24), np.vstack([a, -a]), np.concatenate([upper, -lower]), bounds=(None, None)
        )
        assert solution.status[i] == {0: "solved", 2: "infeasible"}[found.status]
        if solution.infeasible[i]:
            v = solution.infeasibility[i].numpy() / float(solution.infeasibility[i].abs().max())
            assert np.abs(v @ a).max() < 1e-8 and v @ np.where(v > 0, upper, lower) < 0


def test_skipping_the_branch_that_is_not_taken_changes_no_run(controller, monkeypatch):
    """A step is the active set's or, after a hand-over, the interior point's. Without guards, C computes both."""
    cramped = ml.Fixed(ActiveSet(size=2, sweeps=4), controller.alpha)
    problem = controller.problem.replace(theta={"state": np.random.default_rng(2).uniform(-1.8, 1.8, (40, 12))})
    skipping, dropped = ml.sample(problem, cramped, engine="native"), []
    monkeypatch.setattr(source, "guards", lambda results: dropped.extend(branches.guards(results)) or {})
    both = ml.sample(problem, cramped, engine="native")
    calls = skipping.oracle_calls  # Only the interior point asks for Hessians.
    assert dropped and 0 < (calls > calls.min()).sum() < 40 and skipping.infeasible.any()
    torch.testing.assert_close(skipping.stats, both.stats, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "rows", [linear(1, "t", 1), linear([[1], [1]], lambda t: torch.stack([t["t"], -INF * t["t"].abs()]), [INF, 1])]
)
def test_an_infeasible_instance_fails_alone_and_is_counted(rows):
    def theta():
        return {"t": pyro.sample("t", dist.Uniform(0.1, 1.3))}

    solver = ml.learn(ml.Problem(theta, lambda x, theta: x @ x, start=[0.0], constraints=rows, t_max=500), n=2000)
    for _ in range(2):
        solution = solver.solve({"t": [2, 0.5, 2]})
        assert solution.status.tolist() == ["infeasible", "solved", "infeasible"] and solution.steps.max() < 20
        assert float(solution.x[1]) == pytest.approx(0.5, abs=1e-5) and solver.solve({"t": 2.0}).infeasible
    assert 0.7 < solver.certificate["solved"].bound < 0.75 and 0.2 < solver.certificate["infeasible"].bound < 0.25
    assert solver.certificate["budget"].bound < 20 and "proved" in solver.certificate["budget"].statement


def test_an_equality_in_a_box_and_again_from_the_answer():
    rows = linear([[1, 1], [1, 0], [0, 1]], [1, 0, 0], [1, 0.8, 0.8])
    problem = ml.Problem(
        lambda: {"c": 1 + normal("c", 2)},
        lambda x, t: (x - t["c"]).square().sum(),
        start=[0, 0],
        constraints=rows,
        t_max=200,
    )
    solver = ml.learn(problem, n=200)
    first = solver.solve(theta := {"c": np.array([1.0, 2])})
    np.testing.assert_allclose([*first.x, *first.dual], [0.2, 0.8, 1.6, 0, 0.8], atol=1e-5)
    assert solver.solve(theta, start=first.x).steps <= 3


def test_the_active_set_eliminates_redundant_equalities_and_a_singular_term():
    rows = linear(
        [[1, 1, 0], [2, 2, 0], [0, 0, 1], [1, -1, -1]],
        lambda t: torch.cat([t["b"], torch.tensor([-INF, 0])]),
        lambda t: torch.cat([t["b"], torch.tensor([0.25, 0])]),
    )
    problem = ml.Problem(
        lambda: {"b": normal("b") * torch.tensor([1, 2])},
        lambda x, t: (x[0] - 1) ** 2,
        start=[0, 0, 0],
        constraints=rows,
        t_max=50,
    )
    solution = ml.learn(problem, ActiveSet(), n=100).solve({"b": [[1.0, 2], [1, 3]]})
    assert solution.status.tolist() == ["solved", "infeasible"]
    np.testing.assert_allclose(solution.x[0], [0.625, 0.375, 0.25], atol=1e-5)


@pytest.mark.parametrize("algorithm", [INTERIOR, ADMM()])
def test_unbounded_is_told_from_a_far_minimum(algorithm):
    theta = {
        "P": np.array([np.diag([1, c]) for c in (0, 1e-7, 1.0)]),
        "q": -np.ones((3, 2)),
        "A": [[[1, -1]]] * 3,
        "l": [[-INF]] * 3,
        "u": [[0]] * 3,
    }
    solution = ml.solve(program(theta, t_max=2000), None, algorithm)
    assert solution.unbounded.tolist() == [True, False, False] and solution.steps[0] < 300 and solution.solved[2]
    assert abs(solution.ray[0, 0]) < 1e-5 * solution.ray[0, 1]


def test_a_smooth_loss_that_is_not_quadratic():
    def loss(x, theta):
        return (x * x.log()).sum() + (theta["c"] * x).cosh().sum()

    rows = linear([[1, 1, 1, 1], [1, -1, 0, 0]], [1, 0.1], [1, INF])
    problem = ml.Problem(lambda: {"c": 3 * normal("c", 4)}, loss, start=[0.25] * 4, constraints=rows, t_max=200)
    solver, c = ml.learn(problem, n=1000), torch.tensor([4.0, -1, 0.5, 2]).double()
    limits = scipy.optimize.LinearConstraint(rows.matrix, rows.lower, rows.upper)
    best = scipy.optimize.minimize(
        lambda x: float(loss(torch.tensor(x), {"c": c})),
        [0.25] * 4,
        constraints=limits,
        bounds=[(1e-9, 1)] * 4,
        tol=1e-12,
    )
    np.testing.assert_allclose(solver.solve({"c": c}).x, best.x, atol=1e-4)
    assert solver.certificate["solved"].empirical == 1


class Claiming(NamedTuple):
    x: torch.Tensor
    dual: torch.Tensor
    infeasibility: torch.Tensor
    ray: torch.Tensor


@pytest.mark.parametrize(
    "claim",
    [
        (2.0, [-4, 0], [0, 0], 0),
        (1.0, [0, -2], [0, 0], 0),
        (0.0, [0, 0], [-1, 1], 0),
        (1.5, [0, 0], [1, -1], -1),
        (1e20, [-2e20, 0], [0, 0], 1),
    ],
    ids=["slack row", "wrong sign", "no gap", "open side", "lost in rounding"],
)
def test_a_false_claim_of_an_algorithm_is_not_believed(claim):
    class Liar(ml.Algorithm):
        def init(self, alpha, oracle, x):
            return Claiming(*(torch.tensor(part).double().reshape(-1) for part in claim))

        def step(self, alpha, oracle, state, eta):
            return state

    rows = linear([[1], [1]], [1, -INF], [INF, 3e20])
    problem = ml.Problem({"t": [0.0]}, lambda x, theta: x @ x, start=[0.0], constraints=rows, t_max=2)
    assert ml.solve(problem, None, Liar()).timed_out.all()


def test_a_users_primal_dual_algorithm_is_learned():
    class Pair(NamedTuple):
        x: torch.Tensor
        dual: torch.Tensor

    class ArrowHurwicz(Rate):
        def init(self, alpha, oracle, x):
            return Pair(x, torch.zeros(1))

        def step(self, alpha, oracle, state, eta):
            matrix, _, upper = oracle.constraints
            x = state.x - alpha["rate"] * (oracle.gradient(state.x) + state.dual @ matrix)
            return Pair(x, (state.dual + (matrix @ x - upper) / 2).clamp_min(0))

    problem = ml.Problem(
        lambda: {"c": normal("c", 2)},
        lambda x, t: (x - t["c"]).square().sum() / 2,
        start=[0, 0],
        constraints=linear([1, 1], upper=0),
        t_max=200,
    )
    solver = ml.learn(problem, ArrowHurwicz(), n=200)
    assert solver.certificate["stopping_time"].empirical < 5
    assert float(solver.solve({"c": [1.0, 2]}).dual) == pytest.approx(1.5, abs=1e-4)


def test_a_rule_of_three_arguments_sees_the_state():
    problem = scalar(stop=lambda x, theta, state: state.rate * theta["c"] * x.abs() < 1e-4)
    certificate = ml.certify(problem, ml.algorithms.GradientDescent(1.0), 50)
    assert list(certificate) == ["stopping_time", "solved", "budget"]
    assert ml.solve(problem, {"c": 0.5}, ml.algorithms.GradientDescent(1.0)).steps == 13


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda p: p.replace(stop=ml.stop.gradient_below(1)), "ignores the constraints"),
        (lambda p: p.replace(penalty=ml.penalties.l1(1)), "not both"),
        (lambda p: ml.sample(p, LBFGS()), "field `dual`"),
        (lambda p: ml.solve(p.replace(constraints=linear(np.ones((2, 5))))), "6 entries"),
        (lambda p: ml.learn(p, ActiveSet()), "same Hessian"),
    ],
)
def test_mistakes_with_constraints_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make(program(random_programs(40, 9)))


@given(st.lists(st.floats(-1e3, 1e3), min_size=1, max_size=20), st.floats(0.1, 10))
def test_the_projection_on_a_simplex_meets_its_conditions(values, total):
    x, penalty = torch.tensor(values, dtype=torch.float64), ml.penalties.simplex(total)
    point = penalty.prox(x, None, {})
    assert penalty.value(point, {}) == 0 and penalty.subgradient(point, point - x, {}).abs().max() < 1e-9


@pytest.mark.parametrize("engine", ["native", "torch"])
def test_a_portfolio_is_osqps(engine):
    problem = ml.problems.portfolio(21, 3)
    oracle, zero = ml.Oracle(problem, problem.examples[0]), torch.zeros(21).double()
    rows = np.vstack([np.eye(21), np.ones(21)]), np.eye(22)[21], np.ones(22)
    truth = by_osqp(oracle.hessian(zero).numpy(), oracle.gradient(zero).numpy(), *rows).x
    np.testing.assert_allclose(ml.solve(problem, problem.examples[0], engine=engine).x, truth, atol=1e-4)


def modelled():
    x, w = cp.Variable((2, 3), name="x"), cp.Variable(nonneg=True, name="w")
    target, mix, price = (
        cp.Parameter((2, 3), name="target"),
        cp.Parameter((2, 2), name="mix"),
        cp.Parameter(nonneg=True, name="price"),
    )
    gain = -cp.sum_squares(x - target) - price * cp.norm1(x[0]) - cp.square(w - 1) + 3
    return cp.Problem(cp.Maximize(gain), [mix @ x[:, 1] <= w, cp.sum(x) == 1])


def test_a_cvxpy_problem_is_learned_saved_and_exported(tmp_path):
    def theta():
        return {"target": normal("target", 2, 3), "mix": normal("mix", 2, 2), "price": normal("price").exp()}

    ml.learn(ml.problems.from_cvxpy(modelled(), theta, t_max=100), n=200).save(tmp_path / "solver")
    solver, source = ml.load(tmp_path / "solver", ml.problems.from_cvxpy(modelled(), theta, t_max=100)), modelled()
    for instance in solver.problem.examples:
        for name, value in instance.items():
            source.param_dict[name].value = value.numpy()
        best, solution = source.solve(cp.CLARABEL), solver.solve(instance)
        assert solution.x.keys() == {"x", "w"} and -float(solution.loss) == pytest.approx(best, abs=1e-3)
        np.testing.assert_allclose(solution.x["x"], source.var_dict["x"].value, atol=1e-3)
    assert len(solver.export(tmp_path)) == 3 and solver.solve(instance, start=solution.x).solved
    with pytest.raises(ValueError, match="'price' is declared not negative"):
        solver.solve(instance | {"price": -1.0})


@pytest.mark.parametrize(
    ("objective", "message"),
    [
        (lambda x, p: cp.norm2(x - p), "quadratic program"),
        (lambda x, p: cp.sum(cp.exp(x - p)), "quadratic program"),
        (lambda x, p: -cp.sum_squares(x - p), "DCP"),
        (lambda x, p: cp.sum_squares(x - cp.multiply(p, p)), "DPP"),
        (lambda x, p: cp.sum_squares(x - p + cp.Variable(integer=True)), "integer"),
        (lambda x, p: cp.sum_squares(x - p + cp.Parameter(name="other")), "'other'"),
    ],
)
def test_other_cvxpy_problems_are_refused(objective, message):
    source = cp.Problem(cp.Minimize(objective(cp.Variable(2), cp.Parameter(2, name="p"))))
    with pytest.raises(ValueError, match=message):
        ml.problems.from_cvxpy(source, {"p": np.ones((3, 2))})
