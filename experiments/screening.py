"""Replay the runs of screening.toml under three policies, each of which costs four short runs.

python experiments/screening.py results
"""

import sys

import numpy as np
import pandas as pd

import colorscout as cs

POINTS = (400, 800)  # steps; at each, the worse half stops
POOLS, TRIALS = 2000, 500  # resamplings of the pool; and on each, replays of a policy


def find_best(runs: np.ndarray, kl: np.ndarray, count: int) -> np.ndarray:
    """Of each row of runs, those with the lowest KL."""
    return np.take_along_axis(runs, kl[runs].argsort(axis=-1)[..., :count], axis=-1)


def replay_screening(store: str) -> pd.DataFrame:
    """Choices see only the validation draw. Each policy's mean on the test draw has an interval."""
    test = cs.table("screening", store)
    at_end = cs.table("screening", store, draw="validation")["kl"].to_numpy()
    curves = cs.curves("screening", store).pivot(index="label", columns="step", values="kl")
    first, second = (curves.loc[test["label"], step].to_numpy() for step in POINTS)

    rng = np.random.default_rng(0)

    def starts(
        arm: str, count: int
    ) -> np.ndarray:  # (pools, trials, count); pool 0 is the real one
        runs = np.flatnonzero(test["arm"] == arm)
        pools = np.vstack([runs, rng.choice(runs, (POOLS, len(runs)))])
        return pools[:, rng.integers(len(runs), size=(TRIALS, count))]

    eight = starts("short", 8)
    chosen = {
        "one short run, at a quarter of the cost": eight[..., :1],
        "the best of 4 restarts": find_best(eight[..., :4], at_end, 1),
        "screening 8 seeds": find_best(find_best(find_best(eight, first, 4), second, 2), at_end, 1),
        "one run 4 times as long": starts("long", 1),
    }
    rows = []
    for measure in ("eem", "kl"):
        means = {name: test[measure].to_numpy()[i].mean((1, 2)) for name, i in chosen.items()}
        _, restarts, screening, long = means.values()
        means["screening minus restarts"] = screening - restarts
        means["screening minus the long run"] = screening - long
        for name, values in means.items():
            rows.append((name, measure, values[0], *np.quantile(values[1:], [0.025, 0.975])))
    return pd.DataFrame(rows, columns=["policy", "measure", "mean", "low", "high"])


if __name__ == "__main__":
    print(replay_screening(sys.argv[1]).round(3).to_string(index=False))
