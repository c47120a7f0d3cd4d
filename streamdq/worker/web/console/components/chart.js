// SVG time-series charts that resize with their container.

import { h, setChildren, svg } from "../dom.js";
import { formatSeconds, formatTime, getTimeUnit } from "../format.js";
import { getEvaluatedRate } from "./common.js";

const HEIGHT = 168;
const MARGIN = { top: 8, right: 8, bottom: 22, left: 54 };
const TICK_SECONDS = [10, 15, 30, 60, 120, 300, 600, 900, 1800];

/**
 * Each of `model.rows` has a timestamp `at`. Each of `model.series` is {name, tone, getValue(row), style}, where
 * `style` is area, line or limit; areas are stacked. `model.band` is a pair of series to shade between.
 * `model.hasMarker(row)` selects the rows that get a marker on the first series.
 */
export function renderChart(model) {
  const renderLegendItem = ({ name, tone, style }) => h("span", h("i", { class: `${tone} ${style}` }), name);
  return h(
    "figure",
    h("time-chart", { model, role: "img", "aria-label": model.label }),
    h("figcaption", model.series.map(renderLegendItem)),
  );
}

export function renderSparkline(points) {
  const [width, height] = [110, 26];
  const maxRate = Math.max(...points.map(getEvaluatedRate), 1);
  const renderArea = (tone, getValue) => {
    const coordinates = points.map(
      (point, index) => `${(width * index) / (points.length - 1)},${height * (1 - getValue(point) / maxRate)}`,
    );
    return svg("polygon.area", { class: tone, points: `0,${height} ${coordinates.join(" ")} ${width},${height}` });
  };
  const areas = points.length > 1 && [
    renderArea("good", getEvaluatedRate),
    renderArea("bad", (point) => point.quarantined),
  ];
  return svg("svg.sparkline", { width, height, "aria-hidden": "true" }, areas);
}

class TimeChart extends HTMLElement {
  #model;
  #pointerX = null;
  #observer = new ResizeObserver(() => this.#render());

  get model() {
    return this.#model;
  }

  set model(model) {
    this.#model = model;
    this.#render();
  }

  connectedCallback() {
    this.#observer.observe(this);
    this.onpointermove = (event) => this.#setPointer(event.clientX - this.getBoundingClientRect().left);
    this.onpointerleave = () => this.#setPointer(null);
  }

  disconnectedCallback() {
    this.#observer.disconnect();
  }

  #setPointer(x) {
    this.#pointerX = x;
    this.#render();
  }

  #render() {
    if (this.isConnected && this.clientWidth)
      setChildren(this, renderPlot(this.#model, this.clientWidth, this.#pointerX));
  }
}
customElements.define("time-chart", TimeChart);

