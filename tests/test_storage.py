import json
import warnings
from pathlib import Path

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from toys import FAMILY, NoisyMomentum, Rate, Schedule, fixed_solver, own_guide, ridge, scalar

import markov_l2o as ml
from markov_l2o.algorithms.catalogue import LEARNED
from markov_l2o.storage import graphs

DATA = Path(__file__).parent / "data"
LOSS = ridge().loss


def same_runs(problem, first, second):
    return torch.equal(*(ml.sample(problem, algorithm, 8).x for algorithm in (first, second)))


@pytest.fixture(scope="module")
def saved(ridge_solver, tmp_path_factory):
    path = tmp_path_factory.mktemp("storage") / "ridge.safetensors"
    ridge_solver.save(path)
    return path


def test_a_solver_comes_back_whole(ridge_solver, saved):
    loaded = ml.load(saved, ridge())
    assert loaded.certificate.to_dict() == ridge_solver.certificate.to_dict() and loaded.history == ridge_solver.history
    for part in ("deployed", "prior", "posterior"):
        assert same_runs(ridge(), getattr(loaded, part), getattr(ridge_solver, part))


def test_a_file_of_format_1_still_opens_and_solves():
    solver = ml.load(DATA / "lasso-format-1.safetensors", ml.problems.lasso(12, 8))
    runs = ml.sample(solver.problem, solver, 200)
    assert runs.solved.all() and runs.stopping_time.mean() < solver.certificate["stopping_time"].bound < 15
    assert ml.sample(solver.problem, solver.posterior, 5).solved.all()


@pytest.mark.parametrize("name", ["spots", "masses"])
def test_fits_and_controllers_of_format_3_still_open_and_solve(name):
    solver = ml.load(DATA / f"{name}-format-3.safetensors", getattr(ml.problems, name)())
    assert ml.sample(solver.problem, solver).stopping_time.mean() < solver.certificate["stopping_time"].bound < 200


@pytest.mark.parametrize("version", [2, 3])
def test_files_of_formats_2_and_3_still_open_and_solve(version):
    solver = ml.load(DATA / f"lasso-format-{version}.safetensors", ml.problems.lasso(12, 8))
    assert ml.sample(solver.problem, solver).stopping_time.mean() < solver.certificate["stopping_time"].bound < 15
    solver = ml.load(DATA / f"own-algorithm-format-{version}.safetensors", scalar(), NoisyMomentum())
    assert ml.sample(scalar(), solver).stopping_time.mean() < solver.certificate["stopping_time"].bound < 30


FORMAT_1 = {
    "quasi-newton": lambda: ml.problems.rotated_quadratics(12),
    "quasi-newton-edges": lambda: ml.problems.deblurring(size=8),
    "proximal-splitting": lambda: ml.problems.lasso(12, 8),
    "proximal-newton": lambda: ml.problems.lasso(12, 8),
    "averaged-polyak": lambda: ml.problems.network_minibatch(8).replace(t_max=300, stop=ml.stop.loss_below(5.0)),
    "preconditioned-gradient-descent": lambda: ml.problems.quadratics(6),
    "coordinatewise-network": lambda: ml.problems.lasso(12, 8),
}


@pytest.mark.parametrize("name", FORMAT_1)
def test_each_learned_algorithm_of_format_1_takes_the_steps_that_it_took(name):
    """The steps were recorded by the release that wrote the files. Noise is drawn in another order now."""
    solver = ml.load(DATA / f"{name}-format-1.safetensors", problem := FORMAT_1[name]())
    then, now = json.loads((DATA / "format-1-steps.json").read_text())[name], ml.sample(problem, solver, 20)
    assert solver.engine == "native" and now.solved.all()
    if problem.rows is None:
        assert now.steps.tolist() == pytest.approx(then, abs=1)
    assert ml.sample(problem, solver, 500).stopping_time.mean() < solver.certificate["stopping_time"].bound


def wider():
    return {
        "b": pyro.sample("b", dist.Normal(torch.zeros(60), 2.0).to_event(1)),
        "lam": pyro.sample("lam", dist.Uniform(1e-4, 1e-3)),
    }


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"loss": lambda x, theta: LOSS(x, theta) + 1e-5 * x.square().sum()}, "loss differs"),
        ({"start": torch.full((30,), 1e-3)}, "start differs"),
        ({"stop": ml.stop.gradient_below(1e-7)}, "was gradient norm < 1e-06 and is now gradient norm < 1e-07"),
        ({"t_max": 400}, "t_max was 500"),
        ({"dtype": torch.float32}, "precision"),
        ({"penalty": ml.penalties.l1(0.1)}, "penalty"),
        ({"theta": wider}, "distribution of θ"),
    ],
)
def test_another_problem_is_refused(saved, changes, message):
    with pytest.raises(ValueError, match=message):
        ml.load(saved, ridge(**changes))


