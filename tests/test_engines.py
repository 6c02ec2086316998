"""The native engine and torch run the same program, and what neither can batch still runs."""

import math
import os
import signal
import subprocess
import sys
import threading
import time
import warnings
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from toys import Coin, NoisyMomentum, Rate, Simple, fixed_solver, ridge, row, scalar, scalar_steps, with_branch

import markov_l2o as ml
from markov_l2o import algorithms as a
from markov_l2o import problems
from markov_l2o.algorithms.catalogue import CLASSICAL, LEARNED
from markov_l2o.engine.native import compiler
from markov_l2o.utils.trees import leaves

SMALL = {
    "quadratics": problems.quadratics(9),
    "rotated-quadratics": problems.rotated_quadratics(9),
    "lasso": problems.lasso(12, 8),
    "network": problems.network(3),
    "network-minibatch": problems.network_minibatch(3),
    "deblurring": problems.deblurring(size=8),
    "sparse-coding": problems.sparse_coding(),
}
SMOOTH_ONLY = "lbfgs conjugate-gradients polyak-sgd adam quasi-newton averaged-polyak preconditioned-gradient-descent"
SMOOTH_ONLY += " neural-secant message-passing"
OWN_KIND = ["levenberg-marquardt", "learned-levenberg-marquardt", "admm", "active-set", "interior-point"]
PAIRS = [
    (problem, algorithm)
    for problem in SMALL
    for algorithm in CLASSICAL | LEARNED
    if SMALL[problem].penalty is None or algorithm not in SMOOTH_ONLY.split()
    if algorithm not in OWN_KIND
]


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize(("problem", "algorithm"), PAIRS)
def test_the_engines_agree_on_every_built_in_pair(problem, algorithm):
    """Two of the instances are infinite or overflow, so NaN takes part too."""
    problem, algorithm = SMALL[problem].replace(t_max=3), (CLASSICAL | LEARNED)[algorithm]()
    theta = {key: torch.stack([example[key] for example in problem.examples]) for key in problem.examples[0]}
    data = theta["b" if "b" in theta else "targets"]
    data[-1], data[-2] = data[-1] * math.inf, data[-2] * 1e200
    problem = problem.replace(theta={key: value.nan_to_num(1, math.inf, -math.inf) for key, value in theta.items()})
    ours, theirs = (ml.sample(problem, algorithm, keep=["iterates"], engine=engine) for engine in ("native", "torch"))
    assert ours.diverged[-2:].all()
    assert all(torch.equal(ours.stats[name], theirs.stats[name]) for name in ("status", "steps", "calls"))
    # Some of these untuned methods are unstable, and some work in single precision.
    for first, second in zip(*(leaves(runs.iterates) for runs in (ours, theirs)), strict=True):
        scale = second.nan_to_num(0, 0, 0).abs().flatten(1).amax(1).reshape(-1, *[1] * (second.dim() - 1)) + 1
        torch.testing.assert_close(first / scale, second / scale, rtol=0, atol=2e-3, equal_nan=True)


