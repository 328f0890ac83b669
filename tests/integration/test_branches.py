"""Runs that pause, branch, go on, and are screened."""

import pandas as pd
import pytest

import colorscout as cs
from colorscout import UserError
from helpers.specs import IN_PROCESS, RUN_OPTIONS, TINY_TOML, read_weight_file

TRUNK = "[[arms]]\nname = 'trunk'\n"


def format_branch(name, start, more=""):
    return f"[[arms]]\nname = '{name}'\nround = 2\nstart = {start}\n{more}\n"


def test_branch_that_changes_nothing_ends_with_the_trunks_weights(
    scout_file, tmp_path, steps_taken
):
    arms = TRUNK + format_branch("same", "{ run = 'trunk-s{seed}', at = 5 }")
    arms += format_branch("cooler", "{ run = 'trunk-s0', at = 0.5 }", "lr = 0.001")
    rows = cs.run(scout_file(arms), tmp_path, **IN_PROCESS)
    assert len(steps_taken) == 12 + 7 + 6
    trunk, same, cooler = (read_weight_file(tmp_path, row["label"]) for row in rows)
    assert trunk == same != cooler
    assert rows[0]["id"] == cs.load_scout(scout_file(TRUNK)).runs[0].spec.id


def test_state_that_the_trunk_did_not_keep_is_trained_again(scout_file, tmp_path, steps_taken):
    cs.run(scout_file(TRUNK), tmp_path, **IN_PROCESS)
    cs.run(
        scout_file(TRUNK + format_branch("late", "{ run = 'trunk-s0', at = 7 }")),
        tmp_path,
        **IN_PROCESS,
    )
    assert len(steps_taken) == 12 + 7 + 5
    assert read_weight_file(tmp_path, "late-s0") == read_weight_file(tmp_path, "trunk-s0")


def test_branch_extends_finished_run(scout_file, tmp_path, steps_taken):
    (tmp_path / "flat.csv").write_text("STEP,lr\n0,1\n10,1\n")
    flat = "schedule = 'flat.csv'\nnoise_ramp = false\nop_weights = false\nbare_until = false\n"
    cs.run(scout_file(flat + TRUNK), tmp_path, **IN_PROCESS)
    arms = (
        TRUNK
        + format_branch("more", "'trunk-s0'", "steps = 20")
        + "[[arms]]\nname = 'whole'\nsteps = 20"
    )
    cs.run(scout_file(flat + arms), tmp_path, **IN_PROCESS)
    assert len(steps_taken) == 12 + 8 + 20
    assert read_weight_file(tmp_path, "more-s0") == read_weight_file(tmp_path, "whole-s0")


@pytest.mark.parametrize(
    ("start", "more", "message"),
    [
        ("{ run = 'trunk-s0', at = 13 }", "steps = 20", "13"),
        ("'trunk-s0'", "", "steps"),
        ("{ run = 'trunk-s0', at = 3 }", "model.width = 32", "model"),
        ("'trank-s0'", "", "did you mean 'trunk-s0'"),
    ],
)
def test_invalid_branch_is_refused(scout_file, start, more, message):
    with pytest.raises(UserError, match=message):
        cs.load_scout(scout_file(TRUNK + format_branch("b", start, more)))


def test_until_pauses_and_next_run_resumes(scout_file, cli, steps_taken):
    scout = scout_file()
    for until, step in ((0.25, 3), (7, 7), (4, 7)):
        cli("run", scout, "--until", until, *RUN_OPTIONS)
        assert cs.Store().find("tiny-s0").step == len(steps_taken) == step
    cli("run", scout, *RUN_OPTIONS)
    cli("run", scout, "--store", "whole", *RUN_OPTIONS)
    assert read_weight_file("runs", "tiny-s0") == read_weight_file("whole", "tiny-s0")
    paused, whole = (cs.curves(scout, store)["train_loss"] for store in ("runs", "whole"))
    assert list(paused) == list(whole)


