import { getJson } from "../api.js";
import { h, patchChildren } from "../dom.js";
import { formatCount, formatNumber, formatPercent, pluralize } from "../format.js";
import {
  buildPageUrl,
  getRecentRate,
  renderBadge,
  renderCard,
  renderHeading,
  renderStateBadge,
  renderTable,
  renderTile,
} from "../components/common.js";
import { renderSparkline } from "../components/chart.js";
import { renderGraph } from "../components/graph.js";
import { renderIncidentList } from "../components/incidents.js";

const MAX_INCIDENTS = 8;

export function renderOverviewPage({ root, signal }) {
  return async (status) => {
    const { gates } = status;
    const incidents = await getJson("v1/incidents", { limit: MAX_INCIDENTS }, signal);
    patchChildren(
      root,
      renderHeading("Overview", "Every gate on this cluster, over all of its workers."),
      renderTiles(gates),
      renderCard("Flow", "How topics and gates connect", renderGraph(gates)),
      renderCard(
        "Gates",
        null,
        renderTable(
          ["Gate", "State", "Last 2 minutes", "#Records/s", "#Lag", "#Quality", "#In quarantine", "#Incidents"],
          gates.map(renderGateRow),
        ),
      ),
      renderCard("Incidents", "Open ones first", renderIncidentList(incidents, status, { showGate: true })),
    );
  };
}

function renderTiles(gates) {
  const liveGates = gates.filter((gate) => gate.state !== "stopped");
  const sumGates = (getValue, selectedGates = liveGates) =>
    selectedGates.reduce((total, gate) => total + (getValue(gate) ?? 0), 0);
  const runningCount = sumGates((gate) => Number(gate.state === "running"));
  const enforcingGates = liveGates.filter((gate) => gate.status.clean);
  const [gatedRate, quarantineRate] = [undefined, (point) => point.quarantined].map((getValue) =>
    sumGates((gate) => getRecentRate(gate, getValue), enforcingGates),
  );
  const incidentCount = sumGates((gate) => gate.open_incidents);
  const affectedGateCount = sumGates((gate) => Number(gate.open_incidents > 0));
  return h(
    "div.tiles",
    renderTile(
      "Records evaluated",
      `${formatNumber(sumGates(getRecentRate))}/s`,
      `${runningCount} of ${pluralize(gates.length, "gate")} running`,
    ),
    renderTile(
      "Going to quarantine",
      `${formatNumber(quarantineRate)}/s`,
      gatedRate ? `${formatPercent(quarantineRate / gatedRate)} of gated records` : "no gated traffic",
    ),
    renderTile(
      "Open in quarantine",
      formatCount(sumGates((gate) => gate.status.quarantine_open, gates)),
      "neither replayed nor discarded",
    ),
    renderTile(
      "Open incidents",
      formatCount(incidentCount),
      incidentCount ? `in ${pluralize(affectedGateCount, "gate")}` : "no monitor is broken",
      incidentCount ? "bad" : "good",
    ),
  );
}

function renderGateRow(gate) {
  const { lag, scores, quarantine, quarantine_open } = gate.status;
  const isLive = gate.state !== "stopped";
  return [
    h("a", { href: buildPageUrl("gates", gate.gate) }, h("strong", gate.gate)),
    renderStateBadge(gate),
    renderSparkline(gate.trend),
    formatNumber(getRecentRate(gate)),
    formatCount(isLive ? lag : null),
    formatPercent(isLive ? scores.overall : null),
    quarantine
      ? h("a", { href: buildPageUrl("quarantine", gate.gate) }, formatCount(quarantine_open))
      : h("span.muted", "observes"),
    gate.open_incidents ? renderBadge("bad", formatCount(gate.open_incidents)) : "0",
  ];
}
