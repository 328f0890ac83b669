"""Figures as PNG, SVG and PDF.

Kaleido drives a browser, which may be missing or may hang. So it runs in another process: this
module, as a program, which reads the figures as JSON.
"""

import asyncio
import json
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen, TimeoutExpired
from typing import Any

lazy from kaleido import Kaleido

from colorscout.files import glob_non_hidden, write_bytes

FORMATS = ("png", "svg", "pdf")
EXPORTER = [sys.executable, "-P", "-m", "colorscout.report.images"]
STARTUP_TIMEOUT, TIMEOUT_PER_FIGURE = 20, 2
PNG_SCALE = 2

type Plots = dict[str, dict[str, Any]]  # by the name of the file to draw
type Export = Callable[[Plots], tuple[dict[str, bytes], str | None]]  # and why any is missing


@contextmanager
def start_exporter(is_enabled: bool) -> Iterator[Export]:
    """Start the browser, and yield a function that exports plots once they are ready."""
    if not (is_enabled and find_spec("kaleido")):
        yield lambda plots: ({}, "they need kaleido (pip install kaleido), and Chrome or Chromium")
        return

    def export_plots(plots: Plots) -> tuple[dict[str, bytes], str | None]:
        limit, cause = STARTUP_TIMEOUT + TIMEOUT_PER_FIGURE * len(plots), None
        try:
            error_output, _ = process.communicate(json.dumps(plots), timeout=limit)
        except TimeoutExpired:
            cause = f"the browser had not finished after {limit} s"
        if process.returncode:
            detail = " ".join(error_output.split()) or f"exit status {process.returncode}"
            cause = f"kaleido could not draw them with Chrome or Chromium ({detail})"
        return {
            path.name: path.read_bytes() for path in glob_non_hidden(Path(output_directory), "*")
        }, cause

    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as output_directory,
        Popen(
            [*EXPORTER, output_directory], text=True, stdin=PIPE, stdout=PIPE, stderr=DEVNULL
        ) as process,
    ):
        try:
            yield export_plots
        finally:
            process.kill()


async def _render_plots(directory: Path) -> None:
    class Browser(Kaleido):  # type: ignore[misc]
        async def _return_kaleido_tab(self, tab: object) -> None:
            """Reuse the tab as it is. Loading plotly anew takes longer than most figures do."""
            await self.tabs_ready.put(tab)

    async def render_plot(name: str, plot: dict[str, Any]) -> None:
        suffix = Path(name).suffix[1:]
        options = {"format": suffix, "scale": PNG_SCALE if suffix == "png" else 1}
        write_bytes(directory / name, await browser.calc_fig(plot, options))

    async with Browser(n=2, mathjax=False) as browser:  # MathJax would come from the network
        plots: Plots = await asyncio.to_thread(json.load, sys.stdin)
        await asyncio.gather(*(render_plot(name, plot) for name, plot in plots.items()))


if __name__ == "__main__":
    try:
        asyncio.run(_render_plots(Path(sys.argv[1])))
    except Exception as error:
        print(f"{type(error).__name__}: {error}")
        sys.exit(1)
