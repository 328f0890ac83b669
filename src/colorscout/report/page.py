"""A scout's report: one HTML page, with each figure's data and pictures beside it."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd
from plotly.offline import get_plotlyjs

from colorscout.config.evaluation import parse_draw
from colorscout.config.scout import matches_glob
from colorscout.errors import UserError, format_suggestion
from colorscout.files import to_csv
from colorscout.formatting import format_count
from colorscout.report import images
from colorscout.report.data import ReportData, load_report_data
from colorscout.report.figures.style import (
    THEMES,
    WIDTH,
    Figure,
    escape_label,
    get_arm_colors,
    resize_layout,
)
from colorscout.report.output_directory import PAGE_FILENAME, SIGNATURE, ReportDirectory
from colorscout.report.sections import Section, build_sections
from colorscout.report.table import Table
from colorscout.report.verdict import build_verdict
from colorscout.store.store import DEFAULT_STORE, ScoutLike, Store

MIN_WIDTH, MAX_WIDTH = 300, 4000
LAYOUT_WIDTHS = (320, 480, 660, 860, WIDTH)  # the page stretches the nearest one below its own


@dataclass(frozen=True)
class Report:
    page: Path
    figures: dict[str, Figure]  # by name; each has its `plot`, `data` and `caption`
    missing: list[str]  # what is not in the report, in sentences
    export_error: str | None  # why the pictures could not be drawn


def figures(
    scout: ScoutLike,
    store: str | Path = DEFAULT_STORE,
    out: str | Path | None = None,
    *,
    png: bool = True,
    formats: Sequence[str] = ("png",),
    width: int = WIDTH,
    only: Sequence[str] = (),
    on: str | None = None,
    draw: str = "test",
    on_stage: Callable[[str], None] = lambda text: None,
) -> Report:
    """Write the report of the finished part of `scout` to `out`, by default in the store.

    Images are `width` pixels wide, in each of `formats`; `png=False` omits that format. With
    `only`, they are drawn only of the figures that match one of those names or globs. Scores are
    on `draw`, under the evaluation `on`. `on_stage` gets a description of each stage of the work.
    """
    suffixes = _parse_formats(formats, png)
    if not MIN_WIDTH <= width <= MAX_WIDTH:
        raise UserError(f"a width of {width} pixels is not between {MIN_WIDTH} and {MAX_WIDTH}")
    draw = parse_draw(draw)
    parts = load_report_data(scout, store, on, draw, on_stage)
    path = (
        Path(out).expanduser() if out else Store(store).get_report_directory(parts[0].manifest.key)
    )
    if not out and (on or draw != "test"):  # so that the scout's main report is not replaced
        path = path / Store(store).get_report_directory(f"{on or 'own'}-{draw}").name
    directory = ReportDirectory(path)

    with images.start_exporter(is_enabled=bool(suffixes)) as export_plots:
        sections = build_sections(parts, on_stage)
        items = [item for section in sections for item in section.items]
        figures_by_name = {item.name: item for item in items if isinstance(item, Figure)}
        plots = {
            name: json.loads(figure.plot.to_json()) for name, figure in figures_by_name.items()
        }
        csv_files = {f"{item.name}.csv": _to_csv_bytes(item) for item in items}
        exports = {
            f"{name}.{suffix}": _apply_export_layout(plots[name], width)
            for name in _select_figures(list(plots), only)
            for suffix in suffixes
        }
        directory.check_writable([PAGE_FILENAME, *csv_files, *exports])
        if exports:
            on_stage(f"exporting {format_count(len(exports), 'picture')}")
        image_files, export_error = export_plots(exports) if exports else ({}, None)
    missing = [sentence for data in parts for sentence in data.missing]
    page = _render_page(parts, sections, plots, set(image_files), missing)
    directory.replace_files(csv_files | image_files | {PAGE_FILENAME: page.encode()})
    return Report(path / PAGE_FILENAME, figures_by_name, missing, export_error)


def _parse_formats(formats: Sequence[str], png: bool) -> list[str]:
    names = formats.replace(",", " ").split() if isinstance(formats, str) else formats
    for name in (kinds := dict.fromkeys(name.lower().lstrip(".") for name in names)):
        if name not in images.FORMATS:
            raise UserError(
                f"there is no format {name!r}; {format_suggestion(name, images.FORMATS)}"
            )
    return [kind for kind in kinds if png or kind != "png"]


def _select_figures(names: list[str], globs: Sequence[str]) -> list[str]:
    texts = [globs] if isinstance(globs, str) else globs
    globs = [
        re.sub(r"\.(png|svg|pdf)$", "", g) for text in texts for g in re.findall(r"[^,\s]+", text)
    ]
    for glob in globs:
        if not matches_glob(glob, *names):
            raise UserError(f"the report has no figure {glob!r}; {format_suggestion(glob, names)}")
    return [name for name in names if not globs or any(matches_glob(g, name) for g in globs)]


def _apply_export_layout(plot: dict[str, Any], width: int) -> dict[str, Any]:
    layout = resize_layout(plot["layout"], width) | {"template": THEMES["light"], "width": width}
    return plot | {"layout": layout}


def _render_page(
    parts: list[ReportData],
    sections: list[Section],
    plots: dict[str, Any],
    pictures: set[str],
    missing: list[str],
) -> str:
    def read_resource(name: str) -> str:
        return files(__package__).joinpath(name).read_text(encoding="utf-8")

    template = jinja2.Template(
        read_resource("page.html"), autoescape=True, undefined=jinja2.StrictUndefined
    )
    return template.render(
        title=parts[0].title,
        verdicts=list(map(build_verdict, parts)),
        curve_arms={
            arm: list(rows["label"].unique())
            for data in parts
            if len(data.curves)
            for arm, rows in data.curves.groupby("arm", sort=False)
        },
        is_color_task=[data.is_color_task for data in parts],
        missing=missing,
        sections=sections,
        plots=plots,
        layouts={
            name: {w: resize_layout(p["layout"], w) for w in LAYOUT_WIDTHS}
            for name, p in plots.items()
        },
        colors={arm: color for data in parts for arm, color in get_arm_colors(data).items()},
        literal=escape_label,
        pictures=pictures,
        formats=images.FORMATS,
        themes=THEMES,
        width=WIDTH,
        signature=SIGNATURE,
        style=read_resource("page.css"),
        script=read_resource("page.js"),
        plotly=get_plotlyjs(),
    )


def _to_csv_bytes(item: Table | Figure) -> bytes:
    data = item.data if isinstance(item, Figure) else pd.DataFrame(item.records, dtype=object)
    return to_csv(
        data.columns, data.astype(object).where(data.notna(), None).to_numpy().tolist()
    ).encode()
