"""Programs that could feed a certificate wrong data get the distribution and the loss as written, or are refused."""

import functools
import itertools
import os
import random
import threading

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import scipy.stats
import torch
from toys import Coin, NoisyMomentum, Point, Rate, Schedule, Simple, fixed_solver, ridge, row, scalar

import markov_l2o as ml
from markov_l2o.algorithms import FISTA, LBFGS, GradientDescent

pytestmark = pytest.mark.filterwarnings("ignore::markov_l2o.SlowPathWarning", "ignore:No run met")


class Holder:
    def __init__(self):
        self.generator = np.random.RandomState(1)

    def __call__(self):
        return self.generator.rand()


@functools.cache
def cached_generator():
    return np.random.default_rng(2)


def own_torch_generator(generator=torch.Generator().manual_seed(3)):  # noqa: B008
    return float(torch.rand((), generator=generator))


def importing():
    from random import random as draw

    return draw()


UNIFORMS = {
    "NumPy's Generator": np.random.default_rng(0).random,
    "an attribute": Holder(),
    "a cache": lambda: cached_generator().random(),
    "torch's Generator": own_torch_generator,
    "Python's Random": random.Random(4).random,
    "SciPy": functools.partial(scipy.stats.uniform().rvs, random_state=np.random.default_rng(5)),
    "an import": importing,
    "NumPy's global": lambda: np.random.rand(),
    "fresh entropy": lambda: np.random.default_rng().random(),
    "the system": lambda: os.urandom(1)[0] / 256,
}


@pytest.mark.parametrize("source", UNIFORMS)
@pytest.mark.parametrize("where", ["theta", "noise", "prior"])
def test_a_rare_branch_on_any_generator_has_its_probability(source, where):
    uniform = UNIFORMS[source]

    def factor():
        return pyro.sample("factor", dist.Uniform(0.9, 1.0)) * (0.0 if uniform() < 0.03 else 1.0)

    class Stuck(Simple):
        def prior(self, problem):
            return {"factor": factor() if where == "prior" else torch.ones(())}

        def noise(self, problem, x):
            return factor() if where == "noise" else torch.ones(())

        def step(self, alpha, oracle, state, eta):
            return Point(state.x * (alpha["factor"] * eta * oracle.theta["c"] == 0))

    def failures():
        return ml.sample(
            scalar((lambda: {"c": factor()}) if where == "theta" else None, t_max=1), Stuck(), 700
        ).timed_out

    first = failures()
    assert 3 <= first.sum() <= 50  # Its mean is 21.
    assert source in ("fresh entropy", "the system") or torch.equal(first, failures())


