"""One test or more for each way in which a certificate could be false. `docs/certificates.md` lists them."""

import dataclasses
import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from toys import Coin, Rate, Simple, scalar, scalar_steps

import markov_l2o as ml
from markov_l2o import bounds
from markov_l2o.algorithms import GradientDescent, Safeguard
from markov_l2o.certificates.data_split import split
from markov_l2o.certificates.methods import ContinuousPosterior, OneDraw
from markov_l2o.interface.seen import Seen

CURVATURES = torch.rand(300, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) * 0.9 + 0.1


def spy(seen):
    """A claim that notes the problems that it is measured on."""

    @ml.functional(0, 1)
    def curvature(run):
        seen.append(float(run.theta["c"]))
        return run.theta["c"]

    return curvature


def test_nothing_that_must_be_fixed_depends_on_the_certification_problems():
    in_prior = torch.isin(CURVATURES, split(scalar({"c": CURVATURES}), 100, None, 0, "learn", Seen()).prior.data["c"])
    first, second = (
        ml.learn(scalar({"c": c}), Rate()) for c in (CURVATURES, torch.where(in_prior, CURVATURES, CURVATURES / 2))
    )
    assert first.certificate["stopping_time"].empirical != second.certificate["stopping_time"].empirical
    assert torch.equal(first.prior.distribution.loc, second.prior.distribution.loc)
    assert torch.equal(first.prior.distribution.scale, second.prior.distribution.scale)
    assert [claim.method for claim in first.certificate.values()] == [
        claim.method for claim in second.certificate.values()
    ]
    details = [solver.certificate["convergence_conditions"].details for solver in (first, second)]
    assert all(details[0][name] == details[1][name] for name in ("a", "b", "radius"))


def test_no_two_stages_share_a_problem_whatever_the_seed():
    problems = []
    solver = ml.learn(scalar(), Rate(), n_prior=50, n=50, seed=7, claims=spy(problems))
    ml.certify(scalar(), solver, 50, seed=7, claims=spy(problems))
    ml.learn(scalar(), solver.posterior, n_prior=0, n=50, seed=7, claims=spy(problems))
    problems += ml.sample(scalar(), solver, 50, seed=7).theta["c"].tolist()
    assert len(problems) == len(set(problems)) == 200


def test_a_prior_that_is_moved_to_an_earlier_result_meets_new_problems():
    problems = []
    rate = ml.learn(scalar(), Rate(), n_prior=0, n=30, claims=spy(problems)).alpha["rate"]
    ml.learn(scalar(), Rate(dist.LogNormal(rate.log(), 0.01)), n_prior=0, n=30, claims=spy(problems))
    ml.learn(scalar(), Rate(), n_prior=0, n=30, guide=ml.guides.Finite([{"rate": rate}]), claims=spy(problems))
    assert len(set(problems)) == 90


def weighted(*weights):
    class Choice(Rate):
        def prior(self, problem):
            return {"rate": 1 + pyro.sample("rate", dist.Categorical(torch.tensor(weights))) / 10}

    return Choice()


EDITS = {
    "t_max": {"problem": scalar(t_max=51)},
    "tolerance": {"problem": scalar(stop=lambda x, theta: x.abs() <= 1.001e-3)},
    "start": {"problem": scalar(start=torch.tensor([0.999]))},
    "prior weights": {"algorithm": weighted(0.5001, 0.4999)},
    "γ": {"objective": ml.claims.Mean(ml.functionals.stopping_time, ml.claims.Hedged(0.6))},
    "λ": {"objective": ml.objectives.stopping_time_theorem(0.2)},
    "δ": {"delta": 0.1},
    "a claim's constant": {"claim": ml.claims.ConvergenceConditions(a=0.2)},
    "an event's constant": {"claim": ml.events.bounded(2.0)},
}


@pytest.mark.parametrize("edit", EDITS)
def test_any_edit_gets_new_problems(edit):
    def problems(problem=None, algorithm=None, claim=None, **options):
        claims = [spy(seen := []), ml.claims.ConvergenceConditions(a=0.1) if claim is None else claim]
        ml.learn(problem or scalar(), algorithm or weighted(0.5, 0.5), n_prior=0, n=20, claims=claims, **options)
        if "objective" not in options:
            ml.certify(problem or scalar(), algorithm or weighted(0.5, 0.5), 20, claims=claims, **options)
        return set(seen)

    unedited = problems()
    assert problems() == unedited and unedited.isdisjoint(problems(**EDITS[edit]))


