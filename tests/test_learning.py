import functools
import math
import random

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import (
    AutoDelta,
    AutoDiagonalNormal,
    AutoLowRankMultivariateNormal,
    AutoMultivariateNormal,
    AutoNormal,
)
from toys import (
    FAMILY,
    RATES,
    NoisyMomentum,
    Point,
    Rate,
    Schedule,
    Simple,
    Timed,
    own_guide,
    ridge,
    scalar,
    scalar_steps,
)

import markov_l2o as ml
from markov_l2o.inference.evaluation import Evaluator
from markov_l2o.inference.parameter_space import ParameterSpace
from markov_l2o.utils.isolation import seeded

CURVATURES = torch.linspace(0.1, 1, 200).double()


def test_svi_alone_learns_noisy_momentum(momentum_solver):
    assert ml.sample(ridge(), momentum_solver.prior, 300).stopping_time.mean() > 450
    assert momentum_solver.certificate["stopping_time"].bound <= 260
    assert np.mean(momentum_solver.history[-10:]) < np.mean(momentum_solver.history[:3]) / 2


def test_the_default_learner_on_ridge(ridge_solver):
    bound = ridge_solver.certificate["stopping_time"].bound
    assert ml.sample(ridge(), ridge_solver, 500).stopping_time.mean() < bound <= 70
    assert bound < ml.sample(ridge(), ml.algorithms.ConjugateGradients(), 100).stopping_time.mean() / 2


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_the_units_of_the_loss_change_little(ridge_solver, scale):
    loss = ridge().loss
    scaled = ridge(loss=lambda x, theta: scale * loss(x, theta), stop=ml.stop.gradient_below(1e-6 * scale))
    steps = ml.learn(scaled, n_prior=200).certificate["stopping_time"].empirical
    assert steps == pytest.approx(ridge_solver.certificate["stopping_time"].empirical, abs=1)


@pytest.mark.parametrize("centre", [-7.0, 6.0], ids=["time-outs", "divergences"])
def test_it_learns_when_every_prior_draw_fails(centre):
    algorithm = Rate(dist.LogNormal(centre, 1.0))
    assert not ml.sample(scalar(t_max=100), algorithm, 300).solved.any()
    assert ml.learn(scalar(t_max=100), algorithm, n_prior=0).certificate["stopping_time"].bound < 18


@pytest.mark.parametrize(
    ("objective", "log_factor"),
    [
        (ml.objectives.stopping_time_theorem(0.7), lambda times: -0.7 * times.mean()),
        (
            ml.claims.Mean(ml.functionals.stopping_time, ml.claims.Hedged(0.3)),
            lambda times: (-0.3 * times / 50).log1p().sum(),
        ),
    ],
)
def test_svi_reaches_the_gibbs_posterior(objective, log_factor, monkeypatch):
    steps, step = [], pyro.infer.SVI.step
    monkeypatch.setattr(pyro.infer.SVI, "step", lambda svi, n: steps.append(1) or step(svi, n))
    solver = ml.learn(scalar({"c": CURVATURES}), Rate(), n_prior=0, guide=FAMILY, objective=objective)
    factors = torch.stack([log_factor(scalar_steps(CURVATURES, rate)) for rate in RATES])
    torch.testing.assert_close(solver.posterior.distribution.logits, factors.log_softmax(0))
    assert len(steps) == len(solver.history)
    assert solver.history[-1] == pytest.approx(math.log(6) - float(factors.logsumexp(0)))


def test_a_finite_posterior_is_certified_by_exact_sums():
    objective = ml.objectives.stopping_time_theorem(0.7)
    options = {
        "n_prior": 0,
        "guide": FAMILY,
        "objective": objective,
        "claims": ["stopping_time"],
        "deploy": "posterior",
    }
    solver = ml.learn(scalar({"c": CURVATURES}), Rate(), **options)
    means = torch.stack([scalar_steps(CURVATURES, rate).mean() for rate in RATES])
    weights = (-0.7 * means).softmax(0)
    kl = float(weights @ (6 * weights).log())
    expected = float(weights @ means) + (kl + 0.7**2 * 50**2 / 400 + math.log(20)) / 0.7
    assert solver.certificate["stopping_time"].bound == pytest.approx(expected)
    assert len(ml.sample(scalar(), solver, 200, keep=["alpha"]).alpha["rate"].unique()) > 2


