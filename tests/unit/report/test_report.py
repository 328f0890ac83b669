import inspect
import math
import shutil
import sys
from dataclasses import replace

import kaleido
import numpy as np
import pandas as pd
import pytest
import torch

import colorscout as cs
from colorscout import Scout, ScoutRun, Store, UserError
from colorscout.evaluation import evaluate
from colorscout.report import images
from colorscout.report.output_directory import ReportDirectory
from colorscout.store.documents import write_document
from helpers.reports import EVERY_FIGURE, needs_browser
from helpers.specs import create_tiny_spec

FINDING = {
    **{"arm": "muon", "label": "muon-s0", "steps": 9, "problem": None},
    **{"suggestion": 1e-3, "low": 5e-4, "high": 2e-3},
    "probes": [
        {"lr": lr, "loss": loss, "zoom": zoom}
        for lr, loss, zoom in [(1e-4, 5, 0), (1e-3, 3, 0), (3e-3, 4, 1), (1e-2, math.inf, 0)]
    ],
}


def write_lr_result(store, scout, finding):
    path = Store(store).get_lr_finder_directory(scout) / "muon.json"
    write_document(path, finding | {"id": cs.load_scout(scout).runs[0].spec.id})


@pytest.fixture(scope="module")
def smoke_store(tmp_path_factory, trained_smoke_store):
    store = shutil.copytree(trained_smoke_store, tmp_path_factory.mktemp("smoke") / "runs")
    write_lr_result(store, "smoke", FINDING)
    return store


@pytest.fixture
def store(smoke_store, tmp_path):
    return shutil.copytree(smoke_store, tmp_path / "runs")


def report_of(store, *runs, **details):
    scout = Scout("s", runs, **details)
    cs.run(scout, store, jobs=1)
    return cs.figures(scout, store, png=False)


def read_table(report, name):
    return pd.read_csv(report.page.with_name(f"{name}.csv"))


def test_smoke_scout_gives_every_figure_with_its_data(store):
    report = cs.figures("smoke", store, png=False)
    assert report.figures.keys() == EVERY_FIGURE and report.missing == []
    files = {path.stem for path in report.page.parent.glob("*.csv")}
    assert files == EVERY_FIGURE | {"rounds", "arms", "differences", "settings", "leak-by-op"}
    assert not any("nan" in figure.caption for figure in report.figures.values())

    results = pd.DataFrame(cs.results("smoke", store))
    muon, arm = results[results["arm"] == "muon"], read_table(report, "arms").iloc[0]
    assert arm["eem"] == pytest.approx(muon["eem"].sum() / 2)
    assert arm["kl_sd"] == pytest.approx(abs(muon["kl"].diff().iloc[1]) / 2**0.5)
    assert read_table(report, "rounds")["seconds"][0] == pytest.approx(muon["seconds"].sum())
    bands = read_table(report, "gap-by-band")
    assert (bands["share"] * bands["eem"]).sum() == pytest.approx(results["eem"].mean())
    assert f"best arm is muon, with EEM {muon['eem'].mean():.4f}" in report.page.read_text()

    curves = read_table(report, "curves-round-1").query("label == 'muon-s1' and step == 150")
    last = Store(store).find("muon-s1").curve()[-1]
    eem = curves.set_index("group")["eem"]
    assert eem["all ops"] == pytest.approx(last["eem"])
    assert eem["lighten, darken"] == pytest.approx((last["eem_lighten"] + last["eem_darken"]) / 2)

    finder = report.figures["lr-finder"]
    assert (finder.plot.layout.annotations[0].x, finder.plot.layout.shapes[1].x0) == (-3, 1e-3)
    assert "1 probe diverged" in finder.caption


def test_pool_chooses_the_runs_that_are_averaged(store):
    scout = replace(cs.load_scout("smoke"), pool=("adam", "muon-s1"))
    Store(store).record_scout(scout)
    report = cs.figures("smoke", store, png=False)
    assert sorted(read_table(report, "leak-against-eem")["run"]) == [
        "adam-s0",
        "adam-s1",
        "muon-s1",
    ]
    assert "3 runs on the center condition" in report.page.read_text()
    assert report.figures["op-confusion"].caption.endswith("Mean of muon-s1, adam-s1, adam-s0.")