def test_a_program_that_is_edited_between_calls_is_read_again():
    limits = [0.1, 0.2]
    problem = scalar(lambda: {"c": pyro.sample("c", dist.Uniform(*limits))})
    assert ml.sample(problem, Coin(), 5).theta["c"].max() < 0.2
    limits[:] = 0.8, 0.9
    assert ml.sample(problem, Coin(), 5).theta["c"].min() > 0.8


def test_instances_that_a_solver_has_seen_cannot_certify_it(tmp_path):
    problem = scalar({"c": CURVATURES[:200]})
    solver = ml.learn(problem, Rate())
    solver.save(tmp_path / "solver")
    for algorithm in (solver, solver.posterior, Safeguard(solver), ml.load(tmp_path / "solver", problem, Rate())):
        for data in (CURVATURES[:200], CURVATURES[:200].float().flip(0)):
            with pytest.raises(ValueError, match="held-out"):
                ml.certify(scalar({"c": data}), algorithm)
    with pytest.warns(UserWarning, match="200 instances"):
        assert ml.certify(scalar({"c": CURVATURES}), solver).n == 100


class Delegating(Simple):
    def __init__(self, parts):
        self.parts = parts

    def step(self, alpha, oracle, state, eta):
        return self.parts["only"][0].deployed.step(self.parts["only"][0].alpha, oracle, state, eta)


def test_what_was_seen_travels_with_alpha():
    problem = scalar({"c": CURVATURES[:200]})
    solver, picked = ml.learn(problem, Rate()), ml.learn(problem, Rate(), guide=ml.guides.Finite([{"rate": 1.25}]))
    for algorithm in (
        ml.Fixed(solver.algorithm, solver.alpha),
        ml.Fixed(Rate(), {"rate": solver.alpha["rate"].clone()}),
        ml.Fixed(Rate(), picked.alpha),
        GradientDescent(float(solver.alpha["rate"])),
        Delegating({"only": [solver]}),
        Simple(lambda x, oracle: x - solver.alpha["rate"] * oracle.gradient(x)),
    ):
        with pytest.raises(ValueError, match="held-out"):
            ml.certify(problem, algorithm)
    assert ml.certify(problem, GradientDescent(1.25)).n == 200


@pytest.mark.filterwarnings("ignore:.*duplicates")
def test_other_columns_do_not_make_an_instance_new():
    c = CURVATURES[:100]
    assert ml.certify(scalar({"c": c.repeat(3), "id": range(300)}), GradientDescent(1.0)).n == 100
    solver = ml.learn(scalar({"c": c, "id": range(100)}), Rate())
    for data in ({"c": c}, {"c": c, "id": range(100, 200)}, {"c": c, "more": c.sin()}):
        with pytest.raises(ValueError, match="held-out"):
            ml.certify(scalar(data), solver)


@pytest.mark.filterwarnings("ignore:.*duplicates")
def test_duplicates_neither_tighten_a_bound_nor_hide_a_common_hard_problem():
    def solved(c):
        return ml.certify(scalar({"c": c}), GradientDescent(1.0), claims="solved")["solved"].bound

    assert solved(CURVATURES.repeat(10)) == solved(CURVATURES)
    assert solved(torch.cat([CURVATURES, torch.full((300,), 0.1)])) < 0.5
    assert ml.learn(scalar({"c": CURVATURES.repeat(4)}), Rate(), n_prior=400).certificate.n < 100


def test_a_sorted_file_is_shuffled():
    ordered = CURVATURES.sort(descending=True).values
    claim = ml.certify(scalar({"c": ordered}), GradientDescent(1.0))["stopping_time"]
    assert 50 * bounds.betting(scalar_steps(ordered) / 50, claim.delta) < claim.empirical < claim.bound


@pytest.mark.filterwarnings("ignore:No run met")
@pytest.mark.parametrize("update", [lambda x: x * math.nan, lambda x: x * math.inf, lambda x: 0.99 * x, lambda x: x])
def test_failed_runs_score_worst_in_every_claim(update):
    flattering = [
        ml.functional(0, 7)(lambda run: 0.0),
        ~ml.events.bounded(1e-9),
        "oracle_calls",
        ml.claims.Quantile(0.5),
    ]
    certificate = ml.certify(
        scalar(), Simple(lambda x, oracle: update(x)), 30, claims=[*ml.claims.DEFAULT, *flattering]
    )
    assert [claim.bound for claim in certificate.values()] == [50, 0, 1, 0, math.inf, 7, 0, 50, math.inf]


