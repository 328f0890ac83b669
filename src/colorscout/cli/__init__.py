"""The command line: it parses arguments, calls the library and prints.

Whatever needs torch is imported lazily, so that `--help` and reading the store stay quick.
"""

import io
import sys
from typing import Any

import click

from colorscout.cli import (
    bench,
    comparison,
    lr_finder,
    prune,
    remote,
    report,
    schedule,
    scoring,
    scouts,
    task,
)
from colorscout.errors import describe_expected_error
from colorscout.version import __version__


class _UsageError(click.ClickException):
    exit_code = 2


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def main(self, *args: Any, **kwargs: Any) -> Any:
        for stream in (sys.stdout, sys.stderr):  # a console may lack ρ, or the lines of a table
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(errors="replace")
        return super().main(*args, **kwargs)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly when a reader such as `head` leaves
        except Exception as error:
            if (message := describe_expected_error(error)) is None:
                raise
            raise _UsageError(message) from None


@click.group(
    cls=_Commands,
    commands=[
        scouts.run,
        scouts.plan,
        scouts.results,
        report.figures,
        prune.prune,
        lr_finder.lr_find,
        remote.submit,
        remote.status,
        remote.logs,
        remote.fetch,
        remote.cancel,
        scoring.score,
        scoring.predict,
        scoring.export,
        comparison.compare,
        task.sample,
        task.ceiling,
        task.explain,
        schedule.schedule,
        bench.bench,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__)
def main() -> None:
    """Train tiny transformers on in-context tasks, and score them against exact Bayes."""
