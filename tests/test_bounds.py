import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from markov_l2o import bounds

S1 = np.repeat([0.1, 0.3], 500)
S2 = np.repeat([0.1, 0.3, 1.0], [490, 500, 10])


def default(values, gamma, complexity=0.0, delta=0.05, n=None):
    return bounds.default(bounds.log_loss(values, gamma).mean(), gamma, n or len(values), complexity, delta)


def hedged(values, complexity=0.0, delta=0.05, favourite=None):
    gammas, weights = bounds.hedge(favourite)
    return bounds.hedged(
        [bounds.log_loss(values, g).mean() for g in gammas], gammas, weights, len(values), complexity, delta
    )


@pytest.mark.parametrize(
    ("bound", "reference"),
    [
        (lambda: bounds.hoeffding(100, 500, 1000, 2, 0.2, 0.05), 149.97866136777),
        (lambda: bounds.catoni(0, 1000, 0, 1000, 0.05), 0.00473208710477423),
        (lambda: bounds.catoni(0.02, 500, 1.5, 300, 0.05), 0.0460399225230379),
        (lambda: bounds.clopper_pearson(0, 250, 0.05), 0.0119114197149806),
        (lambda: bounds.clopper_pearson(5, 1000, 0.05), 0.0104840769114157),
        (lambda: default(np.full(250, 0.2), 1 - 1e-15), 0.209529135771985),
        (lambda: default(S1, 0.9, 2), 0.210017318794709),
        (lambda: hedged(S1), 0.209001043852261),
        (lambda: hedged(S2, 5, favourite=0.9), 0.231021167849806),
        (lambda: bounds.betting([0.1, 0.3] * 125, 0.05, c=0.5), 0.221804826378032),
    ],
)
def test_reference_values_are_met_from_above(bound, reference):
    assert reference <= bound() <= reference * (1 + 1e-11)


BOUNDS = {
    "default": lambda x, delta: default(x, 0.9, delta=delta),
    "hedged": lambda x, delta: hedged(x, delta=delta),
    "hoeffding": lambda x, delta: bounds.hoeffding(np.mean(x), 1, len(x), 0, math.sqrt(6 * len(x)), delta),
    "catoni": lambda x, delta: bounds.catoni(np.mean(x), len(x), 0, len(x), delta),
    "clopper_pearson": lambda x, delta: bounds.clopper_pearson(int(np.ceil(x).sum()), len(x), delta),
    "betting": bounds.betting,
}
samples = st.lists(st.floats(0, 1), min_size=1, max_size=60).map(np.array)
deltas = st.floats(1e-6, 0.5)


@pytest.mark.parametrize("name", BOUNDS)
@given(x=st.floats(0, 1), n=st.integers(1, 2000), delta=deltas)
def test_no_bound_is_below_the_floor(name, x, n, delta):
    assert x + (1 - x) * (1 - delta ** (1 / n)) - 1e-12 <= BOUNDS[name](np.full(n, x), delta) <= 1


@pytest.mark.parametrize("name", [name for name in BOUNDS if name != "betting"])
@given(x=samples, delta=deltas, share=st.floats(0, 1))
def test_bounds_grow_with_the_values_and_the_confidence(name, x, delta, share):
    bound = BOUNDS[name](x, delta)
    assert x.mean() - 1e-12 <= bound <= BOUNDS[name](x, delta / 2) + 1e-12
    assert bound <= BOUNDS[name](np.minimum(x + share * (1 - x), 1), delta) + 1e-12


@given(x=samples, complexity=st.floats(0, 50))
def test_the_hedge_costs_at_most_the_log_of_a_weight(x, complexity):
    assert hedged(x, complexity, favourite=0.7) <= default(x, 0.7, complexity + math.log(2)) + 1e-12
    assert hedged(x, complexity) >= min(default(x, g, complexity) for g in bounds.GAMMAS) - 1e-12


@given(n=st.integers(1, 500), share=st.floats(0, 1), a=st.floats(0.01, 8), complexity=st.floats(0, 9))
def test_on_events_the_default_bound_is_catonis(n, share, a, complexity):
    x = (np.arange(n) < share * n).astype(float)
    assert default(x, -math.expm1(-a), complexity) == pytest.approx(bounds.catoni(x.mean(), n, complexity, a * n, 0.05))


@given(n=st.integers(1, 10**6), share=st.floats(0, 0.999), delta=deltas)
def test_clopper_pearson_matches_scipy(n, share, delta):
    k = int(share * n)
    assert bounds.clopper_pearson(k, n, delta) == pytest.approx(stats.beta.isf(delta, k + 1, n - k), rel=1e-8)


@given(x=samples, ratio=st.floats(0.1, 10), unit=st.floats(0.01, 100))
def test_the_cost_ratio_is_above_the_observed_one_and_has_no_units(x, ratio, unit):
    costs, baseline = np.tile(x, 20), np.tile(x * ratio + 0.01, 20)
    bound = bounds.cost_ratio(costs, baseline, 1, 0.05)
    assert bound >= costs.mean() / baseline.mean()
    assert bounds.cost_ratio(unit * costs, unit * baseline, unit, 0.05) == pytest.approx(bound)


def worst_miss_rate(bound, n=250):
    """Exact, for all distributions on {0.2, 1}: the miss rate peaks where the mean just passes a bound's value."""
    values = np.array([bound(np.repeat([0.2, 1.0], [n - k, k])) for k in range(n + 1)])
    shares = np.clip((values - 0.2) / 0.8, 0, 1)
    return max(stats.binom.cdf(k, n, p) for k, p in enumerate(shares[:-1]))


@pytest.mark.parametrize("name", [name for name in BOUNDS if name not in ("betting", "clopper_pearson")])
def test_exact_coverage(name):
    assert worst_miss_rate(lambda x: BOUNDS[name](x, 0.05)) <= 0.05


def test_exact_coverage_of_clopper_pearson():
    assert (
        0.0499 < worst_miss_rate(lambda x: 0.2 + 0.8 * bounds.clopper_pearson(int((x == 1).sum()), 250, 0.05)) <= 0.05
    )


def test_exact_coverage_is_sharp_enough_to_catch_one_problem_too_many():
    gamma = -math.expm1(-8)
    assert worst_miss_rate(lambda x: default(x, gamma)) == pytest.approx(0.0499, abs=1e-4)
    assert worst_miss_rate(lambda x: default(x, gamma, n=251)) == pytest.approx(0.0505, abs=1e-4)


@pytest.mark.parametrize("share", [0.012, 0.3])
def test_simulated_coverage_of_the_betting_bounds(share):
    x = np.where(np.random.default_rng(0).random((1000, 250)) < share, 1.0, 0.2)
    mean = 0.2 + 0.8 * share
    assert sum(bounds.betting(row, 0.05) < mean for row in x) <= 77
    assert sum(bounds.cost_ratio(row, np.full(250, 0.5), 1, 0.05) < 2 * mean for row in x) <= 77


@pytest.mark.parametrize("values", [[], [1.1], [-0.1], [math.nan]])
def test_values_outside_the_unit_interval_are_refused(values):
    with pytest.raises(ValueError, match=r"\[0, 1\]"):
        bounds.betting(values, 0.05)