@pytest.mark.parametrize("algorithm", [NoisyMomentum(), a.Safeguard(a.HeavyBall(0.01)), a.QuasiNewton()])
def test_the_engines_agree_on_whole_runs_with_their_noise_and_events(algorithm):
    problem = ridge(t_max=40, stop=ml.stop.gradient_below(2.0))
    ours, theirs = (ml.sample(problem, algorithm, 200, seed=3, engine=engine) for engine in ("native", "torch"))
    assert ours.solved.any()
    torch.testing.assert_close((ours.stats, ours.kept), (theirs.stats, theirs.kept), rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize(
    ("problem", "algorithm"),
    [
        (problems.lasso(150, 300).replace(t_max=20), a.FISTA()),
        (problems.rotated_quadratics(40).replace(t_max=30), a.LBFGS()),
        (problems.network_minibatch(4).replace(t_max=70), a.Adam()),
    ],
)
def test_a_result_depends_on_neither_the_batch_nor_the_threads(problem, algorithm):
    solver, theta = fixed_solver(problem, algorithm), ml.sample(problem, algorithm, 103).theta
    together, results = solver.solve(theta), []
    for count in (1, 5):
        with threads(count):
            results.append((solver.solve(row(theta, slice(5, 40))).x, ml.sample(problem, algorithm, 103).x))
    torch.testing.assert_close(results[0], results[1], rtol=0, atol=0)
    for whole, part, alone in zip(
        *map(leaves, (together.x, results[0][0], solver.solve(row(theta, 7)).x)), strict=True
    ):
        assert torch.equal(whole[5:40], part) and torch.equal(whole[7], alone)


def test_torch_gives_equal_results_on_any_number_of_threads(monkeypatch):
    monkeypatch.setattr("markov_l2o.engine.kernel._NUMBERS_PER_OPERATION", 2000)
    results = []
    for count in (1, 3):
        with threads(count):
            results.append(ml.sample(ridge(t_max=20), NoisyMomentum(), 300, engine="torch").x)
    assert torch.equal(*results)


def test_a_solver_takes_the_very_steps_that_were_certified(ridge_solver):
    runs = ml.sample(ridge(), ridge_solver, 50)
    assert ridge_solver.engine == ridge_solver.certificate.about["engine"] == "native"
    assert "native" in str(ridge_solver.certificate) and torch.equal(ridge_solver.solve(runs.theta).x, runs.x)


def test_an_engine_can_be_forced(tmp_path):
    solver = fixed_solver(scalar(), a.GradientDescent(1.0), engine="torch")
    solver.save(tmp_path / "solver")
    assert (
        solver.engine == solver.certificate.about["engine"] == ml.load(tmp_path / "solver", scalar()).engine == "torch"
    )
    assert ml.load(tmp_path / "solver", scalar(), engine="native").engine == "native"
    assert solver.solve({"c": 0.5}).steps == solver.solve({"c": 0.5}, engine="native").steps == 10
    with pytest.raises(ValueError, match="engine must be"):
        solver.solve({"c": 0.5}, engine="c")


def test_a_large_convolution_stays_with_torch():
    weight = torch.ones(8, 1, 7, 7).double()

    def engine(side):
        problem = scalar(start=torch.ones(1, 1, side, side), stop=ml.stop.never(), t_max=1)
        problem = problem.replace(loss=lambda x, theta: torch.conv2d(x, weight).square().sum())
        return ml.certify(problem, a.GradientDescent(0.1), 2, claims=["rate"]).about["engine"]

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert (engine(10), engine(64)) == ("native", "torch")


class Memory(NamedTuple):
    x: torch.Tensor
    hidden: tuple


class Recurrent(ml.Algorithm):
    cell = torch.nn.LSTMCell(1, 4, dtype=torch.float64)

    def prior(self, problem):
        return ml.module_prior(self.cell)

    def init(self, alpha, oracle, x):
        return Memory(x, (x.new_zeros(len(x), 4),) * 2)

    def step(self, alpha, oracle, state, eta):
        gradient = oracle.gradient(state.x)
        hidden = torch.func.functional_call(self.cell, alpha, (gradient[:, None], state.hidden))
        return Memory(state.x - 0.01 * hidden[0].mean(1).exp() * gradient, hidden)


def test_a_recurrent_cell_is_compiled_and_batched():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        ours, theirs = (ml.sample(ridge(t_max=9), Recurrent(), 6, engine=engine) for engine in ("native", "torch"))
    torch.testing.assert_close(ours.x, theirs.x)


def with_fourier(x, theta):
    return theta["c"] * torch.fft.fft(x).abs().square().sum() / 2


def with_except(x, theta):
    try:
        factor = torch.linalg.cholesky(0.9 - theta["c"].reshape(1, 1)).sum() * 0 + theta["c"]
    except torch.linalg.LinAlgError:
        factor = theta["c"]
    return factor * x.square().sum() / 2


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (with_branch, r"batched or compiled: .*line \d+: if x\[0\] > -5.*one instance at a time.*times as long"),
        (with_fourier, r"cannot be compiled: .*line \d+: return .*torch.fft.fft.*times as long"),
        (with_except, r"line \d+: factor = torch.linalg.cholesky.*caught by `except`"),
    ],
)
def test_a_slow_path_is_right_and_is_told_once_with_its_line(loss, message):
    problem = scalar({"c": torch.linspace(0.1, 0.99, 30).double()}).replace(loss=loss)
    with pytest.warns(ml.SlowPathWarning, match=message) as told:
        runs, solver = ml.sample(problem, a.GradientDescent(1.0)), fixed_solver(problem, a.GradientDescent(1.0))
    assert [warning.filename for warning in told if warning.category is ml.SlowPathWarning] == [__file__]
    assert solver.engine == "torch" and torch.equal(runs.stopping_time, scalar_steps(runs.theta["c"]))
    with pytest.raises(ValueError, match=r"native engine cannot run.*line \d+"):
        ml.sample(problem, a.GradientDescent(1.0), engine="native")


