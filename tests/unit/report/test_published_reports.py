"""The reports of published scouts answer their own questions."""

import shutil

import pandas as pd
import pytest

import colorscout as cs
from colorscout.report.data import load_report_data
from colorscout.report.summary import build_settings_table, describe_differences
from colorscout.report.verdict import build_verdict
from helpers.paths import ROOT


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return shutil.copytree(ROOT / "results", tmp_path_factory.mktemp("published") / "results")


def read_page(report):
    return " ".join(report.page.read_text().split())


def test_anchoring_opens_with_the_removal_in_each_seed(store):
    verdict = build_verdict(load_report_data("anchoring", store)[0])
    assert verdict.headline == (
        "No arm meets removal ≥ 0.8 and spill ≤ 0.03 in every seed; anchored does in 1 of 4."
    )
    assert "spill ≤ 0.03 in seed 10 (0.141)" in verdict.arms[0]
    assert "removal ≥ 0.8 in seeds 11 (0.728) and 12 (0.252)" in verdict.arms[0]

    report = cs.figures("anchoring", store, png=False)
    assert (
        "best arm" not in read_page(report)
        and "screen" not in report.figures["curves-round-1"].data.to_csv()
    )
    limits = [trace.x[0] for trace in report.figures["criteria"].plot.data if trace.name == "limit"]
    assert limits == [0.8, 0.03] and len(report.figures["criteria"].data) == 16
    dose = report.figures["removal-by-dose"].plot
    assert len(dose.data) == 8 * 7 * 2  # runs, ops and measures
    assert dose.layout.yaxis2.range == dose.layout.yaxis16.range
    curves = report.figures["curves"].data.query("label == 'anchored-s10'")
    expected = [point["task_loss"] for point in cs.Store(store).find("anchored-s10").curve()]
    assert curves["task_loss"].tolist() == expected and "validation_loss" not in curves


def test_calibrated_says_no_and_shows_its_branches(store):
    report = cs.figures("calibrated", store, png=False)
    assert (
        "No run meets kl ≤ 0.05." in read_page(report)
        and "passes" not in read_page(report)[:20_000]
    )
    lineage = pd.read_csv(report.page.with_name("lineage.csv"))
    assert lineage["at"].tolist() == [10_000, 20_000, 40_000, 80_000]
    kl = report.figures["curves"].data.set_index(["label", "step"])["kl"]
    assert kl["cooled-22000-s0", 20_000] == kl["trunk-s0", 20_000]
    assert report.figures["curves"].plot.layout.yaxis2.type == "log"
    assert sorted(report.figures["final-against-length"].data["lines"])[0] == 11_000 * 512


def test_every_differing_setting_is_listed(store):
    (data,) = load_report_data("headline", store)
    base, changes = describe_differences(data)
    settings = {row["arm"]: row["settings"] for row in data.arm_rows}
    expected = [k for k, v in settings[base].items() if v != settings["replication"].get(k)]
    assert all(key in changes["replication"] for key in expected if "evaluation." not in key)
    assert "noise_ramp = false" in changes["replication"]
    (table,) = build_settings_table(data)
    assert table.headings == ["setting", *data.arms]


def test_pool_says_what_it_leaves_out_and_a_run_counts_once(store):
    page = read_page(cs.figures("plateau-mini", store, png=False))
    assert "pool leaves out wide, which has the lowest KL, and a gap of 0.031" in page
    assert "22 of 22 runs finished" in page and "Of 22 runs" in page
