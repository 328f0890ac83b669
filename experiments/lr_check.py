"""Compare the LR finder with the sweeps of lr-check.toml, and print the table of its page.

python experiments/lr_check.py STORE
"""

import sys

import colorscout as cs

RUNTIME = {"threads": 1, "compiled": True}


def compare_with_sweep(round_number: int, store: str) -> str:
    """Return a row. The best rate is chosen on the validation draw, and scored on the test."""
    scout = cs.load_scout("lr-check").rounds(round_number)
    cs.run(scout, store, **RUNTIME)
    arms = cs.results(scout, store, by="arm", draw="validation")
    best_arm = min((arm for arm in arms if not arm["failed"]), key=lambda arm: arm["kl"])["arm"]
    (best,) = cs.results(scout.only(best_arm), store, by="arm")

    finding = cs.lr_find(scout, store, **RUNTIME)
    if finding["problem"]:
        return f"| {best_arm} | {finding['problem']} |"
    specs = [
        cs.RunSpec(**dict(run.spec) | {"lr": finding["suggestion"]})
        for run in scout.only(best_arm).runs
    ]
    trial = cs.Scout(f"lr-check-{round_number}", [cs.ScoutRun("suggested", spec) for spec in specs])
    cs.run(trial, store, **RUNTIME)
    (suggested,) = cs.results(trial, store, by="arm")
    cells = [
        f"`{best_arm.rpartition('-')[0]}`",
        "{suggestion:g} ({low:g} to {high:g})".format(**finding),
        f"{best['settings']['lr']:g}",
        *("{kl:.3f} ± {kl_sd:.3f}".format(**arm) for arm in (suggested, best)),
        f"{suggested['kl'] / best['kl'] - 1:+.1%}",
    ]
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    for number in sorted({run.round for run in cs.load_scout("lr-check").runs}):
        print(compare_with_sweep(number, sys.argv[1]), flush=True)