def test_the_best_candidate_pays_its_prior_share_of_delta():
    solver = ml.learn(
        scalar({"c": CURVATURES}), Rate(), n_prior=0, guide=FAMILY, claims=["solved"], deploy=ml.Deploy.BEST
    )
    failures = int((scalar_steps(CURVATURES, solver.alpha["rate"], 51) > 50).sum())
    assert solver.certificate["solved"].bound == pytest.approx(1 - ml.bounds.clopper_pearson(failures, 200, 0.05 / 6))


def test_a_discrete_prior_is_enumerated():
    class Choice(Rate):
        def prior(self, problem):
            return {"rate": torch.tensor([0.1, 1.5, 3.0])[pyro.sample("k", dist.Categorical(torch.ones(3)))]}

    assert ml.learn(scalar(), Choice(), n=300).alpha["rate"] == 1.5


class Constrained(Rate):
    def prior(self, problem):
        limit = pyro.sample("limit", dist.Gamma(4.0, 2.0))
        weights = pyro.sample("weights", dist.Dirichlet(torch.ones(3)))
        return {"rate": pyro.sample("rate", dist.Uniform(0.0, limit)) * (1 - weights[0] / 4), "weights": weights}


@pytest.mark.parametrize(
    "guide", [ml.guides.DiagonalGaussian(), ml.guides.LowRankGaussian(1), ml.guides.Finite(size=24)]
)
def test_each_family_learns_under_constrained_and_dependent_supports(guide):
    solver = ml.learn(scalar(), Constrained(), n_prior=0, n=500, guide=guide)
    assert solver.certificate["stopping_time"].empirical < 13
    assert solver.alpha["weights"].sum() == pytest.approx(1)


def test_the_priors_density_in_latent_coordinates_integrates_to_one():
    class Nested(Rate):
        def prior(self, problem):
            return {"rate": pyro.sample("rate", dist.Uniform(0.0, pyro.sample("limit", dist.Gamma(4.0, 2.0))))}

    space = ParameterSpace(scalar(), Nested())
    grid = torch.cartesian_prod(torch.arange(-3.0, 3, 0.4), torch.arange(-10.0, 11)).double()
    assert 0.4 * sum(space.log_density(z).exp() for z in grid) == pytest.approx(1, abs=1e-3)


def test_a_users_guide_is_fitted_and_charged_its_exact_ratio():
    prior = dist.Gamma(2.0, 2.0)
    solver = ml.learn(scalar(), Rate(prior), n_prior=0, n=500, guide=own_guide)
    fitted = pyro.poutine.trace(solver.posterior.distribution.program).get_trace().nodes["rate"]["fn"]
    rate = solver.alpha["rate"]
    assert solver.certificate.about["log_density_ratio"] == pytest.approx(
        float(fitted.log_prob(rate) - prior.log_prob(rate)), abs=1e-4
    )
    assert 1.2 < rate < 1.9


@pytest.mark.parametrize(
    "guide",
    [
        AutoDelta,
        AutoDelta(Rate().prior),
        AutoNormal(Rate().prior),
        lambda problem: None,
        lambda problem: pyro.sample("rate", dist.Poisson(2.0)),
        lambda problem: pyro.sample("rate", dist.LogNormal(0.0, 1e-3).mask(False)),
        lambda problem: pyro.sample("rate", dist.LogNormal(torch.randn(()), 1.0)),
    ],
)
def test_guides_without_an_exact_density_are_refused(guide):
    with pytest.raises(ValueError, match=r"point mass|auxiliary"):
        ml.learn(scalar(), Rate(), n_prior=0, guide=guide)


class Neural(Simple):
    module = torch.nn.Linear(9, 9, bias=False).requires_grad_(False)
    module.weight.copy_(0.2 * torch.eye(9))

    def prior(self, problem):
        return ml.module_prior(self.module, scale=0.05)

    def step(self, alpha, oracle, state, eta):
        return Point(state.x - torch.func.functional_call(self.module, alpha, oracle.gradient(state.x)))


@pytest.mark.parametrize("n_prior", [0, 100])
def test_a_large_alpha_is_learned_pathwise(n_prior):
    problem = ml.Problem(
        lambda: {"b": pyro.sample("b", dist.Normal(torch.zeros(9), 1.0).to_event(1))},
        lambda x, theta: (torch.linspace(1, 4, 9) * (x - theta["b"]).square()).sum() / 2,
        start=torch.zeros(9),
        stop=ml.stop.gradient_below(1e-6),
        t_max=100,
    )
    solver = ml.learn(problem, Neural(), n_prior=n_prior)
    total = solver.certificate.n * solver.certificate["stopping_time"].empirical
    assert total == pytest.approx(round(total), abs=1e-6)  # True stopping times, not the smooth stand-in.
    assert solver.certificate["stopping_time"].bound < 0.7 * ml.sample(problem, Neural(), 200).stopping_time.mean()


