import csv
import io
from contextlib import suppress
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from colorscout import RunSpec, UserError, load_dopesheet
from colorscout.config.dopesheet_csv import parse_dopesheet


def parse_sheet(rows):
    return parse_dopesheet(rows.replace(" | ", "\n"))


def parse_keys(rows, column="lr"):
    return list(parse_sheet(rows).columns[column].keys)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, {0: 3.16e-5, 660: 0.0015958, 1320: 0.00316, 53_460: 0.0015958}),
        ({"schedule": "wsd"}, {330: 3.554e-4, 101_640: 2.871e-4}),
        ({"steps": 211_200, "warmup": 1320}, {660: 0.0015958, 1320: 0.00316, 106_260: 0.0015958}),
        (
            {"schedule": "staircase"},
            {1320: 0.00316, 30_000: 0.0021, 60_000: 0.001, 80_000: 1e-4, 105_599: 9.9856e-6},
        ),
    ],
)
def test_published_rates(settings, expected):
    rates = RunSpec(recipe="reference", **settings).build_schedule_tables()["lr"]
    assert {step: rates[step] for step in expected} == pytest.approx(expected, rel=2e-4)


def test_linear_keys():
    rates = parse_sheet("STEP,lr::linear | 0,0 | 10,1e-3 | 100,1e-4").values(100)["lr"]
    assert rates[[0, 5, 10, 55, 99]] == pytest.approx([0, 5e-4, 1e-3, 5.5e-4, 1.1e-4])


@pytest.mark.parametrize(
    ("heading", "expected"),
    [  # minjerk is 53/512 done at a quarter; half a cosine is (1 − √½)/2 done
        ("x", [1, 1 + 15 * 53 / 512, 8.5, 16 - 15 * 53 / 512, 16, 16 - 15 * 53 / 512]),
        ("x::linear", [1, 4.75, 8.5, 12.25, 16, 12.25]),
        ("x:log:linear", [1, 2, 4, 8, 16, 8]),
        ("x:linear:lincos", [1, 4.75, 8.5, 12.25, 16, 16 - 7.5 * (1 - 0.5**0.5)]),
        ("x::step", [1, 1, 1, 1, 16, 16]),
        ("x:log:step-end", [1, 1, 1, 1, 16, 16]),
    ],
)
def test_spaces_and_timings(heading, expected):
    assert parse_sheet(f"STEP,{heading} | 0,1 | 4,16 | 8,1").values(8)["x"][:6] == pytest.approx(
        expected
    )


def test_column_holds_its_ends_and_an_empty_row_sets_the_length():
    values = parse_sheet("STEP,a::linear,b | 2,1, | 4,3,7 | 8,,").values(8)
    assert values["a"].tolist() == [1, 1, 1, 2, 3, 3, 3, 3]
    assert values["b"].tolist() == [7] * 8


def test_relative_steps_count_from_absolute_rows():
    rows = "STEP,lr | 100,0 | +10,1 | +20,2 | +0.33,3 | -0.2,4 | -5,5 | 850,6 | +0.5,7 | 855,8"
    assert [step for step, _ in parse_keys(rows)] == [100, 110, 120, 348, 700, 845, 850, 852, 855]


def test_relative_step_rounds_half_to_even():
    assert parse_keys("STEP,lr | 1,0 | +0.5,1 | 6,0")[1] == (4, 1)
    assert parse_keys("STEP,lr | 1,0 | -0.5,1 | 4,0")[1] == (2, 1)


def test_decreasing_steps_are_refused():
    with pytest.raises(UserError, match=r"line 4: STEP goes back from 500 to 100.*dropped the \+"):
        parse_sheet("STEP,lr | 0,0.01 | 500,1 | 100,0.5 | 1000,0.01")


def test_rows_may_share_a_step():
    assert parse_keys("STEP,lr,b | 0,1, | 0,,2 | 0,1, | 5,3,") == [(0, 1), (5, 3)]


@pytest.mark.parametrize(
    ("warmup", "expected"),
    [(0, [1, 0.75, 0.5, 0.25]), (1, [0, 1, 2 / 3, 1 / 3]), (4, [0, 0.25, 0.5, 0.75])],
)
def test_warmup_moves_the_first_peak(warmup, expected):
    rates = parse_sheet("STEP,lr::linear | 0,0 | 50,1 | 100,0").values(4, warmup)["lr"]
    assert rates == pytest.approx(expected)


def test_warmup_leaves_later_keys_and_may_not_pass_them():
    wsd = load_dopesheet("wsd")
    assert [step for step, _ in wsd.scale_to_steps(1000, 50)["lr"].keys] == [0, 50, 107, 850, 1000]
    with pytest.raises(UserError, match="passes the sheet's next key, at step 107"):
        wsd.values(1000, 108)
    with pytest.raises(UserError, match="longer than the run"):
        wsd.values(1000, 1001)


