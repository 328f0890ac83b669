"""The one measurement across several predictors. It reads their tables, and needs no torch."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

MIN_PREDICTORS = 3  # any two points lie on a line


def leak_correlation(analyses: Mapping[str, Mapping[str, pd.DataFrame]]) -> pd.DataFrame:
    """Return the EEM, the KL and the `leak` of each named result of `analyze`.

    Every row also has Pearson's `r` of leak with EEM, which is NaN if either is constant.
    """

    def compute_mean(table: pd.DataFrame, column: str) -> float:
        return float(np.average(table[column].astype(float), weights=table["contexts"]))

    rows = [
        (
            name,
            *(compute_mean(t["gap_by_band"], c) for c in ("eem", "kl")),
            compute_mean(leak, "other_ops"),
        )
        for name, t in analyses.items()
        if len(leak := t["leak_by_op"])
    ]
    table = pd.DataFrame(rows, columns=["run", "eem", "kl", "leak"])
    varies = len(table) >= MIN_PREDICTORS and (table[["eem", "leak"]].std() > 1e-12).all()
    return table.assign(r=table["leak"].corr(table["eem"]) if varies else np.nan)
