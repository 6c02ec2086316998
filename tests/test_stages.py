"""The race, the effort, the number of problems, and what the certificate says of them."""

import itertools
import time

import numpy as np
import pyro.distributions as dist
import pytest
import scipy.stats
import torch
from toys import Point, Rate, Simple, normal, ridge, scalar, scalar_steps

import markov_l2o as ml
from markov_l2o.inference import learner, slowness


def test_the_default_certificate_is_tight_and_has_a_safe_budget(ridge_solver):
    certificate = ridge_solver.certificate
    assert certificate["stopping_time"].bound <= 1.05 * certificate["stopping_time"].empirical
    assert certificate["solved"].bound >= 0.999 and certificate["budget"].details["p"] >= 0.999
    assert (
        ml.sample(ridge(), ridge_solver, 2000, keep=()).steps <= certificate["budget"].bound
    ).double().mean() > 0.998


@pytest.mark.parametrize(("t_max", "level", "rank"), [(99, 0.995, 1), (50, 0.9, 5)])
def test_the_budget_is_the_order_statistic_of_the_highest_level_that_holds(t_max, level, rank):
    c = torch.linspace(0.1, 1, 1000).double()
    claim = ml.certify(scalar({"c": c}, t_max=t_max), ml.algorithms.GradientDescent(1.0), claims="budget")["budget"]
    k = next(k for k in range(1, 1001) if scipy.stats.binom.cdf(k - 1, 1000, level) >= 1 - 0.05 / 2**rank)
    assert (claim.details["p"], claim.bound) == (level, scalar_steps(c, t_max=99).sort().values[k - 1])


def test_the_pac_bayes_stage_costs_under_two_percent_and_each_stage_is_reported():
    c = torch.rand(400, dtype=torch.float64, generator=torch.Generator().manual_seed(1)) * 0.9 + 0.1
    solver = ml.learn(scalar({"c": c}, t_max=2000), Rate())
    stages, bound = solver.certificate.about["stages"], solver.certificate["stopping_time"].bound
    assert [stage["stage"] for stage in stages] == ["calibration", "the race, by SVI", "PAC-Bayes"]
    assert stages[1]["gained"] > 5 and 0 < stages[2]["paid"]["steps"] < 0.02 * bound
    assert "gained" in str(solver.certificate)


def test_a_draw_replaces_the_centre_where_the_certification_problems_teach_more(monkeypatch):
    monkeypatch.setattr(learner, "_PRIOR_WIDTH", 5.0)
    monkeypatch.setattr(learner.PriorStages, "by_scores", lambda _, version, *rest: version)  # A poor centre.
    solver = ml.learn(scalar(t_max=100), Rate(dist.LogNormal(-1.5, 0.1)), effort=0.3, n_prior=8, n=3000)
    rate, about = solver.alpha["rate"].log()[None], solver.certificate.about
    ratio = solver.posterior.distribution.log_prob(rate) - solver.prior.distribution.log_prob(rate)
    assert about["log_density_ratio"] == pytest.approx(float(ratio) + np.log(20)) and about["stages"][-1]["gained"] > 1


def test_the_objective_steers_the_prior():
    @ml.functional(0, 1, keep=["iterates"])
    def distance(run):  # The first step leads to 1 − rate·c.
        return ((1 - run.iterates[1, 0]) / run.theta["c"] - 0.7).abs().clamp_max(1)

    solver = ml.learn(scalar(t_max=400), Rate(), objective=distance, claims="solved", n=100)
    assert solver.prior.distribution.loc.exp() == pytest.approx(0.7, abs=0.03)


def test_a_differentiable_objective_trains_a_large_alpha_through_whole_runs():
    class Shift(Simple):
        def prior(self, problem):
            return {"shift": normal("shift", 70)}

        def step(self, alpha, oracle, state, eta):
            return Point(state.x + alpha["shift"] / 2)

    problem = ml.Problem(
        lambda: {"z": 1 + normal("z", 70) / 10},
        lambda x, theta: x.square().sum(),
        start=torch.zeros(70),
        stop=ml.stop.never(),
        t_max=2,
    )
    error = ml.functional(0, 100)(lambda run: (run.x - run.theta["z"]).square().mean())
    claim = ml.learn(problem, Shift(), objective=error, claims=ml.claims.Quantile(0.9, of=error), n=200).certificate
    assert 0.01 < claim["<lambda>_quantile_0.9"].bound < 0.02  # The variance of z alone gives 0.012.


def test_more_effort_is_reproducible_and_no_worse():
    problem, algorithm = scalar(t_max=100), Rate(dist.LogNormal(-3.0, 0.15))
    solvers = [ml.learn(problem, algorithm, effort=effort, n=200) for effort in (0.25, 1, 3, 3)]
    steps = [float(ml.sample(problem, solver, keep=()).stopping_time.mean()) for solver in solvers]
    assert steps[0] > steps[1] >= steps[2] and solvers[2].certificate == solvers[3].certificate


@pytest.mark.parametrize("effort", [0, -1, np.nan, np.inf, "4", True])
def test_a_senseless_effort_is_refused(effort):
    with pytest.raises(ValueError, match="effort"):
        ml.learn(scalar(), effort=effort)


