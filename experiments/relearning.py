"""Count the steps that each run of `routing` needs to learn `difference`, and to relearn it.

Usage: python experiments/relearning.py STORE
"""

import sys

import pandas as pd

import colorscout as cs

EEM, KL = "eem_difference", "kl_difference"
RECOVERED_SHARE = 0.9  # of the op's EEM at the end of the first round


def count_steps(curve: pd.DataFrame, threshold: float) -> float:
    """Return the steps from the start of `curve` to its first EEM of `threshold`, or NaN."""
    return curve["step"][curve[EEM] >= threshold].min() - curve["step"].min()


def summarize_relearning(store: str) -> pd.DataFrame:
    """Return a row for each finished run of the first round, from the curves in `store`."""
    finished = [row["label"] for row in cs.results("routing", store)]
    curves = dict(iter(cs.curves("routing", store).groupby("label")))
    rows = []
    for label in (label for label in finished if not label.startswith("relearn-")):
        last = curves[label].iloc[-1]
        threshold = RECOVERED_SHARE * last[EEM]
        row = {"run": label, "eem": last[EEM], "kl": last[KL]}
        row["steps_to_learn"] = count_steps(curves[label], threshold)
        if f"relearn-{label}" in finished:
            curve = curves[f"relearn-{label}"]
            row |= {"removed_eem": curve[EEM].iloc[0], "removed_kl": curve[KL].iloc[0]}
            row["steps_to_relearn"] = count_steps(curve, threshold)
        rows.append(row)
    return pd.DataFrame(rows)


if __name__ == "__main__":
    print(summarize_relearning(sys.argv[1]).round(3).to_string(index=False))
