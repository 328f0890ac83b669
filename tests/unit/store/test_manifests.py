"""What users do over days: edit a scout, rename it, reuse its name, and run two at once."""

import csv
import io
import statistics
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import colorscout as cs
from colorscout import UserError
from helpers.specs import IN_PROCESS, RUN_OPTIONS, TINY_TOML, create_tiny_spec, read_weight_file

TWO_ARMS = """seeds = [0, 1]
[report]
compare = [["a", "b"]]
[[arms]]
name = "a"
[[arms]]
name = "b"
optimizer = "adam"
"""


def get_labels(*arguments, **options):
    return [row["label"] for row in cs.results(*arguments, **options)]


def test_edited_scout_excludes_stale_runs(scout_file, cli):
    cli("run", scout := scout_file(TWO_ARMS), *RUN_OPTIONS)
    assert Path("runs/reports/tiny/over-seeds.csv").exists()
    scout_file("lr = 0.05\n" + TWO_ARMS)
    assert get_labels(scout) == [] and len(get_labels("tiny")) == 4

    assert "a-s0 is not run" in cli("run", scout, "--only", "b", *RUN_OPTIONS).stderr
    assert get_labels(scout) == get_labels("tiny") == ["b-s0", "b-s1"]
    assert "a has no finished run" in cli("compare", "a", "b", code=2).stderr
    assert not Path("runs/reports/tiny/over-seeds.csv").exists()

    cli(
        "run",
        scout_file("lr = 0.05\n" + TWO_ARMS.replace('"b"', '"c"')),
        "--only",
        "c",
        *RUN_OPTIONS,
    )
    assert get_labels("tiny") == ["c-s0", "c-s1"]


def test_renamed_or_moved_scout_keeps_its_runs(scout_file, tmp_path, steps_taken):
    cs.run(scout := scout_file(TWO_ARMS), tmp_path, **IN_PROCESS)
    (tmp_path / "later").mkdir()
    moved = scout.move_into(tmp_path / "later")
    assert len(cs.run(moved, tmp_path, **IN_PROCESS)) == len(get_labels("tiny", tmp_path)) == 4
    assert len(cs.run(moved.rename(tmp_path / "new.toml"), tmp_path, **IN_PROCESS)) == 4
    assert len(steps_taken) == 4 * 12


@pytest.mark.parametrize("name", ["exp", "Сравнение скорости обучения для маленьких моделей"])
def test_two_scouts_with_one_name_keep_their_own_results(cli, name):
    files = [Path(directory, f"{name}.toml") for directory in "ab"]
    for path, lr in zip(files, (0.01, 0.02), strict=True):
        path.parent.mkdir()
        path.write_text(f"{TINY_TOML}[[arms]]\nname = '{path.parent}'\nlr = {lr}")
        cli("run", path, *RUN_OPTIONS)
    Path("runs/scouts/._stray.json").write_bytes(b"\0\5")
    assert [get_labels(path) for path in files] == [["a-s0"], ["b-s0"]]
    assert len(list(Path("runs/reports").glob("*/index.html"))) == 2
    assert cli("score", "a-s0", "--json")["kl"] == cs.results(files[0])[0]["kl"]
    with pytest.raises(UserError, match=r"matches several scouts: .*a/.*b/"):
        cs.results(name)


def test_user_scout_does_not_shadow_bundled_scout(scout_file, tmp_path):
    cs.run(scout_file(name="quick"), tmp_path, **IN_PROCESS)
    with pytest.raises(UserError, match="matches the shipped scout"):
        cs.results("quick", tmp_path)


def test_parallel_calls_each_return_their_own_run_with_the_same_bits(tmp_path):
    def run_trial(store, lr):
        return cs.run(
            cs.Scout("trial", (cs.ScoutRun("a", create_tiny_spec(lr=lr)),)),
            tmp_path / store,
            **IN_PROCESS,
        )

    rates = [0.001, 0.003, 0.01]
    with ThreadPoolExecutor(2) as pool:
        actual = list(pool.map(lambda lr: run_trial("together", lr), rates))
    for lr, (row,) in zip(rates, actual, strict=True):
        assert (row["id"], row["kl"]) == (
            create_tiny_spec(lr=lr).id,
            run_trial("in-turn", lr)[0]["kl"],
        )