@pytest.mark.parametrize(
    "options", [{}, {"effort": 2.5}, {"n_prior": 0, "guide": ml.guides.Finite(size=3), "deploy": "posterior"}]
)
def test_progress_only_rises_and_is_full_only_at_the_end(options):
    seen = []
    ml.learn(scalar(), Rate(), n=100, progress=lambda *report: seen.append(report), **options)
    stages = [(stage, [done for _, done in reports]) for stage, reports in itertools.groupby(seen, lambda r: r[0])]
    assert len(stages) == len(dict(stages))
    for _, shares in stages:
        assert shares == sorted(shares) and shares[-1] == pytest.approx(1) and shares.count(1) <= 1


@pytest.mark.filterwarnings("ignore::markov_l2o.SlowPathWarning")
def test_a_slow_loss_gets_fewer_runs_and_says_so(monkeypatch):
    calls, now = [], time.perf_counter
    monkeypatch.setattr(slowness.time, "perf_counter", lambda: now() + 0.1 * len(calls))

    def loss(x, theta):
        calls.append(None)
        return theta["c"] * x.square().sum() / 2 if x.sum() < 1e9 else x.sum()

    certificate = ml.learn(scalar().replace(loss=loss), Rate()).certificate
    assert certificate.n == 50 and len(calls) < 4000 and "slow" in certificate.notes[0]


def test_the_race_picks_the_cheap_basis_for_diagonal_quadratics():
    algorithm = ml.learn(ml.problems.quadratics(), n=100).algorithm
    assert isinstance(getattr(algorithm, "inner", algorithm).basis, ml.algorithms.Diagonal)


def test_a_start_is_learned_from_what_the_loss_reads_and_never_spoils_a_better_one():
    matrix = torch.randn(12, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(0))

    def theta():
        b = normal("b", 12)
        return {"b": b, "answer": torch.linalg.pinv(matrix) @ b}

    def loss(x, theta):
        return (matrix @ x - theta["b"]).square().sum()

    problem = ml.Problem(theta, loss, start=torch.zeros(5), stop=ml.stop.gradient_below(1e-3), t_max=50)
    solver = ml.learn(problem, ml.algorithms.LearnedStart(ml.algorithms.LBFGS()), n=100)
    instance = problem.examples[0]
    assert solver.certificate["stopping_time"].empirical < 1.5 and "start/answer" not in solver.alpha
    assert torch.equal(solver.solve({"b": instance["b"]}, start=instance["answer"]).x, instance["answer"])


@pytest.mark.parametrize("kind", ["none", "box", "l1", "group"])
def test_coordinates_in_very_different_units_are_solved(kind):
    units = torch.tensor([1e-4, 1e-4, 1, 1, 1e4, 1e4], dtype=torch.float64)
    matrix = torch.randn(15, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) / units
    penalties = {
        "box": ml.penalties.box(-0.2 * units, 0.2 * units),
        "l1": ml.penalties.l1(1 / units),
        "group": ml.penalties.group(1e-4, [0, 0, 1, 1, 2, 2]),
    }
    problem = ml.Problem(
        lambda: {"b": normal("b", 15)},
        lambda x, theta: (matrix @ x - theta["b"]).cosh().sum(),
        start=torch.zeros(6),
        stop=ml.stop.gradient_below(1e-5),
        t_max=100,
        penalty=penalties.get(kind),
    )
    assert ml.learn(problem, n=500).certificate["solved"].empirical > 0.99


def test_a_baseline_is_certified_and_timed(tmp_path):
    c = torch.linspace(0.2, 1, 900).double()
    solver = ml.learn(scalar({"c": c}, t_max=100), Rate(), baseline=ml.algorithms.GradientDescent(0.4))
    truth = scalar_steps(c, 0.4, 100).mean() / scalar_steps(c, solver.alpha["rate"], 100).mean()
    assert 0.7 * truth < solver.certificate["speed_up"].bound < 1.05 * truth
    solver.save(tmp_path / "solver")
    assert "for GradientDescent" in " ".join(repr(ml.load(tmp_path / "solver", solver.problem, Rate())).split())


def test_it_says_when_learning_did_not_pay():
    problem = scalar(start=torch.tensor([1.0]), stop=ml.stop.gradient_below(1e-9))  # L-BFGS's first step is exact.
    solver = ml.learn(problem, n=100)
    assert solver.algorithm == ml.algorithms.LBFGS() and "did not pay" in solver.certificate.notes[0]
    assert "did not pay" in str(type(solver.time())("LBFGS", 8, 2.0, 1.0, 1.0, 1.0))


def test_own_instances_are_split_so_that_a_quantile_can_be_certified():
    problem = scalar({"c": torch.linspace(0.3, 1, 150).double()})
    for p, n in ((0.95, 100), (0.975, 121)):
        certificate = ml.learn(problem, Rate(), claims=ml.claims.Quantile(p)).certificate
        assert certificate.n == n and certificate[f"quantile_{p}"].bound <= 14
    with pytest.raises(ValueError, match="150 instances are too few"):
        ml.learn(problem, Rate(), claims=ml.claims.Quantile(0.99))


def test_message_passing_learns_its_denoiser():
    problem, error = ml.problems.sparse_recovery(64, 128), ml.problems.recovery_error
    solver = ml.learn(problem, ml.algorithms.MessagePassing(), objective=error, n=100, effort=0.5)
    assert solver.certificate["recovery_error"].empirical < -40
    assert solver.solve({"b": problem.examples[0]["b"]}).x.shape == (128,)
