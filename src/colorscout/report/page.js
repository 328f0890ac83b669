// Draws each plot when it nears the screen, in the layout that fits its width.
const PRINT_WIDTH = 700; // as in page.css
const readJson = (id) => JSON.parse(document.getElementById(id).textContent);
const themes = readJson("themes");
const darkQuery = matchMedia("(prefers-color-scheme: dark)");
const plots = [...document.querySelectorAll(".plot")];
const checkboxes = [...document.querySelectorAll("#filter input")];
const nearbyPlots = new Set();
const stalePlots = new Set();
let isPrinting = false;

function loadPlotly() {
  // Its five megabytes are run only now, so that the text and tables show first.
  if (!window.Plotly) {
    const script = document.createElement("script");
    script.textContent = document.getElementById("plotly").textContent;
    document.head.append(script);
  }
  return window.Plotly;
}

function getHiddenLabels() {
  return new Set(checkboxes.filter((box) => !box.checked).map((box) => box.value));
}

/** Return the traces of `element` that the filter keeps, and its layout at about `width`. */
function buildFigure(element, theme, availableWidth) {
  const { data, layouts } = readJson(`plot-${element.dataset.name}`);
  const widths = Object.keys(layouts).map(Number);
  const width = Math.max(availableWidth, isPrinting ? 0 : layouts[widths[0]].meta.min_page_width);
  const layoutWidth = widths.findLast((candidate) => candidate <= width) ?? widths[0];
  const layout = { ...layouts[layoutWidth], width, template: themes[theme] };
  // The margins of a panel are a number of pixels, whatever the width.
  for (const axis of Object.keys(layout).filter((key) => key.startsWith("xaxis"))) {
    const [from, to] = layout[axis].domain;
    const scale = 1 / width - 1 / layoutWidth;
    layout[axis].domain = [from + layout.meta.left * scale, to - layout.meta.right * scale];
  }
  const hiddenLabels = getHiddenLabels();
  if (!("filterable" in element.dataset && hiddenLabels.size)) return { data, layout };
  const traces = data.filter((trace) => !hiddenLabels.has(trace.meta));
  const listedNames = new Set();
  for (const trace of traces) {
    trace.showlegend = Boolean(trace.name) && !listedNames.has(trace.name);
    listedNames.add(trace.name);
  }
  return { data: traces, layout, isEmpty: !traces.some((trace) => trace.meta) };
}

function drawPlot(element, theme, width) {
  const { data, layout, isEmpty = false } = buildFigure(element, theme, width);
  element.classList.toggle("empty", isEmpty);
  Object.assign(element.style, { height: `${layout.height}px`, width: `${layout.width}px` });
  return loadPlotly().react(element, data, layout, { displayModeBar: false });
}

async function drawNearbyPlots() {
  for (const element of nearbyPlots) {
    if (isPrinting || !stalePlots.delete(element)) continue;
    const theme = darkQuery.matches ? "dark" : "light";
    await drawPlot(element, theme, element.closest("figure").clientWidth);
    element.dataset.drawn = theme;
    await new Promise(requestAnimationFrame);
  }
}

let queue = new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
function scheduleRedraw(elements) {
  for (const element of elements) {
    stalePlots.add(element);
    delete element.dataset.drawn;
  }
  queue = queue.then(drawNearbyPlots).catch(console.error);
}

const visibilityObserver = new IntersectionObserver(
  (entries) => {
    for (const { target, isIntersecting } of entries) {
      nearbyPlots[isIntersecting ? "add" : "delete"](target.querySelector(".plot"));
    }
    scheduleRedraw([]);
  },
  { rootMargin: "200px" },
);
for (const element of plots) {
  visibilityObserver.observe(element.closest("figure"));
  // Plotly never sees a touch, so a swipe scrolls the page. A mouse still zooms.
  element.addEventListener("touchstart", (event) => event.stopPropagation(), { capture: true, passive: true });
}

let pageWidth;
new ResizeObserver(() => {
  if (pageWidth !== (pageWidth = document.body.clientWidth)) scheduleRedraw(plots);
}).observe(document.body);
darkQuery.addEventListener("change", () => scheduleRedraw(plots));

const overflowObserver = new ResizeObserver((entries) => {
  for (const { target } of entries) {
    const scroller = target.closest(".scroller");
    scroller.classList.toggle("overflowing", scroller.scrollWidth > scroller.clientWidth + 1);
  }
});
document.querySelectorAll(".scroller, .scroller > *").forEach((element) => overflowObserver.observe(element));

// The browser prints as soon as this returns. Plotly draws SVG plots synchronously.
addEventListener("beforeprint", () => {
  isPrinting = true;
  for (const element of plots) drawPlot(element, "light", PRINT_WIDTH);
});
addEventListener("afterprint", () => {
  isPrinting = false;
  scheduleRedraw(plots);
});

// The checkboxes are the filter's only state.
function applyFilter() {
  if (!checkboxes.length) return;
  const filter = document.getElementById("filter");
  const hiddenCount = getHiddenLabels().size;
  const shownCount = checkboxes.length - hiddenCount;
  filter.classList.toggle("active", hiddenCount > 0);
  filter.querySelector("[data-show-all]").hidden = !hiddenCount;
  filter.querySelector("output").textContent = hiddenCount ? `${shownCount} of ${checkboxes.length} runs` : "all runs";
  // A PDF file beside the page has every run, and the page cannot draw another.
  for (const link of document.querySelectorAll("figure:has([data-filterable]) a[href$='.pdf']")) {
    link.hidden = hiddenCount > 0;
  }
  scheduleRedraw(plots.filter((element) => "filterable" in element.dataset));
}
document.addEventListener("change", applyFilter);
addEventListener("pageshow", applyFilter);

function downloadImage(element, format) {
  const figure = buildFigure(element, "light", Number(document.body.dataset.width));
  const { width, height } = figure.layout;
  const scale = format === "png" ? 2 : 1;
  return loadPlotly().downloadImage(figure, { format, width, height, scale, filename: element.dataset.name });
}

document.addEventListener("click", (event) => {
  const { target } = event;
  if (target.matches("[data-show-all], [data-only-arm]")) {
    for (const box of checkboxes) box.checked = "showAll" in target.dataset || target.parentNode.contains(box);
    return applyFilter();
  }
  const format = target.matches("figcaption :is(a, button)") ? target.textContent.toLowerCase() : "";
  const element = target.closest("figure")?.querySelector(".plot");
  const isFiltered = element && "filterable" in element.dataset && getHiddenLabels().size > 0;
  // An image that is not beside the page, or that the filter changes, is drawn here.
  if (["png", "svg"].includes(format) && (target.matches("button") || isFiltered)) {
    event.preventDefault();
    downloadImage(element, format);
  }
});