def test_tasks_are_never_averaged_and_what_they_lack_is_absent(tmp_path):
    size = {"contexts": 60, "records": 1}
    two_ops = {"ops": ["mix", "difference"], "replacement": 0}
    report = report_of(
        tmp_path,
        ScoutRun("a", create_tiny_spec(task={"examples": 1}, evaluation=size)),
        ScoutRun("a", create_tiny_spec(task=two_ops, evaluation=size, seed=1), round=2),
        ScoutRun(
            "b", create_tiny_spec(task={"ops": ["mix"], "replacement": 0, "examples": 0}), round=3
        ),
    )
    assert sorted(read_table(report, "arms")["arm"]) == ["a-s0", "a-s1", "b"]
    assert read_table(report, "gap-by-noise")["noisy_examples"].tolist() == [0, 1]
    assert len(read_table(report, "op-confusion-task-2")) == 4
    assert not any("hue-gap" in name or name == "op-confusion" for name in report.figures)
    assert "hsvmix" not in read_table(report, "curves-round-2")["group"].tolist()
    assert "No context is confident" in report.page.read_text()
    assert not any("nan" in figure.caption for figure in report.figures.values())


def test_infinite_kl_is_not_averaged_away(tmp_path, monkeypatch):
    runs = [ScoutRun("a", create_tiny_spec(seed=seed)) for seed in range(2)]
    with monkeypatch.context() as patch:
        patch.setattr(evaluate, "predict", lambda model, lines, edit: torch.eye(216)[: len(lines)])
        alone = report_of(tmp_path, runs[0])
    assert "KL inf" in alone.figures["gap-by-band"].caption
    report = report_of(tmp_path, *runs)
    assert (
        read_table(report, "arms")["kl"][0]
        == read_table(report, "gap-by-band")["kl"][0]
        == math.inf
    )


def test_unfinished_scout_lists_what_is_not_done(tmp_path):
    specs = {
        "done": create_tiny_spec(),
        "wild": create_tiny_spec(lr=1e30),
        "half": create_tiny_spec(seed=1),
        "new": create_tiny_spec(seed=2),
    }
    scout = Scout("s", tuple(ScoutRun(*item) for item in specs.items()))
    with pytest.raises(UserError, match="has not been run"):
        cs.figures(scout, tmp_path)

    def raise_interrupt(event):
        if event.row and event.step:
            raise KeyboardInterrupt

    Store(tmp_path).record_scout(scout.only("half"))
    assert cs.figures(scout, tmp_path, png=False).figures == {}
    with pytest.raises(KeyboardInterrupt):
        cs.run(scout.only("half"), tmp_path, report=raise_interrupt)
    assert cs.figures(scout, tmp_path, png=False).figures.keys() == {
        "curves",
        "curves-round-1",
        "eem-against-time",
    }
    cs.run(scout.only("done", "wild"), tmp_path, jobs=1)
    report = cs.figures("s", tmp_path, png=False)
    assert [sentence[:24] for sentence in sorted(report.missing)] == [
        "half-s1 is not finished.",
        "new-s2 is not run.",
        "wild-s0 failed: it diver",
    ]
    assert "new-s2 is not run" in report.page.read_text()
    assert read_table(report, "final-scores")["label"].tolist() == ["done-s0"]


def test_analysis_is_recomputed_from_weights_and_is_kept_without_them(cli, store):
    stored = cli("score", "muon-s0", "--json")
    assert stored["analysis"]["leak_by_op"][0]["op"] == "mix"
    assert cli("score", "muon-s0", "--recompute", "--json") == stored
    run = Store(store).find("muon-s0")
    (run.directory / "analysis-test.json").unlink()
    assert cli("score", "muon-s0", "--json") == stored
    run.get_weights_path().unlink()
    assert cli("score", "muon-s0", "--json") == stored
    assert "without weights" in cli("score", "muon-s0", "--recompute", code=2).stderr

    (run.directory / "analysis-test.json").unlink()
    shown = cli("figures", "smoke", "--no-png", "--out", "elsewhere")
    assert "muon-s0 is not pooled: it has neither an analysis nor weights" in shown.stderr
    assert len(pd.read_csv("elsewhere/final-scores.csv")) == 4


def test_run_ends_with_its_report(cli, scout_file, tmp_path):
    assert "runs/reports/tiny/index.html" in cli("run", scout_file(), "--no-png").stderr


@pytest.mark.parametrize("name", ["..", "../up", "a/b"])
def test_name_stays_inside_the_store(tmp_path, name):
    assert Store(tmp_path).get_report_directory(name).resolve().parent == tmp_path / "reports"