@pytest.mark.parametrize("engine", ["native", "torch"])
def test_an_index_out_of_range_fails_that_run_alone(engine):
    table = torch.tensor([0.5, 0.25]).double()
    problem = scalar().replace(
        theta={"i": [0, 1, 10**12, -3, -1]}, loss=lambda x, theta: table[theta["i"]] * x.square().sum() / 2
    )
    runs = ml.sample(problem, a.GradientDescent(1.0), engine=engine)
    assert runs.diverged.tolist() == [False, False, True, True, False] and "IndexError" in runs.error
    assert runs.steps[runs.solved].tolist() == [10, 25, 25]


def test_noise_that_is_drawn_one_value_at_a_time_is_told():
    class Nested(Coin):
        def noise(self, problem, x):
            return pyro.sample("heads", dist.Bernoulli(pyro.sample("chance", dist.Uniform(0.0, 0.2))))

    with pytest.warns(ml.SlowPathWarning, match=r"noise \(test_engines.py, line \d+\) cannot be batched"):
        assert ml.sample(scalar(), Nested(), 200).stopping_time.mean() == pytest.approx(10, abs=2.5)


def test_a_large_state_runs_on_a_small_stack():
    problem, results = scalar(start=torch.ones(300_000), stop=ml.stop.gradient_below(1e-3)), []
    solver, before = fixed_solver(problem, a.LBFGS()), threading.stack_size(2**19)
    try:
        (thread := threading.Thread(target=lambda: results.append(solver.solve({"c": 0.5})))).start()
        thread.join()
    finally:
        threading.stack_size(before)
    assert solver.engine == "native" and results[0].solved