@pytest.mark.parametrize("objective", [ml.objectives.rate_theorem(), ml.objectives.convergence_theorem(0.5, 10, 10)])
def test_the_papers_other_theorems_are_objectives_and_bounds(objective):
    algorithm = Rate(dist.LogNormal(0.5, 1.0))
    claim = ml.learn(scalar(), algorithm, n_prior=0, objective=objective).certificate[objective.name]
    before = ml.certify(scalar(), algorithm, claims=objective)[objective.name]
    assert "λ" in claim.method
    assert (
        claim.empirical < before.empirical - 0.1 if objective.name == "rate" else claim.bound > before.empirical + 0.2
    )


def test_training_does_not_hand_back_something_worse_than_its_start():
    class Misled(Rate):
        def prior(self, problem):
            return super().prior(problem) | {"factor": torch.tensor(1.0)}

        def calibrate(self, problem, examples):
            return {"factor": torch.tensor(0.0)}

        def step(self, alpha, oracle, state, eta):
            return super().step({"rate": alpha["rate"] * alpha["factor"]}, oracle, state, eta)

    assert ml.learn(scalar(), Misled(dist.LogNormal(0.0, 0.3)), n_prior=100).certificate["stopping_time"].empirical < 16


AUTOGUIDES = [AutoNormal, AutoDiagonalNormal, AutoMultivariateNormal, AutoLowRankMultivariateNormal]


@pytest.mark.parametrize("guide", [*AUTOGUIDES[:3], functools.partial(AutoLowRankMultivariateNormal, rank=1)])
def test_an_autoguide_is_fitted_charged_its_exact_ratio_and_saved(guide, tmp_path):
    prior = dist.LogNormal(torch.tensor(-1.5).double(), 1.0)
    solver = ml.learn(scalar(), Rate(prior), n_prior=0, n=500, guide=guide)
    rate, fitted = solver.alpha["rate"], dist.LogNormal(solver.parameters["rate.loc"], solver.parameters["rate.scale"])
    assert 1.2 < rate < 1.9 and fitted.scale < 0.2
    assert solver.certificate.about["log_density_ratio"] == pytest.approx(
        float(fitted.log_prob(rate) - prior.log_prob(rate))
    )
    solver.save(tmp_path / "solver")
    loaded = ml.load(tmp_path / "solver", scalar(), Rate(prior))
    torch.testing.assert_close(loaded.parameters, solver.parameters)
    assert torch.equal(*(ml.sample(scalar(), s.posterior, 9).x for s in (loaded, solver)))


def test_the_users_optimizer_is_used_and_the_fitted_parameters_can_be_read():
    still, moving = (
        ml.learn(
            scalar(), Rate(), n_prior=0, n=200, guide=own_guide, optimizer=pyro.optim.Adam({"lr": rate})
        ).parameters
        for rate in (0.0, 0.02)
    )
    assert still["loc"] == 0 and still["scale"] == pytest.approx(0.3) and moving["loc"] > 0.2 > moving["scale"]


def test_learn_runs_the_public_model_and_elbo(monkeypatch):
    pairs, step = set(), pyro.infer.SVI.step
    monkeypatch.setattr(
        pyro.infer.SVI, "step", lambda svi, n: pairs.add((svi.model, type(svi.loss.__self__))) or step(svi, n)
    )
    ml.learn(scalar(), Rate(), n_prior=20, n=20)
    public = type(ml.model(scalar(), Rate(), objective=ml.objectives.default()))
    assert len(pairs) > 2 and {(type(model), elbo) for model, elbo in pairs} == {(public, ml.ELBO)}


def test_the_models_factor_is_the_bounds():
    objective = ml.claims.Mean(ml.functionals.stopping_time, ml.claims.Hedged(0.3))
    trace = pyro.poutine.trace(ml.model(scalar(), Rate(), objective=objective, n=400)).get_trace(8)
    times = scalar_steps(trace.nodes["theta/c"]["value"], trace.nodes["alpha/rate"]["value"].double())
    assert trace.nodes["objective"]["fn"].log_factor == pytest.approx(400 * float((-0.3 * times / 50).log1p().mean()))


def handwritten(model):
    def guide(n):
        pyro.sample("alpha/rate", dist.LogNormal(pyro.param("loc", torch.tensor(-1.0)), 0.1))

    return guide