@pytest.mark.parametrize("fault", ["no kaleido", "no browser", "a hang"])
def test_failed_export_omits_only_images(tmp_path, monkeypatch, fault):
    if fault == "no kaleido":
        monkeypatch.setattr(images, "find_spec", lambda name: None)
    elif fault == "no browser":
        monkeypatch.setenv("BROWSER_PATH", str(tmp_path / "no-browser"))
    else:
        monkeypatch.setattr(images, "EXPORTER", [sys.executable, "-c", "while True: pass"])
        monkeypatch.setattr(images, "STARTUP_TIMEOUT", 1)
        monkeypatch.setattr(images, "TIMEOUT_PER_FIGURE", 0)
    directory = report_of(tmp_path, ScoutRun("a", create_tiny_spec())).page.parent
    custom = {path.name: path.read_bytes() for path in directory.glob("[!.]*")}
    ReportDirectory(directory).replace_files(
        custom | {"final-scores.png": b"of a run that has since changed"}
    )
    cs.run(Scout("s", (ScoutRun("a", create_tiny_spec(seed=1)),)), tmp_path)
    report = cs.figures("s", tmp_path)
    cause = {"no kaleido": "need kaleido", "no browser": "Chromium", "a hang": "after 1 s"}[fault]
    assert cause in report.export_error and "a-s1" in report.page.read_text()
    assert not list(directory.glob("*.png"))


@needs_browser
def test_every_figure_is_exported(store):
    report = cs.figures("smoke", store, formats="png,svg", width=700)
    assert report.export_error is None
    for name in EVERY_FIGURE:
        picture = report.page.with_name(f"{name}.png").read_bytes()
        assert picture[1:4] == b"PNG" and int.from_bytes(picture[16:20]) == 1400
        assert "fill: rgb(255, 255, 255)" in report.page.with_name(f"{name}.svg").read_text()
        assert f'<a href="{name}.svg">SVG</a>' in report.page.read_text()


@needs_browser
def test_figure_option_exports_only_the_figures_that_match(cli, store):
    cli(
        "figures",
        "smoke",
        "--figure",
        "curves.svg",
        "--figure",
        "gap-*",
        "--format",
        "svg",
        "--out",
        "o",
    )
    names = sorted(path.stem for path in (store.parent / "o").glob("*.svg"))
    assert names == ["curves", "gap-by-band", "gap-by-noise"]
    assert "did you mean 'curves'" in cli("figures", "smoke", "--figure", "curve", code=2).stderr


def test_private_method_of_kaleidos_that_we_override_is_still_called():
    assert "await self._return_kaleido_tab(tab)" in inspect.getsource(kaleido.Kaleido)


@pytest.mark.parametrize(
    ("task", "targets"),
    [
        ("{ examples = 1, ops = ['mix', 'screen'] }", ["op", "posterior"]),
        ("{ use = 'mess3', length = 6 }", ["belief"]),
    ],
)
def test_report_draws_the_inside_of_a_model(
    task, targets, scout_file, working_directory, monkeypatch
):
    monkeypatch.setattr("colorscout.tasks.sequence.task.FITTED_TOKEN_COUNT", 600)
    monkeypatch.setattr("colorscout.tasks.color.task.FITTED_PER_OP", 50)
    options = "".join(f"{key} = ['*']\n" for key in ("probe", "attention", "patching", "heads"))
    path = scout_file(
        f"task = {task}\n[[arms]]\nevaluation = {{ snapshots = true, records = 2 }}\n"
        f"[report]\n{options}probe_targets = {targets}"
    )
    cs.run(path, jobs=1, compiled=False)
    figures = cs.figures(path, png=False).figures
    for target in targets:
        assert figures[f"probe-{target}-over-training"].data["step"].unique().tolist() == [0, 6, 12]
    model = cs.load_model("tiny-s0")
    contexts = cs.held_out(cs.load_scout(path).runs[0].spec.task, 4)
    expected = cs.patch_activations(model, contexts).pivot(
        index="layer", columns="position", values="effect"
    )
    np.testing.assert_allclose(figures["patching"].plot.data[0].z, expected)
    expected = cs.ablate_heads(model, contexts)["kl_change"]
    np.testing.assert_allclose(figures["head-ablations"].plot.data[0].z.ravel(), expected)
    (patterns,) = cs.get_activations(model, contexts, "blocks.1.attn.hook_pattern").values()
    np.testing.assert_allclose(
        figures["attention-1"].plot.data[2].z, patterns[:, 0].mean(0), atol=1e-4
    )