def test_a_rare_kind_of_problem_that_is_added_is_refused(tmp_path):
    def distribution(share):
        def theta():
            c = pyro.sample("c", dist.Uniform(0.1, 1.0))
            return {"c": torch.where(c > 1 - share, 0.01, c)}

        return scalar(theta)

    fixed_solver(distribution(0.0), ml.algorithms.GradientDescent(1.0)).save(tmp_path / "solver")
    with pytest.raises(ValueError, match="distribution of θ"):
        ml.load(tmp_path / "solver", distribution(0.01))


@pytest.mark.parametrize(
    "generator", [lambda: np.random.default_rng().uniform, lambda: lambda *a: np.random.default_rng().uniform(*a)]
)
def test_a_program_with_an_unseeded_generator_opens_again(generator, tmp_path):
    def problem():
        uniform = generator()
        return scalar(lambda: {"c": uniform(0.1, 1)})

    fixed_solver(problem(), ml.algorithms.GradientDescent(1.0)).save(tmp_path / "solver")
    assert ml.load(tmp_path / "solver", problem()).solve({"c": 0.5}).steps == 10


@pytest.mark.parametrize("tolerance", [0.9e-3, 1.1e-3])
def test_another_tolerance_inside_a_function_is_refused(tolerance, tmp_path):
    ml.learn(scalar(), Rate(), n_prior=20, n=20).save(tmp_path / "solver")
    with pytest.raises(ValueError, match="tolerance differs"):
        ml.load(tmp_path / "solver", scalar(stop=lambda x, theta: x.abs() <= tolerance), Rate())


def test_a_users_algorithm_must_be_passed_and_be_the_same(tmp_path):
    class Changed(NoisyMomentum):
        def step(self, alpha, oracle, state, eta):
            return super().step(alpha, oracle, state, 2 * eta)

    solver = ml.learn(scalar(), NoisyMomentum(), n_prior=0, n=50)
    solver.save(tmp_path / "solver")
    assert same_runs(scalar(), ml.load(tmp_path / "solver", scalar(), NoisyMomentum()), solver)
    with pytest.raises(ValueError, match="your own class NoisyMomentum"):
        ml.load(tmp_path / "solver", scalar())
    with pytest.raises(ValueError, match="other steps"):
        ml.load(tmp_path / "solver", scalar(), Changed())


def slowing(after, factor=0.9):
    return Schedule(lambda x, t, oracle: x - torch.where(t > after, factor, 1.0) * oracle.gradient(x))


@pytest.mark.parametrize("after", [3, 40])
def test_a_change_at_a_later_step_is_refused(after, tmp_path):
    """The probes are solved within ten steps, so only the endless problem shows the second change."""
    fixed_solver(scalar(), slowing(after, 1.0)).save(tmp_path / "solver")
    rewritten = Schedule(lambda x, t, oracle: (2 * x - 2 * oracle.gradient(x)) / 2)
    assert ml.load(tmp_path / "solver", scalar(), rewritten).solve({"c": 0.5}).steps == 10
    with pytest.raises(ValueError, match="later in its runs"):
        ml.load(tmp_path / "solver", scalar(), slowing(after))


@pytest.mark.parametrize("name", FORMAT_1)
def test_other_rounding_is_no_change(name, tmp_path, monkeypatch):
    problem = FORMAT_1[name]()
    ml.load(DATA / f"{name}-format-1.safetensors", problem).save(tmp_path / "solver")
    monkeypatch.setattr("markov_l2o.storage.whole_runs._program", lambda kernel: ["another"])
    monkeypatch.setattr("markov_l2o.engine.kernel.torch_is_quicker", lambda step: True)
    assert ml.load(tmp_path / "solver", problem).engine == "torch"


def test_format_1_holds_a_users_algorithm_against_its_certificate():
    assert ml.load(DATA / "own-algorithm-format-1.safetensors", scalar(), slowing(3, 1.0)).solve({"c": 0.5}).solved
    with pytest.raises(ValueError, match=r"other steps.*steps on average"):
        ml.load(DATA / "own-algorithm-format-1.safetensors", scalar(), slowing(3, 0.7))


def test_format_1_keeps_the_residual_step_that_it_was_certified_at(tmp_path):
    problem, path = ml.problems.lasso(12, 8), DATA / "default-residual-format-1.safetensors"
    theta, default = problem.examples[0], problem.replace(stop=ml.stop.residual_below(1e-6))
    with pytest.warns(UserWarning, match="step 1/smoothness"):
        solver = ml.load(path, default)
        solver.save(tmp_path / "solver")
        solvers = [solver, ml.load(tmp_path / "solver", default)]
    with warnings.catch_warnings(action="error"):
        solvers += [
            ml.load(path, problem),
            ml.load(path, problem.replace(stop=ml.stop.residual_below(1e-6, "1/smoothness"))),
        ]
    expected = fixed_solver(problem, ml.algorithms.FISTA()).solve(theta).steps
    assert all(solver.solve(theta).steps == expected for solver in solvers)


