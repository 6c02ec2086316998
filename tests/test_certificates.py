"""The questions that a certificate answers, against known answers."""

import json
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from toys import COIN_MEAN, SCALAR_MEAN, SCALAR_TIMEOUTS, Coin, Rate, ridge, scalar, scalar_steps

import markov_l2o as ml
from markov_l2o.algorithms import LBFGS, GradientDescent
from markov_l2o.certificates.certificate import outwards
from markov_l2o.claims import Band, ErrorQuantile, Quantile

CURVATURES = torch.linspace(0.1, 1, 400).double()
GIVEN = scalar({"c": CURVATURES})
TIMES = scalar_steps(CURVATURES, t_max=99).sort().values


def test_means_and_shares_bracket_the_known_answers():
    certificate = ml.certify(scalar(), GradientDescent(1.0), 20_000)
    assert SCALAR_MEAN < certificate["stopping_time"].bound < SCALAR_MEAN + 0.6
    assert 1 - SCALAR_TIMEOUTS - 0.008 < certificate["solved"].bound < 1 - SCALAR_TIMEOUTS
    assert COIN_MEAN < ml.certify(scalar(), Coin(), 20_000)["stopping_time"].bound < COIN_MEAN + 0.5


@pytest.mark.parametrize("p", [0.5, 0.9, 0.99])
def test_a_quantile_is_the_right_order_statistic(p):
    k = next(k for k in range(1, 401) if stats.binom.cdf(k - 1, 400, p) >= 0.95)
    expected = float(TIMES[k - 1]) if TIMES[k - 1] <= 50 else math.inf
    assert ml.certify(GIVEN, GradientDescent(1.0), claims=Quantile(p))[f"quantile_{p}"].bound == expected


def test_too_few_problems_for_a_quantile_names_the_least_n_that_would_do():
    with pytest.raises(ValueError, match="n = 299 would do"):
        ml.certify(scalar(), GradientDescent(1.0), 298, claims=Quantile(0.99))
    assert ml.certify(scalar(t_max=99), GradientDescent(1.0), 299, claims=Quantile(0.99))["quantile_0.99"].bound < 99


def test_the_band_is_made_of_beta_quantiles():
    details = ml.certify(GIVEN, GradientDescent(1.0), claims=Band())["band"].details
    counts = np.searchsorted(TIMES, details["steps"], side="right")
    np.testing.assert_allclose(details["shares"], stats.beta.ppf(0.05 / 51, counts, 401 - counts), atol=1e-9)


def test_the_error_curve_lies_just_above_the_true_quantiles():
    problem = scalar(stop=ml.stop.loss_below(1e-300), t_max=20)
    with pytest.warns(UserWarning, match="No run met"):
        claim = ml.certify(problem, GradientDescent(0.5), 3000, claims=ErrorQuantile(0.9))["error_quantile_0.9"]
    c = np.linspace(0.1, 1, 10**5)[:, None]
    truth = np.quantile(c * (1 - c / 2) ** (2 * np.arange(21)) / 2, 0.9, axis=0)
    assert (truth <= claim.details["curve"]).all() and (claim.details["curve"] <= 1.5 * truth).all()


def test_a_learned_solver_can_have_budgets_but_pays_for_learning():
    solver = ml.learn(scalar(), Rate(), n_prior=0, claims=[Quantile(0.9), Band()])
    times = scalar_steps(torch.linspace(0.1, 1, 10**4).double(), solver.alpha["rate"], 51)
    assert times.quantile(0.9) <= solver.certificate["quantile_0.9"].bound < 45
    band = solver.certificate["band"].details
    assert all((times <= t).double().mean() >= share for t, share in zip(band["steps"], band["shares"], strict=True))


def test_the_speed_up_is_just_below_the_true_ratio_of_oracle_calls():
    c = torch.linspace(0.1, 1, 10**5).double()
    truth = float(scalar_steps(c, 0.5).mean() / scalar_steps(c, 1.5).mean())
    faster, slower = GradientDescent(1.5), GradientDescent(0.5)
    assert 0.93 * truth < ml.certify(scalar(), faster, 5000, baseline=slower)["speed_up"].bound < truth
    assert ml.certify(scalar(), slower, 500, baseline=faster)["speed_up"].bound < 1 / truth


def test_the_convergence_claim_tells_which_event_fails():
    conditions = ml.claims.ConvergenceConditions(a=0.8, b=10, radius=10)
    claim = ml.certify(GIVEN, GradientDescent(1.0), claims=conditions)["convergence_conditions"]
    failures = claim.details["failures"]  # The descent constant of a step is 1 − c/2.
    assert (
        failures["descent"] == pytest.approx(2 / 3, abs=0.01) and failures["bounded"] == failures["relative_error"] == 0
    )
    assert claim.empirical == pytest.approx(1 / 3 - SCALAR_TIMEOUTS, abs=0.01)


def test_without_a_stopping_rule_reaching_t_max_is_no_failure():
    certificate = ml.certify(scalar(stop=ml.stop.never(), t_max=100), GradientDescent(0.9), 500)
    assert certificate["convergence_conditions"].bound > 0.99 and certificate["solved"].bound == 0


def test_a_continuous_posterior_can_be_certified_on_either_kind_of_problem():
    solver = ml.learn(scalar(), Rate(), n_prior=0, deploy=ml.Deploy.POSTERIOR)
    truth = ml.sample(scalar(), solver, 20_000, keep=()).stopping_time.mean()
    ours, prior = solver.posterior.distribution.normal, solver.prior.distribution.normal
    assert solver.certificate.about["kl"] == pytest.approx(float(torch.distributions.kl_divergence(ours, prior)))
    assert (
        truth
        < ml.certify(scalar(), solver.posterior)["stopping_time"].bound
        < solver.certificate["stopping_time"].bound
        < 17
    )


def test_the_default_bound_is_much_tighter_than_the_papers(ridge_solver):
    ours, about = ridge_solver.certificate["stopping_time"], ridge_solver.certificate.about
    papers_gap = 500 * math.sqrt(2 * (about["log_density_ratio"] - math.log(ours.delta)) / 1000)
    assert ours.bound - ours.empirical < papers_gap / 3 and ridge_solver.certificate["rate"].bound < 0.5


def test_a_certificate_says_what_it_is_about(ridge_solver):
    text = " ".join(str(ridge_solver.certificate).split())
    for words in (
        "95% confidence",
        "same distribution",
        "min(τ, 500)",
        "gradient norm < 1e-06",
        "float64",
        "ln(dρ/dπ)",
        "Seed",
    ):
        assert words in text
    data = json.loads(json.dumps(ridge_solver.certificate.to_dict(), allow_nan=False))
    assert list(data["claims"]) == ["stopping_time", "solved", "rate", "convergence_conditions", "budget"]
    assert ml.Certificate.from_dict(data).to_dict() == data


def test_users_text_stays_text_in_a_notebook():
    page = ml.certify(ridge(name="<script>"), LBFGS(), 20)._repr_html_()
    assert "<script>" not in page and "&lt;script&gt;" in page


@given(st.floats(1e-20, 1e9))
def test_printing_rounds_outwards(value):
    assert (
        value / 1.001
        <= float(outwards(value, upper=False))
        <= value
        <= float(outwards(value, upper=True))
        <= value * 1.001
    )
