"""No work is lost, and nothing hangs."""

import errno
import io
import os
import pickle
import subprocess
import sys
from concurrent.futures import Executor, Future
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import pytest
import torch
from toys import Coin, fixed_solver, ridge, scalar
from typer.testing import CliRunner

import markov_l2o as ml
from markov_l2o import cli
from markov_l2o.algorithms import LBFGS, GradientDescent
from markov_l2o.engine import memory, reachable
from markov_l2o.utils.isolation import Stream, seeded
from markov_l2o.utils.precision import Promote


@pytest.mark.filterwarnings("ignore:The checkpoint")
@pytest.mark.parametrize("full_from", [".checkpoint", ".safetensors", ".png"])
def test_a_full_disk_loses_nothing(full_from, tmp_path, monkeypatch):
    toys = Path(__file__).with_name("toys.py")
    words = ["learn", f"{toys}:scalar", "--algorithm", f"{toys}:Rate", "--n", "30", "--out", str(tmp_path)]
    (tmp_path / "solver.safetensors").write_text("earlier")
    replace, full = Path.replace, []

    def failing(path, target):
        if full or Path(target).suffix == full_from:
            full.append(True)
            raise OSError(errno.ENOSPC, "No space left on device")
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", failing)
    result = CliRunner().invoke(cli.app, words)
    assert isinstance(result.exception, OSError) and "With 95% confidence" in result.stdout
    assert (tmp_path / "solver.safetensors").read_text() == "earlier"
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".checkpoint"] * (full_from != ".checkpoint") + [
        ".safetensors"
    ]


def test_a_certificate_prints_on_a_windows_pipe(ridge_solver):
    with redirect_stdout(pipe := io.TextIOWrapper(io.BytesIO(), "cp1252")):
        print(ridge_solver.certificate, ridge_solver, flush=True)
    assert b"min(tau, 500)" in pipe.buffer.getvalue()
    words = [sys.executable, "-m", "markov_l2o", "certify", "lasso", "--algorithm", "fista", "--n", "20"]
    assert (
        b"delta"
        in subprocess.run(
            words, env=os.environ | {"PYTHONIOENCODING": "cp1252"}, capture_output=True, check=True
        ).stdout
    )


FORKING = """
import multiprocessing, torch, markov_l2o as ml
from concurrent.futures import ProcessPoolExecutor
torch.set_num_threads(2)
torch.ones(2000, 2000).exp().sum()  # This starts OpenMP's threads.
problem, fista = ml.problems.lasso(150, 300).replace(t_max=9), ml.algorithms.FISTA()
with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
    for engine in ("native", "torch"):
        there, here = (ml.sample(problem, fista, 40, executor=executor, engine=engine) for executor in (pool, None))
        assert torch.equal(there.x, here.x)
    solver = ml.learn(problem, fista, n_prior=0, n=10)
    assert torch.equal(pool.submit(solver.solve, here.theta).result().x, solver.solve(here.theta).x)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="fork is Linux's default")
def test_a_forked_pool_works():
    assert subprocess.run([sys.executable, "-W", "ignore", "-c", FORKING], timeout=120).returncode == 0


def test_a_solver_can_be_pickled(ridge_solver, momentum_solver):
    for solver in (ridge_solver, momentum_solver):
        before, copy = solver.solve(theta := ridge().examples[0]), pickle.loads(pickle.dumps(solver))
        assert torch.equal(copy.solve(theta).x, before.x) and copy.certificate.to_dict() == solver.certificate.to_dict()


def test_a_task_carries_only_its_own_block():
    class Weighing(Executor):
        def submit(self, function, *arguments):
            sizes.append(sum(map(len, arguments)))
            (future := Future()).set_result(function(*arguments))
            return future

    sizes, data = [], {"b": np.random.default_rng(0).normal(size=(30_000, 60)), "lam": np.full(30_000, 1e-3)}
    problem = ridge(theta=data, stop=ml.stop.gradient_below(1.0))
    ml.certify(problem, fixed_solver(problem, LBFGS()), claims="solved", executor=Weighing())
    assert len(sizes) > 2 and sum(sizes) < 1.1 * data["b"].nbytes


@pytest.mark.parametrize("verb", [ml.learn, ml.certify])
def test_an_unreachable_tolerance_with_a_huge_step_limit_is_refused(verb, monkeypatch):
    monkeypatch.setattr(reachable, "_TRIAL_SECONDS", 0.2)
    with pytest.raises(ValueError, match=r"no run met.*least gradient norm was.*Loosen"):
        verb(ridge(stop=ml.stop.gradient_below(1e-30), t_max=5_000_000), LBFGS())


def test_a_noisy_plateau_with_a_huge_step_limit_is_refused(monkeypatch):
    monkeypatch.setattr(reachable, "_TRIAL_SECONDS", 0.2)
    with pytest.raises(ValueError, match="no run met"):
        ml.certify(
            ml.problems.network_minibatch(5).replace(stop=ml.stop.loss_below(-1), t_max=10**7), ml.algorithms.Adam()
        )


def test_slow_progress_with_a_huge_step_limit_is_let_through(monkeypatch):
    monkeypatch.setattr(reachable, "_TRIAL_SECONDS", 0.0)
    monkeypatch.setattr(reachable, "_PATIENCE_SECONDS", 0.0)
    assert ml.sample(scalar(t_max=10**6), GradientDescent(1e-3), 4, keep=()).solved.all()
    assert ml.sample(scalar(t_max=10**6), Coin(), 4, keep=()).solved.all()


@pytest.mark.parametrize(
    ("membership", "file"), [("0::/job/step", "job/memory.max"), ("4:memory:/", "memory/memory.limit_in_bytes")]
)
def test_memory_is_checked_against_the_containers_limit(membership, file, tmp_path, monkeypatch):
    (tmp_path / file).parent.mkdir()
    (tmp_path / file).write_text("500000000\n")
    (tmp_path / "cgroup").write_text(membership)
    monkeypatch.setattr(memory, "_MEMBERSHIPS", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "_CONTROL_GROUPS", tmp_path)
    for job in (
        lambda: ml.sample(ridge(), LBFGS(), 5000, keep="iterates"),
        lambda: ml.learn(scalar(start=torch.ones(400_000), stop=ml.stop.loss_below(1.0))),
    ):
        with pytest.raises(ValueError, match=r"may use 0.5 GB"):
            job()


def test_a_tensor_that_a_loss_sends_to_the_host_stays_there():
    with Promote(torch.float64, torch.device("meta")):
        assert (host := HOST.cpu()).detach().numpy().tolist() == [1, 1] and (host + 1).is_meta


HOST = torch.ones(2)


def test_the_seed_reaches_a_gpus_generator(monkeypatch):
    gpu = torch.Generator()
    monkeypatch.setattr("markov_l2o.utils.isolation._gpu_generators", lambda: [gpu])
    for scope in (Stream, seeded):
        before, draws = gpu.get_state(), []
        for seed in (1, 1, 2):
            with scope(seed):
                draws.append(float(torch.rand((), generator=gpu)))
        assert draws[0] == draws[1] != draws[2] and torch.equal(gpu.get_state(), before)