function renderPlot(
  { rows, series, band, hasMarker, format, start, end, emptyText, renderTooltipNote },
  width,
  pointerX,
) {
  const areas = series.filter((item) => item.style === "area");
  const getStackedValue = (item, row) =>
    areas.slice(areas.indexOf(item)).reduce((sum, below) => sum + below.getValue(row), 0);
  const getPlotAccessor = (item) => (row) => (item.style === "area" ? getStackedValue(item, row) : item.getValue(row));
  const values = series.flatMap((item) => rows.map(getPlotAccessor(item))).filter((value) => value != null);
  if (!values.length) return h("div.empty", emptyText);

  const [low, high] = [Math.min(...values, band ? Infinity : 0), Math.max(...values)];
  const unit = format === formatSeconds ? getTimeUnit(high / 3)[1] : 1;
  const ticks = getValueTicks(low / unit, high / unit).map((tick) => tick * unit);
  const [left, right, bottom] = [MARGIN.left, width - MARGIN.right, HEIGHT - MARGIN.bottom];
  const scaleX = (time) => left + ((right - left) * (new Date(time) - start)) / (end - start);
  const scaleY = (value) => bottom - ((bottom - MARGIN.top) * (value - ticks[0])) / (ticks.at(-1) - ticks[0]);
  const toCoordinates = (segment, getValue) =>
    segment.map((row) => `${scaleX(row.at).toFixed(1)},${scaleY(getValue(row)).toFixed(1)}`);
  const renderPolygons = (selector, tone, upper, lower) =>
    splitSegments(rows, (row) => upper(row) != null && lower(row) != null).map((segment) =>
      svg(selector, {
        class: tone,
        points: [...toCoordinates(segment, upper), ...toCoordinates(segment, lower).reverse()].join(" "),
      }),
    );
  const renderLines = (item) =>
    splitSegments(rows, (row) => item.getValue(row) != null).map((segment) => {
      const points = toCoordinates(segment, getPlotAccessor(item));
      // Repeat the first point, so that a single-point segment renders as a dot.
      return svg("polyline.stroke", { class: `${item.tone} ${item.style}`, points: [points[0], ...points].join(" ") });
    });
  const nearestRow =
    pointerX === null
      ? null
      : rows.reduce((a, b) => (Math.abs(scaleX(a.at) - pointerX) < Math.abs(scaleX(b.at) - pointerX) ? a : b));

  const plot = svg(
    "svg",
    { width, height: HEIGHT },
    ticks.map((tick) => [
      svg("line.grid", { x1: left, x2: right, y1: scaleY(tick), y2: scaleY(tick) }),
      svg("text", { x: left - 8, y: scaleY(tick) + 4, "text-anchor": "end" }, format(tick)),
    ]),
    getTimeTicks(start, end, right - left)
      .filter(([time]) => scaleX(time) < right - 20)
      .map(([time, text]) => svg("text", { x: scaleX(time), y: HEIGHT - 5, "text-anchor": "middle" }, text)),
    band && renderPolygons("polygon.band", band[0].tone, band[0].getValue, band[1].getValue),
    areas.map((item) =>
      renderPolygons(
        "polygon.area",
        item.tone,
        getPlotAccessor(item),
        (row) => getStackedValue(item, row) - item.getValue(row),
      ),
    ),
    series.toReversed().map(renderLines),
    hasMarker &&
      rows
        .filter(hasMarker)
        .map((row) => svg("circle.marker", { cx: scaleX(row.at), cy: scaleY(series[0].getValue(row)), r: 2.5 })),
    nearestRow &&
      svg("line.cursor", { x1: scaleX(nearestRow.at), x2: scaleX(nearestRow.at), y1: MARGIN.top, y2: bottom }),
  );
  const renderTooltipRow = (item) =>
    h("div", h("i", { class: item.tone }), item.name, h("b", format(item.getValue(nearestRow))));
  const side = pointerX > width / 2 ? "left" : "right";
  return [
    plot,
    nearestRow &&
      h(
        "div.tooltip",
        { class: side },
        formatTime(nearestRow.at),
        renderTooltipNote?.(nearestRow),
        series.map(renderTooltipRow),
      ),
  ];
}

/** Splits `rows` into consecutive segments that satisfy `hasValue`, so that missing data leaves a gap in the line. */
function splitSegments(rows, hasValue) {
  const segments = [[]];
  for (const row of rows) hasValue(row) ? segments.at(-1).push(row) : segments.push([]);
  return segments.filter((segment) => segment.length);
}

function getValueTicks(low, high) {
  const range = high - low > Math.abs(high) * 1e-9 ? high - low : Math.abs(high) || 1;
  const power = 10 ** Math.floor(Math.log10(range / 4));
  const step =
    [1, 2, 2.5, 5, 10].map((factor) => factor * power).find((candidate) => candidate >= range / 4) ?? 10 * power;
  const firstIndex = Math.floor(low / step);
  return Array.from(
    { length: Math.max(Math.ceil(high / step) - firstIndex, 1) + 1 },
    (_, index) => (firstIndex + index) * step,
  );
}

function getTimeTicks(start, end, width) {
  const step =
    1000 * (TICK_SECONDS.find((intervalSeconds) => (1000 * intervalSeconds * width) / (end - start) >= 80) ?? 3600);
  const times = [];
  for (let time = Math.ceil(start / step) * step; time <= end; time += step) times.push(time);
  return times.map((time) => [time, formatTime(time).slice(0, step < 60_000 ? 8 : 5)]);
}
