import { getGatePath, getJson } from "../api.js";
import { h, patchChildren } from "../dom.js";
import {
  capitalize,
  formatCount,
  formatNumber,
  formatPercent,
  formatSeconds,
  getFormatter,
  pluralize,
} from "../format.js";
import { renderActionButtons, renderActionLog, renderActiveActions } from "../components/actions.js";
import {
  buildPageUrl,
  getRecentRate,
  renderBadge,
  renderBar,
  renderCard,
  renderEmptyState,
  renderError,
  renderHeading,
  renderLoading,
  renderNotice,
  renderStateBadge,
  renderTile,
} from "../components/common.js";
import { renderChart } from "../components/chart.js";
import { renderIncidentBanners, renderIncidentList } from "../components/incidents.js";

const PERIODS = ["5m", "15m", "1h"];
const MIN_CHART_RANGE_MS = 60_000;
const LOG_POLL_INTERVAL_MS = 15_000; // longer than the status interval, because each request reads Kafka
const NO_TRAFFIC_TEXT = "No records in this period.";

export function renderGatePage({ root, gate: name, params, signal, refresh }) {
  const selectedPeriod = PERIODS.find((period) => period === params.get("last")) ?? PERIODS[0];
  let renderLog = () => renderLoading("Reading the log…");
  let logReadAtMs = -Infinity;

  async function readLog() {
    logReadAtMs = performance.now();
    renderLog = await getJson(getGatePath(name, "actions"), {}, signal).then(
      (actionLog) => () => renderActionLog(actionLog),
      (error) => () => renderError(error),
    );
    refresh();
  }

  return async (status) => {
    const gate = status.gates.find((candidate) => candidate.gate === name);
    if (!gate)
      return patchChildren(
        root,
        renderEmptyState("There is no such gate", "No gate of this name has run on this cluster."),
      );
    if (performance.now() - logReadAtMs > LOG_POLL_INTERVAL_MS) readLog();
    const [history, incidents] = await Promise.all([
      getJson(getGatePath(name, "history"), { last: selectedPeriod }, signal),
      getJson("v1/incidents", { gate: name, limit: 50 }, signal),
    ]);
    const { source, clean, watching: monitors } = gate.status;
    const timeRange = getTimeRange(history);
    const renderPeriodLink = (period) =>
      h(
        "a",
        { href: buildPageUrl("gates", name, { last: period }), "aria-current": period === selectedPeriod && "true" },
        period,
      );
    patchChildren(
      root,
      renderHeading(
        [name, renderStateBadge(gate)],
        clean ? `${source} → ${clean}` : `Observes ${source}`,
        renderActionButtons(gate, readLog),
      ),
      h(
        "div.stack",
        gate.why &&
          gate.state !== "paused" &&
          renderNotice("warn", h("strong", `${capitalize(gate.state)}:`), gate.why),
        renderActiveActions(gate, readLog),
        renderIncidentBanners(incidents, status),
      ),
      renderTiles(gate, history, selectedPeriod),
      h("div.section", h("h2", "Traffic"), h("div.segments", PERIODS.map(renderPeriodLink))),
      h(
        "div.columns",
        renderOutcomesCard(history, timeRange, clean),
        renderLatencyCards(history, timeRange),
        renderFailuresCard(history, gate),
        renderUnmatchedFieldsCard(gate.status.unmatched_fields),
        renderQualityCard(gate.status.scores),
      ),
      h("div.section", h("h2", "Monitors")),
      monitors.length
        ? h(
            "div.columns",
            monitors.map((monitor) => renderMonitorCard(monitor, history.monitors[monitor.name] ?? [], timeRange)),
          )
        : h(
            "div.card",
            renderEmptyState(
              "No monitors",
              "Add some under “monitors” in the rule file, to be alerted when the stream changes.",
            ),
          ),
      h(
        "div.columns.logs",
        renderCard("Incidents", "Last three days", renderIncidentList(incidents, status, { showGate: false })),
        renderCard("Operator actions", null, renderLog()),
      ),
    );
  };
}

/** Starts the range at the first data point, so that a recently started gate's data spans the chart's width. */
function getTimeRange({ start, end, points, monitors }) {
  const firstTimesMs = [points, ...Object.values(monitors)].map((rows) => Date.parse(rows[0]?.at ?? end));
  const startMs = Math.min(...firstTimesMs, Date.parse(end) - MIN_CHART_RANGE_MS);
  return { start: Math.max(startMs, Date.parse(start)), end: Date.parse(end) };
}

function renderTiles(gate, { deferred }, period) {
  const { lag, deferred_lag, scores, quarantine, quarantine_open } = gate.status;
  const isLive = gate.state !== "stopped";
  const quarantineRate = formatNumber(getRecentRate(gate, (point) => point.quarantined));
  return h(
    "div.tiles",
    renderTile(
      "Records evaluated",
      `${formatNumber(getRecentRate(gate))}/s`,
      `${quarantineRate}/s ${quarantine ? "to quarantine" : "failing"}`,
    ),
    renderTile("Quality score", formatPercent(isLive ? scores.overall : null), "without failures, last 5 minutes"),
    renderTile("Lag", formatCount(isLive ? lag : null), "waiting in the source"),
    (deferred > 0 || deferred_lag > 0) &&
      renderTile(
        "Deferred lag",
        formatCount(isLive ? deferred_lag : null),
        `pending; ${pluralize(deferred, "record")} deferred in the last ${period}`,
      ),
    quarantine
      ? renderTile(
          "Open in quarantine",
          formatCount(quarantine_open),
          h("a", { href: buildPageUrl("quarantine", gate.gate) }, "View records"),
        )
      : renderTile(
          "Open incidents",
          formatCount(gate.open_incidents),
          "this gate only observes",
          gate.open_incidents > 0 && "bad",
        ),
  );
}