def test_evaluation_change_retrains_only_for_missing_weights(scout_file, tmp_path, steps_taken):
    scout = scout_file()
    (first,) = cs.run(scout, tmp_path, **IN_PROCESS)
    scout.write_text(scout.read_text().replace("contexts = 4, records = 4", "contexts = 9"))
    (more,) = cs.run(scout, tmp_path, **IN_PROCESS)
    contexts = cs.held_out(cs.TaskSpec(), 9)
    expected = cs.score(contexts, cs.predict(cs.load_model("tiny-s0", tmp_path), contexts))
    assert more["kl"] == pytest.approx(expected["kl"]) and more["kl"] != first["kl"]
    assert more["id"] == first["id"] and len(steps_taken) == 12

    cs.run(scout_file("[evaluations.half]\nstep = 0.5"), tmp_path, **IN_PROCESS)
    assert len(steps_taken) == 12 + 6 and cs.load_model("tiny-s0", tmp_path, step=6.0)


SCREENED = "seeds = [0, 1, 2, 3]\nscreen = { at = [0.25, 0.5], keep = 0.5 }"


@pytest.fixture(scope="module")
def unscreened(tmp_path_factory):
    """The seeds that should be alive after each point, from curves that were never screened."""
    store = tmp_path_factory.mktemp("whole")
    (scout := store / "tiny.toml").write_text(TINY_TOML + SCREENED.partition("\n")[0])
    cs.run(scout, store, **IN_PROCESS)
    kl = cs.curves(scout, store).set_index(["step", "seed"])["kl"]
    two = list(kl[3].nsmallest(2).index)
    return store, two, kl[6][two].idxmin()


def test_screening_stops_the_worse_runs(unscreened, scout_file, cli, steps_taken):
    whole, two, best = unscreened
    scout = scout_file(SCREENED)
    assert sum(row["steps_left"] for row in cs.plan(scout)) == pytest.approx(24, abs=2)
    steps_taken.clear()
    assert "stopped by screening at step 3" in cli("run", scout, *RUN_OPTIONS).stderr
    expected = [12 if seed == best else 6 if seed in two else 3 for seed in range(4)]
    assert [steps_taken.count(seed) for seed in range(4)] == expected
    assert [row["state"] for row in cs.plan(scout)].count("stopped") == 3
    assert read_weight_file("runs", f"tiny-s{best}") == read_weight_file(whole, f"tiny-s{best}")

    loser = f"tiny-s{expected.index(3)}"
    cli("run", scout, "--only", loser, *RUN_OPTIONS)
    assert read_weight_file("runs", loser) == read_weight_file(whole, loser)


@pytest.mark.parametrize("after", [1, 5, 7])
def test_screening_is_safe_to_interrupt(unscreened, scout_file, tmp_path, after):
    scout, points = scout_file(SCREENED), []

    def raise_interrupt(event):
        points.extend([event] if event.row else [])
        if len(points) == after:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cs.run(scout, tmp_path, report=raise_interrupt, **IN_PROCESS)
    assert [row["seed"] for row in cs.run(scout, tmp_path, **IN_PROCESS)] == [unscreened[2]]


def test_comparison_says_that_seeds_were_screened(scout_file, tmp_path):
    arms = "seeds = [0, 1, 2]\n[[arms]]\nname = 'a'\n[[arms]]\nname = 'b'\nlr = 0.02\n"
    cs.run(scout_file(arms + "screen = { at = 5, keep = 0.6 }"), tmp_path, **IN_PROCESS)
    actual = cs.compare("a", "b", tmp_path)
    assert any("not a random sample" in warning for warning in actual["warnings"])


def test_plan_includes_the_steps_that_a_trunk_must_train_again(scout_file, tmp_path, steps_taken):
    cs.run(scout_file(TRUNK), tmp_path, **IN_PROCESS)
    arms = TRUNK + format_branch("b{start.at}", "{ run = 'trunk-s0' }", "sweep.start.at = [4, 10]")
    rows = cs.plan(scout_file(arms), tmp_path)
    assert [row["steps_left"] for row in rows] == [10, 8, 2] and rows[0]["modal_dollars"] > 0
    steps_taken.clear()
    cs.run(scout_file(arms), tmp_path, **IN_PROCESS)
    assert len(steps_taken) == 10 + 8 + 2