def test_nan_never_counts_as_solved():
    problem = scalar(stop=lambda x, theta: ~(x.abs() > 1e-3))
    assert ml.sample(problem, Simple(lambda x, oracle: x * math.nan), 5).diverged.all()


@pytest.mark.parametrize("draw", [lambda: torch.rand(()), np.random.rand, np.random.default_rng(0).random])
def test_noise_that_runs_would_share_is_refused(draw):
    with pytest.raises(ValueError, match="noise"):
        ml.certify(scalar(), Simple(lambda x, oracle: x * draw()))


def test_blocks_do_not_repeat_problems_or_noise():
    runs = ml.sample(scalar(), Coin(), 16384, keep=["theta"])
    assert len(runs.theta["c"].unique()) == 16384
    assert (runs.steps[:8192] == runs.steps[8192:]).double().mean() < 0.1


def test_a_reduction_in_users_code_cannot_reach_other_runs():
    algorithm = Simple(lambda x, oracle: x - oracle.gradient(x).mean())
    assert torch.equal(ml.sample(scalar({"c": CURVATURES}), algorithm).stopping_time, scalar_steps(CURVATURES))


@pytest.mark.parametrize("count", [1, 3, 7])
def test_claims_share_delta(count):
    claims = {f"claim {i}": "solved" for i in range(count)}
    certificate = ml.certify(scalar(t_max=99), GradientDescent(1.0), 100, delta=0.1, claims=claims)
    assert sum(claim.delta for claim in certificate.values()) <= 0.1
    assert certificate["claim 0"].bound == pytest.approx((0.1 / count) ** (1 / 100))


def test_the_certificate_is_that_of_the_deployed_alpha_with_its_own_density_ratio():
    objective = ml.claims.Mean(ml.functionals.stopping_time, ml.claims.Hedged(0.9))
    problem, prior = scalar({"c": CURVATURES}), dist.LogNormal(torch.tensor(-0.5).double(), 0.5)
    solver = ml.learn(problem, Rate(prior), n_prior=0, objective=objective)
    rate, measure, claim = solver.alpha["rate"], solver.posterior.distribution, solver.certificate["stopping_time"]
    ratio = float(dist.LogNormal(measure.loc, measure.scale).log_prob(rate) - prior.log_prob(rate))
    times = solver.solve({"c": CURVATURES}).steps.double()
    assert torch.equal(times, scalar_steps(CURVATURES, rate)) and rate != measure.loc.exp()
    gammas, weights = bounds.hedge(0.9)
    losses = [bounds.log_loss(times / 50, gamma).mean() for gamma in gammas]
    assert claim.empirical == pytest.approx(float(times.mean()), rel=1e-12)
    assert claim.bound == pytest.approx(50 * bounds.hedged(losses, gammas, weights, 300, ratio, 0.01), rel=1e-9)


def test_what_was_certified_cannot_be_changed_afterwards():
    start = torch.ones(1, dtype=torch.float64)
    solver = ml.learn(scalar(start=start), Rate(), n_prior=20, n=20)
    before = solver.solve({"c": 0.3}).x
    start.mul_(9), solver.alpha["rate"].zero_()
    assert torch.equal(dataclasses.replace(solver).solve({"c": 0.3}).x, before)
    with pytest.raises(dataclasses.FrozenInstanceError):
        solver.problem.t_max = 5


def test_a_fresh_alpha_for_each_problem_pays_for_its_own_randomness():
    """X = 1 with probability p over α alone, on any problem. Two stages of bounding cost more than one."""
    values = np.zeros(200)
    once = OneDraw(0.5).upper(values, None, 0.05, True)
    assert ContinuousPosterior(0.5).upper(values, None, 0.05, True) > once + bounds.clopper_pearson(0, 200, 0.05)


def test_n_counts_problems_however_many_runs_each_has():
    family = ml.guides.Finite([{"rate": rate} for rate in (1.2, 1.3, 1.4)])
    solver = ml.learn(scalar(t_max=99), Rate(), n_prior=0, n=40, guide=family, deploy="posterior", claims="solved")
    assert solver.certificate.n == 40 and solver.certificate["solved"].bound <= 0.05 ** (1 / 40)


def test_bounds_stay_inside_their_ranges():
    certificate = ml.certify(scalar(t_max=99), GradientDescent(1.0), 1, claims=ml.objectives.stopping_time_theorem())
    assert certificate["stopping_time"].bound == 99
