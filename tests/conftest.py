import hypothesis
import pytest
from toys import NoisyMomentum, ridge

import markov_l2o as ml

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session")
def ridge_solver():
    return ml.learn(ridge(), n_prior=200, seed=0)


@pytest.fixture(scope="session")
def momentum_solver():
    return ml.learn(ridge(), NoisyMomentum(), n_prior=0, n=1000, seed=0)
