import gc
import sys
from pathlib import Path

import hypothesis
import pytest
from toys import NoisyMomentum, ridge

import markov_l2o as ml
from markov_l2o import cli

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
hypothesis.settings.load_profile("seeded")
gc.set_threshold(20_000)  # At Python's 700, collecting garbage takes 4% of the tests' time.


@pytest.fixture(scope="session")
def ridge_solver():
    return ml.learn(ridge(), n_prior=200, seed=0)


@pytest.fixture(scope="session")
def momentum_solver():
    return ml.learn(ridge(), NoisyMomentum(), n_prior=0, n=1000, seed=0)


TOYS = Path(__file__).with_name("toys.py")


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Runs a command in an empty folder, and gives its status, its output and its errors."""

    def run(command):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(
            sys, "argv", ["markov-l2o", *(word.replace("toys.py", str(TOYS)) for word in command.split())]
        )
        with pytest.raises(SystemExit) as exit:
            cli.main()
        return exit.value.code, *capsys.readouterr()

    return run
