// Incident lists, with links to each incident's quarantined records.

import { h } from "../dom.js";
import { formatCount, formatDateTime, formatElapsed } from "../format.js";
import { buildPageUrl, renderBadge, renderEmptyState, renderNotice } from "./common.js";

const MAX_BANNERS = 3;
const TRAFFIC_MEASURES = ["count", "age", "gap"]; // breached by missing records, not by invalid ones

export function renderIncidentList({ incidents, total }, status, { showGate }) {
  if (!total) return renderEmptyState("No incidents", "No monitor has broken in the last three days.");
  const truncationNote =
    total > incidents.length &&
    h("p.muted.list-footer", `These are the first ${incidents.length} of ${formatCount(total)}.`);
  return [
    h(
      "ul.entries",
      incidents.map((item) => renderEntry(item, status, showGate)),
    ),
    truncationNote,
  ];
}

/** Renders the newest MAX_BANNERS open incidents, for the top of a page. */
export function renderIncidentBanners({ incidents }, status) {
  const renderBanner = ({ incident, summary, causes }) =>
    renderNotice(
      "bad",
      h("span.grow", h("strong", incident.monitor), `: ${summary}`),
      renderRecordsButton(incident, causes, status),
    );
  return incidents
    .filter(({ incident }) => !incident.closed_at)
    .slice(0, MAX_BANNERS)
    .map(renderBanner);
}

function renderEntry({ incident, summary, causes }, status, showGate) {
  const { gate, monitor, opened_at, closed_at, owner, runbook } = incident;
  const metadata = [
    formatDateTime(opened_at),
    `${closed_at ? "lasted" : "open for"} ${formatElapsed(opened_at, closed_at ?? status.at)}`,
    owner && `owner ${owner}`,
    causes.length > 0 && [
      "caused upstream by",
      causes.map((cause) => [" ", h("a", { href: buildPageUrl("gates", cause) }, cause)]),
    ],
    runbook && (/^https?:\/\//.test(runbook) ? h("a", { href: runbook, rel: "noreferrer" }, "runbook") : runbook),
  ];
  return h(
    "li",
    closed_at ? renderBadge("idle", "Recovered") : renderBadge(causes.length ? "warn" : "bad", "Open"),
    h(
      "div.grow",
      h("strong", showGate && [h("a", { href: buildPageUrl("gates", gate) }, gate), " / "], monitor),
      h("p", summary),
      h(
        "small.muted.metadata",
        metadata.filter(Boolean).map((item) => h("span", item)),
      ),
    ),
    renderRecordsButton(incident, causes, status),
  );
}

function renderRecordsButton(incident, causes, status) {
  const sourceGate = status.gates.find((candidate) => candidate.gate === (causes[0] ?? incident.gate));
  if (!sourceGate?.runs_here || !sourceGate.status.quarantine) return null;
  if (incident.monitor.startsWith("streamdq.")) return null; // a built-in monitor, which no record breaches
  if (!causes.length && TRAFFIC_MEASURES.includes(incident.measure)) return null;
  return h(
    "a.button",
    { href: buildPageUrl("quarantine", sourceGate.gate, buildRecordFilter(incident, causes)) },
    "Quarantined records",
  );
}

/** `since` is one window before `opened_at`, because records in that window caused the breach. */
function buildRecordFilter({ opened_at, closed_at, window_seconds, measure, subject }, causes) {
  const since = new Date(new Date(opened_at) - 1000 * window_seconds).toISOString();
  return { since, until: closed_at, rule: measure === "fail_rate" && !causes.length && subject };
}
