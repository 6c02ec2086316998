"""Each soundness test fails once the fault that it guards against is put into the library."""

import dataclasses
import functools
import inspect
import runpy
from pathlib import Path

import numpy as np
import pytest
import test_soundness
import torch

import markov_l2o as ml
from markov_l2o.api import certify, learn
from markov_l2o.certificates import data_split, issuing, methods, questions
from markov_l2o.engine import draws, dry_run, rollout, sampler, stats
from markov_l2o.interface.algorithm import Algorithm
from markov_l2o.interface.seen import Seen
from markov_l2o.process import blocks, events, functionals


def wrapping(owner, name, change):
    """A fault that calls `change(original, *arguments)` in place of the original."""

    def put_in(monkeypatch):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *arguments: change(original, *arguments))

    return put_in


def both(*faults):
    return lambda monkeypatch: [fault(monkeypatch) for fault in faults]


def prior_from_the_test_set(split, *arguments):
    return (data := split(*arguments))._replace(prior=data.test)


def unshuffled(split, problem, *arguments):
    return (data := split(problem, *arguments))._replace(test=dataclasses.replace(data.test, data=problem.theta))


def solved_if_met(observe, oracle, x, *arguments):
    fields = observe(oracle, x, *arguments)
    return fields | {"status": torch.where(oracle.problem.rule.check(oracle, x)[1], 1, fields["status"])}


def averaged_over_the_batch(start, *arguments):
    given = start(*arguments)
    return given._replace(theta={key: value.mean(0).expand_as(value) for key, value in given.theta.items()})


def cached_samplers(monkeypatch):
    monkeypatch.setattr(blocks, "theta_sampler", functools.cache(sampler.theta_sampler))


def live_alpha(monkeypatch):
    monkeypatch.setattr(ml.Solver, "alpha", property(lambda solver: solver.deployed.alpha))


def whole_delta(monkeypatch):
    monkeypatch.setattr(issuing.Certification, "share", property(lambda certification: certification.delta))


FAULTS = {
    "nothing_that_must_be_fixed_depends_on_the_certification_problems": wrapping(
        learn, "split", prior_from_the_test_set
    ),
    "no_two_stages_share_a_problem_whatever_the_seed": wrapping(data_split, "derive", lambda *_: 1),
    "a_prior_that_is_moved_to_an_earlier_result_meets_new_problems": wrapping(
        issuing.Certification, "digest", lambda *_: ""
    ),
    "any_edit_gets_new_problems": wrapping(issuing.Certification, "digest", lambda *_: ""),
    "a_program_that_is_edited_between_calls_is_read_again": cached_samplers,
    "instances_that_a_solver_has_seen_cannot_certify_it": wrapping(Algorithm, "seen", lambda *_: Seen()),
    "what_was_seen_travels_with_alpha": wrapping(Algorithm, "seen", lambda *_: Seen()),
    "other_columns_do_not_make_an_instance_new": wrapping(certify, "split", lambda split, *given: split(*given[:-1])),
    "duplicates_neither_tighten_a_bound_nor_hide_a_common_hard_problem": wrapping(
        methods.Evidence, "readings", lambda readings, *given: readings(*given)[:1]
    ),
    "a_sorted_file_is_shuffled": wrapping(certify, "split", unshuffled),
    "failed_runs_score_worst_in_every_claim": both(
        wrapping(events.Event, "scaled", lambda _, event, runs: (~event.of(runs)).double()),
        wrapping(functionals.Functional, "scaled", lambda _, functional, runs: 0 * functional.of(runs)),
    ),
    "nan_never_counts_as_solved": wrapping(stats, "_observe", solved_if_met),
    "noise_that_runs_would_share_is_refused": both(
        wrapping(dry_run, "draws_from", lambda _, generators, step: step()),
        wrapping(dry_run.trees, "same", lambda *_: True),
    ),
    "blocks_do_not_repeat_problems_or_noise": wrapping(
        draws, "derive", lambda derive, what, seed, taken: derive(seed[1], taken)
    ),
    "a_reduction_in_users_code_cannot_reach_other_runs": wrapping(rollout, "_start", averaged_over_the_batch),
    "claims_share_delta": whole_delta,
    "the_certificate_is_that_of_the_deployed_alpha_with_its_own_density_ratio": wrapping(
        methods.OneDraw, "upper", lambda upper, method, *given: upper(methods.OneDraw(0.0), *given)
    ),
    "what_was_certified_cannot_be_changed_afterwards": live_alpha,
    "a_fresh_alpha_for_each_problem_pays_for_its_own_randomness": wrapping(
        methods.ContinuousPosterior, "upper", lambda _, method, *given: methods.OneDraw(method.kl).upper(*given)
    ),
    "n_counts_problems_however_many_runs_each_has": wrapping(
        methods.FinitePosterior,
        "upper",
        lambda upper, method, values, *given: upper(method, np.tile(values, 3), *given),
    ),
    "bounds_stay_inside_their_ranges": both(
        wrapping(methods.Evidence, "upper", lambda upper, *given: upper(*given) + 0.1),
        lambda monkeypatch: monkeypatch.setattr(questions, "min", lambda first, _: first, raising=False),
    ),
}


def test_every_soundness_test_has_its_fault():
    assert {name for name in vars(test_soundness) if name.startswith("test_")} == {f"test_{name}" for name in FAULTS}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", FAULTS)
def test_a_soundness_test_fails_under_its_fault(name, monkeypatch, tmp_path):
    test = getattr(test_soundness, f"test_{name}")
    given = {
        mark.args[0]: list(mark.args[1])[-1] for mark in getattr(test, "pytestmark", ()) if mark.name == "parametrize"
    }
    given |= {"tmp_path": tmp_path} if "tmp_path" in inspect.signature(test).parameters else {}
    FAULTS[name](monkeypatch)
    with pytest.raises((AssertionError, pytest.fail.Exception)):
        test(**given)


@pytest.mark.parametrize("experiment", ["misses_of_certify", "misses_of_learn"])
@pytest.mark.parametrize("bound", ["ours", "the empirical mean"])
def test_simulated_coverage_holds_for_our_bound_alone(experiment, bound, monkeypatch):
    simulation, repetitions = runpy.run_path(str(Path(__file__).parents[1] / "examples/benchmarks/misses.py")), 45
    if bound != "ours":
        monkeypatch.setattr(methods.Evidence, "upper", lambda _, values, *rest: float(values.mean()))
    holds = simulation[experiment](repetitions, 0.05) <= simulation["most_allowed"](repetitions, 0.05)
    assert holds == (bound == "ours")
