import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import colorscout as cs
from colorscout import FinderSpec
from colorscout.launch.lr_finder import find_rate
from colorscout.launch.rate_search import search_rates, suggest_rate
from colorscout.model.interface import build_model
from colorscout.model.runtime import Runtime
from colorscout.model.weights import get_weights
from colorscout.training.miniature import MiniatureRuns
from helpers.specs import create_tiny_spec


def create_probe(best_rate, width=1.0, diverges_above=math.inf):
    """A gain of 0.5 at `best_rate`, falling off as a bell over `width` decades."""

    def run_probe(steps, rate):
        gain = 0.5 * math.exp(-((math.log10(rate / best_rate) / width) ** 2))
        return math.nan if rate > diverges_above else gain

    return run_probe


def find_suggestion(probe, run_steps=150, **limits):
    finder = FinderSpec(**limits)
    return suggest_rate(search_rates(probe, finder, run_steps), finder, run_steps)


def test_suggestion_for_known_curve():
    # A bell of width 2 has 90% of its height 2·sqrt(−ln 0.9) = 0.649 decades from its peak.
    suggestion, low, high, _ = find_suggestion(create_probe(0.02, width=2))
    assert (low, suggestion, high) == pytest.approx([0.02 / 4.46, 0.02, 0.02 * 4.46], rel=0.03)
    assert find_suggestion(create_probe(0.01, width=0.5))[:3] == (0.01, 0.00417, 0.024)


def test_run_32_times_as_long_gets_a_quarter_of_the_rate():
    assert find_suggestion(create_probe(0.01), run_steps=32 * 150).suggestion == 0.0025


@given(st.floats(-2.7, -1.6), st.floats(0.6, 2), st.sampled_from([0.1, 10]), st.booleans())
def test_suggestion_is_independent_of_range(power, width, factor, at_the_top):
    probe = create_probe(10**power, width)
    moved = find_suggestion(
        probe, **({"max": 10 * factor} if at_the_top else {"min": factor * 1e-5})
    )
    assert moved.suggestion == pytest.approx(find_suggestion(probe).suggestion, rel=0.03)


def test_range_off_the_grid_stays_inside_it():
    gains = search_rates(create_probe(0.01, 9), FinderSpec(min=2e-4, max=0.316), 150).gains
    assert (min(gains), max(gains)) == (-14, -2)  # 3.16e-4, and 0.316 as people write it
    assert find_suggestion(create_probe(0.01), min=2e-4, max=0.316) == find_suggestion(
        create_probe(0.01)
    )


@pytest.mark.parametrize(
    ("best_rate", "decades"), [(0.01, [-12, -8, -4]), (1e-4, [-20, -16, -12, -8])]
)
def test_first_sweep_stops_one_decade_past_the_peak(best_rate, decades):
    assert (
        sorted(search_rates(create_probe(best_rate), FinderSpec(), 150).coarse_indices) == decades
    )
    assert find_suggestion(create_probe(best_rate)).suggestion == best_rate


def test_divergence_stops_the_sweep():
    probe = create_probe(0.01, diverges_above=0.005)
    gains = search_rates(probe, FinderSpec(), 150).gains
    assert max(gains) == -8 and gains[-8] == -math.inf
    assert 0.001 < find_suggestion(probe).suggestion < 0.00316


@pytest.mark.parametrize(("run_steps", "expected"), [(40, 40), (599, 300), (10**6, 600)])
def test_probes_double_until_they_learn_enough_or_reach_the_runs_length(run_steps, expected):
    def run_probe(steps, rate):
        return create_probe(1 / steps)(steps, rate) * steps / 600

    search = search_rates(run_probe, FinderSpec(), run_steps)
    assert search.steps == expected
    assert max(search.gains, key=search.gains.get) == round(-4 * math.log10(expected))


