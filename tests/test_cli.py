import json
import shutil
import subprocess
import sys
from pathlib import Path

import arviz
import matplotlib
import numpy as np
import pytest

import markov_l2o as ml
from markov_l2o.cli import names


def test_help_loads_nothing_heavy():
    code = "import sys, markov_l2o.cli; print({'torch', 'numpy', 'matplotlib'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


def test_list_names_problems_and_algorithms(run):
    status, out, _ = run("list")
    assert status == 0 and {"sparse-coding", "network-minibatch", "fista", "quasi-newton"} <= set(out.split())


def test_the_main_job_on_a_photograph(run, tmp_path):
    shutil.copy(Path(matplotlib.get_data_path(), "sample_data/grace_hopper.jpg"), tmp_path / "photo.jpg")
    status, out, err = run("learn sparse-coding --data photo.jpg --out run --n 1000 --n-prior 100 --json")
    certificate = json.loads(out)
    assert status == 0 and "Certifying" in err and "photo.jpg" in certificate["problem"]
    assert sorted(path.name for path in (tmp_path / "run").iterdir()) == [
        "certificate.json",
        "solver.safetensors",
        "summary.png",
    ]
    assert json.loads((tmp_path / "run/certificate.json").read_text()) == certificate
    command = "certify sparse-coding --data photo.jpg --algorithm run --n 500 --baseline fista --quantile 0.9 --json"
    claims = json.loads(run(command)[1])["claims"]
    assert certificate["claims"]["stopping_time"]["bound"] < claims["speed_up"]["details"]["baseline_calls"] / 2
    assert claims["speed_up"]["bound"] > 2 and claims["quantile_0.9"]["bound"] < 30


def test_own_problem_algorithm_and_instances_from_learning_to_solving(run, tmp_path):
    c = np.linspace(0.2, 1, 90)
    np.savez(tmp_path / "old.npz", c=c)
    np.savez_compressed(tmp_path / "new.npz", c=c[:5] + 0.001, names=np.array(list("abcde")))
    learn = "learn toys.py:scalar --algorithm toys.py:Rate --data old.npz --out run"
    assert "as the 60 that" in " ".join(run(learn)[1].split())
    first = (tmp_path / "run/solver.safetensors").read_bytes()
    assert "kept as" in run(learn + " --seed 1")[2] and (tmp_path / "run/solver.1.safetensors").read_bytes() == first
    saved = "toys.py:scalar --algorithm run/solver.safetensors --class toys.py:Rate"
    assert run(f"solve {saved} --data new.npz --out x.npz")[0] == 0
    with np.load(tmp_path / "x.npz") as solutions:
        assert np.abs(solutions["x"]).max() <= 1e-3 and solutions["status"].tolist() == ["solved"] * 5
    assert run(f"sample {saved} --n 7 --out runs.nc")[0] == 0
    assert arviz.from_netcdf(tmp_path / "runs.nc").posterior["stopping_time"].shape == (1, 7)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("learn lasso --n many", "Invalid value for '--n'"),
        ("learn laso", "unknown problem"),
        ("learn lasso --delta 2", "between 0 and 1"),
        ("learn missing.py:problem", "no file"),
        ("learn toys.py:nothing", "defines nothing"),
        ("learn lasso --data missing.npz", "no file"),
        ("learn lasso --data text.jpg", "not an .npz"),
        ("learn lasso --data pickled.npz", "lacks the keys"),
        ("learn sparse-coding --data text.jpg", "cannot be read as an image"),
        ("learn lasso --out text.jpg", "must be a folder"),
        ("certify lasso --algorithm text.jpg", "damaged"),
        ("certify lasso --algorithm newton", "unknown algorithm"),
        ("certify lasso --algorithm fista --n 50 --claim quantile:0.99", "n = 299 would do"),
    ],
)
def test_errors_are_one_line_with_a_failing_status(run, tmp_path, command, message):
    (tmp_path / "text.jpg").write_text("not a picture")
    np.savez(tmp_path / "pickled.npz", b=np.array([{}], dtype=object))
    status, out, err = run(command)
    assert status in (1, 2) and not out and message in err and err.count("\n") == 1


@pytest.mark.parametrize(("name", "algorithm"), [("spots", "levenberg-marquardt"), ("masses", "admm")])
def test_a_quantile_is_added_to_the_default_claims_of_the_problem(name, algorithm):
    problem, chosen = names.problem(name), ml.algorithms.catalogue.CLASSICAL[algorithm]()
    usual, more = (ml.certify(problem, chosen, 60, claims=names.claims(None, shares)) for shares in (None, [0.5]))
    assert list(more) == [*usual, "quantile_0.5"] and "convergence_conditions" not in usual