def stateful_programs():
    data, counter, waiting, walk = np.linspace(0.1, 1, 5000), [0], list(np.linspace(0.1, 1, 5000)), torch.full((), 0.5)
    cycle, lazy, sobol = itertools.cycle(data), (value for value in data), torch.quasirandom.SobolEngine(1)
    seeds, rare = np.random.SeedSequence(0), {"hard": 0}

    def uniform():
        return pyro.sample("c", dist.Uniform(0.1, 1.0))

    def counting():
        counter[0] += 1
        return data[counter[0] // 100]

    def rarely_counting():
        if (c := uniform()) < 0.105:
            rare["hard"] += 1
        return c / (1 + rare["hard"])

    def reseeding(seed, always):
        if (c := uniform()) < 0.105 or always:
            seed(0)
        return c

    def conditioned(observe):
        observe(c := uniform())
        return c

    return [
        lambda: next(cycle),
        lambda: next(lazy),
        counting,
        rarely_counting,
        waiting.pop,
        lambda: walk.add_(0.01 * uniform() - 0.005),
        lambda: sobol.draw()[0, 0],
        lambda: np.random.default_rng(seeds.spawn(1)[0]).random(),
        lambda: reseeding(torch.manual_seed, True),
        lambda: reseeding(pyro.set_rng_seed, True),
        lambda: reseeding(torch.manual_seed, False),
        lambda: np.random.seed(0) or np.random.uniform(0.1, 1),
        lambda: random.seed(0) or random.uniform(0.1, 1),
        lambda: np.random.default_rng(0).uniform(0.1, 1),
        lambda: conditioned(lambda c: pyro.factor("hard", -50 * c)),
        lambda: conditioned(lambda c: pyro.sample("y", dist.Normal(c, 0.01), obs=torch.tensor(0.12))),
        lambda: conditioned(lambda c: c < 0.105 and pyro.factor("hard", c)),
    ]


@pytest.mark.parametrize("number", range(len(stateful_programs())))
def test_dependent_or_conditioned_draws_are_refused(number):
    program = stateful_programs()[number]
    with pytest.raises(ValueError, match="recorded instances"):
        ml.certify(scalar(lambda: {"c": program()}), GradientDescent(1.0), 2000)


def test_seeding_numpy_for_a_fixed_part_leaves_the_draws_independent():
    def theta():
        centre = np.random.uniform(0.1, 1)
        np.random.seed(0)
        return {"c": centre, "fixed": np.random.rand()}

    drawn = ml.sample(scalar(theta), GradientDescent(1.0), 300).theta
    assert len(drawn["fixed"].unique()) == 1 and scipy.stats.kstest(drawn["c"], "uniform", (0.1, 0.9)).pvalue > 1e-3


def test_another_thread_that_uses_pythons_generator_changes_nothing():
    """Dask's threads do, and a program must not seem to draw from it then."""
    expected, done = ml.sample(ridge(t_max=9), NoisyMomentum(), 30).x, threading.Event()

    def disturb():
        while not done.wait(1e-5):
            random.random(), np.random.rand()

    (thread := threading.Thread(target=disturb)).start()
    try:
        results = [ml.sample(ridge(t_max=9), NoisyMomentum(), 30).x for _ in range(5)]
    finally:
        done.set(), thread.join()
    assert all(torch.equal(result, expected) for result in results)


@pytest.mark.parametrize("engine", ["native", "torch"])
def test_earlier_calls_change_nothing(engine):
    problem = ridge(stop=ml.stop.gradient_below(1e-2))
    theta = ml.sample(problem, LBFGS(), 5).theta
    fresh, used = (fixed_solver(problem, ml.algorithms.QuasiNewton(), engine=engine) for _ in range(2))
    for scale in (0.0, 1e-4, 1e-3):
        used.solve({"b": scale * theta["b"][0], "lam": 1e-3})
    assert all(torch.equal(fresh.solve(row(theta, i)).x, used.solve(row(theta, i)).x) for i in range(5))


@pytest.mark.parametrize("engine", ["native", "torch"])
def test_a_solver_keeps_the_values_that_it_was_certified_with(engine, tmp_path):
    shift, table, array = [0.5], torch.ones(1).double(), np.ones(1)
    problem = scalar(stop=ml.stop.gradient_below(1e-9), t_max=300)
    problem = problem.replace(
        loss=lambda x, theta: theta["c"] * (x - shift[0] * table * torch.from_numpy(array)).square().sum() / 2
    )
    solver = fixed_solver(problem, GradientDescent(1.0), engine=engine)
    shift[0], table[0], array[0] = 3.0, 2.0, 7.0
    assert solver.solve({"c": 0.5}).x == pytest.approx(0.5) == solver.solve({"c": [0.5, 0.5]}, engine="torch").x[1]
    for use in (lambda: solver.save(tmp_path / "solver"), lambda: ml.certify(problem, solver)):
        with pytest.raises(ValueError, match="has changed"):
            use()


def test_a_value_that_changes_while_certifying_is_refused():
    weight = [1.0]

    def change(stage, done):
        weight[0] = 0.1 if (stage, done) == ("Certifying", 1) else weight[0]

    problem = scalar().replace(loss=lambda x, theta: weight[0] * theta["c"] * x.square().sum() / 2)
    with pytest.raises(ValueError, match="changed while it was being certified"):
        ml.learn(problem, GradientDescent(1.0), n_prior=0, n=50, progress=change)


def test_code_that_runs_as_written_must_not_act_on_its_count_of_calls():
    calls = []

    def loss(x, theta):
        calls.append(float(x[0].detach()))
        return (1.0 if len(calls) < 500 else 0.1) * theta["c"] * x.square().sum() / 2

    with pytest.raises(ValueError, match="keep no state"):
        ml.certify(scalar().replace(loss=loss), GradientDescent(1.0), 60, claims="solved")


def test_noise_from_the_systems_entropy_is_no_change():
    class Unseeded(Coin):
        def noise(self, problem, x):
            return torch.tensor(float(np.random.default_rng().random() < 0.5))

    assert ml.certify(problem := scalar(), fixed_solver(problem, Unseeded()), 20)["solved"].empirical == 1


def test_a_solver_keeps_the_noise_that_it_was_certified_with():
    class Biased(Coin):
        chance = torch.tensor(0.1)

        def noise(self, problem, x):
            return pyro.sample("heads", dist.Bernoulli(self.chance))

    solver = fixed_solver(scalar(), Biased())
    Biased.chance.zero_()
    assert solver.solve({"c": np.linspace(0.1, 1, 50)}).solved.double().mean() > 0.9


def test_code_that_runs_as_written_refuses_a_changed_value_but_may_count_its_calls():
    limit, it = [5.0], []

    def loss(x, theta):
        it.append(None)
        return theta["c"] * x.square().sum() / 2 if x[0] < limit[0] else x.sum()

    solver = fixed_solver(scalar().replace(loss=loss), GradientDescent(1.0))
    assert solver.solve({"c": 0.5}).steps == solver.solve({"c": 0.5}).steps == 10
    limit[0] = 0.5
    with pytest.raises(ValueError, match=r"`limit\[0\]` has changed"):
        solver.solve({"c": 0.5})


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu"), torch.no_grad])
@pytest.mark.parametrize("engine", ["native", "torch"])
def test_any_torch_mode_gives_the_same_results(mode, engine, tmp_path):
    def results():
        problem = ridge(t_max=20, dtype=torch.float32, stop=ml.stop.gradient_below(2.0))
        solver = ml.learn(
            problem, Rate(dist.LogNormal(-4.5, 0.1)), n_prior=0, n=30, guide=ml.guides.Finite(size=2), engine=engine
        )
        solver.save(tmp_path / "solver")
        loaded = ml.load(tmp_path / "solver", problem, Rate())
        return problem, solver.certificate.to_dict(), loaded.solve(problem.examples[0]).x.tolist()

    with mode():
        problem, *inside = results()
    assert inside == list(results()[1:]) and problem.differentiable


def test_problems_solved_one_at_a_time_get_independent_noise_and_alpha():
    curvatures, solver = np.linspace(0.1, 1, 400), fixed_solver(scalar(), Coin())
    steps = torch.stack([solver.solve({"c": c}).steps for c in curvatures])
    assert steps.double().mean() == pytest.approx(10, abs=2) and steps.double().std() > 7
    assert torch.equal(steps, solver.solve({"c": curvatures}).steps)
    assert not torch.equal(steps, solver.solve({"c": curvatures}, seed=1).steps)
    assert solver.solve({"c": np.full(400, 0.5)}).steps.double().std() > 7
    posterior = ml.learn(scalar(t_max=1), Rate(), n_prior=0, n=20, deploy="posterior")
    assert len({round(float((1 - posterior.solve({"c": c}).x[0]) / c), 9) for c in curvatures[:20]}) == 20


@pytest.mark.parametrize("source", UNIFORMS)
def test_a_rare_random_branch_in_a_step_is_refused(source):
    uniform = UNIFORMS[source]
    with pytest.raises(ValueError, match="is random"):
        ml.sample(scalar(), Simple(lambda x, oracle: x - (uniform() > 1e-9) * oracle.gradient(x)))


def test_an_algorithm_that_keeps_state_in_itself_is_refused():
    class Scheduled(Simple):
        calls = 0

        def step(self, alpha, oracle, state, eta):
            self.calls += 1
            return Point(state.x - (1.0 if self.calls < 500 else 0.1) * oracle.gradient(state.x))

    with pytest.raises(ValueError, match=r"calls.*keep it in the state"):
        ml.sample(scalar(), Scheduled())


def test_declaring_smoothness_does_not_loosen_the_residual():
    problem = ridge(stop=ml.stop.residual_below(1e-4), penalty=ml.penalties.l1(0.1))
    plain, declared = (ml.sample(problem.replace(smoothness=value), FISTA(0.01), 9) for value in (None, 1e4))
    assert plain.solved.all() and torch.equal(plain.x, declared.x)
    asked = problem.replace(smoothness=1e4, stop=ml.stop.residual_below(1e-4, "1/smoothness"))
    assert ml.sample(asked, FISTA(0.01), 9).steps.max() < plain.steps.min() and "1/smoothness" in str(asked.rule)


@pytest.mark.parametrize(
    ("penalty", "message"),
    [
        (ml.penalties.l1("w"), "negative"),
        (ml.penalties.group("w", [0]), "negative"),
        (ml.penalties.box(0.0, "w"), "box is empty"),
    ],
)
def test_weights_and_limits_in_theta_are_checked(penalty, message):
    good = {"c": np.linspace(0.1, 1, 20), "w": np.ones(20)}
    solver = fixed_solver(scalar(good, penalty=penalty), GradientDescent(1.0))
    for wrong in (
        lambda: solver.solve({"c": 0.5, "w": -0.1}),
        lambda: solver.solve({"c": 0.5, "w": [1, -0.1]}),
        lambda: scalar({"c": [0.5, 0.5], "w": [1, -1]}, penalty=penalty),
        lambda: ml.certify(
            scalar(lambda: {"c": 0.5, "w": pyro.sample("w", dist.Normal(2.0, 1.0))}, penalty=penalty), FISTA(1.0)
        ),
    ):
        with pytest.raises(ValueError, match=message):
            wrong()


@pytest.mark.parametrize(
    ("rate", "loss", "share"),
    [
        (lambda t: 0.01 / t**2, scalar().loss, 0),
        (lambda t: 1e-4 * (t <= 460), scalar().loss, 0),
        (lambda t: 1.0, lambda x, theta: theta["c"] * x.sum(), 0),
        (lambda t: 0.9 * (t > 31), scalar().loss, 0),
        (lambda t: 0.9 * (t > 30), scalar().loss, 1),
    ],
    ids=["summable steps", "frozen", "no critical point", "rests too long", "converges"],
)
def test_only_runs_that_end_near_a_critical_point_meet_the_convergence_claim(rate, loss, share):
    algorithm = Schedule(lambda x, t, oracle: x - rate(t) * oracle.gradient(x))
    claim = ml.certify(scalar(stop=ml.stop.never(), t_max=200).replace(loss=loss), algorithm, 200)[
        "convergence_conditions"
    ]
    assert claim.empirical == pytest.approx(share, abs=0.02) and claim.details["tolerance"] <= 1e-3
    assert all(words in claim.statement for words in ("up to step S", "at most 30 steps", "nothing of later steps"))


@pytest.mark.parametrize("shared", ["tensor", "name", "module"])
def test_svi_cannot_move_the_prior(shared):
    centre, module = torch.tensor(-2.0).double(), torch.nn.Linear(1, 1).double()

    def location():
        return {
            "tensor": lambda: centre,
            "name": lambda: pyro.param("loc", centre.clone()),
            "module": lambda: module.bias[0],
        }[shared]()

    class Centred(Rate):
        def prior(self, problem):
            return {"rate": pyro.sample("rate", dist.Laplace(location().detach(), 0.3)).exp()}

    def guide(problem):
        loc = pyro.module("module", module).bias[0] if shared == "module" else pyro.param("loc", centre)
        pyro.sample("rate", dist.Laplace(loc, 0.3))

    with pyro.get_param_store().scope():
        if shared == "module":
            with pytest.raises(ValueError, match="tensor that the prior reads"):
                ml.learn(scalar(), Centred(), guide=guide, n=50)
            return
        solver = ml.learn(scalar(), Centred(), guide=guide, n=50)
    assert centre == -2 and solver.alpha["rate"] > 0.5 and solver.certificate.about["log_density_ratio"] > 2
