"""Parsing criteria, and refusing those that no run can be checked against."""

import pytest

import colorscout as cs
from colorscout.config.criteria import Criterion, parse_criterion


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("kl <= 0.05", ("kl", "<=", 0.05)),
        (" KL≤.05 ", ("kl", "<=", 0.05)),
        ("0.8 <= removal", ("removal", ">=", 0.8)),
        ("5e-2 > kl", ("kl", "<", 0.05)),
        ("eem_change ≥ −0.01", ("eem_change", ">=", -0.01)),
        ("lines < 1_000", ("lines", "<", 1000)),
        ("eem > floor", ("eem", ">", "floor")),
        ("Long.Gap < 1", ("Long.gap", "<", 1)),
    ],
)
def test_criterion_is_parsed_as_people_type_it(text, expected):
    assert parse_criterion(text) == Criterion(*expected)


@pytest.mark.parametrize(
    ("criterion", "message"),
    [
        ("kl = 0.05", "one of <, <=, > and >="),
        ("kl =< 0.05", "one of <, <=, > and >="),
        ("0 < kl < 1", "should be one column"),
        ("1 < 2", "should be one column"),
        ("kl <= 0,05", "'0,05' should be a column, or a finite number"),
        ("gap <= 3%", "'3%' should be a column, or a finite number"),
        ("kl <= nan", "finite number"),
        ("kl <= ", "finite number"),
        ("skil > 0", "did you mean 'skill'"),
        ("bayes_loss > 0", "no numeric column 'bayes_loss'"),
        ("label > 0", "no numeric column 'label'"),
        ("optimizer > 0", "no numeric column 'optimizer'"),
        ("spill <= 0.03", r"needs \[report\] removal"),
        ("kl_change < 0", r"needs \[report\] baseline"),
        ("k9.kl < 1", "did you mean 'k2.kl'"),
        ("k*.steps < 1", "no numeric column 'steps'"),
    ],
)
def test_invalid_criterion_is_refused_when_the_scout_loads(scout_file, criterion, message):
    path = scout_file(f"[evaluations.k2]\ntask.examples = 2\n[report]\ncriteria = {criterion!r}")
    with pytest.raises(cs.UserError, match=rf"\[report\] criteria: .*{message}"):
        cs.load_scout(path)


def test_glob_with_limits_on_both_sides_is_refused(scout_file):
    evaluations = "[evaluations.'k{task.examples}']\nsweep.task.examples = [1, 2]\n[report]\n"
    assert cs.load_scout(scout_file(evaluations + "criteria = ['k1.kl < 1', 'k1.kl > 0']"))
    with pytest.raises(cs.UserError, match="worst of 2 evaluations"):
        cs.load_scout(scout_file(evaluations + "criteria = ['k?.kl < 1', 'k?.kl > 0']"))