@pytest.fixture
def terminal():
    """A shell's background job ignores Ctrl-C, and so does Python in it."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("instances", [(), (64,)])
def test_ctrl_c_stops_endless_runs(instances, terminal):
    solver = fixed_solver(scalar(start=torch.ones(50_000), stop=ml.stop.loss_below(1e-3)), a.GradientDescent(1.0))
    before = threading.active_count()
    (timer := threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT])).start()
    with pytest.raises(KeyboardInterrupt):
        solver.solve({"c": np.full(instances, 1e-12)}, max_steps=10**7)
        time.sleep(1)
    timer.join()
    assert threading.active_count() == before and solver.solve({"c": 1.0}).steps == 1


def test_one_build_serves_every_alpha():
    ml.sample(scalar(), ml.Fixed(Rate(), {"rate": torch.tensor(0.7)}), 2)
    builds = compiler._library.cache_info().misses
    runs = ml.sample(scalar(), ml.Fixed(Rate(), {"rate": torch.tensor(0.75)}), 20)
    assert compiler._library.cache_info().misses == builds
    assert torch.equal(runs.stopping_time, scalar_steps(runs.theta["c"], 0.75))


def test_the_cache_survives_damage_and_concurrent_builds(tmp_path):
    script = (
        "from markov_l2o.engine.native.compiler import library as l; print(l('EXPORT int f(void) {return 7;}').f())"
    )

    def answers(count):
        environment = os.environ | {"MARKOV_L2O_CACHE": str(tmp_path), "PATH": ""}
        started = [
            subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, env=environment)
            for _ in range(count)
        ]
        return [process.communicate()[0].strip() for process in started]

    assert answers(2) == [b"7", b"7"]
    for path in (built := list(tmp_path.rglob("*.so"))):
        path.write_bytes(path.read_bytes()[:300])
    assert built and answers(1) == [b"7"]


def test_a_folder_that_others_can_write_to_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setenv("MARKOV_L2O_CACHE", str(tmp_path))
    compiler.cache_folder().chmod(0o777)
    assert compiler.library("EXPORT int f(void) { return 8; }").f() == 8 and not list(tmp_path.rglob("*.so"))


def test_a_long_program_is_compiled():
    def loss(rates, theta):
        u, total = torch.ones(2, dtype=torch.float64), 0
        for _ in range(100):
            u = u + 0.01 * torch.stack([rates[0] * u[0] - u[0] * u[1], u[0] * u[1] - rates[1] * u[1]])
            total = total + (u - theta["c"]).square().sum()
        return total

    problem = scalar(start=torch.ones(2), stop=ml.stop.gradient_below(1e-3), t_max=3).replace(loss=loss)
    ours, theirs = (ml.sample(problem, a.GradientDescent(1e-3), 3, engine=engine) for engine in ("native", "torch"))
    torch.testing.assert_close(ours.x, theirs.x)


def test_a_warm_start_and_a_deadline():
    solver = fixed_solver(scalar(), a.GradientDescent(1.0))
    usual, in_time = solver.solve({"c": 0.5}), solver.solve({"c": 0.5}, max_steps=10)
    assert usual.certified and in_time.certified and in_time.solved and "certificate" not in repr(in_time)
    for c in (0.5, [0.5, 0.5]):
        late, warm = solver.solve({"c": c}, max_steps=4), solver.solve({"c": c}, start=np.array([0.004]))
        assert late.timed_out.all() and (late.x == 1 / 16).all() and "max_steps cut it off" in repr(late)
        assert (warm.steps == 2).all() and not warm.certified and "start" in warm.caveat
    assert solver.solve({"c": 0.5}, start=[[0.0], [0.004]]).steps.tolist() == [0, 2]
    longer = solver.solve({"c": 0.1}, max_steps=100)
    assert longer.steps == 66 and not longer.certified and solver.solve({"c": 0.5}).steps == 10
    for bad, message in [
        ({"start": np.ones((3, 2))}, "shape"),
        ({"start": [math.nan]}, "NaN"),
        ({"max_steps": 0}, "max_steps"),
    ]:
        with pytest.raises(ValueError, match=message):
            solver.solve({"c": 0.5}, **bad)


def test_a_warm_start_that_is_a_dict():
    problem = problems.network(3).replace(t_max=5)
    solver = fixed_solver(problem, a.GradientDescent(1e-5))
    first = solver.solve(theta := problem.examples[0], max_steps=2)
    torch.testing.assert_close(solver.solve(theta, start=first.x, max_steps=3).x, solver.solve(theta).x, rtol=0, atol=0)


def test_threads_can_share_a_solver(ridge_solver):
    theta, results = ml.sample(ridge(), ridge_solver, 400).theta, {}

    def work(first):
        results.update({i: ridge_solver.solve(row(theta, i)).x for i in range(first, 400, 4)})

    for thread in (started := [threading.Thread(target=work, args=[first]) for first in range(4)]):
        thread.start()
    for thread in started:
        thread.join()
    assert torch.equal(torch.stack([results[i] for i in range(400)]), ridge_solver.solve(theta).x)


def test_a_weight_for_each_step_is_compiled():
    class Counted(NamedTuple):
        x: torch.Tensor
        t: torch.Tensor

    class PerStep(Simple):
        def prior(self, problem):
            return {"rates": pyro.sample("rates", dist.Uniform(torch.zeros(3), 1.0).to_event(1))}

        def init(self, alpha, oracle, x):
            return Counted(x, torch.tensor(0))

        def step(self, alpha, oracle, state, eta):
            return Counted(state.x * alpha["rates"][state.t], state.t + 1)

    runs = ml.sample(scalar(t_max=3, stop=ml.stop.never()), PerStep(), 9, keep=["x", "alpha"], engine="native")
    torch.testing.assert_close(runs.x[:, 0], runs.alpha["rates"].prod(1))