@pytest.mark.parametrize(
    "options", [{"guide": FAMILY, "deploy": "posterior"}, {"guide": ml.guides.LowRankGaussian(1)}, {"guide": own_guide}]
)
def test_every_kind_of_posterior_is_saved(options, tmp_path):
    solver = ml.learn(scalar(), Rate(), n_prior=0, n=100, **options)
    solver.save(tmp_path / "solver")
    loaded = ml.load(tmp_path / "solver", scalar(), Rate())
    assert same_runs(scalar(), loaded, solver)
    ours, theirs = (
        ml.sample(scalar(), s.posterior, 200, keep=["alpha"]).alpha["rate"].mean() for s in (loaded, solver)
    )
    assert float(ours) == pytest.approx(float(theirs), rel=0.05)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[: len(data) // 2],
        lambda data: b"",
        lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
        lambda data: data.replace(b'\\"delta\\": 0.05', b'\\"delta\\": 0.01'),
    ],
)
def test_a_damaged_file_is_named(saved, damage, tmp_path):
    (tmp_path / "broken").write_bytes(damage(saved.read_bytes()))
    with pytest.raises(ValueError, match="damaged"):
        ml.load(tmp_path / "broken", ridge())


def test_a_failed_save_leaves_the_old_file(ridge_solver, tmp_path, monkeypatch):
    (tmp_path / "solver").write_text("old")
    monkeypatch.setattr("os.fsync", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        ridge_solver.save(tmp_path / "solver")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_no_instance_is_written_to_the_file(tmp_path):
    c = torch.rand(60, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) / 2 + 0.4
    ml.learn(scalar({"c": c}), Rate()).save(tmp_path / "solver")
    assert not any(value.tobytes() in (tmp_path / "solver").read_bytes() for value in c.numpy())


@pytest.mark.parametrize("name", [*LEARNED, "safeguard", "learned start"])
def test_a_solver_outlives_a_change_to_its_built_in_algorithm(name, tmp_path, monkeypatch):
    problem = ml.problems.lasso(12, 8) if "proximal" in name else ridge(t_max=60)
    if name in ("active-set", "interior-point"):
        problem = ml.problems.masses(3)
    if "levenberg" in name:
        problem = ml.problems.diffusion()
    if name == "averaged-polyak":
        problem = ml.problems.network_minibatch(4).replace(t_max=40)
    wrapped = {"safeguard": ml.algorithms.Safeguard, "learned start": ml.algorithms.LearnedStart}
    algorithm = wrapped[name](ml.algorithms.QuasiNewton()) if name in wrapped else LEARNED[name]()
    with warnings.catch_warnings(action="ignore"):
        solver = ml.learn(problem, algorithm, n_prior=100, n=20, effort=0.01)
    solver.save(tmp_path / "solver")
    assert type(ml.load(tmp_path / "solver", problem).algorithm) is type(algorithm)
    before = [ml.sample(problem, each, 10) for each in (solver, solver.posterior)]

    monkeypatch.setattr(type(algorithm), "step", lambda self, alpha, oracle, state, eta: state)
    ml.load(tmp_path / "solver", problem).save(tmp_path / "again")
    loaded = ml.load(tmp_path / "again", problem)
    assert loaded.algorithm.label() == algorithm.label() and loaded.engine == "native"
    for then, now in zip(before, [ml.sample(problem, each, 10) for each in (loaded, loaded.posterior)], strict=True):
        assert torch.equal(now.steps, then.steps) and torch.equal(now.oracle_calls, then.oracle_calls)
        torch.testing.assert_close(now.x, then.x)


@pytest.mark.parametrize("name", ["aten.from_file.default", "aten.add.out", "prims.add.default"])
def test_a_saved_program_holds_only_pure_operations(name):
    with pytest.raises(ValueError, match="may not use"):
        graphs.from_data({"values": [], "inputs": [], "outputs": [], "calls": [[name, [], {}, []]]})


def test_a_controller_opens_where_its_matrices_are_rounded_differently():
    plant = ml.problems.quadratic_programs.masses_plant()
    problem = ml.problems.predictive_control(plant._replace(A=plant.A * (1 + 1e-14)), name="masses")
    assert ml.load(DATA / "masses-format-3.safetensors", problem).solve({"state": torch.ones(12) / 2}).solved