@pytest.mark.parametrize(
    ("probe", "problem"),
    [
        (lambda steps, rate: math.nan, "even the lowest rate diverged"),
        (lambda steps, rate: 0.15 * create_probe(0.01)(steps, rate), "learned enough"),
        (lambda steps, rate: 0.5, "lowest rate is already near the best"),
        (create_probe(3e-6), "lower the minimum"),
        (create_probe(3), "raise the maximum"),
    ],
)
def test_uninformative_curve_gives_no_suggestion(probe, problem):
    suggestion = find_suggestion(probe)
    assert suggestion.suggestion is suggestion.low is None and problem in suggestion.problem


@pytest.mark.parametrize("optimizer", ["mixed-muon", "schedulefree:AdamWScheduleFree"])
def test_full_length_miniature_equals_run(tmp_path, optimizer):
    spec = create_tiny_spec(bare_until=False, optimizer=optimizer)
    cs.run(cs.Scout("s", [cs.ScoutRun("a", spec)]), tmp_path, threads=1, precision="float32")
    with Runtime().apply_torch_settings():
        miniatures = MiniatureRuns(spec, get_weights(build_model(spec)), 12, Runtime())
        miniatures.train_model(6, 0.5)
        _, model = miniatures.train_model(12, spec.build_schedule_tables()["lr"].max())
    torch.testing.assert_close(model.state_dict(), cs.load_model("a-s0", tmp_path).state_dict())


def test_probe_depends_on_its_rate_alone():
    narrow, wide = (
        find_rate(
            create_tiny_spec(), FinderSpec(min=low, max=high, steps=12), cs.Store(), Runtime()
        )["probes"]
        for low, high in [(0.01, 0.1), (0.001, 1e9)]
    )
    kls = {probe["lr"]: probe["kl"] for probe in wide}
    assert [kls[rate] for rate in (0.01, 0.1)] == [narrow[0]["kl"], narrow[-1]["kl"]]
    assert kls[max(kls)] == math.inf and max(kls) < 1e9


def test_lr_finder_has_no_side_effects(tmp_path):
    scout = cs.Scout("s", (cs.ScoutRun("a", create_tiny_spec()),))
    before = torch.get_num_threads(), torch.get_rng_state().tolist()

    def raise_error(steps, rate, kl):
        raise KeyboardInterrupt

    cs.run(scout, tmp_path / "alone", compiled=False)
    with pytest.raises(KeyboardInterrupt):
        cs.lr_find(scout, tmp_path / "after", FinderSpec(steps=4), threads=7, on_probe=raise_error)
    assert cs.lr_find(scout, tmp_path / "after", FinderSpec(steps=4)) == cs.lr_find(
        scout, tmp_path / "after", FinderSpec(steps=4)
    )
    assert (torch.get_num_threads(), torch.get_rng_state().tolist()) == before
    assert cs.plan(scout, tmp_path / "after")[0]["state"] == "new"
    cs.run(scout, tmp_path / "after", compiled=False)
    alone, after = (
        cs.Store(tmp_path / s).find("a-s0").get_weights_path() for s in ("alone", "after")
    )
    assert alone.read_bytes() == after.read_bytes()


def test_command_suggests_a_rate_that_a_run_then_uses(cli, scout_file):
    task = 'task = { ops = ["lighten"], replacement = 0, examples = 0 }'
    scout = scout_file(f'{task}\n[[arms]]\nname = "a"\n[[arms]]\nname = "b"')
    options = (
        "--only",
        "b",
        "--set",
        "batch=128",
        "--set",
        "steps=60",
        "--set",
        "model.depth=1",
        "--no-png",
    )
    finding = cli("lr-find", scout, *options, "--steps", 60, "--min", 1e-2, "--max", 10, "--json")
    assert finding["label"] == "b-s0" and finding["low"] < finding["suggestion"] < finding["high"]

    rate = finding["suggestion"]
    (row,) = cli("run", scout, *options, "--set", f"lr={rate}", "--set", "warmup=14", "--json")
    assert cs.Store().get_run(row["id"]).curve()[1]["lr"] == pytest.approx(rate)

    shown = cli("lr-find", scout, *options, "--steps", 4, "--min", 1e-9, "--max", 1e-8, code=1)
    assert "supports no suggestion" in shown.stdout
    assert "ten times min" in cli("lr-find", scout, "--min", 1, "--max", 0.1, code=2).stderr