def test_callers_torch_state_changes_nothing(scout_file, tmp_path):
    cs.run(scout := scout_file(), tmp_path / "plain", **IN_PROCESS)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.inference_mode(), torch.autocast("cpu"):
            cs.run(scout, tmp_path / "odd", **IN_PROCESS)
            assert not torch.is_grad_enabled() and torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    assert read_weight_file(tmp_path / "odd", "tiny-s0") == read_weight_file(
        tmp_path / "plain", "tiny-s0"
    )


def test_runtime_mismatch_is_reported(scout_file, cli):
    cli("run", scout := scout_file(), "--precision", "float32", *RUN_OPTIONS)
    assert "on cpu in float32" in cli("run", scout, "--precision", "bf16", *RUN_OPTIONS).stderr
    assert "tpu" in cli("run", scout, "--device", "tpu", code=2).stderr


def test_deleted_weights_are_recomputed(scout_file, tmp_path):
    cs.run(scout := scout_file(), tmp_path, **IN_PROCESS)
    before = read_weight_file(tmp_path, "tiny-s0")
    cs.Store(tmp_path).find("tiny-s0").get_weights_path().unlink()
    cs.run(scout, tmp_path, **IN_PROCESS)
    assert read_weight_file(tmp_path, "tiny-s0") == before


def test_shared_seeds_are_paired_whatever_else_the_scout_holds(scout_file, cli):
    pinned = "body_seed = 1\nembedding_seed = 1\ndata_seed = 1\nseeds = [5, 6]"
    scout = scout_file(f"""
[report]
compare = [["x", "yy"]]
[[arms]]
name = "pinned"
{pinned}
[[arms]]
name = "x"
seeds = [0, 1, 2]
[[arms]]
name = "y"
seeds = [0, 1]
lr = 0.02
""")
    assert "no arm or run 'yy'; did you mean 'y'" in cli("run", scout, *RUN_OPTIONS).stderr
    kl = {row["label"]: row["kl"] for row in cs.results(scout)}
    actual = cs.compare("x", "y")
    assert actual["method"] == "paired by seed" and "x-s2" in " ".join(actual["warnings"])
    expected = statistics.fmean(kl[f"y-s{seed}"] - kl[f"x-s{seed}"] for seed in (0, 1))
    assert actual["kl"]["difference"] == pytest.approx(expected)
    assert [row["seeds"] for row in cs.results(scout, by="arm")] == [1, 3, 2]
    assert "'typo'" in cli("compare", "x", "typo", code=2).stderr


def test_tables_have_the_settings_that_vary(scout_file, cli):
    scout = scout_file(
        "seeds = [0, 1]\n[[arms]]\nname = '=w{model.width}'\nsweep.model.width = [8, 16]"
    )
    cli("run", scout, *RUN_OPTIONS)
    table = cs.table(scout, draw="validation")
    assert list(table["model.width"]) == [8, 8, 16, 16] and "batch" not in table
    last = cs.curves(scout).query("step == 12")
    assert list(last["kl"]) == pytest.approx(list(table["kl"])) and "model.width" in last
    assert cli("results", scout, "--json")[0]["settings"]["model.width"] == 8

    text = cli("results", scout, "--by", "arm", "--csv", "--draw", "validation").stdout
    narrow, _ = csv.DictReader(io.StringIO(text))
    assert narrow["arm"] == "'=w8" and narrow["model.width"] == "8"
    assert float(narrow["kl"]) == pytest.approx(table["kl"][:2].mean())
    assert float(narrow["kl_sd"]) == pytest.approx(table["kl"][:2].std())


@pytest.mark.parametrize("name", ["arms.csv", "index.html"])
def test_report_never_touches_a_file_that_it_did_not_write(scout_file, cli, name):
    cli("run", scout := scout_file(), *RUN_OPTIONS)
    Path("out").mkdir()
    for custom in (name, "final-scores.png"):
        Path("out", custom).write_text("mine")
    assert name in cli("figures", scout, "--out", "out", "--no-png", code=2).stderr
    assert {path.read_text() for path in Path("out").glob("[!.]*")} == {"mine"}

    Path("out", name).unlink()
    for _ in range(2):
        cli("figures", scout, "--out", "out", "--no-png")
    assert Path("out/final-scores.png").read_text() == "mine"


def test_sample_replaces_only_a_file_of_contexts(cli):
    Path("notes.npz").write_text("mine")
    cli("sample", "--out", "notes.npz", code=2)
    assert Path("notes.npz").read_text() == "mine"
    for _ in range(2):
        cli("sample", "--out", "contexts.npz")
