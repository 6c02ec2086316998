"""Executors, clusters and devices."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from distributed import Client, LocalCluster
from toys import Coin, NoisyMomentum, Rate, ridge, scalar
from typer.testing import CliRunner

import markov_l2o as ml
from markov_l2o import cli
from markov_l2o.engine import lockstep
from markov_l2o.engine.kernel import Kernel
from markov_l2o.utils import trees


@pytest.fixture(scope="module")
def client():
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(**options) as cluster, Client(cluster) as client:
        client.run(exec, f"import sys; sys.path.append({os.path.dirname(__file__)!r})")
        yield client


def test_threads_give_the_single_process_result():
    def results(executor):
        solver = ml.learn(scalar(), Rate(), n_prior=40, n=100, executor=executor)
        return solver.certificate.to_dict(), ml.certify(scalar(), Coin(), 30_000, executor=executor).to_dict()

    with ThreadPoolExecutor(3) as executor:
        assert results(executor) == results(None)


def test_a_cluster_gives_the_single_process_result(client):
    def results(executor):
        solver = ml.learn(
            ridge(t_max=40, stop=ml.stop.gradient_below(1.0)), NoisyMomentum(), n_prior=20, n=50, executor=executor
        )
        runs = ml.sample(ml.problems.lasso().replace(t_max=5), ml.algorithms.FISTA(), 9000, executor=executor)
        return solver.certificate.to_dict(), runs.x.numpy().tobytes()

    assert results(client.get_executor()) == results(None)


def test_the_command_line_reaches_a_scheduler(client):
    words = ["certify", "lasso", "--algorithm", "fista", "--n", "20", "--json"]
    with client.as_current():
        outputs = [
            CliRunner().invoke(cli.app, words + extra).stdout
            for extra in ([], ["--scheduler", client.scheduler.address])
        ]
    assert outputs[0] == outputs[1] and '"claims"' in outputs[0]


def test_killing_a_worker_mid_run_changes_nothing(client, tmp_path):
    home, marker = os.getpid(), tmp_path / "killed"

    @ml.event()
    def survives(run):
        if os.getpid() != home and not marker.exists():
            marker.touch()
            os._exit(1)
        return run.steps < 20

    problem = scalar(start=torch.ones(500), stop=ml.stop.loss_below(1e-3))
    certificates = [
        ml.certify(
            problem, ml.algorithms.GradientDescent(1.0), 6000, claims=["stopping_time", survives], executor=executor
        )
        for executor in (client.get_executor(), None)
    ]
    assert marker.exists() and certificates[0].to_dict() == certificates[1].to_dict()


def test_stepping_on_without_looking_as_on_a_gpu_changes_nothing(monkeypatch):
    def runs():
        return ml.sample(scalar(), ml.algorithms.GradientDescent(1.0), 100, engine="torch")

    expected = runs()
    monkeypatch.setattr(lockstep, "CPU", None)
    torch.testing.assert_close((runs().stats, runs().loss), (expected.stats, expected.loss))


@pytest.mark.parametrize("algorithm", [ml.algorithms.QuasiNewton(), ml.algorithms.ProximalSplitting(), NoisyMomentum()])
def test_a_step_stays_on_its_device_and_reads_no_value(algorithm):
    """Tensors on the meta device have no values, so a synchronisation or a stray CPU tensor would raise."""
    kernel = Kernel(ridge(), algorithm, device="meta")
    leaves = trees.leaves((kernel.layout.carry, kernel.layout.eta))
    outputs = kernel.runner.step(*(leaf.expand(3, *leaf.shape).to("meta") for leaf in leaves))
    assert kernel.runner.width and all(output.is_meta for output in outputs)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("problem", [ridge(), ml.problems.lasso(), ml.problems.network()])
def test_cuda_agrees_with_the_cpu(problem):
    solver = ml.learn(problem, n_prior=100, n=200, device="cuda")
    there, here = (ml.sample(problem, solver, 200, device=device) for device in ("cuda", "cpu"))
    assert there.stopping_time.median() == pytest.approx(here.stopping_time.median(), abs=1)
    assert solver.solve(here.theta, device="cuda").solved.double().mean() > 0.9