@pytest.mark.parametrize("make", [handwritten, *(lambda model, kind=kind: kind(model.prior) for kind in AUTOGUIDES)])
def test_a_loop_of_ones_own_fits_a_guide_that_can_then_be_certified(make):
    model = ml.model(scalar(), Rate(), objective=ml.objectives.default())
    with pyro.get_param_store().scope(), seeded(0):
        svi = pyro.infer.SVI(model, guide := make(model), pyro.optim.Adam({"lr": 0.05}), ml.ELBO(8))
        losses = [svi.step(32) for _ in range(60)]
        posterior = model.posterior(guide)
    assert np.mean(losses[-10:]) < 0.9 * np.mean(losses[:3])
    assert ml.certify(scalar(), posterior)["stopping_time"].bound < 13
    assert len(ml.sample(scalar(), posterior, 20, keep="alpha").alpha["rate"].unique()) == 20


def test_the_exact_elbo_of_a_discrete_guide():
    class Choice(Rate):
        def prior(self, problem):
            return {"rate": torch.tensor(RATES).double()[pyro.sample("k", dist.Categorical(torch.ones(6)))]}

    def guide(n):
        pyro.sample("alpha/k", dist.Categorical(weights))

    weights, problem = torch.arange(1.0, 7) / 21, scalar({"c": CURVATURES})
    model = ml.model(problem, Choice(), objective=ml.objectives.stopping_time_theorem(0.7))
    means = torch.stack([scalar_steps(CURVATURES, rate).mean() for rate in RATES])
    assert ml.ELBO().loss(model, guide) == pytest.approx(float(weights.double() @ (0.7 * means + (6 * weights).log())))
    with pytest.raises(ValueError, match="held-out"):
        ml.certify(problem, model.posterior(guide))


@pytest.mark.parametrize(
    ("make", "message"), [(lambda model: AutoDelta(model.prior), "point mass"), (AutoNormal, "model.prior")]
)
def test_the_elbo_refuses_a_guide_that_it_cannot_fit(make, message):
    model = ml.model(scalar(), Rate(), objective=ml.objectives.default())
    with pyro.get_param_store().scope(), pytest.raises(ValueError, match=message):
        ml.ELBO().loss(model, make(model))


def test_a_weight_for_each_step_is_learned():
    class PerStep(Schedule):
        def prior(self, problem):
            return {"rates": pyro.sample("rates", dist.LogNormal(torch.full((80,), -1.5), 0.5).to_event(1))}

        def step(self, alpha, oracle, state, eta):
            return Timed(state.x - alpha["rates"][state.t.long()] * oracle.gradient(state.x), state.t + 1)

    problem = scalar(stop=ml.stop.gradient_below(1e-3))
    before = ml.sample(problem, PerStep(None)).stopping_time.mean()
    assert ml.learn(problem, PerStep(None), n_prior=100).certificate["stopping_time"].bound < 0.6 * before


def test_global_state_is_left_alone_and_does_not_matter():
    def state():
        store = {name: value.tolist() for name, value in pyro.get_param_store().items()}
        seeds = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
        return store, seeds, torch.get_default_dtype(), torch.get_num_threads(), torch.is_grad_enabled()

    certificates = []
    for seed in (1, 2):
        pyro.set_rng_seed(seed)
        with pyro.get_param_store().scope(), torch.set_grad_enabled(seed == 1):
            pyro.param("shift", torch.tensor(float(seed)))
            before = state()
            certificates.append(ml.learn(scalar(), NoisyMomentum(), n_prior=50, n=100, seed=3).certificate.to_dict())
            assert state() == before
    assert certificates[0] == certificates[1]


def test_an_interrupted_run_resumes_to_the_same_result(tmp_path, monkeypatch):
    rollouts, run = [], Evaluator._run
    monkeypatch.setattr(Evaluator, "_run", lambda *arguments: rollouts.append(1) or run(*arguments))

    def learn(**options):
        rollouts.clear()
        return ml.learn(scalar(), Rate(), n_prior=50, n=100, checkpoint=tmp_path, **options).certificate.to_dict(), len(
            rollouts
        )

    def interrupt(stage, done):
        if stage == "Fitting the posterior" and done > 0.5:
            raise KeyboardInterrupt

    whole, work = learn()
    with pytest.raises(KeyboardInterrupt):
        learn(progress=interrupt)
    done = len(rollouts)
    assert learn(seed=1)[1] > work - done
    assert learn() == (whole, work - done) and not list(tmp_path.iterdir())