def test_one_step_and_one_row():
    assert load_dopesheet("cosine").values(1)["lr"].tolist() == [0.01]
    assert parse_sheet("STEP,lr | 0,0.5").values(3)["lr"].tolist() == [0.5] * 3
    with pytest.raises(UserError, match="starts at its peak"):
        parse_sheet("STEP,lr | 0,0.5").values(3, warmup=1)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("STEP,lr | 0,1 | 0,2", "line 3: lr has two different keys at step 0"),
        ("STEP,lr | 0,1 | ,2", "line 3: STEP is blank"),
        ("STEP,lr | 0,nan", "line 2: lr is 'nan'"),
        ("STEP,lr | 0,1 |  | 5,fast", "line 4: lr is 'fast'"),
        ("STEP,lr | 0,-1", "line 2: lr is -1"),
        ("STEP,x:log | 0,1 | 9,0", "line 3: x is 0, and a log column"),
        ("STEP,lr | 0,0,001", "line 2: '001' is under no heading"),
        ("STEP;lr | 0;1 | 10.000;1", "line 3: STEP '10.000'"),
        ("STEP,lr | +5,1", "line 2: STEP \\+5 needs an absolute row above"),
        ("STEP,lr | 0,1 | +0.5,1", "line 3: .* both above and below"),
        ("STEP,lr | -9,1 | 5,1", "line 2: .* before step 0"),
        ("STEP,lr::cosine | 0,1", "line 1: unknown timing 'cosine'"),
        ("STEP,lr:lincos | 0,1", "write lr::lincos"),
        ("STEP,lr,lr:log | 0,1,1", "line 1: there are two 'lr' columns"),
        ("STEP,lr,replacment | 0,1,low", "line 2: replacment is 'low'"),
        ("STEP,lr,noise | 0,1,30%", "line 2: noise is '30%'"),
        ("STEP,lr | 0,1 | 0.5,1 | 9,1", "line 3: .*a spreadsheet drops the \\+"),
        ("STEP,lr", "no values"),
        ("time,lr | 0,1", "no header"),
    ],
)
def test_bad_sheets_name_their_line(rows, message):
    with pytest.raises(UserError, match=message):
        parse_sheet(rows)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffSTEP,PHASE,ACTION,lr\r\n0,Up,,0.001\r\n10,,,1\r\n,,,\r\n\r\n",
        "STEP;PHASE;ACTION;lr\n0;Up, slowly;;0,001\n10;;;1\n",
        'STEP,lr\n0,"0,001"\n10,1\n',
        'sep=;\rSTEP;Notes;lr\r0;"100 steps; then\rdecay";0,001\r10;;1\r',
        "My schedule, v2\n\n\t Step \t LR \t\n\t0\t1E-03\t\n\t10.0\t1\t\n",
    ],
)
def test_spreadsheet_csv_variants_load(tmp_path, text):
    (tmp_path / "s.csv").write_bytes(text.encode())
    assert load_dopesheet(tmp_path / "s.csv") == parse_sheet("STEP,lr | 0,0.001 | 10,1")


@given(
    st.dictionaries(st.integers(0, 50), st.integers(1, 1000), min_size=2),
    st.sampled_from(["linear", "log"]),
    st.sampled_from(["minjerk", "linear", "lincos", "step"]),
    st.integers(1, 4),
)
def test_column_passes_through_its_keys_and_stays_between_them(points, space, timing, stretch):
    rows = " | ".join(
        [f"STEP,x:{space}:{timing}", *(f"{s},{v}" for s, v in sorted(points.items())), "51,"]
    )
    values = parse_sheet(rows).values(51 * stretch)["x"]
    steps = sorted(points)
    assert values[np.array(steps) * stretch].tolist() == [points[step] for step in steps]
    for start, end in pairwise(steps):
        changes = np.diff(values[start * stretch : end * stretch + 1])
        assert (changes >= 0).all() or (changes <= 0).all()


@given(
    keys=st.dictionaries(st.integers(0, 10**6), st.floats(0, 1e6), min_size=1),
    headings=st.permutations(["STEP", "lr", "PHASE", "", "Remarks"]),
    separator=st.sampled_from(",;\t"),
    decimal=st.sampled_from(".,"),
    ending=st.sampled_from(["\n", "\r\n"]),
    case=st.sampled_from([str.upper, str.lower, " {} ".format]),
    title=st.sampled_from([[], ["Steps, and rates; v2"], ["Table 1"]]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_any_saved_form_reads_like_the_clean_one(
    keys, headings, separator, decimal, ending, case, title, quoting
):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, lineterminator=ending, quoting=quoting)
    writer.writerows([title, map(case, headings)])
    for step, value in sorted(keys.items()):
        cells = {"STEP": step, "lr": repr(value).replace(".", decimal), "": ""}
        writer.writerows([[cells.get(h, 'a "b", c; d') for h in headings], [""] * 5])
    clean = " | ".join(["STEP,lr", *(f"{step},{keys[step]!r}" for step in sorted(keys))])
    assert parse_dopesheet(text.getvalue()) == parse_sheet(clean)


@given(st.lists(st.tuples(*[st.text("0159+-.,e x", max_size=5)] * 2), max_size=4))
def test_any_rows_give_finite_rates_or_a_users_error(rows):
    with suppress(UserError):
        rates = parse_sheet(" | ".join(["STEP;lr", *map(";".join, rows)])).values(7)["lr"]
        assert np.isfinite(rates).all() and (rates >= 0).all()