function renderOutcomesCard({ points }, timeRange, isEnforcing) {
  const series = [
    { name: isEnforcing ? "Clean" : "Passing", tone: "good", style: "area", getValue: (point) => point.clean },
    {
      name: isEnforcing ? "Quarantined" : "Failing",
      tone: "bad",
      style: "area",
      getValue: (point) => point.quarantined,
    },
    points.some((point) => point.skipped) && {
      name: "Skipped",
      tone: "idle",
      style: "area",
      getValue: (point) => point.skipped,
    },
  ].filter(Boolean);
  return renderCard(
    "Outcomes",
    "Records a second",
    renderChart({
      label: "Outcomes",
      rows: points,
      series,
      format: formatNumber,
      emptyText: NO_TRAFFIC_TEXT,
      ...timeRange,
    }),
  );
}

function renderLatencyCards({ points }, timeRange) {
  const renderLatencyChart = (label, key, tone) => {
    const series = [
      { name: "p95", tone, style: "line", getValue: (point) => point[`${key}_p95`] },
      { name: "Median", tone: "idle", style: "line", getValue: (point) => point[`${key}_p50`] },
    ];
    return renderChart({
      label,
      rows: points,
      series,
      format: formatSeconds,
      emptyText: NO_TRAFFIC_TEXT,
      ...timeRange,
    });
  };
  return [
    renderCard("Time in the gate", "From read to written", renderLatencyChart("Time in the gate", "in_gate", "accent")),
    renderCard("Event delay", "From event time to read", renderLatencyChart("Event delay", "delay", "accent")),
  ];
}

const renderBarRow = (label, ratio, tone, ...values) => [
  h("div.label", label),
  renderBar(ratio, tone),
  values.map((value) => h("span.number", value)),
];

function renderFailuresCard({ failures, judged: evaluatedCount }, gate) {
  const rules = Object.entries(failures).sort((a, b) => b[1] - a[1]);
  const renderRuleLabel = (rule) =>
    gate.status.quarantine ? h("a", { href: buildPageUrl("quarantine", gate.gate, { rule }) }, rule) : rule;
  const rows = rules.map(([rule, failedCount]) =>
    renderBarRow(
      renderRuleLabel(rule),
      failedCount / rules[0][1],
      "bad",
      formatCount(failedCount),
      formatPercent(failedCount / evaluatedCount),
    ),
  );
  const emptyState = evaluatedCount
    ? renderEmptyState("No failures", "No record failed a rule.")
    : h("div.empty", NO_TRAFFIC_TEXT);
  return renderCard(
    "Failures by rule",
    `Of ${pluralize(evaluatedCount, "record")}`,
    rules.length ? h("div.bars", rows) : emptyState,
  );
}

function renderUnmatchedFieldsCard(unmatchedFields) {
  const renderUnmatchedField = ({ field, records, rules, suggestion }) =>
    h(
      "p",
      h("code", field),
      ` has no value in ${pluralize(records, "record")}. `,
      suggestion && h("strong", "Did you mean ", h("code", suggestion), "? "),
      rules.length > 0 && h("span.muted", `Read by ${rules.join(", ")}.`),
    );
  if (!unmatchedFields.length) return null;
  return h(
    "div.wide",
    renderCard(
      "Unmatched fields",
      "A missing value fails only “required”",
      h("div.stack", unmatchedFields.map(renderUnmatchedField)),
    ),
  );
}

function renderQualityCard({ overall, ...dimensions }) {
  const renderScore = ([name, ratio]) =>
    h("div", h("span.muted", capitalize(name)), h("strong", formatPercent(ratio)), renderBar(ratio, "good"));
  if (overall == null) return null;
  return h(
    "div.wide",
    renderCard("Quality by dimension", "Last 5 minutes", h("div.scores", Object.entries(dimensions).map(renderScore))),
  );
}

function renderMonitorCard(
  { name, measure, subject, by, unit, window_seconds, description, learning, latest, causes },
  rows,
  timeRange,
) {
  const format = getFormatter(unit);
  const buildLimitSeries = (label, key) =>
    rows.some((row) => row[key] != null) && { name: label, tone: "warn", style: "limit", getValue: (row) => row[key] };
  const limits = [buildLimitSeries("Upper bound", "high"), buildLimitSeries("Lower bound", "low")].filter(Boolean);
  const series = [
    { name: by ? `Worst ${by}` : "Measured", tone: "accent", style: "line", getValue: (row) => row.value },
    ...limits,
  ];
  const breachText = by ? `${pluralize(latest?.broken_groups, "group")} broken` : "Broken";
  const stateBadge = latest?.broken_groups
    ? renderBadge(causes.length ? "warn" : "bad", causes.length ? `${breachText} by ${causes[0]}` : breachText)
    : learning || latest?.value == null
      ? renderBadge("idle", learning ? "Learning" : "No verdict")
      : renderBadge("good", "Within bounds");
  return renderCard(
    name,
    [h("strong", format(latest?.value)), stateBadge],
    h(
      "p.muted.description",
      description ?? [
        measure,
        subject && ` of ${subject}`,
        by && ` by ${by}`,
        ` over ${formatSeconds(window_seconds)}`,
      ],
    ),
    renderChart({
      label: name,
      rows,
      series,
      format,
      band: limits.length === 2 && limits,
      hasMarker: (row) => row.broken_groups && row.value != null,
      renderTooltipNote: (row) => row.group && h("div", row.group),
      emptyText: "No measurement in this period.",
      ...timeRange,
    }),
  );
}