def test_branch_cost_includes_trunk_and_totals_count_it_once(scout_file, tmp_path):
    scout = scout_file(TRUNK + format_branch("b", "{ run = 'trunk-s0', at = 9 }", "batch = 4"))
    trunk_row, branch_row = cs.run(scout, tmp_path, **IN_PROCESS)
    trunk, custom = (cs.Store(tmp_path).find(label) for label in ("trunk-s0", "b-s0"))
    trunk_seconds, branch_seconds = trunk.curve()[3]["seconds"], custom.read_result()["seconds"]
    assert branch_row["seconds"] == pytest.approx(trunk_seconds + branch_seconds)
    assert (trunk_row["lines"], branch_row["lines"]) == (12 * 8, 9 * 8 + 3 * 4)
    assert cs.curves(scout, tmp_path).query("arm == 'b'")["seconds"].min() > trunk_seconds
    rounds = pd.read_csv(cs.figures(scout, tmp_path, png=False).page.with_name("rounds.csv"))
    assert rounds["seconds"].tolist() == pytest.approx([trunk_row["seconds"], branch_seconds])


def test_evaluation_before_a_branch_starts_is_of_its_trunk(scout_file, tmp_path, steps_taken):
    arms = TRUNK + format_branch("b", "{ run = 'trunk-s0', at = 10 }", "lr = 0.001")
    scout = scout_file(arms + "[evaluations.half]\nstep = 0.5")
    assert [row["steps_left"] for row in cs.plan(scout, tmp_path)] == [12, 2]
    cs.run(scout, tmp_path, **IN_PROCESS)
    trunk, custom = cs.results(scout, tmp_path, on="half")
    assert len(steps_taken) == 14 and (custom["steps"], custom["lines"]) == (6, 6 * 8)
    assert (custom["kl"], custom["seconds"]) == (trunk["kl"], trunk["seconds"])


@pytest.mark.parametrize("setting", ["body_seed = 5", "embedding_seed = 5", "embedding_offset = 2"])
def test_setting_of_the_initial_weights_is_refused_in_a_branch_alone(scout_file, setting):
    start = "{ run = 'trunk-s0', at = 3 }"
    assert (
        len(cs.load_scout(scout_file(f"{setting}\n{TRUNK}{format_branch('b', start)}")).runs) == 2
    )
    with pytest.raises(UserError, match="has no effect in a branch"):
        cs.load_scout(scout_file(TRUNK + format_branch("b", start, setting)))


@pytest.mark.parametrize("failing_step", [0, 4])  # in the dry run, or after it
def test_screening_continues_without_a_run_that_has_an_error(scout_file, tmp_path, failing_step):
    (tmp_path / "clock.csv").write_text("STEP,lr,check.step::linear\n0,1,0\n12,1,12")
    (tmp_path / "mine.py").write_text(
        "def check(x, step, limit):\n    assert step < limit\n    return 0"
    )
    scout = scout_file(f"""schedule = 'clock.csv'
[[arms]]
name = 'limit{{losses.check.limit}}'
losses.check.use = 'mine.py:check'
sweep.losses.check.limit = [{failing_step}, 20, 21, 22]
screen = {{ at = 6 }}
""")
    with pytest.raises(
        UserError, match=rf"^limit{failing_step}-s0 is unfinished: .*AssertionError: $"
    ):
        cs.run(scout, tmp_path, **IN_PROCESS)
    assert [row["state"] for row in cs.plan(scout, tmp_path)][1:] == ["done", "done", "stopped"]


def test_screening_ranks_scores_from_the_same_contexts(unscreened, scout_file, tmp_path):
    scout = scout_file(SCREENED)
    text = scout.read_text()
    scout.write_text(text.replace("contexts = 4", "contexts = 4, curve_contexts = 1"))
    cs.run(scout, tmp_path, until=3, **IN_PROCESS)
    scout.write_text(text)
    assert [row["seed"] for row in cs.run(scout, tmp_path, **IN_PROCESS)] == [unscreened[2]]
    assert sorted(cs.curves(scout, tmp_path).query("step == 6")["seed"]) == sorted(unscreened[1])

    scout_file("[[arms]]\nname = 'k{task.examples}'\nsweep.task.examples = [1, 2]\nscreen.at = 6")
    with pytest.raises(UserError, match="screening would rank KLs on different contexts"):
        cs.run(scout, tmp_path, **IN_PROCESS)
