"""The exported C, built by the system's compiler and run under its sanitizers."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from toys import Coin, fixed_solver, ridge, scalar, with_branch
from typer.testing import CliRunner

import markov_l2o as ml
from markov_l2o import algorithms as a
from markov_l2o import cli, problems
from markov_l2o.utils.trees import leaves

pytestmark = pytest.mark.skipif(shutil.which("gcc") is None, reason="needs gcc")

MAIN = """
#include <stdio.h>
#include <stdlib.h>
#include "NAME.h"

int main(int count, char **words) {
    static double theta[CAPITALS_THETA_SIZE], x[CAPITALS_X_SIZE];
    int steps;
    while (fread(theta, sizeof theta, 1, stdin) == 1) {
        const double status = NAME_solve(theta, x, count > 1 ? atoi(words[1]) : 0, &steps), head[] = {status, steps};
        fwrite(head, sizeof head, 1, stdout);
        fwrite(x, sizeof x, 1, stdout);
    }
    return 0;
}
"""
STRICT = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"]
SANITIZED = ["-O1", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]


def built(folder, name, flags=SANITIZED):
    """A function from a batch of θ to the statuses, the steps and x."""
    (folder / "main.c").write_text(MAIN.replace("NAME", name).replace("CAPITALS", name.upper()))
    subprocess.run(["gcc", *STRICT, *flags, "main.c", f"{name}.c", "-lm", "-o", "main"], cwd=folder, check=True)

    def solve(theta, *words):
        rows = torch.cat(
            [torch.as_tensor(value, dtype=torch.float64).reshape(len(value), -1) for value in theta.values()], 1
        )
        output = subprocess.run(
            [folder / "main", *words], input=rows.numpy().tobytes(), stdout=subprocess.PIPE, check=True
        )
        table = torch.tensor(np.frombuffer(output.stdout)).reshape(len(rows), -1)
        return table[:, 0].long().tolist(), table[:, 1].long().tolist(), table[:, 2:]

    return solve


def awkward_loss(x, theta):
    sorted_, factor = (x - theta["b"][:30]).sort().values, torch.eye(3) + x[:9].view(3, 3) @ x[:9].view(3, 3).T
    small = torch.linalg.cholesky(factor).sum() + factor.logdet() + torch.linalg.eigvalsh(factor)[-1]
    return sorted_.cumsum(0).square().mean() + x.logsumexp(0) + x.tanh().square().sum() + small + x[sorted_.argmax()]


@pytest.mark.parametrize(
    ("problem", "algorithm", "flags"),
    [
        (problems.lasso().replace(t_max=4), a.ProximalSplitting(), SANITIZED),
        (problems.lasso(150, 300).replace(t_max=8), a.FISTA(), SANITIZED),
        (problems.lasso(12, 8), a.ProximalNewton(), ["-O3"]),
        (problems.network(9).replace(t_max=6), a.QuasiNewton(), SANITIZED),
        (ridge(loss=awkward_loss, start=torch.linspace(0, 1, 30), t_max=5), a.GradientDescent(0.01), SANITIZED),
        (ridge(dtype=torch.float32, t_max=9), a.GradientDescent(0.01), ["-O2"]),
        (scalar(start=torch.ones(200_000), stop=ml.stop.gradient_below(1e-3)), a.LBFGS(), SANITIZED),
    ],
    ids=["lasso", "large lasso", "newton", "network", "many operations", "float32", "larger than the stack"],
)
def test_the_c_takes_the_solvers_steps(problem, algorithm, flags, tmp_path):
    solver = fixed_solver(problem, algorithm)
    theta = ml.sample(problem, solver, 6).theta
    expected = solver.solve(theta)
    solver.export(tmp_path, name="mine")
    statuses, steps, x = built(tmp_path, "mine", flags)(theta)
    assert statuses == expected.timed_out.long().tolist() and steps == pytest.approx(expected.steps.tolist(), rel=0.2)
    torch.testing.assert_close(
        x, torch.cat([part.flatten(1) for part in leaves(expected.x)], 1).double(), rtol=1e-3, atol=1e-3
    )
    assert json.loads((tmp_path / "certificate.json").read_text()) == solver.certificate.to_dict()


@pytest.mark.parametrize(
    "target", [["x86_64-linux-gnu", "-mcpu=x86_64_v3"], ["aarch64-linux-gnu"]], ids=["AVX2", "Arm"]
)
def test_clang_builds_it_without_a_warning(target, tmp_path):
    fixed_solver(problems.lasso(13, 11), a.FISTA()).export(tmp_path, name="mine")
    command = [sys.executable, "-m", "ziglang", "cc", *STRICT, "-O2", "-target", *target, "-c", "mine.c"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


def test_statuses_and_text_that_would_break_a_comment(tmp_path):
    key, table = "i */ #error \\\n/* ??/ \u202e", torch.tensor([0.5, 0.01]).double()
    theta = {key: [0, 1] * 10, "mu": np.linspace(0, 1e-9, 20)}
    options = {"start": torch.ones(1), "stop": scalar().stop, "t_max": 50, "penalty": ml.penalties.l1("mu")}
    problem = ml.Problem(theta, lambda x, theta: table[theta[key]] * x.square().sum() / 2, name=key, **options)
    header, *_ = fixed_solver(problem, a.GradientDescent(1.0)).export(tmp_path)
    solve = built(tmp_path, header.stem)
    statuses, steps, _ = solve({key: [0, 1, 10**9, 0, 0.5, 0], "mu": [0, 0, 0, -1, 0, np.nan]})
    assert statuses == [0, 1, 2, 2, 3, 3] and steps[:2] == [10, 50]
    assert solve({key: [0], "mu": [0]}, "4")[:2] == ([1], [4])
    assert all(
        words in header.read_text("utf-8") for words in ("theta[1]", "'mu'", "bytes for each call", "confidence")
    )


def test_the_command_exports_a_saved_solver(tmp_path):
    fixed_solver(problems.lasso(), a.FISTA()).save(tmp_path / "solver.safetensors")
    words = ["export", "lasso", "--algorithm", str(tmp_path), "--out", str(tmp_path / "c")]
    assert CliRunner().invoke(cli.app, words).exit_code == 0
    assert built(tmp_path / "c", "lasso", ["-O2"])({"b": torch.ones(1, 35), "mu": [7.0]})[0] == [0]


@pytest.mark.filterwarnings("ignore::markov_l2o.SlowPathWarning")
@pytest.mark.parametrize(
    ("problem", "algorithm", "name", "message"),
    [
        (scalar(), Coin(), None, "draws noise"),
        (scalar().replace(loss=with_branch), a.GradientDescent(1.0), None, r"line \d+: if x"),
        (scalar(), a.GradientDescent(1.0), "../a b", "name must suit C"),
    ],
)
def test_what_cannot_be_exported_is_refused(problem, algorithm, name, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        fixed_solver(problem, algorithm).export(tmp_path, name)
    assert not list(tmp_path.iterdir())
