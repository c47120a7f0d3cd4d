// Components and helpers that the pages share.

import { buildQueryString, session } from "../api.js";
import { h, svg } from "../dom.js";
import { capitalize } from "../format.js";

const STATE_TONES = {
  running: "good",
  starting: "idle",
  behind: "warn",
  waiting: "warn",
  paused: "warn",
  stopped: "idle",
};

export const buildPageUrl = (section, gate, params = {}) =>
  `#/${[section, gate].filter(Boolean).join("/")}${buildQueryString(params)}`;
export const getGateTone = (gate) =>
  gate.open_incidents && gate.state !== "stopped" ? "bad" : STATE_TONES[gate.state];
export const renderBadge = (tone, text, title) => h("span.badge", { class: tone, title }, text);
export const renderStateBadge = (gate) => renderBadge(STATE_TONES[gate.state], capitalize(gate.state), gate.why);
export const renderNotice = (tone, ...content) => h("div.notice", { class: tone }, content);
export const renderError = (error) => renderNotice("bad", `${capitalize(error.message)}.`.replace("?.", "?"));
export const renderEmptyState = (title, hint) => h("div.empty", h("strong", title), hint && h("span", hint));
export const renderLoading = (text) => h("div.empty.loading", { role: "status" }, text);
export const renderField = (label, input, hint) => h("label.field", h("span", label), input, hint && h("small", hint));

export const renderHeading = (title, subtitle, ...controls) =>
  h("header.heading", h("div", h("h1", title), h("p.muted", subtitle)), h("div.row", controls));

export const renderCard = (title, aside, ...content) =>
  h("section.card", { "aria-label": title }, h("header", h("h2", title), h("div.aside", aside)), content);

export const renderTile = (label, value, detail, tone) =>
  h("div.card.tile", h("span.muted", label), h("strong", { class: tone }, value), h("small.muted", detail));

/** `options` is an array of [value, label] pairs. */
export const renderSelect = (attributes, options, selectedValue) =>
  h(
    "select",
    attributes,
    options.map(([value, text]) => h("option", { value, selected: value === selectedValue }, text)),
  );

export function renderGateSelect(section, gates, selectedGate) {
  const onchange = (event) => (location.hash = buildPageUrl(section, event.target.value));
  return renderSelect(
    { "aria-label": "Gate", onchange },
    gates.map(({ gate }) => [gate, gate]),
    selectedGate,
  );
}

export function renderOperatorButton(selector, text, onclick, enabled = true) {
  const isOperator = session.role === "operator";
  const title = !isOperator && "This needs the operator token";
  return h(selector, { type: "button", onclick, disabled: !isOperator || !enabled, title }, text);
}

export const renderBar = (ratio, tone) =>
  svg(
    "svg.bar",
    { class: tone, "aria-hidden": "true" },
    svg("rect", { width: `${100 * ratio}%`, height: "100%", rx: 2 }),
  );

/** A heading that starts with # marks a numeric column. On a narrow screen each row becomes a block. */
export function renderTable(headings, rows) {
  const columns = headings.map((text) => ({ "data-label": text.replace("#", ""), class: text[0] === "#" && "number" }));
  return h(
    "table",
    h(
      "thead",
      h(
        "tr",
        columns.map((column) => h("th", { class: column.class }, column["data-label"])),
      ),
    ),
    h(
      "tbody",
      rows.map((cells) =>
        h(
          "tr",
          cells.map((cell, index) => h("td", columns[index], h("div", cell))),
        ),
      ),
    ),
  );
}

export const getEvaluatedRate = (point) => point.clean + point.quarantined;

/** Mean records per second over the last two trend points, or null for a stopped gate. */
export function getRecentRate(gate, getValue = getEvaluatedRate) {
  const recentPoints = gate.trend.slice(-2);
  return gate.state === "stopped"
    ? null
    : recentPoints.reduce((sum, point) => sum + getValue(point) / recentPoints.length, 0);
}
