"""The report in a real browser."""

import re
import shutil
from dataclasses import replace

import pytest
from playwright.sync_api import sync_playwright

import colorscout as cs
from helpers.reports import CHROMIUM, EVERY_FIGURE, HOSTILE, needs_browser

pytestmark = needs_browser

# Each text of a plot that sticks out of it, and each two tick labels of one axis that overlap.
FAULTS = """plot => {
  const frame = plot.getBoundingClientRect(), box = (text) => text.getBoundingClientRect();
  const texts = [...plot.querySelectorAll("text")].filter((text) => box(text).width);
  const outside = texts.filter((text) => box(text).left < frame.left - 1
    || box(text).right > frame.right + 1 || box(text).bottom > frame.bottom + 1);
  const ticks = texts.filter((text) => /^x\\d*tick/.test(text.parentNode.getAttribute("class"))
    && !/rotate\\((?!0,)/.test(text.getAttribute("transform")));
  const crowded = ticks.filter((a) => ticks.some((b) => a !== b && box(a).top === box(b).top
    && box(a).left <= box(b).left && box(b).left < box(a).right - 1));
  return [...outside, ...crowded].map((text) => text.textContent);
}"""


@pytest.fixture(scope="module")
def reports(tmp_path_factory, trained_smoke_store):
    store = shutil.copytree(trained_smoke_store, tmp_path_factory.mktemp("page") / "runs")
    scout = cs.load_scout("smoke")
    runs = tuple(replace(run, arm=HOSTILE) if run.arm == "muon" else run for run in scout.runs)
    scouts = scout, cs.Scout("hostile", runs, title=HOSTILE)
    return [cs.run(item, store, jobs=1) and cs.figures(item, store, png=False) for item in scouts]


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def page(browser):
    requests, complaints = [], []
    page = browser.new_page(viewport={"width": 1440, "height": 800}, color_scheme="light")
    page.set_default_timeout(120_000)
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", complaints.append)
    yield page
    page.close()
    assert complaints == [] and all(url.startswith(("file:", "blob:")) for url in requests)


def wait_for_plot(page, name, theme="light"):
    page.locator(f"#{name} .plot").scroll_into_view_if_needed()
    page.wait_for_selector(f"#{name} .plot[data-drawn={theme}]")
    return page.locator(f"#{name} .plot")


def test_page_shows_summary_and_lazy_loads_figures(page, reports):
    page.goto(reports[0].page.as_uri())
    arms = cs.results("smoke", reports[0].page.parents[2], by="arm", draw="validation")
    best = min(arms, key=lambda row: row["kl"])["arm"]
    assert best in page.inner_text("#answer") and "KL" in page.inner_text("#answer")
    assert page.locator("#arms td").first.inner_text() == best
    table = page.locator("#arms table").bounding_box()
    assert table["y"] + table["height"] < 800
    wait_for_plot(page, "final-scores")
    assert page.locator("#cubes-by-op svg").count() == 0


@pytest.mark.parametrize("width", [1440, 700, 375])
def test_no_figure_is_clipped(page, reports, width):
    page.goto(reports[0].page.as_uri())
    wait_for_plot(page, "final-scores")
    page.set_viewport_size({"width": width, "height": 800})
    page.wait_for_timeout(200)
    for name in sorted(EVERY_FIGURE - {"lr-finder"}):
        plot = wait_for_plot(page, name)
        assert plot.locator(":is(.point, .js-line, .hm image)").count(), name
        assert plot.evaluate(FAULTS) == [], name
        assert len(plot.get_attribute("aria-label")) > 40
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def list_legend_runs(page, name):
    names = wait_for_plot(page, name).locator(".legendtext").all_text_contents()
    return [name for name in names if "-s" in name]


def download_svg(page, name):
    with page.expect_download() as download:
        page.locator(f"#{name} figcaption").get_by_text("SVG", exact=True).click()
    return download.value.path().read_text()


def test_one_filter_hides_runs_from_every_curve_and_export(page, reports):
    page.goto(reports[0].page.as_uri())
    page.click("#filter summary")
    page.uncheck("#filter input[value=muon-s1]")
    assert list_legend_runs(page, "curves") == ["muon-s0", "adam-s0", "adam-s1"]
    assert page.inner_text("#filter output") == "3 of 4 runs"
    svg = download_svg(page, "curves")
    assert "muon-s0" in svg and "muon-s1" not in svg

    page.get_by_text("only adam").click()
    page.locator("#curves-round-1").scroll_into_view_if_needed()
    page.click("#curves-round-1 [data-show-all]")  # which is visible only in an empty figure
    assert list_legend_runs(page, "curves-round-1") == ["muon-s0", "muon-s1"]


def test_filter_agrees_with_the_figures_after_back(page, reports):
    page.goto(reports[0].page.as_uri())
    page.click("#filter summary")
    page.uncheck("#filter input[value=muon-s1]")
    page.goto(reports[1].page.as_uri())
    page.go_back()
    checked = page.locator("#filter input:checked").evaluate_all("all => all.map(x => x.value)")
    assert list_legend_runs(page, "curves") == checked


def test_printing_draws_every_figure_without_scrolling(page, reports):
    page.goto(reports[0].page.as_uri())
    # This listener runs right after the page's own, as the browser takes its snapshot.
    page.evaluate(
        """addEventListener("beforeprint", () => window.blank =
        [...document.querySelectorAll(".plot")]
        .filter((plot) => !plot.querySelector(".point, .js-line, .hm image")).length)"""
    )
    page.pdf()
    assert page.evaluate("window.blank") == 0


def test_phone_scrolls_over_plots_and_keeps_names_beside_numbers(browser, reports):
    page = browser.new_page(viewport={"width": 375, "height": 700}, has_touch=True, is_mobile=True)
    page.goto(reports[0].page.as_uri())
    name = page.locator("#arms td").first
    left = name.bounding_box()["x"]
    page.locator("#arms .scroller").evaluate("element => element.scrollLeft = 200")
    assert name.bounding_box()["x"] == left and page.is_visible("#arms .scroll-note")
    cells = wait_for_plot(page, "op-confusion").locator(".heatmap-label text")
    assert cells.first.evaluate("text => parseFloat(text.style.fontSize)") >= 11

    plot, read_range = wait_for_plot(page, "curves"), "plot => plot._fullLayout.yaxis.range"
    plot.evaluate("plot => plot.scrollIntoView()")
    initial_range, initial_scroll = plot.evaluate(read_range), page.evaluate("scrollY")
    session = page.context.new_cdp_session(page)
    for kind, y in [("touchStart", 300), *(("touchMove", y) for y in range(280, 150, -20))]:
        session.send(
            "Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": 200, "y": y}]}
        )
    session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    page.wait_for_function(f"scrollY > {initial_scroll + 50}")
    assert plot.evaluate(read_range) == initial_range
    page.close()


def test_names_are_escaped_sharing_is_off_and_images_use_light_theme(page, reports):
    page.emulate_media(color_scheme="dark")
    page.goto(reports[1].page.as_uri())
    assert page.title() == page.inner_text("h1") == HOSTILE
    plot = wait_for_plot(page, "final-scores", "dark")
    ticks = "".join(plot.locator(".ytick text").all_text_contents())
    assert HOSTILE.replace(" ", "") in ticks.replace(" ", "")  # it is broken into lines
    assert page.evaluate("getComputedStyle(document.body).color") == "rgb(227, 230, 234)"
    assert plot.locator(".modebar-btn").count() == 0

    first_fill = re.search(r"fill: (rgb\(.*?\))", download_svg(page, "final-scores"))[1]
    assert first_fill == "rgb(255, 255, 255)"
