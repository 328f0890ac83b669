"""What the report of a sequence task opens with: the KL in one sentence, and the arms in order."""

from collections.abc import Iterator
from operator import itemgetter

import pandas as pd

from colorscout.formatting import format_count
from colorscout.report.summary import create_arm_table, format_failures
from colorscout.report.table import Table, create_number_formatter
from colorscout.scoring.types import EEM_KEYS
lazy from colorscout.report.data import ReportData


def format_sequence_headline(report: ReportData) -> str:
    """Return the best arm's scores; or with several tasks, the range of the arms' KLs."""
    if not (rows := report.arm_rows):
        return f"None of its {format_count(len(report.members), 'run')} has finished."
    failures = format_failures(report)
    if (task_count := report.done["task"].nunique()) > 1:
        lowest, highest = (choose(rows, key=itemgetter("kl")) for choose in (min, max))
        return (
            f"The arms are scored on {task_count} different tasks, so none is the best. Their KL "
            f"from Bayes ranges from {lowest['kl']:.5f} ({lowest['arm']}) to {highest['kl']:.5f} "
            f"({highest['arm']}).{failures}"
        )
    if (best := rows[0])["failed"]:
        return f"No arm finished in all of its seeds, so none is the best.{failures}"
    return (
        f"On {report.done['task'][0]}, the {'best' if rows[1:] else 'only finished'} arm is "
        f"{best['arm']}, with a KL from Bayes of {best['kl']:.5f}. Its loss is {best['loss']:.5f}, "
        f"and Bayes's is {best['bayes_loss']:.5f}."
        + " Its seeds were screened, which flatters it." * best["screened"]
        + failures
    )


def build_loss_table(report: ReportData) -> Iterator[Table]:
    """Yield the table of each arm's KL, and its loss beside Bayes's."""
    if not report.arm_rows:
        return
    data = pd.DataFrame(report.arm_rows).drop(
        columns=["settings", "eem_sd", "passed", *EEM_KEYS], errors="ignore"
    )
    titles = {"kl": "KL", "loss": "loss", "bayes_loss": "Bayes loss"}
    columns = {title: create_number_formatter(key, 5) for key, title in titles.items()}
    yield create_arm_table(report, data, columns, unit=", in nats a token")
